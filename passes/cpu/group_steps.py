"""The statements that take one quantisation group of a grouped dot into a register tile."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Const, Expr, apply, bitcast, cast, const
from tilewright.ir.node import substitute
from tilewright.ir.ops import DotOp
from tilewright.ir.tile import Assign, Dot, Statement, Var
from tilewright.passes.cpu.grouped_dot import GroupedDot, added_halves

Move = Callable[[Any], Any]  # takes a node to the register tile


class GroupSteps:
    """Adds one group to `total`: `start`, then `run` in each of its turns, then `finish`."""

    def __init__(self, grouped: GroupedDot, staged: Dot, sums: Expr | None, total: Var) -> None:
        self.grouped, self.staged, self.sums, self.total = grouped, staged, sums, total
        self.partial = Var(f"{total.name}_run", staged.left.dtype, total.lanes)
        zero: Expr = const(0, self.partial.dtype)
        self.first = self.last = zero
        if sums is not None and grouped.right_offset is None and grouped.op:
            # Starting from the zero point's share is free, unless the steps need those registers for their halves.
            self.first, self.last = (
                (sums, zero) if grouped.op.accumulator is grouped.op.word else (zero, sums)
            )

    def start(self, at: Move) -> list[Statement]:
        if not self.grouped.is_scaled:
            return []
        return [Assign(self.partial, at(self.first))]

    def run(self, at: Move) -> list[Statement]:
        grouped, partial = self.grouped, self.partial
        op, left, right = grouped.op, at(self.staged.left), at(self.staged.right)
        if op and not grouped.is_scaled:
            words = (bitcast(word, op.word) for word in (right, left))
            return [Assign(self.total, apply(op.name, *words, self.total))]
        positions = itertools.product(*(range(lane.width) for lane in grouped.steps))
        places = [dict(zip(grouped.steps, position, strict=True)) for position in positions]
        first, second = (left, right) if grouped.is_swapped else (right, left)
        pairs = [(substitute(first, place), substitute(second, place)) for place in places]
        if op is None or op.accumulator is op.word:
            return [Assign(partial, apply(op.name if op else "fma", *pair, partial)) for pair in pairs]
        assert grouped.largest
        code, other = grouped.largest
        if op.depth * code * other <= op.accumulator.highest:
            return self._in_halves(op, pairs, code * other, 0)
        body: list[Statement] = []
        for low in (0, 4):  # two products of whole bytes would not fit in 16 bits
            nibbles = [(apply("shr", word, low) & 0x0F0F0F0F, x) for word, x in pairs]
            body += self._in_halves(op, nibbles, 15 * other, low)
        return body

    def finish(self, at: Move) -> list[Statement]:
        grouped, total = self.grouped, self.total
        if not grouped.is_scaled:
            return []
        whole = self.partial if isinstance(self.last, Const) else self.partial + at(self.last)
        value, scale, last = cast(whole, DType.f32), at(grouped.right_scale), at(grouped.left_scale)
        if grouped.right_offset is None or self.sums is None:
            return [Assign(total, apply("fma", value, scale * last, total))]
        value = apply("fma", value, scale, at(grouped.right_offset * self.sums))
        return [Assign(total, apply("fma", value, last, total))]

    def _in_halves(
        self, op: DotOp, pairs: Sequence[tuple[Expr, Expr]], largest: int, shift: int
    ) -> list[Statement]:
        """The statements that add up products in 16 bits, for as many steps at a time as can't overflow."""
        partial, count = self.partial, int(op.accumulator.highest // (op.depth * largest))
        halves = Var(f"{partial.name}_halves", DType.i32, partial.lanes)
        body: list[Statement] = []
        for first in range(0, len(pairs), count):
            *early, last = pairs[first : first + count]
            total: Expr = const(0, DType.i32)
            for pair in early:
                body.append(Assign(halves, apply(op.name, *pair, total)))
                total = halves
            # The last step is widened at once, so that it needs no register of its own.
            body.append(Assign(partial, added_halves(apply(op.name, *last, total), 1 << shift, partial)))
        return body
