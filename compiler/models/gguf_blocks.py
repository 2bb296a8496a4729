"""The codes and scales in the blocks of a GGUF tensor. Each type is a list of its fields, in the order of the file."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import torch

from tilewright.quant.rounding import Rounded


class _Bits(NamedTuple):
    """Bits of each code. Consecutive codes lie in `run` consecutive bytes, and then in their next bits."""

    width: int
    low: int  # their place in the code
    run: int


_NIBBLES, _FIFTH_BITS = _Bits(4, 0, 16), _Bits(1, 4, 1)
_K_START = (("block_scales", 2), ("block_offsets", 2), ("six bits", 12))
BLOCKS: dict[str, tuple[tuple[str | _Bits, int], ...]] = {
    "Q4_0": (("scales", 2), (_NIBBLES, 16)),
    "Q4_1": (("scales", 2), ("offsets", 2), (_NIBBLES, 16)),
    "Q5_0": (("scales", 2), (_FIFTH_BITS, 4), (_NIBBLES, 16)),
    "Q5_1": (("scales", 2), ("offsets", 2), (_FIFTH_BITS, 4), (_NIBBLES, 16)),
    "Q8_0": (("scales", 2), ("signed codes", 32)),
    "Q4_K": (*_K_START, (_Bits(4, 0, 32), 128)),
    "Q5_K": (*_K_START, (_Bits(1, 4, 32), 32), (_Bits(4, 0, 32), 128)),
    "Q6_K": ((_Bits(4, 0, 64), 128), (_Bits(2, 4, 32), 64), ("signed scales", 16), ("block_scales", 2)),
    "IQ4_NL": (("scales", 2), (_NIBBLES, 16)),
}


def read_blocks(kind: str, data: torch.Tensor) -> Rounded:
    """The rounded matrix whose rows are these rows of bytes."""
    fields, sizes = zip(*BLOCKS[kind], strict=True)
    pieces = data.unflatten(1, (-1, sum(sizes))).split(list(sizes), 2)
    planes, parts = [], {}
    for field, piece in zip(fields, pieces, strict=True):
        if isinstance(field, _Bits):
            shifts = torch.arange(0, 8, field.width, dtype=torch.uint8)[:, None]
            bits = piece.unflatten(2, (-1, 1, field.run)) >> shifts & (1 << field.width) - 1
            planes.append(bits << field.low if field.low else bits)
        elif field == "signed codes":
            planes.append(piece ^ 128)
        elif field == "signed scales":
            parts["scales"] = piece.view(torch.int8)
        elif field == "six bits":
            scales, lows, rest = piece.view(torch.int8).split(4, 2)
            parts["scales"] = torch.cat([scales & 63, rest & 15 | scales >> 2 & 48], 2)
            parts["offsets"] = -torch.cat([lows & 63, rest >> 4 & 15 | lows >> 2 & 48], 2)
        else:
            parts[field] = piece.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.float16)
    codes = reduce(torch.bitwise_or, (plane.flatten(1) for plane in planes))
    return Rounded(codes, **{name: x.flatten(1) for name, x in parts.items()})
