"""An analytic estimate of a schedule's time on a GPU: waves of tasks, occupancy, and a roofline for each unit."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Expr
from tilewright.ir.index import Axis, hint, stride_of
from tilewright.ir.node import free_axes, walk
from tilewright.ir.program import Kernel
from tilewright.passes.contraction import contraction_of
from tilewright.passes.gpu_codes import is_e4m3
from tilewright.passes.gpu_dots import Product, as_plain_load, looped_axes, narrowed, products_of, sharing
from tilewright.passes.machine import Machine
from tilewright.passes.measures import bytes_moved, loads_in, reductions_in
from tilewright.passes.schedule import Schedule, block_key, tile_points
from tilewright.passes.structure import structure_of

# Round figures for one core, in cycles and in bytes or operations for each cycle.
LAUNCH_SECONDS = 3e-6
MEMORY_LATENCY = 600
BARRIER = 100
SHARED_BYTES = 128
L2_BYTES = 28
OPERATIONS = 64
SCHEDULERS = 4  # each runs its own warps, on its own tensor core
SECTOR = 32  # the fewest bytes that memory hands over
MOST_RESIDENT = 32

_SLOW_OPS = {"exp": 4, "div": 4, "sqrt": 4, "log": 16, "tanh": 16, "erf": 16, "sin": 32, "cos": 32, "pow": 64}
_FREE_OPS = ("bitcast", "after")


@dataclass(frozen=True)
class Usage:
    """What one task holds."""

    registers: float  # of one thread
    spills: float  # bytes of one thread
    shared: float  # bytes


@dataclass(frozen=True)
class _Access:
    axes: frozenset[Axis]
    element: float  # bytes for each position
    along: Axis | None  # in memory


class Timing:
    """Of one kernel. Symbolic sizes count as their hints."""

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.machine, self.gpu = kernel, machine, machine.gpu
        self.structure, self.products = structure_of(kernel), products_of(kernel)
        self.extents = {
            axis: max(hint(axis.extent), 1) for axis in (*self.structure.axes, *self.structure.reduced)
        }
        self.parallel = [axis for axis in self.structure.axes if axis not in self.structure.inner]
        self.bytes = bytes_moved(kernel)
        self.is_chain = any(product.is_nested for product in self.products)
        accessed = [(x.indices[0], x.dtype.size / sharing(x)) for x in loads_in(*kernel.roots)]
        accessed += [(d.indices[0], d.tensor.dtype.size) for d in kernel.definitions]
        self.accesses = []
        for offset, element in accessed:
            axes = sorted(free_axes(offset), key=lambda axis: stride_of(offset, axis) != 1)
            along = next((axis for axis in axes if stride_of(offset, axis) in (1, None)), None)
            self.accesses.append(_Access(frozenset(axes), element, along))
        self.online = [reduction for reduction in reductions_in(*kernel.roots) if reduction.leader]
        self.operations = self._operations()

    def _operations(self) -> dict[frozenset[Axis], float]:
        """Outside tensor cores, by the axes that they vary with."""
        counts: dict[frozenset[Axis], float] = defaultdict(float)
        matrices = {(product.left, product.right) for product in self.products}
        free: set[Expr] = set()
        for reduction in reductions_in(*self.kernel.roots):
            found, axes = contraction_of(reduction), reduction.free.union(reduction.axes)
            if found and (found.left, found.right) in matrices:
                free |= {reduction.args[-1], found.left, found.right}
                free.update(node for x in (found.left, found.right) if _is_direct(x) for node in walk(x))
                counts[reduction.args[0].free] += (
                    6 if reduction.leader else 0
                )  # its weights, and their rounding
            else:
                counts[axes] += 1
        for node in self.kernel.nodes:
            if isinstance(node, Apply) and node not in free and node.op not in _FREE_OPS:
                counts[node.free] += _SLOW_OPS.get(node.op, 0.5 if node.op == "cast" else 1)
        return counts

    def tasks(self, schedule: Schedule) -> int:
        blocks = (-(-self.extents[axis] // schedule[block_key(axis)]) for axis in self.parallel)
        return math.prod(blocks) * schedule.get("split", 1)

    def features(self, schedule: Schedule, usage: Usage) -> dict[str, float]:
        """The estimate, under "seconds", and what it is made from. Times are in cycles, for one task."""
        gpu, warps, split = self.gpu, schedule["warps"], schedule.get("split", 1)
        trips = {a: -(-self.extents[a] // schedule[block_key(a)]) for a in looped_axes(self.kernel, schedule)}
        if split > 1 and (outermost := trips.keys() & self.structure.groups[0][0].axes):
            longest = max(outermost, key=trips.__getitem__)
            trips[longest] = -(-trips[longest] // split)

        def repeats(axes: frozenset[Axis]) -> int:
            return math.prod(trips[axis] for axis in axes if axis in trips)

        tensor = shared = 0.0
        for product in self.products:
            multiplying, reading = self._product(product, schedule)
            steps = repeats(product.left.free | product.right.free)
            tensor, shared = tensor + multiplying * steps, shared + reading * steps
        steps = max(repeats(access.axes) for access in self.accesses)
        fetched = issued = 0.0
        for access in self.accesses:
            run = min(schedule[block_key(access.along)], self.extents[access.along]) if access.along else 1
            useful = tile_points(access.axes, schedule) * repeats(access.axes) * access.element
            fetched += useful * max(SECTOR / (run * access.element), 1) ** 0.5
            issued += useful / min(16, max(run * access.element, 1))
        arithmetic: float = sum(
            n * tile_points(axes, schedule) * repeats(axes) for axes, n in self.operations.items()
        )
        for reduction in self.online:  # each step rescales the sum so far, after an exchange between threads
            each = 1 if contraction_of(reduction) else 32
            arithmetic += (
                each * tile_points(reduction.free, schedule) * repeats(reduction.free.union(reduction.axes))
            )
        arithmetic = (arithmetic + 4 * issued) / OPERATIONS
        spilling = 2 * usage.spills * warps * gpu.warp_size * steps / L2_BYTES
        memory = fetched / L2_BYTES + spilling
        shared += fetched / SHARED_BYTES * bool(self.products)

        tasks, resident = self.tasks(schedule), self.resident(warps, usage)
        per_core = -(-tasks // self.machine.threads)
        together = min(resident, per_core)
        # One warp does its share of each unit's work in turn. Only other warps keep the other units busy.
        # Those of the same task do so only in part, since barriers keep them in step.
        turns = SCHEDULERS / warps
        ahead = schedule["stages"] - 1
        working = (max(tensor, shared) + arithmetic) * max(turns, math.sqrt(turns)) + spilling
        working += steps * BARRIER * len(self.products)
        waiting = steps * MEMORY_LATENCY
        alone = MEMORY_LATENCY * 2 + (max(working, waiting / ahead) if ahead else working + waiting)
        busiest = _smooth_max(tensor, shared, arithmetic, memory)
        whole_waves, rest = divmod(per_core, together or 1)
        cycles = whole_waves * _smooth_max(alone, together * busiest) + (
            _smooth_max(alone, rest * busiest) if rest else 0
        )
        seconds = _smooth_max(cycles / gpu.clock, self.bytes / gpu.bandwidth) + LAUNCH_SECONDS
        if split > 1:
            results = math.prod(self.extents[axis] for axis in self.structure.axes) * split
            seconds += 2 * LAUNCH_SECONDS + 8 * results / gpu.bandwidth
        shares = {
            "tensor": tensor,
            "shared": shared,
            "arithmetic": arithmetic,
            "memory": memory,
            "alone": alone,
        }
        return {name: value / max(busiest, 1) for name, value in shares.items()} | {
            "seconds": seconds,
            "resident warps": together * warps,
            "waves": per_core / (together or 1),
            "balance": tasks / max(per_core * self.machine.threads, 1),
            "steps": steps,
            "warps": warps,
            "stages": schedule["stages"],
            "spills": usage.spills,
            "chain": self.is_chain,
        }

    def resident(self, warps: int, usage: Usage) -> int:
        """The tasks that one core holds at a time."""
        gpu = self.gpu
        by_registers = gpu.registers_per_core // (-(-usage.registers // 8) * 8 * warps * gpu.warp_size)
        by_shared = gpu.shared_per_core // (usage.shared + 1024 * (not gpu.is_amd) or 1)
        return int(max(min(by_registers, by_shared, gpu.warps_per_core // warps, MOST_RESIDENT), 1))

    def _product(self, product: Product, schedule: Schedule) -> tuple[float, float]:
        """The cycles of one step on the tensor cores, and those of reading its operands from shared memory."""
        gpu, warps, (rows, columns, depth) = self.gpu, schedule["warps"], product.blocks(schedule)
        size = 1 if gpu.has_fp8 and is_e4m3(product.left) else product.dtype.size
        if not gpu.tensor_cores or (product.dtype is DType.f32 and not self.machine.tf32):
            each = max(rows * columns / (warps * gpu.warp_size), 1)
            return rows * columns * depth / OPERATIONS, rows * columns * depth * size / math.sqrt(
                each
            ) / SHARED_BYTES / 2
        rate, by_groups = gpu.tensor_multiplies * 2 / size, gpu.tensor_cores in ("wgmma", "tcgen05")
        if not _is_direct(product.right) and not self.is_chain:
            rows, columns = columns, rows  # decoded weights go on the left
        if self.is_chain and rows >= columns:
            rows = max(rows, 16 * warps)  # warps divide only the rows, and any more of them repeat work
        if by_groups and rows >= 64 and warps >= 4:
            read = (max(rows, 16 * warps) + rows / 64 * columns) * depth * size
            if size != 2:  # only 16-bit operands can be transposed on their way
                loads = (
                    x
                    for x in loads_in(product.left, product.right)
                    if stride_of(x.indices[0], product.depth) not in (0, 1, None)
                )
                read += sum(32 * tile_points(x.free, schedule) for x in loads)
            return rows * columns * depth / rate, read / SHARED_BYTES
        if not self.is_chain:
            grids = [(1 << power, warps >> power) for power in range(warps.bit_length())]
            read = min(rows * across + columns * down for down, across in grids) * depth * size
        elif rows >= columns:
            read = columns * warps * depth * size
        else:
            # Triton then divides the columns, so the weights and the maxima go through shared memory.
            read = (rows * warps + columns) * depth * size + 8 * rows * (
                columns if product.is_nested else depth
            )
        slower = (
            gpu.tensor_multiplies / 1280 if by_groups else 1
        )  # the older instruction has a limit of its own
        return rows * columns * depth / rate * slower, read / SHARED_BYTES


@lru_cache(maxsize=1 << 10)
def _is_direct(operand: Expr) -> bool:
    """Whether it goes from memory to the tensor cores as it is."""
    return as_plain_load(operand) is not None or is_e4m3(narrowed(operand))


def _smooth_max(*limits: float) -> float:
    """Limits that are close never overlap perfectly."""
    return sum(limit**3 for limit in limits) ** (1 / 3)
