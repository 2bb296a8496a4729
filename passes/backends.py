"""The table of back ends: all that the pipeline and lowering do differently for a kind of machine."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tilewright.ir.program import Kernel
from tilewright.ir.tile import TileProgram
from tilewright.passes.analysis.contraction import suits_amx
from tilewright.passes.analysis.loop_nest import loop_nest_of
from tilewright.passes.cpu.lower import tile_for_cpu
from tilewright.passes.cpu.space import cpu_space
from tilewright.passes.gpu.lower import launch_class, tile_for_gpu
from tilewright.passes.gpu.space import gpu_space
from tilewright.passes.quant.formats import Format
from tilewright.passes.quant.packing import BitLayout, cpu_layout, gpu_layout
from tilewright.passes.schedule.space import Schedule, Space
from tilewright.passes.target.machine import Machine


@dataclass(frozen=True)
class Backend:
    """How the compiler treats one kind of machine, from its own passes to its tile programs."""

    passes: tuple[str, ...]  # rows of the pipeline that run only for the back ends that name them
    space: Callable[[Kernel, Machine], Space]  # the legal schedules, and the default
    lower: Callable[[Kernel, Schedule, Machine], tuple[tuple[TileProgram, ...], tuple[Kernel, ...]]]
    dump_name: str  # of the programs that `lower` returns
    launch_class: Callable[[Kernel, Schedule], Hashable]  # programs share a launch only where this is equal
    weight_layout: Callable[[Format, tuple[int, int, int], Machine, bool], BitLayout]
    prefers_library: Callable[[Kernel, Machine], bool]  # to our kernel, when neither has been timed


def _needs_amx(kernel: Kernel, machine: Machine) -> bool:
    return any(suits_amx(x, machine) for x in loop_nest_of(kernel).contractions)


BACKENDS = {
    "cpu": Backend(
        passes=("ordered_sums", "winograd"),
        space=cpu_space,
        lower=tile_for_cpu,
        dump_name="nest",
        launch_class=lambda kernel, schedule: None,
        weight_layout=cpu_layout,
        prefers_library=_needs_amx,
    ),
    "gpu": Backend(
        passes=("float32_scans", "merge_sides"),
        space=gpu_space,
        lower=tile_for_gpu,
        dump_name="tile",
        launch_class=launch_class,
        weight_layout=gpu_layout,
        prefers_library=lambda kernel, machine: True,
    ),
}


def backend_of(machine: Machine) -> Backend:
    return BACKENDS[machine.kind.name]
