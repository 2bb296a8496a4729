"""Fits the GPU's cost model: resources to our own compiles, and ranking to a folder of public timings."""

from __future__ import annotations

import csv
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.costmodel import gpu_records
from tilewright.costmodel.boosting import fit_forest
from tilewright.costmodel.gpu import Forests, seconds_from, time_features
from tilewright.costmodel.gpu_problems import TIMING_COLUMNS, problem_of
from tilewright.costmodel.gpu_records import Compiled, read_compiled
from tilewright.costmodel.gpu_resources import (
    SHARED_FLOOR,
    Features,
    columns_of,
    predict_usage,
    resource_features,
)
from tilewright.costmodel.gpu_time import Usage
from tilewright.costmodel.records import RecordError
from tilewright.costmodel.trees import Forest, save_forests
from tilewright.ir.parser import parse
from tilewright.passes.gpus import GPUS
from tilewright.passes.machine import gpu_machine

FOLDS = 5


@dataclass(frozen=True)
class Race:
    """Schedules of one problem that were timed on one GPU in one run."""

    run: str
    target: str
    kind: str
    shape: tuple[str, ...]
    configs: list[tuple[str, ...]]
    features: list[Features]
    seconds: np.ndarray

    def score(self, predicted: Sequence[float] | np.ndarray) -> float:
        """The best time over that of the schedule that ranks first. A tie counts as a random pick."""
        return float(np.mean(self.seconds.min() / self.seconds[np.asarray(predicted) == min(predicted)]))


def fit_resources(records: Sequence[Compiled], rows: Sequence[Features]) -> dict[str, Forest]:
    columns = columns_of(rows)
    registers, spills, shared = (
        np.array([getattr(r, name) for r in records]) for name in ("registers", "spills", "shared")
    )
    return {
        "registers": fit_forest(
            columns, np.log((registers + spills / 4) / columns["demand"]), trees=200, colsample_bytree=0.5
        ),
        "spills": fit_forest(
            columns, (spills > 0).astype(float), trees=120, eta=0.05, colsample_bytree=0.3, min_child_weight=4
        ),
        "shared": fit_forest(columns, np.log((shared + SHARED_FLOOR) / columns["shared bound"]), trees=100),
    }


def compiled_features(records: Sequence[Compiled]) -> list[Features]:
    parsed: Callable[[str], Any] = cache(parse)
    return [
        resource_features(parsed(r.kernel), r.schedule, gpu_machine(r.target, tf32=r.tf32)) for r in records
    ]


def judge_resources(records: Sequence[Compiled], rows: Sequence[Features]) -> dict[str, float]:
    """Each kernel is predicted by a model that has seen none of its schedules, on any GPU."""
    kernels = sorted({record.kernel for record in records})
    random.Random(0).shuffle(kernels)
    fold_of = {kernel: place % FOLDS for place, kernel in enumerate(kernels)}
    pairs: list[tuple[Compiled, Usage]] = []
    for fold in range(FOLDS):
        seen, unseen = (
            [i for i, r in enumerate(records) if (fold_of[r.kernel] == fold) == held]
            for held in (False, True)
        )
        forests = fit_resources([records[i] for i in seen], [rows[i] for i in seen])
        pairs += zip(
            [records[i] for i in unseen], predict_usage(forests, [rows[i] for i in unseen]), strict=True
        )
    return {
        "median error of registers": float(
            np.median([abs(got.registers / r.registers - 1) for r, got in pairs])
        ),
        "median error of shared memory, from 1 KiB": float(
            np.median([abs(got.shared / r.shared - 1) for r, got in pairs if r.shared >= 1024])
        ),
        "schedules that spill": float(np.mean([r.spills > 0 for r, _ in pairs])),
        "of those, caught": float(np.mean([got.spills > 0 for r, got in pairs if r.spills])),
        "of the others, taken to spill": float(np.mean([got.spills > 0 for r, got in pairs if not r.spills])),
    }


