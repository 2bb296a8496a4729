"""Boosted trees as arrays that NumPy evaluates, so that predicting needs neither XGBoost nor its threads."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tilewright.costmodel.records import replace_file

VERSION = 1

# For each feature, its value in every row, or one value for all rows.
Columns: TypeAlias = Mapping[str, np.ndarray | float]


class CostModelError(ValueError):
    """A file does not hold a model that this release can read."""


def matrix_of(columns: Columns, names: tuple[str, ...]) -> np.ndarray:
    """A row for each feature. One that is absent is NaN."""
    matrix = np.empty((len(names), max(map(np.size, columns.values()))), dtype=np.float32)
    for row, name in zip(matrix, names, strict=True):
        row[:] = columns.get(name, np.nan)
    return matrix


@dataclass(frozen=True, eq=False)
class Forest:
    """Full trees of one depth, in heap order: the children of node i are 2i + 1 and 2i + 2."""

    names: tuple[str, ...]
    features: np.ndarray  # [tree, node]: a place in `names`
    thresholds: np.ndarray  # [tree, node]: a value that is at least this goes right, and NaN goes left
    leaves: np.ndarray  # [tree, leaf]

    def __post_init__(self) -> None:
        trees, nodes = self.features.shape
        shapes = (self.thresholds.shape, self.leaves.shape)
        if nodes & (nodes + 1) or shapes != ((trees, nodes), (trees, nodes + 1)):
            raise ValueError("a forest's arrays do not fit each other")
        if self.features.dtype.kind not in "iu" or not all(isinstance(name, str) for name in self.names):
            raise ValueError("a forest's features are of the wrong type")
        if not ((self.features >= 0) & (self.features < len(self.names))).all():
            raise ValueError("a node tests a feature that the forest does not have")
        if not all(x.dtype.kind == "f" and np.isfinite(x).all() for x in (self.thresholds, self.leaves)):
            raise ValueError("a forest's numbers are not all finite floats")

    def predict(self, columns: Columns) -> np.ndarray:
        """The sum of the trees, for each row."""
        matrix = matrix_of(columns, self.names)
        (trees, nodes), count = self.features.shape, matrix.shape[1]
        roots, rows = np.arange(trees)[:, None] * nodes, np.arange(count)
        starts = self.features.astype(np.intp) * count
        # A node is counted from the first of all trees, so that each step is a few lookups in flat arrays.
        at = roots.repeat(count, axis=1)
        for _ in range(nodes.bit_length()):
            goes_right = matrix.take(starts.take(at) + rows) >= self.thresholds.take(at)
            at *= 2
            at += 1 - roots
            at += goes_right
        return self.leaves.take(at + np.arange(trees)[:, None] - nodes).sum(axis=0, dtype=np.float64)


def save_forests(path: Path, forests: Mapping[str, Forest], **others: np.ndarray) -> None:
    arrays = others | {
        f"{name}.{field}": np.asarray(value)
        for name, forest in forests.items()
        for field, value in vars(forest).items()
    }
    content = io.BytesIO()
    np.savez_compressed(content, version=VERSION, **arrays)  # type: ignore[arg-type]
    replace_file(path, content.getvalue())


def load_forests(path: Path, required: Iterable[str] = ()) -> dict[str, Forest]:
    with open_model(path) as arrays:
        forests = forests_in(arrays)
        if missing := set(required) - forests.keys():
            raise ValueError(f"it has no forest for {min(missing)}")
        return forests


def forests_in(arrays: Mapping[str, np.ndarray]) -> dict[str, Forest]:
    return {
        name: Forest(
            tuple(arrays[f"{name}.names"].tolist()),
            *(arrays[f"{name}.{field}"] for field in ("features", "thresholds", "leaves")),
        )
        for name in (key.removesuffix(".names") for key in arrays if key.endswith(".names"))
    }


@contextmanager
def open_model(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """A model's arrays. Any error in the block becomes a `CostModelError` that names the file."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if arrays["version"] != VERSION:
                raise ValueError(f"it has version {arrays['version']}, and this release reads {VERSION}")
            yield arrays
    except Exception as error:  # zipfile, zlib and NumPy raise a dozen kinds for damaged bytes
        raise CostModelError(f"{path} is not a usable cost model: {error}") from None
