"""Rough sizes and costs, from hints. They steer choices and never decide what is legal."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilewright.ir.expr import Apply, Expr, Load, Reduce, Tensor
from tilewright.ir.index import Axis, bounds, hint
from tilewright.ir.node import walk
from tilewright.ir.ops import OPS


def points(axes: Iterable[Axis]) -> int:
    return math.prod(hint(axis.extent) for axis in axes)


def most_points(axes: Iterable[Axis]) -> float:
    """An upper bound, which is infinite for most symbolic sizes."""
    return math.prod(bounds(axis.extent)[1] for axis in axes)


def size_in_bytes(tensor: Tensor) -> int:
    return min(hint(tensor.numel), hint(tensor.span)) * tensor.dtype.size


def arithmetic(*values: Expr) -> int:
    """The cost at one point, outside reductions."""
    nodes = walk(*values, enter=lambda node: not isinstance(node, Reduce))
    return sum(OPS[node.op].cost for node in nodes if isinstance(node, Apply))


def loads_in(*values: object) -> list[Load]:
    return [node for node in walk(*values) if isinstance(node, Load)]


def reductions_in(*values: object) -> list[Reduce]:
    return [node for node in walk(*values) if isinstance(node, Reduce)]
