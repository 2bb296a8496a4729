"""Attention as plain ops, so that it is fused by the same rules as any other spelling of it."""

from __future__ import annotations

import contextlib
import functools
import math
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import flex_attention
from torch.nn.attention.flex_attention import _vmap_for_bhqkv

from tilewright.capture.composites import widened
from tilewright.capture.layouts import copy_in_order, memory_order
from tilewright.capture.ops.table import named_arguments
from tilewright.capture.sizes import depends_on_data

aten = torch.ops.aten

_PADDING_MASK = 1  # the `mask_type` of a mask of shape (batch, keys)


def _shared_heads(x: Tensor, query: Tensor) -> Tensor:
    if x.dim() < 3 or query.dim() < 3 or x.size(-3) in (1, query.size(-3)):
        return x
    group = query.size(-3) // x.size(-3)
    return x.unsqueeze(-3).expand(*x.shape[:-2], group, *x.shape[-2:]).flatten(-4, -3)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    if scale is None:
        scale = 1 / torch.sym_sqrt(query.size(-1)) if query.size(-1) > 0 else 1.0
    scores = widened(query) @ widened(key).transpose(-2, -1) * scale
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = torch.where(columns <= rows.unsqueeze(-1), scores, -math.inf)
    if mask is None:
        return scores
    return torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    dtype: torch.dtype,
    order: Sequence[int],
) -> Tensor:
    """`scaled_dot_product_attention`, given the type and the dimension order of eager's result."""
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)
    with torch.autocast(query.device.type, enabled=False):
        if enable_gqa:
            key, value = _shared_heads(key, query), _shared_heads(value, query)
        weights = aten._safe_softmax(_scores(query, key, attn_mask, is_causal, scale), -1)
        if dropout_p > 0:
            weights = torch.dropout(weights, dropout_p, True)
        result = (weights @ widened(value)).to(dtype)
    return result if list(order) == sorted(order) else copy_in_order(result, order)


def plain_flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: Any,
    score_operands: Sequence[Any] = (),
    mask_operands: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """`flex_attention`'s result, and each row's logsumexp and maximum in bits. As in eager, it reads no block list."""
    order = memory_order(query)
    query, key, value = (x.to(_autocast_dtype(x)) for x in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, _shared_heads(key, query), None, False, scale)
        positions = [torch.arange(size, device=query.device) for size in scores.shape]
        with TransformGetItemToIndex():
            modify = _vmap_for_bhqkv(score_mod, (0,), (None,) * len(score_operands))
            is_seen = _vmap_for_bhqkv(block_mask[-1], (), (None,) * len(mask_operands))
            modified = modify(scores, *positions, *score_operands).to(scores.dtype)
            scores = torch.where(is_seen(*positions, *mask_operands), modified, -math.inf)
        result = (aten._safe_softmax(scores, -1) @ widened(_shared_heads(value, query))).to(query.dtype)
    return copy_in_order(result, order), scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def zeros_and_scatter(shape: Sequence[int], indices: Sequence[Tensor], values: Tensor) -> Tensor:
    """The gradient of a tensor that a `score_mod` indexes."""
    return values.new_zeros(shape).index_put(tuple(indices), values, accumulate=True)


