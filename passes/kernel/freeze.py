"""Moves the work on frozen weights into kernels that run once: folding, and packing for contractions."""

from __future__ import annotations

from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import (
    TRUE,
    Apply,
    Expr,
    Indirect,
    Load,
    Previous,
    Reduce,
    Scan,
    Tensor,
    at_least,
    cast,
    dense_tensor,
    flat_tensor,
    load,
    load_rewriter,
    where,
)
from tilewright.ir.index import (
    Axis,
    Idx,
    Symbol,
    by_name,
    ceil_div,
    contiguous_strides,
    digits,
    offset,
    product,
    stride_of,
    unflatten,
)
from tilewright.ir.node import Rewriter, contains, rewriter, substitute, top_down, walk
from tilewright.ir.program import Definition, Kernel, Program
from tilewright.passes.alternatives import WAYS, Chooser
from tilewright.passes.analysis.access import as_in_widest, by_stride
from tilewright.passes.analysis.casts import uncast
from tilewright.passes.analysis.contraction import Contraction, contraction_of, suits_amx
from tilewright.passes.analysis.work import loads_in, size_in_bytes, trip_count
from tilewright.passes.graph.inline import inline
from tilewright.passes.kernel.axes import split_axes
from tilewright.passes.target.machine import Machine

# A gather by a table of positions, as of a bias for each head, costs more to repeat than its result does to keep.
GATHERED_GROWTH = 16


def static_tensors(program: Program, frozen: frozenset[Tensor]) -> frozenset[Tensor]:
    """The frozen inputs, and the maps that depend on them alone and that nothing else can change or see."""
    static = {tensor for tensor in frozen if not contains(Symbol, tensor)}
    exposed = {*program.visible, *program.new_values, *(step.base for step in program.definitions)}
    for step in program.definitions:
        is_constant = step.reads and static.issuperset(step.reads) and step.is_map
        if is_constant and step.tensor not in exposed and not contains(Symbol, step.tensor, step.value):
            static.add(step.tensor)
    return frozenset(static)


