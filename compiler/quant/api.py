"""`tilewright.quantize` and `tilewright.dequantize`, for eager and for compiled code."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tilewright.passes.quant.formats import Format, Half, Integer, format_named, planes_of
from tilewright.quant.rounding import Rounded, round_to, values_of


@dataclass(frozen=True)
class Quantized:
    """A quantised tensor. Only the last dimension of `codes` is packed, so a cache is written by position."""

    format: str
    dim: int  # groups run along it
    length: int  # of the last dimension
    dtype: torch.dtype
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    tensor_scale: torch.Tensor | None = None
    source: torch.Tensor | None = None  # where it needs a gradient
    block_scales: torch.Tensor | None = None
    block_offsets: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in _part_names(self.format))

    def unpacked_codes(self) -> torch.Tensor:
        """One byte for each value. A signed integer is in two's complement, and a float has its usual bits."""
        format = format_named(self.format)
        codes, element = unpack_codes(self.codes, format, self.length), format.element
        if isinstance(element, Integer) and element.low <= -1:
            return (codes.int() + int(element.low)).to(torch.int8)
        return codes if isinstance(element, Half) else codes.to(torch.uint8)


def quantize(x: torch.Tensor, format: str, dim: int = -1) -> Quantized:
    """Round `x` to a format, with its groups or channels running along `dim`."""
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        raise TypeError(
            f"quantize takes a floating-point tensor, not {getattr(x, 'dtype', type(x).__name__)}"
        )
    if not -x.dim() <= dim < x.dim() or x.numel() == 0:
        raise ValueError(f"can't quantize dimension {dim} of a tensor of shape {list(x.shape)}")
    dim %= x.dim()
    parts = dict(zip(_part_names(format), _round_and_pack(x.detach(), format, dim), strict=True))
    source = x if x.requires_grad and torch.is_grad_enabled() else None
    return Quantized(format, dim, x.shape[-1], x.dtype, source=source, **parts)


def dequantize(quantized: Quantized) -> torch.Tensor:
    """The values, in the type of the original. Gradients pass straight through, as if nothing was rounded."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"dequantize takes the result of quantize, not {type(quantized).__name__}")
    parts = [getattr(quantized, name) for name in _part_names(quantized.format)]
    values = _unpack_values(parts, quantized.format, quantized.dim, quantized.length).to(quantized.dtype)
    return values if quantized.source is None else values + (quantized.source - quantized.source.detach())


@torch.compiler.assume_constant_result
def _part_names(name: str) -> tuple[str, ...]:
    return ("codes", *format_named(name).extras)


# Dynamo need not look inside these. AOTAutograd traces them to plain ops, which fuse like any others.
@torch.compiler.allow_in_graph
def _round_and_pack(x: torch.Tensor, name: str, dim: int) -> list[torch.Tensor]:
    format = format_named(name)
    codes, *extras = round_to(x, format, dim)
    return [pack_codes(codes, format), *(part for part in extras if part is not None)]


@torch.compiler.allow_in_graph
def _unpack_values(parts: list[torch.Tensor], name: str, dim: int, length: int) -> torch.Tensor:
    format = format_named(name)
    extras = dict(zip(format.extras, parts[1:], strict=True))
    return values_of(Rounded(unpack_codes(parts[0], format, length), **extras), format, dim)


def _shifts(bits: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(0, 8, bits, dtype=torch.int32, device=like.device).unsqueeze(-1)


def pack_codes(codes: torch.Tensor, format: Format) -> torch.Tensor:
    """The codes in bytes. Equal parts of a row share bytes, so neighbours decode with one shift along a vector."""
    if isinstance(format.element, Half) or format.element.bits == 8:
        return codes.contiguous()
    planes = []
    for plane in planes_of(format.element):
        fields = codes.int() >> plane.low & (1 << plane.bits) - 1
        parts = F.pad(fields, (0, -codes.shape[-1] % (8 // plane.bits))).unflatten(-1, (8 // plane.bits, -1))
        planes.append((parts << _shifts(plane.bits, codes)).sum(-2, dtype=torch.int32).to(torch.uint8))
    return torch.cat(planes, -1) if len(planes) > 1 else planes[0]


def unpack_codes(packed: torch.Tensor, format: Format, length: int) -> torch.Tensor:
    if isinstance(format.element, Half) or format.element.bits == 8:
        return packed
    codes, start = None, 0
    for plane in planes_of(format.element):
        size = (length * plane.bits + 7) // 8
        stored = packed.narrow(-1, start, size).unsqueeze(-2).int()
        fields = (stored >> _shifts(plane.bits, packed) & (1 << plane.bits) - 1).flatten(-2)[..., :length]
        codes, start = fields if codes is None else codes | fields << plane.low, start + size
    assert codes is not None
    return codes
