"""Looks up a kernel's winner, and a graph's finished search, in the database.

Every compile comes through here, so the look-up creates nothing and imports nothing heavy.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, partial

from tilewright.autotune.db.connection import DatabaseError
from tilewright.autotune.db.database import Database
from tilewright.autotune.db.schema import Entry, Platform, Run, Study, digest
from tilewright.autotune.warm_start import (
    family_of,
    outline_of,
    signature_of,
    sizes_of,
    standing_winner,
    was_timed_on,
)
from tilewright.ir.index import Symbol
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.options import Options
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.schedule.precision import kernel_machines
from tilewright.passes.schedule.space import Schedule
from tilewright.runtime.engine import Engine
from tilewright.support.cache import Cache
from tilewright.tuning.fingerprint import has_real_timings, is_current, platform_of
from tilewright.tuning.location import default_storage

Winners = dict[Kernel, Schedule]

log = logging.getLogger("tilewright")


def kernels_of(optimised: KernelGraph) -> list[Kernel]:
    """A graph's distinct kernels, without those that run only once to prepare frozen weights."""
    return list(dict.fromkeys(step.kernel for step in optimised.calls))


def run_id(
    kernels: Iterable[Kernel], platform: Platform, library: bool, sampler: str, trials: int | None
) -> str:
    """The name of a graph's search. It is stored, so its recipe never changes."""
    return digest(vars(platform), sorted(map(signature_of, kernels)), library, sampler, trials)


def finished_search(
    database: Database,
    kernels: Sequence[Kernel],
    engine: Engine,
    options: Options,
    winners: Winners,
    sampler: str = "ours",
    trials: int | None = None,
) -> Run | None:
    """A search of the graph that had at least this budget. Another release's counts while its winners do."""
    stored = {kernel: decisive_trials(database, kernel, engine) for kernel in kernels}
    platforms = {platform_of(engine): None}
    if all(kernel in winners for kernel in kernels if any(x.trial.won for x in stored[kernel])):
        others = (entry.study.platform for entries in stored.values() for entry in entries)
        platforms |= dict.fromkeys(x for x in others if not is_current(x.emitter))
    runs = (database.finished(run_id(kernels, x, options.library, sampler, trials)) for x in platforms)
    return next((run for run in runs if run and run.budget >= options.budget), None)


def stored_winners(
    database: Database, graph: KernelGraph, engine: Engine, library: bool, sampler: str | None = None
) -> Winners:
    """The best measured schedule of each kernel that has one in the database."""

    def choose(kernel: Kernel, entries: list[Entry]) -> list[Schedule]:
        winner = standing_winner(entries, kernel, machines[kernel], platform, library)
        return [winner.trial.schedule] if winner else []

    platform, winners = platform_of(engine), {}
    machines = kernel_machines(graph.instances, engine.machine)
    for kernel in kernels_of(graph):
        entries = decisive_trials(database, kernel, engine)
        if entries := [entry for entry in entries if sampler in (None, entry.study.sampler)]:
            # Whether a schedule is legal takes the kernel's space, which is slow to work out.
            facts = (platform, library, machines[kernel].tf32, [(x.id, x.trial) for x in entries])
            key = ("winner", engine.identity, to_text(kernel), repr(facts))
            if found := Cache().remember(key, partial(choose, kernel, entries)):
                winners[kernel] = found[0]
    return winners


def decisive_trials(database: Database, kernel: Kernel, engine: Engine) -> list[Entry]:
    """A kernel's winners and failures on this device, under any emitter, oldest first."""
    if own := timed_here(database.trials_of(signature_of(kernel), only_decisive=True), engine):
        return own
    relatives = timed_here(database.winners_in(family_of(kernel, engine.machine)), engine)
    studies = {entry.study.id: entry.study for entry in relatives}
    same = {key for key, study in studies.items() if _is_earlier_form(study, kernel)}
    return [entry for entry in relatives if entry.study.id in same]


def timed_here(entries: Iterable[Entry], engine: Engine) -> list[Entry]:
    """The entries that were timed on this engine's device."""
    platform = platform_of(engine)
    return [entry for entry in entries if was_timed_on(entry.study, platform, engine.machine)]


def _is_earlier_form(study: Study, kernel: Kernel) -> bool:
    """Whether a study is of this kernel, as another release printed it or arranged its arithmetic."""
    if study.sizes != sizes_of(kernel) and not any(isinstance(node, Symbol) for node in kernel.nodes):
        return False
    signature, outline = Cache().remember(("digests", study.kernel), partial(_digests, study.kernel))
    is_older = not is_current(study.platform.emitter)
    return signature == signature_of(kernel) or (is_older and outline == outline_of(kernel))


def _digests(text: str) -> tuple[str, str]:
    """The signature and the outline of a stored kernel. They are empty if the text is no kernel."""
    from tilewright.ir.parser import parse

    with suppress(ValueError):
        if isinstance(kernel := parse(text), Kernel):
            return signature_of(kernel), outline_of(kernel)
    return "", ""


def trials_of(kernel: Kernel, engine: Engine) -> list[Entry]:
    """All the trials of a kernel on this device, oldest first."""
    if has_real_timings(engine):
        with warning_of_faults(), closing(Database(default_storage())) as database:
            return timed_here(database.trials_of(signature_of(kernel)), engine)
    return []


@contextmanager
def warning_of_faults() -> Iterator[None]:
    """Turns a fault of the database into a warning, which ends the block and not the compile."""
    try:
        yield
    except DatabaseError as error:
        _warn_once(str(error))


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
