"""Fits a forest with XGBoost. Importing this module loads it."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np
import xgboost

from tilewright.costmodel.forest import Columns, Forest, matrix_of

# With one thread, XGBoost's OpenMP runtime starts no pool to fight torch's or to hang after a fork.
SETTINGS = {"nthread": 1, "verbosity": 0, "max_depth": 6, "eta": 0.1, "max_bin": 64, "base_score": 0}
ABSENT = -1e30  # stands for NaN, which a forest sends left at every node


def fit_forest(
    columns: Columns,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    trees: int = 200,
    outlier: float = math.inf,
    **settings: Any,
) -> Forest:
    """A forest fitted by least squares. An error beyond both `outlier` and the mean pulls no harder than those.

    With `groups`, a small integer for each row, only differences within a group count. That is the squared loss
    on all pairs in a group, so the trees learn to rank and spend nothing on each group's level.
    `settings` are XGBoost's.
    """
    names, settings = tuple(sorted(columns)), SETTINGS | settings
    weight = np.ones(len(labels)) if weights is None else weights
    matrix = np.nan_to_num(matrix_of(columns, names), copy=False, nan=ABSENT)

    def centred(errors: np.ndarray, by: np.ndarray) -> np.ndarray:
        if groups is None:
            return errors
        return errors - (np.bincount(groups, errors * by) / np.bincount(groups, by))[groups]

    def gradients(predicted: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
        errors = centred(predicted - labels, weight)
        trust = weight / np.maximum(abs(errors) / max(outlier, np.average(abs(errors), weights=weight)), 1)
        return centred(errors, trust) * trust, trust

    data = xgboost.DMatrix(matrix.T, nthread=settings["nthread"])
    booster = xgboost.train(settings, data, trees, obj=gradients)
    fitted = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    filled = [_filled(tree, settings["max_depth"]) for tree in fitted]
    features, thresholds, leaves = map(np.stack, zip(*filled, strict=True))
    return Forest(names, features, thresholds, leaves)


def _filled(tree: dict[str, Any], depth: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, thresholds and leaves at full depth. A leaf that ends early is its own two children."""
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    children = np.where(left < 0, np.arange(len(left)), [left, right]).T
    levels = [np.zeros(1, dtype=int)]
    for _ in range(depth):
        levels.append(children[levels[-1]].ravel())
    inner = np.concatenate(levels[:-1])
    values = np.array(tree["split_conditions"], dtype=np.float32)  # a leaf keeps its value here too
    return np.array(tree["split_indices"], dtype=np.int16)[inner], values[inner], values[levels[-1]]
