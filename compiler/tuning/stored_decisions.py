"""The studies of decisions in the tuning database. Each is of a subprogram, and its schedules are decisions."""

from __future__ import annotations

import dataclasses

from tilewright.autotune.db.database import Database
from tilewright.autotune.db.schema import Entry, Study
from tilewright.costmodel.records import DECISIONS
from tilewright.ir.printer import to_text
from tilewright.options import Options
from tilewright.passes.alternatives import WAYS, from_numbers
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.runtime.engine import Engine
from tilewright.tuning.decide import Verdict
from tilewright.tuning.fingerprint import platform_of
from tilewright.tuning.openings import Opening
from tilewright.tuning.winners import kernels_of, run_id, timed_here


def search_id(rules: KernelGraph, engine: Engine, options: Options) -> str:
    """The name of the search of a graph's decisions, from the graph that the rules propose."""
    allowed = f"{DECISIONS} {options.winograd} {options.strict}"
    return run_id(kernels_of(rules), platform_of(engine), options.library, allowed, None)


def study_of(opening: Opening, engine: Engine, options: Options) -> Study:
    offers = {
        x: own for x, own in opening.start.state.chooser.offers.items() if opening.subprogram.is_central(x)
    }
    return Study(
        platform=platform_of(engine),
        # A study's id follows from this text, and two kernels may have one subprogram.
        kernel=f"# {opening.signature}\n{to_text(opening.start.given.program)}",
        signature=opening.signature,
        family=DECISIONS,
        sizes={},
        choices={str(site): [*map(WAYS[site.kind].index, offer.ways)] for site, offer in offers.items()},
        library=options.library,
        sampler="ours",
        machine=dataclasses.asdict(engine.machine),
        cache={},
        source=f"decisions around {opening.title}",
    )


def stored_verdicts(database: Database, engine: Engine) -> dict[str, Verdict]:
    """The last winner of each subprogram on this device, under any emitter, oldest first."""
    by_signature: dict[str, list[Entry]] = {}
    for entry in timed_here(database.winners_in(DECISIONS), engine):
        by_signature.setdefault(entry.study.signature, []).append(entry)
    return {
        signature: Verdict(from_numbers(last.trial.schedule), True, first.trial.seconds, last.trial.seconds)
        for signature, first, last in ((key, own[0], own[-1]) for key, own in by_signature.items())
    }
