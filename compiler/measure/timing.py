"""Times functions in turns, and notices when other work on the machine gets in the way."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from tilewright.autotune.measure import Busy

Sample = Callable[[], float]  # runs something, and returns the seconds that it took

MIN_ROUNDS, MAX_ROUNDS = 3, 25
ENOUGH_SECONDS = 0.06
LOST = 2  # times the first sample's time, at which one round settles the matter
MAX_WAITING = 0.1  # of a round's time
MAX_SPREAD = 1.5  # of the median over the fastest
GPU_HEAD_START_CYCLES = 5_000_000


def seconds_of(run: Callable[[], None], device: torch.device) -> float:
    if device.type == "cpu":
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    with torch.cuda.device(device):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The launches queue up behind this, so the time that Python takes over them does not count.
        torch.cuda._sleep(GPU_HEAD_START_CYCLES)
        begin.record()
        run()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) / 1e3


def seconds_waited() -> float:
    """How long this process's threads have been ready to run but without a core. Only Linux tells."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError, IndexError):  # the thread has ended
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9


def time_in_turns(
    samples: Sequence[Sample],
    waited: Callable[[], float] = seconds_waited,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """The median of each sample, over the rounds that nothing disturbed.

    A thread that loses its core holds up its team for a whole time slice. Such timings can agree well with
    each other, so their spread alone would not give them away.
    """
    rounds: list[list[float]] = []
    disturbed, start = 0, clock()
    for number in range(MAX_ROUNDS):
        order = sorted(range(len(samples)), reverse=bool(number % 2))
        waited_before, began = waited(), clock()
        times = {position: samples[position]() for position in order}
        if (clock() - began) * MAX_WAITING < waited() - waited_before:
            disturbed += 1
        else:
            rounds.append([times[position] for position in range(len(samples))])
        lost = bool(rounds) and min(rounds[-1][1:], default=0) > LOST * rounds[-1][0]
        if clock() - start > ENOUGH_SECONDS and (lost or max(len(rounds), disturbed) >= MIN_ROUNDS):
            break
    if disturbed > len(rounds):
        raise Busy(f"threads waited for a core in {disturbed} of {disturbed + len(rounds)} rounds")
    columns = list(zip(*rounds, strict=True))
    if any(statistics.median(column) > MAX_SPREAD * min(column) for column in columns):
        raise Busy("the timings disagree")
    return [statistics.median(column) for column in columns]
