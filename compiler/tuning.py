"""Finds the schedules that were measured to be best: in the database, or by a search.

Every compile comes through here, so the look-up creates nothing and imports nothing heavy.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache, partial

from tilewright.autotune.database import Database
from tilewright.autotune.recall import signature_of, standing_winner
from tilewright.autotune.storage import DatabaseError
from tilewright.autotune.studies import Entry, digest
from tilewright.cache import Cache
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.measure.location import default_storage
from tilewright.measure.platforms import has_real_timings, platform_of
from tilewright.options import Options
from tilewright.passes.canonical import Instance
from tilewright.passes.pipeline import Optimised
from tilewright.passes.schedule import Schedule
from tilewright.runtime.engine import Engine

Winners = dict[Kernel, Schedule]
Tuner = Callable[[Optimised, Engine, Options], Winners]

log = logging.getLogger("tilewright")
_tuner: ContextVar[Tuner | None] = ContextVar("tuner", default=None)


@contextmanager
def tuning_by(tuner: Tuner) -> Iterator[None]:
    """Graphs that are compiled meanwhile take their schedules from `tuner`."""
    token = _tuner.set(tuner)
    try:
        yield
    finally:
        _tuner.reset(token)


def tuned_schedules(optimised: Optimised, engine: Engine, options: Options) -> Winners:
    deadline, kernels = time.monotonic() + options.budget, kernels_of(optimised)
    if not kernels or not has_real_timings(engine):
        return {}
    if tuner := _tuner.get():
        return tuner(optimised, engine, options)
    winners: Winners = {}
    is_wanted = options.tune == "search"
    with warning_of_faults(), closing(Database(default_storage())) as database:
        if database.storage.exists:
            winners = stored_winners(database, kernels, engine, options.library)
            is_wanted = is_wanted and not database.has_finished(
                run_id(kernels, engine, options), options.budget
            )
    if not is_wanted:
        return winners

    from tilewright.measure.session import search_once

    return search_once(optimised, engine, options, deadline, winners)


def kernels_of(optimised: Optimised) -> list[Kernel]:
    """Those that prepare frozen weights run only once, so they are left out."""
    return list(dict.fromkeys(step.kernel for step in optimised.steps if isinstance(step, Instance)))


def run_id(
    kernels: Iterable[Kernel],
    engine: Engine,
    options: Options,
    sampler: str = "ours",
    trials: int | None = None,
) -> str:
    settings = (options.library, sampler, trials)
    return digest(vars(platform_of(engine)), sorted(map(signature_of, kernels)), *settings)


def stored_winners(
    database: Database, kernels: Iterable[Kernel], engine: Engine, library: bool, sampler: str | None = None
) -> Winners:
    def choose(kernel: Kernel, entries: list[Entry]) -> list[Schedule]:
        winner = standing_winner(entries, kernel, engine.machine, library)
        return [winner.trial.schedule] if winner else []

    platform, winners = platform_of(engine), {}
    for kernel in kernels:
        entries = database.trials_of(signature_of(kernel), platform, only_winners=True)
        if entries := [entry for entry in entries if sampler in (None, entry.study.sampler)]:
            # Whether a schedule is legal takes the kernel's space, which is slow to work out.
            key = ("winner", engine.identity, to_text(kernel), repr((library, [x.trial for x in entries])))
            if found := Cache().remember(key, partial(choose, kernel, entries)):
                winners[kernel] = found[0]
    return winners


def trials_of(kernel: Kernel, engine: Engine) -> list[Entry]:
    """All that were made of it on this platform, oldest first."""
    if has_real_timings(engine):
        with warning_of_faults(), closing(Database(default_storage())) as database:
            return database.trials_of(signature_of(kernel), platform_of(engine))
    return []


@contextmanager
def warning_of_faults() -> Iterator[None]:
    """A database that can't be used ends the block, and not the compile."""
    try:
        yield
    except DatabaseError as error:
        _warn_once(str(error))


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
