"""`interpolate`, one dimension at a time. torch's own rule gathers every corner of every result at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.capture.composites import widened
from tilewright.capture.ops.table import named_arguments, overloads
from tilewright.capture.sizes import example

CUBIC = -0.75  # the slope of the cubic's weight at a distance of 1

# Resizes one dimension to a size, given any factor that was asked for and whether corners align.
Resize = Callable[[Tensor, int, Any, float | None, bool], Tensor]


def _nearest(centre: float, x: Tensor, dim: int, size: Any, factor: float | None, _: bool) -> Tensor:
    length = x.size(dim)
    if statically_known_true(size % length == 0) and (not factor or factor.is_integer()):
        repeated = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], size // length, *x.shape[dim + 1 :])
        return repeated.flatten(dim, dim + 1)
    positions = torch.arange(size, dtype=torch.float32, device=x.device) + centre
    return x.index_select(
        dim, (positions * (1 / factor if factor else length / size)).long().clamp_max(length - 1)
    )


def _weighted(taps: int, x: Tensor, dim: int, size: Any, factor: float | None, align: bool) -> Tensor:
    """Linear interpolation with 2 taps, and cubic with 4."""
    length, positions = x.size(dim), torch.arange(size, dtype=x.dtype, device=x.device)[:, None]
    if taps == 2 and statically_known_true(size == length):
        return x
    if align:
        source = positions * ((length - 1) / torch.sym_max(size - 1, 1))
    else:
        source = (positions + 0.5) * (1 / factor if factor else length / size) - 0.5
    source = source.clamp_min(0) if taps == 2 else source
    steps = torch.arange(1 - taps // 2, 1 + taps // 2, device=x.device)
    distance = (source - source.floor() - steps).abs()
    if taps == 2:
        weights = 1 - distance
    else:
        near = ((CUBIC + 2) * distance - (CUBIC + 3)) * distance * distance + 1
        weights = torch.where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * CUBIC)
    taken = x.index_select(dim, (source.floor().long() + steps).clamp(0, length - 1).flatten())
    trailing = [1] * (x.dim() - 1 - dim)
    return (taken.unflatten(dim, (size, taps)) * weights.view(size, taps, *trailing)).sum(dim + 1)


# Each with the channels from which a GPU's result is channels-last, if its input is.
_RESIZES: dict[str, tuple[Resize, int]] = {
    "upsample_nearest1d.vec upsample_nearest3d.vec": (partial(_nearest, 0), 0),
    "upsample_nearest2d.vec": (partial(_nearest, 0), 4),
    "_upsample_nearest_exact1d.vec _upsample_nearest_exact3d.vec": (partial(_nearest, 0.5), 0),
    "_upsample_nearest_exact2d.vec": (partial(_nearest, 0.5), 4),
    "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec": (partial(_weighted, 2), 16),
    "upsample_bicubic2d.vec": (partial(_weighted, 4), 0),
}


def _interpolate(op: Any, resize: Resize, least_channels: int, x: Tensor, *args: Any) -> Tensor:
    if not x.is_floating_point() or statically_known_true(x.numel() == 0):
        return NotImplemented
    given = named_arguments(op, (x, *args), {})
    factors: Sequence[Any] = given["scale_factors"] or [None] * (x.dim() - 2)
    sizes = upsample_compute_output_size(x.shape, given["output_size"], given["scale_factors"])
    # Only the last dimension needs a gather of single elements, so it goes where the tensor is smallest.
    grows = [example(size) > example(length) for size, length in zip(sizes, x.shape[2:], strict=True)]
    result = widened(x)
    for dim in sorted(range(len(sizes)), key=lambda dim: 1 if dim == len(sizes) - 1 else 2 * grows[dim]):
        result = resize(result, dim + 2, sizes[dim], factors[dim], given.get("align_corners", False))
    is_plain = x.is_cuda and x.size(1) < least_channels
    return result.to(
        x.dtype, memory_format=torch.contiguous_format if is_plain else suggest_memory_format(x), copy=True
    )


RULES = {op: partial(_interpolate, op, *row) for names, row in _RESIZES.items() for op in overloads(names)}
