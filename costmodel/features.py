"""Describes a kernel under a schedule by numbers that bear on its time. Nothing is compiled.

Sizes enter as logarithms and the machine as ratios, so that what is learnt on one kernel carries to others.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.index import Axis, Idx, stride_of
from tilewright.ir.node import free_axes
from tilewright.ir.program import Kernel
from tilewright.passes.machine import Machine
from tilewright.passes.measures import bytes_moved, loads_in, operations
from tilewright.passes.schedule import Schedule, Space, block_key, tile_points, tile_shapes
from tilewright.passes.structure import structure_of
from tilewright.passes.vectorise import access_cost, size_of

Features = dict[str, float]

# Round figures for one core. The learnt model corrects what they get wrong.
CYCLES_PER_SECOND = 3e9
TILE_CYCLES = 50
L2_BYTES_PER_CYCLE = 32
FAR_BYTES_PER_CYCLE = 12
CACHE_LINE = 64


@dataclass(frozen=True)
class _Access:
    offset: Idx
    axes: frozenset[Axis]
    element_bytes: int


class Analysis:
    """What the features of all of a kernel's schedules have in common."""

    def __init__(self, kernel: Kernel, space: Space, machine: Machine) -> None:
        self.space, self.machine = space, machine
        self.structure = structure_of(kernel)
        self.shapes = tile_shapes(kernel)
        self.work, self.bytes = operations(kernel), bytes_moved(kernel)
        # Tasks divide these axes between them.
        self.parallel = [axis for axis in self.structure.axes if axis not in self.structure.inner]
        accessed = [(x.indices[0], x.dtype) for x in loads_in(*kernel.roots)]
        accessed += [(d.indices[0], d.tensor.dtype) for d in kernel.definitions]
        self.accesses = [
            _Access(offset, free_axes(offset).intersection(space.axes), dtype.size)
            for offset, dtype in accessed
        ]
        self.contraction = self.structure.contractions[-1] if self.structure.contractions else None
        self.dtype = self.contraction.left.dtype if self.contraction else kernel.writes[0].dtype
        self.lanes = machine.lanes(self.dtype)

    def features(self, schedule: Schedule) -> Features:
        """With each one's change from the default schedule, which is what compares across kernels."""
        own = _Tiling(self, schedule).features()
        return own | {f"{name} change": value - self._of_default.get(name, 0) for name, value in own.items()}

    def seconds(self, schedule: Schedule) -> float:
        """A roofline estimate: good for an order of magnitude."""
        return _Tiling(self, schedule).cycles / CYCLES_PER_SECOND

    @cached_property
    def _of_default(self) -> Features:
        return _Tiling(self, self.space.default).features()

    @cached_property
    def loads_per_vector(self) -> dict[Axis, float]:
        """For each axis, what the accesses cost on average when it runs along the registers."""
        axes = self.space.axes
        costs = {a: [access_cost(x.offset, a, axes, self.lanes) for x in self.accesses] for a in axes}
        return {axis: sum(values) / len(values) for axis, values in costs.items()}

    @cached_property
    def contiguous(self) -> list[tuple[_Access, Axis]]:
        return [(x, axis) for x in self.accesses for axis in x.axes if stride_of(x.offset, axis) == 1]


