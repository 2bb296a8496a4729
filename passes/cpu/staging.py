"""Gives each tile variable of a CPU program a place in scratch memory, and each statement its vector lane.

A contraction's operands are staged in scratch too, where they must be computed or repacked first.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypeGuard

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Const, Expr, Load, dense_tensor
from tilewright.ir.index import Axis, Idx, ceil_div, contiguous_strides, offset, product, stride_of
from tilewright.ir.node import contains, substitute, walk
from tilewright.ir.tile import (
    Assign,
    Dot,
    Fold,
    For,
    If,
    Lane,
    Statement,
    Store,
    Var,
    assigned_in,
    assigned_once,
    lanes_of,
    nodes,
    operands,
)
from tilewright.passes.analysis.access import by_stride
from tilewright.passes.analysis.work import arithmetic, loads_in
from tilewright.passes.cpu.decisions import is_staged, is_staged_by_panel
from tilewright.passes.cpu.grouped_dot import GroupedDot, as_grouped_dot
from tilewright.passes.cpu.vector_axis import cheapest_lane, depth_step, is_direct, is_scattered, size_of
from tilewright.passes.cpu.vnni_packing import WordPacker
from tilewright.passes.schedule.space import Schedule
from tilewright.passes.target.machine import Machine

# The blocks around a statement: each one's loop axis, and its statements so far.
Levels = list[tuple[Axis | None, list[Statement]]]

LIGHT_EPILOGUE = 8  # operations. Each register tile has a copy, and more would spill its sums.


class Scratch:
    """The scratch memory of one tile program, and the vector lane of each of its statements."""

    def __init__(self, machine: Machine, schedule: Schedule, preferred: str | None) -> None:
        self.machine, self.schedule = machine, schedule
        self.preferred = preferred  # the name of the lane that contractions should run along, if they have it
        self.slots: dict[Var, Load] = {}  # each variable's place in scratch memory
        self.grouped: dict[Var, GroupedDot] = {}
        self.sums: dict[Var, Var] = {}  # of each group, for a grouped dot with an offset or a zero point
        self.panels: dict[Var, Assign] = {}  # for a dot that stages an operand a panel at a time
        self.words = WordPacker()
        self._dot_lanes: dict[Var, Lane | None] = {}

    def assign_slots(self, body: tuple[Statement, ...]) -> tuple[Statement, ...]:
        """The body with the statements that stage operands added."""
        self._last_use = _last_uses(body)
        self._assigned_once = assigned_once(body)
        staged = self._visit(body, [(None, [])])
        for var in assigned_in(staged):
            self._place(var, None)
        return staged

    def resolve(self, node: Any) -> Any:
        """The node with its variables read from scratch."""
        return substitute(node, self.slots)

    def width(self, statement: Assign | Store) -> int:
        """Lanes per vector: as many as the widest float allows. Integers that are wider take two registers."""
        doubles = any(getattr(node, "dtype", None) is DType.f64 for node in walk(*operands(statement)))
        return self.machine.lanes(DType.f64 if doubles else DType.f32)

    def offsets(self, statement: Assign | Store) -> list[Idx]:
        """The offset of every access in a statement, as far as its variables have been placed."""
        if isinstance(statement, Store):
            written = [write.offset for write in statement.writes]
            read = [node for w in statement.writes for node in (w.offset, w.value, w.guard)]
        else:
            written = [self.slots[statement.var].offset] if statement.var in self.slots else []
            read = [statement.value]
        return written + [x.offset for x in loads_in(*map(self.resolve, read))]

    def is_serial(self, reduction: Fold | Dot) -> bool:
        is_sum = isinstance(reduction, Dot) or reduction.op == "add"
        return bool(self.schedule.get("ordered")) and is_sum and reduction.dtype.is_float

    def is_epilogue(self, store: Statement | None, producer: Assign) -> TypeGuard[Store]:
        """Whether a dot's register tiles go straight to a store, whose misses then overlap the next tile's work."""
        var, lane = producer.var, self.vector_lane(producer)
        if not (isinstance(store, Store) and isinstance(producer.value, Dot) and lane in var.lanes):
            return False
        values = [write.value for write in store.writes]
        read = {x.tensor for x in loads_in(producer.value, *values)}
        return (
            self._last_use.get(var) is store
            and ({*store.lanes}, self.width(store)) == ({*var.lanes}, self.width(producer))
            and all(stride_of(x, lane) in (0, 1) for x in self.offsets(store))
            # An overhanging tile repeats a row, which must not be updated twice.
            and not any(write.combine or write.tensor in read for write in store.writes)
            and arithmetic(*values) <= LIGHT_EPILOGUE
        )

    def vector_lane(self, statement: Assign | Store) -> Lane | None:
        folded: tuple[Lane, ...] = ()
        if isinstance(statement, Store):
            kept, values = statement.lanes, [write.value for write in statement.writes]
        else:
            if isinstance(statement.value, Dot) and statement.var in self._dot_lanes:
                return self._dot_lanes[statement.var]
            kept, values = statement.var.lanes, [statement.value]
            if isinstance(statement.value, Fold | Dot) and not self.is_serial(statement.value):
                folded = statement.value.lanes
        is_dot = isinstance(values[0], Dot)
        if is_dot and (chosen := next((x for x in (*kept, *folded) if x.name == self.preferred), None)):
            return chosen
        cost = 1 if is_dot else arithmetic(*values)
        return cheapest_lane(kept, folded, self.offsets(statement), cost, self.width(statement), reuse=is_dot)

    def _visit(self, body: tuple[Statement, ...], levels: Levels) -> tuple[Statement, ...]:
        done = levels[-1][1]
        for statement in body:
            if isinstance(statement, For | If):
                axis = statement.axis if isinstance(statement, For) else None
                inner = self._visit(statement.body, [*levels, (axis, [])])
                statement = dataclasses.replace(statement, body=inner)
            elif isinstance(statement, Assign) and not isinstance(statement.value, Const):
                lane = self.vector_lane(statement)
                if isinstance(dot := statement.value, Dot):
                    self._dot_lanes[statement.var] = lane
                    if self.schedule.get("grouped") and lane and lane in statement.var.lanes:
                        dot = self._group(statement.var, dot, lane, levels)
                        statement = Assign(statement.var, dot)
                    left, right = (self._stage(x, statement, lane, levels) for x in (dot.left, dot.right))
                    self._stage_scales(statement, lane, levels)
                    statement = Assign(statement.var, Dot(dot.lanes, left, right, dot.start))
                elif donor := self._finished_with(statement, lane):
                    self.slots[statement.var] = self.slots[donor]
                if lane in statement.var.lanes:
                    self._place(statement.var, lane, like=self.offsets(statement))
            done.append(statement)
        return tuple(done)

    def _finished_with(self, statement: Assign, lane: Lane | None) -> Var | None:
        """An operand whose place the result can take, so that a chain of maps stays in the nearest cache."""
        var, value = statement.var, statement.value
        if isinstance(value, Fold) or var not in self._assigned_once or lane is None:
            return None
        alike = (x for x in walk(value) if isinstance(x, Var) and x.dtype is var.dtype and x in self.slots)
        spent = (x for x in alike if self._last_use.get(x) is statement and {*x.lanes} == {*var.lanes})
        return next((x for x in spent if stride_of(self.slots[x].offset, lane) == 1), None)

    def _group(self, var: Var, dot: Dot, lane: Lane, levels: Levels) -> Dot:
        grouped = as_grouped_dot(dot, lane, self.machine, self.words)
        if grouped is None:
            return dot
        self.grouped[var] = grouped
        if total := grouped.left_sum:
            earlier = (s for _, block in levels for s in block if isinstance(s, Assign) and s.value is total)
            summing = next(earlier, None)
            if summing is None:
                summing = Assign(Var(f"{var.name}_sums", total.dtype, lanes_of(total)), total)
                own = self.vector_lane(summing)
                self._place(summing.var, own if own in summing.var.lanes else None, self.offsets(summing))
                _hoist(summing, levels)
            self.sums[var] = summing.var
        return grouped.dot

    def _stage_scales(self, user: Assign, lane: Lane | None, levels: Levels) -> None:
        """Stages a weight's scales and offsets like its codes, if they are products that each tile would repeat."""

        def staged(value: Any) -> Any:
            return self._stage(value, user, lane, levels) if value and arithmetic(value) > 2 else value

        if (grouped := self.grouped.get(user.var)) and user.var in self.panels:
            scale, offset = staged(grouped.right_scale), staged(grouped.right_offset)
            self.grouped[user.var] = dataclasses.replace(grouped, right_scale=scale, right_offset=offset)

    def _stage(self, operand: Expr, user: Assign, lane: Lane | None, levels: Levels) -> Expr:
        assert isinstance(user.value, Dot)
        width = self.width(user)
        uses = math.prod(size_of(other) for other in user.var.lanes if other not in operand.free)
        along = lane in operand.free
        offsets = [x.offset for x in loads_in(self.resolve(operand))]
        scattered = lane is not None and any(is_scattered(index, lane, width) for index in offsets)
        in_panels = along and lane in user.var.lanes
        rows = self.schedule["rows"]
        if not lanes_of(operand) or not is_staged(
            rows,
            self.schedule["pack"],
            uses=uses,
            along=along,
            in_panels=in_panels,
            scattered=scattered,
            computed=not is_direct(operand),
            in_scratch=isinstance(operand, Var),
            in_groups=user.var in self.grouped and bool(self.grouped[user.var].steps),
            depth_step=depth_step(offsets, max(user.value.lanes, key=size_of)),
        ):
            return operand
        var = Var(f"packed{len(self.slots)}", operand.dtype, lanes_of(operand))
        staging = Assign(var, operand)
        like = self.offsets(staging)
        if lane and in_panels:
            is_matrix, is_hoisted = len(user.var.lanes) == 2, _level_of(operand, levels) < len(levels) - 1
            by_panel = is_staged_by_panel(rows, self.schedule["rows_outer"], uses, is_matrix, is_hoisted)
            in_turn = bool(by_panel) and user.var not in self.panels
            panel = self.schedule["vectors"] * width
            self._place(var, lane, like, panel, inner=user.value.lanes, one_panel=in_turn)
            if in_turn:
                self.panels[user.var] = staging
                return var
        else:
            self._place(var, lane if along else self.vector_lane(staging), like)
        _hoist(staging, levels)
        return var

    def _place(
        self,
        var: Var,
        lane: Lane | None,
        like: list[Idx] | None = None,
        panel: int = 0,
        inner: tuple[Lane, ...] = (),
        one_panel: bool = False,
    ) -> None:
        """Gives a variable a slot, with `lane` innermost and then `inner`. The rest follow the widest of `like`."""
        if var in self.slots or not var.lanes:
            return
        model = max(like or [0], key=lambda index: len(lanes_of(index)))
        outer = [x for x in by_stride(var.lanes, model) if x is not lane]
        # Where the model does not step evenly along them, it says nothing of their order.
        even = all(stride_of(model, other) is not None for other in inner)
        outer.sort(key=lambda other: other in inner and (even or 1 + inner.index(other)))
        positions: list[Idx] = list(outer)
        sizes: list[Idx] = [other.width for other in outer]
        if lane:
            unit = self.machine.lanes(var.dtype)
            panel = min(panel or lane.width + unit, -(-lane.width // unit) * unit)
            positions = [0 if one_panel else lane // panel, *positions, lane % panel]
            sizes = [1 if one_panel else ceil_div(lane.width, panel), *sizes, panel]
        tensor = dense_tensor(var.name, var.dtype, [product(sizes)])
        self.slots[var] = Load(tensor, (offset(positions, contiguous_strides(sizes)),), TRUE)


def _last_uses(body: tuple[Statement, ...], outer: frozenset[Var] = frozenset()) -> dict[Var, Statement]:
    """The last statement that uses each variable, in the block that first sets it."""
    found: dict[Var, Statement] = {}
    own: set[Var] = set()
    for statement in body:
        if isinstance(statement, For | If):
            found |= _last_uses(statement.body, outer | own)
        found |= {x: statement for x in nodes([statement]) if x in own}
        if isinstance(statement, Assign) and statement.var not in outer:
            own.add(statement.var)
    return found


def _hoist(statement: Assign, levels: Levels) -> None:
    """Adds a statement before the loops that it does not change with."""
    levels[_level_of(statement.value, levels)][1].append(statement)


def _level_of(value: Expr, levels: Levels) -> int:
    if contains(Var, value):
        return len(levels) - 1
    loops = [number for number, (axis, _) in enumerate(levels) if axis is not None]
    outside = (number - 1 for number in loops if value.free.isdisjoint(a for a, _ in levels[number:]))
    return min(outside, default=len(levels) - 1)
