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
        # Nothing more is measured, and the sample's tensors must not stay alive.
        self._context = CompileContext(context.engine, replace(context.options, tune="predict"))

    def plan(self, key: Key) -> Plan:
        wanted = for_range(self._graph, key)
        tuned = tuned_schedules(wanted, self._context.engine, self._context.options)
        places: list[Any] = list(zip(wanted.steps, *self._steps.values(), strict=True))
        forms = [
            tuple(x.kernel for x in place) if isinstance(place[0], KernelCall) else () for place in places
        ]
        choices = self._choices(Counter(filter(None, forms)), wanted, tuned)
        steps = tuple(place[choices.get(x, 0)] for place, x in zip(places, forms, strict=True))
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

    def _choices(
        self, counts: Counter[Forms], wanted: KernelGraph, tuned: Iterable[Kernel]
    ) -> dict[Forms, int]:
        """Which form of each kernel to run."""
        machine, model = self._context.engine.machine, cost_model()
        states = cache_states([x for x in wanted.steps if isinstance(x, KernelCall)])
        times: dict[Forms, dict[int, float]] = {}
        for forms in (x for x in counts if not stays_in_library(x[0], machine, self._context.options)):
            default = space_of(forms[0], machine).default
            made = {number: self._lowered[x].schedule for number, x in enumerate(forms) if number}
            usable = {0: default} | {
                n: x for n, x in made.items() if x != LIBRARY and x.keys() == default.keys()
            }
            seconds = model.seconds(forms[0], machine, list(usable.values()), states[forms[0]])
            times[forms] = dict(zip(usable, counts[forms] * seconds, strict=True))
        least_gain = SHARE_OF_CALL * (CALL_SECONDS + sum(min(x.values()) for x in times.values()))

        def choice(forms: Forms) -> int:
            kernel, own = forms[0], times[forms]
            usable = [n for n in own if n and (own[n] < least_gain or _is_general_enough(forms[n], kernel))]
            if not usable or kernel in self._lowered or kernel in tuned:
                return 0
            best = min(usable, key=own.__getitem__)
            needed = own[best] - max(least_gain, SHARE_OF_KERNEL * own[best])
            may_gain = counts[forms] * model.least_seconds(kernel, machine, states[kernel]) < needed
            return (
                0
                if may_gain and counts[forms] * predicted_seconds(kernel, machine, states[kernel]) < needed
                else best
            )

        return {forms: choice(forms) for forms in times}
