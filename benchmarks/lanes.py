"""A contender in a process of its own, so that no thread pool, allocator or global setting is shared."""

from __future__ import annotations

import contextlib
import multiprocessing.forkserver
import os
import traceback
import warnings
from argparse import Namespace
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from contenders import CONTENDERS, Entry, Skipped
from harness import Row
from torch.utils._pytree import tree_map
from workloads import Workload

from tilewright.bench.race import burst_seconds
from tilewright.faults import FallbackWarning

CLOSING_SECONDS = 5

# Importing these once saves seconds for each lane.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "transformers.modeling_utils"])


class Lane:
    """A contender's process. `ready` waits for its first call, and `sample` times one burst of calls."""

    def __init__(self, workload: Workload, name: str, settings: Namespace) -> None:
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, workload, name, settings))
        self._process.start()
        theirs.close()

    def ready(self) -> Row:
        """What `_start` found, or else why it was "skipped" or has "failed"."""
        try:
            return self._pipe.recv()
        except EOFError:
            return {"failed": "its process died"}

    def sample(self) -> float:
        self._pipe.send(True)
        return self._pipe.recv()

    def close(self) -> None:
        """Lets the process end by itself, so that it takes its compile workers along."""
        self._pipe.close()
        self._process.join(CLOSING_SECONDS)
        self._process.kill()


def stop_server() -> None:
    """Stops the fork server. Only then does the lanes' CPU time count as ours, and not as other work."""
    multiprocessing.forkserver._forkserver._stop()


def use_caches(folder: Path, name: str) -> None:
    """Sets a contender's cache folders. What a search measured must not reach those that measure nothing."""
    searched = name == "tilewright search"
    os.environ["TILEWRIGHT_CACHE_DIR"] = str(folder / ("searched" if searched else "predicted"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")


def _start(workload: Workload, name: str, settings: Namespace) -> tuple[Callable[[], Any], Row]:
    use_caches(settings.work, name)
    torch.set_num_threads(settings.threads)
    warnings.simplefilter("error", FallbackWarning)
    model, inputs = workload.build()
    forward = CONTENDERS[name](Entry(workload, model, inputs, settings.work, settings.budget))
    step = workload.step(model, forward, inputs)
    answer = tree_map(lambda x: x.float().numpy().copy(), step())
    return step, {"answer": answer, "work": getattr(forward, "work", [])}


def _serve(pipe: Connection, workload: Workload, name: str, settings: Namespace) -> None:
    try:
        step, found = _start(workload, name, settings)
    except Skipped as reason:
        return pipe.send({"skipped": str(reason)})
    except Exception as error:
        traceback.print_exc()
        return pipe.send({"failed": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"})
    pipe.send(found)
    with contextlib.suppress(EOFError):
        while pipe.recv():
            pipe.send(burst_seconds(step))
