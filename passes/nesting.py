"""Nests a CPU's register tiles inside the blocks of a tile program.

Each statement on blocks becomes loops over tiles that fit in registers: one lane runs along a vector,
and the others are unrolled. Only a vector lane is ever partly valid.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.ir.expr import TRUE, Expr, apply, const
from tilewright.ir.index import Axis, Idx, bounds, ceil_div, hint, maximum, minimum
from tilewright.ir.node import rewriter, substitute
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
)
from tilewright.passes.axes import by_stride
from tilewright.passes.machine import Machine
from tilewright.passes.measures import arithmetic, loads_in
from tilewright.passes.schedule import Schedule
from tilewright.passes.scratch import Scratch
from tilewright.passes.vectorise import crossing, is_panelled, size_of


@dataclass(frozen=True)
class Segment:
    """A run of equal register tiles along one lane of a block."""

    counter: Axis | None  # None for a single tile
    position: Idx
    lanes: tuple[Lane, ...]


Placement = dict[Lane, Segment]
Body = Callable[[Placement], list[Statement]]


def nest(program: TileProgram, machine: Machine, schedule: Schedule, preferred: str | None) -> TileProgram:
    scratch = Scratch(machine, schedule, preferred)
    body = _Nester(scratch).block(scratch.assign_slots(program.body))
    return dataclasses.replace(
        program, body=body, scratch=tuple(slot.tensor for slot in scratch.slots.values())
    )


class _Nester:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.schedule = scratch, scratch.schedule
        self.numbers = itertools.count()

    def block(self, body: tuple[Statement, ...]) -> tuple[Statement, ...]:
        nested: list[Statement] = []
        for statement in body:
            if isinstance(statement, For | If):
                nested.append(dataclasses.replace(statement, body=self.block(statement.body)))
            elif isinstance(statement, Assign) and isinstance(statement.value, Fold | Dot):
                nested += self._reduction(statement, statement.value)
            elif isinstance(statement, Assign | Store):
                nested += self._pointwise(statement)
        return tuple(nested)

    def _run(
        self, lane: Lane, start: Idx, count: Idx, unrolled: int, vector: int = 0, valid: Idx = 0
    ) -> Iterator[Segment]:
        """`count` tiles from `start`, each of `unrolled` positions, or of that many vectors."""
        if bounds(count)[1] <= 0 or not unrolled:
            return
        name = f"{lane.name}{next(self.numbers)}"
        counter = None if count == 1 else Axis(f"{name}_tile", count)
        outer = Lane(f"{name}_row", unrolled, unrolled, False) if unrolled > 1 else None
        inner = Lane(f"{name}_lane", valid or vector, vector, True) if vector else None
        step: Idx = (0 if counter is None or valid else counter) * unrolled + (outer or 0)
        position = start + (step * vector + inner if inner else step)
        yield Segment(counter, position, tuple(x for x in (outer, inner) if x))

    def _vector_segments(self, lane: Lane, width: int, vectors: int) -> list[Segment]:
        whole, rest = lane.extent // width, lane.extent % width
        vectors = max(min(vectors, lane.width // width), 1)
        done, left = whole // vectors * vectors, whole % vectors
        count, unrolled = (1, left) if isinstance(left, int) else (left, 1)
        return [
            *self._run(lane, 0, whole // vectors, vectors, width),
            *self._run(lane, done * width, count, unrolled, width),
            *self._run(lane, whole * width, minimum(rest, 1), 1, width, valid=rest),
        ]

    def _unrolled_segments(self, lane: Lane, rows: int) -> list[Segment]:
        rows = min(rows, lane.width)
        count = lane.extent // rows
        return [*self._run(lane, 0, count, rows), *self._run(lane, count * rows, lane.extent % rows, 1)]

    def _balanced_segments(self, lane: Lane, rows: int) -> list[Segment]:
        """Tiles of two heights that differ by one, since a short last tile would leave the FMA units idle."""
        typical = size_of(lane)
        rows = -(-typical // -(-typical // rows)) if isinstance(lane.extent, int) else min(rows, lane.width)
        count = ceil_div(lane.extent, rows)
        tall = maximum(lane.extent - count * (rows - 1), 0)
        short = list(self._run(lane, tall * rows, count - tall, rows - 1))
        if not isinstance(lane.extent, int):
            # A tile that overhangs repeats the last row, and stores the same values twice.
            short = [dataclasses.replace(s, position=minimum(s.position, lane.extent - 1)) for s in short]
        return [*self._run(lane, 0, tall, rows), *short]

    def _loops(
        self, plan: list[tuple[Lane, list[Segment]]], placed: Placement, body: Body, unroll: int = 1
    ) -> list[Statement]:
        if not plan:
            return body(placed)
        (lane, segments), *rest = plan
        nested: list[Statement] = []
        for segment in segments:
            inner = self._loops(rest, placed | {lane: segment}, body, unroll)
            nested += (
                [For(segment.counter, tuple(inner), 1 if rest else unroll)] if segment.counter else inner
            )
        return nested

    def _at(self, placed: Placement) -> Callable[[Any], Any]:
        move = rewriter(replace={lane: segment.position for lane, segment in placed.items()})
        return lambda node: move(self.scratch.resolve(node))

    def _set(self, var: Var, value: Expr, placed: Placement) -> Statement:
        if not var.lanes:
            return Assign(var, value)
        slot = self.scratch.slots[var]
        return Store(
            _lanes(placed), (Write(slot.tensor, self._at(placed)(slot.offset), value, TRUE, None, False),)
        )

    def _plan(
        self, statement: Assign | Store, lanes: tuple[Lane, ...], vectors: int
    ) -> list[tuple[Lane, list[Segment]]]:
        """Loops in the order of memory, with the vector lane innermost and a transposed access's lane next to it."""
        vector, width = self.scratch.vector_lane(statement), self.scratch.width(statement)
        offsets = self.scratch.offsets(statement)
        crossed = (
            next(filter(None, (crossing(index, vector, lanes, width) for index in offsets)), None)
            if vector
            else None
        )
        widest = max(offsets or [0], key=lambda index: len(set(lanes_of(index)).intersection(lanes)))
        order = sorted(by_stride(lanes, widest), key=lambda lane: (lane is vector, lane is crossed))
        return [
            (lane, self._vector_segments(lane, width, 1 if crossed else vectors))
            if lane is vector
            else (lane, self._unrolled_segments(lane, width if lane is crossed else 1))
            for lane in order
            if isinstance(lane, Lane)
        ]

    def _pointwise(self, statement: Assign | Store) -> list[Statement]:
        def body(placed: Placement) -> list[Statement]:
            at = self._at(placed)
            if isinstance(statement, Assign):
                return [self._set(statement.var, at(statement.value), placed)]
            writes = (
                dataclasses.replace(w, offset=at(w.offset), value=at(w.value), guard=at(w.guard))
                for w in statement.writes
            )
            return [Store(_lanes(placed), tuple(writes))]

        lanes = statement.var.lanes if isinstance(statement, Assign) else statement.lanes
        values = [statement.value] if isinstance(statement, Assign) else [w.value for w in statement.writes]
        # Two vectors at a time overlap the long chains of exp and its kin.
        static = all(isinstance(lane.extent, int) for lane in lanes)
        return self._loops(
            self._plan(statement, lanes, 2 if static and arithmetic(*values) < 64 else 1), {}, body
        )

    def _reduction(self, statement: Assign, reduction: Fold | Dot) -> list[Statement]:
        var = statement.var
        if isinstance(reduction, Dot):
            outer, inner = self._dot_plan(statement, reduction)
            op, unroll = "add", self.schedule["unroll"]
        else:
            # Four chains hide the latency of the combining op.
            chains = 4 if arithmetic(reduction.value) < 16 else 1
            outer, inner = (
                self._plan(statement, var.lanes, chains),
                self._plan(statement, reduction.lanes, chains),
            )
            if self.scratch.vector_lane(statement) not in reduction.lanes:
                inner = [(lane, self._unrolled_segments(lane, 1)) for lane, _ in inner]
            op, unroll = reduction.op, 1

        def accumulate(total: Var) -> Body:
            def body(placed: Placement) -> list[Statement]:
                at = self._at(placed)
                if isinstance(reduction, Fold):
                    return [Assign(total, apply(op, total, at(reduction.value)))]
                left, right = at(reduction.left), at(reduction.right)
                value = apply("fma", left, right, total) if total.dtype.is_float else left * right + total
                return [*self._prefetches(reduction, placed), Assign(total, value)]

            return body

        def tile(placed: Placement) -> list[Statement]:
            total = Var(f"{var.name}_{next(self.numbers)}", var.dtype, _lanes(placed))
            body: list[Statement] = [Assign(total, self._at(placed)(reduction.start))]
            # Each run of tiles along the folded lanes has partial results of its own shape.
            for choice in itertools.product(*(segments for _, segments in inner)):
                plan = [(lane, [segment]) for (lane, _), segment in zip(inner, choice, strict=True)]
                folded = tuple(lane for segment in choice for lane in segment.lanes)
                if not folded:
                    body += self._loops(plan, placed, accumulate(total), unroll)
                    continue
                partial = Var(f"{var.name}_{next(self.numbers)}", var.dtype, total.lanes + folded)
                body.append(Assign(partial, const(identity(op, var.dtype), var.dtype)))
                body += self._loops(plan, placed, accumulate(partial), unroll)
                body.append(Assign(total, Fold(op, folded, partial, total)))
            return [*body, self._set(var, total, placed)]

        return self._loops(outer, {}, tile)

    def _dot_plan(self, statement: Assign, dot: Dot) -> tuple[list[tuple[Lane, list[Segment]]], ...]:
        vector, width = self.scratch.vector_lane(statement), self.scratch.width(statement)
        kept = statement.var.lanes
        rows, vectors = self.schedule["rows"], self.schedule["vectors"]
        registers = rows * vectors
        sides = [[x for x in kept if x not in operand.free] for operand in (dot.left, dot.right)]
        reused = [max(side, key=size_of) for side in sides if side and vector not in side]
        if vector in dot.lanes:
            reused.sort(key=size_of)
            first = min(size_of(reused[0]), 3) if len(reused) > 1 else 1
            heights = dict(zip(reversed(reused), (min(registers // first, 4), first), strict=False))
            vectors = 1 if first > 1 else 2
        else:
            heights = dict.fromkeys(sorted(reused, key=size_of)[-1:], rows)
            # With few rows there are registers to spare for more vectors.
            most = min([rows, *(lane.width for lane in heights)]) if heights else 1
            vectors *= max(min(registers // most, 8) // vectors, 1) if most <= rows // 2 else 1

        def segments(lane: Lane) -> list[Segment]:
            if lane is vector:
                return self._vector_segments(lane, width, vectors)
            return (
                self._balanced_segments(lane, max(heights[lane], 1))
                if lane in heights
                else self._unrolled_segments(lane, 1)
            )

        def inwardness(lane: Lane) -> int:
            return (
                0
                if lane is not vector and lane not in heights
                else 1 + ((lane is vector) == self.schedule["rows_outer"])
            )

        offsets = self.scratch.offsets(
            Assign(statement.var, Dot(dot.lanes, dot.left, dot.right, const(0, dot.dtype)))
        )
        model = max(
            offsets[1:] or [0],
            key=lambda index: (len(set(lanes_of(index)) & set(dot.lanes)), vector in lanes_of(index)),
        )
        inner = sorted(
            (x for x in by_stride(dot.lanes, model) if isinstance(x, Lane)), key=lambda lane: lane is vector
        )
        return [(lane, segments(lane)) for lane in sorted(kept, key=inwardness)], [
            (lane, segments(lane)) for lane in inner
        ]

    def _prefetches(self, dot: Dot, placed: Placement) -> list[Statement]:
        """While the tiles of one packed panel are computed, they share out the fetching of the next."""
        vector = next(
            (lane for lane, segment in placed.items() if any(x.vector for x in segment.lanes)), None
        )
        if not self.schedule["prefetch"] or vector is None:
            return []
        found = []
        for operand in loads_in(dot.left, dot.right):
            (offset,) = operand.indices
            if is_panelled(offset, vector):
                tile = placed[vector]
                step = (
                    hint(
                        substitute(tile.position, {x: x.width - 1 for x in tile.lanes})
                        - substitute(tile.position, dict.fromkeys(tile.lanes, 0))
                    )
                    + 1
                )
                first = {
                    lane: substitute(s.position, dict.fromkeys(s.lanes, 0)) for lane, s in placed.items()
                }
                found.append(
                    Prefetch(operand.tensor, substitute(offset, first | {vector: first[vector] + step}))
                )
        return list(found)


def _lanes(placed: Placement) -> tuple[Lane, ...]:
    lanes = [lane for segment in placed.values() for lane in segment.lanes]
    # The vector lane's chunks go last, so that a broadcast row is used up before the next is loaded.
    along = {lane for s in placed.values() if any(x.vector for x in s.lanes) for lane in s.lanes}
    return tuple(sorted(lanes, key=lambda lane: lane in along))
