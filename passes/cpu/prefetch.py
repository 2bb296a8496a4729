"""Fetches the operand that streams through a dot one register tile ahead of its use."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from tilewright.ir.expr import Indirect, Load
from tilewright.ir.index import Axis, Idx, maximum, minimum
from tilewright.ir.node import free_axes, substitute, walk
from tilewright.ir.tile import Lane, Prefetch, variables_in
from tilewright.passes.cpu.loop_peeling import LoopPiece
from tilewright.passes.cpu.vector_axis import is_contiguous, size_of
from tilewright.passes.target.machine import CACHE_LINE


def prefetches(
    loads: Iterable[Load],
    streamed: Lane,
    sharing: Lane | None,
    placed: Mapping[Lane, LoopPiece],
    counters: Sequence[Axis],
    steps: Sequence[Lane],
) -> list[Prefetch]:
    """The prefetches of one step of a sum, whose lane is the last in `placed`. A step spans all of `steps`.

    The tiles along `sharing` use the same data, and each fetches its share of the next, which evens out the traffic.
    `counters` are those of the tasks and loops around the dot, outermost first.
    """
    here: dict[Axis, Idx] = {lane: segment.start for lane, segment in placed.items()}
    depth, span = list(placed)[-1], placed[streamed].span
    following = _following(streamed, here[streamed] + span, counters)
    share = span
    if sharing:
        following[streamed] += here[sharing] * span // size_of(sharing)
        share = min(-(-placed[sharing].span * span // size_of(sharing)), span)
    found, now = [], here | dict.fromkeys(steps, 0)
    for x in loads:
        (index,), line = x.indices, CACHE_LINE // x.dtype.size
        # An index from memory keeps its present value, since reading the next one might be out of bounds.
        picks = {pick: substitute(pick, now) for pick in walk(index) if isinstance(pick, Indirect)}
        if streamed in free_axes(*picks) or any(var.lanes for var in variables_in(index)):
            continue
        if is_contiguous(index, streamed, 4):
            turn: Idx = 0
        elif not steps and is_contiguous(index, depth, 4):
            # A line lasts for many steps, so each step asks for another row's.
            turn = here[depth] % min(line, 1 << (share - 1).bit_length())
        else:
            continue
        for column, *position in itertools.product(range(0, share, line), *(range(s.width) for s in steps)):
            at = {streamed: following[streamed] + column + turn, **dict(zip(steps, position, strict=True))}
            found.append(Prefetch(x.tensor, substitute(index, here | following | at | picks)))
    return list(dict.fromkeys(found))


def _following(lane: Lane, end: Idx, counters: Sequence[Axis]) -> dict[Axis, Idx]:
    """Where the next tile starts: at `end`, or after the block's last tile in the block that this thread takes next."""
    carry = minimum(maximum(end - lane.extent + 1, 0), 1)
    following: dict[Axis, Idx] = {lane: end - carry * end}
    for counter in reversed(counters):
        moved = counter + carry
        carry = maximum(moved - counter.extent + 1, 0)
        following[counter] = moved - carry * counter.extent
    return following
