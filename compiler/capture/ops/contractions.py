"""Matrix products and convolutions, each a sum of products of two plain loads."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.capture.builder import Builder, Target, reduction, scalar
from tilewright.capture.errors import require
from tilewright.capture.ops.creation import inside, padded
from tilewright.capture.ops.table import lowers
from tilewright.capture.values import Layout, Point, Shape, Value, point
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, at_least, const, where
from tilewright.ir.index import Idx, ceil_div, nonnegative, total


def _check_types(*operands: Value | None) -> None:
    dtypes = {x.dtype for x in operands if x is not None}
    require(len(dtypes) == 1 and DType.bool not in dtypes, "operands of mixed or boolean types")


def _product(b: Builder, target: Target, left: Value, right: Value) -> Value:
    """`left @ right`, for operands with the same batch dimensions, or a vector on the right."""
    (k,) = over = point(left.shape[-1:], "k")

    def element(at: Point) -> Expr:
        if right.rank == 1:
            return reduction("sum", over, left.widened((*at, k)) * right.widened((k,)))
        return reduction("sum", over, left.widened((*at[:-1], k)) * right.widened((*at[:-2], k, at[-1])))

    return b.define(target, element, b.out.shape)


@lowers("mm.default bmm.default mv dot vdot")
def matmul(b: Builder, left: Value, right: Value) -> Value:
    _check_types(left, right)
    return _product(b, b.out, left, right)


@lowers("addmm.default baddbmm.default addmv")
def add_matmul(b: Builder, bias: Value, left: Value, right: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    _check_types(bias, left, right)
    dtype = left.dtype.compute
    # A factor of 0 means that its operand is ignored, NaN and all.
    summed = b.zeros((), dtype) if alpha == 0 else _product(b, "product", left, right)
    if beta == 0:
        return b.map(b.out, lambda p: p * scalar(alpha, dtype), summed)
    return b.map(b.out, lambda p, c: p * scalar(alpha, dtype) + c * scalar(beta, dtype), summed, bias)


@dataclass(frozen=True)
class Geometry:
    """A convolution's geometry.

    Tap `r` of position `o` in the small image meets `stride * o + dilation * r - padding` in the large.
    """

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: Idx

    @staticmethod
    def of(rank: int, arguments: Mapping[str, Any]) -> Geometry:
        """The geometry that the arguments of a convolution or of a pooling give."""
        stride = arguments.get("stride") or arguments["kernel_size"]
        padding, dilation = arguments.get("padding", 0), arguments.get("dilation", 1)
        groups = arguments.get("groups", 1)
        return Geometry(per_dim(stride, rank), per_dim(padding, rank), per_dim(dilation, rank), groups)

    def reach(self, positions: Sequence[Idx], taps: Sequence[Idx]) -> Point:
        """Positions in the padded large image."""
        steps = zip(positions, taps, self.stride, self.dilation, strict=True)
        return tuple(stride * o + dilation * r for o, r, stride, dilation in steps)

    def pad(self, b: Builder, large: Value, positions: Shape, taps: Shape, fill: Any = 0) -> Value:
        last = self.reach([size - 1 for size in positions], [size - 1 for size in taps])
        return _framed(b, large, self.padding, [index + 1 for index in last], fill)


def per_dim(setting: Any, rank: int) -> Shape:
    items = tuple(setting) if isinstance(setting, list | tuple) else (setting,)
    return items * rank if len(items) == 1 else items


def _framed(b: Builder, x: Value, before: Sequence[Idx], sizes: Sequence[Idx], fill: Any = 0) -> Value:
    """`x`, padded as far as it takes to read `sizes` elements of its last dimensions from `-before`."""
    lead = x.rank - len(sizes)
    spare = (have - need for have, need in zip(x.shape[lead:], sizes, strict=True))
    if all(shift == 0 for shift in before) and all(map(nonnegative, spare)):
        return x
    return padded(b, "padded", x, before, (*x.shape[:lead], *sizes), const(fill, x.dtype))


def _gather_taps(
    b: Builder, target: Target, large: Value, weight: Value, shape: Shape, how: Geometry
) -> Value:
    """The small image from the large one: an ordinary convolution."""
    source = how.pad(b, large, shape[2:], weight.shape[2:])
    k, *taps = over = point(weight.shape[1:], "k")

    def element(at: Point) -> Expr:
        n, c, *positions = at
        channel = c // (shape[1] // how.groups) * weight.shape[1] + k
        activation = source.widened((n, channel, *how.reach(positions, taps)))
        return reduction("sum", over, activation * weight.widened((c, k, *taps)))

    return b.define(target, element, shape)


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one dimension that meet equally many taps, and the rows in which the image has them."""

    first: Idx
    count: Idx
    taps: Idx
    first_row: Idx
    rows: Idx


