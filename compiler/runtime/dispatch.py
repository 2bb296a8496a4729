"""Picks, at each call, the plan for the range that its sizes are in."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewright.passes.schedule.size_buckets import Key, SizeBuckets
from tilewright.runtime.engine import Run
from tilewright.runtime.sizes import symbol_sources
from tilewright.support import background
from tilewright.support.forks import fork_safe_lock

log = logging.getLogger("tilewright")


class RangePlans:
    """The function of each range's plan. A call takes the nearest while `build` makes its own in the background."""

    def __init__(self, ranges: SizeBuckets, build: Callable[[Key], Run], strict: bool = False) -> None:
        self.runs: dict[Key, Run] = {}
        self._ranges, self._build, self._strict = ranges, build, strict
        self._lock = fork_safe_lock()

    def run_for(self, key: Key) -> Run:
        if key not in self.runs:
            # Plans add in different orders, so which one serves a call must not then depend on time.
            if not self.runs or torch.are_deterministic_algorithms_enabled():
                self._add(key)
            else:
                background.submit((self, key), partial(self._add, key))
        return self.runs.get(key) or self._nearest(key)

    def _nearest(self, key: Key) -> Run:
        return self.runs[self._ranges.nearest(key, list(self.runs))]

    def _add(self, key: Key) -> None:
        with self._lock:
            if key in self.runs:
                return
            log.info("compiling for sizes near %s", self._ranges.hints(key))
            try:
                self.runs[key] = self._build(key)
            except Exception as error:
                if not self.runs:
                    raise
                if self._strict:
                    self.runs[key] = partial(_raise, error)
                    return
                log.warning("a range of sizes failed to compile, and keeps other schedules", exc_info=True)
                self.runs[key] = self._nearest(key)


def _raise(error: Exception, _inputs: list[Any]) -> list[Any]:
    raise error


def by_range(ranges: SizeBuckets, first: Run, build: Callable[[Key], Run], strict: bool) -> Run:
    """A function that runs each call's own plan, or the nearest until that is built."""
    if not ranges.symbols:
        return first
    sources = symbol_sources(ranges.inputs, [f"inputs[{position}]" for position in range(len(ranges.inputs))])
    sizes_in = eval(f"lambda inputs: [{', '.join(sources[symbol] for symbol in ranges.symbols)}]")
    plans = RangePlans(ranges, build, strict)
    plans.runs[ranges.first] = first
    return lambda inputs: plans.run_for(ranges.key(sizes_in(inputs)))(inputs)
