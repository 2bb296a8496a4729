"""Max and average pooling, with fixed or adaptive windows, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.capture.builder import Builder, reduction, scalar
from tilewright.capture.errors import require
from tilewright.capture.ops.contractions import Geometry, per_dim
from tilewright.capture.ops.creation import inside
from tilewright.capture.ops.pointwise import equal, is_nan
from tilewright.capture.ops.table import lowers
from tilewright.capture.values import Point, Shape, Value, point, replaced
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, at_least, in_range, index_value, indirect, where
from tilewright.ir.index import Idx, ceil_div, contiguous_strides, maximum, minimum, offset, product

# Reads the input for the output at a point, at the current tap.
Reader = Callable[[Point], Expr]


@dataclass(frozen=True)
class Windows:
    """The windows over the last dimensions of `image` that give an output of shape `pooled`."""

    image: Value
    pooled: Shape
    extents: Shape

    @property
    def lead(self) -> int:
        return self.image.rank - len(self.extents)

    @property
    def taps(self) -> Point:
        return point(self.extents, "k")

    @property
    def sizes(self) -> Shape:
        return self.image.shape[self.lead :]

    def place(self, at: Point) -> tuple[Point, Expr]:
        """The position of the current tap in the image, and whether it is one of the window's elements."""
        raise NotImplementedError

    def divisor(self, at: Point) -> Idx:
        raise NotImplementedError

    def covering(self, dim: int, index: Idx) -> tuple[Idx, Idx, Idx]:
        """The first and the last window that reach a position of a dimension, and the most that reach any."""
        raise NotImplementedError

    def reader(self, b: Builder, fill: Any) -> Reader:
        def read(at: Point) -> Expr:
            source, valid = self.place(at)
            return where(valid, self.image.widened(source, valid), fill)

        return read


@dataclass(frozen=True)
class FixedWindows(Windows):
    how: Geometry
    count_padding: bool
    fixed_divisor: Idx | None

    def place(self, at: Point) -> tuple[Point, Expr]:
        reach = self.how.reach(at[self.lead :], self.taps)
        source = [index - shift for index, shift in zip(reach, self.how.padding, strict=True)]
        return (*at[: self.lead], *source), inside(source, self.sizes)

    def divisor(self, at: Point) -> Idx:
        lengths = []
        for dim, index in enumerate(at[self.lead :]):
            start = index * self.how.stride[dim] - self.how.padding[dim]
            margin = self.how.padding[dim] if self.count_padding else 0
            end = minimum(start + self.extents[dim], self.sizes[dim] + margin)
            lengths.append(end - maximum(start, -margin))
        return product(lengths) if self.fixed_divisor is None else self.fixed_divisor

    def covering(self, dim: int, index: Idx) -> tuple[Idx, Idx, Idx]:
        stride, position = self.how.stride[dim], index + self.how.padding[dim]
        reach = self.how.dilation[dim] * (self.extents[dim] - 1) + 1
        return (position - reach) // stride + 1, position // stride, ceil_div(reach, stride)

    def reader(self, b: Builder, fill: Any) -> Reader:
        source = self.how.pad(b, self.image, self.pooled[self.lead :], self.extents, fill)
        return lambda at: source.widened((*at[: self.lead], *self.how.reach(at[self.lead :], self.taps)))


