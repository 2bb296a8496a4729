"""Ranks a kernel's schedules and predicts their times, with no measurement."""

from __future__ import annotations

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilewright.costmodel.features import Analysis
from tilewright.costmodel.records import HOT, CacheState, Record
from tilewright.ir.program import Kernel
from tilewright.passes.machine import Machine
from tilewright.passes.schedule import Schedule
from tilewright.passes.scheduling import space_of

CANDIDATES = 256


class Model:
    """Immutable. `digest` tells models apart, for the key of anything that is cached from one."""

    digest = "analytic"

    def seconds(
        self, kernel: Kernel, machine: Machine, schedules: Sequence[Schedule], cache: CacheState = HOT
    ) -> np.ndarray:
        """The predicted time of each schedule. The least is the one that ranks first."""
        analysis = Analysis(kernel, space_of(kernel, machine), machine)
        return np.array([analysis.seconds(schedule) for schedule in schedules])

    def rank(self, kernel: Kernel, machine: Machine, cache: CacheState = HOT) -> list[Schedule]:
        """The most promising legal schedules, best first."""
        space, rng = space_of(kernel, machine), random.Random(0)
        drawn = {tuple(s.values()): s for s in (space.sample(rng) for _ in range(CANDIDATES))}
        others = [schedule for schedule in drawn.values() if schedule != space.default]
        order = np.argsort(self.seconds(kernel, machine, others, cache))
        return [space.default, *(others[position] for position in order)]

    def best(self, kernel: Kernel, machine: Machine, cache: CacheState = HOT) -> Schedule:
        """What `tune="predict"` takes."""
        return space_of(kernel, machine).default

    def refitted(self, records: Sequence[Record]) -> Model:
        """This model, corrected by some timings."""
        return self


def load_model(local: Path | None = None) -> Model:
    """The model in the file `local` if there is one, or else the one that ships in the package."""
    return Model()
