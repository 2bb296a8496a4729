"""Times whole models in turns, so that a change in the machine's mood touches them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

PAUSE_SECONDS = 0.02  # OpenMP's threads spin for a while after their work
BURST_SECONDS = 0.05
ROUNDS, MIN_ROUNDS = 11, 5
ENOUGH_SECONDS = 4


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median over the rounds
    spread: float  # the distance between the quartiles, as a share of the median


def now() -> float:
    """The time, once a GPU that is in use has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(function: Callable[[], object]) -> float:
    start = now()
    function()
    return now() - start


def time_in_turns(
    contenders: Mapping[str, Callable[[], object]], enough_seconds: float = ENOUGH_SECONDS
) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    start = now()
    for number in range(ROUNDS):
        if number >= MIN_ROUNDS and now() - start > enough_seconds:
            break
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            burst: list[float] = []
            end = now() + BURST_SECONDS
            while not burst or now() < end:
                burst.append(seconds_of(contenders[name]))
            # The first call wakes the threads and refills the caches.
            samples[name].append(statistics.median(burst[1:] or burst))
    quartiles = {name: statistics.quantiles(times, method="inclusive") for name, times in samples.items()}
    return {name: Timing(middle, (high - low) / middle) for name, (low, middle, high) in quartiles.items()}
