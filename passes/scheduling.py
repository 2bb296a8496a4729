"""The way from a nameless kernel to the tile programs that an emitter translates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from tilewright.ir.program import Kernel
from tilewright.ir.tile import TileProgram
from tilewright.passes.cpu_space import cpu_space
from tilewright.passes.gpu_space import gpu_space
from tilewright.passes.grid import arrange_grid, grid_choices
from tilewright.passes.machine import Machine
from tilewright.passes.nesting import nest
from tilewright.passes.schedule import Schedule, Space, block_key
from tilewright.passes.splitting import split_reductions
from tilewright.passes.tiling import tile


@lru_cache(maxsize=1 << 10)
def space_of(kernel: Kernel, machine: Machine) -> Space:
    if machine.is_gpu:
        return gpu_space(kernel, machine)
    return cpu_space(kernel, machine).with_knobs(grid_choices(kernel))


@dataclass(frozen=True)
class Scheduled:
    """Programs to run one after another. Any tensor of theirs that is not the whole kernel's is a temporary."""

    schedule: Schedule
    programs: tuple[TileProgram, ...]
    kernels: tuple[Kernel, ...]  # what each program computes


def apply_schedule(kernel: Kernel, schedule: Schedule, machine: Machine) -> Scheduled:
    space = space_of(kernel, machine)
    schedule = space.complete(schedule)
    kernels: tuple[Kernel, ...] = (kernel,)
    if schedule.get("split", 1) == 1:
        programs = [tile(kernel, schedule, parallel_scatter=machine.is_gpu)]
    else:
        parts, merge, part = split_reductions(kernel, schedule["split"])
        kernels = (parts, merge)
        at_once = 1 if machine.is_gpu else schedule["split"]
        programs = [
            tile(parts, {**schedule, block_key(part): 1}, parallel_scatter=machine.is_gpu, part=part),
            tile(merge, {**schedule, block_key(part): at_once}, parallel_scatter=machine.is_gpu),
        ]
    if machine.is_gpu:
        return Scheduled(schedule, tuple(programs), kernels)
    vector = schedule.get("vector", -1)
    preferred = space.axes[vector].name if vector >= 0 else None
    programs[0] = arrange_grid(programs[0], kernel, schedule)
    return Scheduled(schedule, tuple(nest(p, machine, schedule, preferred) for p in programs), kernels)
