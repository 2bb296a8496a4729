"""Padding that reflects or repeats a tensor's edges, and its gradients.

Along a row, each of the three pieces is a guarded load of its own, which a vector can read whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.capture.builder import Builder, reduction
from tilewright.capture.ops.table import lowers
from tilewright.capture.values import Point, Value, point, replaced
from tilewright.ir.expr import TRUE, Expr, at_least, in_range, where
from tilewright.ir.index import Idx, maximum, minimum

# The gradient of one dimension's padding, given that dimension, its size without the padding, and the padding before.
Gradient = Callable[[Builder, Value, int, Idx, Idx], Value]


def _paddings(x: Value, pad: Sequence[Idx]) -> dict[int, Idx]:
    """The padding before each dimension that may have some."""
    return {x.rank - 1 - place: before for place, before in enumerate(pad[::2])}


def _pad(slope: int, b: Builder, x: Value, pad: Sequence[Idx]) -> Value:
    """`slope` is how far the source moves back with each step beyond an edge."""

    def element(at: Point) -> Expr:
        row = None
        for dim, before in _paddings(x, pad).items():
            index, last = at[dim] - before, x.shape[dim] - 1
            if b.out.strides[dim] == 1 and row is None:
                row = dim, index, last
            else:
                index = maximum(index, -slope * index)
                at = replaced(at, dim, minimum(index, last - slope * (index - last)))
        if row is None:
            return x.at(at)
        dim, index, last = row
        is_before, is_after = at_least(-1, index), at_least(index, last + 1)
        sources = (
            (-slope * index, is_before),
            (last - slope * (index - last), is_after),
            (index, ~is_before & ~is_after),
        )
        first, final, middle = (x.at(replaced(at, dim, source), guard) for source, guard in sources)
        return where(is_before, first, where(is_after, final, middle))

    return b.define(b.out, element)


def _read(grad: Value, at: Point, dim: int, position: Idx, wanted: Expr = TRUE) -> Expr:
    guard = wanted & in_range(position, 0, grad.shape[dim])
    return where(guard, grad.widened(replaced(at, dim, position), guard), 0)


def _reflected_gradient(b: Builder, grad: Value, dim: int, size: Idx, before: Idx) -> Value:
    def element(at: Point) -> Expr:
        index, read = at[dim], partial(_read, grad, at, dim)
        mirrored = read(before - index, at_least(index, 1))
        mirrored += read(before + 2 * (size - 1) - index, at_least(size - 2, index))
        return read(before + index) + mirrored

    return b.define("unpadded", element, replaced(grad.shape, dim, size))


def _replicated_gradient(b: Builder, grad: Value, dim: int, size: Idx, before: Idx) -> Value:
    def margin(start: Idx, length: Idx) -> Value:
        (k,) = over = point((maximum(length, 0),), "k")

        def element(at: Point) -> Expr:
            return reduction("sum", over, _read(grad, at, dim, start + k))

        return b.define("margin", element, replaced(grad.shape, dim, 1))

    first, last = margin(0, before), margin(before + size, grad.shape[dim] - before - size)

    def element(at: Point) -> Expr:
        index, edge = at[dim], replaced(at, dim, 0)
        margins = where(at_least(0, index), first.at(edge), 0) + where(
            at_least(index, size - 1), last.at(edge), 0
        )
        return _read(grad, at, dim, before + index) + margins

    return b.define("unpadded", element, replaced(grad.shape, dim, size))


def _pad_backward(gradient: Gradient, b: Builder, grad: Value, x: Value, pad: Sequence[Idx]) -> Value:
    for dim, before in _paddings(x, pad).items():
        grad = gradient(b, grad, dim, x.shape[dim], before)
    return b.copy(b.out, grad)


for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d")(partial(_pad, 1))
    lowers(f"replication_pad{_rank}d")(partial(_pad, 0))
    lowers(f"reflection_pad{_rank}d_backward")(partial(_pad_backward, _reflected_gradient))
    lowers(f"replication_pad{_rank}d_backward")(partial(_pad_backward, _replicated_gradient))
