"""Finds tiles of an online softmax that a mask rules out, without computing their scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.ir.expr import FALSE, TRUE, Apply, Const, Expr, NonNegative, at_least
from tilewright.ir.index import nonnegative, stride_of
from tilewright.ir.node import substitute
from tilewright.ir.tile import lanes_of
from tilewright.passes.analysis.casts import without_rounding
from tilewright.passes.analysis.work import loads_in, reductions_in

# A mask of `finfo.min` leaves a weight of exactly 0 only in a row whose maximum is already far above it.
MASKED = -1e30
UNMASKED = -1e29


@dataclass(frozen=True)
class TileTest:
    """Builds conditions on a whole tile. They may be true in vain, but are never false in error."""

    lower: Callable[[Expr], Expr]  # from the kernel's axes to the tile's lanes
    maximum: Callable[[Expr, float], Expr]  # over a tile's lanes, or any of its values that exceeds a floor

    def may_exceed(self, key: Expr, floor: float) -> Expr:
        """A condition that holds if any value in the tile may exceed a floor. It takes scores to be finite.

        So a NaN in a skipped tile does not reach the result.
        """
        key = without_rounding(key)
        match key:
            case Const(value):
                return FALSE if value <= floor else TRUE
            case Apply("where", (condition, chosen, otherwise)) if not reductions_in(condition):
                cases = [
                    (condition, self.may_exceed(chosen, floor)),
                    (~condition, self.may_exceed(otherwise, floor)),
                ]
                if any(live is not TRUE for _, live in cases):
                    first, second = (
                        live if live is FALSE else self._may_hold(self.lower(c)) & live for c, live in cases
                    )
                    return first | second
            case Apply("add", (left, right)) if reductions_in(key):
                return self.may_exceed(left, floor) & self.may_exceed(right, floor)
            case Apply("mul" | "div" as op, (value, Const(scale))) if 0 < scale < math.inf:
                return self.may_exceed(value, floor / scale if op == "mul" else floor * scale)
            case _ if loads_in(key) and not reductions_in(key):
                return ~(self.maximum(self.lower(key), floor) <= floor)
        return TRUE

    def _may_hold(self, condition: Expr) -> Expr:
        match condition:
            case Apply("and", (left, right)):
                return self._may_hold(left) & self._may_hold(right)
            case Apply("or", (left, right)):
                return self._may_hold(left) | self._may_hold(right)
            case Apply("not", (Apply("and" | "or" as op, (left, right)),)):
                return self._may_hold(~left | ~right if op == "and" else ~left & ~right)
            case NonNegative(index):
                strides = {lane: stride_of(index, lane) for lane in lanes_of(index)}
                if all(isinstance(stride, int) for stride in strides.values()):
                    corner = {
                        lane: lane.extent - 1 if nonnegative(s or 0) else 0 for lane, s in strides.items()
                    }
                    return at_least(substitute(index, corner), 0)
        return self.maximum(condition, False)
