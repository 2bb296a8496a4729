"""How a kernel's axes step through memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from tilewright.ir.expr import Indirect, Load, Scan
from tilewright.ir.index import Axis, Idx, extreme, hint, nonnegative, stride_of
from tilewright.ir.node import contains
from tilewright.ir.program import Kernel
from tilewright.passes.analysis.work import trip_count

A = TypeVar("A", bound=Axis)


def scanned_axes(nodes: Iterable[Any]) -> frozenset[Axis]:
    return frozenset(node.axis for node in nodes if isinstance(node, Scan))


def by_stride(axes: Iterable[A], offset: Idx) -> list[A]:
    """The axes, outermost in memory first. Those that the offset does not step along evenly come first of all."""

    def distance(axis: Axis) -> float:
        stride = stride_of(offset, axis)
        return abs(hint(stride)) if stride else float("inf")

    return sorted(axes, key=distance, reverse=True)


def as_in_widest(axes: Iterable[A], loads: Iterable[Load]) -> list[A]:
    """The axes, outermost first in the memory of the load that has most points."""
    widest = max(loads, key=lambda x: trip_count(x.free), default=None)
    return by_stride(axes, widest.offset if widest else 0)


Box = tuple[tuple[Idx, Idx], ...]  # the first and last index in each dimension


def written_box(kernel: Kernel) -> Box | None:
    """The piece of a tensor that a kernel writes, if it writes just one. Its indices must not be flat yet."""
    definition, *others = kernel.definitions
    if others or definition.is_map:
        return None
    return box_of(definition.indices)


def box_of(indices: Iterable[Idx]) -> Box | None:
    """The piece of a tensor that some indices stay in, if that is known."""
    ends = [(extreme(index, upper=False), extreme(index, upper=True)) for index in indices]
    box = tuple((first, last) for first, last in ends if first is not None and last is not None)
    is_known = len(box) == len(ends) and not contains(Indirect, *(end for span in box for end in span))
    return box if is_known else None


def are_apart(first: Box | None, second: Box | None) -> bool:
    spans = zip(first, second, strict=True) if first and second else ()
    return any(nonnegative(a[0] - b[1] - 1) or nonnegative(b[0] - a[1] - 1) for a, b in spans)
