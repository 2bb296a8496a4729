"""Runs a `Packing`: rounds a weight, and puts its bits where the layout wants them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from tilewright.ir.arithmetic import torch_dtype
from tilewright.ir.dtypes import DType
from tilewright.passes.quant.formats import PER_TENSOR, Format, FormatError, Half, Plane, Scale, Table
from tilewright.passes.quant.packing import BitLayout, Packing
from tilewright.quant.coded import codes_of, materialised
from tilewright.quant.matrices import as_matrices, as_weight, rotate
from tilewright.quant.rounding import Rounded, round_to, values_of

_CHUNK = 1 << 19  # values that are rounded at once, so that the temporaries stay in cache

Allocator = Callable[[int, torch.dtype], torch.Tensor]


def _rounded_rows(packing: Packing, weight: torch.Tensor) -> Iterator[tuple[slice, Rounded]]:
    if (codes := codes_of(weight)) and codes.suit(packing):
        yield slice(0, None), codes.read()
        return
    layout, matrices = packing.layout, as_matrices(materialised(weight), packing.arrangement)
    stack, rows, depth = layout.shape
    at_once = layout.format.group == PER_TENSOR or layout.format.scale is Scale.E4M3
    step = rows if at_once else -(-_CHUNK // (stack * depth * layout.panel)) * layout.panel
    for first in range(0, rows, step):
        chunk = matrices[:, first : first + step]
        check_weight(packing.name, chunk, layout.format)
        rounded = round_to(rotate(chunk) if layout.rotated else chunk, layout.format, 2)
        yield slice(first, first + step), rounded


def check_weight(name: str, weight: torch.Tensor, format: Format) -> None:
    """Raises `FormatError` unless the format can hold the weight."""
    if is_freed(weight):
        raise FormatError(f"can't store {name} as {format.name}: free_weights has released it")
    largest = max(abs(float(end)) for end in torch.aminmax(weight))
    if not math.isfinite(largest):
        raise FormatError(f"can't store {name} as {format.name}: it holds NaN or infinite values")
    has_f16_scales = format.scale in (Scale.F16, Scale.BLOCK)
    dtype = (
        format.element.dtype
        if isinstance(format.element, Half)
        else DType.f16
        if has_f16_scales
        else DType.bf16
    )
    if largest > torch.finfo(torch_dtype(dtype)).max:
        raise FormatError(f"can't store {name} as {format.name}: it holds a value as large as {largest:.3g}")


def free(weight: torch.Tensor) -> None:
    """Releases a weight. It keeps its shape and reads as NaN, so that nothing uses or saves it unnoticed."""
    weight.data = weight.new_full((), math.nan).expand(weight.shape)


def is_freed(weight: torch.Tensor) -> bool:
    """Whether `free_weights` has released the weight."""
    return (
        weight.numel() > 1
        and weight.untyped_storage().nbytes() == weight.itemsize
        and math.isnan(weight.detach()[(0,) * weight.dim()])
    )


def pack(packing: Packing, weight: torch.Tensor, allocate: Allocator) -> tuple[torch.Tensor, ...]:
    """The weight, rounded and packed into the packing's results."""
    layout, element = packing.layout, packing.layout.format.element
    parts = {name: allocate(length, torch_dtype(dtype)) for name, (dtype, length) in layout.parts.items()}

    def place(name: str, rows: slice, items: torch.Tensor) -> None:
        items = F.pad(items, (0, 0, 0, -items.shape[1] % layout.panel))
        panels = items.unflatten(1, (-1, layout.panel)).transpose(2, 3)
        target = parts[name].view(items.dtype).view(layout.shape[0], -1, *panels.shape[2:])
        target.narrow(1, rows.start // layout.panel, panels.shape[1]).copy_(panels)

    for rows, rounded in _rounded_rows(packing, weight):
        for plane in layout.planes:
            place(f"codes{plane.bits}", rows, _words(rounded.codes, layout, plane))
        for name in parts.keys() & {"scales", "offsets"}:
            place(name, rows, getattr(rounded, name).expand(*rounded.codes.shape[:2], layout.groups))
        for name in parts.keys() & {"block_scales", "block_offsets"}:
            place(name, rows, getattr(rounded, name))
        if rounded.tensor_scale is not None:
            parts["tensor_scale"].copy_(rounded.tensor_scale)
    if isinstance(element, Table):
        parts["table"].zero_()[: len(element.values)] = torch.tensor(element.values)
    if layout.balanced:
        codes = codes_of(weight)
        parts["balance"][:] = 1 if codes is None or codes.balance is None else codes.balance
    return tuple(parts.values())


def _words(codes: torch.Tensor, layout: BitLayout, plane: Plane) -> torch.Tensor:
    per_word = layout.per_word(plane)
    codes = F.pad(codes, (0, layout.words(plane) * per_word - codes.shape[-1]))
    if per_word == 1:
        return codes
    if len(layout.planes) > 1:
        codes = codes >> plane.low & (1 << plane.bits) - 1
    # With four ways the fields move four at a time, as the bytes of a little-endian word.
    together = 4 if layout.ways == 4 else 1
    word = torch.uint8 if layout.word.size == 1 else torch.int32
    units = codes.contiguous().view(word) if together > 1 else codes.to(word)
    shifts = [layout.shift(plane, field) for field in range(0, per_word, together)]
    fields = units.unflatten(-1, (-1, len(shifts))).unbind(-1)
    words = torch.zeros_like(fields[0], memory_format=torch.contiguous_format)
    for field, shift in zip(fields, shifts, strict=True):
        words |= field << shift
    return words


def dequantised(packing: Packing, weight: torch.Tensor) -> torch.Tensor:
    """The weight that the kernels compute with, in the original's shape and type."""
    if (codes := codes_of(weight)) and codes.suit(packing):
        return materialised(weight)
    values = torch.cat([values_of(x, packing.layout.format, 2) for _, x in _rounded_rows(packing, weight)], 1)
    return as_weight(rotate(values) if packing.layout.rotated else values, packing.arrangement, weight)
