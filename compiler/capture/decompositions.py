"""The ops that are rewritten into simpler ones while a graph is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves

from tilewright.capture.attention import encoder_layer, fused_forward, multi_head_attention
from tilewright.capture.composites import COMPOSITES
from tilewright.capture.layouts import copy_in_order, memory_order, same_strides
from tilewright.capture.ops.table import overloads
from tilewright.capture.values import DTYPES

# Torch's own decompositions of these give eager's answer.
_BORROWED = """
    addr aminmax count_nonzero deg2rad rad2deg frac heaviside isneginf isposinf ldexp logaddexp logaddexp2
    logit logit_backward mvlgamma nan_to_num nansum sinc special_entr special_log_ndtr special_ndtr
    special_xlog1py xlogy trace dist norm linalg_vector_norm linalg_cross renorm _euclidean_dist isin

    celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward log_sigmoid_forward
    log_sigmoid_backward mish mish_backward _prelu_kernel _prelu_kernel_backward sigmoid_backward
    silu_backward softplus softplus_backward softshrink tanh_backward threshold threshold_backward
    _softmax_backward_data _log_softmax_backward_data native_dropout_backward _addmm_activation

    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    _fused_rms_norm _fused_rms_norm_backward _weight_norm_interface
    native_batch_norm_backward batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    miopen_batch_norm_backward _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
    _batch_norm_with_update_functional _batch_norm_no_update

    binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss huber_loss_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
    soft_margin_loss_backward multi_margin_loss multilabel_margin_loss_forward
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward

    eye linspace logspace hann_window tril triu tril_indices triu_indices diag_embed block_diag stack roll
    rot90 channel_shuffle pixel_shuffle pixel_unshuffle im2col col2im _chunk_cat
    embedding_dense_backward select_backward slice_backward diagonal_backward unfold_backward
    _unsafe_masked_index _unsafe_masked_index_put_accumulate max_unpool2d max_unpool3d

    alias_copy as_strided_copy diagonal_copy expand_copy narrow_copy permute_copy split_with_sizes_copy
    squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy.default

    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d grid_sampler_2d affine_grid_generator
"""

_FUSED_ATTENTION = """
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention.default
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
"""

_FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow reciprocal round rsqrt
    sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""
_PER_TENSOR: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
    "copy": torch.ops.aten.copy.default,
    "zero": torch.zeros_like,
}


@functools.cache
def decompositions(training: bool) -> dict[Any, Callable[..., Any]]:
    rules = {op: decomposition_table[op] for op in overloads(_BORROWED) if op in decomposition_table}
    rules |= {op: rule for names, rule in COMPOSITES.items() for op in overloads(names)}
    if not training:
        rules |= {op: functools.partial(fused_forward, op) for op in overloads(_FUSED_ATTENTION)}
        rules[torch.ops.aten._native_multi_head_attention.default] = multi_head_attention
        rules[torch.ops.aten._transformer_encoder_layer_fwd.default] = encoder_layer
    table: dict[Any, Callable[..., Any]] = {
        op: functools.partial(_like_eager, op, rule) for op, rule in rules.items()
    }
    for name in _FOREACH.split():
        for op in overloads(f"_foreach_{name}"):
            if str(op) not in ("aten._foreach_addcdiv.Tensor", "aten._foreach_addcmul.Tensor"):
                table[op] = functools.partial(_for_each, _PER_TENSOR.get(name) or getattr(torch, name))
    return table


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _like_eager(op: torch._ops.OpOverload, rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Apply a rule, and give its results the types, the strides and the fresh storage that the op's have."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not all(x.dtype in DTYPES and x.layout is torch.strided for x in tensors):
        return NotImplemented  # ATen runs the op whole, which beats running its parts
    with disable_proxy_modes_tracing():
        expected = op(*args, **kwargs)
    results = rule(*args, **kwargs)
    if results is NotImplemented:
        return results

    def conformed(result: Any, model: Any) -> Any:
        if not isinstance(result, Tensor) or not isinstance(model, Tensor) or result.dim() != model.dim():
            return result
        if result.dtype != model.dtype:
            result = result.to(model.dtype)
        aliased = any(result.untyped_storage() is x.untyped_storage() for x in tensors)
        return (
            copy_in_order(result, memory_order(model))
            if aliased or not same_strides(result, model)
            else result
        )

    if isinstance(expected, Tensor):
        return conformed(results, expected)
    return type(expected)(map(conformed, results, expected))
