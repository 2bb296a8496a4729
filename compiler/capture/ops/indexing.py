"""Gathers and scatters: ops whose positions are the values of another tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tilewright.capture.builder import Builder, scalar
from tilewright.capture.errors import require
from tilewright.capture.ops.creation import checked
from tilewright.capture.ops.pointwise import floor_divide, multiply
from tilewright.capture.ops.table import lowers
from tilewright.capture.values import Point, Shape, Value, broadcast_shape, point, replaced
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Expr, Indirect, apply, cast, const, index_value, indirect, where
from tilewright.ir.index import Idx
from tilewright.ir.ops import identity

# The IR's op for each name of a reduction. `scatter` has older names for two of them.
_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_COMBINERS |= {"add": "add", "multiply": "mul"}


def position(index: Expr, size: Idx, *, wraps: bool = False) -> Idx:
    require(index.dtype in (DType.i32, DType.i64), "indices that are not int32 or int64")
    require(size != 0, "indices into an empty dimension")
    index = cast(index, DType.i64)
    return indirect(where(index < 0, index + index_value(size), index) if wraps else index, size)


def _read(x: Value, at: Sequence[Idx]) -> Expr:
    value = x.at(at)
    for index in at:
        if isinstance(index, Indirect):  # a broadcast dimension drops the index, but not its check
            value = apply("after", value, index_value(index))
    return value


def _at_least_1d(x: Value) -> Value:
    return x if x.rank else x.reshape((1,))


@dataclass(frozen=True)
class Destination:
    """The element of a tensor that each point of `domain` goes to."""

    domain: Point
    at: Point

    @property
    def guard(self) -> Expr:
        guard: Expr = TRUE
        for index in self.at:
            if isinstance(index, Indirect):
                guard &= (index.value >= 0) & (index.value < index_value(index.size))
        return guard

    def write(self, b: Builder, target: Any, x: Value, value: Expr, combine: str | None = None) -> Value:
        # Ours would take the indices one at a time, where ATen sorts them.
        is_ordered = b.device.type == "cuda" and torch.are_deterministic_algorithms_enabled()
        require(not (is_ordered and combine and x.dtype.is_float), "it must be deterministic on a GPU")
        if not x.rank and not isinstance(target, str):
            return b.copy(target, self.write(b, "flat", x.reshape((1,)), value, combine).reshape(()))
        if combine is None:
            return b.scatter(target, _at_least_1d(x), self.domain, self.at, value, guard=self.guard)
        return b.accumulate(target, _at_least_1d(x), self.domain, self.at, value, combine, self.guard)


@lowers("embedding")
def embedding(b: Builder, weight: Value, ids: Value, *_: Any, **__: Any) -> Value:
    return b.define(b.out, lambda at: _read(weight, (position(ids.at(at[:-1]), weight.shape[0]), at[-1])))


def _per_element(x: Value, dim: int, index: Value) -> Destination:
    """The destination of `gather` and `scatter`, whose index tensor has one entry for each element."""
    x, index = _at_least_1d(x), _at_least_1d(index)
    require(x.rank == index.rank, "an empty index of another rank")
    at = point(index.shape)
    return Destination(at, replaced(at, dim % x.rank, position(index.at(at), x.shape[dim])))


def _per_slice(x: Value, dim: int, index: Value, wraps: bool = False) -> Destination:
    """The destination of `index_select` and `index_add`, whose index tensor has one entry for each slice."""
    x, index = _at_least_1d(x), _at_least_1d(index)
    at = point(replaced(x.shape, dim % x.rank, index.shape[0]))
    place = position(index.at((at[dim],)), x.shape[dim], wraps=wraps)
    return Destination(at, replaced(at, dim % x.rank, place))


@lowers("gather.default")
def gather(b: Builder, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:
        return b.define(b.out, lambda _: const(0, x.dtype))
    return b.define(b.out, lambda _: _read(_at_least_1d(x), _per_element(x, dim, index).at))


@lowers("index_select.default")
def index_select(b: Builder, x: Value, dim: int, index: Value) -> Value:
    return b.define(b.out, lambda _: _read(_at_least_1d(x), _per_slice(x, dim, index).at))


def _reduce_into(
    b: Builder, x: Value, to: Destination, src: Any, reduce: str | None = None, include_self: bool = True
) -> Value:
    """`x` with a tensor or a scalar written to the destination, or combined with what is there by `reduce`."""
    value = _element(src, to, x.dtype)
    if reduce is None:
        return to.write(b, b.out, x, value)
    combine, start = _COMBINERS[reduce], x
    if not include_self:
        start = to.write(b, "cleared", x, const(identity(combine, x.dtype), x.dtype)).reshape(x.shape)
    if reduce != "mean":
        return to.write(b, b.out, start, value, combine)
    total = to.write(b, "sum", start, value, combine).reshape(x.shape)
    hits = to.write(b, "hits", b.zeros(x.shape, DType.i64), const(1, DType.i64), "add").reshape(x.shape)

    def average(summed: Expr, count: Expr) -> Expr:
        count = cast(count + 1 if include_self else apply("max", count, 1), summed.dtype)
        return summed / count if summed.dtype.is_float else floor_divide(summed, count)

    require(x.dtype is not DType.bool, "a boolean mean")
    return b.map(b.out, average, total, hits)


def _element(src: Any, to: Destination, dtype: DType) -> Expr:
    if not isinstance(src, Value):
        return checked(src, dtype)
    require(src.dtype is dtype or not src.rank, "a source of another type")
    return cast(src.at(to.domain if src.rank else ()), dtype)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(b: Builder, x: Value, dim: int, index: Value, *args: Any, **kwargs: Any) -> Value:
    if 0 in index.shape:
        return b.copy(b.out, x)
    return _reduce_into(b, x, _per_element(x, dim, index), *args, **kwargs)


lowers("scatter_add.default")(partial(scatter, reduce="sum"))


@lowers("index_copy.default index_reduce.default")
def index_reduce(b: Builder, x: Value, dim: int, index: Value, *args: Any, **kwargs: Any) -> Value:
    return _reduce_into(b, x, _per_slice(x, dim, index), *args, **kwargs)


@lowers("index_add.default")
def index_add(b: Builder, x: Value, dim: int, index: Value, src: Value, alpha: Any = 1) -> Value:
    to, dtype = _per_slice(x, dim, index), x.dtype.compute
    term = multiply(cast(_element(src, to, x.dtype), dtype), scalar(alpha, dtype))
    return to.write(b, b.out, x, term, "add")


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(b: Builder, x: Value, dim: int, index: Value, value: Any) -> Value:
    return _reduce_into(b, x, _per_slice(x, dim, index, wraps=True), value)


def _advanced(x: Value, indices: Sequence[Value | None]) -> tuple[Shape, Destination]:
    """The shape and the destination of advanced indexing.

    As in NumPy, the indices broadcast to a block, which stays in place only if they are adjacent.
    """
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    block = broadcast_shape(*(index.shape for index in given.values()))
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [size for dim, size in enumerate(x.shape) if dim not in given]
    shape = (*others[:first], *block, *others[first:])
    at = point(shape)
    in_block, rest = at[first : first + len(block)], iter(at[:first] + at[first + len(block) :])
    source = (
        position(given[dim].expand(block).at(in_block), size, wraps=True) if dim in given else next(rest)
        for dim, size in enumerate(x.shape)
    )
    return shape, Destination(at, tuple(source))


@lowers("index.Tensor _unsafe_index.Tensor")
def index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    return b.define(b.out, lambda _: _read(x, _advanced(x, indices)[1].at))


@lowers("index_put.default _unsafe_index_put")
def index_put(
    b: Builder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    require(values.dtype is x.dtype, "values of another type")
    *whole_dims, mask = indices
    if mask and mask.dtype is DType.bool and not any(whole_dims) and not accumulate:
        # With no extent along the selected elements, the values do not depend on how many there are.
        end = len(whole_dims) + mask.rank
        trailing = x.rank - end
        require(all(size == 1 for size in values.shape[: max(values.rank - trailing, 0)]), "a mask of values")
        fill = values.reshape(values.shape[max(values.rank - trailing, 0) :]).expand(x.shape)
        return b.define(b.out, lambda at: where(mask.at(at[len(whole_dims) : end]), fill.at(at), x.at(at)))
    shape, to = _advanced(x, indices)
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    return to.write(b, b.out, x, values.at(to.domain), "add" if accumulate else None)
