"""Times a few kernels once on this CPU, to put the cost model's times on its scale. No choice depends on that."""

from __future__ import annotations

import logging
import statistics
from collections.abc import Mapping
from functools import partial

from tilewright.autotune.trial import Busy
from tilewright.costmodel.model import CostModel
from tilewright.costmodel.records import HOT
from tilewright.ir.parser import parse
from tilewright.ir.program import Kernel
from tilewright.measure.workload import Loaded, Workload
from tilewright.passes.lower import apply_schedule, space_of
from tilewright.passes.target.machine import Machine
from tilewright.runtime.engine import Engine
from tilewright.support.cache import Cache
from tilewright.tuning.fingerprint import has_real_timings, platform_of

# Bound by the multipliers, by the caches, by arithmetic, and by sums across a vector.
KERNELS = (
    "def y: f32[65536] for m < 256, n < 256 { y[256 * m + n] = sum(k < 256: a[256 * m + k] * b[256 * k + n]) }",
    "def y: f32[524288] for i < 524288 { y[i] = a[i] + b[i] }",
    "def y: f32[131072] for i < 131072 { y[i] = exp(a[i]) * erf(b[i]) }",
    "def y: f32[2048] for m < 2048 { y[m] = sum(k < 256: a[256 * m + k] * b[k]) }",
)
_HEADER = "tilewright 1 kernel\nextern a: f32[524288]\nextern b: f32[524288]\n"

log = logging.getLogger("tilewright")
_paces: dict[tuple[str, str], float] = {}  # by model and platform


def probed_pace(model: CostModel, engine: Engine) -> float:
    """The times of kernels here over those that the model predicts. It is 1 for a GPU, or where none can be timed."""
    if engine.machine.is_gpu or not has_real_timings(engine):
        return 1
    if (key := (model.digest, repr(platform_of(engine)))) not in _paces:
        try:
            _paces[key] = pace_of(
                model, engine.machine, Cache().remember(("probe", key[1]), partial(_timed, engine))
            )
        except Busy as error:
            log.info("predicted times are not scaled to this CPU: %s", error)
            _paces[key] = 1
    return _paces[key]


def pace_of(model: CostModel, machine: Machine, seconds: Mapping[Kernel, float]) -> float:
    """The usual ratio of these times, of default schedules, to the model's."""
    return statistics.geometric_mean(
        own / model.seconds(x, machine, [space_of(x, machine).default])[0] for x, own in seconds.items()
    )


def _timed(engine: Engine) -> dict[Kernel, float]:
    """The seconds of each kernel under its default schedule."""
    seconds, machine = {}, engine.machine
    for text in KERNELS:
        kernel = parse(_HEADER + text)
        assert isinstance(kernel, Kernel)
        loaded = Loaded(kernel, apply_schedule(kernel, space_of(kernel, machine).default, machine), engine)
        (seconds[kernel],) = Workload(kernel, HOT, engine).time([loaded])
    return seconds
