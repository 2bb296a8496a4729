"""From a captured program to a plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from tilewright.cache import Cache
from tilewright.ir.expr import Tensor
from tilewright.ir.printer import to_text
from tilewright.ir.program import Program
from tilewright.options import Options
from tilewright.passes.pipeline import Optimised, optimise
from tilewright.passes.plan import Plan
from tilewright.planning import plan_kernels
from tilewright.runtime.engine import Engine


def plan_program(
    program: Program, engine: Engine, options: Options, static_inputs: Mapping[int, str] | None = None
) -> Plan:
    return plan_kernels(optimise_program(program, engine, options, static_inputs or {}), engine, options)


def optimise_program(
    program: Program, engine: Engine, options: Options, static_inputs: Mapping[int, str]
) -> Optimised:
    """`static_inputs` has the name in the model of each input that may be frozen, by its position."""
    candidates = (program.inputs[position] for position in static_inputs) if options.freeze else ()
    frozen = frozenset(value for value in candidates if isinstance(value, Tensor))
    # How schedules are chosen does not change the kernels.
    settings = (
        engine.identity,
        repr(dataclasses.replace(options, tune="predict", budget=1, cuda_graphs=False)),
        _precision_flags(),
    )
    key = ("graph", *settings, *sorted(tensor.name for tensor in frozen), to_text(program, origins=True))
    return Cache().remember(key, lambda: optimise(program, engine.machine, frozen))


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
