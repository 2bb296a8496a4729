"""Calls the bundle of a Hugging Face model with the arguments that the model takes."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tilewright.bundle.kv_cache import KVCache
from tilewright.bundle.signature import InputError
from tilewright.support.pytrees import Record

if TYPE_CHECKING:
    from tilewright.bundle.bundle import Bundle

CAUSAL_INPUTS = (
    "input_ids: i64[batch, length], and optionally attention_mask: i64[batch, past + length],"
    " position_ids, past_key_values"
)
_CAUSAL_ORDER = ("input_ids", "attention_mask", "position_ids", "past_key_values")
_MORE_RESULTS = ("output_attentions", "output_hidden_states")
_SETTINGS = ("return_dict", "use_cache", "cache_position", *_MORE_RESULTS)
_OF_DECODER = ("decoder_input_ids", "decoder_attention_mask", "decoder_position_ids")


class CausalOutput(Record):
    @property
    def cache(self) -> Any:
        """The KV cache, under the name that newer releases of transformers use."""
        return self["past_key_values"]


def refuse_if_outdated(bundle: Bundle, kwargs: Mapping[str, Any]) -> None:
    """Raises for a setting of transformers, in a bundle that is too old to say whether its model had it."""
    if kwargs and "pretrained" not in bundle.contents.manifest:
        for name in (x for x in _SETTINGS if x in kwargs and x not in bundle.signature.parameters):
            raise InputError(
                f"{name} is not an input; expected {bundle.signature}. An earlier release made this bundle."
                " If its model is from Hugging Face, compile it again"
            )


def _inputs(kwargs: Mapping[str, Any], own: Collection[str]) -> dict[str, Any]:
    """The keywords that matter to a graph which takes those in `own`."""
    for name in _MORE_RESULTS:
        if kwargs.get(name) and name not in own:
            raise InputError(f"{name}=True needs a bundle that was compiled with it among the example inputs")
    kept = (
        (name, x) for name, x in kwargs.items() if x is not None and (name in own or name not in _SETTINGS)
    )
    return {name: x for name, x in kept if name != "use_cache"}


def _as_taken(value: Any, dtype: torch.dtype | None) -> Any:
    """A mask or tokens of any integer type, in the type that the graph takes."""
    return value.to(dtype) if isinstance(value, torch.Tensor) and not value.is_floating_point() else value


def call_as_original(
    bundle: Bundle, args: Sequence[Any], kwargs: Mapping[str, Any], function: Any = None
) -> Any:
    """The result of a function that keeps no cache."""
    signature = bundle.functions[function].signature
    inputs = _inputs(kwargs, signature.parameters)
    mask = inputs.get("attention_mask")
    is_idle = mask is not None and (function == "encoder" or bool(mask.all()))
    if is_idle and "attention_mask" not in signature.parameters:
        del inputs["attention_mask"]
    inputs |= {
        x.name: _as_taken(inputs[x.name], x.dtype)
        for x in signature.inputs
        if x.dtype in (torch.int64, torch.int32) and x.name in inputs
    }
    result = bundle.call(args, inputs, function)
    if not isinstance(result, Record):
        return result
    if kwargs.get("return_dict") is False:
        return result.to_tuple()
    # Pipelines keep only transformers' own class whole. Others need not wait for its import.
    if (outputs := sys.modules.get("transformers.utils.generic")) is None:
        return result
    kind = getattr(
        sys.modules.get("transformers.modeling_outputs"), signature.result["name"], outputs.ModelOutput
    )
    return kind(**result)


def call_step(bundle: Bundle, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The logits of the next tokens, which are added to a KV cache."""
    manifest = bundle.contents.manifest
    order = _CAUSAL_ORDER if bundle.is_causal else manifest["arguments"]
    tokens = _CAUSAL_ORDER[:3] if bundle.is_causal else _OF_DECODER
    known = {*order, *tokens, "cache", "past_key_values", "logits_to_keep"}
    known |= set() if bundle.is_causal else {"encoder_outputs", "attention_mask"}
    inputs = _inputs(kwargs, ())
    given = dict(zip(order, args, strict=False)) | inputs
    if len(given) < len(args) + len(inputs) or not known >= given.keys() or tokens[0] not in given:
        raise InputError(
            f"expected {manifest['inputs']}; got {len(args)} arguments and the keywords {list(kwargs)}"
        )
    ids, mask, positions = (
        _as_taken(given.get(name), x.dtype) for name, x in zip(tokens, bundle.signature.inputs, strict=False)
    )
    if not (isinstance(ids, torch.Tensor) and ids.dim() == 2):
        found = f"the shape {list(ids.shape)}" if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise InputError(f"{tokens[0]}: expected i64[batch, length], but got {found}")
    passed = next((x for x in map(given.get, ("past_key_values", "cache")) if x is not None), None)
    cache = _cache_for(bundle, passed, ids)
    (batch, length), total = ids.shape, cache.length + ids.shape[1]
    if mask is None:
        mask = ids.new_ones(batch, total)
    elif isinstance(mask, torch.Tensor) and mask.shape != (batch, total):
        wanted = f"[{batch}, {total}], for {cache.length} cached and {length} new tokens"
        raise InputError(f"{tokens[1]}: expected the shape {wanted}, but got {list(mask.shape)}")
    if positions is None:
        positions = torch.arange(cache.length, total, device=ids.device)[None]
    if isinstance(positions, torch.Tensor) and positions.shape == (1, length):
        positions = positions.expand(batch, length)
    of_encoder, hidden = ([], None) if bundle.is_causal else _encoded(bundle, given, cache)

    kept = given.get("logits_to_keep", 0)
    is_last = type(kept) is int and kept == 1 and length > 1 and "last" in bundle.functions
    leaves = [ids, mask, positions, *of_encoder, *cache.with_room_for(length)]
    (logits,) = bundle.run(leaves, "last" if is_last else None)
    cache.length = total
    if not isinstance(kept, int) or 0 < kept < logits.shape[1]:
        logits = logits[:, slice(-kept, None) if isinstance(kept, int) else kept]

    keeps_cache = kwargs.get("use_cache")
    if keeps_cache is None:
        keeps_cache = bundle.is_causal or passed is not None
    result = CausalOutput(logits=logits, past_key_values=cache if passed is None else passed)
    result = result if keeps_cache else Record(logits=logits)  # type: ignore[assignment]
    if hidden is not None:
        result["encoder_last_hidden_state"] = hidden
    return result.to_tuple() if kwargs.get("return_dict") is False else result


