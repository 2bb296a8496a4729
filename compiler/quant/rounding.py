"""Rounds tensors to a format's codes, and back, in plain torch ops that also trace and compile."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake

from tilewright.ir.arithmetic import torch_dtype
from tilewright.passes.quant.formats import (
    E4M3,
    PER_TENSOR,
    SUPERBLOCK,
    Float,
    Format,
    Half,
    Integer,
    Scale,
    Table,
)

Scaled = Integer | Float | Table

_MANTISSA_BITS, _BIAS = 23, 127  # of fp32
_NAN_POWER = 255


class Rounded(NamedTuple):
    """A tensor as unpacked codes. Along the grouped dimension, its scales and offsets have one entry a group."""

    codes: torch.Tensor  # uint8, one for each value; an integer's counts from its lowest value
    scales: torch.Tensor | None = None  # as the format stores them
    offsets: torch.Tensor | None = None
    tensor_scale: torch.Tensor | None = None  # float32
    block_scales: torch.Tensor | None = None  # float16, one for each superblock
    block_offsets: torch.Tensor | None = None


def round_to(x: torch.Tensor, format: Format, dim: int) -> Rounded:
    """The codes, scales and offsets of `x` in a format. Groups run along `dim`, which is not negative."""
    element = format.element
    if isinstance(element, Half):
        return Rounded(x.to(torch_dtype(element.dtype)))
    length = x.shape[dim]
    groups = grouped(x.float(), format.group_size(length), dim)
    within = list(range(groups.dim())) if format.group == PER_TENSOR else [dim + 1]
    rounded = _scales(groups, within, format, dim)
    steps, offsets = (x.unsqueeze(dim + 1) for x in _of_groups(rounded, format, dim))
    codes = nearest_codes((groups - offsets if format.has_offset else groups) / nonzero(steps), element)
    return rounded._replace(codes=codes.flatten(dim, dim + 1).narrow(dim, 0, length))


def _scales(groups: torch.Tensor, within: list[int], format: Format, dim: int) -> Rounded:
    """All but the codes, for values that are cut into groups."""
    element: Any = format.element

    def each(x: torch.Tensor) -> torch.Tensor:
        return x.squeeze(dim + 1)

    if format.scale is Scale.POWER:
        return Rounded(groups, each(_shared_exponents(groups.abs().amax(within, keepdim=True), element)))
    if format.scale is Scale.E4M3:
        wanted = each(groups.abs().amax(within, keepdim=True)) / element.largest
        tensor_scale = wanted.amax() / E4M3.largest
        return Rounded(groups, _float_codes(wanted / nonzero(tensor_scale), E4M3), None, tensor_scale)
    if format.scale is Scale.BLOCK:
        per_block, offsets, block_offsets = SUPERBLOCK // format.group, None, None
        if format.has_offset:
            offsets, block_offsets = _in_bytes(groups.amin(dim + 1).clamp(max=0), per_block, dim)
            low = offsets * _spread(block_offsets.float(), per_block, offsets.shape[dim], dim)
            wanted = (groups.amax(dim + 1) - low) / element.high
        else:
            wanted = each(_fit(groups, within, element)).float()
        scales, block_scales = _in_bytes(wanted, per_block, dim)
        return Rounded(groups, scales, offsets, None, block_scales, block_offsets)
    dtype = torch_dtype(format.scale.dtype)
    if format.has_zero_point:
        low, high = (each(x(groups, within, keepdim=True)) for x in (torch.amin, torch.amax))
        low, high = low.clamp(max=0), high.clamp(min=0)
        scales = _away_from_zero((high - low) / element.high).to(dtype)
        return Rounded(groups, scales, nearest_codes(-low / nonzero(scales.float()), element))
    fitted = (
        _fit_with_offset(groups, within, element) if format.has_offset else [_fit(groups, within, element)]
    )
    return Rounded(groups, *(each(x).to(dtype) for x in fitted))


def _in_bytes(x: torch.Tensor, per_block: int, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Signed bytes that are rounded outwards, and the float16 that multiplies each block of them."""
    units = _away_from_zero(grouped(x, per_block, dim).abs().amax(dim + 1) / 127).clamp(min=2**-14).half()
    steps = x / _spread(units.float(), per_block, x.shape[dim], dim)
    return steps.abs().ceil().copysign(steps).to(torch.int8), units


def _spread(x: torch.Tensor, times: int, length: int, dim: int) -> torch.Tensor:
    return x.repeat_interleave(times, dim).narrow(dim, 0, length)


def values_of(rounded: Rounded, format: Format, dim: int) -> torch.Tensor:
    """The fp32 values that rounded codes stand for."""
    if isinstance(format.element, Half):
        return rounded.codes.float()
    steps, offsets = steps_of(rounded, format, dim)
    values = element_values(rounded.codes, format.element) * steps
    return values + offsets if format.has_offset else values


