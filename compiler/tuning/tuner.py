"""Finds the schedules that were measured to be best: in the database, or by a search."""

from __future__ import annotations

import time
from contextlib import closing
from typing import TYPE_CHECKING, Protocol

from tilewright.autotune.db.database import Database
from tilewright.options import Options
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.runtime.engine import Engine
from tilewright.tuning.fingerprint import has_real_timings
from tilewright.tuning.location import default_storage
from tilewright.tuning.winners import Winners, finished_search, kernels_of, stored_winners, warning_of_faults

if TYPE_CHECKING:
    from tilewright.autotune.db.journal import Journal


class Tuner(Protocol):
    """Finds a graph's measured schedules, in place of the default database and its search."""

    @property
    def journal(self) -> Journal | None:
        """Where decisions are looked up and searched. Without one they are predicted."""

    def __call__(self, optimised: KernelGraph, engine: Engine, options: Options) -> Winners: ...


class Untuned:
    """The tuner that leaves everything to the cost model."""

    journal = None

    def __call__(self, optimised: KernelGraph, engine: Engine, options: Options) -> Winners:
        return {}


def tuned_schedules(
    optimised: KernelGraph, engine: Engine, options: Options, tuner: Tuner | None = None
) -> Winners:
    """The measured winners of a graph's kernels: from `tuner`, or else from the database or a search."""
    deadline, kernels = time.monotonic() + options.budget - optimised.searched_seconds, kernels_of(optimised)
    if not kernels or not has_real_timings(engine):
        return {}
    if tuner:
        return tuner(optimised, engine, options)
    winners = dict(optimised.schedules)
    is_wanted = options.tune == "search"
    with warning_of_faults(), closing(Database(default_storage())) as database:
        if database.storage.exists:
            winners |= stored_winners(database, optimised, engine, options.library)
            is_wanted = is_wanted and not finished_search(database, kernels, engine, options, winners)
    if not is_wanted:
        return winners

    from tilewright.tuning.search import search_once

    return search_once(optimised, engine, options, deadline, winners)
