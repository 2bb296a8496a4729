"""Bags of embeddings, as a scatter of each row into its bag."""

from __future__ import annotations

from typing import Any

from tilewright.capture.builder import Builder
from tilewright.capture.errors import require
from tilewright.capture.ops.indexing import Destination, position
from tilewright.capture.ops.pointwise import equal
from tilewright.capture.ops.table import lowers
from tilewright.capture.values import Layout, Point, Value, point
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Scan, apply, cast, const, in_range, index_value, where
from tilewright.ir.index import Axis, Idx, minimum

SUM, MEAN, MAX = range(3)
ONE = const(1, DType.i64)


def _bag_of_each(b: Builder, starts: Value, bags: Idx, length: Idx) -> Value:
    """The bag of each of `length` positions: the last one that starts at or before it."""
    each = point((bags,))
    to = Destination(each, (position(starts.at(each), length + 1),))
    marks = to.write(b, "marks", b.zeros((length + 1,), DType.i64), ONE, "add")

    def counted(at: Point) -> Expr:
        return Scan("sum", at[0], marks.at(at)) if isinstance(at[0], Axis) else marks.at(at)

    return b.map("bag", lambda count: count - 1, b.define("count", counted, (length,)))


@lowers("_embedding_bag.default _embedding_bag_forward_only.default")
def embedding_bag(b: Builder, weight: Value, ids: Value, offsets: Value, *_: Any, **__: Any) -> list[Value]:
    require(ids.rank == 1 and 0 not in (*ids.shape, *b.out.shape), "no indices, or no bags")
    mode, scales = b.arguments.get("mode", SUM), b.arguments.get("per_sample_weights")
    (length,), shape, dtype = ids.shape, b.out.shape, weight.dtype.compute
    bags, (i, column) = _bag_of_each(b, offsets, shape[0], length), point((length, shape[1]))
    bag = position(bags.at((i,)), shape[0])
    is_counted = ~equal(cast(ids.at((i,)), DType.i64), index_value(b.arguments.get("padding_idx", -1)))
    sizes = Destination((i,), (bag,)).write(
        b, "sizes", b.zeros(shape[:1], DType.i64), cast(is_counted, DType.i64), "add"
    )
    to = Destination((i, column), (bag, column))
    row = weight.widened((position(ids.at((i,)), weight.shape[0]), column))

    def of_rows(name: str, value: Expr, combine: str, nothing: float) -> Value:
        start = b.define("start", lambda _: const(nothing, value.dtype), shape)
        return to.write(b, name, start, where(is_counted, value, nothing), combine)

    def unless_empty(value: Expr, at: Point) -> Expr:
        return where(sizes.at(at[:1]) > 0, value, 0)

    def as_given(layout: Layout, source: Value) -> Value:
        """Eager leaves some of these results empty, or gives them a last entry for the last offset."""
        return b.define(
            layout,
            lambda at: where(is_in := in_range(at[0], 0, source.shape[0]), source.at(at[:1], is_in), 0),
        )

    if mode != MAX:
        total = of_rows("sum", row * scales.widened((i,)) if scales else row, "add", 0)
        result = b.define(
            b.out,
            lambda at: total.at(at) / cast(apply("max", sizes.at(at[:1]), 1) if mode == MEAN else ONE, dtype),
        )
        return [result, *map(as_given, b.results[1:], (bags, sizes, sizes))]
    peaks = of_rows("peak", row, "max", dtype.lowest)
    places = of_rows(
        "place",
        where(equal(row, peaks.at(to.at)), index_value(i), DType.i64.highest),
        "min",
        DType.i64.highest,
    )

    def winner(at: Point) -> Expr:
        at = (minimum(at[0], shape[0] - 1), *at[1:])
        return unless_empty(
            ids.at((position(apply("min", places.at(at), index_value(length - 1)), length),)), at
        )

    result = b.define(b.out, lambda at: unless_empty(peaks.at(at), at))
    return [result, *map(as_given, b.results[1:], (bags, sizes)), b.define(b.results[3], winner)]
