"""A graph that was lowered before is not traced again, unless something that tracing depends on differs."""

import copy
import logging

import pytest
import torch
from support import Compiled
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tilewright import backend
from tilewright.capture import aot
from tilewright.faults import FallbackWarning


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """Gains an item for each ATen graph that tracing makes."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    seen, original = [], aot._name_inputs
    monkeypatch.setattr(aot, "_name_inputs", lambda *args: seen.append(1) or original(*args))
    return seen


def anew(function, dynamic=None, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="tilewright", dynamic=dynamic, options=options)


def afresh(function, *inputs, **options):
    torch._dynamo.reset()
    return Compiled(function, **options)(*inputs)


def test_other_weights_and_constants_give_their_own_answer_with_no_tracing(traces):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.tensor([1.0, 2.0, 3.0])

    for _ in range(2):
        model, x = Model(5, 3), torch.randn(4, 5)
        torch.testing.assert_close(afresh(model, x, freeze=True), model(x))
    assert len(traces) == 1


def test_a_recalled_graph_counts_its_writes(traces):
    for _ in range(2):
        cache, x = torch.zeros(4, 3), torch.randn(3)
        assert torch.equal(afresh(lambda cache, x: cache[1].add_(x).sum(), cache, x), x.sum())
        assert torch.equal(cache[1], x)
        assert cache._version == 1
    assert len(traces) == 1


def test_layout_aliasing_and_the_default_type_are_part_of_the_key(traces):
    def function(x, y):
        x.add_(1)
        return x * y + torch.ones(3)

    def pairs():
        whole = torch.arange(18.0).view(6, 3)
        return [(whole[:3].clone(), whole[3:]), (whole[:3].clone().T, whole[3:]), (whole[:3], whole[:3])]

    for ours, eagers in zip(pairs(), pairs(), strict=True):
        assert torch.equal(afresh(function, *ours, strict=False), function(*eagers))
    inputs = pairs()[0]
    torch.set_default_dtype(torch.float64)
    try:
        assert afresh(function, *inputs).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(traces) == 4


def test_a_view_of_an_input_is_recalled_as_a_view(traces):
    x = torch.randn(4)
    for _ in range(2):
        assert afresh(lambda x: (x[1:], x + 1), x)[0]._base is x
    assert len(traces) == 1


def test_a_users_function_is_always_traced(traces):
    scale = [2]

    @torch.compiler.allow_in_graph
    def scaled(x):
        return x * scale[0]

    x = torch.randn(4)
    for scale[0] in (2, 3):
        assert torch.equal(afresh(lambda x: scaled(x), x), x * scale[0])
    assert len(traces) == 2


@pytest.mark.parametrize("gradients", [False, True])
def test_a_recalled_graph_keeps_the_guards_that_tracing_added(gradients, traces):
    def function(x):
        return torch.nn.functional.adaptive_avg_pool1d(x, 4).sin()

    def check(compiled, length):
        x = torch.randn(3, length, requires_grad=gradients)
        torch.testing.assert_close(compiled(x), function(x))

    check(anew(function, dynamic=True), 12)
    count, recalled = len(traces), anew(function, dynamic=True)
    check(recalled, 12)
    assert len(traces) == count
    for length in (16, 13, 4):
        check(recalled, length)
    check(anew(function, dynamic=True), 14)


def test_another_example_in_the_same_range_is_recalled(traces):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    for rows in (20, 30):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(afresh(model, x, dynamic=True), model(x))
    assert len(traces) == 1


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.norm(self.first(x))
        return checkpoint(lambda x: self.last(x.tanh()), hidden, use_reentrant=False).square().sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_is_recalled_with_its_backward_graph_and_may_retain_it(dynamic, traces):
    for _ in range(2):
        ours, x = Trained(), torch.randn(5, 8)
        eager = copy.deepcopy(ours)
        for loss in (anew(ours, dynamic, strict=True)(x), eager(x)):
            loss.backward(retain_graph=True)
            loss.backward()
        torch.testing.assert_close(ours.state_dict(), eager.state_dict())
        torch.testing.assert_close(ours.first.weight.grad, eager.first.weight.grad, atol=1e-5, rtol=1e-4)
    assert len(traces) == 2


def test_autocast_is_part_of_the_key(traces):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    for is_on in (False, True, False, True):
        with torch.autocast("cpu", enabled=is_on):
            assert anew(model)(x).dtype is model(x).dtype
    assert len(traces) == 4


@pytest.mark.parametrize("gradients", [False, True])
def test_a_recalled_graph_falls_back_to_eager_after_a_fault(gradients, traces, monkeypatch):
    def results(function):
        result = function(x)
        return [result, *(torch.autograd.grad(result.sum(), x) if gradients else ())]

    def function(x):
        return (x * torch.tensor([1.0, 2.0, 3.0])).softmax(0) ** 2

    x = torch.randn(4, 3, requires_grad=gradients)
    results(anew(function))
    count = len(traces)
    monkeypatch.setattr(backend, "compile_program", lambda *_: 1 / 0)
    with pytest.warns(FallbackWarning, match="ZeroDivisionError"):
        torch.testing.assert_close(results(anew(function)), results(function))
    assert len(traces) == count


def test_a_recalled_backward_graph_keeps_tangents(traces):
    x = torch.randn(5, requires_grad=True)
    for _ in range(2):
        result = anew(lambda x: x.sin())(x)
        with forward_ad.dual_level():
            (gradient,) = torch.autograd.grad(
                result, x, forward_ad.make_dual(torch.ones(5), torch.full((5,), 2.0))
            )
            torch.testing.assert_close(forward_ad.unpack_dual(gradient).tangent, 2 * x.cos())
    assert len(traces) == 2


def test_an_op_in_aten_is_named_again_and_refused_under_strict(traces, caplog):
    def function(x):
        return (x + 1).sort().values

    for _ in range(2):
        with caplog.at_level(logging.INFO, "tilewright"):
            afresh(function, torch.randn(4), strict=False)
    assert caplog.text.count("sort") == 2 and len(traces) == 1
    with pytest.raises(Exception, match="sort"):
        afresh(function, torch.randn(4))
