"""Reads CSV files of GPU timings. A row gives a plain matmul or attention by its sizes, or any kernel as IR."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from tilewright.costmodel.gpu.model import Forests, usage
from tilewright.costmodel.gpu.reference_kernels import TIMING_COLUMNS, problem_of
from tilewright.costmodel.gpu.resources import Features
from tilewright.costmodel.gpu.time import COSTS, Costs, TimeEstimate, Usage, family_of
from tilewright.costmodel.records import RecordError
from tilewright.ir.parser import parse
from tilewright.ir.program import Kernel
from tilewright.passes.gpu.implicit_gemm import gemv_as_gemm
from tilewright.passes.gpu.space import gpu_space
from tilewright.passes.schedule.space import Schedule
from tilewright.passes.target.gpus import GPUS
from tilewright.passes.target.machine import Machine, gpu_machine


@dataclass(frozen=True)
class Entry:
    """One timed schedule of a race."""

    kernel: Kernel  # those of a race may differ in an operand's layout
    schedule: Schedule
    usage: Usage


@dataclass(frozen=True)
class Race:
    """Schedules of one problem that were timed on one GPU in one run."""

    run: str
    machine: Machine
    kind: str
    shape: tuple[str, ...]
    entries: list[Entry]
    seconds: np.ndarray

    @property
    def target(self) -> str:
        return self.machine.gpu.target

    @property
    def family(self) -> str:
        return family_of(gemv_as_gemm(self.entries[0].kernel))

    @cached_property
    def features(self) -> list[Features]:
        return self.features_under(COSTS)

    def features_under(self, costs: Costs) -> list[Features]:
        kernels = {entry.kernel for entry in self.entries}
        timings = {x: TimeEstimate(gemv_as_gemm(x), self.machine, costs) for x in kernels}
        return [timings[x.kernel].features(x.schedule, x.usage) for x in self.entries]

    def score(self, predicted: Sequence[float] | np.ndarray) -> float:
        """The best time over that of the schedule that ranks first. A tie counts as a random pick."""
        return float(np.mean(self.seconds.min() / self.seconds[np.asarray(predicted) == min(predicted)]))


def timing_files(folder: Path) -> list[Path]:
    """The folder's CSV files whose header has the columns of timings. Other files need not be text."""

    def has_timings(path: Path) -> bool:
        with path.open("rb") as file:
            return {word.decode() for word in re.findall(rb"\w+", file.readline())} >= TIMING_COLUMNS

    return [path for path in sorted(folder.iterdir()) if path.suffix.lower() == ".csv" and has_timings(path)]


def holds_gpu_data(folder: Path) -> bool:
    return folder.is_dir() and bool(timing_files(folder))


def read_races(folder: Path, forests: Forests) -> list[Race]:
    """A folder's races of two schedules or more. `forests` predict what each schedule uses."""
    return [race for path in timing_files(folder) for race in _races_in(path, forests)]


def _races_in(path: Path, forests: Forests) -> Iterator[Race]:
    groups = defaultdict(list)
    try:
        for row in csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))):
            groups[row["run"], row["group"]].append(row)
    except (UnicodeDecodeError, KeyError, csv.Error) as error:
        raise RecordError(f"{path} is not comma-separated UTF-8 text: {error}") from None
    for (_, group), rows in groups.items():
        try:
            yield from filter(None, [_race(rows, forests)])
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise RecordError(f"{path}: group {group} is not a set of timings: {error!r}") from None


def _race(rows: list[dict[str, str]], forests: Forests) -> Race | None:
    """The rows' race. None if they do not describe their kernel, or our table lacks their GPU."""
    first, words = rows[0], rows[0]["gpu"].replace("-", " ").split()
    target = first.get("target") or next((x.target for x in GPUS.values() if x.card in words), None)
    is_described = first.get("ir") or first["kernel"].startswith(("matmul", "attention"))
    if target is None or not is_described or len(rows) < 2:
        return None
    machine, seconds = (
        gpu_machine(target, tf32=first.get("dtype") == "tf32"),
        np.array([float(row["time_ms"]) / 1e3 for row in rows]),
    )
    if not (np.isfinite(seconds) & (seconds > 0)).all():
        raise ValueError("a time is not a positive number")
    problems = (_own_problem(row, machine) if row.get("ir") else problem_of(row) for row in rows)
    entries = [Entry(kernel, x, usage(kernel, machine, [x], forests)[0]) for kernel, x in problems]
    shape = tuple(first.get(x, "") for x in ("m", "n", "k", "batch", "heads", "seq_len", "head_dim", "ir"))
    return Race(first["run"], machine, first["kernel"], shape, entries, seconds)


def _own_problem(row: dict[str, str], machine: Machine) -> tuple[Kernel, Schedule]:
    kernel, schedule = _parsed(row["ir"]), json.loads(row["schedule"])
    if not isinstance(kernel, Kernel):
        raise TypeError("the column ir holds no kernel")
    if not gpu_space(kernel, machine).is_legal(schedule):
        raise ValueError(f"{schedule} is not a schedule of its kernel")
    return kernel, schedule


_parsed = lru_cache(maxsize=1)(parse)  # the rows of a race follow each other
