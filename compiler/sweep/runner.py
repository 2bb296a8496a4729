"""Tunes the points of a sweep on this machine, and races each result."""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tilewright.autotune.db.connection import DatabaseError
from tilewright.autotune.db.journal import Journal
from tilewright.autotune.db.schema import Platform, Run, digest
from tilewright.autotune.trial import Stop
from tilewright.backend import compile_module
from tilewright.bench.race import time_in_turns
from tilewright.driver.compile import plan_program
from tilewright.driver.context import CompileContext
from tilewright.driver.engines import engine_for
from tilewright.faults import FallbackWarning
from tilewright.measure.worker import Worker
from tilewright.models import open_model
from tilewright.models.input_specs import parse_dtype
from tilewright.models.model import Model, ModelError
from tilewright.options import Options, parse_options
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.runtime.engine import Engine
from tilewright.support.compare import errors_between
from tilewright.support.cores import most_threads
from tilewright.support.pytrees import map_tensors
from tilewright.sweep.kernels import open_kernel
from tilewright.sweep.spec import Point
from tilewright.tuning.fingerprint import has_real_timings, platform_of
from tilewright.tuning.search import GraphSearch, Session
from tilewright.tuning.tuner import Tuner, Untuned
from tilewright.tuning.winners import Winners, finished_search, kernels_of, stored_winners

RACE_SECONDS = 1
RETRY_SECONDS = 0.2  # before looking again at a point that another machine has claimed


@dataclass(frozen=True)
class Outcome:
    """A point's result. `status` is "tuned", "stored" for one from an earlier sweep, "unfinished" or "failed"."""

    status: str
    hardware: str = ""
    threads: int | None = None
    trials: int = 0
    eager_seconds: float | None = None
    predicted_seconds: float | None = None
    seconds: float | None = None
    error: float | None = None
    message: str = ""


def sweep_here(points: Sequence[Point], journal: Journal) -> Generator[tuple[Point, Outcome]]:
    """Runs the points on this machine, and yields each with its outcome."""
    waiting = deque(points)
    with closing(SweepRunner(journal)) as runner:
        while waiting:
            if outcome := runner.run(point := waiting.popleft()):
                yield point, outcome
            else:
                waiting.append(point)


class SweepRunner:
    """Runs points, one at a time."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._worker, self._threads = journal, Worker(), torch.get_num_threads()

    def close(self) -> None:
        self._worker.close()
        torch.set_num_threads(self._threads)

    def hardware(self, device: str) -> str:
        return platform_of(_engine(device, Options())).hardware

    def run(self, point: Point) -> Outcome | None:
        """The point's outcome, or None while a machine like this one is at it. Only a database fault is raised."""
        torch.set_num_threads(min(point.threads or self._threads, most_threads()))
        try:
            options = parse_options({"tune": "search", **point.options})
            platform = platform_of(_engine(point.device, options))
            key = digest(vars(platform), vars(dataclasses.replace(point, location=None, threads=None)))
            if not self._journal.claim(key):
                time.sleep(RETRY_SECONDS)
                return None
            try:
                return self._resume(point, options, platform, key)
            finally:
                self._journal.release(key)
        except DatabaseError:
            raise
        except Exception as error:
            cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
            return Outcome("failed", message=str(cause).strip() or type(cause).__name__)

    def _resume(self, point: Point, options: Options, platform: Platform, key: str) -> Outcome:
        if run := self._journal.finished(key):
            names = {field.name for field in dataclasses.fields(Outcome)} & run.details.keys()
            return dataclasses.replace(Outcome(**{x: run.details[x] for x in names}), status="stored")
        self._worker.start()
        tuner = _Tuner(Session(self._worker, self._journal, point.sampler, point.trials))
        torch._dynamo.reset()
        with torch.no_grad():
            figures = _race(point, options, tuner)
        is_inherited = tuner.emitters and platform.emitter not in tuner.emitters
        status = "unfinished" if tuner.stopped else "stored" if is_inherited else "tuned"
        message = str(tuner.stopped or "")
        outcome = Outcome(status, platform.hardware, platform.threads, tuner.trials, *figures, message)
        if not tuner.stopped:
            run = Run(key, platform.hardware, platform.emitter, options.budget, vars(outcome))
            self._journal.add(runs=[run])
        return outcome


