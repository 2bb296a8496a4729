"""Settles a program's alternatives: from the database, by prediction, or by a search."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from tilewright.autotune.db.database import Database
from tilewright.autotune.task_scheduler import RetryPolicy
from tilewright.driver.context import CompileContext
from tilewright.driver.planning import plan_kernels
from tilewright.ir.printer import to_text
from tilewright.passes.analysis.work import bytes_moved, flops
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.plan.plan import Plan
from tilewright.support.cache import Cache
from tilewright.tuning.decide import Verdict, Verdicts, decide, decided_graph
from tilewright.tuning.fingerprint import has_real_timings
from tilewright.tuning.location import default_storage
from tilewright.tuning.predict import cost_model, stays_in_library
from tilewright.tuning.stored_decisions import search_id, stored_verdicts
from tilewright.tuning.tuner import Untuned
from tilewright.tuning.variants import Variant
from tilewright.tuning.winners import Winners, finished_search, kernels_of, stored_winners, warning_of_faults

LEAST_WORK = 2_000_000  # operations and bytes. A graph with less takes about as long as a call of it does.
LEAST_BUDGET = 2  # seconds, for a search
SHARE = 0.6  # of the budget. The rest is for schedules alone.


def decided(rules: Variant, context: CompileContext, key: Sequence[str]) -> KernelGraph:
    """The best form of the graph that the rules propose. `key` names that graph in the cache."""
    engine, options, graph = context.engine, context.options, rules.graph
    if sum(flops(x) * n + bytes_moved(x) * n for x, n in rules.counts.items()) < LEAST_WORK:
        return graph
    measured: dict[str, Verdict] = {}
    tuned: Winners = {}
    may_search = has_real_timings(engine) and not (context.tuner and context.tuner.journal is None)
    is_wanted = may_search and options.tune == "search" and options.budget >= LEAST_BUDGET
    if may_search:
        with warning_of_faults(), _database(context) as database:
            if database.storage.exists:
                measured = stored_verdicts(database, engine)
                tuned = stored_winners(database, graph, engine, options.library)
                is_wanted = is_wanted and not _was_searched(database, graph, context, tuned)

    def predicted() -> Verdicts:
        # The cost model has no times for a library's kernels.
        in_library = (x for x in rules.counts if stays_in_library(x, engine.machine, options))
        return decide(rules, measured, {*tuned, *in_library})

    if is_wanted:
        return _searched(rules, context, predicted(), tuned)
    key = ("decided", *key, cost_model().digest, repr(measured), *map(to_text, tuned))
    return Cache().remember(key, lambda: decided_graph(rules, predicted()))


def _was_searched(database: Database, graph: KernelGraph, context: CompileContext, tuned: Winners) -> bool:
    engine, options = context.engine, context.options
    run = database.finished(search_id(graph, engine, options))
    # The first release searched only schedules, and an upgrade repeats no search.
    run = run or finished_search(database, kernels_of(graph), engine, options, tuned)
    return run is not None and run.budget >= options.budget


@contextmanager
def _database(context: CompileContext) -> Iterator[Database]:
    if context.tuner and context.tuner.journal:
        yield context.tuner.journal
    else:
        with closing(Database(default_storage())) as database:
            yield database


def _searched(rules: Variant, context: CompileContext, known: Verdicts, tuned: Winners) -> KernelGraph:
    from tilewright.autotune.db.journal import Journal
    from tilewright.tuning.decision_search import GraphDecisionSearch
    from tilewright.tuning.subprogram_search import VariantRunner

    def plan(graph: KernelGraph, given: Winners) -> Plan:
        return plan_kernels(graph, replace(context, tuner=Untuned()), given)

    start = time.monotonic()
    deadline, values = start + SHARE * context.options.budget, context.sample.inputs if context.sample else ()
    real = {x.name: value for x, value in zip(rules.given.program.inputs, values, strict=False)}
    runner = VariantRunner(context.engine, context.options, plan, real, RetryPolicy(deadline), tuned)
    with ExitStack() as stack:
        journal = context.tuner.journal if context.tuner else None
        with warning_of_faults():
            journal = journal or stack.enter_context(closing(Journal(default_storage())))
        verdicts, schedules = GraphDecisionSearch(rules, runner, journal).run(known, deadline)
    graph = decided_graph(rules, verdicts)
    return replace(graph, schedules=schedules, searched_seconds=time.monotonic() - start)
