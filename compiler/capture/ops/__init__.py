"""The lowering of each ATen op, in one file for each family."""

from tilewright.capture.ops import (
    bags,
    contractions,
    creation,
    experts,
    indexing,
    pointwise,
    pooling,
    reductions,
    views,
)
from tilewright.capture.ops.table import lowering_of

__all__ = [
    "bags",
    "contractions",
    "creation",
    "experts",
    "indexing",
    "lowering_of",
    "pointwise",
    "pooling",
    "reductions",
    "views",
]
