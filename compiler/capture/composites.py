"""Decompositions of our own, where torch has none or where the passes need another form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.capture.sizes import example

aten = torch.ops.aten

# Keyed by the words that `overloads` reads. Results are cast and laid out as eager's afterwards.
COMPOSITES: dict[str, Callable[..., Any]] = {}


def composite(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda rule: COMPOSITES.setdefault(names, rule)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _is_empty(x: Tensor) -> bool:
    return any(example(size) == 0 for size in x.shape)


@composite("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    if _is_empty(x):
        return x
    x = widened(x)
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


@composite("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row of nothing but -inf gives zeros."""
    if _is_empty(x):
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
    if _is_empty(x):
        return x
    x = widened(x)
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@composite("logsumexp.default")
def logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    x = widened(x)
    if _is_empty(x):
        return x.exp().sum(dim, keepdim).log()
    peak = x.amax(dim, keepdim=True)
    peak = peak.masked_fill(peak.isinf(), 0)
    total = (x - peak).exp().sum(dim, keepdim)
    return total.log() + peak.reshape(total.shape)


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
    """One scale and one shift for each channel, which fold into a convolution before them."""
    mean, inverse_spread = widened(mean), (widened(variance) + eps).rsqrt()
    scale = inverse_spread if weight is None else inverse_spread * weight
    shift = -(mean * scale) if bias is None else bias - mean * scale
    per_channel = [-1] + [1] * (x.dim() - 2)
    result = widened(x) * scale.view(per_channel) + shift.view(per_channel)
    return (result, x.new_zeros(0), x.new_zeros(0)) if x.is_cpu else (result, mean, inverse_spread)


@composite("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand(x.shape, dtype=torch.float32, device=x.device) >= p
    return widened(x) * kept * (1 / (1 - p) if p < 1 else 0.0), kept
