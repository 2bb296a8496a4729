"""Runs the launches of a plan as Triton kernels."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.cache import Cache
from tilewright.ir.errors import error_for
from tilewright.ir.index import Symbol
from tilewright.passes.canonical import Operand
from tilewright.passes.machine import GPU
from tilewright.passes.plan import Launch
from tilewright.runtime.engine import Runner
from tilewright.triton.launcher import Launcher


class TritonEngine:
    joins_launches = False
    machine = GPU

    def __init__(self, device: torch.device, interpret: bool) -> None:
        self.device, self.interpret = device, interpret
        self.runs_here = interpret != (device.type == "cuda")
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
        self.identity = f"triton {interpret=} {hardware} {torch.version.cuda} {torch.version.hip}"
        self._launchers: dict[tuple[Any, ...], Launcher] = {}

    def launcher(self, launch: Launch) -> Launcher:
        """Repeated layers share one, whose comment names the ops of the first."""
        programs = tuple(part.program for part in launch.parts)
        warps, stages = (max(part.schedule[knob] for part in launch.parts) for knob in ("warps", "stages"))
        if (key := (programs, warps, stages)) not in self._launchers:
            ops = dict.fromkeys(origin.op for part in launch.parts for origin in part.origins)
            comment, cache = textwrap.fill(f"Fuses {', '.join(ops)}", 100), Cache()
            self._launchers[key] = Launcher(
                programs[0].name,
                programs,
                comment,
                warps=warps,
                stages=stages,
                interpret=self.interpret,
                folder=cache.folder,
            )
            cache.note_written(len(self._launchers[key].source))
        return self._launchers[key]

    def source(self, launch: Launch) -> str:
        return self.launcher(launch).source

    def load(self, launches: Sequence[Launch], external: Sequence[str], symbols: Sequence[Symbol]) -> Runner:
        (launch,) = launches
        launcher = self.launcher(launch)
        place = {name: number for number, name in enumerate(external)}
        wiring = [
            ([(place[x.memory.name], x) for x in part.operands], [symbols.index(size) for size in part.sizes])
            for part in launch.parts
        ]
        unused_status = torch.zeros(1, dtype=torch.int32, device=self.device)

        def run(tensors: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
            arguments = [
                (
                    [_from_start(tensors[number], x) for number, x in operands],
                    [sizes[number] for number in numbers],
                )
                for operands, numbers in wiring
            ]
            status = torch.zeros_like(unused_status) if launcher.can_fault else unused_status
            launcher(arguments, status)
            if launcher.can_fault and status.is_cuda:
                # As in eager, a GPU reports the error later, so that no call waits for the device.
                torch._assert_async(status == 0, "index out of range, or integer division by zero")
            elif launcher.can_fault and status.item():
                raise error_for(int(status.item()))

        return run

    def allocate_weight(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)


def _from_start(tensor: torch.Tensor, operand: Operand) -> torch.Tensor:
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + operand.start) if operand.start else tensor
