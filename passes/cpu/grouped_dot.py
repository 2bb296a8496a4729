"""Computes a CPU's contraction on narrow operands without widening them first.

A quantised operand is `scale * code + offset`, with one scale for each quantisation group. So a group can be summed
on the codes alone and scaled once: `scale * sum(x * code) + offset * sum(x)`. Where `x` is an 8-bit code too, the sum
is of integers, four products to an instruction. Two bf16 products take one instruction in the same way.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Const, Expr, apply, cast, const
from tilewright.ir.index import Axis, Div, Idx, Mod, stride_of
from tilewright.ir.node import contains, free_axes, rewriter, walk
from tilewright.ir.ops import DOT_HALVES, DotOp
from tilewright.ir.tile import Dot, Fold, Lane, Var
from tilewright.passes.analysis.access import by_stride
from tilewright.passes.analysis.casts import uncast
from tilewright.passes.analysis.contraction import is_bf16_pair
from tilewright.passes.analysis.work import loads_in, trip_count
from tilewright.passes.cpu.vnni_packing import WordPacker
from tilewright.passes.quant.formats import Integer
from tilewright.passes.quant.match import ONE, is_decoded, match_dequantise, with_zero_points
from tilewright.passes.target.instructions import dot_op_for
from tilewright.passes.target.machine import Machine

# The lengths of run to unroll. A longer one would make a longer loop body, and lose more to cancellation in floats.
RUNS = (32, 16, 8, 4)
TURNS = (8, 4, 2)  # runs that a group of integers may have, unless it spans the block


@dataclass(frozen=True)
class GroupedDot:
    """How to compute a dot. Its `right` is the weight's code, and its operands may be words."""

    dot: Dot
    op: DotOp | None  # takes one step: op(right, left, total). None stands for `fma`
    steps: tuple[Lane, ...] = ()  # the unrolled lanes within a group
    turns: tuple[Lane, ...] = ()  # the lanes of a loop around those, in a long group of integers
    largest: tuple[int, int] | None = None  # of the sizes of the unsigned bytes, and of the signed ones
    is_swapped: bool = False  # the left operand is the unsigned one, so a step is op(left, right, total)
    left_scale: Expr = ONE
    right_scale: Expr = ONE
    right_offset: Expr | None = None
    # Of a group. The offset multiplies it. With no offset it has the zero point in it, and is added to the group.
    left_sum: Fold | None = None
    result_scale: Expr = ONE  # the weight's, if it is the same for all groups

    @property
    def is_scaled(self) -> bool:
        """Whether it has groups, which pairs of bf16 do not."""
        return not (self.op and self.op.accumulator.is_float)


def as_grouped_dot(dot: Dot, vector: Lane, machine: Machine, words: WordPacker) -> GroupedDot | None:
    """How to compute a dot on its narrow operands, if it has any. `vector` is a lane of the result."""
    if is_bf16_pair(dot.left, dot.right) and (op := dot_op_for(machine, DType.bf16)):
        found = _in_words(dot, _by_depth(dot), op, words)
        return GroupedDot(found[0], op) if found and found[0].lanes else None
    other, weight = (dot.left, dot.right) if vector in dot.right.free else (dot.right, dot.left)
    if not is_decoded(weight):
        return None
    splits = list(_splits(Dot(dot.lanes, other, weight, dot.start)))
    scaled = (x for x in splits if not isinstance(match_dequantise(x[0].right, x[1]).scale, Const))
    if (chosen := next(scaled, splits[0] if splits else None)) is None:
        return None
    grouped = _on_integers(*chosen, machine, words) or _on_floats(*chosen)
    if grouped.right_offset is None and grouped.right_scale.free.isdisjoint(grouped.dot.lanes):
        return replace(grouped, right_scale=ONE, result_scale=grouped.right_scale)
    return grouped


def _on_floats(dot: Dot, steps: tuple[Lane, ...]) -> GroupedDot:
    right = match_dequantise(dot.right, steps)
    total = None if right.offset is None else Fold("add", steps, dot.left, const(0, DType.f32))
    on_codes = Dot(dot.lanes, dot.left, right.unscaled, dot.start)
    return GroupedDot(
        on_codes, None, steps, right_scale=right.scale, right_offset=right.offset, left_sum=total
    )


def _on_integers(dot: Dot, steps: tuple[Lane, ...], machine: Machine, words: WordPacker) -> GroupedDot | None:
    dot, turns = _lengthened(dot, steps)
    left, right = (match_dequantise(x, steps) for x in (dot.left, with_zero_points(dot.right)))
    if not (left.is_int8 and left.offset is None and isinstance(element := right.element, Integer)):
        return None
    # One side of an instruction is unsigned. If that can be the left, the weight needs no zero point.
    is_swapped = left.int8_range[0] == 0 and (element.low < 0 or element.top_code > 127)
    op = dot_op_for(machine, DType.u8, left.int8_range[1] if is_swapped else element.top_code)
    codes = Dot(dot.lanes, left.unscaled, cast(cast(right.codes, DType.i32), DType.f32), dot.start)
    if not (op and (found := _in_words(codes, steps, op, words)) and found[0].lanes):
        return None
    (dot, steps), low, largest = found, int(element.low), (element.top_code, max(map(abs, left.int8_range)))
    if is_swapped:
        first = min(max(low, -128), 127 - element.top_code)  # the signed byte that code 0 becomes
        signed = dot.right + (128 + first) * 0x01010101 ^ 0x80808080
        dot, low = Dot(dot.lanes, dot.left, signed, dot.start), low - first
        largest = left.int8_range[1], max(-first, first + element.top_code)
    offset, total = right.offset, None
    if offset is not None:
        offset = offset + right.scale * low if low else offset
        term = cast(_sum_of_bytes(dot.left, 1, machine), DType.f32)
        total = Fold("add", (*turns, *steps), term, const(0, DType.f32))
    elif low:
        total = Fold("add", (*turns, *steps), _sum_of_bytes(dot.left, low, machine), const(0, DType.i32))
    return GroupedDot(dot, op, steps, turns, largest, is_swapped, left.scale, right.scale, offset, total)


