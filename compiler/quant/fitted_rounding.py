"""Rounds a weight so that a layer's results change little, which is not to round each value to the nearest.

Scales are searched, and each column's error is then fed into the columns that are still to be rounded, as in GPTQ
(Frantar et al., 2023).
"""

from __future__ import annotations

import itertools

import torch

from tilewright.passes.quant.formats import PER_TENSOR, Format, Half, Scale
from tilewright.quant.rounding import (
    Rounded,
    Scaled,
    element_values,
    grouped,
    nearest_codes,
    nonzero,
    round_to,
    steps_of,
    values_of,
)

KEPT = (1.0, 0.9, 0.8)  # shares of a group's range to try. The rest is clipped.
MOST_CLIPPED_BITS = 6  # with more, the least clipping costs more than finer steps gain
DAMPING = 0.01  # of the mean of the Hessian's diagonal
BLOCK = 64  # columns whose errors are fed on together
_CHUNK = 1 << 19  # values whose scales are searched at once


def fit(matrices: torch.Tensor, format: Format, hessian: torch.Tensor | None) -> Rounded:
    """The rounded form of `[stack, rows, depth]`. `hessian` is the sum of `outer(x, x)` over the layer's inputs."""
    if isinstance(format.element, Half):
        return round_to(matrices, format, 2)
    matrices, depth = matrices.float(), matrices.shape[2]
    if hessian is not None:
        hessian = hessian.double() / hessian.diagonal().mean().clamp(min=1e-30)
        hessian.diagonal().add_(DAMPING)
    share_scales = format.group == PER_TENSOR or format.scale in (Scale.E4M3, Scale.BLOCK)
    if share_scales or format.element.bits > MOST_CLIPPED_BITS:
        rounded = round_to(matrices, format, 2)
    else:
        importance = matrices.new_ones(depth) if hessian is None else hessian.diagonal().float()
        chunks = [
            _search(x, format, importance) for x in matrices.split(-(-_CHUNK // (len(matrices) * depth)), 1)
        ]
        rounded = Rounded(*(None if x[0] is None else torch.cat(x, 1) for x in zip(*chunks, strict=True)))  # type: ignore[arg-type]
    if hessian is None:
        return rounded
    steps, offsets = (x.expand_as(matrices).flatten(0, 1) for x in steps_of(rounded, format, 2))
    codes = _with_feedback(matrices.flatten(0, 1), steps, offsets, hessian, format.element)
    return rounded._replace(codes=codes.view(matrices.shape))


def _search(matrices: torch.Tensor, format: Format, importance: torch.Tensor) -> Rounded:
    """For each group, the best of the roundings that clip some of its range."""
    depth, size = matrices.shape[2], format.group_size(matrices.shape[2])
    groups = grouped(matrices, size, 2)
    low, high = groups.amin(3, keepdim=True), groups.amax(3, keepdim=True)
    middle = (low + high) / 2 if format.has_offset else 0
    weights = torch.nn.functional.pad(importance, (0, -depth % size)).view(-1, size)
    sides = itertools.product(KEPT, repeat=2) if format.has_offset else zip(KEPT, KEPT, strict=True)
    tried, errors = [], []
    for below, above in sides:
        clipped = groups.clamp(middle + (low - middle) * below, middle + (high - middle) * above)
        tried.append(round_to(clipped.flatten(2)[..., :depth], format, 2))
        values = values_of(tried[-1], format, 2)
        errors.append(((grouped(values, size, 2) - groups).double().square() * weights).sum(3))
    best = torch.stack(errors).argmin(0, keepdim=True)
    places = (best.repeat_interleave(size, 3)[..., :depth], best, best, None, None, None)
    parts = zip(zip(*tried, strict=True), places, strict=True)
    return Rounded(*(None if x[0] is None else torch.stack(x).gather(0, at)[0] for x, at in parts))  # type: ignore[arg-type]


def _with_feedback(
    matrix: torch.Tensor, steps: torch.Tensor, offsets: torch.Tensor, hessian: torch.Tensor, element: Scaled
) -> torch.Tensor:
    """The codes of `[rows, depth]` under given scales. The columns with the largest inputs are rounded first."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian[order][:, order]))
    factor = torch.linalg.cholesky(inverse, upper=True)
    feed = (factor / factor.diagonal()[:, None]).float()
    columns, steps = (matrix - offsets).T[order].contiguous(), steps.T[order].contiguous()
    divisors, codes = nonzero(steps), torch.empty_like(columns, dtype=torch.uint8)
    for start in range(0, len(columns), BLOCK):
        end = start + BLOCK
        for k in range(start, min(end, len(columns))):
            codes[k] = nearest_codes(columns[k] / divisors[k], element)
            columns[k] -= element_values(codes[k], element) * steps[k]  # it now holds the error
            columns[k + 1 : end].addr_(feed[k, k + 1 : end], columns[k], alpha=-1)
        columns[end:].addmm_(feed[start:end, end:].T, columns[start:end], alpha=-1)
    return codes[order.argsort()].T.contiguous()
