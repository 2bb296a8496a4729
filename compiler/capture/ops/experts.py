"""The grouped product of a mixture of experts: each run of consecutive rows, times a matrix of its own.

A run's length is data, so each is padded to whole tiles of rows. That gives a batch of products of fixed size, in
which a tile looks up its rows and its matrix.
"""

from __future__ import annotations

from typing import Any

from tilewright.capture.builder import Builder, reduction
from tilewright.capture.errors import require
from tilewright.capture.ops.table import FOREIGN_LOWERINGS, lowers
from tilewright.capture.values import Point, Value, point
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, apply, at_least, cast, index_value, indirect, where
from tilewright.ir.index import Idx, maximum, minimum

TALLEST_TILE = 96


def _tile_rows(rows: Idx, groups: Idx, unit: int) -> Idx:
    """The rows of a tile: whole register tiles, which pad a long run by at most a fifth."""
    mean = rows // groups
    return maximum(minimum(minimum(mean, TALLEST_TILE), unit * maximum(mean // (5 * unit), 1)), 1)


def _clamped(value: Expr, size: Idx) -> Idx:
    return indirect(apply("max", apply("min", value, index_value(size - 1)), 0), size)


@lowers("_grouped_mm")
def grouped_matmul(
    b: Builder, x: Value, weights: Value, offs: Value | None = None, *others: Any, **named: Any
) -> Value:
    is_plain = all(option in (None, b.node.meta["val"].dtype) for option in (*others, *named.values()))
    require(is_plain and (x.rank, weights.rank) == (2, 3), "groups along another dimension, or a bias")
    require(
        x.dtype is weights.dtype and 0 not in (*x.shape, *weights.shape), "mixed types, or an empty operand"
    )
    assert offs is not None
    (rows, depth), (groups, _, columns) = x.shape, weights.shape
    height = _tile_rows(rows, groups, 6 if b.device.type == "cpu" else 16)
    tiles = minimum((rows + groups * (height - 1)) // height, rows)
    (other,) = each = point((groups,), "k")

    def end(group: Idx) -> Expr:
        return cast(offs.at((group,)), DType.i64)

    def start(group: Idx) -> Expr:
        is_later = at_least(group, 1)
        return where(is_later, cast(offs.at((group - 1,), is_later), DType.i64), 0)

    def table(name: str, size: Idx, term: Any) -> Value:
        """For each position, a sum over the groups."""
        return b.define(name, lambda at: reduction("sum", each, term(at[0])), (size,))

    own_tiles = apply("quot", end(other) - start(other) + index_value(height - 1), index_value(height))
    first_tile = table(
        "first_tile", groups + 1, lambda group: where(at_least(group - 1, other), own_tiles, 0)
    )
    # The last group takes the spare tiles, whose results nothing reads.
    group_of_tile = table(
        "group", tiles, lambda tile: cast(first_tile.at((other + 1,)) <= index_value(tile), DType.i64)
    )

    def padding_before(group: Idx) -> Expr:
        return first_tile.at((group,)) * index_value(height) - start(group)

    def source(at: Point) -> Expr:
        padding = padding_before(_clamped(group_of_tile.at(at[:1]), groups))
        return x.at((_clamped(index_value(at[0] * height + at[1]) - padding, rows), at[2]))

    def product(at: Point) -> Expr:
        (k,) = over = point((depth,), "k")
        matrix = _clamped(group_of_tile.at(at[:1]), groups)
        return reduction("sum", over, padded.widened((*at[:2], k)) * weights.widened((matrix, k, at[2])))

    padded = b.define("padded", source, (tiles, height, depth))
    products = b.define("products", product, (tiles, height, columns))
    group_of_row = table("row_group", rows, lambda row: cast(end(other) <= index_value(row), DType.i64))

    def result(at: Point) -> Expr:
        group = group_of_row.at(at[:1])
        place = _clamped(index_value(at[0]) + padding_before(_clamped(group, groups)), tiles * height)
        return where(group < index_value(groups), products.at((place // height, place % height, at[1])), 0)

    return b.define(b.out, result)


FOREIGN_LOWERINGS["transformers.grouped_mm_fallback.default"] = grouped_matmul