def _lengthened(dot: Dot, steps: tuple[Lane, ...]) -> tuple[Dot, tuple[Lane, ...]]:
    """The dot with the longest lane around the steps along which no scale changes, and that lane if it has one."""

    def is_one_group(dot: Dot, lane: Lane) -> bool:
        records = (match_dequantise(x, steps) for x in (dot.left, dot.right))
        return not any(lane in free_axes(x.scale, x.offset) for x in records)

    for lane in dot.lanes[: -len(steps)][-1:]:
        if is_one_group(dot, lane):
            return dot, (lane,)
        for count in TURNS:
            turn = Lane(f"{lane.name}_turn", count, count, False)
            if (found := _divided(dot, lane, turn, count)) and is_one_group(longer := found[0], turn):
                lanes = (*longer.lanes[: -len(steps)], turn, *steps)
                return Dot(lanes, longer.left, longer.right, dot.start), (turn,)
    return dot, ()


def added_halves(halves: Expr, factor: int, total: Expr | int) -> Expr:
    """`total` plus a small factor times both 16-bit halves of a word."""
    return apply(DOT_HALVES.name, halves, (factor & 0xFFFF) * 0x10001, total)


def _sum_of_bytes(word: Expr, factor: int, machine: Machine) -> Expr:
    """A factor times the sum of a word's four signed bytes, which is their dot product with ones."""
    op = dot_op_for(machine, DType.u8, 1)
    assert op is not None
    total = apply(op.name, 0x01010101, word, 0)
    return total * factor if op.accumulator is op.word else added_halves(total, factor, 0)


def _by_depth(dot: Dot) -> tuple[Lane, ...]:
    """The dot's lanes, outermost first in the memory of an operand that steps evenly along them all.

    The one that runs along the four bytes of a weight's word goes last.
    """
    offsets = (x.offset for x in loads_in(dot.left, dot.right))
    model = max(offsets, key=lambda index: sum(bool(stride_of(index, lane)) for lane in dot.lanes), default=0)
    shifts = (x.args[1] for x in walk(dot.right) if isinstance(x, Apply) and x.op == "shr")
    bytewise = free_axes(
        *(x for x in walk(*shifts) if isinstance(x, Mod) and x.right == 4 and not contains(Div, x))
    )
    return tuple(sorted(by_stride(dot.lanes, model), key=bytewise.__contains__))


def _divided(dot: Dot, lane: Lane, inner: Axis, size: int) -> tuple[Dot, tuple[Lane, ...]] | None:
    """The dot with `size * outer + inner` for a lane, and `outer` unless it has one position. `inner` stays free."""
    if lane.width % size or lane.extent % size != 0:
        return None
    if any(isinstance(node, Var) and lane in node.lanes for node in walk(dot.left, dot.right)):
        return None
    groups = Lane(f"{lane.name}_run", lane.extent // size, lane.width // size, False)
    outer = () if lane.extent == size else (groups,)
    position: Idx = outer[0] * size + inner if outer else inner
    move = rewriter(replace={lane: position})
    lanes = tuple(new for old in dot.lanes for new in (outer if old is lane else (old,)))
    return Dot(lanes, move(dot.left), move(dot.right), dot.start), outer


def _splits(dot: Dot) -> Iterator[tuple[Dot, tuple[Lane, ...]]]:
    """For each length of group that fits, the dot with innermost lanes that make up a group, and those lanes."""
    dot = Dot(_by_depth(dot), dot.left, dot.right, dot.start)

    def ending_in(steps: tuple[Lane, ...], dot: Dot) -> tuple[Dot, tuple[Lane, ...]]:
        return Dot((*(x for x in dot.lanes if x not in steps), *steps), dot.left, dot.right, dot.start), steps

    for length in RUNS:
        steps: tuple[Lane, ...] = ()
        for lane in reversed(dot.lanes):
            size = length // trip_count(steps)
            if lane.extent == lane.width and size % lane.width == 0:
                steps = (lane, *steps)
                if lane.width == size:
                    yield ending_in(steps, dot)
                    break
                continue
            step = Lane(f"{lane.name}_step", size, size, False)
            if found := _divided(dot, lane, step, size):
                yield ending_in((step, *steps), found[0])
            break


def _in_words(
    dot: Dot, lanes: tuple[Lane, ...], op: DotOp, words: WordPacker
) -> tuple[Dot, tuple[Lane, ...]] | None:
    """The dot on an op's words, which hold its uncast operands along the last of `lanes`, and the lanes left."""
    count = 32 // op.left.bits
    part, narrow = Axis("part", count), Dot(dot.lanes, uncast(dot.left), uncast(dot.right), dot.start)
    if (found := _divided(narrow, lanes[-1], part, count)) is None:
        return None
    dot, outer = found
    left, right = (words.gather(operand, part) for operand in (dot.left, dot.right))
    return Dot(dot.lanes, left, right, dot.start), (*lanes[:-1], *outer)
