"""No fault in capture or at run time does worse than eager with a warning, and users' errors stay errors."""

import pytest
import torch
from against_eager import assert_close, check, compiled, no_fallback
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils.checkpoint import checkpoint

from tilewright.cpu.launch_table import LaunchTable
from tilewright.driver import recovery
from tilewright.faults import FallbackWarning


def planted(*_, **__):
    raise AssertionError("a planted bug")


def counting(x, count):
    count.add_(1)
    return (x * count).softmax(-1)


def calls(number, gradients=False):
    return [(torch.randn(3, 5, requires_grad=gradients), torch.ones(5)) for _ in range(number)]


def fail_after_native_call(monkeypatch, number, error=None):
    """Returns the list of native calls."""
    made, original = [], LaunchTable.__call__

    def call(*args):
        made.append(original(*args))
        if len(made) == number:
            raise error or AssertionError("a planted bug")

    monkeypatch.setattr(LaunchTable, "__call__", call)
    return made


@pytest.mark.parametrize(
    "place", ["graph_cache.key_of", "aot.decompositions", "aot.partition", "aot._name_inputs"]
)
def test_a_fault_in_capture(place, monkeypatch):
    monkeypatch.setattr(f"tilewright.capture.{place}", planted)
    with pytest.warns(FallbackWarning, match="a planted bug"):
        check(counting, *calls(2, gradients=True))
    with pytest.raises(BackendCompilerFailed, match="a planted bug"):
        check(counting, *calls(1, gradients=True), strict=True)


@pytest.mark.parametrize(("number", "gradients"), [(1, False), (2, False), (1, True), (2, True)])
def test_a_fault_at_run_time_mutates_once_and_warns_once(number, gradients, monkeypatch):
    fail_after_native_call(monkeypatch, number)
    with pytest.warns(FallbackWarning, match="a planted bug") as caught:
        check(counting, *calls(3, gradients))
    assert sum(warning.category is FallbackWarning for warning in caught) == 1


def test_a_fault_at_run_time_raises_under_strict(monkeypatch):
    fail_after_native_call(monkeypatch, 1)
    with pytest.raises(AssertionError, match="a planted bug"):
        compiled(counting, strict=True)(*calls(1)[0])


def test_a_mutation_too_large_to_undo_is_not_repeated(monkeypatch):
    monkeypatch.setattr(recovery, "FIRST_CALL_BYTES", 0)
    fail_after_native_call(monkeypatch, 1)
    ((x, count),) = calls(1)
    with pytest.raises(AssertionError, match="a planted bug"):
        compiled(counting)(x, count)
    assert count.tolist() == [2] * 5


def test_running_out_of_memory_spoils_only_one_call(monkeypatch):
    made = fail_after_native_call(monkeypatch, 1, torch.OutOfMemoryError())
    with pytest.warns(FallbackWarning, match="This call"):
        check(counting, *calls(2))
    assert len(made) == 2


def test_an_op_that_is_traced_with_the_wrong_shape():
    @torch.library.custom_op("test_recovery::repeated", mutates_args=())
    def repeated(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(2)

    repeated.register_fake(torch.empty_like)
    with pytest.warns(FallbackWarning, match="was traced as"):
        check(lambda x: repeated(x.add_(1)).sin(), (torch.randn(4),), (torch.randn(4),))


@no_fallback
def test_a_users_error_is_eagers_and_the_graph_stays_compiled(monkeypatch):
    @torch.library.custom_op("test_recovery::factor", mutates_args=())
    def factor(x: torch.Tensor) -> torch.Tensor:
        return torch.linalg.cholesky(x).contiguous()

    factor.register_fake(torch.empty_like)

    def function(x, count):
        count.add_(1)
        return factor(x * 2) + 1

    run, count = compiled(function), torch.zeros(1)
    with pytest.raises(torch.linalg.LinAlgError):
        run(-torch.eye(3), count)
    made = fail_after_native_call(monkeypatch, 0)
    assert_close(run(torch.eye(3), count), function(torch.eye(3), count.clone()))
    assert made and count.item() == 2


@no_fallback
def test_a_checkpoint_may_stop_its_recomputation():
    x = torch.randn(5, requires_grad=True)
    checkpoint(compiled(lambda x: x.sin().exp()), x, use_reentrant=False).sum().backward()
    assert_close(x.grad, x.sin().exp() * x.cos())
