import math
import operator

import pytest
import torch
import torch.nn.functional as F
from support import Compiled, check, relative_error
from torch import nn, randn

from tilewright.ir.index import hint
from tilewright.passes.analysis.work import flops
from tilewright.passes.plan.memory import assign_slots


def rotary(x, weight, cos, sin):
    x = F.rms_norm(x, (64,), weight, eps=1e-6)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def swiglu(x, weight):
    gate, up = (x @ weight).chunk(2, -1)
    return F.silu(gate) * up


def separable(x, depthwise, pointwise):
    return F.conv2d(F.conv2d(x, depthwise, padding=1, groups=8).relu(), pointwise)


ONE_KERNEL = {
    "residual norm": (lambda x, y, w: F.layer_norm(x + y, (96,), w, w), (9, 96), (9, 96), (96,)),
    "group norm": (lambda x, w: F.silu(F.group_norm(x, 4, w, w)), (2, 16, 9, 9), (16,)),
    "rotary": (rotary, (2, 3, 10, 64), (64,), (10, 64), (10, 64)),
    "swiglu": (swiglu, (50, 64), (64, 256)),
    "gate and up": (lambda x, a, b: F.silu(x @ a) * (x @ b), (50, 64), (64, 96), (64, 96)),
    "qkv": (lambda x, q, k, v: (x @ q, x @ k, x @ v), (50, 64), (64, 64), (64, 32), (64, 32)),
    "prologue and epilogue": (
        lambda x, y, w, b: F.gelu(F.linear(x + y, w, b)),
        (33, 70),
        (33, 70),
        (45, 70),
        (45,),
    ),
    "norm after matmul": (lambda x, w: F.layer_norm(x @ w, (96,)), (70, 64), (64, 96)),
    "softmax after matmul": (lambda x, w: (x @ w / 8).softmax(-1), (70, 64), (64, 96)),
    "sum after matmul": (lambda x, w: (x @ w).relu().sum(1), (200, 64), (64, 96)),
    "mlp": (lambda x, a, b: F.gelu(x @ a) @ b, (200, 32), (32, 128), (128, 32)),
    "separable convolution": (separable, (1, 8, 12, 12), (8, 1, 3, 3), (24, 8, 1, 1)),
    "pad and cat": (lambda x, y: torch.cat([F.pad(x, (1, 2)), y.tanh()], 1) * 2, (9, 7), (9, 20)),
    "many pieces": (lambda x: torch.cat([x * i for i in range(7)], 1), (9, 7)),
    "transpose": (lambda x, y: (x.T.contiguous() + y).exp(), (67, 53), (53, 67)),
}


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_fuses_into_one_kernel(name, target):
    function, *shapes = ONE_KERNEL[name]
    assert len(check(function, *map(randn, shapes), target=target).launches) == 1


def test_an_embedding_fuses_into_its_norm():
    compiled = check(
        lambda i, t: F.layer_norm(F.embedding(i, t), (64,)), torch.randint(50, (3, 9)), randn(50, 64)
    )
    assert len(compiled.launches) == 1


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_foreach_step_is_one_kernel_in_place(target):
    def step(weights, gradients, averages):
        torch._foreach_lerp_(averages, gradients, 0.1)
        torch._foreach_add_(weights, averages, alpha=-0.01)

    ours = [[randn(shape) for shape in [(33, 7), (5,), (3, 3, 3)] * 4] for _ in range(3)]
    eagers = [[x.clone() for x in tensors] for tensors in ours]
    compiled = Compiled(step, target=target)
    compiled(*ours)
    step(*eagers)
    torch.testing.assert_close(ours, eagers)
    assert len(compiled.launches) == 1


