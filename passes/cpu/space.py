"""The legal schedules of a kernel on a CPU."""

from __future__ import annotations

import itertools
from functools import lru_cache

from tilewright.ir.index import Axis, bounds
from tilewright.ir.program import Kernel
from tilewright.passes.analysis.loop_nest import loop_nest_of
from tilewright.passes.cpu.decisions import can_group, most_rows
from tilewright.passes.cpu.heuristic import Heuristic, operand_type
from tilewright.passes.cpu.task_grid import grid_choices
from tilewright.passes.schedule.knobs import CPU_KNOBS, knob_choices
from tilewright.passes.schedule.space import Schedule, Space, block_key, tile_points, tile_shapes
from tilewright.passes.target.machine import Machine

BLOCKS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
MAX_TILE_POINTS = 1 << 20  # bounds the scratch memory of a task
EQUAL_PARTS = (2, 3, 4, 6, 8)  # of an axis, which leave no ragged last block


@lru_cache(maxsize=1 << 10)
def cpu_space(kernel: Kernel, machine: Machine) -> Space:
    """The kernel's legal schedules. The default is the heuristic's, shrunk until it fits."""
    return _Limits(kernel, machine).space()


class _Limits:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.machine = kernel, machine
        self.loop_nest = loop_nest_of(kernel)
        self.axes = (*self.loop_nest.axes, *self.loop_nest.reduced)
        self.shapes = tile_shapes(kernel)

    def space(self) -> Space:
        choices = {block_key(axis): self._sizes(axis) for axis in self.axes} | self._knobs()
        default = Heuristic(self.kernel, self.machine, choices).schedule()
        self._keep_order(default)
        while not self._fits(default):
            key = max(map(block_key, self.axes), key=default.__getitem__)
            default[key] = max(size for size in choices[key] if size < default[key])
            self._keep_order(default)
        return Space(self.axes, choices, default, self._fits)

    def _sizes(self, axis: Axis) -> tuple[int, ...]:
        most = bounds(axis.extent)[1]
        if axis in self.loop_nest.write_conflicts | self.loop_nest.recurrent or most <= 1:
            return (1,)
        sizes = {size for size in BLOCKS if size < most}
        if isinstance(axis.extent, int):
            panel = self.machine.panel_vectors * self.machine.lanes(operand_type(self.kernel))
            for parts, unit in itertools.product(EQUAL_PARTS, (1, panel)):
                sizes.add(-(-axis.extent // (parts * unit)) * unit)
            sizes = {size for size in sizes if size < most} | {axis.extent}
        return tuple(sorted(size for size in sizes if size <= self.machine.longest_row))

    def _knobs(self) -> dict[str, tuple[int, ...]]:
        contractions, is_ordered = self.loop_nest.contractions, bool(self.loop_nest.ordered)
        limits: dict[str, bool | range] = {
            "vector": range(-1, len(self.axes)),
            "ordered": is_ordered,
            "grouped": not is_ordered and any(can_group(x, self.machine) for x in contractions),
            "split": bool(self.loop_nest.can_split),
        }
        return knob_choices(CPU_KNOBS, bool(contractions), limits) | grid_choices(self.kernel)

    def _fits(self, schedule: Schedule) -> bool:
        if "rows" in schedule and schedule["rows"] > most_rows(schedule["vectors"], self.machine.registers):
            return False
        small = all(tile_points(shape, schedule) <= MAX_TILE_POINTS for shape in self.shapes)
        return small and not self._out_of_order(schedule)

    def _out_of_order(self, schedule: Schedule) -> list[Axis]:
        """The axes whose blocks break an ordered sum: a block over 1 needs all later axes to be whole."""
        return [
            axis
            for axes in self.loop_nest.ordered
            for place, axis in enumerate(axes)
            if schedule[block_key(axis)] > 1
            and any(schedule[block_key(later)] < bounds(later.extent)[1] for later in axes[place + 1 :])
        ]

    def _keep_order(self, schedule: dict[str, int]) -> None:
        while axes := self._out_of_order(schedule):
            schedule[block_key(axes[0])] = 1
