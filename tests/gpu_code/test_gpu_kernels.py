"""Each kind of kernel against eager, from the model down to Triton. The interpreter checks every address."""

import pytest
import torch
from gpu_kernels import KERNELS
from support import Compiled, relative_error
from torch.utils._pytree import tree_leaves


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
