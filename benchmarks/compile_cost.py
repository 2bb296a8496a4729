"""What compiling costs, in time and memory."""

from __future__ import annotations

import shutil
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from harness import GENERATED_ONLY, Row, checked_error, race, seconds_of
from lanes import use_caches
from processes import in_fresh_process, peak_mib
from torch import Tensor, nn

import tilewright.autotune
import tilewright.backend

Program = tuple[Callable[..., Tensor], list[Tensor]]


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.linear(self.norm(x)).relu()


def layers(count: int) -> Program:
    return nn.Sequential(*(_Layer(64) for _ in range(count))), [torch.randn(16, 64)]


def chain(count: int) -> Program:
    def run(x: Tensor, y: Tensor) -> Tensor:
        for _ in range(count // 4):
            x = (x * y + y).tanh() - y
        return x

    return run, [torch.randn(1024), torch.rand(1024) / 2]


def diamonds(count: int) -> Program:
    def run(x: Tensor) -> Tensor:
        for _ in range(count):
            x = x.tanh() * 0.5 + x.flip(0).sigmoid()
        return x

    return run, [torch.randn(1024)]


def cat(count: int) -> Program:
    return lambda *parts: torch.cat([part * 2 for part in parts]), [torch.randn(4, 16) for _ in range(count)]


SIZES = {layers: (30, 300), chain: (1000, 10000), diamonds: (5, 50), cat: (100, 1000)}


@torch.no_grad()
def _compile_cost(make: Callable[[int], Program], count: int) -> dict[str, float]:
    spent = {"passes and code s": 0.0}
    compile_graph = tilewright.backend._compile_graph

    def timed(*args: Any, **kwargs: Any) -> Any:
        seconds, result = seconds_of(partial(compile_graph, *args, **kwargs))
        spent["passes and code s"] += seconds
        return result

    compile_with = partial(torch.compile, backend="tilewright", options=GENERATED_ONLY, fullgraph=True)
    compile_with(lambda x: x + 1)(torch.ones(4))  # pays for the imports
    tilewright.backend._compile_graph = timed
    function, inputs = make(count)
    compiled, start = compile_with(function), time.perf_counter()
    memory = peak_mib(partial(compiled, *inputs))
    seconds = time.perf_counter() - start
    error = checked_error(make.__name__, compiled(*inputs), function(*inputs))
    return {"first call s": seconds, **spent, "peak MiB": memory, "error": error}


def scaling(settings: Namespace) -> Iterator[Row]:
    """Compiling ever larger graphs, each in a new process with an empty cache.

    "passes and code" is Tilewright's own part of the first call; the rest is Dynamo and AOTAutograd.
    """
    for make, counts in SIZES.items():
        for count in counts if settings.only in make.__name__ else ():
            yield {"graph": make.__name__, "size": count, **in_fresh_process(_compile_cost, make, count)}


def overhead(settings: Namespace) -> Iterator[Row]:
    """A thousand calls of `x + 1` on four elements, so a millisecond here is a microsecond a call."""
    use_caches(settings.work, "overhead")
    x = torch.randn(4)

    def calls(function: Callable[[Tensor], Tensor]) -> Tensor:
        for _ in range(1000):
            result = function(x)
        return result

    functions = {"eager": lambda x: x + 1, "tilewright": torch.compile(lambda x: x + 1, backend="tilewright")}
    if shutil.which("g++") or shutil.which("clang++"):
        functions["Inductor"] = torch.compile(lambda x: x + 1)
    yield race({name: partial(calls, function) for name, function in functions.items()})