def test_freezing_folds_batch_norm_and_constant_subgraphs():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm = nn.Conv2d(8, 32, 1, bias=False), nn.BatchNorm2d(32)
            self.low_rank = nn.Parameter(randn(32, 4))

        def forward(self, x):
            return (
                self.norm(self.convolution(x))
                + (self.low_rank @ self.low_rank.T).sum(1)[:, None, None].tanh()
            )

    model, x = Block().eval(), randn(2, 8, 5, 6)
    model.norm.running_var.uniform_(0.5, 2)
    model.norm.running_mean.normal_()
    compiled = Compiled(model, freeze=True)
    assert relative_error(compiled(x), model(x)) < 1e-6
    (part,) = compiled.parts
    assert flops(part.kernel) == 2 * 32 * 30 * (2 * 8 + 2)


CONVOLUTIONS = [
    (nn.Conv1d, (2, 6, 40), {"stride": 2, "padding": 3, "dilation": 2}),
    (nn.Conv2d, (2, 6, 11, 13), {"padding": 1}),
    (nn.Conv2d, (1, 6, 11, 13), {"stride": (2, 1), "groups": 2}),
    (nn.Conv2d, (1, 18, 11, 13), {"padding": 1, "groups": 18}),
    (nn.Conv3d, (1, 6, 5, 6, 7), {"padding": (1, 0, 1)}),
    (nn.ConvTranspose1d, (2, 6, 9), {"stride": 3, "dilation": 2}),
    (nn.ConvTranspose2d, (1, 6, 5, 6), {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
    (nn.ConvTranspose3d, (1, 6, 2, 2, 3), {"stride": (1, 1, 2)}),
]


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"target": "interpreter"}], ids=str)
@pytest.mark.parametrize(("kind", "shape", "settings"), CONVOLUTIONS)
def test_convolutions_need_no_im2col_buffer(kind, shape, settings, options):
    model, x = nn.Sequential(kind(shape[1], 18, 3, **settings), nn.ReLU()), randn(shape)
    compiled = Compiled(model, **options)
    got, want = compiled(x), model(x)
    assert relative_error(got, want) < 1e-6
    assert got.stride() == want.stride()
    padded_operand = 2 * max(x.numel(), model[0].weight.numel())
    # The phases of a transposed convolution fill whole strides.
    margins = model[0].stride if model[0].transposed else [0] * (want.dim() - 2)
    padded_result = want.shape[:2].numel() * math.prod(map(operator.add, want.shape[2:], margins))
    assert compiled.largest_written <= max(padded_operand, padded_result)


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_pooling(target):
    def pool(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, (3, 4))

    check(pool, randn(2, 5, 11, 14), target=target)


def test_no_kernel_only_transposes_between_convolutions():
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(300, 300, 1), nn.ReLU()) for _ in range(3)))
    x = randn(1, 300, 6, 6)
    compiled = Compiled(model, freeze=True)
    assert relative_error(compiled(x), model(x)) < 1e-6
    assert [part.program.name for part in compiled.parts] == ["contraction"] * 3
    # Between them the channels are innermost, whatever the input and the output have.
    assert [hint(axis.extent) for axis in compiled.parts[1].kernel.axes] == [36, 300]


def test_repeated_layers_share_code_and_memory():
    model, x = (
        nn.Sequential(*(nn.Sequential(nn.Linear(300, 300), nn.Tanh()) for _ in range(12))),
        randn(8, 300),
    )
    compiled = Compiled(model)
    assert relative_error(compiled(x), model(x)) < 1e-6
    assert len({part.program for part in compiled.parts}) == 1
    plan = compiled.graphs[0][0]
    assert len(assign_slots(plan.launches, set(plan.visible))[1]) == 2


def test_long_chains_and_nested_diamonds_stay_linear():
    def chain(x):
        for _ in range(600):
            x = x.tanh() + 0.1
        return x

    def diamonds(x):
        for _ in range(50):
            x = (x + x.T) * 0.5 + x.roll(1, 0) * 0.01
        return x

    assert len(check(chain, randn(8, 8)).launches) <= 24
    assert sum(flops(part.kernel) for part in check(diamonds, randn(8, 8)).parts) <= 4 * 50 * 4 * 64


def test_long_sums_keep_their_accuracy():
    x = torch.full((2_000_000, 8), 0.1)
    check(lambda x: (x.sum(0), x.sum(), x.T @ x), x, tolerance=1e-4)
