"""Compiling, checking and timing, as every benchmark does them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tilewright.backend import compile_module
from tilewright.options import parse_options

Row = dict[str, Any]  # a line of a table, by column

GENERATED_ONLY = {"strict": True, "library": False}
TOLERANCE = 1e-4
PAUSE_SECONDS = 0.02  # OpenMP's threads spin for a while after their work
BURST_SECONDS = 0.05
ROUNDS, MIN_ROUNDS = 11, 5
ENOUGH_SECONDS = 4


class Compiled:
    """`torch.compile` with our backend, which also counts the graphs and their kernels."""

    def __init__(self, function: Callable[..., Any], dynamic: bool | None = False, **options: Any) -> None:
        self.compiles = self.kernels = 0
        parsed = parse_options(options)

        def observe(plan: Any, engine: Any) -> None:
            self.compiles, self.kernels = self.compiles + 1, self.kernels + len(plan.launches)

        def backend(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return compile_module(module, inputs, parsed, observe)

        self.run = torch.compile(function, backend=backend, dynamic=dynamic)


def relative_error(got: Any, want: Any) -> float:
    """The largest over all the tensors in a result."""
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    return torch.stack([(a.double() - b.double()).norm() / b.double().norm() for a, b in pairs]).max().item()


def checked_error(name: str, got: Any, want: Any, tolerance: float = TOLERANCE) -> float:
    error = relative_error(got, want)
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.1e}")
    return error


def seconds_of(function: Callable[[], Any]) -> tuple[float, Any]:
    """With the function's result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_in_turns(contenders: Mapping[str, Callable[[], Any]]) -> dict[str, Row]:
    """Each one's median over the rounds, and the distance between the quartiles as a share of it."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    start = time.perf_counter()
    for number in range(ROUNDS):
        if number >= MIN_ROUNDS and time.perf_counter() - start > ENOUGH_SECONDS:
            break
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            burst = [seconds_of(contenders[name])[0]]
            while sum(burst) < BURST_SECONDS:
                burst.append(seconds_of(contenders[name])[0])
            # The first call wakes the threads and refills the caches.
            samples[name].append(statistics.median(burst[1:] or burst))
    quartiles = {name: statistics.quantiles(times, method="inclusive") for name, times in samples.items()}
    return {
        name: {"ms": 1e3 * mid, "spread": (high - low) / mid} for name, (low, mid, high) in quartiles.items()
    }


def speed_columns(times: Mapping[str, Row]) -> Row:
    ours = times["tilewright"]["ms"]
    ratios = {f"against {name}": time["ms"] / ours for name, time in times.items() if name != "tilewright"}
    return {**times, **ratios}


def race(contenders: Mapping[str, Callable[[], Any]], want: Any = None) -> Row:
    """Check every answer against `want`, or else against the first contender's, and then time them all."""
    answers = {name: run() for name, run in contenders.items()}
    want = next(iter(answers.values())) if want is None else want
    errors = {name: checked_error(name, answer, want) for name, answer in answers.items()}
    return {"error": errors["tilewright"], **speed_columns(time_in_turns(contenders))}
