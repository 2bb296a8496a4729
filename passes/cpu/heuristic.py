"""The schedule that rules of thumb propose for a kernel on a CPU. The cost model starts from it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cache

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Axis, Idx, ceil_div, hint, stride_of
from tilewright.ir.node import free_axes
from tilewright.ir.program import Kernel
from tilewright.passes.analysis.access import as_in_widest, by_stride
from tilewright.passes.analysis.contraction import Contraction, is_bf16_pair
from tilewright.passes.analysis.loop_nest import loop_nest_of, revisited_axes
from tilewright.passes.analysis.work import arithmetic, loads_in, trip_count
from tilewright.passes.cpu.decisions import FAR_APART, can_group
from tilewright.passes.cpu.vector_axis import access_cost, depth_step, is_direct, is_panelled, size_of
from tilewright.passes.quant.match import has_int8_codes, is_decoded
from tilewright.passes.schedule.space import block_key, tile_shapes
from tilewright.passes.target.machine import Machine

# Kernels with no contraction stream through memory.
TASK_POINTS = 1 << 13  # a streaming task this large hides the cost of handing it out
TRANSPOSED_BLOCK = 32
WINDOW_POINTS = 64  # a reduction over so few is folded in registers
SHORT_ROW, LONG_ROW = 64, 256  # the range of the innermost block beside a reduction
# Contractions.
REGISTER_ROWS, GROUPED_REGISTER_ROWS = 6, 4
FEW_ROWS = 8
LIGHT = 16  # a contraction with so many times less work than the largest has no say
LEAST_BLOCK, MOST_BLOCK, MOST_INNER_BLOCK = 16, 512, 2048
LEAST_DEPTH, CHAIN_DEPTH, CHAIN_KEYS = 64, 1024, 128
# The rough time that chooses among their blocks.
TASK_CYCLES = 300
TRANSPOSE_CYCLES = 6  # to pack one vector across its memory order
SUM_ACROSS_CYCLES = 6
FMAS_IN_FLIGHT = 8  # fewer accumulators than this leave the units idle
REDUCED_VECTOR_COST = 1.3  # a factor, for vectors along the reduced axis
RAGGED_COST = 1.02  # a factor: the extents of ragged blocks are known only at run time

Blocks = dict[Axis, int]


def operand_type(kernel: Kernel) -> DType:
    """The type that sets the width of the kernel's vectors."""
    contractions = loop_nest_of(kernel).contractions
    return contractions[0].left.dtype if contractions else kernel.writes[0].dtype


