"""A Hugging Face model that generates, as one step: it appends some tokens to a KV cache, and gives their logits.

An encoder-decoder has two more functions: its encoder, and what makes that one's result into the keys and values of
cross-attention.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from tilewright.models.cache_layers import layer_class
from tilewright.models.model import Model, parameters_of
from tilewright.passes.quant.formats import Format


class _Wrapper(torch.nn.Module):
    """Holds the whole model, so that its weights have the same names in every function."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.wrapped_ = module
        self.accepted = {p.name for p in parameters_of(module)}
        self.cache_name = "cache" if "cache" in self.accepted else "past_key_values"

    def first_cache(self, ids: torch.Tensor, hidden: torch.Tensor | None = None) -> Any:
        """The cache that the model itself makes for some tokens."""
        if hidden is None:
            result = self.wrapped_(input_ids=ids, use_cache=True)
        else:
            result = self.wrapped_(
                decoder_input_ids=ids, encoder_outputs=BaseModelOutput(hidden), use_cache=True
            )
        return getattr(result, self.cache_name, None)


class Encoder(_Wrapper):
    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        return self.wrapped_.get_encoder()(**inputs)[0].contiguous()


def _cross_tensors(cache: Any) -> list[torch.Tensor]:
    return [
        x.contiguous() for layer in cache.cross_attention_cache.layers for x in (layer.keys, layer.values)
    ]


class Cross(_Wrapper):
    def forward(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        # The rest of the decoder is dead code.
        cache = self.first_cache(hidden.new_zeros(hidden.shape[0], 1, dtype=torch.int64), hidden)
        return _cross_tensors(cache)


class Step(_Wrapper):
    def __init__(self, module: Any, format: Format | None, layers: int, width: int) -> None:
        super().__init__(module)
        self.format, self.layers, self.width = format, layers, width

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        cache: list[Any],
    ) -> torch.Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        return self._logits(inputs, input_ids.shape[1], cache, None)

    def _logits(
        self, inputs: dict[str, Any], length: int, cache: list[Any], cross: Cache | None
    ) -> torch.Tensor:
        each, kind = len(cache) // self.layers, layer_class(self.format)
        layers: Any = [kind(cache[n : n + each], length, self.format) for n in range(0, len(cache), each)]
        whole = Cache(layers=layers) if cross is None else EncoderDecoderCache(Cache(layers=layers), cross)
        inputs = {name: x for name, x in inputs.items() if name in self.accepted or "position" not in name}
        result = self.wrapped_(**inputs, use_cache=True, **{self.cache_name: whole})
        # Written only at the end, the graph is quicker to trace. The passes still update the cache in place.
        for old, new in zip(cache, (new for layer in layers for new in layer.stored), strict=True):
            old.copy_(new)
        return result.logits


class DecoderStep(Step):
    def forward(  # type: ignore[override]
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        encoder_mask: torch.Tensor,
        cross: list[Any],
        cache: list[Any],
    ) -> torch.Tensor:
        layers: Any = [DynamicLayer() for _ in cross[::2]]
        for layer, keys, values in zip(layers, cross[::2], cross[1::2], strict=True):
            layer.keys, layer.values, layer.is_initialized = keys, values, True
        inputs = {
            "decoder_input_ids": input_ids,
            "decoder_attention_mask": attention_mask,
            "decoder_position_ids": position_ids,
            # Only its shape is read, since the keys and values are there.
            "encoder_outputs": BaseModelOutput(cross[0].new_zeros(*encoder_mask.shape, self.width)),
        }
        if self.wrapped_.main_input_name == "input_ids":
            inputs["attention_mask"] = encoder_mask
        return self._logits(inputs, input_ids.shape[1], cache, Cache(layers=layers))


@torch.no_grad()
def cached_step(model: Model, format: Format | None = None) -> Model | None:
    """The model as a step on a KV cache in a format, or None unless each layer's state is plain keys and values."""
    module: Any = model.module
    is_causal = "decoder_input_ids" not in model.arguments
    ids = model.arguments["input_ids" if is_causal else "decoder_input_ids"]
    with model.running():
        functions = {} if is_causal else _encoder_functions(model)
        hidden = functions["cross"].arguments["hidden"] if functions else None
        cache = _Wrapper(module).first_cache(ids[:1, :2] if is_causal else ids[:, :1], hidden)
    layers = getattr(cache if is_causal else getattr(cache, "self_attention_cache", None), "layers", None)
    # A window is also in the mask, so a layer that has one may keep all its keys.
    if not layers or any(type(x) not in (DynamicLayer, DynamicSlidingWindowLayer) for x in layers):
        return None
    tokens = {0: "batch", 1: "length"} if is_causal else model.dims["decoder_input_ids"]
    batch, length = ids.shape
    # Tracing takes sizes that are equal in the example to be always equal.
    taken = {*(max(size, 2) for size in model.sizes.values()), *(hidden.shape if functions else ())}  # type: ignore[union-attr]
    total, groups = itertools.islice((n for n in itertools.count(length + 3) if n not in taken), 2)
    arguments: dict[str, Any] = {
        "input_ids": ids,
        "attention_mask": ids.new_ones(batch, total),
        "position_ids": torch.arange(length, device=ids.device).repeat(batch, 1),
    }
    dims = {"input_ids": tokens, "attention_mask": {0: tokens[0], 1: "total"}, "position_ids": tokens}
    if hidden is not None:
        source = functions["cross"].dims["hidden"]
        cross = _cross_tensors(cache)
        arguments |= {"encoder_mask": ids.new_ones(hidden.shape[:2]), "cross": cross}
        dims["encoder_mask"] = source
        dims |= {f"cross.{n}": {2 * dim: name for dim, name in source.items()} for n in range(len(cross))}
    firsts = ([x[:1, :, :1].permute(2, 0, 1, 3) for x in (layer.keys, layer.values)] for layer in layers)
    rows = (row for keys, values in firsts for row in layer_class(format).example(keys, values, format))
    arguments["cache"] = []
    for number, (x, name) in enumerate(rows):
        count = {"total": total, "groups": groups, None: len(x)}[name]
        arguments["cache"].append(x.new_zeros(count, batch, *x.shape[2:]))
        dims[f"cache.{number}"] = {1: tokens[0]} | ({0: name} if name else {})
    step = (Step if is_causal else DecoderStep)(
        module, format, len(layers), 0 if hidden is None else hidden.shape[2]
    )
    return Model(
        model.name, step, arguments, len(arguments), dims, running=model.running, functions=functions
    )


def _encoder_functions(model: Model) -> dict[str, Model]:
    module: Any = model.module
    names = [x for x in model.tensors if x == module.main_input_name or x == "attention_mask"]
    arguments, dims = ({name: given[name] for name in names} for given in (model.arguments, model.dims))
    encoder = dataclasses.replace(model, module=Encoder(module), arguments=arguments, dims=dims, positional=0)
    # Only a text's length is that of the encoder's result.
    source = {dim: name for dim, name in dims[names[0]].items() if dim == 0 or names[0] == "input_ids"}
    hidden = {"hidden": encoder.module(**arguments)}
    return {"encoder": encoder, "cross": Model(model.name, Cross(module), hidden, 1, {"hidden": source})}