def _autocast_dtype(x: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def _inner_attention(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return plain_attention(query, *args, **kwargs, dtype=_autocast_dtype(query), order=range(query.dim()))


def _plain_multi_head_forward(*args: Any, **kwargs: Any) -> Any:
    """Runs torch's code for `nn.MultiheadAttention`, which Dynamo keeps as one node, around our attention."""
    stock = F.multi_head_attention_forward
    names = {**stock.__globals__, "scaled_dot_product_attention": _inner_attention}
    names[stock.__name__] = types.FunctionType(stock.__code__, names, argdefs=stock.__defaults__)
    return names[stock.__name__](*args, **kwargs)


_PLAIN_FORMS: dict[Any, Any] = {
    F.multi_head_attention_forward: _plain_multi_head_forward,
    flex_attention: plain_flex_attention,
}


@contextlib.contextmanager
def attention_as_plain_ops(module: fx.GraphModule, left: Collection[str] = ()) -> Iterator[None]:
    """Rewrite a Dynamo graph, and put it back afterwards for whoever runs it in eager.

    On the devices in `left`, attention that needs gradients is left to ATen.
    """
    rewritten = []
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            nodes = [node for node in part.graph.nodes if _is_attention(node, left)]
            rewritten.append((part, [(node, node.target, node.kwargs) for node in nodes]))
            for node in nodes:
                if node.target in _PLAIN_FORMS:
                    node.target = _PLAIN_FORMS[node.target]
                    continue
                result = node.meta["example_value"]
                node.target = plain_attention
                node.kwargs = {**node.kwargs, "dtype": result.dtype, "order": memory_order(result)}
            if nodes:
                part.recompile()
    try:
        yield
    finally:
        for part, saved in rewritten:
            for node, target, kwargs in saved:
                node.target, node.kwargs = target, kwargs
            if saved:
                part.recompile()


def _is_attention(node: fx.Node, left: Collection[str]) -> bool:
    if node.target is flex_attention:
        return True  # its other form, torch's own, would store every score
    if node.target not in (F.scaled_dot_product_attention, F.multi_head_attention_forward):
        return False
    # A subclass, such as a nested or a distributed tensor, has its own idea of attention.
    examples = [source.meta.get("example_value") for source in (node, *node.all_input_nodes)]
    tensors = [x for x in examples if isinstance(x, Tensor)]
    if examples[0] is None or any(type(x) is not torch._subclasses.FakeTensor for x in tensors):
        return False
    if any(x.requires_grad and x.device.type in left for x in tensors) and torch.is_grad_enabled():
        return False
    return not any(depends_on_data(size) for x in tensors for size in x.shape)


def fused_forward(op: torch._ops.OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Decomposes a fused attention op of a graph that has no backward."""
    given = named_arguments(op, args, kwargs)
    if given.get("dropout_p") or given.get("return_debug_mask") or given.get("compute_log_sumexp"):
        return NotImplemented
    query = given["query"]
    key, value = (_shared_heads(given[name], query) for name in ("key", "value"))
    mask, is_causal = given.get("attn_mask", given.get("attn_bias")), given.get("is_causal", False)
    if is_causal and not query.is_cpu and query.size(-2) != key.size(-2):
        return NotImplemented  # accelerators' kernels differ in which corner the mask starts from
    scores = _scores(query, key, mask, is_causal, given.get("scale"))
    result = aten._safe_softmax(scores, -1) @ widened(value)
    normaliser = scores.logsumexp(-1)
    normaliser = torch.where(normaliser == -math.inf, 0.0, normaliser)
    # The other results only carry state to the backward op.
    return (result, normaliser, *[None] * (len(op._schema.returns) - 2))


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The inference path of `nn.MultiheadAttention`. Its mask is true, or not 0, where a key is hidden."""
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2) for operands in projections)
    if mask is not None:
        mask = mask[:, None, None] == 0 if mask_type == _PADDING_MASK else mask == 0
    weights = _scores(q, k, mask, False, None).softmax(-1)
    mixed = (weights @ widened(v)).to(query.dtype).transpose(1, 2).flatten(2)
    shown = (weights.mean(1) if average_weights else weights) if need_weights else None
    return F.linear(mixed, out_weight, out_bias), shown


def encoder_layer(x: Tensor, width: int, heads: int, *settings: Any) -> Tensor:
    """The inference path of `nn.TransformerEncoderLayer`."""
    weights, (use_gelu, norm_first, eps) = settings[:4], settings[4:7]
    norms, up, down = (settings[7:9], settings[9:11]), settings[11:13], settings[13:15]
    mask, mask_type = (*settings[15:], None, None)[:2]
    masking: Sequence[Any] = (mask, False, True, mask_type)

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *weights, *masking)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (gain, shift) in zip((attend, feed_forward), norms, strict=True):
        norm = functools.partial(F.layer_norm, normalized_shape=(width,), weight=gain, bias=shift, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x
