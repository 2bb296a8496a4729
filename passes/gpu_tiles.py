"""Turns a kernel and a schedule into tile programs for a GPU."""

from __future__ import annotations

from tilewright.ir.program import Kernel
from tilewright.ir.tile import TileProgram
from tilewright.passes.machine import Machine
from tilewright.passes.schedule import Schedule, block_key
from tilewright.passes.splitting import split_reductions
from tilewright.passes.tiling import tile


def tile_for_gpu(
    kernel: Kernel, schedule: Schedule, machine: Machine
) -> tuple[tuple[TileProgram, ...], tuple[Kernel, ...]]:
    """The programs to run one after another, and what each computes."""
    if schedule.get("split", 1) == 1:
        return (tile(kernel, schedule, parallel_scatter=True),), (kernel,)
    parts, merge, part = split_reductions(kernel, schedule["split"])
    one_part = {**schedule, block_key(part): 1}
    programs = (
        tile(parts, one_part, parallel_scatter=True, part=part),
        tile(merge, one_part, parallel_scatter=True),
    )
    return programs, (parts, merge)
