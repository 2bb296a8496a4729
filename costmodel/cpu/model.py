"""Ranks a CPU's schedules by an analytic estimate that two forests correct."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.costmodel.cpu.candidates import Candidates, columns_of, hedged
from tilewright.costmodel.cpu.features import Description
from tilewright.costmodel.cpu.kernel_summary import summary_of
from tilewright.costmodel.cpu.prices import Prices
from tilewright.costmodel.forest import Forest
from tilewright.costmodel.records import CacheState
from tilewright.ir.program import Kernel
from tilewright.passes.analysis.work import bytes_moved, flops
from tilewright.passes.lower import space_of
from tilewright.passes.schedule.size_buckets import with_hints
from tilewright.passes.schedule.space import Schedule, Space
from tilewright.passes.target.machine import Machine

LEAST_WORK = 300_000  # operations and bytes. A smaller kernel takes a few microseconds under any schedule.
# For each generation of the search over predictions: its parents, their children, and the changes in each child.
GENERATIONS = ((1, 200, 2.5), (8, 120, 2.0), (4, 80, 1.5))
RANKED = 256
OTHER_SIZES = (0.37, 2.3)  # times a symbol's hint
# How much faster than the default a schedule must be predicted to be, to replace it.
MARGIN = 1.06
# The best of hundreds of predictions is too hopeful, and more so for each choice that differs from the default.
DOUBT_PER_CHANGE, DOUBT_OF_OTHER_VECTORS = 0.002, 0.03
DOUBT_OF_TREES = 0.25  # the share of a gain that is left out where the analytic estimate does not see it


@dataclass(frozen=True)
class CpuModel:
    """Ranks and times a CPU's schedules. Its forests correct the logarithm of an estimate made with its prices."""

    prices: Prices
    ranking: Forest  # of one schedule against another
    level: Forest  # of all a kernel's schedules alike

    def log_seconds(
        self, kernel: Kernel, machine: Machine, schedules: Sequence[Schedule], cache: CacheState
    ) -> np.ndarray:
        space = space_of(kernel, machine)
        choices = columns_of(space, [space.default, *schedules])
        description = Description(summary_of(kernel, machine, cache), choices, self.prices)
        # A kernel with no knobs has one schedule, however often it is asked for.
        logarithms = np.broadcast_to(self._logarithms(description), 1 + len(schedules))
        return logarithms[1:] + self.level.predict(description.of_first())

    def rank(self, kernel: Kernel, machine: Machine, cache: CacheState) -> list[Schedule]:
        candidates, rows, costs = self._climb(kernel, machine, cache, space_of(kernel, machine))
        return list(itertools.islice(candidates.legal(rows[hedged(rows, costs)]), RANKED))

    def best(self, kernel: Kernel, machine: Machine, cache: CacheState) -> Schedule:
        space = space_of(kernel, machine)
        if flops(kernel) + bytes_moved(kernel) < LEAST_WORK or not (known := self._known_part(space)):
            return space.default
        candidates, rows, _ = self._climb(kernel, machine, cache, known, gives_up=True)
        better = itertools.takewhile(lambda x: x != space.default, candidates.legal(rows))
        finalists = [*better, space.default]
        # The schedule will serve a whole range of sizes, so it must not lose at the others.
        for factor in OTHER_SIZES if len(finalists) > 1 and kernel.symbols else ():
            other = _resized(kernel, factor)
            seconds = np.exp(self.log_seconds(other, machine, finalists, cache))
            finalists = list(itertools.compress(finalists, seconds <= seconds[-1]))
        return finalists[0]

    def _logarithms(self, description: Description) -> np.ndarray:
        corrections = self.ranking.predict(description.columns())
        return np.log(description.seconds) + corrections - corrections[0]

    def _known_part(self, space: Space) -> Space | None:
        """The space with only the default value for each knob that no training record had.

        None if such a knob has no other value: it then marks a kind of kernel that the model has never seen.
        """
        unknown = set(space.features) - set(self.ranking.names)
        if any(len(space.choices[knob]) == 1 for knob in unknown):
            return None
        return replace(space, choices={**space.choices, **{knob: (space.default[knob],) for knob in unknown}})

    def _climb(
        self, kernel: Kernel, machine: Machine, cache: CacheState, space: Space, gives_up: bool = False
    ) -> tuple[Candidates, np.ndarray, np.ndarray]:
        """Schedules found by mutating the default, as rows, and their costs. The least cost comes first.

        If it `gives_up`, it stops at a generation in which none comes near to replacing the default.
        """
        candidates = Candidates(space, machine)
        rows = default = candidates.rows([space.default])
        costs = -np.log([MARGIN])
        for parents, children, changes in GENERATIONS:
            new = candidates.unseen(candidates.mutated(rows[:parents], children, changes))
            choices = candidates.columns(np.vstack([default, new]))
            cost = self._costs(Description(summary_of(kernel, machine, cache), choices, self.prices))[1:]
            rows, costs = np.vstack([rows, new]), np.append(costs, cost)
            # Schedules with one prediction nearly always make the same code.
            costs, distinct = np.unique(costs, return_index=True)
            rows = rows[distinct]
            if gives_up and not (cost < 0).any():
                break
        return candidates, rows, costs

    def _costs(self, description: Description) -> np.ndarray:
        """The logarithm of each schedule's time over the default's, with an allowance for being wrong."""
        learnt, analytic = (x - x[0] for x in (self._logarithms(description), np.log(description.seconds)))
        return (
            learnt
            + DOUBT_OF_TREES * np.maximum(analytic - learnt, 0)
            + DOUBT_PER_CHANGE * description.changes()
            + DOUBT_OF_OTHER_VECTORS * ~description.keeps_vectors()
        )


def _resized(kernel: Kernel, factor: float) -> Kernel:
    return with_hints(kernel, lambda hint: max(hint * factor, 1))
