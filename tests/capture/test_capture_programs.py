"""The form of captured programs, and what runs outside them."""

import logging

import pytest
import torch
from capture_harness import Evaluated, check
from torch.utils.checkpoint import checkpoint

from tilewright.capture.errors import UnsupportedOpError
from tilewright.ir.index import Div, Mod
from tilewright.ir.node import walk
from tilewright.ir.printer import to_text


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.head(x).tanh()


def captured(model, *args):
    torch._dynamo.reset()
    backend = Evaluated()
    torch.compile(model, backend=backend)(*args)
    return backend


def test_only_unwritten_weights_of_an_inference_graph_are_static():
    with torch.no_grad():
        backend = captured(Counting(), torch.randn(4, 3))
    (program,), (static,) = backend.programs, backend.static_inputs
    assert {program.inputs[i].name for i in static} == {"head_weight", "head_bias"}
    assert [target.name for target, _ in program.updates] == ["calls"]
    assert captured(Counting(), torch.randn(4, 3)).static_inputs == [{}]


def test_the_text_does_not_depend_on_the_weights():
    with torch.no_grad():
        first, second = (to_text(captured(Counting(), torch.randn(4, 3)).programs[0]) for _ in range(2))
    assert first == second


def test_definitions_remember_the_users_line():
    backend = captured(Counting(), torch.randn(4, 3))
    (origin,) = next(step.origins for step in backend.definitions if step.tensor.name == "addmm")
    assert (origin.file, origin.code, origin.module) == (__file__, "return self.head(x).tanh()", "head")


def test_views_make_no_definition_and_splitting_stays_affine():
    backend = check(lambda x: x.view(2, 3, 4, 5).permute(2, 0, 1, 3)[1:].exp(), (torch.randn(6, 20),))
    (definition,) = backend.definitions
    assert not any(isinstance(node, Div | Mod) for node in walk(definition.value))


def test_a_cache_update_is_one_scatter_on_the_whole_cache():
    def assign(cache, new):
        cache[1, :, 2:4] = new
        return new + 1

    def copy_rows(cache, new, rows):
        cache[1].index_copy_(1, rows, new)
        return new + 1

    cache, new = torch.randn(3, 2, 8, 4), torch.randn(2, 2, 4)
    for backend in (check(assign, (cache, new)), check(copy_rows, (cache, new, torch.tensor([5, 0])))):
        ((target, source),) = backend.programs[0].updates
        (scatter,) = (step for step in backend.definitions if not step.is_map)
        assert (scatter.tensor, scatter.base) == (source, target)
        assert [axis.extent for axis in scatter.axes] == [2, 2, 4]


def test_strict_shows_the_users_line():
    def function(x):
        return x.sort().values

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as raised:
        torch.compile(function, backend=Evaluated())(torch.randn(4))
    assert isinstance(raised.value.inner_exception, UnsupportedOpError)
    for part in ("aten.sort", __file__, "return x.sort().values"):
        assert part in str(raised.value.inner_exception)


def test_an_op_with_no_lowering_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "tilewright"):
        backend = check(lambda x: (x.t()[1:].sort().values + 1).sort(0), (torch.randn(4, 3),), strict=False)
    assert len(backend.calls) == 2
    assert sum("aten.sort" in record.message for record in caplog.records) == 1


def test_complex_numbers_and_aliases_pass_through_calls():
    def function(x):
        spectrum = torch.fft.rfft(x * 2)
        return spectrum.real + 1, torch.view_as_real(spectrum), x.view(torch.int16)[:, ::2] + 1

    check(function, (torch.randn(3, 8),), strict=False)


def test_sizes_that_depend_on_data():
    def function(x):
        chosen = x[x > 0]
        return (chosen * 2).sum() + chosen.shape[0], x.exp() * x.max().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        backend = check(function, (torch.randn(9),), (torch.randn(9),), strict=False)
    assert "exp" in [step.tensor.name for step in backend.definitions]


def test_an_assert_is_kept_and_is_no_fallback():
    def function(x):
        torch._assert_async((x > 0).all(), "must be positive")
        return x + 1

    with pytest.raises(RuntimeError, match="must be positive"):
        torch.compile(function, backend=Evaluated())(-torch.ones(3))


def test_control_flow():
    def function(x):
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x * 2,))
        steps, grown = torch.while_loop(
            lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (torch.tensor(0), chosen)
        )
        return grown + steps

    check(function, (torch.ones(3),), (-torch.ones(3),))


def test_checkpointing():
    def function(x, weight):
        return checkpoint(lambda x: (x @ weight).sigmoid() @ weight, x, use_reentrant=False)

    check(function, [torch.randn(4, 4, requires_grad=True) for _ in range(2)])


@torch.library.custom_op("capture_test::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_a_custom_op_that_mutates():
    def function(x):
        before = x + 1
        double_(x[1:])
        double_(before)
        return before + x

    check(function, (torch.randn(3, 2),), strict=False)
