"""Puts a bundle's KV cache inside one of transformers', which its generation code and its users hold."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from transformers.cache_utils import DynamicLayer

from tilewright.bundle.kv_cache import KVCache
from tilewright.bundle.signature import InputError

if TYPE_CHECKING:
    from tilewright.bundle.bundle import Bundle


def adopted(theirs: Any, bundle: Bundle, ids: torch.Tensor) -> KVCache | None:
    """Our cache inside theirs. An empty one gets a new one, and one that another model has filled has none."""
    own = getattr(theirs, "self_attention_cache", theirs)
    if theirs.get_seq_length() > 0:
        return getattr(own.layers[0], "cache", None)
    cache = KVCache(bundle, len(ids), ids.device)
    numbers = range(1 if cache.is_quantised else len(cache.tensors) // 2)
    own.layers = [_Layer(cache, number) for number in numbers]
    if own is not theirs:
        theirs.cross_attention_cache.layers = [_CrossLayer(cache, number) for number in numbers]
    return cache


class _Layer(DynamicLayer):
    """A view of one layer. A change is made to all the layers at once, when the first is asked."""

    is_initialized = True

    def __init__(self, cache: KVCache, number: int) -> None:
        self.cache, self.number, self.is_first = cache, number, number == 0

    def tensor(self, place: int) -> torch.Tensor:
        if self.cache.is_quantised:
            raise InputError("a quantised KV cache holds codes, and no keys or values to read")
        return self.cache.tensors[place][: self.cache.length].permute(1, 2, 0, 3)

    keys = property(lambda self: self.tensor(2 * self.number))
    values = property(lambda self: self.tensor(2 * self.number + 1))

    def update(self, *_: Any, **__: Any) -> Any:
        raise InputError("only the bundle that has filled this cache can add to it")

    def get_seq_length(self) -> int:
        return self.cache.length

    def reorder_cache(self, rows: torch.Tensor) -> None:
        if self.is_first:
            self.cache.reorder_cache(rows)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(
            torch.arange(self.cache.batch, device=self.cache.device).repeat_interleave(repeats)
        )

    def crop(self, length: int) -> None:
        if self.is_first:
            self.cache.crop(length)

    def reset(self) -> None:
        self.cache.length = 0


class _CrossLayer(_Layer):
    def __init__(self, cache: KVCache, number: int) -> None:
        super().__init__(cache, number)
        self.is_first = False

    def tensor(self, place: int) -> torch.Tensor:
        return self.cache.cross[place]

    def get_seq_length(self) -> int:
        return self.cache.source_length if self.cache.cross else 0
