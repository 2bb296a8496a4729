"""Searches a graph: joins the tuner to the cost model, the worker and the database."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial

from tilewright.autotune.graph_search import Patience, Task, take_turns
from tilewright.autotune.guide import ModelGuide
from tilewright.autotune.journal import Journal
from tilewright.autotune.measure import State, Stop, Trial
from tilewright.autotune.recall import family_of, nearest_winners, signature_of, sizes_of, standing_winner
from tilewright.autotune.storage import DatabaseError
from tilewright.autotune.studies import Entry, Run, Study
from tilewright.autotune.terrain import Terrain
from tilewright.costmodel.records import CacheState, cache_states
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.measure.location import default_storage
from tilewright.measure.platforms import platform_of
from tilewright.measure.worker import Worker, job_for
from tilewright.options import Options
from tilewright.passes.canonical import Instance
from tilewright.passes.pipeline import Optimised
from tilewright.passes.ranges import for_range, ranges_of
from tilewright.passes.schedule import Schedule
from tilewright.passes.scheduling import space_of
from tilewright.passes.vendor import VENDOR, has_vendor
from tilewright.planning import cost_model, predicted_schedule
from tilewright.runtime.engine import Engine
from tilewright.tuning import Winners, kernels_of, run_id, warn_once

LEAST_BUDGET = 1  # seconds; no worker starts in less
DASHBOARD_SECONDS = 2  # with less left, Optuna's storage is not opened
CLOSING_SECONDS = 0.3
PATIENCE, PATIENCE_PER_SECOND = 24, 0.5  # trials with no new winner, at least and for each second of budget
OTHER_RANGES = 0.4  # their weight together, against 1 for the example's range of sizes

log = logging.getLogger("tilewright")


@dataclass(frozen=True)
class Session:
    """What the searches of a sweep share. Without a journal, nothing is stored."""

    worker: Worker
    journal: Journal | None
    sampler: str = "ours"
    trials: int | None = None  # for each kernel, in place of patience


def search_once(optimised: Optimised, engine: Engine, options: Options, deadline: float) -> Winners:
    """Whatever goes wrong with the worker or the database, the compile goes on with what has been found."""
    if options.budget < LEAST_BUDGET:
        log.warning("a budget under %g s is too short to start measuring", LEAST_BUDGET)
        return {}
    with ExitStack() as stack:
        try:
            journal = stack.enter_context(closing(Journal(default_storage())))
        except DatabaseError as error:
            warn_once(str(error))
            journal = None
        session = Session(stack.enter_context(closing(Worker())), journal)
        search = GraphSearch(
            optimised, engine, options, session, run_id(kernels_of(optimised), engine, options)
        )
        try:
            search.run(deadline - CLOSING_SECONDS)
        except (Stop, DatabaseError) as reason:
            log.warning("the search ended early, and the next process will take it up: %s", reason)
        return search.winners


@dataclass
class _Subject:
    kernel: Kernel
    cache: CacheState
    source: str
    search: GraphSearch

    @cached_property
    def study(self) -> Study:
        kernel, search, machine = self.kernel, self.search, self.search.engine.machine
        return Study(
            platform=search.platform,
            kernel=to_text(kernel),
            signature=signature_of(kernel),
            family=family_of(kernel, machine),
            sizes=sizes_of(kernel),
            choices=space_of(kernel, machine).choices,
            library=search.options.library and has_vendor(kernel),
            sampler=search.session.sampler,
            machine=dataclasses.asdict(machine),
            cache=dataclasses.asdict(self.cache),
            source=self.source,
        )


class GraphSearch:
    def __init__(
        self, optimised: Optimised, engine: Engine, options: Options, session: Session, run: str
    ) -> None:
        self.engine, self.options, self.session = engine, options, session
        self.platform = platform_of(engine)
        self.winners: Winners = {}
        self._optimised, self._run = optimised, run

    def run(self, deadline: float) -> None:
        """Raises `Stop` if it could not do what the budget allowed."""
        session, patience = self.session, Patience(deadline)
        session.worker.start()
        tasks = [
            Task(subject, weight, seconds, self._trials(subject, patience, deadline))
            for subject, weight, seconds in self._subjects(deadline)
        ]
        self._publish(deadline)
        for subject, trial, cost in take_turns(tasks, deadline):
            self._record(subject, trial, cost)
        patience.insist_on_calm()
        if session.journal and self.winners:
            platform = self.platform
            session.journal.add(
                runs=[Run(self._run, platform.hardware, platform.emitter, self.options.budget)]
            )

    def _publish(self, deadline: float) -> None:
        if self.session.journal and deadline - time.monotonic() > DASHBOARD_SECONDS:
            self.session.journal.publish()

    def _subjects(self, deadline: float) -> Iterator[tuple[_Subject, float, float]]:
        """With each one's weight and predicted seconds. The example's range of sizes comes first."""
        first, *others = ranges_of(self._optimised).diagonal()
        seen: set[Kernel] = set()
        whole = 0.0
        for key in (first, *others):
            graph = self._optimised if key == first else for_range(self._optimised, key)
            found = list(itertools.takewhile(lambda _: time.monotonic() < deadline, self._subjects_of(graph)))
            total = sum(count * seconds for _, count, seconds in found)
            whole = whole or total
            for subject, count, seconds in found:
                if subject.kernel not in seen:
                    seen.add(subject.kernel)
                    yield (
                        subject,
                        count * (1 if key == first else OTHER_RANGES / len(others) * whole / total),
                        seconds,
                    )

    def _subjects_of(self, graph: Optimised) -> Iterator[tuple[_Subject, int, float]]:
        instances = [step for step in graph.steps if isinstance(step, Instance)]
        machine, states = self.engine.machine, cache_states(instances)
        examples = {instance.kernel: instance for instance in instances}
        for kernel, count in Counter(instance.kernel for instance in instances).items():
            (seconds,) = cost_model().seconds(
                kernel, machine, [space_of(kernel, machine).default], states[kernel]
            )
            ops = dict.fromkeys(
                x.op.removeprefix("aten.").partition(".")[0] for x in examples[kernel].origins
            )
            yield _Subject(kernel, states[kernel], "+".join(list(ops)[:4]) or "kernel", self), count, seconds

    def _trials(self, subject: _Subject, patience: Patience, deadline: float) -> Iterator[Trial]:
        from tilewright.autotune.kernel_search import KernelSearch

        kernel, study, session, engine = subject.kernel, subject.study, self.session, self.engine
        job = job_for(kernel, subject.cache, engine)
        measure = partial(session.worker.measure, job, deadline, partial(self._publish, deadline))
        history = [entry.trial for entry in session.journal.history(study.id)] if session.journal else []
        left = None if session.trials is None else max(session.trials - len(history), 0)
        first = predicted_schedule(kernel, engine.machine, self.options, subject.cache)
        seeds: list[Schedule] = []
        if session.sampler == "ours":
            standing, seeds = self._recall(subject)
            if standing:
                first, seeds = standing.trial.schedule, [first, *seeds]
                if standing.study.kernel == study.kernel and standing.trial not in history:
                    history.append(standing.trial)
        search = KernelSearch(
            space_of(kernel, engine.machine),
            ModelGuide(cost_model(), kernel, engine.machine, subject.cache),
            partial(patience, measure),
            session.sampler,
            patience=math.inf if session.trials else max(PATIENCE, PATIENCE_PER_SECOND * self.options.budget),
            history=history,
            seeds=[*seeds, *([VENDOR] if study.library else [])],
        )
        if search.best is not None:
            self.winners[kernel] = search.best
        yield from itertools.islice(search.trials(first), left)

    def _recall(self, subject: _Subject) -> tuple[Entry | None, list[Schedule]]:
        """The winner that `predict` takes now, and the winners of near shapes, moved into this space."""
        if not (journal := self.session.journal):
            return None, []
        kernel, study, machine = subject.kernel, subject.study, self.engine.machine
        winners = journal.trials_of(study.signature, study.platform, only_winners=True)
        terrain = Terrain(space_of(kernel, machine), seed=0)
        near = nearest_winners(journal.winners_in(study.family), study)
        points = (terrain.open_near(terrain.point(entry.trial.schedule)) for entry in near)
        seeds = [terrain.schedule(point) for point in points if point is not None]
        return standing_winner(winners, kernel, machine, self.options.library), seeds

    def _record(self, subject: _Subject, trial: Trial, cost: float) -> None:
        title = subject.study.title
        if trial.won:
            self.winners[subject.kernel] = trial.schedule
            log.info("%s: %.1f us with %s", title, trial.seconds * 1e6, dict(trial.schedule))
        elif trial.note:
            level = logging.WARNING if trial.state is State.WRONG else logging.DEBUG
            log.log(level, "%s: skipped the schedule %s: %s", title, dict(trial.schedule), trial.note)
        if self.session.journal and trial.state is not State.NOISY:
            self.session.journal.record(Entry(subject.study, trial, self._run, cost))
