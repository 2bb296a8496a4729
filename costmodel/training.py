"""Trains the CPU's model on records. Importing this module loads XGBoost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.costmodel.analysis import Analysis
from tilewright.costmodel.boosting import fit_forest
from tilewright.costmodel.candidates import columns_of
from tilewright.costmodel.features import Description
from tilewright.costmodel.predict import TRAINED, Model
from tilewright.costmodel.records import Record, RecordError, read_records, record_files
from tilewright.costmodel.trees import Columns
from tilewright.ir.parser import parse
from tilewright.ir.program import Kernel

RANKING: dict[str, Any] = {
    "trees": 300,
    "eta": 0.1,
    "colsample_bytree": 0.2,
    "min_child_weight": 3,
    "lambda": 10,
    "outlier": 0.04,
}
LEVEL: dict[str, Any] = {
    "trees": 300,
    "max_depth": 5,
    "eta": 0.05,
    "colsample_bytree": 0.3,
    "subsample": 0.7,
    "outlier": 0.1,
}
USUAL_COUNT = 30  # of one kernel's records. More than this count for less each.


@dataclass(frozen=True)
class Example:
    """The timings of one kernel on one machine. The first row of features is the default schedule's."""

    description: Description
    errors: np.ndarray  # of the logarithm of the analytic estimate
    weights: np.ndarray
    importance: float


def read_corpus() -> list[Record]:
    return [record for path in record_files(TRAINED) for record in read_records(path)]


def grouped(records: Iterable[Record]) -> list[list[Record]]:
    """The records whose times can be compared."""
    groups = defaultdict(list)
    for record in records:
        groups[record.kernel, record.machine, record.hardware, record.cache].append(record)
    return list(groups.values())


@lru_cache(maxsize=1 << 10)
def kernel_of(text: str) -> Kernel:
    if not isinstance(kernel := parse(text), Kernel):
        raise RecordError("a record must hold a kernel, not a whole program or a tile program")
    return kernel


def examples_of(records: Iterable[Record], importance: float = 1) -> list[Example]:
    """Leaves out GPUs, failures, and schedules that are not in this release's space."""
    examples = []
    for group in grouped(x for x in records if not x.machine.is_gpu and math.isfinite(x.seconds)):
        analysis = Analysis(kernel_of(group[0].kernel), group[0].machine, group[0].cache)
        space = analysis.space
        if usable := [record for record in group if space.is_legal(record.schedule)]:
            description = Description(
                analysis, columns_of(space, [space.default, *(x.schedule for x in usable)])
            )
            seconds = np.array([record.seconds for record in usable])
            # It matters more to tell the good from the best than the bad from the worst.
            weights = 0.02 + (seconds.min() / seconds) ** 3
            weights *= min(USUAL_COUNT / len(usable), 1) ** 0.5 / weights.mean()
            examples.append(
                Example(
                    description, np.log(seconds / description.seconds[1:]), importance * weights, importance
                )
            )
    return examples


def train(examples: Sequence[Example], threads: int = 1) -> Model:
    if not examples:
        raise RecordError("there are no timings of CPU schedules to train on")
    sizes = [len(example.errors) + 1 for example in examples]
    parts = [example.description.columns() for example in examples]
    errors = np.concatenate([np.append(0, example.errors) for example in examples])
    weights = np.concatenate([np.append(0, example.weights) for example in examples])
    groups = np.arange(len(examples)).repeat(sizes)
    ranking = fit_forest(_joined(parts, sizes), errors, weights, groups, nthread=threads, **RANKING)

    corrections = np.concatenate([ranking.predict(part) for part in parts])
    corrections -= corrections[np.cumsum(sizes) - sizes][groups]
    levels = np.bincount(groups, weights * (errors - corrections)) / np.bincount(groups, weights)
    defaults = _joined([example.description.of_first() for example in examples], [1] * len(examples))
    importance = np.array([example.importance for example in examples])
    return Model(ranking, fit_forest(defaults, levels, importance, nthread=threads, **LEVEL))


def _joined(parts: Sequence[Columns], sizes: Sequence[int]) -> Columns:
    ends = np.cumsum(sizes)
    joined: dict[str, np.ndarray] = defaultdict(lambda: np.full(ends[-1], np.nan, dtype=np.float32))
    for part, size, end in zip(parts, sizes, ends, strict=True):
        for name, values in part.items():
            joined[name][end - size : end] = values
    return dict(joined)
