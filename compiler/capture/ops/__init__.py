"""The lowering of each ATen op, in one file for each family."""

from tilewright.capture.ops import (
    bags,
    contractions,
    creation,
    indexing,
    pointwise,
    pooling,
    reductions,
    views,
)
from tilewright.capture.ops.table import LOWERINGS

__all__ = [
    "LOWERINGS",
    "bags",
    "contractions",
    "creation",
    "indexing",
    "pointwise",
    "pooling",
    "reductions",
    "views",
]