class AdaptiveWindows(Windows):
    def _spans(self, at: Point) -> tuple[list[Idx], list[Idx]]:
        dims = list(zip(at[self.lead :], self.sizes, self.pooled[self.lead :], strict=True))
        starts = [index * size // count for index, size, count in dims]
        ends = [ceil_div((index + 1) * size, count) for index, size, count in dims]
        return starts, [end - start for start, end in zip(starts, ends, strict=True)]

    def place(self, at: Point) -> tuple[Point, Expr]:
        starts, lengths = self._spans(at)
        source = (start + tap for start, tap in zip(starts, self.taps, strict=True))
        return (*at[: self.lead], *source), inside(self.taps, lengths)

    def divisor(self, at: Point) -> Idx:
        return product(self._spans(at)[1])

    def covering(self, dim: int, index: Idx) -> tuple[Idx, Idx, Idx]:
        size, count = self.sizes[dim], self.pooled[self.lead + dim]
        if size % count == 0:
            return index // (size // count), index // (size // count), 1
        return index * count // size, ceil_div((index + 1) * count, size) - 1, _adaptive_extent(count, size)


def _adaptive_extent(size: Idx, count: Idx) -> Idx:
    return ceil_div(size, count) + (size % count != 0)


def _windows(rank: int, x: Value, pooled: Shape, arguments: Mapping[str, Any]) -> Windows:
    """The windows that a pooling's arguments describe. One with no kernel size is adaptive."""
    if "kernel_size" not in arguments:
        return AdaptiveWindows(x, pooled, tuple(map(_adaptive_extent, x.shape[-rank:], pooled[-rank:])))
    extents, how = per_dim(arguments["kernel_size"], rank), Geometry.of(rank, arguments)
    count_padding = arguments.get("count_include_pad", True)
    return FixedWindows(x, pooled, extents, how, count_padding, arguments.get("divisor_override"))


def _max_pool(rank: int, b: Builder, x: Value, *_: Any) -> tuple[Value, Value]:
    require(x.dtype is not DType.bool, "a boolean input")
    windows = _windows(rank, x, b.out.shape, b.arguments)
    read = windows.reader(b, x.dtype.lowest)

    def ranked_position(at: Point) -> Expr:
        source, valid = windows.place(at)
        position = index_value(offset(source[windows.lead :], contiguous_strides(windows.sizes)))
        # The least item wins, but eager reports the last NaN of a window, and never its padding.
        item = where(is_nan(read(at)), -1 - position, where(valid, position, DType.i64.highest))
        return reduction("argmax", windows.taps, (read(at), item))

    values = b.define(b.out, lambda at: reduction("max", windows.taps, read(at)))
    ranked = b.define("ranked", ranked_position, b.out.shape)
    return values, b.map(b.results[1], lambda item: where(item < 0, -1 - item, item), ranked)


def _max_pool_backward(rank: int, b: Builder, grad: Value, x: Value, *_: Any) -> Value:
    windows, sizes, at = _windows(rank, x, grad.shape, b.arguments), x.shape[-rank:], point(x.shape)
    _, lasts, counts = zip(*map(windows.covering, range(rank), at[-rank:]), strict=True)
    if set(counts) == {1}:  # no windows overlap, so each element looks at its own
        window, valid = (*at[:-rank], *lasts), inside(lasts, grad.shape[-rank:])
        own = index_value(offset(at[-rank:], contiguous_strides(sizes)))
        is_chosen = valid & equal(b.arguments["indices"].at(window, valid), own)
        return b.define(b.out, lambda _: where(is_chosen, grad.at(window, valid), 0))
    at = point(grad.shape)
    flat = b.zeros((*x.shape[:-rank], product(sizes)), x.dtype.compute)
    position = b.arguments["indices"].at(at)
    valid = (position >= 0) & (position < index_value(product(sizes)))
    target = (*at[:-rank], indirect(position, product(sizes)))
    return b.copy(b.out, b.accumulate("total", flat, at, target, grad.at(at), "add", valid).reshape(x.shape))


def _average_pool(rank: int, b: Builder, x: Value, *_: Any) -> Value:
    require(x.dtype.is_float, "an integer input")
    windows = _windows(rank, x, b.out.shape, b.arguments)
    read = windows.reader(b, 0)
    total = b.define("sum", lambda at: reduction("sum", windows.taps, read(at)), b.out.shape)
    return b.define(b.out, lambda at: total.at(at) / scalar(windows.divisor(at), total.dtype))


def _average_pool_backward(rank: int, b: Builder, grad: Value, x: Value, *_: Any) -> Value:
    windows, dtype = _windows(rank, x, grad.shape, b.arguments), x.dtype.compute
    share = b.define("share", lambda at: grad.widened(at) / scalar(windows.divisor(at), dtype), grad.shape)

    def spread(source: Value, dim: int, at: Point) -> Expr:
        first, last, most = windows.covering(dim - windows.lead, at[dim])
        (back,) = over = point((most,), "k")
        valid = at_least(last - back, first) & in_range(last - back, 0, source.shape[dim])
        return reduction("sum", over, where(valid, source.at(replaced(at, dim, last - back), valid), 0))

    # The last dimension needs a gather of single elements, so it goes first, while the tensor is small.
    for dim in reversed(range(windows.lead, x.rank)):
        share = b.define("spread", partial(spread, share, dim), replaced(share.shape, dim, x.shape[dim]))
    return b.copy(b.out, share)


for _rank in (2, 3):
    for _name in (f"max_pool{_rank}d_with_indices", f"adaptive_max_pool{_rank}d"):
        lowers(_name)(partial(_max_pool, _rank))
        lowers(f"{_name}_backward")(partial(_max_pool_backward, _rank))
    for _name in (f"avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d"):
        lowers(_name)(partial(_average_pool, _rank))
        lowers(f"{_name}_backward")(partial(_average_pool_backward, _rank))
