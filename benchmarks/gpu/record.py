"""Checks and times one kernel under many schedules, as the tuner would. `day.py timings` runs all the kernels.

It adds the times to timings.csv, which `tilewright train` reads, and what each compile used to compiles.xz.
"""

from __future__ import annotations

import argparse
import csv
import io
import itertools
import json
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rehearsal
import torch
from corpus import compiled_record, draw
from plans import graphs_of
from problems import PROBLEMS, Problem
from reporting import alone, attempt, report

from tilewright.costmodel.gpu import model as gpu_model
from tilewright.costmodel.gpu.records import Compiled, read_compiled, write_compiled
from tilewright.costmodel.gpu.reference_kernels import problem_of
from tilewright.costmodel.records import HOT
from tilewright.ir.program import Kernel
from tilewright.measure.workload import Loaded, Workload
from tilewright.passes.analysis.work import bytes_moved, flops
from tilewright.passes.lower import apply_schedule, space_of
from tilewright.passes.plan.plan import Launch
from tilewright.passes.schedule.space import Schedule
from tilewright.triton.engine import TritonEngine

PREDICTED = 4  # of the schedules are the cost model's best
BATCH = 8  # schedules that are compiled, and then timed in turns
ROUNDS = 7
# The knobs that public timings have columns for. The column `schedule` has all.
KNOBS = {"block_m": "block_m", "block_n": "block_n", "block_k": "block_k", "split_k": "split"}
KNOBS |= {"num_warps": "warps", "num_stages": "stages"}
SIZES = ("m", "n", "k", "layout", "batch", "heads", "seq_len", "head_dim")
COLUMNS = ("run", "group", "gpu", "target", "kernel", "dtype", *SIZES, *KNOBS, "time_ms", "schedule", "ir")


@dataclass(frozen=True)
class Candidate:
    loaded: Loaded
    compiled: Compiled


def kernel_of(problem: Problem, engine: TritonEngine) -> Kernel:
    if problem.model is None:
        row = {"kernel": problem.kind, "dtype": "bf16", **problem.sizes, **dict.fromkeys(KNOBS, 1)}
        return problem_of({name: str(value) for name, value in row.items()})[0]
    model = problem.model()
    tensors = [torch.empty(shape, dtype=torch.bfloat16) for shape in problem.shapes]
    (graph,) = graphs_of(lambda tensors: model(*tensors), {"tensors": tensors}, problem.options)
    kernels = (call.kernel for call in graph.optimised(engine).calls)
    return max(kernels, key=lambda kernel: flops(kernel) + bytes_moved(kernel))


def schedules_of(kernel: Kernel, engine: TritonEngine) -> Iterator[Schedule]:
    """Yields legal schedules without end: the predicted ones, and then others near those so far. They may repeat."""
    space, rng = space_of(kernel, engine.machine), random.Random(0)
    predicted = itertools.islice(gpu_model.attempts(kernel, engine.machine), PREDICTED)
    seen: list[Schedule] = []

    def drawn() -> Schedule:
        return draw(kernel, engine.machine, rng, rng.choice([seen[0], rng.choice(seen)]))

    for schedule in itertools.chain(predicted, [space.default], iter(drawn, None)):
        seen.append(schedule)
        yield schedule


def candidate(kernel: Kernel, schedule: Schedule, engine: TritonEngine, workload: Workload) -> Candidate:
    launches: list[Launch] = []

    def load(own: Sequence[Launch], *arguments: Any) -> Any:
        launches.extend(own)
        return engine.load(own, *arguments)

    loaded = Loaded(kernel, apply_schedule(kernel, schedule, engine.machine), engine, load)
    if not workload.is_right(loaded):
        raise AssertionError("its result differs from the reference evaluator's")
    return Candidate(loaded, compiled_record(kernel, schedule, engine.machine, engine.compile(launches[0])))


def append(out: Path, labels: dict[str, Any], timed: Sequence[tuple[Compiled, float]]) -> None:
    """Adds to both files. Each gets one write, so a job that is killed leaves no half row."""
    timings, compiles, text = out / "timings.csv", out / "compiles.xz", io.StringIO()
    writer = csv.DictWriter(text, COLUMNS)
    if not timings.exists():
        writer.writeheader()
    for compiled, seconds in timed:
        knobs = {column: compiled.schedule.get(knob, "") for column, knob in KNOBS.items()}
        whole = {"schedule": json.dumps(compiled.schedule), "ir": compiled.kernel}
        writer.writerow(labels | knobs | whole | {"time_ms": f"{1e3 * seconds:.5f}"})
    with timings.open("ab", buffering=0) as file:
        file.write(text.getvalue().encode())
    earlier = read_compiled(compiles) if compiles.exists() else []
    write_compiled(compiles, [*earlier, *(compiled for compiled, _ in timed)])


def record(problem: Problem, count: int, out: Path, rehearse: bool) -> None:
    engine = TritonEngine(torch.device("cpu" if rehearse else "cuda:0"), interpret=rehearse)
    card = "interpreter" if rehearse else torch.cuda.get_device_name()
    # A group that is timed again is another race, since the clocks may differ.
    labels = {"run": f"{card} {time.strftime('%F')}", "group": f"{problem.name} at {time.strftime('%T')}"}
    labels |= {"gpu": card, "target": engine.machine.gpu_target, "kernel": problem.kind, "dtype": "bf16"}
    kernel = kernel_of(problem, engine)
    workload = Workload(kernel, HOT, engine)
    drawn = itertools.islice(schedules_of(kernel, engine), 4 * count)
    schedules = list({json.dumps(x, sort_keys=True): x for x in drawn}.items())[:count]
    times: list[float] = []
    for first in range(0, len(schedules), BATCH):
        batch, one_round = [], 0.0
        for name, schedule in schedules[first : first + BATCH]:
            with attempt(name):
                own = candidate(kernel, schedule, engine, workload)
                one_round += workload.sample(own.loaded)
                batch.append(own)
        if not batch:
            continue
        with attempt(f"the timing from schedule {first}"), alone(10 + 10 * ROUNDS * one_round):
            rounds = [[workload.sample(x.loaded) for x in batch] for _ in range(1 if rehearse else ROUNDS)]
            medians = list(map(statistics.median, zip(*rounds, strict=True)))
            append(
                out, labels | problem.sizes, [(x.compiled, t) for x, t in zip(batch, medians, strict=True)]
            )
            times += medians
            report({"first": {"ms": 1e3 * times[0]}, "best": {"ms": 1e3 * min(times), "of": len(times)}})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", help="its name")
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    parser.add_argument("--schedules", type=int, default=24)
    parser.add_argument(
        "--rehearse", action="store_true", help="in the interpreter, where times mean nothing"
    )
    arguments = parser.parse_args()
    named = {x.name: x for x in (rehearsal.PROBLEMS if arguments.rehearse else PROBLEMS)}
    if arguments.kernel not in named:
        parser.error(f"the kernels are {'; '.join(named)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    record(named[arguments.kernel], arguments.schedules, arguments.out, arguments.rehearse)


if __name__ == "__main__":
    main()
