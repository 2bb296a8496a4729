"""The prices that turn counts of events into the analytic estimate of a time. Each model has its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

Prices: TypeAlias = Mapping[str, float]

CLOCK, LAUNCH, LAST_LEVEL = "cycles per second", "launches", "last level bytes"

# Where training starts from. All but the first three are the cycles that one thread spends on one event.
PRIOR: Prices = {
    CLOCK: 3e9,
    LAST_LEVEL: 24 << 20,
    LAUNCH: 2000,
    "multiplies": 0.42,
    "byte multiplies": 0.23,
    "spilt steps": 0.4,
    "spills in runs": 0.1,
    "border tests": 0.67,
    "row conflicts": 0.084,
    "stalls": 0.5,
    "loop turns": 0.1,
    "short loops": 0.13,
    "register tiles": 0.13,
    "partial results": 1.9,
    "masked steps": 0.29,
    "decoding": 0.15,
    "staged": 0.57,
    "arithmetic": 0.47,
    "loads": 0.21,
    "transposes": 2.9,
    "gathers": 0.28,
    "rows": 0.039,
    "masked rows": 5,
    "ragged rows": 3.4,
    "sums across": 4.4,
    "fold latency": 0.093,
    "statements": 1.1,
    "tasks": 19,
    "merged": 0.98,
    "misses of L1": 0.01,
    "misses of L2": 0.026,
    "block misses of L1": 0.00077,
    "block misses of L2": 0.00082,
    "panel misses of L1": 0.0014,
    "from memory": 0.1,
    "runs from memory": 1.9,
    "runs from L3": 2.4,
    "panel misses of L2": 0.0016,
    "rows with a mask register": 0.07,
    "scalars": 0.029,
    "split loads": 0.56,
    "scaled runs": 3.2,
    "tile loads": 0.11,
    "staged past L1": 0.47,
    "staged past L2": 1.7,
    "strided steps": 0.32,
    "prefetches": 0.067,
    "prefetched": 0.53,
    "demanded": 0.29,
    "shared lines": 2.6,
    "gathers in sums": 0.3,
    "guarded vectors": 0.3,
    "guarded lanes": 1.5,
    "uneven lanes": 0.5,
    "stored lanes": 0.5,
    "lanes in one set": 0.5,
    "scanned vectors": 2,
    "combined vectors": 2,
    "steps through scratch": 16,
    "staged scans": 3,
}