class Freezer:
    """Takes kernels on flat tensors. What it cuts out of them collects in `prepare`."""

    def __init__(self, static: frozenset[Tensor], machine: Machine, chooser: Chooser) -> None:
        self.prepare: list[Kernel] = []
        self._static = {tensor.name for tensor in static}
        self._machine, self._chooser = machine, chooser
        self._copies: dict[Tensor, tuple[list[Axis], Load]] = {}  # a weight's axes, and its element in panels

    def is_static(self, tensor: Tensor) -> bool:
        return tensor.name in self._static

    def freeze(self, kernel: Kernel) -> Kernel:
        if not any(map(self.is_static, kernel.reads)):
            return kernel
        kernel = kernel.map(rewriter(self._fold_scale))
        order = by_stride(kernel.axes, kernel.offset)
        packs_panels = self._machine.kind.packs_panels

        def frozen_part(node: Any, _: Rewriter) -> Any:
            if isinstance(node, Reduce) and node.kind != "expsum" and (found := contraction_of(node)):
                left, right = picked(found.left, found.right, found), picked(found.right, found.left, found)
                return Reduce(node.kind, node.axes, (left * right,))
            if isinstance(node, Expr) and self._is_foldable(node) and not _is_plain(node):
                return self._store(node, _in_order(node, order), None, kernel)
            return node if isinstance(node, Tensor) else None

        def picked(value: Expr, other: Expr, found: Contraction) -> Expr:
            """Where data picks one of several weights, such as an expert's, all of them are prepared."""
            picks = (x for x in walk(value) if isinstance(x, Indirect) and not self._is_constant(x.value))
            axes = {pick: Axis(f"pick{number}", pick.size) for number, pick in enumerate(picks)}
            if not self._is_constant(all_of_them := substitute(value, axes)):
                return cut(value)
            return substitute(operand(all_of_them, other, found), {axis: cut(x) for x, axis in axes.items()})

        def operand(value: Expr, other: Expr, found: Contraction) -> Expr:
            across = [axis for axis in order if axis in value.free and axis not in found.reduced]
            if not across or not self._is_constant(value) or trip_count(across[-1:]) < 4:
                return cut(value)
            if suits_amx(found, self._machine):  # the library's kernel can't read panels
                return cut(value)
            if not self._is_foldable(value):
                # A weight that its user has packed stays packed, but its words and its scales go into panels.
                is_plain = not packs_panels or isinstance(value, Load) or across[-1] not in value.free
                return cut(value) if is_plain else value.map(lambda part: operand(part, other, found))
            reduced = as_in_widest((axis for axis in found.reduced if axis in value.free), loads_in(other))
            if not packs_panels:
                # Tensor cores take a matrix in either order. A filter's channels go where the image has them.
                is_matrix = len(reduced) == 1 and all(stride_of(x.offset, *reduced) for x in loads_in(value))
                return cut(value) if is_matrix else self._store(value, across + reduced, None, kernel)
            if not (width := self._panel_width(value, across[-1])):
                return cut(value)
            outer = [axis for axis in _in_order(value, order) if axis not in (*reduced, across[-1])]
            stored = self._store(value, outer + reduced, across[-1], kernel, len(outer), width)
            source, copy = _narrowed(value), _narrowed(stored)
            if isinstance(source, Load) and isinstance(copy, Load) and source.guard is TRUE:
                axes = digits(source.offset) or []
                if product(axis.extent for axis in axes) == source.tensor.numel:
                    self._copies[source.tensor] = axes, copy
            return stored

        cut = top_down(frozen_part)
        return kernel.map(cut)

    def looking_up_panels(self, kernel: Kernel) -> Kernel:
        """The kernel with its rows looked up in panels, if a weight has those. A tied embedding is then kept once."""

        def moved(node: Load) -> Expr:
            if node.tensor not in self._copies or not contains(Indirect, node.offset):
                return node
            axes, copy = self._copies[node.tensor]
            at = dict(zip(axes, unflatten(node.offset, [axis.extent for axis in axes]), strict=True))
            return load(copy.tensor, [substitute(copy.offset, at)], node.guard)

        return kernel if self._copies.keys().isdisjoint(kernel.reads) else kernel.map(load_rewriter(moved))

    def _panel_width(self, weight: Expr, packed: Axis) -> int:
        """The columns in each of a weight's panels, or 0 for no panels. The proposal is a register tile's width."""
        lanes, name = (
            self._machine.lanes(weight.dtype),
            max(loads_in(weight), key=lambda x: len(x.free)).tensor.name,
        )
        ways = WAYS["panels"][: 1 + -(-trip_count([packed]) // lanes)]
        proposal = ways[min(self._machine.panel_vectors, len(ways) - 1)]
        return ways.index(self._chooser.choose("panels", name, proposal, ways)) * lanes

    def _is_constant(self, value: Expr) -> bool:
        loads = loads_in(value)
        if not loads or not all(self.is_static(x.tensor) for x in loads):
            return False
        return not contains(Symbol | Reduce | Scan | Previous, value)

    def _is_foldable(self, value: Expr) -> bool:
        """Whether a value can be computed once and stored. Decoding that makes a weight much larger is not."""
        if not self._is_constant(value):
            return False
        sources = {x.tensor for x in loads_in(value)}
        growth = 2 if all(source.dtype.is_float for source in sources) else 1
        if isinstance(value, Load) and any(source.dtype is DType.i64 for source in sources):
            growth = GATHERED_GROWTH
        size = trip_count(value.free) * _narrowed(value).dtype.size
        return size <= growth * sum(map(size_in_bytes, sources))

    def _fold_scale(self, node: Any) -> Any:
        """Rewrites `sum(x * w) * s` as `sum(x * (w * s))`, which folds a batch norm into its convolution.

        Only a scale that normalises is folded. With any other, `w * s` could leave the range of its type.
        """
        if not (isinstance(node, Apply) and node.op == "mul" and self._is_constant(scale := node.args[1])):
            return node
        if not any(isinstance(part, Apply) and part.op == "sqrt" for part in walk(scale)):
            return node
        match node.args[0]:
            case Reduce("sum", axes) as total if (found := contraction_of(total)) and node.dtype.is_float:
                weight = found.right
                fits = scale.free <= weight.free.difference(axes) and _narrowed(weight) is weight
                if fits and self._is_foldable(weight):
                    return Reduce("sum", axes, (found.left * (weight * scale),))
        return node

    def _store(
        self,
        value: Expr,
        axes: list[Axis],
        packed: Axis | None,
        user: Kernel,
        panels_at: int = 0,
        width: int = 0,
    ) -> Expr:
        """Keep a value in memory. With `packed`, that axis is cut into panels of some width."""
        stored = _narrowed(value)
        positions: list[Idx] = list(axes)
        if packed:
            panel, column = Axis("panel", ceil_div(packed.extent, width)), Axis("column", width)
            axes = [*axes[:panels_at], panel, *axes[panels_at:], column]
            positions = [*positions[:panels_at], packed // width, *positions[panels_at:], packed % width]
            stored = _padded(stored, packed, panel * width + column)
        strides = contiguous_strides([axis.extent for axis in axes])
        tensor = flat_tensor(f"frozen.{len(self.prepare)}", stored.dtype, axes)
        own = tuple(axis for axis in axes if axis.extent != 1)
        definition = Definition(tensor, own, (offset(axes, strides),), stored, origins=user.origins)
        only_position = rewriter(replace={axis: 0 for axis in axes if axis not in own})
        self.prepare.append(split_axes(Kernel((definition.map(only_position),))))
        return cast(load(tensor, [offset(positions, strides)]), value.dtype)


def _padded(value: Expr, axis: Axis, position: Idx) -> Expr:
    """The value at a position that may lie beyond the axis, where it is zero."""
    whole = dense_tensor("whole", value.dtype, [axis.extent])
    inside = at_least(axis.extent - 1, position)
    moved = inline(Definition(whole, (axis,), (axis,), value), Load(whole, (position,), inside))
    return where(inside, moved, 0)


def _narrowed(value: Expr) -> Expr:
    """What to keep of a value: a 16-bit weight stays 16 bits wide, and is widened as it is read."""
    return uncast(value) if uncast(value).dtype.size < value.dtype.size else value


def _is_plain(value: Expr) -> bool:
    narrow = _narrowed(value)
    return isinstance(narrow, Load) and len(loads_in(narrow)) == 1


def _in_order(value: Expr, order: list[Axis]) -> list[Axis]:
    return [axis for axis in order if axis in value.free] + by_name(value.free.difference(order))
