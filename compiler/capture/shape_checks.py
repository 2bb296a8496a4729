"""Checks on shapes that eager makes and torch's tracing leaves out.

A kernel trusts its operands' shapes. Comparing them while tracing also puts a guard on symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _expect(source: Tensor, shape: Sequence[Any]) -> None:
    torch._check(source.dim() == len(shape), lambda: f"expected the shape {shape}, not {source.shape}")
    for size, wanted in zip(source.shape, shape, strict=True):
        torch._check(size == wanted, lambda: f"expected the shape {shape}, not {source.shape}")


def _region(view: Callable[..., Tensor], x: Tensor, source: Tensor, *args: Any) -> None:
    _expect(source, view(x, *args).shape)


def _slices(x: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any, **__: Any) -> None:
    torch._check(index.dim() <= 1, lambda: "the index must be a vector")
    if x.dim() and source.dim():
        shape = list(x.shape)
        shape[dim] = index.numel()
        _expect(source, shape)
    else:
        torch._check(source.numel() == index.numel(), lambda: "expected one element for each index")


def _selection(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *_: Any) -> None:
    if all(index is None or index.dtype in (torch.int32, torch.int64) for index in indices):
        shape = aten.index.Tensor(x, indices).shape
        values.expand([1] * (values.dim() - len(shape)) + list(shape))


def _bias(bias: Tensor, left: Tensor, right: Tensor, **_: Any) -> None:
    bias.expand(*left.shape[:-1], *right.shape[max(right.dim() - 1, 1) :])


# Keyed by the words that `overloads` reads.
SHAPE_CHECKS: dict[str, Callable[..., None]] = {
    "slice_scatter": partial(_region, aten.slice.Tensor),
    "select_scatter": partial(_region, aten.select.int),
    "diagonal_scatter": partial(_region, aten.diagonal.default),
    "index_add.default index_copy.default index_reduce.default": _slices,
    "index_put.default": _selection,
    "addmm.default addmv": _bias,
}
