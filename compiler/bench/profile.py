"""What each step of a bundle does, how long it takes inside the model, and the least that it could take."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.bench.peaks import Peaks, measure_peaks
from tilewright.bundle.bundle import Bundle
from tilewright.bundle.loader import Entry, Placement, planning_engine
from tilewright.ir.expr import Tensor
from tilewright.ir.index import hint
from tilewright.ir.program import Call, Origin, tensors_in
from tilewright.measure.timing import now, take_turns
from tilewright.passes.analysis.work import bytes_moved, flops, size_in_bytes
from tilewright.passes.plan.plan import Launch, LibraryCall, Plan
from tilewright.passes.target.gpus import GPUS
from tilewright.report import Loss, Report, StoredValue, WeightReport
from tilewright.report.explain import report_of
from tilewright.runtime.wrapper_codegen import executable

ENOUGH_SECONDS, MIN_CALLS, MAX_CALLS = 1, 4, 200


@dataclass
class Step:
    name: str
    kind: str  # "kernel", "vendor" or "aten"
    origins: tuple[Origin, ...]
    flops: int
    bytes: int
    stores: tuple[StoredValue, ...] = ()
    schedule: str = ""
    source: str = ""
    after: tuple[int, ...] = ()  # the steps whose results it reads
    weight_bytes: int = 0
    seconds: float | None = None
    least_seconds: float | None = None

    @property
    def module(self) -> str:
        """The end of the path of the last module that it computes."""
        path = next((origin.module for origin in reversed(self.origins) if origin.module), "")
        while len(path) > 34 and "." in path:
            path = path.partition(".")[2]
        return path


@dataclass(frozen=True)
class Group:
    """Steps with the same code, as repeated layers have. The figures are those of one of them, on average."""

    name: str
    steps: tuple[Step, ...]
    positions: tuple[int, ...]

    def figures(self) -> dict[str, Any]:
        first = self.steps[0]
        seconds = _mean([step.seconds for step in self.steps])
        least = _mean([step.least_seconds for step in self.steps])
        return {
            "name": self.name,
            "kind": first.kind,
            "module": first.module,
            "calls": len(self.steps),
            "ops": list(dict.fromkeys(origin.op for origin in first.origins)),
            "flops": first.flops,
            "bytes": first.bytes,
            "seconds": seconds,
            "flops_per_second": seconds and first.flops / seconds,
            "bytes_per_second": seconds and first.bytes / seconds,
            "bound_seconds": least,
            "share_of_bound": seconds and least and least / seconds,
        }


def _mean(values: Sequence[Any]) -> float | None:
    return None if None in values else statistics.fmean(values)


class Profile:
    """The steps of one build, at the sizes of the example that it was compiled for."""

    def __init__(self, bundle: Bundle, build: Entry) -> None:
        self.bundle, self.build = bundle, build
        self.sizes = {name: symbol.hint for name, symbol in bundle.signature.symbols.items()}
        self.engine = planning_engine(build["target"])
        self.placement = Placement(bundle.contents, build, self.engine.device, self.engine)
        self.graph = self.placement.graph_for(self.sizes)
        self.plan = self.graph.plan(self.graph.ranges.first, self.engine)
        weights = tuple(WeightReport(**row | {"shape": tuple(row["shape"])}) for row in build["formats"])
        loss = build.get("check", {}).get("loss")
        self.report = replace(report_of([(self.plan, self.engine)], weights), loss=loss and Loss(**loss))
        self._given = self.plan.inputs[: len(bundle.signature.inputs)]
        self.steps = _steps(self.plan, self.report, {x.name for x in self.plan.inputs[len(self._given) :]})
        self.peaks: Peaks | None = None

    @property
    def can_be_timed(self) -> bool:
        return self.engine.runs_here and self.build["target"] != "interpreter"

    def measure(self, leaves: Sequence[Any]) -> None:
        """Gives each step its time and its bound. An absent GPU has only the peaks of its data sheet."""
        times: Sequence[float | None] = [None] * len(self.steps)
        if self.can_be_timed:
            dtypes = (x.dtype for x in self.graph.constants if torch.is_tensor(x) and x.is_floating_point())
            narrowest = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
            self.peaks = measure_peaks(self.engine.device, narrowest)
            times = self._time_steps(leaves)
        elif gpu := GPUS.get(self.build["target"]):
            self.peaks = Peaks(2 * gpu.tensor_multiplies * gpu.cores * gpu.clock, {0: gpu.bandwidth})
        if peaks := self.peaks:
            # Every call reads all the weights, so they come from wherever that many bytes fit.
            rate = peaks.bandwidth(sum(step.weight_bytes for step in self.steps))
            for step, seconds in zip(self.steps, times, strict=True):
                step.seconds = seconds
                bound = peaks.least_seconds(step.flops, step.bytes)
                step.least_seconds = max(bound, step.weight_bytes / rate)

    @torch.no_grad()
    def _time_steps(self, leaves: Sequence[Any]) -> list[float]:
        marks: list[float] = []
        run = executable(self.plan, self.engine, self.graph.constants, watch=lambda _: marks.append(now()))
        *_, inputs = self.bundle.functions[None].admit(leaves)

        def one_call() -> list[float]:
            marks.clear()
            run(list(inputs))
            return [stop - start for start, stop in zip(marks[::2], marks[1::2], strict=True)]

        _, *calls = (times for (times,) in take_turns([one_call], MAX_CALLS, MIN_CALLS, ENOUGH_SECONDS))
        return [statistics.median(times) for times in zip(*calls, strict=True)]

    @property
    def least_seconds(self) -> float | None:
        """The bound on the whole model's time, if no value in between had to be stored."""
        ends = (x for x in (*self._given, *tensors_in(self.plan.outputs)) if isinstance(x, Tensor))
        moved = sum(map(size_in_bytes, ends)) + sum(step.weight_bytes for step in self.steps)
        flops = sum(step.flops for step in self.steps)
        return self.peaks.least_seconds(flops, moved) if self.peaks else None

    def groups(self) -> list[Group]:
        """The groups of like steps: the longest first, or else in running order."""
        alike: dict[Any, list[int]] = {}
        for position, step in enumerate(self.steps):
            alike.setdefault((step.name, step.source, step.flops, step.bytes), []).append(position)
        groups = [
            Group(f"{positions[0]}: {key[0]}", tuple(self.steps[x] for x in positions), tuple(positions))
            for key, positions in alike.items()
        ]
        return sorted(groups, key=lambda group: -sum(step.seconds or 0 for step in group.steps))


