"""The ops that are rewritten into simpler ones while a graph is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves

from tilewright.capture.attention import encoder_layer, fused_forward, multi_head_attention, zeros_and_scatter
from tilewright.capture.composites import COMPOSITES
from tilewright.capture.errors import ShapeMismatchError
from tilewright.capture.layouts import copy_in_order, example_results, memory_order, same_strides
from tilewright.capture.ops.table import overloads
from tilewright.capture.shape_checks import SHAPE_CHECKS
from tilewright.capture.sizes import depends_on_data, example
from tilewright.capture.values import DTYPES

aten = torch.ops.aten

Rule = Callable[..., Any]

# Torch's own decompositions of these give eager's answer.
_BORROWED = """
    addr aminmax count_nonzero deg2rad rad2deg heaviside isneginf isposinf ldexp logit mvlgamma nan_to_num
    nansum sinc special_entr special_ndtr special_xlog1py xlogy trace linalg_cross isin hardtanh threshold
    logsumexp.default

    eye tril triu tril_indices triu_indices diag_embed block_diag stack roll rot90 channel_shuffle
    pixel_shuffle pixel_unshuffle im2col col2im _chunk_cat _unsafe_masked_index
    _unsafe_masked_index_put_accumulate select_backward slice_backward diagonal_backward unfold_backward

    alias_copy as_strided_copy diagonal_copy expand_copy narrow_copy permute_copy split_with_sizes_copy
    squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy.default

    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d
"""

# So do these on floats. On integers, eager raises or rounds in its own way.
_BORROWED_FOR_FLOATS = """
    frac logaddexp logaddexp2 dist norm linalg_vector_norm renorm _euclidean_dist linspace
    hann_window

    celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh_backward leaky_relu leaky_relu_backward log_sigmoid_forward
    log_sigmoid_backward logit_backward mish mish_backward _prelu_kernel _prelu_kernel_backward
    sigmoid_backward silu_backward softplus softplus_backward softshrink tanh_backward threshold_backward
    _softmax_backward_data _log_softmax_backward_data native_dropout_backward _addmm_activation

    native_layer_norm native_layer_norm_backward native_group_norm_backward
    _fused_rms_norm _fused_rms_norm_backward _weight_norm_interface
    native_batch_norm_backward batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    miopen_batch_norm_backward _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
    _batch_norm_with_update_functional _batch_norm_no_update

    binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss huber_loss_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
    soft_margin_loss_backward multi_margin_loss multilabel_margin_loss_forward
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward embedding_dense_backward

    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d grid_sampler_2d
    affine_grid_generator max_unpool2d max_unpool3d
"""

_FUSED_ATTENTION = """
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention.default
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
"""

_VIEW_SCATTERS = "slice_scatter.default select_scatter.default diagonal_scatter.default"

# The views that torch replaces by copies in the body of a loop, and has no decompositions for.
_VIEWS = {
    "detach_copy.default": aten.detach.default,
    "select_copy.int": aten.select.int,
    "slice_copy.Tensor": aten.slice.Tensor,
    "split_copy.Tensor": aten.split.Tensor,
}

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
def decompositions(training: bool) -> dict[Any, Rule]:
    """The rule that rewrites each op as simpler ones while a graph is traced."""
    known = decomposition_table
    rules = {op: known[op] for op in overloads(_BORROWED) if op in known}
    rules |= {op: partial(_on_floats, known[op]) for op in overloads(_BORROWED_FOR_FLOATS) if op in known}
    rules |= {op: partial(_on_wide_floats, known[op]) for op in overloads("logspace") if op in known}
    rules |= {op: rule for names, rule in COMPOSITES.items() for op in overloads(names)}
    rules |= {op: view for name, view in _VIEWS.items() for op in overloads(name)}
    rules |= dict.fromkeys(overloads("flex_lib::zeros_and_scatter"), zeros_and_scatter)
    if not training:
        rules |= {op: partial(fused_forward, op) for op in overloads(_FUSED_ATTENTION)}
        rules[aten._native_multi_head_attention.default] = multi_head_attention
        rules[aten._transformer_encoder_layer_fwd.default] = encoder_layer
    table: dict[Any, Rule] = {op: partial(_like_eager, op, rule) for op, rule in rules.items()}
    for names, check in SHAPE_CHECKS.items():
        table |= dict.fromkeys(overloads(names), partial(_checked, check))
    for name in _FOREACH.split():
        per_tensor = partial(_for_each, _PER_TENSOR.get(name) or getattr(torch, name))
        table |= dict.fromkeys(overloads(f"_foreach_{name}"), per_tensor)
    table |= {op: partial(_on_distinct_elements, op, table[op]) for op in overloads(_VIEW_SCATTERS)}
    # These take their scalars as one tensor.
    del table[aten._foreach_addcdiv.Tensor], table[aten._foreach_addcmul.Tensor]
    return table


def _on_distinct_elements(op: Rule, otherwise: Rule, base: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A scatter into a copy of an expanded base. torch 2.11 would trace its result as overlapping too."""
    strides = zip(base.shape, base.stride(), strict=True)
    if any(isinstance(stride, int) and stride == 0 and example(size) > 1 for size, stride in strides):
        return op(base.contiguous(), *args, **kwargs)
    return otherwise(base, *args, **kwargs)


def _tensors_in(*arguments: Any) -> list[Tensor]:
    return [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]


def _is_plain(x: Tensor) -> bool:
    """Whether kernels can read a tensor. If not, ATen had better run an op whole than in parts."""
    return x.dtype in DTYPES and x.layout is torch.strided and not any(map(depends_on_data, x.shape))


def _on_floats(rule: Rule, *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.get("dtype") or getattr(args[0], "dtype", torch.float32)
    return rule(*args, **kwargs) if dtype.is_floating_point else NotImplemented


def _on_wide_floats(rule: Rule, *args: Any, **kwargs: Any) -> Any:
    """Applies a rule only in float32 and float64. In 16 bits, eager rounds the op's operands first."""
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    return rule(*args, **kwargs) if dtype in (torch.float32, torch.float64) else NotImplemented


def _checked(check: Rule, *args: Any, **kwargs: Any) -> Any:
    if all(map(_is_plain, _tensors_in(args))):
        try:
            with disable_proxy_modes_tracing():
                check(*args, **kwargs)
        except RuntimeError as error:
            raise ShapeMismatchError(str(error)) from error
    return NotImplemented


def _for_each(function: Rule, *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _like_eager(op: torch._ops.OpOverload, rule: Rule, *args: Any, **kwargs: Any) -> Any:
    """Apply a rule, and give its results the types, the strides and the fresh storage that the op's have."""
    tensors = _tensors_in(args, kwargs)
    if not all(map(_is_plain, tensors)):
        return NotImplemented
    with disable_proxy_modes_tracing():
        expected = example_results(op, *args, **kwargs)
    results = rule(*args, **kwargs) if all(map(_is_plain, _tensors_in(expected))) else NotImplemented
    if results is NotImplemented:
        return results

    def conformed(result: Any, model: Any) -> Any:
        if not isinstance(result, Tensor) or not isinstance(model, Tensor) or result.dim() != model.dim():
            return result
        if result.dtype != model.dtype:
            result = result.to(model.dtype)
        aliased = any(result.untyped_storage() is x.untyped_storage() for x in tensors)
        if aliased or not same_strides(result, model):
            return copy_in_order(result, memory_order(model))
        return result

    if isinstance(expected, Tensor):
        return conformed(results, expected)
    return type(expected)(map(conformed, results, expected))