def steps_of(rounded: Rounded, format: Format, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp32 scale and offset of each code, in shapes that broadcast."""
    (steps, offsets), length = _of_groups(rounded, format, dim), rounded.codes.shape[dim]
    if format.group > 0:
        steps = _spread(steps, format.group_size(length), length, dim)
        offsets = _spread(offsets, format.group_size(length), length, dim) if format.has_offset else offsets
    return steps, offsets


def _of_groups(rounded: Rounded, format: Format, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp32 scale and offset of each group."""
    assert rounded.scales is not None

    def times(x: torch.Tensor, blocks: torch.Tensor | None) -> torch.Tensor:
        if blocks is None:
            return x
        return x * _spread(blocks.float(), SUPERBLOCK // format.group, x.shape[dim], dim)

    steps = times(_scale_values(rounded.scales, rounded.tensor_scale, format), rounded.block_scales)
    if rounded.offsets is None:
        return steps, steps.new_zeros([1] * steps.dim())
    offsets = times(rounded.offsets.float(), rounded.block_offsets)
    return steps, -offsets * steps if format.has_zero_point else offsets


def grouped(x: torch.Tensor, size: int, dim: int) -> torch.Tensor:
    """`x` with `dim` cut into groups. A short last one is filled with its last value, which keeps its range."""
    if missing := -x.shape[dim] % size:
        last = x.narrow(dim, x.shape[dim] - 1, 1)
        x = torch.cat([x, last.expand([missing if d == dim else -1 for d in range(x.dim())])], dim)
    return x.unflatten(dim, (-1, size))


def nonzero(scales: torch.Tensor) -> torch.Tensor:
    return torch.where(scales == 0, 1.0, scales)


def _away_from_zero(x: torch.Tensor) -> torch.Tensor:
    """`x` rounded outwards to bfloat16. A scale that is rounded down would clip the largest values."""
    rounded = ((x.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    return torch.where(x.isfinite(), rounded, math.nan).bfloat16()


def _fit(groups: torch.Tensor, within: list[int], element: Scaled) -> torch.Tensor:
    if isinstance(element, Integer) and element.high - element.low <= 2:
        # With two or three values, a scale that reaches the largest weight would lose all the others.
        sizes = groups.abs()
        kept = sizes >= sizes.mean(within, keepdim=True) * (0.7 if element.bits > 1 else 0)
        total, count = (x.sum(within, keepdim=True) for x in (sizes * kept, kept))
        return (total / count).bfloat16()
    low, high = groups.amin(within, keepdim=True), groups.amax(within, keepdim=True)
    if isinstance(element, Integer) and -element.low > element.high:
        # The negative side has one value more, so the scale's sign turns the longer side of the group to it.
        plain, turned = (
            torch.maximum(a / element.high, b / element.low) for a, b in ((high, low), (-low, -high))
        )
        return _away_from_zero(torch.where(plain <= turned, plain, -turned))
    return _away_from_zero(torch.maximum(high, -low) / element.largest)


def _fit_with_offset(
    groups: torch.Tensor, within: list[int], element: Integer
) -> tuple[torch.Tensor, torch.Tensor]:
    if element.bits == 1:
        mean = groups.mean(within, keepdim=True)
        spread = (groups - mean).abs().mean(within, keepdim=True)
        return (2 * spread).bfloat16(), (mean - spread).bfloat16()
    low, high = groups.amin(within, keepdim=True), groups.amax(within, keepdim=True)
    towards_zero = (low.view(torch.int32) & -0x10000).view(torch.float32).bfloat16()
    offsets = torch.where(low < 0, _away_from_zero(low), towards_zero)
    # Halving first keeps the widest range finite.
    return _away_from_zero((high / 2 - offsets.float() / 2) / (element.high / 2)), offsets


def _shared_exponents(peaks: torch.Tensor, element: Scaled) -> torch.Tensor:
    """The peak's exponent, less that of the largest element."""
    exponents = (peaks.view(torch.int32) >> _MANTISSA_BITS) - math.floor(math.log2(element.largest))
    return torch.where(peaks.isfinite(), exponents.clamp(0, _NAN_POWER - 1), _NAN_POWER).to(torch.uint8)


def _scale_values(scales: torch.Tensor, tensor_scale: torch.Tensor | None, format: Format) -> torch.Tensor:
    if format.scale is Scale.POWER:
        powers = (scales.int() << _MANTISSA_BITS).clamp(min=1 << _MANTISSA_BITS - 1).view(torch.float32)
        return torch.where(scales == _NAN_POWER, math.nan, powers)
    return scales.float() if tensor_scale is None else element_values(scales, E4M3) * tensor_scale


def nearest_codes(x: torch.Tensor, element: Scaled) -> torch.Tensor:
    """The codes of the nearest elements. Ties go to even, and large values saturate."""
    if isinstance(element, Float):
        return _float_codes(x, element)
    if isinstance(element, Table):
        values = x.new_tensor(element.values)
        bounds = (values[:-1] + values[1:]) / 2
        # A comparison with each bound fuses, and a search is quicker in eager.
        if torch.compiler.is_compiling() or is_fake(x):  # torch 2.11 sets no flag under AOTAutograd
            return (x.unsqueeze(-1) > bounds).sum(-1).to(torch.uint8)
        return torch.bucketize(x.contiguous(), bounds, out_int32=True).to(torch.uint8)
    if element.bits == 1 and element.low:
        return (x >= 0).to(torch.uint8)
    steps = (x if element.unit == 1 else x / element.unit).round().clamp(element.low, element.high)
    return (steps - element.low if element.low else steps).to(torch.uint8)


def _float_codes(x: torch.Tensor, element: Float) -> torch.Tensor:
    least = _BIAS + 1 - element.bias
    magnitudes = x.abs().nan_to_num(0).clamp(max=element.largest)
    exponents = (magnitudes.view(torch.int32) >> _MANTISSA_BITS).clamp(min=least)
    per_step = (2 * _BIAS + element.mantissa - exponents << _MANTISSA_BITS).view(torch.float32)
    codes = (exponents - least << element.mantissa) + (magnitudes * per_step).round().int()
    return (codes | x.signbit().int() << element.bits - 1).to(torch.uint8)


def element_values(codes: torch.Tensor, element: Scaled) -> torch.Tensor:
    if isinstance(element, Integer):
        values = codes.float() + element.low if element.low else codes.float()
        return values if element.unit == 1 else values * element.unit
    return torch.tensor(element.values, dtype=torch.float32, device=codes.device)[codes.long()]
