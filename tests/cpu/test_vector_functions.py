import math

import pytest
import torch
from support import Compiled

SPECIAL = [
    0.0,
    -0.0,
    math.inf,
    -math.inf,
    math.nan,
    1e-45,
    -1e-45,
    1e-38,
    88.72,
    88.73,
    -103.9,
    -104.0,
    1.0,
    3e38,
]


def every_magnitude():
    bits = torch.arange(0, 0x7F800000, 1021, dtype=torch.int32)
    return torch.cat([bits.view(torch.float32), -bits.view(torch.float32), torch.tensor(SPECIAL)])


@pytest.mark.parametrize(
    ("function", "ulps"), [(torch.exp, 2), (torch.log, 2), (torch.tanh, 6), (torch.erf, 8)]
)
def test_accurate_to_a_few_units_in_the_last_place(function, ulps):
    x = every_magnitude()
    got, exact = Compiled(function)(x), function(x.double())
    rounded = exact.float()
    finite = rounded.isfinite()
    torch.testing.assert_close(got[~finite], rounded[~finite], equal_nan=True, rtol=0, atol=0)
    spacing = torch.nextafter(rounded.abs(), torch.tensor(math.inf)) - rounded.abs()
    assert ((got - exact).abs() / spacing)[finite].max() <= ulps
    assert torch.equal(got.signbit()[finite], rounded.signbit()[finite])


@pytest.mark.parametrize("function", [torch.exp, torch.log, torch.tanh, torch.erf])
def test_they_are_inline_vector_code(function):
    compiled = Compiled(function)
    compiled(torch.ones(1024))
    ((plan, engine),) = compiled.graphs
    source = engine.source(plan.launches[0])
    assert f"@llvm.fmuladd.v{engine.machine.vector_bytes // 4}f32" in source
    assert all("@llvm." in line for line in source.splitlines() if line.startswith("declare"))
