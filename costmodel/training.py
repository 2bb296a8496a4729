"""Trains the CPU's model on records. Importing this module loads XGBoost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.costmodel.cpu.candidates import columns_of
from tilewright.costmodel.cpu.features import Description
from tilewright.costmodel.cpu.kernel_summary import KernelSummary
from tilewright.costmodel.cpu.prices import CLOCK, LAST_LEVEL, LAUNCH, PRIOR, Prices
from tilewright.costmodel.forest import Columns
from tilewright.costmodel.model import TRAINED, CostModel, kind_of
from tilewright.costmodel.records import Record, RecordError, read_records, record_files
from tilewright.costmodel.xgboost_fit import fit_forest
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
    "trees": 800,
    "eta": 0.07,
    "colsample_bytree": 0.3,
    "subsample": 0.7,
    "outlier": 0.1,
}
USUAL_COUNT = 30  # of one kernel's records. More than this count for less each.
# For fitting prices. An error is that of the logarithm of a time.
PRICE_STEPS = 12
PRICE_OUTLIER = 0.1  # a greater error pulls no harder than this one
LEVEL_WEIGHT = 0.1  # of the error that a kernel's schedules have in common, against their differences
PRIOR_WEIGHT = 3  # a price that moves by some factor costs as much as so many records that are off by it


@dataclass(frozen=True)
class Example:
    """The timings of one kernel on one machine."""

    analysis: KernelSummary
    choices: dict[str, np.ndarray]  # of the default schedule, and then of each that was timed
    seconds: np.ndarray
    weights: np.ndarray
    importance: float

    @property
    def kind(self) -> str:
        return kind_of(self.analysis.machine)

    def described(self, prices: Prices) -> Description:
        return Description(self.analysis, self.choices, prices)


def read_corpus() -> list[Record]:
    """The records that ship with the model."""
    return [record for path in record_files(TRAINED) for record in read_records(path)]


def grouped(records: Iterable[Record]) -> list[list[Record]]:
    """The records whose times can be compared."""
    groups = defaultdict(list)
    for record in records:
        groups[record.kernel, record.machine, record.hardware, record.emitter, record.cache].append(record)
    return list(groups.values())


@lru_cache(maxsize=1 << 10)
def kernel_of(text: str) -> Kernel:
    if not isinstance(kernel := parse(text), Kernel):
        raise RecordError("a record must hold a kernel, not a whole program or a tile program")
    return kernel


def examples_of(records: Iterable[Record], importance: float = 1) -> list[Example]:
    """The records as training examples, without GPUs, failures and schedules that are no longer legal."""
    examples = []
    for group in grouped(x for x in records if not x.machine.is_gpu and math.isfinite(x.seconds)):
        analysis = KernelSummary(kernel_of(group[0].kernel), group[0].machine, group[0].cache)
        space = analysis.space
        if space.choices and (usable := [record for record in group if space.is_legal(record.schedule)]):
            choices = columns_of(space, [space.default, *(x.schedule for x in usable)])
            seconds = np.array([record.seconds for record in usable])
            # It matters more to tell the good from the best than the bad from the worst.
            weights = 0.02 + (seconds.min() / seconds) ** 3
            weights *= min(USUAL_COUNT / len(usable), 1) ** 0.5 / weights.mean()
            examples.append(Example(analysis, choices, seconds, importance * weights, importance))
    return examples


def train(examples: Sequence[Example]) -> CostModel:
    if not examples:
        raise RecordError("there are no timings of CPU schedules to train on")
    # Or the trees would take a machine's speed for an effect of its vectors or of its caches' sizes.
    paces = fit_paces(examples)
    examples = [replace(example, seconds=example.seconds / paces[example.kind]) for example in examples]
    return replace(fit_forests(examples, fit_prices(examples)), paces=paces)


def fit_paces(examples: Sequence[Example]) -> dict[str, float]:
    """For each kind of CPU, the median of its times over the estimate with the prices in `PRIOR`."""
    ratios = defaultdict(list)
    for example in examples:
        ratios[example.kind].append(np.median(example.seconds / example.described(PRIOR).seconds[1:]))
    return {kind: float(np.median(own)) for kind, own in ratios.items()}


def fit_prices(examples: Sequence[Example]) -> Prices:
    """The prices near `PRIOR` whose estimate best fits the timings.

    Gauss-Newton steps move their logarithms, which keeps each price positive.
    """
    names = [CLOCK, *(name for name in PRIOR if name not in (CLOCK, LAST_LEVEL))]
    seconds = np.concatenate([_seconds_by_price(example, names[1:]) for example in examples])
    measured = np.log(np.concatenate([example.seconds for example in examples]))
    weights = np.concatenate([example.weights for example in examples])
    sizes = np.array([len(example.seconds) for example in examples])
    starts = np.cumsum(sizes) - sizes

    def with_less_level(rows: np.ndarray) -> np.ndarray:
        means = np.add.reduceat(rows * weights[:, None], starts) / np.add.reduceat(weights, starts)[:, None]
        return rows - (1 - LEVEL_WEIGHT**0.5) * means.repeat(sizes, axis=0)

    moves = np.zeros(len(names))
    for _ in range(PRICE_STEPS):
        terms = seconds * np.exp(moves[1:])
        # Savings are negative terms, which must leave some time.
        total = np.maximum(terms.sum(axis=1), 0.1 * abs(terms).sum(axis=1))
        errors = with_less_level((measured - np.log(total) + moves[0])[:, None])[:, 0]
        slopes = with_less_level(np.column_stack([-np.ones(len(total)), terms / total[:, None]]))
        pulls = slopes.T * (weights / np.maximum(abs(errors) / PRICE_OUTLIER, 1))
        curvature = pulls @ slopes + PRIOR_WEIGHT * np.eye(len(names))
        moves += np.linalg.solve(curvature, pulls @ errors - PRIOR_WEIGHT * moves).clip(-0.5, 0.5)
    return {**PRIOR, **{name: PRIOR[name] * math.exp(x) for name, x in zip(names, moves, strict=True)}}


def _seconds_by_price(example: Example, names: Sequence[str]) -> np.ndarray:
    """What each price in `PRIOR` adds to each timed schedule's estimate: [schedule, price]."""
    description = example.described(PRIOR)
    counts = {name: count / description.busy for name, count in description.events.items()}
    counts[LAUNCH] = description.launches
    absent = np.zeros(len(description.seconds))
    return np.column_stack([counts.get(name, absent) * PRIOR[name] for name in names])[1:] / PRIOR[CLOCK]