class _Tuner:
    """Searches each graph with what an earlier sweep has left of its budget."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # Samplers and counts of trials are compared on the same kernels, so they leave decisions to the model.
        self.journal = session.journal if session.sampler == "ours" and session.trials is None else None
        self.trials = 0
        self.emitters: set[str] = set()  # under which the graphs were searched
        # Raised during a compile, it would count as the compiler's fault.
        self.stopped: Stop | DatabaseError | None = None

    def __call__(self, optimised: KernelGraph, engine: Engine, options: Options) -> Winners:
        try:
            return self._search(optimised, engine, options)
        except DatabaseError as error:
            self.stopped = error
            return {}

    def _search(self, optimised: KernelGraph, engine: Engine, options: Options) -> Winners:
        session, journal, kernels = self._session, self._session.journal, kernels_of(optimised)
        assert journal
        # A plain sampler is judged by what it finds itself.
        sampler = None if session.sampler == "ours" else session.sampler
        known = optimised.schedules | stored_winners(journal, optimised, engine, options.library, sampler)
        search = GraphSearch(optimised, engine, options, session, known)
        finished = finished_search(journal, kernels, engine, options, known, session.sampler, session.trials)
        self.emitters.add((finished or platform_of(engine)).emitter)
        try:
            session.worker.wait()  # even with nothing to search, or its start would disturb the race
            if options.tune == "search" and not finished:
                search.run(
                    time.monotonic()
                    + options.budget
                    - optimised.searched_seconds
                    - sum(journal.costs(search.id))
                )
        except Stop as reason:
            self.stopped = reason
        journal.publish()
        self.trials += len(journal.costs(finished.id if finished else search.id))
        return search.winners


def _engine(device: str, options: Options) -> Engine:
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"target {options.target!r} needs a GPU, and this machine has none")
    engine = engine_for(torch.device(device), options.target)
    if not (engine and has_real_timings(engine)):
        raise ValueError(f"target {options.target!r} can't be timed on this machine")
    return engine


def _race(point: Point, options: Options, tuner: _Tuner) -> tuple[float, float, float, float]:
    """The seconds in eager, with predicted schedules and with tuned ones, and the error of those."""
    model = _open(point, point.dtype)
    # Eager in 16 bits is no nearer to the truth than we are.
    exact = _open(point, "f32") if point.dtype in ("bf16", "f16") else model
    want = _bound(exact.module, exact, point)()
    predicted, _ = _compiled(model, point, options, Untuned())
    tuned, got = _compiled(model, point, options, tuner)
    if isinstance(tuner.stopped, DatabaseError):
        raise tuner.stopped
    if exact is not model:
        got = map_tensors(got, lambda x: x.float() if x.is_floating_point() else x)
    error = max(errors_between(got, want).values(), default=0)
    contenders = {"eager": _bound(model.module, model, point), "predicted": predicted, "tuned": tuned}
    eager, before, after = (timing.seconds for timing in time_in_turns(contenders, RACE_SECONDS).values())
    return eager, before, after, error


def _open(point: Point, dtype: str | None) -> Model:
    if point.location:
        model = open_model(point.location, point.inputs, point.shape, dtype)
        if model.is_quantised:
            raise ModelError(
                f"{point.location} is quantised already. Tune it with `tilewright compile --tune search`"
            )
    else:
        model = open_kernel(point.name, point.shape).converted(parse_dtype(dtype or "f32"))
    if isinstance(model.module, torch.nn.Module):
        model.module.to(point.device)
    return model


def _bound(function: Callable[..., Any], model: Model, point: Point) -> Callable[[], Any]:
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(point.device), model.example())
    return partial(function, *args, **kwargs)


def _compiled(model: Model, point: Point, options: Options, tuner: Tuner) -> tuple[Callable[[], Any], Any]:
    """The call, and its first result."""
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        if model.program:
            # The one plan that was tuned must run, whatever range the point's sizes are in.
            context = CompileContext(_engine(point.device, options), options, tuner=tuner)
            run = context.engine.load_plan(plan_program(model.program, context).first)
            call = _bound(partial(_call_program, run), model, point)
        else:
            backend = partial(compile_module, options=options, tuner=tuner)
            call = _bound(torch.compile(model.module, backend=backend, dynamic=point.dynamic), model, point)
        return call, call()


def _call_program(run: Callable[[list[Any]], list[Any]], *inputs: Any) -> Any:
    outputs = run(list(inputs))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
