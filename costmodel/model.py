"""Learns from timings which schedules are fast. Importing this module loads XGBoost."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import xgboost

from tilewright.costmodel.features import Features

MIN_RECORDS = 8
TREES = 40
# With one thread, XGBoost's OpenMP runtime starts no pool to fight torch's or to hang after a fork.
SETTINGS = {"nthread": 1, "verbosity": 0, "max_depth": 5, "eta": 0.2, "colsample_bytree": 0.5, "max_bin": 32}


@dataclass(frozen=True)
class _Record:
    kernel: Hashable
    features: Features
    seconds: float


class CostModel:
    """One model serves all kernels. It predicts a kernel's best time over a schedule's time, so 1 is best."""

    def __init__(self) -> None:
        self._records: list[_Record] = []
        self._best: dict[Hashable, float] = {}
        self._names: list[str] = []
        self._booster: xgboost.Booster | None = None
        self._fitted = 0

    @property
    def is_ready(self) -> bool:
        return len(self._records) >= MIN_RECORDS

    def observe(self, kernel: Hashable, features: Features, seconds: float) -> None:
        """A schedule that can't be used takes for ever."""
        self._records.append(_Record(kernel, features, seconds))
        self._best[kernel] = min(seconds, self._best.get(kernel, math.inf))

    def scores(self, candidates: Sequence[Features]) -> list[float]:
        # Fitting costs about as much as a measurement, so it waits until there is enough that is new.
        if self._booster is None or len(self._records) >= self._fitted + max(2, self._fitted // 16):
            self._booster = self._fit()
        return self._booster.predict(self._matrix(candidates)).tolist()

    def _fit(self) -> xgboost.Booster:
        records, self._fitted = self._records, len(self._records)
        self._names = sorted({name for record in records for name in record.features})
        labels = np.array([self._best[r.kernel] / r.seconds if r.seconds < math.inf else 0 for r in records])
        data = self._matrix([record.features for record in records])
        # It matters more to tell the good from the best than the bad from the worst.
        data.set_info(label=labels, weight=0.25 + labels)
        return xgboost.train(SETTINGS, data, TREES)

    def _matrix(self, rows: Sequence[Features]) -> xgboost.DMatrix:
        values = [[row.get(name, math.nan) for name in self._names] for row in rows]
        return xgboost.DMatrix(np.array(values, dtype=np.float32), nthread=1)
