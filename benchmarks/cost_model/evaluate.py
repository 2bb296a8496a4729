"""Tests the cost model on the corpus's held-out kernels, after training one on the others alone.

A score is the best time over the chosen schedule's time. The model chooses from a kernel's whole space. Its
choices, its rivals' and the ten best recorded schedules are timed again, in turns. With `--recorded` it chooses
among the recorded schedules, and nothing is timed. `--without-cpu` does so on a CPU that the model has never seen,
and probes it if it is this one.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import pickle
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from collect import hardware_name
from subjects import HELD_OUT
from timing import Compiled, time_all

from tilewright.autotune.trial import Busy
from tilewright.costmodel.model import CostModel, read_model
from tilewright.costmodel.records import Record, replace_file
from tilewright.costmodel.training import examples_of, grouped, kernel_of, read_corpus, train
from tilewright.cpu.engine import CpuEngine
from tilewright.jit.target import host
from tilewright.measure.workload import Workload
from tilewright.passes.lower import space_of
from tilewright.passes.schedule.space import Schedule, Space
from tilewright.tuning.probe import probed_pace

LEAST_RECORDS = 200
SINGLES = 4  # schedules for all kernels alike that are timed, of which the best in hindsight counts
FOLDER = Path("build/cost-model")


@dataclass(frozen=True)
class Case:
    """A held-out kernel at one thread count."""

    records: list[Record]

    def __post_init__(self) -> None:
        self.records.sort(key=lambda record: record.seconds)

    @property
    def example(self) -> Record:
        return self.records[0]

    @property
    def space(self) -> Space:
        return space_of(kernel_of(self.example.kernel), self.example.machine)

    def predicted(self, model: CostModel, schedules: Sequence[Schedule]) -> np.ndarray:
        return model.seconds(
            kernel_of(self.example.kernel), self.example.machine, schedules, self.example.cache
        )


def held_out_cases() -> list[Case]:
    groups = grouped(record for record in read_corpus() if record.source in HELD_OUT)
    return [Case(group) for group in groups if len(group) >= LEAST_RECORDS]


def split_corpus() -> tuple[list[Record], list[Record]]:
    """The training and the held-out records. A machine that has no held-out source gives a fifth of its kernels."""
    corpus, parts = read_corpus(), ([], [])
    complete = {record.hardware for record in corpus if record.source in HELD_OUT}
    for x in corpus:
        is_held_out = (
            x.source in HELD_OUT if x.hardware in complete else zlib.crc32(x.kernel.encode()) % 5 == 0
        )
        parts[is_held_out].append(x)
    return parts


def held_out_model(folder: Path) -> CostModel:
    """A model that has seen no held-out kernel. It is trained once, and kept in the folder."""
    if not (path := folder / "held-out.npz").exists():
        train(examples_of(split_corpus()[0])).save(path)
    return read_model(path)


def report_recorded(model: CostModel, records: Sequence[Record], pace: float = 1) -> None:
    rows = defaultdict(list)
    for group in grouped(records):
        schedules, measured = [x.schedule for x in group], np.array([x.seconds for x in group])
        predicted = pace * Case(group[:1]).predicted(model, schedules)
        ranked = measured[predicted.argsort()]
        # A kernel's first record is the heuristic's.
        scores = measured.min() / np.array([ranked[0], ranked[:5].min(), measured[0]])
        rows[group[0].hardware].append([*scores, np.median(abs(predicted / measured - 1))])
    print("| CPU | cases | the model's first | the best of its first five | the heuristic | error of times |")
    print("|---|---|---|---|---|---|")
    for hardware, own in rows.items():
        scores, error = np.mean(own, axis=0)[:3], np.median(own, axis=0)[3]
        print(f"| {hardware} | {len(own)} | {' | '.join(f'{x:.3f}' for x in scores)} | {error:.1%} |")


def carried(schedule: Schedule, source: Space, target: Space) -> Schedule:
    """The nearest to a schedule in another kernel's space. Axes go by their names."""
    wanted = {**target.default, **schedule}
    if schedule.get("vector", -1) >= 0:
        names, name = [axis.name for axis in target.axes], source.axes[schedule["vector"]].name
        wanted["vector"] = names.index(name) if name in names else -1
    nearest = {
        key: min(values, key=lambda value: abs(value - wanted[key])) for key, values in target.choices.items()
    }
    return nearest if target.is_legal(nearest) else target.default


def single_schedules(cases: Sequence[Case], model: CostModel) -> list[list[Schedule]]:
    """The same few schedules for each case: those winners of other cases that are predicted to do best over all."""
    winners = [(record.schedule, case.space) for case in cases for record in case.records[:3]]
    tables = [[carried(*winner, case.space) for winner in winners] for case in cases]
    seconds = np.array([case.predicted(model, table) for case, table in zip(cases, tables, strict=True)])
    order = np.argsort(-(seconds.min(axis=1, keepdims=True) / seconds).mean(axis=0))
    return [[table[place] for place in order[:SINGLES]] for table in tables]


