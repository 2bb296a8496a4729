"""A causal Hugging Face model as one step: it appends some tokens to a KV cache, and gives their logits.

A cache tensor is `[total, batch, heads, size]`. With positions outermost, the filled part of a larger buffer
is contiguous, so the graph knows nothing of its capacity.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from tilewright.models.model import Model, parameters_of


class _Layer(DynamicLayer):
    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        super().__init__()
        self.stored, self.past = [keys, values], keys.shape[0] - length

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        positions = torch.arange(key_states.shape[2], device=key_states.device) + self.past
        pairs = zip(self.stored, (key_states, value_states), strict=True)
        self.stored = [old.index_put((positions,), new.permute(2, 0, 1, 3)) for old, new in pairs]
        return tuple(stored.permute(1, 2, 0, 3) for stored in self.stored)

    def get_seq_length(self) -> int:
        return self.past


class Step(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.wrapped_ = module
        self.accepted = {p.name for p in parameters_of(module)}
        self.cache_name = "cache" if "cache" in self.accepted else "past_key_values"

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        cache: list[Any],
    ) -> torch.Tensor:
        pairs = zip(cache[::2], cache[1::2], strict=True)
        layers: Any = [_Layer(keys, values, input_ids.shape[1]) for keys, values in pairs]
        extra: dict[str, Any] = {self.cache_name: Cache(layers=layers)}
        if "position_ids" in self.accepted:
            extra["position_ids"] = position_ids
        result = self.wrapped_(input_ids=input_ids, attention_mask=attention_mask, use_cache=True, **extra)
        # Written only at the end, the graph is quicker to trace. The passes still update the cache in place.
        for old, new in zip(cache, (new for layer in layers for new in layer.stored), strict=True):
            old.copy_(new)
        return result.logits


@torch.no_grad()
def cached_step(model: Model) -> Model | None:
    """The model as a step on a KV cache, or None unless each layer's state is plain keys and values."""
    module: Any = model.module
    ids = model.arguments["input_ids"]
    step = Step(module)
    with model.running():
        result = module(input_ids=ids[:1, :2], use_cache=True)
    layers = getattr(getattr(result, step.cache_name, None), "layers", None)
    # A window is also in the mask, so a layer that has one may keep all its keys.
    if not layers or any(type(x) not in (DynamicLayer, DynamicSlidingWindowLayer) for x in layers):
        return None
    batch, length = ids.shape
    total = length + 3  # tracing takes sizes that are equal in the example to be always equal
    states = [state for layer in layers for state in (layer.keys, layer.values)]
    arguments = {
        "input_ids": ids,
        "attention_mask": ids.new_ones(batch, total),
        "position_ids": torch.arange(length, device=ids.device).repeat(batch, 1),
        "cache": [x.new_zeros(total, batch, x.shape[1], x.shape[3]) for x in states],
    }
    tokens = {0: "batch", 1: "length"}
    dims = {"input_ids": tokens, "attention_mask": {0: "batch", 1: "total"}, "position_ids": tokens}
    dims |= {f"cache.{number}": {0: "total", 1: "batch"} for number in range(len(states))}
    return Model(model.name, step, arguments, positional=len(arguments), dims=dims)
