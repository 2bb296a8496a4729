"""Decompositions of our own, where torch has none or where the passes need another form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# Keyed by the words that `overloads` reads. Results are cast and laid out as eager's afterwards.
COMPOSITES: dict[str, Callable[..., Any]] = {}


def composite(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda rule: COMPOSITES.setdefault(names, rule)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@composite("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    if 0 in x.shape:
        return x
    x = widened(x)
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


@composite("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A softmax in which a row of nothing but -inf gives zeros."""
    if 0 in x.shape:
        return x
    x = widened(x.to(dtype or x.dtype))
    peak = x.amax(dim, keepdim=True)
    weights = (x - peak.masked_fill(peak == -math.inf, 0)).exp()
    total = weights.sum(dim, keepdim=True)
    return weights / total.masked_fill(total == 0, 1)


@composite("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    if 0 in x.shape:
        return x
    x = widened(x)
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@composite("_native_batch_norm_legit_no_training")
def inference_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """A batch norm as one scale and one shift for each channel, which fold into a convolution before them."""
    mean, inverse_spread = widened(mean), (widened(variance) + eps).rsqrt()
    scale = inverse_spread if weight is None else inverse_spread * weight
    shift = -(mean * scale) if bias is None else bias - mean * scale
    per_channel = [-1] + [1] * (x.dim() - 2)
    result = widened(x) * scale.view(per_channel) + shift.view(per_channel)
    return (result, x.new_zeros(0), x.new_zeros(0)) if x.is_cpu else (result, mean, inverse_spread)


@composite("native_group_norm.default")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """A group norm that regroups only the channels, so that the image keeps its axes in any memory format."""
    *_, groups, eps = sizes_and_eps
    grouped = widened(x).unflatten(1, (groups, x.size(1) // groups))
    variance, mean = torch.var_mean(grouped, list(range(2, grouped.dim())), correction=0, keepdim=True)
    inverse_spread = (variance + eps).rsqrt()
    result = ((grouped - mean) * inverse_spread).flatten(1, 2)
    per_channel = [x.size(1)] + [1] * (x.dim() - 2)
    result = result if weight is None else result * weight.view(per_channel)
    result = result if bias is None else result + bias.view(per_channel)
    return result, mean.flatten(1), inverse_spread.flatten(1)


@composite("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand(x.shape, dtype=torch.float32, device=x.device) >= p
    return widened(x) * kept * (1 / (1 - p) if p < 1 else 0.0), kept


@composite("addbmm.default")
def add_summed_products(x: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


@composite("binary_cross_entropy.default")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    x, target = widened(x), widened(target)
    for name, operand in (("input", x), ("target", target)):
        in_range = ((operand >= 0) & (operand <= 1)).all()
        aten._assert_async.msg(in_range, f"all elements of {name} should be between 0 and 1")
    loss = (target - 1) * (-x).log1p().clamp_min(-100) - target * x.log().clamp_min(-100)
    loss = loss if weight is None else loss * weight
    return (lambda x: x, torch.mean, torch.sum)[reduction](loss)


@composite("_cdist_forward.default")
def all_distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Any:
    if 0 in x.shape or 0 in y.shape:
        return NotImplemented
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@composite("_pdist_forward.default")
def pair_distances(x: Tensor, p: float = 2) -> Any:
    if 0 in x.shape:
        return NotImplemented
    first, second = torch.triu_indices(x.size(0), x.size(0), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@composite("angle.default")
def angle(x: Tensor) -> Tensor:
    x = widened(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@composite("masked_scatter.default")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if mask.dtype is not torch.bool or source.dtype is not x.dtype or 0 in source.shape:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    ranks = (mask.flatten().cumsum(0) - 1).clamp_min(0)
    return torch.where(mask, source.flatten().index_select(0, ranks).view(x.shape), x)


@composite("take.default")
def take(x: Tensor, index: Tensor) -> Any:
    if index.dtype is not torch.int64 or 0 in x.shape:
        return NotImplemented
    return aten.index.Tensor(x.flatten(), [index])


@composite("put.default")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    if index.dtype is not torch.int64 or index.numel() != source.numel():
        return NotImplemented
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)