def _cache_for(bundle: Bundle, passed: Any, ids: torch.Tensor) -> KVCache:
    cache = KVCache(bundle, len(ids), ids.device) if passed is None else passed
    if not isinstance(cache, KVCache) and hasattr(cache, "get_seq_length"):
        from tilewright.bundle.adopted_cache import adopted

        cache = adopted(cache, bundle, ids)
    if not isinstance(cache, KVCache) or cache.owner != bundle.fingerprint:
        raise InputError(
            "past_key_values: expected None, an empty DynamicCache, or what an earlier call of this bundle returned"
        )
    if (cache.batch, cache.device) != (len(ids), ids.device):
        wanted = f"a batch of {cache.batch} on {cache.device}, as in the cache"
        raise InputError(f"input_ids: expected {wanted}, but got {len(ids)} on {ids.device}")
    return cache


def _encoded(bundle: Bundle, given: Mapping[str, Any], cache: KVCache) -> tuple[list[Any], Any]:
    """A decoder's inputs that come from the encoder, and that one's result if it is at hand."""
    names = bundle.functions["encoder"].signature.parameters
    hidden = given["encoder_outputs"][0] if "encoder_outputs" in given else None
    if not (cache.cross and cache.length):
        if hidden is None:
            hidden = call_as_original(bundle, (), {x: given[x] for x in names if x in given}, "encoder")
        if not isinstance(hidden, torch.Tensor) or hidden.dim() != 3 or len(hidden) != cache.batch:
            raise InputError(
                f"the encoder's result must be a batch of {cache.batch}, as decoder_input_ids is"
            )
        cache.attend_to(hidden, bundle)
    shape = (cache.batch, cache.source_length)
    dtype = bundle.signature.inputs[len(_OF_DECODER)].dtype
    mask = _as_taken(given.get("attention_mask"), dtype) if "input_ids" in names else None
    if mask is None:
        mask = torch.ones(shape, dtype=dtype, device=cache.device)
    if getattr(mask, "shape", None) != shape:
        raise InputError(f"attention_mask: expected the shape {list(shape)}, as the encoder's input has")
    return [mask, *cache.cross], hidden
