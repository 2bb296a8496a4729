"""From a captured program to a plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from tilewright.cache import Cache
from tilewright.ir.expr import Tensor
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel, Program
from tilewright.options import Options
from tilewright.passes.blame import blaming
from tilewright.passes.pipeline import optimise
from tilewright.passes.plan import Plan, make_plan
from tilewright.passes.scheduling import Scheduled, apply_schedule, space_of
from tilewright.runtime.engine import Engine
from tilewright.tuning import tuned_schedules


def plan_program(
    program: Program, engine: Engine, options: Options, static_inputs: Collection[int] = ()
) -> Plan:
    cache, machine = Cache(), engine.machine
    candidates = (program.inputs[position] for position in static_inputs) if options.freeze else ()
    frozen = frozenset(value for value in candidates if isinstance(value, Tensor))
    # How schedules are chosen changes neither the kernels nor what a given schedule makes of one.
    settings = (
        engine.identity,
        repr(dataclasses.replace(options, tune="predict", budget=1)),
        _precision_flags(),
    )
    key = ("graph", *settings, *sorted(tensor.name for tensor in frozen), to_text(program, origins=True))
    optimised = cache.remember(key, lambda: optimise(program, machine, frozen))
    tuned = tuned_schedules(optimised, engine, options)

    def scheduled(kernel: Kernel) -> Scheduled:
        winner = tuned.get(kernel)
        return cache.remember(
            ("tiles", *settings, repr(winner), to_text(kernel)),
            lambda: apply_schedule(kernel, winner or space_of(kernel, machine).default, machine),
        )

    chosen: dict[Kernel, Scheduled] = {}
    for instance in optimised.instances:
        if instance.kernel not in chosen:
            with blaming(instance.name, instance.origins):
                chosen[instance.kernel] = scheduled(instance.kernel)
    return make_plan(optimised, chosen)


def _precision_flags() -> str:
    backends: Any = torch.backends
    scopes = (
        backends,
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    return repr([*(scope.fp32_precision for scope in scopes), torch.are_deterministic_algorithms_enabled()])
