"""Splits axes until indices are affine, and merges them again where nothing tells them apart."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from tilewright.ir.expr import Indirect
from tilewright.ir.index import Axis, Div, Idx, Mod, bounds, product, stride_of, terms, unflatten
from tilewright.ir.node import Rewriter, free_axes, rewriter, substitute, walk
from tilewright.ir.program import Kernel
from tilewright.passes.alternatives import Chooser
from tilewright.passes.analysis.access import by_stride, scanned_axes
from tilewright.passes.analysis.contraction import contraction_of
from tilewright.passes.analysis.work import loads_in, reductions_in, trip_count
from tilewright.passes.target.machine import Machine


def split_at(axis: Axis, size: Idx) -> Idx:
    """The axis as `outer * size + inner`, in terms of two new axes."""
    return Axis(f"{axis.name}o", axis.extent // size) * size + Axis(f"{axis.name}i", size)


def merging(axes: Sequence[Axis], name: str) -> Rewriter:
    """A rewrite that puts one axis in the place of several, of which the first is outermost."""
    extents = [axis.extent for axis in axes]
    return rewriter(replace=dict(zip(axes, unflatten(Axis(name, product(extents)), extents), strict=True)))


def axis_roles(kernel: Kernel) -> list[Iterable[Axis]]:
    """The axes of each store, reduction and operand. Axes can merge only if each of these has all or none."""
    roles: list[Iterable[Axis]] = [definition.axes for definition in kernel.definitions]
    for reduction in kernel.reductions:
        roles += (reduction.axes, reduction.free)
        if found := contraction_of(reduction):
            roles += (found.left.free, found.right.free)
    return roles


def find_split(nodes: Iterable[Any], keep: frozenset[Axis] = frozenset()) -> tuple[Axis, Idx] | None:
    """An axis, and the `outer * size + inner` to put in its place so that a division goes away."""
    for node in nodes:
        if not isinstance(node, Div | Mod) or free_axes(node.right):
            continue
        for term, _ in terms(node.left):
            axis = next((atom for atom in term if isinstance(atom, Axis) and atom not in keep), None)
            stride = stride_of(node.left, axis) if axis else None
            if axis is None or stride is None or bounds(stride)[0] < 1 or node.right % stride != 0:
                continue
            size = node.right // stride
            if free_axes(size) or axis.extent % size != 0 or size in (1, axis.extent):
                continue
            split = split_at(axis, size)
            if not any(isinstance(x, Div | Mod) and x.free for x in walk(substitute(node, {axis: split}))):
                return axis, split
    return None


def split_axes(kernel: Kernel) -> Kernel:
    """The kernel with its axes split, so that its indices need no division where that can be."""
    while found := find_split(kernel.nodes, keep=scanned_axes(kernel.nodes)):
        kernel = kernel.map(rewriter(replace=dict([found])))
    return kernel


def merge_axes(kernel: Kernel, frozen: Container[str] = (), divides_rows: bool = True) -> Kernel:
    """The kernel with axes merged, as longer ones fill tiles better. The tensors named `frozen` follow any merge.

    With `divides_rows`, a contraction's rows merge even if finding one then takes a division.
    """
    repackable = frozenset(tensor for tensor in kernel.reads if tensor.name in frozen)
    while pair := next(_mergeable(kernel, repackable, divides_rows), None):
        kernel = kernel.map(merging(pair, pair[0].name))
    return kernel


def merge_axes_as_chosen(
    kernel: Kernel, frozen: Container[str], machine: Machine, chooser: Chooser
) -> Kernel:
    """As `merge_axes`. Rows that are contiguous in memory may stay apart, so that a vector can run along them."""
    merged = merge_axes(kernel, frozen)
    for found in filter(None, map(contraction_of, kernel.reductions if machine.kind.has_scratch else ())):
        if len(found.rows) > 1 and any(
            stride_of(x.offset, row) == 1 for x in loads_in(found.left) for row in found.rows
        ):
            apart = merge_axes(kernel, frozen, divides_rows=False)
            proposal = "apart" if trip_count(found.columns) <= machine.lanes(found.left.dtype) else "merged"
            if apart != merged and chooser.choose("rows", kernel.writes[0].name, proposal) == "apart":
                return apart
    return merged


def _mergeable(kernel: Kernel, repackable: frozenset[Any], divides_rows: bool) -> Iterator[tuple[Axis, Axis]]:
    """The pairs of axes that are neighbours in memory and can merge."""
    orders = [by_stride(kernel.axes, kernel.offset)]
    for node in (reduction for reduction in kernel.reductions if len(reduction.axes) > 1):
        loads = [x for x in loads_in(node) if x.tensor not in repackable and x.free.issuperset(node.axes)]
        orders.append(by_stride(node.axes, loads[0].offset if loads else 0))
    return (
        pair
        for order in orders
        for pair in pairwise(order)
        if _can_merge(kernel, *pair, repackable, divides_rows)
    )


def _can_merge(
    kernel: Kernel, outer: Axis, inner: Axis, repackable: frozenset[Any], divides_rows: bool
) -> bool:
    pair = {outer, inner}
    if pair & scanned_axes(kernel.nodes) or 0 in (outer.extent, inner.extent):
        return False
    reductions = kernel.reductions
    serial = (r.axes for r in reductions if r.kind == "serial" and outer in r.axes)
    if any((outer, inner) not in pairwise(axes) for axes in serial):
        return False
    contractions = [found for found in map(contraction_of, reductions) if found]
    if any(len(pair.intersection(axes)) == 1 for axes in axis_roles(kernel)):
        return False
    # Each row of a contraction is addressed on its own, so there a division costs next to nothing.
    are_apart = len(contractions) == len(reductions) and not any(reductions_in(*r.args) for r in reductions)
    by_row = {c.left for c in contractions if pair <= c.rows and are_apart and divides_rows}
    merged = Axis("merged", outer.extent * inner.extent)
    merge = merging((outer, inner), merged.name)

    def enter(node: Any) -> bool:
        # A weight with only one of the axes would have to grow. A contraction decodes such parts as it goes.
        follows = getattr(node, "tensor", None) in repackable and (bool(contractions) or pair <= node.free)
        return node not in by_row and not follows

    indices = [index for definition in kernel.definitions for index in definition.indices]
    for node in filter(enter, walk(*kernel.roots, enter=enter)):
        indices += getattr(node, "indices", ()) or [getattr(node, "index", 0)]
    return all(_steps_evenly(merge(index), merged) for index in indices if pair & free_axes(index))


def _steps_evenly(index: Idx, axis: Axis) -> bool:
    """Whether no division in the index involves the axis. An index loaded from memory is judged on its own."""
    parts = walk(index, enter=lambda node: not isinstance(node, Indirect))
    return not any(isinstance(part, Div | Mod) and axis in part.free for part in parts)
