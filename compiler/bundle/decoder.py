"""Calls a causal model's bundle as one calls the model: tokens and a cache in, logits and the cache out.

Its graph takes `input_ids`, `attention_mask`, `position_ids`, and then the tensors of the cache.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tilewright.bundle.signature import Input, InputError
from tilewright.bundle.structure import Record

if TYPE_CHECKING:
    from tilewright.bundle.loading import Bundle

INPUTS = (
    "input_ids: i64[batch, length], attention_mask: i64[batch, past + length] (optional), past_key_values"
)
_FIRST_CAPACITY = 256


class KVCache:
    """The keys and values of the tokens so far. A call adds to it in place."""

    def __init__(self, tensors: Sequence[Input], batch: int, device: torch.device) -> None:
        self.length = 0
        self.tensors = [
            torch.empty(0, batch, *x.shape[2:], dtype=x.dtype, device=device)  # type: ignore[call-overload]
            for x in tensors
        ]

    def get_seq_length(self) -> int:
        return self.length

    def with_room_for(self, count: int) -> list[torch.Tensor]:
        total = self.length + count
        if total > len(self.tensors[0]):
            with torch.inference_mode(False):
                for number, old in enumerate(self.tensors):
                    new = old.new_empty(max(_FIRST_CAPACITY, total + total // 2), *old.shape[1:])
                    new[: self.length] = old[: self.length]
                    self.tensors[number] = new
        return [tensor[:total] for tensor in self.tensors]


class CausalOutput(Record):
    @property
    def cache(self) -> KVCache:
        """Newer releases of transformers use this name."""
        return self["past_key_values"]


def _parameters(
    input_ids: Any,
    attention_mask: Any = None,
    position_ids: Any = None,
    past_key_values: Any = None,
    *,
    cache: Any = None,
    use_cache: bool | None = None,
) -> tuple[Any, ...]:
    return input_ids, attention_mask, position_ids, past_key_values or cache, use_cache is not False


def decode(bundle: Bundle, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Record:
    try:
        ids, mask, positions, cache, keeps_cache = _parameters(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(inspect.signature(_parameters).parameters)
        raise InputError(
            f"the call has{str(error).partition('()')[2].removeprefix(' got')}; expected {names}"
        ) from None
    if not (isinstance(ids, torch.Tensor) and ids.dim() == 2):
        found = f"the shape {list(ids.shape)}" if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise InputError(f"input_ids: expected {bundle.signature.inputs[0]}, but got {found}")
    batch, length = ids.shape
    if cache is None:
        cache = KVCache(bundle.signature.inputs[3:], batch, ids.device)
    if not isinstance(cache, KVCache) or len(cache.tensors) != len(bundle.signature.inputs) - 3:
        raise InputError("past_key_values: expected None, or what an earlier call of this bundle returned")
    if cache.tensors[0].shape[1] != batch:
        raise InputError(
            f"input_ids: expected a batch of {cache.tensors[0].shape[1]}, as in the cache, not {batch}"
        )
    total = cache.length + length
    if mask is None:
        mask = ids.new_ones(batch, total)
    elif isinstance(mask, torch.Tensor) and mask.shape != (batch, total):
        wanted = f"[{batch}, {total}], for {cache.length} cached and {length} new tokens"
        raise InputError(f"attention_mask: expected the shape {wanted}, but got {list(mask.shape)}")
    if positions is None:
        positions = torch.arange(cache.length, total, device=ids.device)[None]
    if isinstance(positions, torch.Tensor) and positions.shape == (1, length):
        positions = positions.expand(batch, length)
    (logits,) = bundle.run([ids, mask, positions, *cache.with_room_for(length)])
    cache.length = total
    return CausalOutput(logits=logits, past_key_values=cache) if keeps_cache else Record(logits=logits)
