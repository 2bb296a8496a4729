"""From optimised kernels to a plan: gives each kernel its schedule."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.costmodel.gpu import model as gpu_model
from tilewright.costmodel.records import cache_states
from tilewright.driver.context import CompileContext
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.passes.errors import error_context
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.library import LIBRARY, has_library_call
from tilewright.passes.lower import apply_schedule, space_of
from tilewright.passes.plan.plan import Plan, make_plan
from tilewright.passes.plugins import overridden
from tilewright.passes.schedule.lowered import LoweredKernel
from tilewright.passes.schedule.precision import kernel_machines
from tilewright.passes.schedule.space import Schedule
from tilewright.passes.target.machine import Machine
from tilewright.runtime.engine import Engine
from tilewright.support.cache import Cache
from tilewright.tuning.predict import cost_model, predicted_schedule
from tilewright.tuning.tuner import tuned_schedules


def plan_kernels(
    optimised: KernelGraph,
    context: CompileContext,
    given: Mapping[Kernel, Schedule] | None = None,
    lowered: dict[Kernel, LoweredKernel] | None = None,
) -> Plan:
    """A graph's plan. A kernel takes its given schedule, or else its measured winner, or else the predicted one.

    The kernels in `lowered` are taken as they are, and the others are added to it.
    """
    lowered = {} if lowered is None else lowered
    engine, options = context.engine, context.options
    cache, machines = Cache(), kernel_machines(optimised.instances, engine.machine)
    known = {**tuned_schedules(optimised, engine, options, context.tuner), **(given or {})}
    states = cache_states(optimised.calls)

    def is_legal(kernel: Kernel, schedule: Schedule) -> bool:
        if schedule == LIBRARY:
            return options.library and has_library_call(kernel, machines[kernel])
        return space_of(kernel, machines[kernel]).is_legal(schedule)

    def schedule_of(kernel: Kernel) -> Schedule:
        machine = machines[kernel]
        if kernel not in states:  # it runs once, on frozen weights
            return space_of(kernel, machine).default
        if kernel in known and is_legal(kernel, known[kernel]):
            return _steer(kernel, known[kernel], machine)
        return _steer(kernel, predicted_schedule(kernel, machine, options, states[kernel]), machine)

    def scheduled(kernel: Kernel) -> LoweredKernel:
        choice = (known.get(kernel), states.get(kernel), options.library, options.target, cost_model().digest)
        return cache.remember(
            ("tiles", engine.identity, repr((*choice, machines[kernel].tf32)), to_text(kernel)),
            lambda: apply_schedule(kernel, schedule_of(kernel), machines[kernel]),
        )

    chosen: dict[Kernel, LoweredKernel] = {}
    for call in optimised.instances:
        if call.kernel not in chosen:
            with error_context(call.name, call.origins):
                chosen[call.kernel] = lowered.get(call.kernel) or scheduled(call.kernel)
    if engine.checks_spills and not overridden.get().schedule:
        free = [x for x in states if x not in known and x not in lowered and chosen[x].schedule != LIBRARY]
        settled = sorted(f"{to_text(kernel)} {x.schedule}" for kernel, x in chosen.items())
        key = ("spills", engine.identity, cost_model().digest, *map(to_text, free), *settled)
        found = cache.remember(
            key, lambda: _without_spills(optimised, chosen, {x: machines[x] for x in free}, engine)
        )
        chosen |= zip(free, found, strict=True)
    lowered |= chosen
    return make_plan(optimised, chosen)


def _without_spills(
    optimised: KernelGraph,
    chosen: Mapping[Kernel, LoweredKernel],
    free: Mapping[Kernel, Machine],
    engine: Engine,
) -> list[LoweredKernel]:
    from tilewright.triton.spills import without_spills

    attempts = {x: gpu_model.attempts(x, machine, cost_model().gpu_forests) for x, machine in free.items()}
    return without_spills(optimised, chosen, attempts, engine)


def _steer(kernel: Kernel, schedule: Schedule, machine: Machine) -> Schedule:
    """The schedule with those of the user's knobs that the kernel can take."""
    overrides = overridden.get()
    if not overrides.schedule:
        return schedule
    if overrides.schedule.get("library") == 1 and has_library_call(kernel, machine):
        overrides.accepted.add("library")
        return LIBRARY
    space = space_of(kernel, machine)
    knobs = {
        knob: value for knob, value in overrides.schedule.items() if value in space.choices.get(knob, ())
    }
    if overrides.schedule.get("library") == 0:
        overrides.accepted.add("library")
    for start in (schedule, space.default):
        if start != LIBRARY and space.is_legal(wanted := {**start, **knobs}):
            overrides.accepted.update(knobs)
            return wanted
    return schedule
