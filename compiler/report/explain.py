"""Compiles a model and reports what became of it."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from tilewright.backend import compile_module
from tilewright.capture.aot import input_paths
from tilewright.ir.expr import Tensor
from tilewright.ir.index import hint
from tilewright.ir.program import Call, Kernel, Origin, View
from tilewright.options import parse_options
from tilewright.passes.alternatives import Decision
from tilewright.passes.analysis.work import bytes_moved, flops, size_in_bytes
from tilewright.passes.lower import space_of
from tilewright.passes.plan.plan import Launch, LibraryCall, Part, Plan
from tilewright.passes.quant.packing import Packing
from tilewright.passes.target.machine import Machine
from tilewright.quant.packer import dequantised, is_freed
from tilewright.report import Fallback, KernelReport, Report, SourceLine, StoredValue, WeightReport
from tilewright.report.loss import loss_between
from tilewright.runtime.engine import Engine
from tilewright.tuning.predict import cost_model
from tilewright.tuning.probe import probed_pace

_NUMBERS = itertools.count()
_PARTIAL = "it holds the parts of a split reduction, for the next kernel to merge"


def explain(model: Callable[..., Any], *inputs: Any, **options: Any) -> Report:
    """Compile `model` with the backend's options, call it once on `inputs`, and list its kernels.

    The call is a real one: whatever the model mutates is mutated. Under `torch.no_grad()` the report is for
    inference. With a target that this machine can't run, the call runs in eager. A module whose weights are quantised
    for inference is first run in eager, on copies of its inputs and buffers, to measure the loss.
    """
    parsed = parse_options(options)
    graphs: list[tuple[Plan, Engine]] = []
    layers: dict[WeightReport, None] = {}
    names = (
        {id(x): name for name, x in model.named_parameters()} if isinstance(model, torch.nn.Module) else {}
    )

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        by_path = dict(zip(input_paths(module), example_inputs, strict=True))

        def observe(plan: Plan, engine: Engine) -> None:
            graphs.append((plan, engine))
            for step in plan.prepare:
                if isinstance(step, Packing) and (weight := by_path.get(step.name)) is not None:
                    layers[layer_report(step, weight, names.get(id(weight)))] = None

        return compile_module(module, example_inputs, parsed, observe)

    def call(*args: Any) -> Any:
        return model(*args)

    # Dynamo keeps its graphs, and its count of recompiles, on the code object. A private one leaves no trace.
    call.__code__ = call.__code__.replace(co_name=f"explain_{next(_NUMBERS)}")
    is_judged = parsed.weights and isinstance(model, torch.nn.Module) and not torch.is_grad_enabled()
    want = _leaving_no_trace(model, inputs) if is_judged else None
    got = torch.compile(call, backend=backend)(*inputs)
    has_loss = is_judged and layers and all(engine.runs_here for _, engine in graphs)
    loss = loss_between(got, want, "the inputs") if has_loss else None
    return dataclasses.replace(report_of(graphs, tuple(layers)), loss=loss)


def _leaving_no_trace(model: Any, inputs: tuple[Any, ...]) -> Any:
    buffers = {name: x.clone() for name, x in model.named_buffers()}
    copies = copy.deepcopy(tree_map_only(torch.Tensor, torch.detach, inputs))
    with torch.random.fork_rng(devices=[]):
        return torch.func.functional_call(model, buffers, copies)


def report_of(graphs: Sequence[tuple[Plan, Engine]], weights: tuple[WeightReport, ...] = ()) -> Report:
    steps = [(step, plan, engine) for plan, engine in graphs for step in plan.steps]
    kernels = tuple(
        _kernel(step, plan, engine) if isinstance(step, Launch) else _library_kernel(step)
        for step, plan, engine in steps
        if isinstance(step, Launch | LibraryCall)
    )
    calls = (step for step, _, _ in steps if type(step) is Call and step.origins)
    fallbacks = tuple(Fallback(call.origins[0].op, _lines(call.origins)) for call in calls)
    decisions = tuple(_scaled(x, engine) for plan, engine in graphs for x in plan.decisions)
    return Report(len(graphs), kernels, fallbacks, weights, decisions)


def layer_report(
    packing: Packing, weight: torch.Tensor, name: str | None = None, rounded: torch.Tensor | None = None
) -> WeightReport:
    """The report on one quantised weight. `rounded` is its dequantised form, if that is at hand."""
    error = None
    if not is_freed(weight):
        original = weight.detach().double()
        rounded = dequantised(packing, weight) if rounded is None else rounded
        error = float((rounded - original).norm() / original.norm().clamp(min=1e-300))
    return WeightReport(
        name=name or packing.name,
        format=packing.layout.format.name,
        activations=packing.activations,
        shape=tuple(weight.shape),
        bytes=packing.layout.bytes,
        original_bytes=weight.numel() * weight.itemsize,
        error=error,
    )


def _scaled(decision: Decision, engine: Engine) -> Decision:
    """The decision, with any predicted times on the scale of this CPU."""
    pace = probed_pace(cost_model(), engine) if decision.source == "predicted" else 1
    before, after = pace * decision.seconds_before, pace * decision.seconds_after
    return dataclasses.replace(decision, seconds_before=before, seconds_after=after)


def _lines(origins: Iterable[Origin]) -> tuple[SourceLine, ...]:
    return tuple(
        dict.fromkeys(SourceLine(origin.file, origin.line, origin.code) for origin in origins if origin.file)
    )


def _library_kernel(call: LibraryCall) -> KernelReport:
    (result,) = call.writes
    operands = [x for x in call.args if isinstance(x, View)]
    return KernelReport(
        name=f"vendor {call.target}",
        ops=tuple(dict.fromkeys(origin.op for origin in call.origins)),
        lines=_lines(call.origins),
        flops=flops(call.kernel),
        bytes=size_in_bytes(result)
        + sum(size_in_bytes(Tensor("", x.tensor.dtype, x.shape, x.strides)) for x in operands),
        stores=(StoredValue(result.name, size_in_bytes(result), "the vendor's kernel computes it"),),
        source="",
    )


def _kernel(launch: Launch, plan: Plan, engine: Engine) -> KernelReport:
    origins = [origin for part in launch.parts for origin in part.origins]
    written: dict[str, Tensor] = {
        x.memory.name: x.memory
        for part in launch.parts
        for x in part.operands
        if x.memory.name in part.writes
    }
    stores = (
        StoredValue(name, hint(memory.numel) * memory.dtype.size, plan.reasons.get(name, _PARTIAL))
        for name, memory in written.items()
    )
    model, machine = cost_model(), engine.machine
    pace = probed_pace(model, engine)
    return KernelReport(
        name="+".join(dict.fromkeys(part.program.name for part in launch.parts)),
        ops=tuple(dict.fromkeys(origin.op for origin in origins)),
        lines=_lines(origins),
        flops=sum(flops(part.kernel) for part in launch.parts),
        bytes=sum(bytes_moved(part.kernel) for part in launch.parts),
        stores=tuple(stores),
        source=engine.source(launch),
        predicted_seconds=pace * sum(_predicted_seconds(part, machine) for part in launch.parts),
        bound_seconds=pace * sum(model.least_seconds(part.kernel, machine) for part in launch.parts),
    )


def _predicted_seconds(part: Part, machine: Machine) -> float:
    # The two parts of a split reduction are kernels of their own, with other axes than their schedule has.
    is_whole = space_of(part.kernel, machine).is_legal(part.schedule) and part.schedule.get("split", 1) == 1
    return _seconds(part.kernel, machine, tuple(part.schedule.items()) if is_whole else None)


@lru_cache(maxsize=256)
def _seconds(kernel: Kernel, machine: Machine, knobs: tuple[tuple[str, int], ...] | None) -> float:
    schedule = space_of(kernel, machine).default if knobs is None else dict(knobs)
    return float(cost_model().seconds(kernel, machine, [schedule])[0])
