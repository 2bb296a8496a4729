import math
import re

import numpy as np
import pytest
import torch
from support import Compiled

from tilewright.cpu.codegen.emitter import emit
from tilewright.jit import link
from tilewright.jit.target import named_targets

# The most units in the last place that each may be off by.
UNARY = dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "atan"], 2)
UNARY |= dict.fromkeys(["sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "tan"], 4)
UNARY |= {"tanh": 6, "erf": 8, "erfc": 8, "lgamma": 8}
BINARY = {"pow": 2, "atan2": 3, "fmod": 0}
EDGES = [0.0, math.inf, math.nan, 0.5, 1, 2, 3, 8, 88.72, 88.73, 89.4, 103.9, 104, 709.7, 710.4, 745, math.pi]


def edges(dtype):
    info = torch.finfo(dtype)
    sizes = torch.tensor([*EDGES, info.max, info.tiny, info.tiny * info.eps, 1 + info.eps], dtype=dtype)
    return torch.cat([sizes, -sizes])


def arguments(name, dtype):
    """Numbers of every magnitude, many of ordinary size, and the edges."""
    width, count = torch.int32 if dtype is torch.float32 else torch.int64, 100_000
    anything = torch.randint(torch.iinfo(width).min, torch.iinfo(width).max, (2, count), dtype=width).view(
        dtype
    )
    usual = torch.randn(2, count, dtype=dtype) * 10 ** torch.empty(2, count, dtype=dtype).uniform_(-1, 2.5)
    pairs = torch.cartesian_prod(edges(dtype), edges(dtype)).T
    return list(torch.cat([anything.nan_to_num(), usual, pairs], 1)[: 1 + (name in BINARY)])


def exact_value(name, inputs):
    """In NumPy's widest float where it has the function, since eager's float64 overflows early in some."""
    function = getattr(np, {"pow": "power"}.get(name, re.sub("^a", "arc", name)), None)
    if function is None:
        return getattr(torch, name)(*(x.double() for x in inputs)).numpy()
    return function(*(x.numpy().astype(np.longdouble) for x in inputs))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_accurate_to_a_few_units_in_the_last_place(dtype):
    inputs = {name: arguments(name, dtype) for name in UNARY | BINARY}
    results = Compiled(lambda inputs: {name: getattr(torch, name)(*x) for name, x in inputs.items()})(inputs)
    for name, most in (UNARY | BINARY).items():
        got, exact = results[name].numpy(), exact_value(name, inputs[name])
        rounded = exact.astype(got.dtype)
        finite, zero = np.isfinite(rounded), rounded == 0
        np.testing.assert_array_equal(got[~finite], rounded[~finite], name)
        np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(rounded[zero]), name)
        # Near its zeros left of the origin, lgamma is a difference of larger numbers.
        size = abs(rounded) + got.dtype.type(8) * (name == "lgamma") * (inputs[name][0].numpy() < 0)
        assert (abs(got - exact) / np.spacing(size))[finite].max() <= most, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_results_are_exact(dtype):
    n = torch.arange(11, dtype=dtype)
    bases = torch.arange(-5, 11, dtype=dtype)[:, None]
    powers = (bases.long() ** n.long()).to(dtype)
    got = Compiled(lambda: (bases**n, n.exp2(), powers[7].log2(), powers[-1].log10()))()
    is_exact = powers.double() == bases.long() ** n.long()
    assert torch.equal(got[0][is_exact], powers[is_exact])
    assert torch.equal(torch.stack(got[1:]), torch.stack([powers[7], n, n]))


@pytest.mark.parametrize("target", ["cpu:avx2", "cpu:neon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_they_are_inline_vector_code(target, dtype):
    names = [name for name in UNARY | BINARY if name not in ("sin", "cos", "tan", "fmod")]
    compiled = Compiled(
        lambda x: sum(getattr(torch, name)(*[x] * (1 + (name in BINARY))) for name in names), target=target
    )
    compiled(torch.ones(1024, dtype=dtype))
    cpu = named_targets()[target]
    (source,) = (emit(part.program, cpu) for part in compiled.parts)
    assert f"@llvm.fma.v{cpu.vector_bytes // dtype.itemsize}f{8 * dtype.itemsize}" in source
    assert not {"bl", "callq"} & {*link.assembly(source, cpu).split()}
