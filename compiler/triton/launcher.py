"""Launches tile programs as one Triton kernel, on a GPU or in Triton's interpreter."""

from __future__ import annotations

import hashlib
import linecache
import logging
import threading
import types
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tilewright.cache import write_atomically
from tilewright.ir.index import evaluate
from tilewright.ir.tile import TileProgram
from tilewright.triton.module import emit_module

Arguments = Sequence[tuple[Sequence[torch.Tensor], Sequence[int]]]

# While it runs, Triton's interpreter patches the language that its compiler reads too.
LANGUAGE_LOCK = threading.RLock()

_MAX_TASKS = 2**31 - 1


class Launcher:
    """The programs are independent parts of one launch. Its precision is torch's when it is made."""

    def __init__(
        self,
        name: str,
        programs: Sequence[TileProgram],
        comment: str,
        *,
        warps: int,
        stages: int,
        interpret: bool,
        folder: Path,
    ) -> None:
        self.programs = tuple(programs)
        self.warps, self.stages, self.interpret = warps, stages, interpret
        # This follows `set_float32_matmul_precision`, whose getter raises once the flag is set directly.
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.module = emit_module(name, programs, comment, tf32=tf32)
        self.source = self.module.source
        self.can_fault = self.module.can_fault
        digest = hashlib.sha256(self.source.encode()).hexdigest()[:16]
        self.path = folder / f"{self.module.kernel}_{digest}.py"
        _save(self.path, self.source)
        self._types = [
            getattr(torch, p.dtype.torch_name) if p.is_pointer else None for p in self.module.parameters
        ]

    def __call__(self, arguments: Arguments, status: torch.Tensor) -> None:
        """Takes the tensors and the sizes of each program. Only the data pointer of a tensor counts."""
        values: list[Any] = []
        starts = [0]
        for number in self.module.order:
            tensors, sizes = arguments[number]
            values += (*tensors, *sizes)
            starts.append(starts[-1] + _count_tasks(self.programs[number], sizes))
        tasks = starts[-1]
        if tasks > _MAX_TASKS:
            raise ValueError(f"{self.module.kernel} has {tasks} tasks; one launch takes {_MAX_TASKS}")
        values += [starts[place] for place in self.module.passed_starts] + [status] * self.can_fault
        if len(values) != len(self._types):
            raise TypeError(f"{self.module.kernel} takes {len(self._types)} arguments, not {len(values)}")
        if tasks and self.interpret:
            with LANGUAGE_LOCK:
                self._interpreter.run(tasks, values, self._memory(arguments, status))
        elif tasks:
            self._launch(tasks, values)

    def options(self, backend: str) -> dict[str, Any]:
        # Fused multiply-adds would round `x * s - max(x * s)` to other than 0.
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False}
        return options | {"enable_reflect_ftz": False} if backend == "cuda" else options

    @cached_property
    def kernel(self) -> Any:
        """The `triton.jit` function. It is made from the source in memory, so the file may be gone by now."""
        name = str(self.path)
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(keepends=True), name)
        module = types.ModuleType(self.path.stem)
        exec(compile(self.source, name, "exec"), vars(module))
        return getattr(module, self.module.kernel)

    def _launch(self, tasks: int, values: list[Any]) -> None:
        device = next(value.device for value in values if isinstance(value, torch.Tensor))
        for place, dtype in enumerate(self._types):
            if dtype is not None and values[place].dtype is not dtype:
                values[place] = _Pointer(values[place].data_ptr(), dtype)
        with torch.cuda.device(device):  # Triton takes the current device, and its current stream
            self.kernel[(tasks,)](*values, **self.options("hip" if torch.version.hip else "cuda"))

    @cached_property
    def _interpreter(self) -> Any:
        from tilewright.triton.interpreter import Interpreter

        return Interpreter(self.module, str(self.path))

    def _memory(self, arguments: Arguments, status: torch.Tensor) -> list[torch.Tensor]:
        """Flat views of all that the kernel may touch."""
        from tilewright.ir.evaluator import flat_views

        pairs = zip(self.programs, arguments, strict=True)
        return [status, *(view for program, given in pairs for view in flat_views(program, *given))]


class _Pointer:
    """All that Triton asks of a tensor."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self.address


def _count_tasks(program: TileProgram, sizes: Sequence[int]) -> int:
    count = 1
    for axis in program.grid:
        extent = axis.extent
        if not isinstance(extent, int):
            extent = evaluate(extent, dict(zip(program.symbols, sizes, strict=True)))
        count *= max(extent, 0)
    return count


def _save(path: Path, source: str) -> None:
    """Only people read the file, so a folder that can't be written to stops nothing."""
    try:
        if not path.exists():
            write_atomically(path, source.encode())
    except OSError as error:
        logging.getLogger("tilewright").warning("could not write %s: %s", path, error)
