"""The grouped product of a mixture of experts."""

import pytest
import torch
from against_eager import no_fallback
from support import Compiled, relative_error
from torch import nn
from transformers.integrations import moe  # noqa: F401  (it defines the op)

import tilewright
from tilewright.passes.analysis.loop_nest import loop_nest_of

pytestmark = no_fallback


class Experts(nn.Module):
    def __init__(self, op, count=4, dtype=torch.float32):
        super().__init__()
        self.op, self.weight = op, nn.Parameter(torch.randn(count, 40, 64, dtype=dtype))

    def forward(self, x, ends):
        return self.op(x.sin(), self.weight.transpose(1, 2), ends).tanh()


def fallback(x, weight, ends):
    return torch.ops.transformers.grouped_mm_fallback(x, weight, ends)


def reference(x, weight, sizes):
    runs = x.sin().double().split([*sizes, len(x) - sum(sizes)])
    return torch.cat([*(run @ w.double().T for run, w in zip(runs, weight)), runs[-1][:, :40] * 0]).tanh()  # noqa: B905


def ends_of(sizes):
    return torch.tensor(sizes).cumsum(0).int()


# Even, with empty groups, with one group, with rows that no group takes, and with fewer rows than groups.
SPLITS = {
    130: [[33, 32, 32, 33], [0, 129, 0, 1], [0, 0, 0, 130], [7, 6, 5, 1], [0, 0, 0, 0]],
    2: [[0, 1, 0, 1], [2, 0, 0, 0]],
}


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"target": "interpreter"}], ids=str)
@pytest.mark.parametrize("rows", SPLITS)
def test_any_split_of_the_rows(rows, options):
    model, x = Experts(fallback), torch.randn(rows, 64) / 8
    compiled = Compiled(model, **options)
    for sizes in SPLITS[rows]:
        torch.testing.assert_close(compiled(x, ends_of(sizes)), reference(x, model.weight, sizes).float())
    assert len(compiled.graphs) == 1
    products = [x for part in compiled.parts for x in loop_nest_of(part.kernel).contractions]
    assert len(products) == 1 and bool(products[0].rows) == (rows > 4), "rows share a weight as it is read"
    assert bool(compiled.graphs[0][0].prepare) == ("freeze" in options)


def test_any_number_of_rows():
    model = Experts(fallback)
    compiled = Compiled(model, dynamic=True, freeze=True)
    for sizes in ([9, 30, 0, 2], [0, 2, 0, 0], [300, 1, 500, 77]):
        x = torch.randn(sum(sizes), 64) / 8
        torch.testing.assert_close(compiled(x, ends_of(sizes)), reference(x, model.weight, sizes).float())


def test_torchs_own_op():
    model, x = Experts(torch._grouped_mm, dtype=torch.bfloat16), torch.randn(48, 64).bfloat16() / 8
    sizes = [16, 0, 8, 24]
    got = Compiled(model)(x, ends_of(sizes))
    assert relative_error(got, reference(x, model.weight, sizes)) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("rows", SPLITS)
def test_quantised_experts(rows, target):
    model, x, sizes = Experts(fallback), torch.randn(rows, 64) / 8, SPLITS[rows][0]
    rounded = tilewright.dequantize(tilewright.quantize(model.weight.detach(), "int4g32"))
    got = Compiled(model, weights="int4g32", target=target)(x, ends_of(sizes))
    assert relative_error(got, reference(x, rounded, sizes)) < 1e-5
