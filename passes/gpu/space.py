"""The legal schedules of a kernel on a GPU. Blocks are powers of two."""

from __future__ import annotations

from tilewright.ir.index import Axis, bounds
from tilewright.ir.program import Kernel
from tilewright.passes.analysis.loop_nest import loop_nest_of
from tilewright.passes.gpu.heuristic import LONGEST_BLOCK, Heuristic, covering, whole_axes
from tilewright.passes.gpu.implicit_gemm import gemv_as_gemm
from tilewright.passes.gpu.mma import LEAST_SIDE, LONGEST_SIDE, accumulators, mmas_of, shared_bytes
from tilewright.passes.schedule.knobs import GPU_KNOBS, knob_choices
from tilewright.passes.schedule.space import Schedule, Space, block_key, tile_points, tile_shapes
from tilewright.passes.target.machine import Machine

MOST_PER_THREAD = 256  # elements of one tile; more can only spill, and takes minutes to compile
MOST_THREADS = 1024
MOST_PRODUCT_WARPS, MOST_AMD_STAGES = 8, 3
TENSOR_MEMORY = 128 * 512  # the float32 elements that tcgen05 can hold


def gpu_space(kernel: Kernel, machine: Machine) -> Space:
    """The kernel's legal schedules. The default is the heuristic's, shrunk until it fits."""
    space = _Limits(gemv_as_gemm(kernel), machine)
    return Space(space.axes, space.choices, space.default(), space.fits)


def ordered_axes(kernel: Kernel, machine: Machine) -> frozenset[Axis]:
    """The axes that a scatter takes one position at a time, so that its result is the same in every run."""
    definition = kernel.definitions[0]
    commutes = definition.combine is not None and not definition.tensor.dtype.is_float
    return loop_nest_of(kernel).write_conflicts if machine.deterministic and not commutes else frozenset()


class _Limits:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.machine, self.gpu = kernel, machine, machine.gpu
        self.loop_nest = loop_nest = loop_nest_of(kernel)
        self.axes = (*loop_nest.axes, *loop_nest.reduced)
        self.products = mmas_of(kernel)
        self.sides = {axis for product in self.products for axis in product.axes}
        # A contraction that is no `tl.dot` holds all its products.
        matrices = {(product.left, product.right) for product in self.products}
        others = (c for c in loop_nest.contractions if (c.left, c.right) not in matrices)
        self.shapes = tile_shapes(kernel) | {c.left.free | c.right.free for c in others}
        self.choices = {block_key(axis): self._sizes(axis) for axis in self.axes} | self._knobs()

    def _sizes(self, axis: Axis) -> tuple[int, ...]:
        least, most = 1, LONGEST_BLOCK
        if axis in ordered_axes(self.kernel, self.machine) | self.loop_nest.recurrent:
            most = 1
        elif axis in self.sides:
            ranges = [(LEAST_SIDE, LONGEST_SIDE), *(p.depths for p in self.products if p.depth is axis)]
            least, most = max(low for low, _ in ranges), min(high for _, high in ranges)
        elif any(axis in p.left.free | p.right.free for p in self.products):
            most = 1
        most = max(least, min(most, covering(bounds(axis.extent)[1])))
        return tuple(1 << power for power in range(most.bit_length()) if least <= 1 << power)

    def _knobs(self) -> dict[str, tuple[int, ...]]:
        gpu, products = self.gpu, self.products
        limits: dict[str, bool | int] = {
            "warps": MOST_PRODUCT_WARPS if products else MOST_THREADS // gpu.warp_size,
            "split": bool(self.loop_nest.can_split),
            "waves_per_eu": gpu.is_amd,
            "group": not any(product.is_nested for product in products),
            "tma": gpu.has_tma,
            "mfma": gpu.tensor_cores == "mfma",
        }
        if gpu.is_amd or not products:
            limits["stages"] = MOST_AMD_STAGES if products else 1
        return knob_choices(GPU_KNOBS, bool(products), limits)

    def fits(self, schedule: Schedule) -> bool:
        gpu, threads = self.gpu, schedule["warps"] * self.gpu.warp_size
        if any(schedule.get("mfma", 0) > min(p.blocks(schedule)[:2]) for p in self.products):
            return False
        if schedule["stages"] == 1 and all(schedule[block_key(a)] == self._least(a) for a in self.axes):
            return True
        held = accumulators(self.kernel, schedule)
        largest = max(held, *(tile_points(shape, schedule) for shape in self.shapes))
        if largest > MOST_PER_THREAD * threads:
            return False
        if not self.products:
            # A change of layout, as in a transpose, goes through shared memory.
            return largest <= 2 * LONGEST_BLOCK and 4 * largest <= gpu.shared_per_block
        if gpu.tensor_cores == "tcgen05" and self._tensor_memory(schedule) > TENSOR_MEMORY:
            return False
        return shared_bytes(self.kernel, schedule, gpu) <= gpu.shared_per_block

    def _tensor_memory(self, schedule: Schedule) -> int:
        """The elements of tensor memory in use. A result takes all 128 rows, and three times if it feeds a product."""
        tiles = ((*p.blocks(schedule)[:2], 3 if p.is_nested else 1) for p in self.products)
        return sum(max(rows, 128) * max(columns, 32) * copies for rows, columns, copies in tiles)

    def _least(self, axis: Axis) -> int:
        return self.choices[block_key(axis)][0]

    def _at_most(self, key: str, limit: int) -> int:
        return max((value for value in self.choices[key] if value <= limit), default=self.choices[key][0])

    def default(self) -> Schedule:
        heuristic, whole = Heuristic(self.kernel, self.machine), whole_axes(self.kernel)
        wanted = heuristic.wanted()
        schedule = {key: self._at_most(key, wanted.get(key, 0)) for key in self.choices}
        while not self.fits(schedule):
            shrinkable = [axis for axis in self.axes if schedule[block_key(axis)] > self._least(axis)]
            if schedule["stages"] > 2 or not shrinkable:
                schedule["stages"] -= 1
            else:
                longest = max(shrinkable, key=lambda a: (a not in whole, schedule[block_key(a)]))
                schedule[block_key(longest)] //= 2
        if "split" in schedule:
            schedule["split"] = self._at_most("split", heuristic.most_parts(schedule))
        return schedule
