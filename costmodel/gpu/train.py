"""Fits the GPU's cost model: resources to our own compiles, and corrections of the ranking to timings."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.costmodel.forest import Forest, save_forests
from tilewright.costmodel.gpu.model import ranking_name, seconds_from
from tilewright.costmodel.gpu.records import SHIPPED, Compiled, read_compiled
from tilewright.costmodel.gpu.resources import (
    SHARED_FLOOR,
    Features,
    columns_of,
    predict_usage,
    resource_features,
)
from tilewright.costmodel.gpu.time import Usage
from tilewright.costmodel.gpu.timings import Race, holds_gpu_data, read_races
from tilewright.costmodel.records import RecordError
from tilewright.costmodel.xgboost_fit import fit_forest
from tilewright.ir.parser import parse
from tilewright.passes.gpu.space import gpu_space
from tilewright.passes.target.gpus import GPUS
from tilewright.passes.target.machine import gpu_machine

__all__ = ["Race", "holds_gpu_data", "read_races", "train"]

FOLDS = 5
LEAST_GAIN = 0.01  # in the held-out score, for which trees are kept


def fit_resources(records: Sequence[Compiled], rows: Sequence[Features]) -> dict[str, Forest]:
    """Forests that predict registers, spills and shared memory."""
    columns = columns_of(rows)
    registers, spills, shared = np.array([(r.registers, r.spills, r.shared) for r in records]).T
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
    """The errors of predicted resources, each from a model that has seen none of the kernel's schedules."""
    kernels = sorted({record.kernel for record in records})
    random.Random(0).shuffle(kernels)
    fold_of = {kernel: place % FOLDS for place, kernel in enumerate(kernels)}
    pairs: list[tuple[Compiled, Usage]] = []
    for fold in range(FOLDS):
        seen = [i for i, record in enumerate(records) if fold_of[record.kernel] != fold]
        unseen = [i for i, record in enumerate(records) if fold_of[record.kernel] == fold]
        forests = fit_resources([records[i] for i in seen], [rows[i] for i in seen])
        predicted = predict_usage(forests, [rows[i] for i in unseen])
        pairs += zip([records[i] for i in unseen], predicted, strict=True)
    registers = [abs(got.registers / r.registers - 1) for r, got in pairs]
    shared = [abs(got.shared / r.shared - 1) for r, got in pairs if r.shared >= 1024]
    return {
        "median error of registers": float(np.median(registers)),
        "median error of shared memory, from 1 KiB": float(np.median(shared)),
        "schedules that spill": float(np.mean([r.spills > 0 for r, _ in pairs])),
        "of those, caught": float(np.mean([got.spills > 0 for r, got in pairs if r.spills])),
        "of the others, taken to spill": float(np.mean([got.spills > 0 for r, got in pairs if not r.spills])),
    }


def fit_ranking(races: Sequence[Race]) -> Forest:
    """A few shallow trees on what the analytic estimate gets wrong: there are only some hundred timings."""
    columns = columns_of([row for race in races for row in race.features])
    labels = np.log(np.concatenate([race.seconds for race in races]) / columns.pop("seconds"))
    weights = np.concatenate([race.seconds.min() / race.seconds for race in races])
    groups = np.concatenate([np.full(len(race.seconds), number) for number, race in enumerate(races)])
    return fit_forest(columns, labels, weights, groups, trees=40, max_depth=3, min_child_weight=4)


def _order_without_trees(race: Race) -> np.ndarray:
    """Keys that rank a race by the estimate. A kernel with no product takes its default."""
    if race.family != "plain":
        return seconds_from(race.features, {})
    default = gpu_space(race.entries[0].kernel, race.machine).default
    return np.array([entry.schedule != default for entry in race.entries], dtype=float)


def judge_ranking(races: Sequence[Race], part_of: Callable[[Race], object]) -> dict[str, float]:
    """Mean top-1 scores, with some parts of the races held out at a time. Nothing, if there is only one part."""
    fold_of = {part: place % FOLDS for place, part in enumerate(dict.fromkeys(map(part_of, races)))}
    scores = defaultdict(list)
    for fold in set(fold_of.values()) if len(fold_of) > 1 else ():
        learnt = {"ranking": fit_ranking([race for race in races if fold_of[part_of(race)] != fold])}
        for race in (race for race in races if fold_of[part_of(race)] == fold):
            scores["random pick"].append(race.score([0] * len(race.seconds)))
            scores["without trees"].append(race.score(_order_without_trees(race)))
            scores["with trees"].append(race.score(seconds_from(race.features, learnt)))
    return {name: float(np.mean(values)) for name, values in scores.items()}


def useful_rankings(races: Sequence[Race]) -> tuple[dict[str, Forest], list[str]]:
    """A forest for each architecture and family in which it helps on held-out shapes and runs, and a report."""
    groups, forests, lines = defaultdict(list), {}, []
    for race in races:
        groups[race.target, race.family].append(race)
    for (target, family), group in sorted(groups.items()):
        tests = {
            "shapes": judge_ranking(group, lambda x: x.shape),
            "runs": judge_ranking(group, lambda x: x.run),
        }
        gains = [found["with trees"] - found["without trees"] for found in tests.values() if found]
        if is_kept := bool(tests["shapes"]) and min(gains) >= LEAST_GAIN:
            forests[ranking_name(target, family)] = fit_ranking(group)
        lines.append(f"  {target} {family}, {len(group)} groups: trees {'kept' if is_kept else 'dropped'}")
        lines += [
            f"    {name} held out: " + ", ".join(f"{key} {value:.3f}" for key, value in found.items())
            for name, found in tests.items()
            if found
        ]
    return forests, lines


def train(folder: Path, out: Path, compiles: Path = SHIPPED) -> str:
    """Writes the model, and returns a report. The folder's own compiles, if it has any, join the others."""
    own = folder / "compiles.xz"
    records = read_compiled(compiles) + (read_compiled(own) if own.exists() else [])
    rows = compiled_features(records)
    forests = fit_resources(records, rows)
    if not (races := read_races(folder, forests)):
        cards = ", ".join(x.card for x in GPUS.values())
        raise RecordError(f"{folder} has no timings of two schedules of a kernel from any of {cards}")
    rankings, scores = useful_rankings(races)
    save_forests(out, forests | rankings)
    kernels = len({record.kernel for record in records})
    lines = [f"Resources, from {len(records)} compiles of {kernels} kernels, on held-out kernels:"]
    lines += [f"  {name}: {value:.1%}" for name, value in judge_resources(records, rows).items()]
    return "\n".join([*lines, f"Top-1 score on {len(races)} groups of timings:", *scores])
