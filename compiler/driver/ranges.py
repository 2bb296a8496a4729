"""The plans of a graph's ranges of sizes. They share a kernel's code unless new code would clearly save time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tilewright.costmodel.records import cache_states
from tilewright.driver.context import CompileContext
from tilewright.driver.planning import plan_kernels
from tilewright.ir.index import Axis, hint
from tilewright.ir.program import Kernel
from tilewright.passes.kernel.canonicalise import KernelCall
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.library import LIBRARY
from tilewright.passes.lower import space_of
from tilewright.passes.plan.plan import Plan
from tilewright.passes.schedule.lowered import LoweredKernel
from tilewright.passes.schedule.size_buckets import Key, for_range, ranges_of
from tilewright.passes.schedule.space import Schedule
from tilewright.tuning.predict import cost_model, predicted_seconds, stays_in_library
from tilewright.tuning.tuner import tuned_schedules

CALL_SECONDS = 1e-4  # that a call of a model takes beside its kernels
# New code must save both of these shares: of the whole call, and of the kernel's own time.
SHARE_OF_CALL, SHARE_OF_KERNEL = 0.005, 0.06
LONG_AXIS = 64

Forms = tuple[Kernel, ...]  # of one step's kernel: with this range's hints, and then as it has been lowered


def _kernels(steps: Iterable[object]) -> tuple[Kernel, ...]:
    return tuple(x.kernel for x in steps if isinstance(x, KernelCall))


def _is_general_enough(lowered: Kernel, wanted: Kernel) -> bool:
    """Whether code suits other hints. That for a short axis has small register tiles, whatever its schedule says."""
    old, new = (
        {x.name: hint(x.extent) for x in kernel.nodes if isinstance(x, Axis)} for kernel in (lowered, wanted)
    )
    return all(old.get(name, 0) >= min(extent, LONG_AXIS) for name, extent in new.items())


class RangePlanner:
    """Makes the plan of the example's range at once, and any other on request."""

    def __init__(self, graph: KernelGraph, context: CompileContext) -> None:
        self.ranges, self._graph, self._lowered = ranges_of(graph), graph, dict[Kernel, LoweredKernel]()
        self.first = plan_kernels(graph, context, lowered=self._lowered)
        self._steps, self._plans = {self.ranges.first: graph.steps}, {_kernels(graph.steps): self.first}
        self._chosen: dict[Kernel, Kernel] = {}  # the form that runs in each kernel's place
        self._seconds: dict[Kernel, float] = {}
        # Nothing more is measured, and the sample's tensors must not stay alive.
        self._context = CompileContext(context.engine, replace(context.options, tune="predict"))

    def plan(self, key: Key) -> Plan:
        wanted = for_range(self._graph, key)
        places: list[Any] = list(zip(wanted.steps, *self._steps.values(), strict=True))
        forms = [
            tuple(x.kernel for x in place) if isinstance(place[0], KernelCall) else () for place in places
        ]
        self._choose(Counter(filter(None, forms)), wanted)
        steps = tuple(
            next((x for x in place if own and x.kernel == self._chosen[own[0]]), place[0])
            for place, own in zip(places, forms, strict=True)
        )
        kernels = _kernels(steps)
        if kernels not in self._plans:
            self._plans[kernels] = plan_kernels(
                replace(wanted, steps=steps), self._context, lowered=self._lowered
            )
        self._steps[key] = steps
        return self._plans[kernels]

    def schedules(self, key: Key) -> list[Schedule]:
        """The schedule of each call of a kernel, in a range that has been planned."""
        return [self._lowered[x].schedule for x in _kernels(self._steps[key])]

    def _choose(self, counts: Counter[Forms], wanted: KernelGraph) -> None:
        """Settles which form to run of each kernel that no earlier range has had."""
        engine, options, model = self._context.engine, self._context.options, cost_model()
        machine, tuned = engine.machine, tuned_schedules(wanted, engine, options)
        states = cache_states(wanted.calls)
        times: dict[Forms, dict[Kernel, float]] = {}
        for forms in counts:
            kernel, *made = dict.fromkeys(forms)
            if kernel in self._chosen:
                continue
            self._chosen[kernel] = kernel
            if kernel in tuned or stays_in_library(kernel, machine, options):
                continue
            default, schedules = (
                space_of(kernel, machine).default,
                {x: self._lowered[x].schedule for x in made},
            )
            alike = {
                x: own for x, own in schedules.items() if own != LIBRARY and own.keys() == default.keys()
            }
            seconds = model.seconds(kernel, machine, [default, *alike.values()], states[kernel])
            self._seconds[kernel], times[forms] = seconds.min(), dict(zip(alike, seconds[1:], strict=True))
        call_seconds = CALL_SECONDS + sum(n * self._seconds.get(forms[0], 0) for forms, n in counts.items())
        for forms, own in times.items():
            kernel, least_gain = forms[0], SHARE_OF_CALL * call_seconds / counts[forms]
            usable = [x for x in own if own[x] < least_gain or _is_general_enough(x, kernel)]
            if kernel in self._lowered or not usable:
                continue
            best = min(usable, key=own.__getitem__)
            needed = own[best] - max(least_gain, SHARE_OF_KERNEL * own[best])
            may_gain = model.least_seconds(kernel, machine, states[kernel]) < needed
            if not (may_gain and predicted_seconds(kernel, machine, states[kernel]) < needed):
                self._chosen[kernel] = best