def _steps(plan: Plan, report: Report, weights: set[str]) -> list[Step]:
    kernels = iter(report.kernels)  # one for each launch and each library call
    writers: dict[str, list[int]] = {}
    steps = []
    for position, step in enumerate(plan.steps):
        kernel = next(kernels) if isinstance(step, Launch | LibraryCall) else None
        if isinstance(step, Launch):
            operands = {x.memory.name: x.memory for part in step.parts for x in part.operands}
            reads = {name: operands[name] for part in step.parts for name in part.reads}
            writes = {name for part in step.parts for name in part.writes}
            described = _of_launch(step, kernel)
        else:
            reads = {plan.visible.get(x.name, x).name: x for x in step.reads}
            writes = {plan.visible.get(x.name, x).name for x in step.writes}
            described = _of_call(step)
        described.after = tuple(sorted({writer for name in reads for writer in writers.get(name, ())}))
        held = sum(hint(x.numel) * x.dtype.size for name, x in reads.items() if name in weights)
        described.weight_bytes = min(held, described.bytes)  # a lookup reads a small part of its table
        steps.append(described)
        for name in writes:
            writers.setdefault(name, []).append(position)
    return steps


def _of_launch(launch: Launch, kernel: Any) -> Step:
    origins = tuple(dict.fromkeys(origin for part in launch.parts for origin in part.origins))
    schedules = (
        ",".join(f"{knob}={value}" for knob, value in part.schedule.items()) for part in launch.parts
    )
    schedule = "; ".join(dict.fromkeys(schedules))
    work = kernel.flops, kernel.bytes
    return Step(kernel.name, "kernel", origins, *work, kernel.stores, schedule, kernel.source)


def _of_call(call: Call) -> Step:
    name = call.target if isinstance(call.target, str) else "python"
    if isinstance(call, LibraryCall):
        return Step(name, "vendor", call.origins, flops(call.kernel), bytes_moved(call.kernel))
    return Step(name, "aten", call.origins, 0, sum(map(size_in_bytes, (*call.reads, *call.writes))))
