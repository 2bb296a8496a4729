"""Fresh processes, their memory, and what the rest of the machine is doing. The figures need Linux."""

from __future__ import annotations

import ctypes
import gc
import math
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

# Without this, glibc keeps freed tensors, and the resident size stops following what is in use.
EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def in_fresh_process(function: Callable[..., Any], *args: Any, **environment: str) -> Any:
    """Calls a function in a new process. Its caches are empty, unless `environment` names a folder for one."""
    saved = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TILEWRIGHT_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        os.environ.update(caches | environment)
        try:
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
                return pool.submit(_seeded, function, *args).result()
        finally:
            os.environ.clear()
            os.environ.update(saved)


def _seeded(function: Callable[..., Any], *args: Any) -> Any:
    import torch

    torch.manual_seed(0)
    return function(*args)


def _status_mib(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def resident_mib() -> float:
    """The resident size, after freed memory has gone back to the system."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
    return _status_mib("VmRSS")


def peak_mib(function: Callable[[], Any]) -> float:
    """The most memory that the process holds during a call, above what it holds at rest."""
    if arena := sys.modules.get("tilewright.runtime.arena"):
        arena._idle.clear()  # working memory that earlier calls kept must count too
    resting = resident_mib()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    function()
    return _status_mib("VmHWM") - resting


def others_cpu_seconds() -> float:
    """A counter of the CPU time used by all but this process and its finished children. NaN if unknown."""
    try:
        ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    except OSError:
        return math.nan
    idle = ticks[3] + ticks[4]
    return (sum(ticks) - idle) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])