def _phases_of(length: Idx, stride: Idx, start: Idx, size: Idx) -> list[_Phases]:
    """The phases of a filter of some length, over `size` positions from `start`. The first few meet one more tap."""
    longer = length % stride
    if longer == 0 or not isinstance(longer, int):
        groups = [(0, stride, ceil_div(length, stride))]
    else:
        groups = [(0, longer, length // stride + 1), (longer, stride - longer, length // stride)]
    found = []
    for first, count, taps in groups:
        first_row = (start - first - count) // stride + 1
        found.append(
            _Phases(first, count, taps, first_row, (start + size - 1 - first) // stride + 1 - first_row)
        )
    return found


def _spread_taps(b: Builder, small: Value, weight: Value, shape: Shape, how: Geometry) -> Value:
    """The large image from the small one: a transposed convolution.

    Position `stride * q + phase` meets only the taps `stride * t + phase`, each at `q - t` in the small
    image. So every phase is an ordinary convolution, and no zeros are put between the pixels.
    """
    dims, strides = range(len(how.stride)), how.stride
    # With a stride of 1 the dilation stays a step in the image; otherwise it becomes gaps between taps.
    steps = [how.dilation[d] if strides[d] == 1 else 1 for d in dims]
    gaps = [1 if strides[d] == 1 else how.dilation[d] for d in dims]
    lengths = [gaps[d] * (weight.shape[2 + d] - 1) + 1 for d in dims]
    skipped = [how.padding[d] % strides[d] for d in dims]
    groups = [_phases_of(lengths[d], strides[d], skipped[d], shape[2 + d]) for d in dims]
    weight = _spaced(b, weight, gaps, [total(x.count * x.taps for x in own) for own in groups])
    rows = [ceil_div(shape[2 + d] + skipped[d], strides[d]) for d in dims]
    halo = [steps[d] * (groups[d][0].taps - 1) for d in dims]
    before = [halo[d] - how.padding[d] // strides[d] for d in dims]
    source = _framed(b, small, before, [rows[d] + halo[d] for d in dims])
    inputs, outputs = weight.shape[0] // how.groups, weight.shape[1]

    def element(own: Sequence[_Phases], at: Point) -> Expr:
        k, *taps = over = point((inputs, *(x.taps for x in own)), "k")
        (n, c), row, phase = at[:2], at[2::2], at[3::2]
        channel = c // outputs * inputs + k
        pixel = (own[d].first_row + row[d] + halo[d] - steps[d] * taps[d] for d in dims)
        tap = (strides[d] * taps[d] + own[d].first + phase[d] for d in dims)
        return reduction(
            "sum", over, source.widened((n, channel, *pixel)) * weight.widened((channel, c % outputs, *tap))
        )

    def define(own: Sequence[_Phases]) -> Value:
        return b.define(
            "phases", partial(element, own), (*shape[:2], *(n for x in own for n in (x.rows, x.count)))
        )

    sizes, combinations = [rows[d] * strides[d] for d in dims], list(itertools.product(*groups))
    if len(combinations) == 1:
        whole = define(combinations[0]).reshape((*shape[:2], *sizes))
        return whole.view(shape, lambda at: (*at[:2], *(at[2 + d] + skipped[d] for d in dims)))
    # Channels go innermost, so that the phases interleave as whole vectors.
    layout, image = (shape[0], *sizes, shape[1]), None
    for own in (own for own in combinations if all(x.rows != 0 for x in own)):
        phases = define(own)
        at = point(phases.shape)
        pixel = (strides[d] * (own[d].first_row + at[2 + 2 * d]) + own[d].first + at[3 + 2 * d] for d in dims)
        image = b.scatter("image", image, at, (at[0], *pixel, at[1]), phases.at(at), shape=layout)
    assert image
    return image.view(shape, lambda at: (at[0], *(at[2 + d] + skipped[d] for d in dims), at[1]))


def _spaced(b: Builder, weight: Value, gaps: Sequence[Idx], sizes: Sequence[Idx]) -> Value:
    """The weight with its taps `gaps` apart, and zeros between and after them."""
    if tuple(sizes) == weight.shape[2:]:
        return weight

    def element(at: Point) -> Expr:
        taps = [index // gap for index, gap in zip(at[2:], gaps, strict=True)]
        guard = inside(taps, weight.shape[2:])
        for index, gap in zip(at[2:], gaps, strict=True):
            guard &= at_least(0, index % gap)
        return where(guard, weight.at((*at[:2], *taps), guard), 0)

    return b.define("taps", element, (*weight.shape[:2], *sizes))


def _weight_gradient(b: Builder, target: Layout, large: Value, small: Value, how: Geometry) -> Value:
    source = how.pad(b, large, small.shape[2:], target.shape[2:])
    n, *positions = over = point((small.shape[0], *small.shape[2:]), "k")

    def element(at: Point) -> Expr:
        c, k, *taps = at
        channel = c // (target.shape[0] // how.groups) * target.shape[1] + k
        activation = source.widened((n, channel, *how.reach(positions, taps)))
        return reduction("sum", over, activation * small.widened((n, c, *positions)))

    return b.define(target, element)


@lowers("convolution")
def convolution(b: Builder, x: Value, weight: Value, bias: Value | None, *_: Any) -> Value:
    _check_types(x, weight, bias)
    require(x.rank == weight.rank and x.shape[1] != 0, "an input with no batch dimension or no channels")
    how, transposed = Geometry.of(x.rank - 2, b.arguments), b.arguments["transposed"]
    if transposed:
        summed = _spread_taps(b, x, weight, b.out.shape, how)
    else:
        summed = _gather_taps(b, b.out if bias is None else "product", x, weight, b.out.shape, how)
    if bias is None:
        return b.copy(b.out, summed) if transposed else summed
    return b.define(b.out, lambda at: summed.at(at) + bias.widened(at[1:2]))


@lowers("convolution_backward")
def convolution_backward(b: Builder, grad: Value, x: Value, weight: Value, *_: Any) -> list[Value | None]:
    _check_types(grad, x, weight)
    how, transposed = Geometry.of(x.rank - 2, b.arguments), b.arguments["transposed"]
    large, small = (grad, x) if transposed else (x, grad)

    def of_input(target: Layout) -> Value:
        if transposed:
            return _gather_taps(b, target, grad, weight, x.shape, how)
        return b.copy(target, _spread_taps(b, grad, weight, x.shape, how))

    gradients: tuple[Callable[[Layout], Value], ...] = (
        of_input,
        lambda target: _weight_gradient(b, target, large, small, how),
        lambda target: b.fold(target, "sum", grad.shape, [0, *range(2, grad.rank)], grad.widened),
    )
    wanted = zip(gradients, b.results, b.arguments["output_mask"], strict=True)
    return [gradient(layout) if needed else None for gradient, layout, needed in wanted]
