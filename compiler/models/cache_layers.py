"""The layers of a KV cache as a step is traced on them: they write to tensors that the caller owns.

Positions are a tensor's first dimension, and the batch its second. The filled part of a larger buffer is then
contiguous, so the graph knows nothing of its capacity.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from tilewright.ir.arithmetic import torch_dtype
from tilewright.passes.quant.formats import PER_CHANNEL, Format, Half
from tilewright.quant.api import pack_codes, unpack_codes
from tilewright.quant.rounding import Rounded, round_to, values_of

KEY_GROUP = 32  # tokens that share a scale, in a format with no groups of its own

Example = list[tuple[torch.Tensor, str | None]]  # one row of each tensor, and the name of its first dimension


def layer_class(format: Format | None) -> type[PlainLayer]:
    return PlainLayer if format is None or isinstance(format.element, Half) else QuantisedLayer


class PlainLayer(DynamicLayer):
    """Keys and values as `[total, batch, heads, size]`."""

    def __init__(self, stored: list[torch.Tensor], length: int, format: Format | None) -> None:
        super().__init__()
        self.stored, self.past, self.format = stored, stored[0].shape[0] - length, format

    @staticmethod
    def example(keys: torch.Tensor, values: torch.Tensor, format: Any) -> Example:
        """The layer's tensors, for keys and values of one position."""
        return [(x.to(torch_dtype(format.element.dtype)) if format else x, "total") for x in (keys, values)]

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        positions = torch.arange(key_states.shape[2], device=key_states.device) + self.past
        whole = self.append(positions, key_states.permute(2, 0, 1, 3), value_states.permute(2, 0, 1, 3))
        return tuple(x.to(key_states.dtype).permute(1, 2, 0, 3) for x in whole)

    def append(self, positions: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        """Stores new keys and values, and returns those of all positions."""
        pairs = zip(self.stored, (keys, values), strict=True)
        self.stored = [old.index_put((positions,), new.to(old.dtype)) for old, new in pairs]
        return self.stored

    def get_seq_length(self) -> int:
        return self.past


class QuantisedLayer(PlainLayer):
    """As in KIVI, a key's scales are shared along the tokens, and a value's along its channels.

    The tensors are the parts of the keys, those of the values, and the last group's keys as they were. That group is
    rounded anew as it fills.
    """

    format: Format

    @staticmethod
    def example(keys: torch.Tensor, values: torch.Tensor, format: Format) -> Example:
        (codes, *extras), of_values = (
            _parts(round_to(x, format, dim), format) for x, dim in ((keys, 0), (values, 3))
        )
        recent = keys.repeat(format.group or KEY_GROUP, 1, 1, 1)
        return [
            (codes, "total"),
            *((x, "groups") for x in extras),
            *((x, "total") for x in of_values),
            (recent, None),
        ]

    def append(self, positions: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        format, past, (*parts, recent) = self.format, self.past, self.stored
        of_keys, of_values = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        size, total, per_channel = len(recent), parts[0].shape[0], replace(format, group=PER_CHANNEL)

        def count(stop: int) -> torch.Tensor:
            return torch.arange(stop, device=keys.device)

        # What lies beyond the last group or token repeats it, and so writes the same again.
        groups = (count((keys.shape[0] + size - 2) // size + 1) + past // size).clamp(max=(total - 1) // size)
        places = (groups[:, None] * size + count(size)).clamp(max=total - 1)
        is_old = (places < past)[..., None, None, None]
        touched = torch.where(is_old, recent[places % size], keys[(places - past).clamp(min=0)])
        codes, *extras = _parts(round_to(touched, per_channel, 1), format)
        of_keys = [
            of_keys[0].index_put((places,), codes),
            *(old.index_put((groups,), new[:, 0]) for old, new in zip(of_keys[1:], extras, strict=True)),
        ]
        new_values = _parts(round_to(values, format, 3), format)
        of_values = [old.index_put((positions,), new) for old, new in zip(of_values, new_values, strict=True)]
        self.stored = [*of_keys, *of_values, touched[-1]]

        key_codes = unpack_codes(of_keys[0], format, keys.shape[3])
        value_codes = unpack_codes(of_values[0], format, values.shape[3])
        return [
            values_of(Rounded(key_codes, *(x[count(total) // size] for x in of_keys[1:])), per_channel, 0),
            values_of(Rounded(value_codes, *of_values[1:]), format, 3),
        ]


def _parts(rounded: Rounded, format: Format) -> list[torch.Tensor]:
    return [pack_codes(rounded.codes, format), *(x for x in rounded[1:] if x is not None)]
