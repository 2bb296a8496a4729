"""Chooses the schedules that are to replace the defaults: from the cache, or by a search."""

from __future__ import annotations

import logging
import time
from collections import Counter

from tilewright.cache import Cache
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.options import Options
from tilewright.passes.canonical import Instance
from tilewright.passes.pipeline import Optimised
from tilewright.passes.schedule import Schedule
from tilewright.passes.scheduling import space_of
from tilewright.runtime.engine import Engine

log = logging.getLogger("tilewright")


def tuned_schedules(optimised: Optimised, engine: Engine, options: Options) -> dict[Kernel, Schedule]:
    """Kernels that prepare frozen weights run only once, so they are left out."""
    deadline, cache = time.monotonic() + options.budget, Cache()
    instances = [step for step in optimised.steps if isinstance(step, Instance)]
    texts = {kernel: to_text(kernel) for kernel in dict.fromkeys(x.kernel for x in instances)}
    keys = {kernel: ("winner", engine.identity, text) for kernel, text in texts.items()}
    winners = {kernel: found for kernel, key in keys.items() if (found := cache.lookup(key))}
    if options.tune != "search" or not instances or not _has_real_timings(engine):
        return winners

    # A larger budget than any before it takes the search up again, from the winners so far.
    searched = ("searched", engine.identity, *texts.values())
    if options.budget <= (cache.lookup(searched) or 0):
        return winners

    from tilewright.autotune.graph_search import Task, search_graph
    from tilewright.measure.bench import Bench

    tasks = [
        Task(kernel, count, winners.get(kernel) or space_of(kernel, engine.machine).default)
        for kernel, count in Counter(instance.kernel for instance in instances).items()
    ]
    outcome = search_graph(tasks, engine.machine, Bench(instances, engine), deadline)
    for kernel, schedule in outcome.winners.items():
        cache.store(keys[kernel], dict(schedule))
    if outcome.disturbed:
        log.warning("the machine was too busy to time kernels, so the next process will search again")
    else:
        cache.store(searched, options.budget)
    return winners | dict(outcome.winners)


def _has_real_timings(engine: Engine) -> bool:
    """An interpreter's timings say nothing about a GPU."""
    return engine.runs_here and engine.machine.is_gpu == (engine.device.type == "cuda")
