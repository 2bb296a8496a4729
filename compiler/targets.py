"""Picks the engine for a device and a `target` option."""

from __future__ import annotations

import torch

from tilewright.options import CPU_TARGETS, OptionError
from tilewright.runtime.engine import Engine


def engine_for(device: torch.device, target: str | None, must_run: bool = True) -> Engine | None:
    """None for a device that we generate no code for. Unless it must run, code may be for another machine."""
    if device.type not in ("cpu", "cuda"):
        return None
    target = target or device.type
    if must_run and (device.type == "cpu") != (target in (*CPU_TARGETS, "interpreter")):
        raise OptionError(f"target {target!r} can't run tensors on {device}")
    if target not in CPU_TARGETS:
        from tilewright.triton.engine import TritonEngine

        return TritonEngine(device, interpret=target == "interpreter")

    from tilewright.cpu.engine import CpuEngine
    from tilewright.cpu.target import named_targets

    cpu = named_targets()[target]
    if must_run and not cpu.runs_here:
        usable = ", ".join(repr(name) for name, other in named_targets().items() if other.runs_here)
        raise OptionError(f"this CPU can't run target {target!r}; it can run {usable}, 'interpreter'")
    return CpuEngine(cpu, torch.get_num_threads())
