"""Each kind of kernel against eager, from the model down to Triton. The interpreter checks every address."""

import pytest
import torch
from gpu_kernels import KERNELS
from support import Compiled, relative_error
from torch.utils._pytree import tree_leaves

from tilewright.passes.machine import gpu_machine
from tilewright.triton import engine


def check(function, inputs, device, **options):
    """At least as near to float64 as eager is, give or take a rounding."""
    wide = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    compiled = Compiled(function, target="interpreter" if device == "cpu" else None, **options)
    results = compiled(*(x.to(device) for x in inputs))
    for got, eager, want in zip(*map(tree_leaves, (results, function(*inputs), wide)), strict=True):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        rounding = torch.finfo(got.dtype).eps if got.is_floating_point() else 0
        assert relative_error(got.cpu(), want) <= relative_error(eager, want) + rounding * (
            4 if got.itemsize > 2 else 0.5
        )
    return compiled


@pytest.mark.parametrize("kind", KERNELS)
def test_kernel_matches_eager(device, kind):
    function, inputs = KERNELS[kind]
    check(function, inputs(), device)


@pytest.fixture
def stand_in(monkeypatch):
    """Makes the interpreter run the source of another GPU."""
    return lambda target: monkeypatch.setattr(engine, "GPU", gpu_machine(target))


def linear(columns=70, depth=200, dtype=torch.bfloat16):
    return torch.nn.Linear(depth, columns, dtype=dtype).requires_grad_(False)


@pytest.mark.parametrize(
    ("weights", "activations", "rows", "target", "sign"),
    [
        ("int4g32", None, 19, "cuda:90", "tl.interleave"),
        ("int4g32", None, 1, "cuda:80", "tl.dot"),
        ("int4g32", None, 19, "hip:gfx942", "tl.dot"),
        ("int3g64sym", None, 19, "cuda:90", "tl.interleave"),
        ("int8", None, 19, "cuda:90", "tl.dot"),
        ("nf4", None, 19, "cuda:90", "tl.dot"),
        ("nvfp4", None, 19, "cuda:90", "tl.dot"),
        ("mxfp4", None, 19, "cuda:100", "tl.dot_scaled"),
        ("mxfp8", None, 1, "cuda:90", "tl.dot_scaled"),
        ("int4g32", "int8", 19, "cuda:80", "out_dtype=tl.int32"),
        ("int8sym", "int8", 19, "cuda:90", "out_dtype=tl.int32"),
        ("int8", "int8", 19, "hip:gfx942", "out_dtype=tl.int32"),
        ("e4m3", "fp8", 19, "cuda:89", "tl.float8e4nv"),
        ("int4g64", "fp8", 19, "cuda:90", "tl.float8e4nv"),
        ("e4m3", "fp8", 19, "cuda:80", "tl.bfloat16"),
        ("mxfp4", "fp8", 19, "cuda:100", '"e4m3"'),
    ],
)
def test_narrow_formats_give_what_the_cpu_does(device, stand_in, weights, activations, rows, target, sign):
    """The CPU decodes the same codes in float32, with none of the GPU's tricks."""
    stand_in(target)
    layer, x = linear(), torch.randn(rows, 200).bfloat16()
    oracle = "cpu" if device == "cpu" else "interpreter"  # a GPU's machine may lack llvmlite
    want = Compiled(layer, weights=weights, activations=activations, target=oracle)(x)
    options = {"target": "interpreter"} if device == "cpu" else {}
    compiled = Compiled(layer.to(device), weights=weights, activations=activations, **options)
    assert relative_error(compiled(x.to(device)).cpu(), want) < 2**-8
    if device == "cpu":
        ((plan, engine),) = compiled.graphs
        assert sign in engine.source(plan.launches[-1])