def contenders(case: Case, model: CostModel, singles: list[Schedule]) -> dict[str, list[Schedule]]:
    example, recorded = case.example, [record.schedule for record in case.records]
    subject = (kernel_of(example.kernel), example.machine, example.cache)
    in_order = [recorded[place] for place in np.argsort(case.predicted(model, recorded))]
    return {
        "top-1": [model.best(*subject)],
        "top-5": model.rank(*subject)[:5],
        "top-1 of the recorded": in_order[:1],
        "top-5 of the recorded": in_order[:5],
        "heuristic": [case.space.default],
        "ten best": recorded[:10],
        **{f"single {number}": [schedule] for number, schedule in enumerate(singles)},
    }


def compiled(example: Record, schedule: Schedule, engine: CpuEngine, folder: Path) -> Compiled:
    path = (
        folder / "code" / f"{zlib.crc32(example.kernel.encode()):x}-{zlib.crc32(repr(schedule).encode()):x}"
    )
    if not path.exists():
        replace_file(path, pickle.dumps(Compiled.of(kernel_of(example.kernel), schedule, engine)))
    return pickle.loads(path.read_bytes())


def scores_of(
    case: Case, chosen: dict[str, list[Schedule]], engine: CpuEngine, folder: Path
) -> dict[str, float]:
    example, kernel = case.example, kernel_of(case.example.kernel)
    schedules = list({repr(x): x for choices in chosen.values() for x in choices}.values())
    loaded = [compiled(example, schedule, engine, folder).load(kernel, engine) for schedule in schedules]
    workload = Workload(kernel, example.cache, engine)
    first, second = (time_all(workload, loaded, example.machine.threads) for _ in range(2))
    scores = {name: min(first) / min(first[schedules.index(x)] for x in xs) for name, xs in chosen.items()}
    return scores | {"ceiling": min(first) / first[np.argmin(second)]}


def report(cases: Sequence[Case], scores: Sequence[dict[str, float]], model: CostModel) -> None:
    columns = defaultdict(list)
    for row in scores:
        for name, score in row.items():
            columns[name].append(score)
    singles = [columns.pop(f"single {number}") for number in range(SINGLES)]
    columns["best single schedule"] = max(singles, key=sum)
    print(
        f"{len({case.example.kernel for case in cases})} kernels, {len(cases)} cases, on {hardware_name()}\n"
    )
    print("| choice | mean score | median | lowest |\n|---|---|---|---|")
    for name, values in columns.items():
        print(f"| {name} | {np.mean(values):.3f} | {np.median(values):.3f} | {min(values):.2f} |")
    errors = [
        abs(case.predicted(model, [x.schedule for x in case.records]) / [x.seconds for x in case.records] - 1)
        for case in cases
    ]
    everywhere, at_the_best = np.median(np.concatenate(errors)), np.median([error[:10] for error in errors])
    print(f"\nMedian error of the predicted time: {everywhere:.1%}, and {at_the_best:.1%} on the ten best")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--prepare", action="store_true", help="only train and compile, which need no idle machine"
    )
    parser.add_argument(
        "--folder", type=Path, default=FOLDER, help="keeps the model, the code and the scores"
    )
    parser.add_argument("--recorded", action="store_true", help="score by the recorded times, on any machine")
    parser.add_argument("--without-cpu", metavar="TEXT", help="hold out the CPUs with this in their name")
    settings = parser.parse_args()
    if name := settings.without_cpu:
        corpus = read_corpus()
        if not (held_out := [x for x in corpus if name in x.hardware]):
            parser.error(f"the corpus has these CPUs: {'; '.join(sorted({x.hardware for x in corpus}))}")
        model = train(examples_of(x for x in corpus if name not in x.hardware))
        model.save(settings.folder / f"without {name}.npz")
        pace = probed_pace(model, CpuEngine(host(), 2)) if name in hardware_name() else 1
        return report_recorded(model, held_out, pace)
    if settings.recorded:
        return report_recorded(held_out_model(settings.folder), split_corpus()[1])
    folder, engine, model = settings.folder, CpuEngine(host(), 2), held_out_model(settings.folder)
    cases = [case for case in held_out_cases() if case.example.hardware == hardware_name()]
    if not cases:
        parser.error(f"the corpus has no held-out kernels for {hardware_name()}: run collect.py first")
    if not (plan := folder / "contenders.json").exists():
        singles = single_schedules(cases, model)
        replace_file(
            plan,
            json.dumps([contenders(case, model, x) for case, x in zip(cases, singles, strict=True)]).encode(),
        )
    scores = []
    for number, (case, chosen) in enumerate(zip(cases, json.loads(plan.read_text()), strict=True)):
        if settings.prepare:
            for schedule in (schedule for schedules in chosen.values() for schedule in schedules):
                compiled(case.example, schedule, engine, folder)
            continue
        path = folder / "scores" / f"{number}.json"
        while not path.exists():
            with contextlib.suppress(Busy):
                replace_file(path, json.dumps(scores_of(case, chosen, engine, folder)).encode())
        scores.append(json.loads(path.read_text()))
    if scores:
        report(cases, scores, model)


if __name__ == "__main__":
    main()
