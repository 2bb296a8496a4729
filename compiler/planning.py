"""From optimised kernels to a plan: gives each kernel its schedule."""

from __future__ import annotations

from tilewright.cache import Cache
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.options import Options
from tilewright.passes.blame import blaming
from tilewright.passes.pipeline import Optimised
from tilewright.passes.plan import Plan, make_plan
from tilewright.passes.scheduling import Scheduled, apply_schedule, space_of
from tilewright.runtime.engine import Engine
from tilewright.tuning import tuned_schedules


def plan_kernels(optimised: Optimised, engine: Engine, options: Options) -> Plan:
    cache, machine = Cache(), engine.machine
    tuned = tuned_schedules(optimised, engine, options)

    def scheduled(kernel: Kernel) -> Scheduled:
        winner = tuned.get(kernel)
        return cache.remember(
            ("tiles", engine.identity, repr(winner), to_text(kernel)),
            lambda: apply_schedule(kernel, winner or space_of(kernel, machine).default, machine),
        )

    chosen: dict[Kernel, Scheduled] = {}
    for instance in optimised.instances:
        if instance.kernel not in chosen:
            with blaming(instance.name, instance.origins):
                chosen[instance.kernel] = scheduled(instance.kernel)
    return make_plan(optimised, chosen)
