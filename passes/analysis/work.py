"""Rough sizes and costs, from hints. They steer choices, and only `can_raise` decides what is legal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from tilewright.ir.expr import Apply, Const, Expr, Indirect, Load, Reduce, Scan, Tensor
from tilewright.ir.index import Axis, bounds, hint
from tilewright.ir.node import contains, walk
from tilewright.ir.ops import ALL_OPS
from tilewright.ir.program import Definition, Kernel

_NO_ARITHMETIC = ("cast", "bitcast", "after")


def trip_count(axes: Iterable[Axis]) -> int:
    """The number of points along some axes, with each symbol at its hint."""
    return math.prod(hint(axis.extent) for axis in axes)


def fewest_points(axes: Iterable[Axis]) -> float:
    """A lower bound on the number of points along some axes."""
    return math.prod(max(bounds(axis.extent)[0], 0) for axis in axes)


def most_trips(axes: Iterable[Axis]) -> float:
    """An upper bound on the number of points along some axes. It is infinite for most symbolic sizes."""
    return math.prod(bounds(axis.extent)[1] for axis in axes)


def size_in_bytes(tensor: Tensor) -> int:
    return min(hint(tensor.numel), hint(tensor.span)) * tensor.dtype.size


def arithmetic(*values: Expr) -> int:
    """The cost at one point, outside reductions."""
    nodes = walk(*values, enter=lambda node: not isinstance(node, Reduce))
    return sum(ALL_OPS[node.op].cost for node in nodes if isinstance(node, Apply))


def loads_in(*values: object) -> list[Load]:
    return [node for node in walk(*values) if isinstance(node, Load)]


def reductions_in(*values: object) -> list[Reduce]:
    return [node for node in walk(*values) if isinstance(node, Reduce)]


def is_pointwise(definition: Definition) -> bool:
    """Whether it is a map with no reduction, scan or gather."""
    return definition.is_map and not contains(Reduce | Scan | Indirect, definition.value)


def flops(kernel: Kernel) -> int:
    """Arithmetic ops and reduction steps, each counted once at each point that it varies over."""
    count = 0
    for node in kernel.nodes:
        if isinstance(node, Reduce):
            # A step of an expsum multiplies as well as adds.
            count += trip_count(node.free.union(node.axes)) * (2 if node.kind == "expsum" else 1)
        elif isinstance(node, Scan) or (isinstance(node, Apply) and node.op not in _NO_ARITHMETIC):
            count += trip_count(node.free)
    return count


def bytes_moved(kernel: Kernel) -> int:
    """The bytes that a kernel reads and writes, with each element counted once."""
    read: Counter[Tensor] = Counter()
    for load in kernel.loads:
        read[load.tensor] += trip_count(load.free) * load.dtype.size
    written = sum(trip_count(d.axes) * d.tensor.dtype.size for d in kernel.definitions)
    return written + sum(min(size, size_in_bytes(tensor)) for tensor, size in read.items())


def can_raise(value: Expr) -> bool:
    """Whether computing the value may raise, for a bad index or an integer divisor of zero."""
    for node in walk(value):
        match node:
            case Indirect():
                return True
            case Apply("quot" | "rem", (_, divisor)) if divisor.dtype.is_integer:
                if not (isinstance(divisor, Const) and divisor.value):
                    return True
    return False
