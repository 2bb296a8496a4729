"""Names the hardware and the emitter that a timing belongs to."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import tilewright
import tilewright.ir
import tilewright.passes
from tilewright.autotune.studies import Platform, digest
from tilewright.passes import registry

if TYPE_CHECKING:
    from tilewright.runtime.engine import Engine

# For each emitter, the modules from which imports lead to all the code that shapes its kernels.
EMITTERS = {
    "llvmlite": ("passes.scheduling", "cpu.emitter", "cpu.jit"),
    "triton": ("passes.scheduling", "triton.module"),
}
_IMPORT = re.compile(r"^\s*from tilewright\.([\w.]+) import (\([^)]*|.*)", re.MULTILINE)
_IDLE_LINE = re.compile(r"^\s*(#.*)?\n", re.MULTILINE)


def has_real_timings(engine: Engine) -> bool:
    """An interpreter's timings say nothing about a GPU."""
    return engine.runs_here and engine.machine.is_gpu == (engine.device.type == "cuda")


def platform_of(engine: Engine) -> Platform:
    machine = engine.machine
    emitter = emitter_name("triton" if machine.is_gpu else "llvmlite")
    outside = registry.digest()[:12]
    return Platform(_hardware(engine), machine.threads, f"{emitter}+{outside}" if outside else emitter)


def is_current(emitter: str) -> bool:
    """Whether it is one of this release's, with or without passes from outside."""
    return emitter.partition("+")[0] in map(emitter_name, EMITTERS)


@cache
def emitter_name(library: str) -> str:
    sources = _sources(EMITTERS[library])
    summary = hashlib.sha256("".join(_IDLE_LINE.sub("", sources[name]) for name in sorted(sources)).encode())
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        summary.update(importlib.metadata.version(library).encode())
    return f"{library}-{summary.hexdigest()[:12]}"


def _sources(modules: tuple[str, ...]) -> dict[str, str]:
    """Of the modules and all of ours that they import. Nothing is imported: that would load torch or Triton."""
    sources: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) not in sources and (path := _path_of(module)):
            sources[module] = path.read_text("utf-8")
            for parent, names in _IMPORT.findall(sources[module]):
                waiting += [parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))]
    return sources


def _path_of(module: str) -> Path | None:
    first, *rest = module.split(".")
    package = {"ir": tilewright.ir, "passes": tilewright.passes}.get(first)
    base = Path((package or tilewright).__path__[0], *(rest if package else [first, *rest]))
    return next((x for x in (base.with_suffix(".py"), base / "__init__.py") if x.is_file()), None)


def _hardware(engine: Engine) -> str:
    import torch

    machine = engine.machine
    if machine.is_gpu:
        tf32 = ", TF32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else ""
        return f"{torch.cuda.get_device_name(engine.device)} ({machine.gpu_target}{tf32})"
    target = engine.target  # type: ignore[attr-defined]
    enabled = [feature for feature in target.features if feature.startswith("+")]
    return f"{_processor()} ({target.cpu}, {digest(enabled, machine.l1_bytes, machine.l2_bytes)[:6]})"


@cache
def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    from tilewright.cpu.target import host

    return host().cpu
