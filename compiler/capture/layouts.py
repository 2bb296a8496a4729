"""Gives a rewritten op's result the dimension order that eager's has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from tilewright.capture.sizes import example

aten = torch.ops.aten


def example_results(op: Any, *args: Any, **kwargs: Any) -> Any:
    """What an op gives for fake tensors, corrected where eager's CPU kernel has other strides."""
    results = op(*args, **kwargs)
    if op is aten.log_sigmoid_forward.default and args[0].is_cpu:
        return tuple(x.contiguous() for x in results)
    keeps_format = op in (aten.max_unpool2d.default, aten.channel_shuffle.default)
    if (keeps_format or (op is aten.roll.default and _moves_every_dim(*args))) and args[0].is_cpu:
        return results.contiguous(memory_format=suggest_memory_format(args[0]))
    return results


def _moves_every_dim(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> bool:
    steps = zip(shifts, dims, strict=False)
    return x.dim() > 3 and bool(dims) and all(example(s) % max(example(x.shape[d]), 1) for s, d in steps)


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
