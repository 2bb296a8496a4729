"""Kinds of kernels that must not fall off a cliff: what each writes or reads, and that it gives eager's answer."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import check as check_with_gradients
from against_eager import no_fallback
from support import Compiled, check
from torch import nn

from tilewright.ir.index import Axis, evaluate
from tilewright.passes.analysis.work import flops, trip_count
from tilewright.passes.cpu.vector_axis import wrap_of
from tilewright.passes.debug import overrides

pytestmark = no_fallback
TARGETS = pytest.mark.parametrize("target", ["cpu", "interpreter"])


def scale_a_row(x):
    x[9].mul_(3)


def raise_the_diagonal(x):
    x.diagonal().add_(1)


def rows_in_turn(x):
    for row in range(1, 4):
        x[row] = x[row - 1].sin() + x[row]


@TARGETS
@pytest.mark.parametrize("update", [scale_a_row, raise_the_diagonal, rows_in_turn])
def test_an_update_costs_what_it_touches(update, target):
    x, compiled = torch.randn(50, 70), Compiled(update, target=target)
    want = x.clone()
    update(want), compiled(x)
    torch.testing.assert_close(x, want)
    assert 0 < max(trip_count(part.kernel.axes) for part in compiled.parts) <= 70


@torch.library.custom_op("data_movement::fill_row", mutates_args=["x"])
def fill_row(x: torch.Tensor, row: torch.Tensor) -> None:
    x[3] = row


def test_a_custom_op_writes_to_its_operand_and_to_no_copy():
    def function(x, row):
        fill_row(x, row.sin())

    x, row, compiled = torch.zeros(50, 70), torch.randn(70), Compiled(function, strict=False)
    compiled(x, row)
    torch.testing.assert_close(x, torch.zeros(50, 70).index_copy(0, torch.tensor([3]), row.sin()[None]))
    assert compiled.largest_written == 70


@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (4, 2), (5, 3)])
def test_a_transposed_convolution_multiplies_no_zeros_between_pixels(taps, stride):
    x, weight = torch.randn(1, 8, 40, 40), torch.randn(8, 16, taps, taps)
    compiled = check(lambda x, weight: F.conv_transpose2d(x, weight, stride=stride), x, weight)
    needed = 2 * x.numel() * weight[0].numel()
    assert needed <= sum(flops(part.kernel) for part in compiled.parts) < 1.25 * needed


MOVEMENTS = {
    "roll": lambda x: x.roll((3, -5), (1, 2)),
    "repeat": lambda x: x.repeat(1, 1, 3)[..., 7:],
    "flip": lambda x: x.flip(2) + x,
    "every third": lambda x: x[..., 1::3] * x[..., 2::3][..., : x[..., 1::3].size(-1)].sum(),
    "interleave": lambda x: torch.stack([x, x.sin()], -1).flatten(2),
    "reflect": lambda x: F.pad(x, (20, 3, 0, 2), "reflect"),
    "replicate": lambda x: F.pad(x, (-2, 19, 1, 1), "replicate"),
    "running sum": lambda x: x.flatten(0, 1).repeat(9, 1).cumsum(1),
    "resize": lambda x: F.interpolate(x[None], scale_factor=(0.6, 2.5), mode="bicubic"),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, (2, 10)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MOVEMENTS)
def test_rows_that_are_not_contiguous(name, dynamic):
    check_with_gradients(MOVEMENTS[name], (torch.randn(2, 5, 38, requires_grad=True),), dynamic=dynamic)


def test_where_an_access_wraps():
    n = Axis("n", 200)
    assert [evaluate(wrap_of((n + 45) % 50, n, 16), {n: at}) for at in (0, 4, 5)] == [5, 1, 50]
    assert wrap_of(n + 2 * (n // 28), n, 16) is not None
    for offset in (n % 12, 2 * (n % 50), n // 50, n % 50 + n // 60):  # more than two runs, or no runs
        assert wrap_of(offset, n, 16) is None


@pytest.mark.parametrize(("way", "axes"), [("merged", 4), ("apart", 5)])
def test_a_convolutions_rows_merge_or_stay_apart(way, axes):
    def function(x, weight):
        return F.conv2d(x, weight, groups=3)

    with overrides(decisions=[f"rows:convolution={way}"]):
        compiled = check(function, torch.randn(2, 12, 9, 23), torch.randn(12, 4, 3, 3))
    assert [len(part.kernel.axes) for part in compiled.parts] == [axes]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@TARGETS
def test_bags_of_embeddings(mode, target):
    bags = nn.EmbeddingBag(30, 20, mode=mode, padding_idx=4)
    ids, offsets = torch.randint(30, (40,)), torch.tensor([0, 0, 7, 8, 25, 40])
    torch.testing.assert_close(Compiled(bags, target=target)(ids, offsets), bags(ids, offsets))
