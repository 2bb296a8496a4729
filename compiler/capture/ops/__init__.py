"""The lowering of each ATen op, in one file for each family."""

from tilewright.capture.ops import (
    bags,
    contractions,
    creation,
    edges,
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
    "edges",
    "experts",
    "indexing",
    "lowering_of",
    "pointwise",
    "pooling",
    "reductions",
    "views",
]