class _Tiling:
    """One schedule of an analysed kernel."""

    def __init__(self, analysis: Analysis, schedule: Schedule) -> None:
        self.analysis, self.schedule, self.machine = analysis, schedule, analysis.machine
        self.blocks = {axis: min(schedule[block_key(axis)], size_of(axis)) for axis in analysis.space.axes}
        self.counts = {axis: -(-size_of(axis) // block) for axis, block in self.blocks.items()}
        self.tasks = math.prod(self.counts[axis] for axis in analysis.parallel) * schedule.get("split", 1)

    def features(self) -> Features:
        analysis, machine = self.analysis, self.machine
        rows, vectors = self.register_tile
        sizes = {
            "work": analysis.work,
            "bytes": analysis.bytes,
            "cycles": self.cycles,
            "threads": machine.threads,
            "tasks per thread": self.tasks / machine.threads,
            "work per task": analysis.work / self.tasks,
            "work per tile": analysis.work / math.prod(self.counts.values()),
            "tile over L1": self.tile_bytes / machine.l1_bytes,
            "tile over L2": self.tile_bytes / machine.l2_bytes,
            "panel over L1": self.panel_bytes / machine.l1_bytes,
            "L1 loads per multiply": (rows + vectors) / (rows * vectors),
            "L2 traffic per work": self.l2_traffic / max(analysis.work, 1),
            "far traffic per work": self.far_traffic / max(analysis.work, 1),
            "shortest run in lines": self.shortest_run / CACHE_LINE,
            "loads per vector": analysis.loads_per_vector[self.vector] if self.vector else 1,
            "vectors per block": self.block([self.vector] if self.vector else []) / analysis.lanes,
            "own block": self.block(analysis.structure.axes),
            "reduced block": self.block(analysis.structure.reduced),
        }
        if found := analysis.contraction:
            sides = {"row": found.rows, "column": found.columns, "batch": found.batch, "depth": found.reduced}
            sizes |= {f"{side} block": self.block(axes) for side, axes in sides.items()}
        shares = {
            "contractions": len(analysis.structure.contractions),
            "balance": self.balance,
            "vector use": self.vector_use,
            "tail use": math.prod(size_of(a) / (self.counts[a] * block) for a, block in self.blocks.items()),
            "accumulators": rows * vectors,
            "register pressure": self.registers / machine.registers,
            "vector is reduced": self.vector in analysis.structure.reduced,
        }
        blocks = set(map(block_key, self.blocks))
        knobs = {f"knob {name}": value for name, value in self.schedule.items() if name not in blocks}
        return {name: math.log2(max(size, 1e-9)) for name, size in sizes.items()} | shares | knobs

    def block(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.blocks.get(axis, 1) for axis in axes)

    @cached_property
    def vector(self) -> Axis | None:
        """The axis along the registers: the schedule's, or else the one that a compiler would likely pick."""
        analysis, chosen = self.analysis, self.schedule.get("vector", -1)
        if chosen >= 0:
            return analysis.space.axes[chosen]
        costs = {
            a: cost / min(self.blocks[a], analysis.lanes) for a, cost in analysis.loads_per_vector.items()
        }
        return min(costs, key=costs.__getitem__, default=None)

    @cached_property
    def vector_use(self) -> float:
        lanes = self.analysis.lanes
        along = self.blocks[self.vector] if self.vector else 1
        return along / (-(-along // lanes) * lanes)

    @cached_property
    def register_tile(self) -> tuple[int, int]:
        """Rows and vectors, as far as the blocks have room for them."""
        found = self.analysis.contraction
        if not found or not self.vector:
            return 1, 1
        rows = self.block(found.columns if self.vector in found.rows else found.rows)
        vectors = -(-self.blocks[self.vector] // self.analysis.lanes)
        return min(self.schedule.get("rows", rows), rows), min(self.schedule.get("vectors", vectors), vectors)

    @property
    def registers(self) -> float:
        if self.machine.is_gpu:
            largest = max(tile_points(shape, self.schedule) for shape in self.analysis.shapes)
            return largest / (32 * self.schedule.get("warps", 1))
        rows, vectors = self.register_tile
        return (rows + 1) * vectors + 1

    @property
    def balance(self) -> float:
        """The share of the threads' time that is spent on tasks."""
        return self.tasks / (-(-self.tasks // self.machine.threads) * self.machine.threads)

    @cached_property
    def tile_bytes(self) -> int:
        return sum(self.block(x.axes) * x.element_bytes for x in self.analysis.accesses)

    @cached_property
    def panel_bytes(self) -> int:
        """Of the operand that consecutive register tiles share."""
        found, (rows, vectors) = self.analysis.contraction, self.register_tile
        if not found:
            return self.tile_bytes
        width = rows if self.schedule.get("rows_outer") else vectors * self.analysis.lanes
        return self.block(found.reduced) * width * self.analysis.dtype.size

    @property
    def shortest_run(self) -> int:
        """Bytes of consecutive memory in a tile, for the access where they are fewest."""
        runs = (self.blocks[axis] * x.element_bytes for x, axis in self.analysis.contiguous)
        return min(runs, default=1)

    @cached_property
    def far_traffic(self) -> float:
        """Bytes from beyond L2. Each task fetches what it uses, and again if that does not fit."""
        fetched = sum(
            x.element_bytes
            * math.prod(map(size_of, x.axes))
            * math.prod(self.counts[axis] for axis in self.analysis.parallel if axis not in x.axes)
            for x in self.analysis.accesses
        )
        return fetched * max(self.tile_bytes / self.machine.l2_bytes, 1) ** 0.5

    @cached_property
    def l2_traffic(self) -> float:
        """Bytes into L1. A register tile streams one operand, and both if its panel does not fit."""
        analysis, (rows, vectors) = self.analysis, self.register_tile
        if not analysis.contraction:
            return self.far_traffic
        held, streamed = vectors * analysis.lanes, rows
        if self.schedule.get("rows_outer"):
            held, streamed = streamed, held
        per_multiply = 1 / held + (self.panel_bytes > self.machine.l1_bytes) / streamed
        return self.far_traffic + analysis.work / 2 * per_multiply * analysis.dtype.size

    @cached_property
    def cycles(self) -> float:
        analysis, (rows, vectors) = self.analysis, self.register_tile
        arithmetic = analysis.work / analysis.lanes / self.vector_use / 2
        if analysis.contraction:
            # A multiply and an add fuse, and need eight independent sums to hide their latency.
            arithmetic *= max(1, 8 / (rows * vectors)) / 2
        traffic = self.l2_traffic / L2_BYTES_PER_CYCLE + self.far_traffic / FAR_BYTES_PER_CYCLE
        overhead = TILE_CYCLES * math.prod(self.counts.values())
        total = max(arithmetic, traffic) + min(arithmetic, traffic) / 4 + overhead
        return total / (self.machine.threads * self.balance)