def fit_forests(examples: Sequence[Example], prices: Prices) -> CostModel:
    """A model whose forests are fitted to the errors that the prices leave."""
    descriptions = [example.described(prices) for example in examples]
    sizes = [len(example.seconds) + 1 for example in examples]
    parts = [description.columns() for description in descriptions]
    pairs = zip(examples, descriptions, strict=True)
    errors = np.concatenate([np.append(0, np.log(x.seconds / own.seconds[1:])) for x, own in pairs])
    weights = np.concatenate([np.append(0, example.weights) for example in examples])
    groups = np.arange(len(examples)).repeat(sizes)
    ranking = fit_forest(_joined(parts, sizes), errors, weights, groups, **RANKING)

    corrections = np.concatenate([ranking.predict(part) for part in parts])
    corrections -= corrections[np.cumsum(sizes) - sizes][groups]
    levels = np.bincount(groups, weights * (errors - corrections)) / np.bincount(groups, weights)
    defaults = _joined([description.of_first() for description in descriptions], [1] * len(examples))
    importance = np.array([example.importance for example in examples])
    return CostModel(prices, ranking, fit_forest(defaults, levels, importance, **LEVEL))


def _joined(parts: Sequence[Columns], sizes: Sequence[int]) -> Columns:
    ends = np.cumsum(sizes)
    joined: dict[str, np.ndarray] = defaultdict(lambda: np.full(ends[-1], np.nan, dtype=np.float32))
    for part, size, end in zip(parts, sizes, ends, strict=True):
        for name, values in part.items():
            joined[name][end - size : end] = values
    return dict(joined)
