"""Shares a graph's budget between its kernels."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tilewright.autotune.kernel_search import KernelSearch
from tilewright.autotune.measure import Busy, Measure, Rejected
from tilewright.costmodel.features import Analysis
from tilewright.costmodel.model import CostModel
from tilewright.ir.program import Kernel
from tilewright.passes.machine import Machine
from tilewright.passes.schedule import Schedule
from tilewright.passes.scheduling import space_of

T = TypeVar("T")

PROFILE_SHARE = 0.4  # of the budget, at most, for timing the incumbents
NEGLIGIBLE = 0.005  # of the graph's time
TURN = 6  # measurements of one kernel in a row, since its inputs have to be made for each turn
MAX_BUSY = 8  # disturbed measurements in a row

log = logging.getLogger("tilewright")


@dataclass(frozen=True)
class Task:
    kernel: Kernel
    instances: int  # in the graph
    incumbent: Schedule


@dataclass(frozen=True)
class Outcome:
    winners: Mapping[Kernel, Schedule]  # only where an incumbent was beaten
    disturbed: bool  # the machine was too busy for the search to count as done


def search_graph(
    tasks: list[Task],
    machine: Machine,
    measure: Measure,
    deadline: float,
    clock: Callable[[], float] = time.monotonic,
) -> Outcome:
    """No measurement starts after the clock has reached the deadline."""
    return _GraphSearch(machine, measure, deadline, clock).run(tasks)


class _GraphSearch:
    def __init__(
        self, machine: Machine, measure: Measure, deadline: float, clock: Callable[[], float]
    ) -> None:
        self.machine, self.measure, self.deadline, self.clock = machine, measure, deadline, clock
        self.model = CostModel()
        self.instances: dict[KernelSearch, int] = {}
        self.trusted = self.busy = self.busy_in_a_row = 0

    def run(self, tasks: list[Task]) -> Outcome:
        self._profile(tasks)
        total = sum(map(self._share, self.instances))
        spent = {search: 0.0 for search in self.instances if self._share(search) >= NEGLIGIBLE * total}
        while self._may_measure() and (unfinished := [s for s in spent if not s.is_finished]):
            # The heaviest goes first, and from then on each gets seconds in proportion to its time.
            search = max(unfinished, key=lambda s: self._share(s) / (spent[s] + 1))
            start = self.clock()
            self._take_turn(search)
            spent[search] += self.clock() - start
        for search in spent:
            log.info(
                "%d x %.1f us -> %.1f us in %d trials: %s",
                *(self.instances[search], search.first_seconds * 1e6, search.seconds * 1e6),
                *(search.trials, dict(search.best)),
            )
        return Outcome(
            {search.kernel: search.best for search in spent if search.seconds < search.first_seconds},
            disturbed=self.busy_in_a_row >= MAX_BUSY or self.busy > self.trusted,
        )

    def _share(self, search: KernelSearch) -> float:
        return search.seconds * self.instances[search]

    def _may_measure(self) -> bool:
        return self.clock() < self.deadline and self.busy_in_a_row < MAX_BUSY

    def _until_trusted(self, attempt: Callable[[], T]) -> T | None:
        while self._may_measure():
            try:
                result = attempt()
            except Busy:
                self.busy, self.busy_in_a_row = self.busy + 1, self.busy_in_a_row + 1
            else:
                self.trusted, self.busy_in_a_row = self.trusted + 1, 0
                return result
        return None

    def _profile(self, tasks: list[Task]) -> None:
        """Time the incumbents, from the one that is estimated to matter most."""
        start = self.clock()
        analyses = {
            t.kernel: Analysis(t.kernel, space_of(t.kernel, self.machine), self.machine) for t in tasks
        }
        for task in sorted(tasks, key=lambda t: -t.instances * analyses[t.kernel].seconds(t.incumbent)):
            if self.clock() - start > PROFILE_SHARE * (self.deadline - start):
                break
            try:
                timed = self._until_trusted(partial(self.measure, task.kernel, [task.incumbent]))
            except Rejected as reason:
                log.debug("not searching a kernel: %s", reason)
                continue
            if timed:
                search = KernelSearch(
                    task.kernel, analyses[task.kernel], task.incumbent, timed[0], self.model
                )
                self.instances[search] = task.instances

    def _take_turn(self, search: KernelSearch) -> None:
        steps = 0
        while self._may_measure() and not search.is_finished and (steps < TURN or search.is_confirming):
            if (candidate := search.propose()) is not None:
                self._until_trusted(partial(search.step, candidate, self.measure))
            steps += 1
