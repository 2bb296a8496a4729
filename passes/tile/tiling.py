"""Turns a kernel and a schedule into a tile program with one level of tiles.

Each value is computed in the outermost loop that it varies with, and once there. So a reduction is
shared by all its users whenever one block spans the axes that they run over.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import (
    TRUE,
    Apply,
    Const,
    Expr,
    Load,
    Previous,
    Reduce,
    Scan,
    Tensor,
    apply,
    at_least,
    const,
    dense_tensor,
    load,
    where,
)
from tilewright.ir.index import (
    Axis,
    BlockCount,
    Idx,
    Symbol,
    ceil_div,
    contiguous_strides,
    hint,
    minimum,
    nonnegative,
    offset,
)
from tilewright.ir.node import Node, free_axes, substitute, walk
from tilewright.ir.ops import COMBINERS, FOLDS, RECURRENCE, identity
from tilewright.ir.program import Definition, Kernel
from tilewright.ir.tile import (
    Assign,
    Dot,
    Fold,
    For,
    If,
    Lane,
    Statement,
    Store,
    TileProgram,
    Var,
    Write,
    lane_spanning,
    lanes_of,
    variables_in,
)
from tilewright.passes.analysis.contraction import contract, contraction_of, factors
from tilewright.passes.analysis.loop_nest import Group, loop_nest_of, sibling_groups
from tilewright.passes.analysis.work import arithmetic, reductions_in
from tilewright.passes.fusion.online_softmax import shift_for
from tilewright.passes.graph.ordered_sums import serial_step
from tilewright.passes.kernel.canonicalise import tensors_of
from tilewright.passes.quant.match import is_decoded
from tilewright.passes.schedule.space import Schedule, block_key
from tilewright.passes.tile.mask_skipping import MASKED, UNMASKED, TileTest

# A value that costs this much is kept, rather than computed again by each statement or lane that uses it.
WORTH_KEEPING = 4


@dataclass
class _Scope:
    parent: _Scope | None
    positions: dict[Axis, Idx] = field(default_factory=dict)  # of the kernel's axes that are bound here
    body: list[Statement] = field(default_factory=list)
    values: dict[Any, Any] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    def home(self, axes: frozenset[Axis]) -> _Scope:
        scope = self
        while scope.parent and axes.isdisjoint(scope.positions):
            scope = scope.parent
        return scope

    def holder(self, node: Node) -> _Scope:
        """The scope that holds a value: its home, or one further in if it shared a loop with one that varies more."""
        scope, home = self, self.home(node.free)
        while node not in scope.values and scope.parent and scope is not home:
            scope = scope.parent
        return scope


def tile(
    kernel: Kernel,
    schedule: Schedule,
    *,
    parallel_scatter: bool,
    parallel_scan: bool = False,
    part: Axis | None = None,
    probes_masks: bool = False,
) -> TileProgram:
    """The kernel as a tile program. Each position of the axis `part` does a share of the outermost reductions.

    With `probes_masks`, a tile's mask is read whole only if its first element is masked.
    """
    return _Tiler(kernel, schedule, parallel_scatter, parallel_scan, part, probes_masks).program()


def block_counter(axis: Axis, block: Idx) -> Axis:
    """The axis that counts the blocks of one of a kernel's axes, as a tile program's grid has it."""
    name = f"{axis.name}_block" if block != 1 else f"{axis.name}_at"
    return Axis(name, BlockCount.apply(axis.extent, block))


class _Tiler:
    def __init__(
        self,
        kernel: Kernel,
        schedule: Schedule,
        parallel_scatter: bool,
        parallel_scan: bool,
        part: Axis | None,
        probes_masks: bool,
    ) -> None:
        self.kernel, self.schedule, self.part, self.parallel_scan = kernel, schedule, part, parallel_scan
        self.probes_masks = probes_masks
        self.scratch: list[Tensor] = []
        self.loop_nest = loop_nest_of(kernel)
        self.atomic = parallel_scatter and bool(self.loop_nest.write_conflicts)
        self.root = _Scope(None)
        self.names: Counter[str] = Counter()
        self.kept = _worth_keeping(kernel)

    def program(self) -> TileProgram:
        loop_nest = self.loop_nest
        stepwise = loop_nest.scanned | (frozenset() if self.atomic else loop_nest.write_conflicts)
        serial = (loop_nest.inner | stepwise) - {self.part}
        grid, loops = [], []
        for axis in (*loop_nest.axes, *loop_nest.reduced):
            if nonnegative(self._block(axis) - axis.extent):
                self.root.positions[axis] = self._within_block(axis, 0)
            elif axis in serial:
                loops.append(axis)
            elif axis in loop_nest.axes:
                grid.append(self._counter(axis))
                self.root.positions[axis] = self._within_block(axis, grid[-1])
        loops.sort(
            key=lambda a: (a in loop_nest.scanned, sum(a not in free_axes(*g) for g in loop_nest.groups))
        )
        self._store(self.kernel.definitions, loops, self.root)
        tensors, symbols = tensors_of(self.kernel), tuple(self.kernel.symbols)
        return TileProgram(
            _name(self.kernel), tensors, symbols, tuple(grid), tuple(self.root.body), tuple(self.scratch)
        )

    def _block(self, axis: Axis) -> Idx:
        return self.schedule[block_key(axis)]

    def _name(self, stem: str) -> str:
        self.names[stem] += 1
        return f"{stem}{self.names[stem]}" if self.names[stem] > 1 else stem

    def _counter(self, axis: Axis) -> Axis:
        counter = block_counter(axis, self._block(axis))
        return Axis(self._name(counter.name), counter.extent)

    def _within_block(self, axis: Axis, block_number: Idx) -> Idx:
        width = self._block(axis)
        if width == 1 and (block_number != 0 or axis.extent == 1):
            return block_number
        start = block_number * width
        return start + lane_spanning(axis.name, minimum(width, axis.extent - start), width)

    def _lanes(self, axes: Any, scope: _Scope) -> tuple[Lane, ...]:
        return lanes_of(*(self._lower(axis, scope) for axis in axes))

    def _store(self, definitions: tuple[Definition, ...], loops: list[Axis], scope: _Scope) -> None:
        for group in self.loop_nest.groups:
            if free_axes(*group).isdisjoint(loops):
                self._reduce(group, scope)
        ready = [d for d in definitions if set(d.axes).isdisjoint(loops)]
        for axes in dict.fromkeys(frozenset(d.axes) for d in ready):
            writes = tuple(self._write(d, scope) for d in ready if frozenset(d.axes) == axes)
            scope.body.append(Store(self._lanes(axes, scope), writes))
        if loops:
            counter = self._counter(loops[0])
            inner = _Scope(scope, {loops[0]: self._within_block(loops[0], counter)})
            self._store(tuple(d for d in definitions if d not in ready), loops[1:], inner)
            scope.body.append(For(counter, tuple(inner.body)))

    def _write(self, definition: Definition, scope: _Scope) -> Write:
        offset, guard, value = (self._lower(root, scope) for root in definition.roots)
        return Write(definition.tensor, offset, value, guard, definition.combine, self.atomic)

    def _lower(self, node: Any, scope: _Scope) -> Any:
        """The node as a tile, in terms of loop counters, lanes and variables."""
        if not isinstance(node, Node) or isinstance(node, Tensor | Symbol | Const):
            return node
        if isinstance(node, Axis):
            return scope.home(node.free).positions[node]
        if node not in scope.holder(node).values:
            if isinstance(node, Reduce):
                self._reduce(sibling_groups([node])[0], scope)
            elif isinstance(node, Scan):
                scope.values[node] = (self._recur if node.kind == RECURRENCE else self._scan)(node, scope)
            else:
                value = node.map(lambda child: self._lower(child, scope))
                holders = [scope.holder(child) for child in node.subnodes]
                home = max(holders, key=lambda holder: holder.depth)
                home.values[node] = self._keep("shared", value, home) if node in self.kept else value
        return scope.holder(node).values[node]

    def _keep(self, stem: str, value: Expr, scope: _Scope) -> Expr:
        return value if isinstance(value, Var | Const) else self._assign(stem, value, lanes_of(value), scope)

    def _assign(self, stem: str, value: Expr, lanes: tuple[Lane, ...], scope: _Scope) -> Var:
        var = Var(self._name(stem), value.dtype, lanes)
        scope.body.append(Assign(var, value))
        return var

    def _recur(self, scan: Scan, scope: _Scope) -> Expr:
        lanes = self._lanes(scan.free - {scan.axis}, scope)
        state = self._assign("state", const(0, scan.dtype), lanes, scope.parent or scope)
        scope.values[Previous(scan.axis, scan.dtype)] = state
        scope.body.append(Assign(state, self._lower(scan.value, scope)))
        return state

    def _scan(self, scan: Scan, scope: _Scope) -> Expr:
        value, op = self._lower(scan.value, scope), FOLDS[scan.kind]
        along = self._lanes([scan.axis], scope)
        if along and not self.parallel_scan:
            return self._scan_in_turn(op, along[0], value, scope)
        prefix = Scan(scan.kind, along[0], value) if along else value
        if scope.parent is None:  # one block spans the axis
            return prefix
        across = tuple(lane for lane in lanes_of(value) if lane not in along)
        running = self._assign("running", _identity(op, scan.dtype), across, scope.parent)
        result = self._keep("prefix", apply(op, running, prefix), scope) if along else running
        updated = Fold(op, along, value, running) if along else apply(op, running, value)
        scope.body.append(Assign(running, updated))
        return result

    def _scan_in_turn(self, op: str, lane: Lane, value: Expr, scope: _Scope) -> Expr:
        """A block's running fold, a position at a time, through scratch in which the other lanes are innermost."""
        across = tuple(other for other in lanes_of(value) if other is not lane)
        widths = [other.width for other in (lane, *across)]
        self.scratch.append(terms := dense_tensor(self._name("terms"), value.dtype, [math.prod(widths)]))
        step = Axis(self._name("step"), lane.extent)
        each, current = (offset([x, *across], contiguous_strides(widths)) for x in (lane, step))
        running = self._assign("running", _identity(op, value.dtype), across, scope.parent or scope)
        update = Assign(running, apply(op, running, load(terms, [current])))
        scope.body.append(Store((lane, *across), (Write(terms, each, value),)))
        scope.body.append(For(step, (update, Store(across, (Write(terms, current, running),)))))
        return load(terms, [each])

    def _reduce(self, group: Group, scope: _Scope) -> None:
        home = scope.home(free_axes(*group))
        if all(member in scope.holder(member).values for member in group):
            return
        axes = group[0].axes
        loops: list[tuple[Axis, _Scope]] = []
        inner = home
        shared = self._shared_axis(group)
        for axis in axes:
            if axis is shared or not nonnegative(self._block(axis) - axis.extent):
                counter = self._counter(axis)
                number: Idx = counter
                if self.part and axis is shared:
                    # Parts take blocks in turn, so that a mask on one end of the axis leaves them equal work.
                    first, parts = self.root.positions[self.part], self.part.extent
                    counter = Axis(counter.name, ceil_div(counter.extent - first, parts))
                    number = counter * parts + first
                inner = _Scope(inner, {axis: self._within_block(axis, number)})
                loops.append((counter, inner))

        state: dict[Reduce, Expr] = {m: _identity(COMBINERS[m.kind], m.dtype) for m in group}
        live: Expr = TRUE
        if loops:
            state = {
                m: self._assign(m.kind, start, self._lanes(m.free, home), home) for m, start in state.items()
            }
            live = self._liveness(group, state, home, inner)
        before, inner.body = (inner.body, []) if live is not TRUE else ([], inner.body)
        self._step(group, state, inner)
        if live is not TRUE:
            inner.body = [*before, If(live, tuple(inner.body))]
        for counter, body in reversed(loops):
            assert body.parent is not None
            body.parent.body.append(For(counter, tuple(body.body)))
        home.values |= state

    def _shared_axis(self, group: Group) -> Axis | None:
        if self.part is None or group not in self.loop_nest.groups:
            return None
        return max(group[0].axes, key=lambda axis: hint(axis.extent) // hint(self._block(axis)))

    def _liveness(self, group: Group, state: dict[Reduce, Expr], home: _Scope, scope: _Scope) -> Expr:
        leaders = {member.leader for member in group if member.kind == "expsum"}
        if len(leaders) != 1 or any(m not in leaders and m.kind != "expsum" for m in group):
            return TRUE
        leader = group[0]
        maxima: dict[Expr, tuple[Expr, float]] = {}

        def maximum(value: Expr, floor: float = math.inf) -> Expr:
            if value not in maxima or maxima[value][1] < floor:
                floor = floor if self.probes_masks else math.inf
                maxima[value] = self._maximum(value, floor, scope), floor
            return maxima[value][0]

        test = TileTest(lambda value: self._lower(value, scope), maximum)
        unmasked, finite = (test.may_exceed(leader.args[0], floor) for floor in (MASKED, -math.inf))
        if unmasked is finite:
            return unmasked
        highest = state[leader]
        if self.part and reductions_in(leader.args[0]):
            # A part may never meet a real score, so it asks the mask whether any part will.
            mask = substitute(leader.args[0], {r: const(0, r.dtype) for r in reductions_in(leader.args[0])})
            highest = self._lower(Reduce("max", leader.axes, (mask,)), home)
        return unmasked | (finite & maximum(highest <= UNMASKED))

    def _maximum(self, value: Expr, floor: float, scope: _Scope) -> Expr:
        """The largest value in a tile, or the first if that exceeds `floor`."""
        if not (lanes := lanes_of(value)):
            return value
        lowest = _identity("max", value.dtype)
        if floor == math.inf or any(var.lanes for var in variables_in(value)):
            return self._assign("any", Fold("max", lanes, value, lowest), (), scope)
        found = self._assign("any", lowest, (), scope)
        probe = Assign(found, substitute(value, dict.fromkeys(lanes, 0)))
        is_filled = reduce(operator.and_, (at_least(lane.extent, 1) for lane in lanes))
        is_low = ~found if value.dtype is DType.bool else found <= floor
        scope.body.append(probe if is_filled is TRUE else If(is_filled, (probe,)))
        scope.body.append(If(is_low, (Assign(found, Fold("max", lanes, value, lowest)),)))
        return found

    def _step(self, group: Group, state: dict[Reduce, Expr], scope: _Scope) -> None:
        """Take one tile into each reduction's state, which is a variable in a loop and a constant without one."""
        for inner in sibling_groups(arg for member in group for arg in member.args):
            self._reduce(inner, scope)
        lanes = self._lanes(group[0].axes, scope)
        if group[0].kind == "serial":
            lanes = tuple(lane for axis in group[0].axes for lane in self._lanes([axis], scope))
        before = dict(state)
        keys = {x: self._key(x, scope) for x in dict.fromkeys(m.args[0] for m in group if m.leader)}
        weights: dict[Reduce, tuple[Expr, Expr]] = {}
        for member in group:
            op, start, operand = COMBINERS[member.kind], state[member], member.args[-1]
            value = keys[operand] if operand in keys else self._lower(operand, scope)
            if isinstance(start, Var) and any(member is other.leader for other in group):
                before[member] = self._assign("previous", start, start.lanes, scope)
            if leader := member.leader:
                key, old, new = keys[member.args[0]], before[leader], state[leader]
                if member.kind == "expsum":
                    weights[leader] = weights.get(leader) or self._weights(key, old, new, scope)
                    weight, scale = weights[leader]
                    value, start = weight * value, start * scale
                else:
                    nothing = _identity(op, member.dtype)
                    value = where(_is_or_is_nan(key, new), value, nothing)
                    start = where(_is_or_is_nan(old, new), start, nothing)
            folded = _fold(member.kind, lanes, value, start)
            if isinstance(var := state[member], Var):
                scope.body.append(Assign(var, folded))
            else:
                state[member] = self._assign(member.kind, folded, self._lanes(member.free, scope), scope)

    def _key(self, key: Expr, scope: _Scope) -> Expr:
        """The value that a maximum is taken of, kept because the maximum and its followers each pass over it."""
        value = self._lower(key, scope)
        return value if isinstance(value, Load) else self._keep("key", value, scope)

    def _weights(self, key: Expr, old: Expr, new: Expr, scope: _Scope) -> tuple[Expr, Expr]:
        """The weights of an `expsum`'s new terms and of its sum so far, as the maximum goes from `old` to `new`."""
        shift = self._keep("shift", shift_for(new), scope)
        scale = apply("exp", old - shift) if isinstance(old, Var) else const(1, key.dtype)
        return self._keep("weight", apply("exp", key - shift), scope), self._keep("scale", scale, scope)


def _identity(op: str, dtype: DType) -> Expr:
    return const(identity(op, dtype), dtype)


def _is_or_is_nan(value: Expr, extreme: Expr) -> Expr:
    equal = apply("eq", value, extreme)
    return equal | apply("ne", value, value) if value.dtype.is_float else equal


def _fold(kind: str, lanes: tuple[Lane, ...], value: Expr, start: Expr) -> Expr:
    op = COMBINERS[kind]
    if not lanes:
        return serial_step(start, value) if kind == "serial" else apply(op, start, value)
    found = contract(value, lanes, regroup=kind == "expsum") if op == "add" else None
    if found and any(isinstance(axis, Lane) for axis in found.columns | found.rows):
        return Dot(lanes, found.left, found.right, start)
    return Fold(op, lanes, value, start)


def _worth_keeping(kernel: Kernel) -> set[Expr]:
    """Costly values that several statements use, or that are the same all along an axis of their user."""
    users: dict[Any, frozenset[Any]] = defaultdict(frozenset)
    for definition in kernel.definitions:
        for root in definition.roots:
            users[root] |= {frozenset(definition.axes)}
    edges = []
    for node in reversed(kernel.nodes):
        passed = frozenset([node.leader or node]) if isinstance(node, Reduce) else users[node]
        for child in node.subnodes:
            users[child] |= passed
            edges.append((node, passed, child))
    # A dot decodes its own operands, or stages them, as suits it. Nor may a serial sum's product be rounded.
    sums = [node for node in kernel.reductions if node.kind in ("sum", "serial")]
    left_to_sum = {x.args[0] for x in sums if x.kind == "serial" and len(factors(x.args[0], 1)) > 1}
    for total in filter(contraction_of, sums):
        products = walk(total.args[0], enter=lambda node: isinstance(node, Apply) and node.op == "mul")
        left_to_sum.update(x for x in products if is_decoded(x) and not reductions_in(x))
    kept: set[Expr] = {
        child
        for parent, passed, child in edges
        if isinstance(child, Apply) and (users[child] != passed or child.free < parent.free)
        if arithmetic(child) >= WORTH_KEEPING * (1 if child.free < parent.free else 2)
    }
    return kept - left_to_sum


def _name(kernel: Kernel) -> str:
    loop_nest = loop_nest_of(kernel)
    kinds = {node.kind for node in kernel.reductions}
    if loop_nest.contractions:
        return "online_contraction" if "expsum" in kinds else "contraction"
    if loop_nest.scanned:
        return "scan"
    return "reduction" if kinds else "scatter" if kernel.definitions[0].base else "pointwise"
