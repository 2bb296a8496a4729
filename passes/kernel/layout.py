"""Chooses how each intermediate lies in memory, and rewrites kernels to flat offsets.

A result follows the order of the input that it is mostly made from, and a contraction's columns go innermost.
That carries channels-last through a convolutional network, and heads-last through attention, with no transposes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Load, Tensor, dense_tensor, load, load_rewriter
from tilewright.ir.index import Axis, Idx, contiguous_strides, digits, offset, product, stride_of, unflatten
from tilewright.ir.program import Definition, Kernel
from tilewright.passes.alternatives import WAYS, Chooser
from tilewright.passes.analysis.access import by_stride
from tilewright.passes.analysis.contraction import contraction_of
from tilewright.passes.analysis.loop_nest import sibling_groups
from tilewright.passes.analysis.work import loads_in, trip_count
from tilewright.passes.kernel.axes import split_axes

SHORTEST_INNERMOST = 7  # a shorter dimension would leave most of any vector empty


@dataclass(frozen=True)
class Layout:
    """A tensor's flat memory, and the offset in it of each element."""

    memory: Tensor  # flat
    offset: Callable[[Sequence[Idx]], Idx]


class Layouts:
    """Takes the kernels of a program in order."""

    def __init__(self, owners: dict[Tensor, Tensor], static: frozenset[Tensor], chooser: Chooser) -> None:
        self._owners, self._chooser = owners, chooser
        self._static = {tensor.name for tensor in static}
        self._chosen: dict[Tensor, Layout] = {}

    def flatten(self, kernel: Kernel) -> Kernel:
        kernel = split_axes(kernel.map(load_rewriter(self._flatten_load)))
        order = self._axis_order(kernel)
        for definition in kernel.definitions:
            if definition.tensor not in self._owners:
                self._chosen[definition.tensor] = self._layout_in_order(definition, order)
        return split_axes(Kernel(tuple(map(self._flatten_store, kernel.definitions))))

    def strides(self, tensor: Tensor) -> tuple[Idx, ...]:
        """The strides that a tensor was given. Where a dimension was split apart, they are eager's."""
        axes = [Axis(f"i{dim}", size) for dim, size in enumerate(tensor.shape)]
        position = self._layout(tensor).offset([axis if axis.extent != 1 else 0 for axis in axes])
        found: Any = tuple(stride_of(position, axis) for axis in axes)
        return tensor.strides if None in found else found

    def _layout_in_order(self, definition: Definition, order: list[Axis]) -> Layout:
        tensor = definition.tensor
        memory = dense_tensor(tensor.name, tensor.dtype, [tensor.numel])
        parts = [digits(index) or [] for index in definition.indices]
        if tuple(product(axis.extent for axis in axes) for axes in parts) != tensor.shape:
            return Layout(memory, lambda indices: offset(indices, contiguous_strides(tensor.shape)))
        own = _with_whole_dimensions([axis for axis in order if axis in definition.axes], parts)
        dims = {way: axes for way, axes in zip(WAYS["layout"], parts, strict=False) if axes}
        proposal = next((way for way, axes in dims.items() if own[-1] in axes), None)
        if proposal and len(dims) > 1 and tensor.name not in self._static:
            ways = [
                way for way, axes in dims.items() if way == proposal or trip_count(axes) >= SHORTEST_INNERMOST
            ]
            # Integer dots take four bytes at a time along the last dimension.
            wanted = list(dims)[-1] if tensor.dtype is DType.i8 and list(dims)[-1] in ways else proposal
            way = self._chooser.choose("layout", tensor.name, wanted, ways)
            own = own if way == proposal else [axis for axis in own if axis not in dims[way]] + dims[way]
        stride = dict(zip(own, contiguous_strides([axis.extent for axis in own]), strict=True))

        def locate(indices: Sequence[Idx]) -> Idx:
            extents = [[axis.extent for axis in axes] for axes in parts]
            positions = [position for split in map(unflatten, indices, extents) for position in split]
            return offset(positions, [stride[axis] for axes in parts for axis in axes])

        return Layout(memory, locate)

    def _layout(self, tensor: Tensor) -> Layout:
        if tensor in self._chosen:
            return self._chosen[tensor]
        owner = self._owners.get(tensor, tensor)
        memory = dense_tensor(owner.name, owner.dtype, [owner.span])
        return Layout(memory, lambda indices: offset(indices, owner.strides))

    def _flatten_load(self, node: Load) -> Expr:
        layout = self._layout(node.tensor)
        return load(layout.memory, [layout.offset(node.indices)], node.guard)

    def _flatten_store(self, definition: Definition) -> Definition:
        layout = self._layout(definition.tensor)
        base, position = layout.memory if definition.base else None, layout.offset(definition.indices)
        return dataclasses.replace(definition, tensor=layout.memory, indices=(position,), base=base)

    def _axis_order(self, kernel: Kernel) -> list[Axis]:
        reductions = (reduction for group in sibling_groups(kernel.roots) for reduction in group)
        contraction = next((c for c in map(contraction_of, reductions) if c and c.rows), None)
        if contraction is None:
            return _follow(kernel.axes, kernel.loads)
        data, weights, columns = contraction.left, contraction.right, contraction.columns
        if all(x.tensor.name in self._static for x in loads_in(data)):
            data, weights, columns = weights, data, contraction.rows
        outer = _follow([axis for axis in kernel.axes if axis not in columns], loads_in(data))
        return outer + _follow([axis for axis in kernel.axes if axis in columns], loads_in(weights))


def _follow(axes: Sequence[Axis], loads: list[Load]) -> list[Axis]:
    """Reorder those axes that the widest load steps along as they are in its memory. The rest keep their places."""

    def stepped(x: Load) -> list[Axis]:
        strides = {axis: stride_of(x.offset, axis) for axis in axes}
        # Uneven steps say nothing of an order, except that they are outside a contiguous axis.
        return [a for a in axes if strides[a] or (strides[a] is None and 1 in strides.values())]

    widest = max(loads, key=lambda x: trip_count(stepped(x)), default=None)
    if widest is None:
        return list(axes)
    moved = stepped(widest)
    ordered = iter(by_stride(moved, widest.offset))
    return [next(ordered) if axis in moved else axis for axis in axes]


def _with_whole_dimensions(order: list[Axis], parts: list[list[Axis]]) -> list[Axis]:
    """The order with each dimension's parts kept together, so that users can step evenly along it."""
    place = {axis: number for number, axis in enumerate(order)}
    for axes in parts:
        if axes != sorted(axes, key=order.index) and order[-1] not in axes[:-1]:
            place |= dict.fromkeys(axes, max(map(order.index, axes)))
    return sorted((axis for axes in parts for axis in axes), key=place.__getitem__)
