"""Nests a CPU's register tiles inside the blocks of a tile program.

Each statement on blocks becomes loops over tiles that fit in registers: one lane runs along a vector,
and the others are unrolled. Only a vector lane is ever partly valid.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Expr, apply, at_least, const
from tilewright.ir.index import Axis
from tilewright.ir.node import free_axes, rewriter, walk
from tilewright.ir.ops import identity
from tilewright.ir.tile import (
    Assign,
    Dot,
    Fold,
    For,
    If,
    Lane,
    Prefetch,
    Statement,
    Store,
    TileProgram,
    Var,
    Write,
    lanes_of,
    operands,
)
from tilewright.passes.analysis.access import by_stride
from tilewright.passes.analysis.work import arithmetic, loads_in
from tilewright.passes.cpu.decisions import FOLD_CHAINS, register_tile
from tilewright.passes.cpu.group_steps import GroupSteps
from tilewright.passes.cpu.loop_peeling import LoopPiece, Peeler
from tilewright.passes.cpu.prefetch import prefetches
from tilewright.passes.cpu.staging import Scratch
from tilewright.passes.cpu.vector_axis import crossing, size_of
from tilewright.passes.graph.ordered_sums import serial_step
from tilewright.passes.schedule.space import Schedule
from tilewright.passes.target.machine import Machine

Loops = list[tuple[Lane, list[LoopPiece]]]  # outermost first
Placement = dict[Lane, LoopPiece]
Body = Callable[[Placement], list[Statement]]


def nest(program: TileProgram, machine: Machine, schedule: Schedule, preferred: str | None) -> TileProgram:
    """The program with its statements as loops over register tiles. `preferred` names the dots' vector lane."""
    scratch = Scratch(machine, schedule, preferred)
    body = _Nester(scratch, program.grid).block(scratch.assign_slots(program.body))
    tensors = (*program.scratch, *dict.fromkeys(slot.tensor for slot in scratch.slots.values()))
    return dataclasses.replace(program, body=body, scratch=tensors, views=tuple(scratch.words.views.items()))