def timing_files(folder: Path) -> list[Path]:
    def has_timings(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            return set(next(csv.reader(file), [])) >= TIMING_COLUMNS

    return [path for path in sorted(folder.iterdir()) if path.suffix.lower() == ".csv" and has_timings(path)]


def holds_gpu_data(folder: Path) -> bool:
    return folder.is_dir() and bool(timing_files(folder))


def read_races(folder: Path, forests: Forests) -> list[Race]:
    """The matmul and attention timings from GPUs that our table has."""
    races: list[Race] = []
    for path in timing_files(folder):
        groups = defaultdict(list)
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            for row in csv.DictReader(file):
                groups[row["run"], row["group"]].append(row)
        for name, rows in groups.items():
            try:
                races += filter(None, [_race(rows, forests)])
            except (KeyError, ValueError, TypeError, AttributeError) as error:
                raise RecordError(f"{path}: group {name[1]} is not a set of timings: {error!r}") from None
    return races


def _race(rows: list[dict[str, str]], forests: Forests) -> Race | None:
    first = rows[0]
    target = next(
        (gpu.target for gpu in GPUS.values() if gpu.card in first["gpu"].replace("-", " ").split()), None
    )
    target = first.get("target") or target
    if target is None or not first["kernel"].startswith(("matmul", "attention")) or len(rows) < 2:
        return None
    machine, seconds = gpu_machine(target), np.array([float(row["time_ms"]) / 1e3 for row in rows])
    if not (np.isfinite(seconds) & (seconds > 0)).all():
        raise ValueError("a time is not a positive number")
    features = [
        time_features(kernel, machine, [schedule], forests)[0] for kernel, schedule in map(problem_of, rows)
    ]
    knobs = ("block_m", "block_n", "block_k", "split_k", "layout", "num_warps", "num_stages")
    shape = tuple(first.get(name, "") for name in ("m", "n", "k", "batch", "heads", "seq_len", "head_dim"))
    configs = [tuple(row.get(knob, "") for knob in knobs) for row in rows]
    return Race(first["run"], target, first["kernel"], shape, configs, features, seconds)


def fit_ranking(races: Sequence[Race]) -> Forest:
    """A few shallow trees on what the analytic estimate gets wrong: there are only some hundred timings."""
    columns = columns_of([row for race in races for row in race.features])
    labels = np.log(np.concatenate([race.seconds for race in races]) / columns.pop("seconds"))
    weights = np.concatenate([race.seconds.min() / race.seconds for race in races])
    groups = np.concatenate([np.full(len(race.seconds), number) for number, race in enumerate(races)])
    return fit_forest(columns, labels, weights, groups, trees=40, max_depth=3, min_child_weight=4)


def judge_ranking(races: Sequence[Race], part_of: Callable[[Race], object]) -> dict[str, float]:
    """Mean top-1 scores, with one part of the races held out at a time."""
    scores = defaultdict(list)
    for part in dict.fromkeys(map(part_of, races)):
        seen = [race for race in races if part_of(race) != part]
        learnt = {"ranking": fit_ranking(seen)} if seen else {}
        merits = defaultdict(list)
        for race in seen:
            for config, seconds in zip(race.configs, race.seconds, strict=True):
                merits[race.kind, config].append(race.seconds.min() / seconds)
        for race in (race for race in races if part_of(race) == part):
            scores["random pick"].append(race.score([0] * len(race.configs)))
            scores["best single configuration"].append(
                race.score([-float(np.mean(merits[race.kind, x] or 0)) for x in race.configs])
            )
            scores["analytic"].append(race.score(seconds_from(race.features, {})))
            scores["learnt"].append(race.score(seconds_from(race.features, learnt)))
    return {name: float(np.mean(values)) for name, values in scores.items()}


def train(folder: Path, out: Path, compiles: Path = gpu_records.SHIPPED) -> str:
    """Writes the model, and returns a report. The learnt ranking is kept only if it carries over better."""
    records = read_compiled(compiles)
    rows = compiled_features(records)
    forests = fit_resources(records, rows)
    races = read_races(folder, forests)
    if not races:
        raise RecordError(
            f"{folder} has no matmul or attention timings from any of {', '.join(x.card for x in GPUS.values())}"
        )
    parts: dict[str, Callable[[Race], object]] = {
        "run": lambda x: x.run,
        "GPU": lambda x: x.target,
        "shape": lambda x: x.shape,
    }
    scores = {name: judge_ranking(races, part_of) for name, part_of in parts.items()}
    keeps_learnt = all(found["learnt"] > found["analytic"] for found in scores.values())
    save_forests(out, forests | ({"ranking": fit_ranking(races)} if keeps_learnt else {}))
    lines = [
        f"Resources, from {len(records)} compiles of {len({r.kernel for r in records})} kernels, on held-out kernels:"
    ]
    lines += [f"  {name}: {value:.1%}" for name, value in judge_resources(records, rows).items()]
    lines.append(f"Top-1 score on {len(races)} groups of timings:")
    for name, found in scores.items():
        lines.append(
            f"  one {name} held out: " + ", ".join(f"{key} {value:.3f}" for key, value in found.items())
        )
    return "\n".join([*lines, f"The model ranks with the {'learnt' if keeps_learnt else 'analytic'} one."])
