"""What it costs to run an axis along a vector register, and the choice of that axis for a statement."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from tilewright.ir.expr import TRUE, Expr, Indirect, Load
from tilewright.ir.index import Axis, Div, Idx, Mod, bounds, hint, nonnegative, stride_of
from tilewright.ir.node import contains, free_axes, substitute, walk
from tilewright.ir.tile import Lane, Var
from tilewright.passes.cpu.decisions import BROADCAST, CONTIGUOUS, GATHERED, TRANSPOSED, vector_cost

UNEVEN = 4  # loads for each lane of an access whose positions must each be computed
SMALL_TABLE = 16
SHORT_STRIDES = (-1, 2, 3, 4)  # whole vectors are moved, and shuffled in registers


def is_direct(operand: Expr) -> bool:
    """Whether a contraction can read the operand where it lies."""
    return isinstance(operand, Var) or (isinstance(operand, Load) and operand.guard is TRUE)


@lru_cache(maxsize=1 << 12)
def is_contiguous(offset: Idx, axis: Axis, lanes: int) -> bool:
    """Whether each aligned run of `lanes` positions is consecutive in memory, as it also is within panels."""
    if stride_of(offset, axis) is not None:
        return stride_of(offset, axis) == 1
    if isinstance(offset, Indirect) and bounds(offset.size)[1] <= SMALL_TABLE:
        return True  # it costs no more: the table is in registers
    within = Axis("within", lanes)
    return stride_of(substitute(offset, {axis: Axis("run", 1 << 40) * lanes + within}), within) == 1


def is_scattered(offset: Idx, axis: Axis, lanes: int) -> bool:
    """Whether an access varies along an axis, and is not contiguous along it."""
    return axis in free_axes(offset) and not is_contiguous(offset, axis, lanes)


def short_stride(offset: Idx, axis: Axis) -> int:
    """The stride of an access along an axis if it is a short one, and else 0."""
    stride = stride_of(offset, axis)
    return stride if isinstance(stride, int) and stride in SHORT_STRIDES else 0


@lru_cache(maxsize=1 << 12)
def wrap_of(offset: Idx, axis: Axis, lanes: int) -> Idx | None:
    """The steps until an access next jumps, if any vector of it is two contiguous runs, as a roll's is.

    Each run takes a masked load, which narrow vectors do not have.
    """
    wraps = [x for x in walk(offset) if isinstance(x, Div | Mod) and axis in x.free]
    if lanes < 8 or len({(x.left, x.right) for x in wraps}) != 1:
        return None
    position, period, turns = wraps[0].left, wraps[0].right, Axis("turns", 1 << 40)
    within = {x: turns if isinstance(x, Div) else position - period * turns for x in wraps}
    is_run = stride_of(position, axis) == 1 and stride_of(substitute(offset, within), axis) == 1
    is_plain = axis not in free_axes(period) and not contains(Indirect, offset)
    return period - position % period if is_run and is_plain and nonnegative(period - lanes) else None


def is_panelled(offset: Idx, axis: Axis) -> bool:
    """Whether an access is contiguous along an axis only within panels, as a packed weight is."""
    return stride_of(offset, axis) is None and is_contiguous(offset, axis, 4)


def depth_step(offsets: Sequence[Idx], depth: Axis) -> float:
    """The elements that the nearest of an operand's accesses moves by in one step along the reduced axis."""
    return min((abs(hint(stride_of(offset, depth) or 0)) for offset in offsets), default=math.inf)


def crossing(offset: Idx, axis: Axis, others: Iterable[Axis], lanes: int) -> Axis | None:
    """Another axis along which an access is contiguous, if it is not along `axis`. Registers then shuffle them."""
    if not is_scattered(offset, axis, lanes):
        return None
    stride = short_stride(offset, axis)
    fitting = (x for x in others if (x.extent == stride if stride else size_of(x) >= lanes))
    return next((x for x in fitting if is_contiguous(offset, x, lanes)), None)


def access_cost(offset: Idx, axis: Axis, others: Iterable[Axis], lanes: int) -> float:
    """The cost of one vector of an access, in loads."""
    if axis not in free_axes(offset):
        return BROADCAST
    if is_contiguous(offset, axis, lanes):
        return CONTIGUOUS
    if short_stride(offset, axis) or wrap_of(offset, axis, lanes) or crossing(offset, axis, others, lanes):
        return TRANSPOSED
    return lanes * (GATHERED if stride_of(offset, axis) is not None else UNEVEN)


def size_of(axis: Axis) -> int:
    """An axis's extent, or its hint if it is symbolic. It is at least 1."""
    return max(hint(axis.extent), 1)


def cheapest_lane(
    kept: Sequence[Lane],
    folded: Sequence[Lane],
    offsets: Sequence[Idx],
    arithmetic: float,
    width: int,
    reuse: bool,
) -> Lane | None:
    """The lane to vectorise a statement along, or None for scalar code.

    With `reuse`, an access counts once for each element that it touches, because it can be staged in scratch.
    """
    lanes = [*kept, *folded]

    def share(offset: Idx) -> float:
        missing = math.prod(size_of(lane) for lane in lanes if lane not in free_axes(offset))
        return 1 / missing if reuse else 1

    def cost(lane: Lane | None) -> float:
        if lane is None:
            return vector_cost(arithmetic, len(offsets), 1, False, 1)
        vectors = -(-size_of(lane) // width) / size_of(lane)
        accesses = sum(share(offset) * access_cost(offset, lane, kept, width) for offset in offsets)
        return vector_cost(arithmetic, accesses, vectors, lane in folded, math.prod(map(size_of, folded)))

    return min([*reversed(lanes), None], key=cost)
