"""Schedules and times from the cost model, with nothing measured."""

from __future__ import annotations

from functools import lru_cache

from tilewright.costmodel.model import CostModel, load_model
from tilewright.costmodel.records import HOT, CacheState
from tilewright.ir.program import Kernel
from tilewright.options import Options
from tilewright.passes.backends import backend_of
from tilewright.passes.library import LIBRARY, has_library_call
from tilewright.passes.lower import space_of
from tilewright.passes.schedule.space import Schedule
from tilewright.passes.target.machine import Machine
from tilewright.support.cache import cache_folder


def cost_model() -> CostModel:
    """The model that the user has trained, or else the one that ships."""
    return load_model(cache_folder() / "cost-model.npz")


def predicted_schedule(
    kernel: Kernel, machine: Machine, options: Options, state: CacheState = HOT
) -> Schedule:
    """The library's kernel where the back end prefers it, or else the cost model's best schedule."""
    return (
        LIBRARY if stays_in_library(kernel, machine, options) else _best(cost_model(), kernel, machine, state)
    )


def stays_in_library(kernel: Kernel, machine: Machine, options: Options) -> bool:
    """Whether a library call runs the kernel until a search has timed ours."""
    is_allowed = options.library and options.target != "interpreter"
    return (
        is_allowed
        and backend_of(machine).prefers_library(kernel, machine)
        and has_library_call(kernel, machine)
    )


def predicted_seconds(kernel: Kernel, machine: Machine, state: CacheState, chooses: bool = True) -> float:
    """A kernel's predicted time: under the model's best schedule if `chooses`, or else under the default."""
    return _seconds(cost_model(), kernel, machine, state, chooses)


def least_seconds(kernel: Kernel, machine: Machine, state: CacheState) -> float:
    return cost_model().least_seconds(kernel, machine, state)


# The variants of a program have most of their kernels in common.
_best = lru_cache(maxsize=1 << 10)(CostModel.best)


@lru_cache(maxsize=1 << 10)
def _seconds(model: CostModel, kernel: Kernel, machine: Machine, state: CacheState, chooses: bool) -> float:
    schedule = _best(model, kernel, machine, state) if chooses else space_of(kernel, machine).default
    return float(model.seconds(kernel, machine, [schedule], state)[0])
