"""Gives a rewritten op's result the dimension order that eager's has."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.capture.sizes import example


def memory_order(x: Tensor) -> tuple[int, ...]:
    """The dimensions, outermost first."""
    return tuple(
        sorted(range(x.dim()), key=lambda dim: (-example(x.stride()[dim]), example(x.shape[dim]) == 1))
    )


def same_strides(x: Tensor, y: Tensor) -> bool:
    steps = zip(x.shape, x.stride(), y.stride(), strict=True)
    return all(example(size) < 2 or example(a) == example(b) for size, a, b in steps)


def copy_in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x.clone(memory_format=torch.contiguous_format)
    dense = x.permute(*order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(x.dim())])