class _Nester:
    def __init__(self, scratch: Scratch, grid: tuple[Axis, ...]) -> None:
        self.scratch, self.schedule = scratch, scratch.schedule
        self.cut = Peeler()
        self.lone_row: Lane | None = None  # a lane that has one position, though its block has more
        self.counters = grid  # of the tasks and loops around the current statement

    def block(self, body: tuple[Statement, ...]) -> tuple[Statement, ...]:
        nested: list[Statement] = []
        epilogue = None
        for statement, following in itertools.pairwise([*body, None]):
            if statement is epilogue:
                continue
            if isinstance(statement, For | If):
                around = self.counters
                self.counters += (statement.axis,) if isinstance(statement, For) else ()
                nested.append(dataclasses.replace(statement, body=self.block(statement.body)))
                self.counters = around
            elif isinstance(statement, Assign) and isinstance(statement.value, Fold | Dot):
                epilogue = following if self.scratch.is_epilogue(following, statement) else None
                nested += self._by_rows(statement, statement.value, epilogue)
            elif isinstance(statement, Assign | Store):
                nested += self._pointwise(statement)
        return tuple(nested)

    def _loops(self, plan: Loops, placed: Placement, body: Body, unroll: int = 1) -> list[Statement]:
        if not plan:
            return body(placed)
        (lane, segments), *rest = plan
        nested: list[Statement] = []
        for segment in segments:
            inner = self._loops(rest, placed | {lane: segment}, body, unroll)
            counter = segment.counter
            nested += [For(counter, tuple(inner), 1 if rest else unroll)] if counter else inner
        return nested

    def _at(self, placed: Placement) -> Callable[[Any], Any]:
        move = rewriter(replace={lane: segment.position for lane, segment in placed.items()})
        return lambda node: move(self.scratch.resolve(node))

    def _set(self, var: Var, value: Expr, placed: Placement) -> Statement:
        if not var.lanes:
            return Assign(var, value)
        slot = self._at(placed)(var)
        return Store(_lanes(placed), (Write(slot.tensor, slot.offset, value),))

    def _plan(self, statement: Assign | Store, lanes: tuple[Lane, ...], vectors: int) -> Loops:
        """Loops in the order of memory, with the vector lane innermost and a transposed access's lane next to it."""
        vector, width = self.scratch.vector_lane(statement), self.scratch.width(statement)
        offsets = self.scratch.offsets(statement)
        crossings = (crossing(index, vector, lanes, width) for index in offsets if vector)
        crossed = next(filter(None, crossings), None)
        widest = max(offsets or [0], key=lambda index: len(set(lanes_of(index)).intersection(lanes)))
        order = sorted(by_stride(lanes, widest), key=lambda lane: (lane is vector, lane is crossed))
        if vector in lanes and not crossed and (fields := _field_lane(statement, lanes, vector)):
            # Unrolled, the shifts become constants and the word is loaded once. Each panel is read in one pass.
            along = [(lane, self.cut.unrolled(lane)) for lane in order if lane not in (vector, fields)]
            panels = self.cut.vectors(vector, width, vectors)
            return [(vector, panels), *along, (fields, self.cut.unrolled(fields, 8))]
        return [
            (lane, self.cut.vectors(lane, width, 1 if crossed else vectors))
            if lane is vector
            else (lane, self.cut.unrolled(lane, width if lane is crossed else 1))
            for lane in order
        ]

    def _pointwise(self, statement: Assign | Store) -> list[Statement]:
        def body(placed: Placement) -> list[Statement]:
            at = self._at(placed)
            if isinstance(statement, Assign):
                return [self._set(statement.var, at(statement.value), placed)]
            return [Store(_lanes(placed), tuple(write.map(at) for write in statement.writes))]

        lanes = statement.var.lanes if isinstance(statement, Assign) else statement.lanes
        values = [statement.value] if isinstance(statement, Assign) else [w.value for w in statement.writes]
        # Two vectors at a time overlap the long chains of exp and its kin.
        static = all(isinstance(lane.extent, int) for lane in lanes)
        vectors = 2 if static and arithmetic(*values) < 64 else 1
        return self._loops(self._plan(statement, lanes, vectors), {}, body)

    def _by_rows(self, statement: Assign, reduction: Fold | Dot, epilogue: Store | None) -> list[Statement]:
        """A reduction. A dot that is expected to have one row also gets the tiles that it would have with only one."""
        general = self._reduction(statement, reduction, epilogue)
        if not isinstance(reduction, Dot) or statement.var in self.scratch.panels:
            return general
        heights, _ = self._register_tile(statement.var, reduction, self.scratch.vector_lane(statement))
        row = next((x for x in heights if size_of(x) == 1 < x.width), None)
        if row is None:
            return general
        alone, has_more = copy.copy(self), at_least(row.extent, 2)
        # Several panels at once keep the CPU's own prefetcher busy, unless decoding sets the pace.
        alone.schedule = {
            **self.schedule,
            "prefetch": self.schedule["prefetch"] * (statement.var in self.scratch.grouped),
        }
        alone.lone_row = row
        return [
            If(~has_more, tuple(alone._reduction(statement, reduction, epilogue))),
            If(has_more, tuple(general)),
        ]

    def _reduction(self, statement: Assign, reduction: Fold | Dot, epilogue: Store | None) -> list[Statement]:
        var = statement.var
        if isinstance(reduction, Dot):
            outer, inner = self._dot_plan(statement, reduction)
            op, unroll = "add", self.schedule["unroll"]
        else:
            chains = FOLD_CHAINS if arithmetic(reduction.value) < 16 else 1
            outer = self._plan(statement, var.lanes, chains)
            inner = self._plan(statement, reduction.lanes, chains)
            if self.scratch.vector_lane(statement) not in reduction.lanes:
                inner = [(lane, self.cut.unrolled(lane)) for lane, _ in inner]
            op, unroll = reduction.op, 1
        if is_serial := self.scratch.is_serial(reduction):
            inner.sort(key=lambda loop: reduction.lanes.index(loop[0]))
        grouped, sums = self.scratch.grouped.get(var), self.scratch.sums.get(var)
        turns = [loop for loop in inner if grouped and loop[0] in grouped.turns]
        if grouped and grouped.is_scaled:
            inner, unroll = [x for x in inner if x[0] not in (*grouped.turns, *grouped.steps)], 1

        def accumulate(total: Var) -> Body:
            def body(placed: Placement) -> list[Statement]:
                at = self._at(placed)
                if isinstance(reduction, Fold):
                    term = at(reduction.value)
                    return [Assign(total, serial_step(total, term) if is_serial else apply(op, total, term))]
                if grouped:
                    group = GroupSteps(grouped, reduction, sums, total)

                    def turn(within: Placement) -> list[Statement]:
                        return [
                            *self._prefetches(var, reduction, outer, within),
                            *group.run(self._at(within)),
                        ]

                    return [*group.start(at), *self._loops(turns, placed, turn), *group.finish(at)]
                left, right = at(reduction.left), at(reduction.right)
                fuses = total.dtype is DType.f32 or (total.dtype.is_float and not is_serial)
                value = apply("fma", left, right, total) if fuses else left * right + total
                return [*self._prefetches(var, reduction, outer, placed), Assign(total, value)]

            return body

        def tile(placed: Placement) -> list[Statement]:
            total = Var(f"{var.name}_{next(self.cut.numbers)}", var.dtype, _lanes(placed))
            start, nothing = self._at(placed)(reduction.start), const(identity(op, var.dtype), var.dtype)
            # A block is summed on its own, or a long sum would round each small term against a large total.
            first, start = (start, nothing) if is_serial else (nothing, start)
            body: list[Statement] = [Assign(total, first)]
            # Each piece of the loops along the folded lanes has partial results of its own shape.
            for choice in itertools.product(*(segments for _, segments in inner)):
                plan = [(lane, [segment]) for (lane, _), segment in zip(inner, choice, strict=True)]
                folded = tuple(lane for segment in choice for lane in segment.lanes)
                if not folded:
                    body += self._loops(plan, placed, accumulate(total), unroll)
                    continue
                partial = Var(f"{var.name}_{next(self.cut.numbers)}", var.dtype, total.lanes + folded)
                body.append(Assign(partial, nothing))
                body += self._loops(plan, placed, accumulate(partial), unroll)
                body.append(Assign(total, Fold(op, folded, partial, total)))
            result = total * self._at(placed)(grouped.result_scale) if grouped else total
            result = result if start is nothing else apply(op, start, result)
            if epilogue is None:
                return [*body, self._set(var, result, placed)]
            at, finished = self._at(placed), rewriter(replace={var: result})
            return [*body, Store(_lanes(placed), tuple(x.map(finished).map(at) for x in epilogue.writes))]

        if (panel := self.scratch.panels.get(var)) is None:
            return self._loops(outer, {}, tile)
        # The rows are innermost, and all their tiles use one panel.
        vector, _ = outer[-2]

        def stage_and_use(placed: Placement) -> list[Statement]:
            return [*self._stage_panel(panel, vector, placed[vector]), *self._loops(outer[-1:], placed, tile)]

        return self._loops(outer[:-1], {}, stage_and_use)

    def _dot_plan(self, statement: Assign, dot: Dot) -> tuple[Loops, Loops]:
        """The loops over register tiles, and the loops down the reduced lanes inside them."""
        vector, width = self.scratch.vector_lane(statement), self.scratch.width(statement)
        heights, vectors = self._register_tile(statement.var, dot, vector)

        def cut(lane: Lane) -> list[LoopPiece]:
            if lane is vector:
                return self.cut.vectors(lane, width, vectors)
            return self.cut.balanced(lane, heights[lane]) if lane in heights else self.cut.unrolled(lane)

        def inwardness(lane: Lane) -> tuple[bool, bool]:
            return lane is vector or lane in heights, (lane is vector) == self.schedule["rows_outer"]

        offsets = [x.offset for x in loads_in(*map(self.scratch.resolve, (dot.left, dot.right)))]
        model = max(
            offsets, key=lambda i: (len(free_axes(i) & {*dot.lanes}), vector in free_axes(i)), default=0
        )
        outer = sorted(statement.var.lanes, key=inwardness)
        inner = sorted(by_stride(dot.lanes, model), key=lambda lane: lane is vector)
        return [(lane, cut(lane)) for lane in outer], [(lane, cut(lane)) for lane in inner]

    def _register_tile(self, var: Var, dot: Dot, vector: Lane | None) -> tuple[dict[Lane, int], int]:
        """How far to unroll the lanes along which an operand is reused, and how many vectors each position has."""
        sides = [[lane for lane in var.lanes if lane not in x.free] for x in (dot.left, dot.right)]
        reused = [max(side, key=size_of) for side in sides if side and vector not in side]
        reused = sorted((lane for lane in reused if lane is not self.lone_row), key=size_of)
        heights = reused[-1].width if reused else 1, size_of(reused[0]) if len(reused) > 1 else 1
        grouped = self.scratch.grouped.get(var)
        kinds = vector in dot.lanes, grouped is not None, bool(grouped and grouped.largest)
        knobs = self.schedule["rows"], self.schedule["vectors"]
        tall, short, vectors = map(int, register_tile(*knobs, heights, *kinds))
        unrolled = (tall, short) if vector in dot.lanes else (tall,)
        return dict(zip(reversed(reused), unrolled, strict=False)), vectors

    def _prefetches(self, var: Var, dot: Dot, outer: Loops, placed: Placement) -> list[Prefetch]:
        tiled = [lane for lane, segments in outer if any(segment.lanes for segment in segments)]
        if not self.schedule["prefetch"] or not tiled:
            return []
        streamed, *sharing = tiled[-2:]
        grouped, panel = self.scratch.grouped.get(var), self.scratch.panels.get(var)
        scales = (grouped.right_scale, grouped.right_offset) if grouped else ()
        values = (dot.left, dot.right, panel and panel.value, *scales)
        loads = [x for x in loads_in(*values) if streamed in x.free and x.free.isdisjoint(sharing)]
        steps = grouped.steps if grouped else ()
        return prefetches(loads, streamed, sharing[0] if sharing else None, placed, self.counters, steps)

    def _stage_panel(self, staging: Assign, lane: Lane, segment: LoopPiece) -> list[Statement]:
        """Statements that stage the part of an operand that the tiles at one place along the vector lane use."""
        valid = segment.lanes[-1].extent + segment.span - segment.lanes[-1].width
        part = Lane(lane.name, valid, segment.span, False)
        move = rewriter(replace={lane: segment.start + part})
        slot, value = (move(self.scratch.resolve(x)) for x in (staging.var, staging.value))
        write = Write(slot.tensor, slot.offset, value)
        return self._pointwise(Store(tuple(part if x is lane else x for x in staging.var.lanes), (write,)))


def _field_lane(statement: Assign | Store, lanes: tuple[Lane, ...], vector: Lane) -> Lane | None:
    """The lane along which a statement takes one field after another out of packed words."""
    shifts = [node for node in walk(*operands(statement)) if isinstance(node, Apply) and node.op == "shr"]
    moving = free_axes(*(shift.args[1] for shift in shifts if vector in shift.args[0].free))
    return min((lane for lane in lanes if lane in moving and lane is not vector), key=size_of, default=None)


def _lanes(placed: Placement) -> tuple[Lane, ...]:
    """A register tile's lanes. The vector's go last, so that a broadcast row is used up before the next loads."""
    segments = sorted(placed.values(), key=lambda segment: segment.is_vector)
    return tuple(lane for segment in segments for lane in segment.lanes)
