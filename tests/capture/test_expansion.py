"""Inference graphs are expanded one distinct call at a time, or else left to AOTAutograd."""

import pytest
import torch
import torch.nn.functional as F
from support import Compiled
from torch import nn

from tilewright.capture import aot, expansion


@pytest.fixture
def expanded(monkeypatch, tmp_path):
    """Says of each graph whether it was expanded."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    seen = []
    monkeypatch.setattr(aot, "expand", lambda *args: seen.append(expansion.expand(*args)) or seen[-1])
    return lambda: list(map(bool, seen))


def in_place(x, y):
    z = x * 2
    z += y
    return F.relu(z, inplace=True), z.sum()


def rows(x, y):
    z = x + 1
    z[1] = y[0]
    z[:, 0] = 5
    return z.T @ y


def overwrites_an_input(x, y):
    before = x * 2
    x.mul_(y)
    return before + x


def the_same_tensor_under_two_names(x, y):
    z = x + y
    z.contiguous().to(z.dtype).neg_()
    return z


def equal_calls_on_other_values(x, y):
    a, b = x.sin(), y.sin()
    return a - b, b - a, a - a, x + 1, x + 1.5, x.long() + 1, x.long() + 1.0, x.long() + True


def a_dead_base(x, y):
    return (x + y).view(-1).mul_(2)


def a_write_through_a_view(x, y):
    z = x + 1
    z.diagonal().zero_()
    return z * y


def a_view_of_what_is_written(x, y):
    z = x + 1
    first, _ = z.chunk(2)
    z.mul_(y)
    return first + 1


def a_write_through_a_view_of_an_input(x, y):
    x[0].add_(y[1])
    return y * 2


def a_change_of_shape(x, y):
    z = x + y
    z.t_()
    return z + 1


def returns_what_it_wrote(x, y):
    same = x.to(x.device)
    return x * 2, x.add_(y), same, y.contiguous(), x * 2


def autocast_inside(x, y):
    with torch.autocast("cpu"):
        low = x @ y.T
    return low.dtype == torch.bfloat16, (x @ y.T).sin()


EXPANDED = [
    in_place,
    rows,
    overwrites_an_input,
    the_same_tensor_under_two_names,
    equal_calls_on_other_values,
    a_dead_base,
    returns_what_it_wrote,
]
OTHERS = [
    a_write_through_a_view,
    a_view_of_what_is_written,
    a_write_through_a_view_of_an_input,
    a_change_of_shape,
    autocast_inside,
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", EXPANDED + OTHERS)
def test_results_and_writes_are_eagers(function, dynamic, expanded):
    ours = [torch.randn(4, 3), torch.randn(4, 3)]
    eagers = [x.clone() for x in ours]
    torch.testing.assert_close((Compiled(function, dynamic)(*ours), ours), (function(*eagers), eagers))
    assert [x._version > 0 for x in ours] == [x._version > 0 for x in eagers]
    assert expanded() == [function in EXPANDED]


def test_a_write_to_one_of_two_inputs_that_share_memory(expanded):
    ours = torch.randn(5, 3)
    eagers = ours.clone()
    got, want = (
        Compiled(overwrites_an_input, strict=False)(ours[:2], ours[2:4]),
        overwrites_an_input(eagers[:2], eagers[2:4]),
    )
    torch.testing.assert_close((got, ours), (want, eagers))
    assert expanded() == [False]


def test_an_input_that_is_returned_is_the_same_tensor():
    x, y = torch.randn(2, 4, 3).unbind()
    x, y = x.clone(), y.clone()
    _, written, same, other, _ = Compiled(returns_what_it_wrote)(x, y)
    assert written is x and same is x and other is y


def test_equal_random_calls_draw_apart(expanded):
    first, second = Compiled(lambda x: (x + torch.rand(8), x + torch.rand(8)))(torch.zeros(8))
    assert not torch.equal(first, second) and expanded() == [True]


def test_batch_norm_updates_its_statistics(expanded):
    ours, eager, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(6, 3)
    torch.testing.assert_close(
        (Compiled(lambda x: ours(x))(x), ours.state_dict()), (eager(x), eager.state_dict())
    )
    assert expanded() == [True]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.scale = nn.LayerNorm(8), nn.Linear(8, 8), 0.25

    def forward(self, x):
        y = self.linear(self.norm(x)).view(x.shape[0], -1, 2, 4).transpose(1, 2)
        return x + F.scaled_dot_product_attention(y, y, y, scale=self.scale).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_kernels_are_those_of_aot_autograds_graph(dynamic, monkeypatch, tmp_path):
    image = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.GroupNorm(2, 4),
        nn.Flatten(1, 2),
    ]
    model, x, kernels = nn.Sequential(*image, Block(), Block()).eval(), torch.randn(5, 3, 10, 10), []
    for number, expand in enumerate((expansion.expand, lambda *_: None)):
        torch._dynamo.reset()
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / str(number)))
        monkeypatch.setattr(aot, "expand", expand)
        compiled = Compiled(model)
        if dynamic:
            torch._dynamo.mark_dynamic(x, 0)
        compiled(x)
        kernels.append([part.kernel for part in compiled.parts])
    assert kernels[0] == kernels[1]


def test_more_layers_trace_no_more_calls(expanded, monkeypatch):
    calls, original, counts = [], expansion.trace_call, []
    monkeypatch.setattr(expansion, "trace_call", lambda *args: calls.append(1) or original(*args))
    for layers in (2, 5):
        torch._dynamo.reset()
        model, x = nn.Sequential(*(Block() for _ in range(layers))), torch.randn(3, 5, 8)
        compiled = Compiled(model, dynamic=True)
        torch.testing.assert_close(compiled(x), model(x))
        assert {origin.module.partition(".")[0] for x in compiled.parts for origin in x.origins} >= {"0", "1"}
        counts.append(len(calls))
    assert counts[1] == 2 * counts[0] and expanded() == [True, True]


@pytest.mark.parametrize("gradients", [False, True])
def test_an_unbacked_size_runs_in_kernels_and_may_be_1(gradients):
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()).requires_grad_(gradients)
    compiled, counts = (
        torch.compile(model, backend="tilewright", options={"strict": True}),
        torch._dynamo.utils.counters["stats"],
    )
    before = counts["unique_graphs"]
    for rows in (1, 70, 0, 3):
        x = torch.randn(rows, 8)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        got, want = compiled(x), model(x)
        torch.testing.assert_close(got, want)
        if gradients:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model[1].weight) for y in (got, want)))
    assert counts["unique_graphs"] == before + 1


def test_training_with_a_modules_floats_is_traced_once():
    model, x = Block(), torch.randn(3, 5, 8)
    traced = torch._dynamo.utils.counters["aot_autograd"]
    before = traced["total"]
    torch.testing.assert_close(torch.compile(model, backend="tilewright", dynamic=True)(x), model(x))
    assert traced["total"] == before + 1


def test_a_modules_float_is_a_constant_until_it_changes():
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.factor

    model, x = Scaled(), torch.randn(4)
    compiled = Compiled(model, dynamic=True, strict=False)
    for model.factor in (2.5, 3.5, 4.5, 5.5, 2.5):
        torch.testing.assert_close(compiled(x), x * model.factor)
    assert len(compiled.graphs) == 2