def _count(axis: Axis, block: int) -> int:
    return -(-size_of(axis) // block)


class Heuristic:
    """Proposes a schedule from a space's choices. The space then shrinks it until it fits."""

    def __init__(self, kernel: Kernel, machine: Machine, choices: Mapping[str, tuple[int, ...]]) -> None:
        self.kernel, self.machine, self.choices = kernel, machine, choices
        self.loop_nest = loop_nest_of(kernel)
        self.axes = (*self.loop_nest.axes, *self.loop_nest.reduced)
        self.dtype = operand_type(kernel)
        self.lanes = machine.lanes(self.dtype)
        self.panel = machine.panel_vectors * self.lanes
        # Hundreds of candidates ask the same few questions.
        for name in ("_at_most", "_has_panels", "_is_on_integers", "_operand_cycles", "_store_cycles"):
            setattr(self, name, cache(getattr(self, name)))

    def schedule(self) -> dict[str, int]:
        """A value for each choice. A knob that no rule sets is neutral."""
        has_contraction = bool(self.loop_nest.contractions)
        blocks, knobs = self._contraction_default() if has_contraction else (self._streaming_default(), {})
        knobs |= {block_key(axis): block for axis, block in blocks.items()}
        if "split" in self.choices:
            knobs["split"] = self._split(blocks)
        return {key: knobs.get(key, values[0]) for key, values in self.choices.items()}

    def _is_on_integers(self, contraction: Contraction) -> bool:
        has_codes = has_int8_codes(contraction.left) and is_decoded(contraction.right)
        return has_codes and bool(self.machine.byte_dots)

    def _should_group(self, contraction: Contraction) -> bool:
        """Whether to set `grouped`. With many rows, widening an operand once costs less than scaling each group."""
        if self.loop_nest.ordered or not can_group(contraction, self.machine):
            return False
        few = trip_count(contraction.rows) <= FEW_ROWS
        if is_bf16_pair(contraction.left, contraction.right):
            return not few
        return few or self._is_on_integers(contraction)

    def _in_panels(self, index: Idx, vector: Axis) -> bool:
        """Whether an operand lies in panels. A dense one that is no wider than a register tile is a single panel."""
        strides = [stride_of(index, axis) for axis in self.loop_nest.reduced]
        width = ceil_div(vector.extent, self.lanes) * self.lanes
        is_single = stride_of(index, vector) == 1 and width in strides and hint(width) <= self.panel
        return is_single or is_panelled(index, vector)

    def _has_panels(self, contraction: Contraction, vector: Axis) -> bool:
        loads = loads_in(contraction.left, contraction.right)
        return vector not in contraction.reduced and any(self._in_panels(x.offset, vector) for x in loads)

    def _at_most(self, axis: Axis, limit: float, unit: int = 1) -> int:
        """The largest block within a limit, or one nearly as large that divides the axis."""
        sizes = self.choices[block_key(axis)]
        allowed = [s for s in sizes if s <= limit and (s % unit == 0 or s == axis.extent)] or [sizes[0]]
        if not isinstance(axis.extent, int):
            return allowed[-1]
        return max((s for s in allowed if axis.extent % s == 0 and 2 * s >= allowed[-1]), default=allowed[-1])

    def _split(self, blocks: Blocks) -> int:
        """The power of two that gives each thread about four tasks, if it would have under two."""
        tasks = math.prod(_count(axis, blocks[axis]) for axis in self.loop_nest.axes)
        reduced = self.loop_nest.groups[0][0].axes
        steps = max(_count(axis, blocks[axis]) for axis in reduced)
        work = max(trip_count(r.free) * trip_count(r.axes) for r in self.kernel.reductions)
        if tasks >= 2 * self.machine.threads or self.machine.threads == 1 or work < 8 * TASK_POINTS:
            return 1
        useful = min(4 * self.machine.threads // tasks, steps)
        return max(parts for parts in self.choices["split"] if parts <= useful)

    def _streaming_default(self) -> Blocks:
        """Blocks that fill a tile from the axis that is innermost in memory outward."""
        accesses = [*(x.offset for x in self.kernel.loads), self.kernel.offset]
        widest = max(accesses, key=lambda index: trip_count(free_axes(index).intersection(self.axes)))
        order = by_stride(self.axes, widest)[::-1]
        stored = self.loop_nest.axes[-1:]
        blocks, shapes = dict.fromkeys(self.axes, 1), tile_shapes(self.kernel)
        if self.loop_nest.scanned and order[0] in self.loop_nest.scanned:
            return blocks | self._row_scan_default(order[0], order[1:])
        if self.loop_nest.write_conflicts and order[0] in self.loop_nest.write_conflicts:
            return blocks  # a vector across rows would touch a cache line for each of its lanes
        order = [axis for axis in order if axis not in self.loop_nest.scanned]
        work = trip_count(self.axes) * (4 + arithmetic(*(d.value for d in self.kernel.definitions)))
        room = TASK_POINTS if work > 16 * TASK_POINTS * self.machine.threads else TASK_POINTS // 2
        # The innermost axes of a transposing kernel share the tile, so that both sides use whole cache lines.
        innermost = {by_stride(self.axes, index)[-1] for index in accesses if self._is_wide(index)}
        for axis in order:
            if axis in innermost.union(stored) and axis is not order[0]:
                blocks[axis] = self._at_most(axis, TRANSPOSED_BLOCK, self.lanes)
        # A small window is folded in registers, with no partial results in memory.
        for reduction in self.kernel.reductions:
            if len(reduction.axes) > 1 and trip_count(reduction.axes) <= WINDOW_POINTS:
                blocks |= {a: self._at_most(a, WINDOW_POINTS) for a in reduction.axes if a in blocks}
        for axis in order:
            others = max(math.prod(blocks[a] for a in shape - {axis}) for shape in shapes if axis in shape)
            whole_row = axis in self.loop_nest.inner or (axis in self.loop_nest.reduced and axis is order[0])
            limit = self.machine.longest_row if whole_row else room // others
            if axis is order[0] and self.loop_nest.groups and not whole_row:
                limit = min(limit, LONG_ROW, max(size_of(axis) // self.machine.threads, SHORT_ROW))
            unit = self.lanes if axis is order[0] else 1
            blocks[axis] = max(blocks[axis], self._at_most(axis, limit, unit))
        return blocks

    def _row_scan_default(self, scanned: Axis, others: list[Axis]) -> Blocks:
        """Blocks that are transposed, so that a vector scans many rows at once. Few rows take scalar code."""
        rows = max(others, key=size_of, default=None)
        if rows is None or trip_count(others) < self.lanes * self.machine.threads:
            return {}
        return {rows: self._at_most(rows, 2 * self.lanes), scanned: self._at_most(scanned, SHORT_ROW)}

    def _is_wide(self, index: Idx) -> bool:
        return 4 * trip_count(free_axes(index)) >= trip_count(self.loop_nest.axes) > 1

    def _contraction_default(self) -> tuple[Blocks, dict[str, int]]:
        # A light contraction, such as a weighted sum over the results of a matmul, has no say.
        work = {c: trip_count(c.left.free | c.right.free) for c in self.loop_nest.contractions}
        *inner, outer = (c for c in work if LIGHT * work[c] >= max(work.values()))
        chained = any(not (c.rows | c.columns | c.batch).isdisjoint(outer.reduced) for c in inner)
        under_reduction = not (outer.rows | outer.columns).isdisjoint(self.loop_nest.reduced)
        is_chain = chained or under_reduction
        blocks, vector = (self._chain_default if is_chain else self._single_default)(outer)
        panelled = vector is not None and self._has_panels(outer, vector)
        rows_outer = vector is not None and not is_chain and self._rows_outer(outer, blocks, vector)
        knobs = {
            "vector": self.axes.index(vector) if vector else -1,
            "rows": REGISTER_ROWS,
            "vectors": self.machine.panel_vectors,
            "rows_outer": int(rows_outer),
            "pack": int(not panelled),
            # Unrolled whole, a window's loop tests its borders with constants.
            "unroll": 4 if panelled or all(size_of(axis) <= 4 for axis in outer.reduced) else 2,
            "prefetch": int(not is_chain and bool(outer.rows)),
            "grouped": int(self._should_group(outer)),
        }
        if knobs["grouped"] and is_decoded(outer.right):
            # Each result needs a register for its group's sum as well.
            knobs |= {"rows": GROUPED_REGISTER_ROWS, "prefetch": 1}
            knobs["pack"] = int(trip_count(outer.rows) > 4 * FEW_ROWS)
        return blocks, knobs

    def _chain_default(self, outer: Contraction) -> tuple[Blocks, Axis | None]:
        """Blocks and the vector axis, where one reduction feeds another. Rows along the vector keep it lane-wise."""
        blocks = dict.fromkeys(self.axes, 1)
        own = self.loop_nest.axes
        rows = [axis for axis in reversed(own) if axis in outer.rows]
        rows = rows or [axis for axis in self.axes if axis in outer.rows]
        longest = max(rows, key=size_of, default=None)
        vector = longest if longest and 2 * size_of(longest) > self.lanes else None
        for contraction in self.loop_nest.contractions:
            self._fill(blocks, self._by_depth(contraction), CHAIN_DEPTH)
        columns = {axis for contraction in self.loop_nest.contractions for axis in contraction.columns}
        streamed = [axis for axis in self.loop_nest.reduced if axis in columns]
        self._fill(blocks, streamed[::-1], CHAIN_KEYS if vector else MOST_BLOCK)
        self._fill(blocks, [axis for axis in reversed(own) if axis in outer.columns], MOST_BLOCK)
        if vector:
            limit, unit = max(self.panel, 2 * LEAST_BLOCK), min(self.panel, LEAST_BLOCK)
            blocks[vector] = self._at_most(vector, limit, unit)
        else:
            self._fill(blocks, rows, LEAST_BLOCK)
        revisited = frozenset().union(*revisited_axes(self.kernel).values())
        return blocks | {axis: self._at_most(axis, math.inf) for axis in revisited}, vector

    def _by_depth(self, contraction: Contraction) -> list[Axis]:
        """The reduced axes, innermost in memory first."""
        loads = loads_in(contraction.left, contraction.right)
        even = [x for x in loads if all(stride_of(x.offset, axis) for axis in contraction.reduced)]
        return as_in_widest(contraction.reduced, even or loads)[::-1]

    def _fill(self, blocks: Blocks, axes: list[Axis], room: int) -> None:
        for axis in axes:
            blocks[axis] = self._at_most(axis, room, self.lanes if room >= LEAST_DEPTH else 1)
            room //= blocks[axis]

    def _single_default(self, contraction: Contraction) -> tuple[Blocks, Axis | None]:
        return min(self._candidates(contraction), key=lambda candidate: self._cycles(contraction, *candidate))

    def _candidates(self, contraction: Contraction) -> Iterator[tuple[Blocks, Axis]]:
        stepwise = self.loop_nest.write_conflicts | self.loop_nest.scanned
        own = [axis for axis in reversed(self.loop_nest.axes) if axis not in stepwise]
        sides = [[axis for axis in own if axis in side] for side in (contraction.rows, contraction.columns)]
        if not sides[0]:
            sides[0] = [axis for axis in own if axis in contraction.batch]
        row, column = (max(side[:2], key=size_of, default=None) for side in sides)
        reduced = self._by_depth(contraction)
        others = [reduction.axes[::-1] for reduction in self.kernel.reductions]
        depths = [[a for a in axes if a not in own] for axes in (*others, reduced)]
        vectors = [x for x in dict.fromkeys((*own[:1], *sides[1][:1], row, column, reduced[0])) if x]
        if self.loop_nest.ordered:
            vectors = [axis for axis in vectors if axis in own] or vectors
        if is_decoded(contraction.right):
            vectors = [axis for axis in vectors if self._has_panels(contraction, axis)] or vectors
        if self._is_on_integers(contraction):
            vectors = [axis for axis in vectors if axis in contraction.columns] or vectors
        for vector in vectors:
            pair = (vector if vector in sides[0] else row, vector if vector in sides[1] else column)
            tiled = [axis for axis in pair if axis and axis not in self.loop_nest.inner]
            for sizes in itertools.product(*(self._candidate_sizes(axis, vector) for axis in tiled)):
                blocks = dict.fromkeys(self.axes, 1) | dict(zip(tiled, sizes, strict=True))
                blocks |= {axis: self._at_most(axis, MOST_INNER_BLOCK) for axis in self.loop_nest.inner}
                # One operand's block stays in L2 while the other streams past it.
                across, along = self._block_sides(contraction, blocks, vector)
                held = (along if self._rows_outer(contraction, blocks, vector) else across) + self.panel
                size = 1 if self._is_on_integers(contraction) else self.dtype.size
                room = max(self.machine.l2_bytes // 2 // size // held, LEAST_DEPTH)
                for depth in depths:
                    self._fill(blocks, depth, room)
                yield blocks, vector

    def _block_sides(self, contraction: Contraction, blocks: Blocks, vector: Axis) -> tuple[int, int]:
        """A block's extent across the vector axis, and along it."""
        rows = math.prod(blocks[axis] for axis in contraction.rows)
        columns = math.prod(blocks[axis] for axis in contraction.columns)
        return (columns, rows) if vector in contraction.rows else (rows, columns)

    def _rows_outer(self, contraction: Contraction, blocks: Blocks, vector: Axis) -> bool:
        """Whether to set `rows_outer`, so as to hold the smaller block. Not if panels stream from memory."""
        across, along = self._block_sides(contraction, blocks, vector)
        return across > along and not self._has_panels(contraction, vector)

    def _candidate_sizes(self, axis: Axis, vector: Axis) -> list[int]:
        unit = self.panel if axis is vector else 1
        sizes = (s for s in self.choices[block_key(axis)] if LEAST_BLOCK <= s <= MOST_BLOCK)
        return [s for s in sizes if s % unit == 0 or s == axis.extent] or [self._at_most(axis, MOST_BLOCK)]

    def _cycles(self, contraction: Contraction, blocks: Blocks, vector: Axis) -> float:
        """A rough time for the whole kernel, in cycles of a core that does two vector FMAs in one."""

        def size(axes: frozenset[Axis]) -> float:
            return math.prod(min(blocks[a], size_of(a)) if a in own else size_of(a) for a in axes)

        own = self.loop_nest.axes
        everything = contraction.left.free | contraction.right.free
        deepest = max(contraction.reduced, key=blocks.__getitem__)
        along = min(blocks[vector], size_of(vector))
        padding = -(-along // self.lanes) * self.lanes / along
        results = size(everything.intersection(own))
        multiplies = size(everything) * padding / self.lanes / 2
        accumulators = results * padding / self.lanes if vector in own else results
        stalls = max(1, FMAS_IN_FLIGHT / accumulators)
        cycles = TASK_CYCLES + multiplies * stalls * (1 if vector in own else REDUCED_VECTOR_COST)
        for operand in (contraction.left, contraction.right):
            reused = size(everything) > REGISTER_ROWS * size(operand.free)
            cycles += size(operand.free) / self.lanes * self._operand_cycles(operand, vector, deepest, reused)
        depth = math.prod(_count(axis, blocks[axis]) for axis in contraction.reduced)
        stored = self._store_cycles(vector)
        finishing = depth + stored if vector in own else SUM_ACROSS_CYCLES * self.lanes * depth
        cycles += results / self.lanes * finishing
        if any(isinstance(axis.extent, int) and axis.extent % blocks[axis] for axis in own):
            cycles *= RAGGED_COST
        tasks = math.prod(_count(axis, blocks[axis]) for axis in own)
        # A symbolic axis may turn out short, and then the others must keep the threads busy.
        sure = math.prod(_count(axis, blocks[axis]) for axis in own if isinstance(axis.extent, int))
        if not all(isinstance(axis.extent, int) for axis in own):
            cycles *= 1 + 0.1 * (-sure % self.machine.threads) / sure
        # The last round of tasks leaves threads idle, and one thread may be held up.
        return cycles * (-(-tasks // self.machine.threads) + 0.1 * (self.machine.threads > 1))

    def _store_cycles(self, vector: Axis) -> float:
        return access_cost(self.kernel.offset, vector, self.loop_nest.axes, self.lanes)

    def _operand_cycles(self, operand: Expr, vector: Axis, depth: Axis, reused: bool) -> float:
        """The cycles for one vector of an operand to arrive from the last-level cache, and be packed if need be."""
        offsets = [x.offset for x in loads_in(operand)]
        cycles = self.machine.vector_bytes / 32 + (0 if is_direct(operand) else 1.5 + arithmetic(operand) / 2)
        if vector not in operand.free:
            return cycles + (TRANSPOSE_CYCLES if depth_step(offsets, depth) >= FAR_APART else 0)
        others = tuple(axis for axis in self.axes if axis in operand.free)
        for index in offsets:
            if not self._in_panels(index, vector):
                cost = access_cost(index, vector, others, self.lanes)
                cycles += 0 if cost <= 1 and not reused else 2 + 1.5 * cost
        return cycles
