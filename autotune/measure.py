"""What the tuner asks of whoever runs kernels for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright.ir.program import Kernel
from tilewright.passes.schedule import Schedule

# Seconds for one run of each schedule, timed in turns. The first is the incumbent, whose output the others
# must match.
Measure: TypeAlias = Callable[[Kernel, Sequence[Schedule]], Sequence[float]]


class Rejected(Exception):
    """A schedule failed to compile or to run, or gave another answer than the incumbent."""


class Busy(Exception):
    """Other work on the machine disturbed the timings."""
