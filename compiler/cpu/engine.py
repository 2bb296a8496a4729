"""Compiles tile programs for a CPU, and runs them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from tilewright.cpu.codegen.emitter import emit
from tilewright.cpu.launch_table import LaunchTable
from tilewright.cpu.threads import Team, driver_source
from tilewright.ir.index import Symbol
from tilewright.ir.printer import to_text
from tilewright.ir.tile import TileProgram
from tilewright.jit.link import Object, compile_object, compile_objects, link
from tilewright.jit.target import CpuTarget, host
from tilewright.passes.errors import error_context
from tilewright.passes.plan.plan import Launch, Plan
from tilewright.runtime import arena
from tilewright.runtime.engine import Run, Runner
from tilewright.runtime.wrapper_codegen import executable
from tilewright.support.background import is_background
from tilewright.support.cache import Cache
from tilewright.support.cores import usable_cores
from tilewright.support.progress import counted

PROGRAMS_PER_HELPER = 6  # fewer are compiled before another process has started
MOST_HELPERS = 7

log = logging.getLogger("tilewright")

# Code stays mapped for the life of the process, once for each distinct program. No entry is ever replaced.
_libraries: dict[tuple[CpuTarget, TileProgram], Any] = {}


@cache
def _team() -> Team:
    return Team(
        Cache().remember(("driver", repr(host())), lambda: compile_object(driver_source(host()), host()))
    )


class CpuEngine:
    """The engine for CPUs, which compiles through LLVM."""

    joins_launches = True
    checks_spills = False

    def __init__(self, target: CpuTarget, threads: int) -> None:
        self.target = target
        self.machine = target.machine(threads)
        self.device = torch.device("cpu")
        self.runs_here = target.runs_here
        self.identity = f"{target!r} {self.machine!r}"

    def source(self, launch: Launch) -> str:
        return "\n\n".join(map(self.emit, dict.fromkeys(part.program for part in launch.parts)))

    def emit(self, program: TileProgram) -> str:
        return emit(program, self.target)

    def _key(self, program: TileProgram) -> tuple[str, ...]:
        return "object", repr(self.target), to_text(program)

    def compile(self, program: TileProgram) -> Object:
        return Cache().remember(self._key(program), lambda: compile_object(self.emit(program), self.target))

    def load_ahead(self, programs: Iterable[TileProgram]) -> None:
        """Compiles programs in parallel, so that `load` finds them ready."""
        distinct, cache = {id(program): program for program in programs}.values(), Cache()
        keys = {x: self._key(x) for x in distinct if (self.target, x) not in _libraries}
        objects = {program: cache.lookup(key) for program, key in keys.items()}
        missing = [program for program, found in objects.items() if not found]
        cores = min(self.machine.threads, usable_cores())
        helpers = min(cores - 1, len(missing) // PROGRAMS_PER_HELPER, MOST_HELPERS)
        if is_background() or not missing:  # in the background, the other cores are serving
            compiled = [compile_object(self.emit(program), self.target) for program in missing]
        else:
            compiled = compile_objects(
                map(self.emit, counted("emitting kernel", missing)), self.target, helpers
            )
        objects.update(zip(missing, compiled, strict=True))
        for program in missing:
            cache.store(keys[program], objects[program])
        for program, found in objects.items():
            _libraries.setdefault((self.target, program), link(found))

    def load_plan(
        self, plan: Plan, constants: Sequence[Any] = (), owns_inputs: bool = False, cuda_graphs: bool = False
    ) -> Run:
        preparing = [launch for step in plan.prepare if isinstance(step, tuple) for launch in step]
        fault = None
        try:
            self.load_ahead(part.program for launch in (*plan.launches, *preparing) for part in launch.parts)
        except Exception as error:
            fault = repr(error)
        # This compiles what is missing one kernel at a time, so its error names the kernel at fault.
        run = executable(plan, self, constants, owns_inputs)
        if fault:
            log.warning("kernels were compiled one at a time, since doing so in parallel failed: %s", fault)
        return run

    def load(
        self, launches: Sequence[Launch], external: Sequence[str], symbols: Sequence[Symbol]
    ) -> LaunchTable:
        addresses: dict[int, int] = {}

        def address_of(program: TileProgram) -> int:
            if id(program) not in addresses:
                if (self.target, program) not in _libraries:
                    part = next(x for launch in launches for x in launch.parts if x.program is program)
                    with error_context(min(part.writes), part.origins):
                        _libraries.setdefault((self.target, program), link(self.compile(program)))
                addresses[id(program)] = _libraries[self.target, program][program.name]
            return addresses[id(program)]

        return LaunchTable(launches, external, symbols, address_of, _team())

    def load_briefly(
        self,
        launches: Sequence[Launch],
        external: Sequence[str],
        symbols: Sequence[Symbol],
        objects: Mapping[TileProgram, Object] | None = None,
    ) -> Runner:
        """Loads a tuner's candidate. The code is not cached, and is unmapped when the result is dropped."""
        programs = {id(part.program): part.program for launch in launches for part in launch.parts}
        libraries = {
            key: link(objects[p] if objects else compile_object(self.emit(p), self.target))
            for key, p in programs.items()
        }
        segment = LaunchTable(launches, external, symbols, lambda p: libraries[id(p)][p.name], _team())

        def run(tensors: Sequence[torch.Tensor], sizes: tuple[int, ...], _mapped: object = libraries) -> None:
            segment(tensors, sizes)

        return run

    def allocate_weight(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return arena.allocate(size * dtype.itemsize).view(dtype)
