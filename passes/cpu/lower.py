"""Turns a kernel and a schedule into tile programs for a CPU."""

from __future__ import annotations

from functools import partial

from tilewright.ir.program import Kernel
from tilewright.ir.tile import TileProgram
from tilewright.passes.cpu.register_tiling import nest
from tilewright.passes.cpu.space import cpu_space
from tilewright.passes.cpu.task_grid import arrange_grid
from tilewright.passes.plugins import dump
from tilewright.passes.schedule.space import Schedule, block_key
from tilewright.passes.target.machine import Machine
from tilewright.passes.tile.split_reduction import split_reductions
from tilewright.passes.tile.tiling import tile


def tile_for_cpu(
    kernel: Kernel, schedule: Schedule, machine: Machine
) -> tuple[tuple[TileProgram, ...], tuple[Kernel, ...]]:
    """The programs to run one after another, and what each computes."""
    kernels: tuple[Kernel, ...] = (kernel,)
    tiled = partial(tile, parallel_scatter=False, probes_masks=True)
    if schedule.get("split", 1) == 1:
        programs = [tiled(kernel, schedule)]
    else:
        parts, merge, part = split_reductions(kernel, schedule["split"])
        kernels = (parts, merge)
        programs = [
            tiled(parts, {**schedule, block_key(part): 1}, part=part),
            tiled(merge, {**schedule, block_key(part): schedule["split"]}),
        ]
    programs[0] = arrange_grid(programs[0], kernel, schedule)
    dump("tile", *programs)
    vector = schedule.get("vector", -1)
    preferred = cpu_space(kernel, machine).axes[vector].name if vector >= 0 else None
    return tuple(nest(program, machine, schedule, preferred) for program in programs), kernels
