"""Plans a workload for a GPU that is not there, without running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from workloads import Built, Workload

from tilewright.capture.aot import AtenGraph, trace
from tilewright.driver.compile import plan_program
from tilewright.driver.context import CompileContext
from tilewright.driver.optimise import optimise_program
from tilewright.ir.program import Program
from tilewright.options import parse_options
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.plan.plan import Plan
from tilewright.triton.engine import TritonEngine


@dataclass(frozen=True)
class Graph:
    program: Program
    static_inputs: Mapping[int, str]
    options: Mapping[str, Any]

    def context(self, engine: TritonEngine) -> CompileContext:
        return CompileContext(engine, parse_options(self.options), self.static_inputs)

    def optimised(self, engine: TritonEngine) -> KernelGraph:
        return optimise_program(self.program, self.context(engine))

    def plan(self, engine: TritonEngine) -> Plan:
        return plan_program(self.program, self.context(engine)).first


def engine_for(target: str) -> TritonEngine:
    """An engine that plans as it would on that GPU."""
    engine = TritonEngine(torch.device("cpu"), target)
    engine.checks_spills = True
    return engine


def without_values(workload: Workload, layers: int) -> Built:
    """The workload in bfloat16. No weight is initialised, since nothing runs."""
    with torch.device("meta"):
        model, inputs = workload.build(layers)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            dtype = torch.bfloat16 if value.is_floating_point() else value.dtype
            inputs[name] = torch.ones(value.shape, dtype=dtype)
    return model.to(torch.bfloat16).to_empty(device="cpu"), inputs


def empty_results(graph: torch.fx.GraphModule) -> Callable[[list[Any]], list[Any]]:
    """Stands in for a compiled graph."""
    values = [getattr(node, "meta", {}).get("val") for node in graph.graph.output_node().args[0]]

    def run(_inputs: list[Any]) -> list[Any]:
        return [x if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in values]

    run._boxed_call = True
    return run


def call_once(model: Callable[..., Any], inputs: Mapping[str, Any], backend: Any, backward: bool) -> None:
    torch._dynamo.reset()
    with torch.set_grad_enabled(backward):
        result = torch.compile(model, backend=backend)(**inputs)
        if backward:
            result.backward(torch.empty_like(result))


def graphs_of(
    model: Callable[..., Any], inputs: Mapping[str, Any], options: Mapping[str, Any], backward: bool = False
) -> list[Graph]:
    graphs = []

    def collect(graph: AtenGraph) -> Any:
        frozen = graph.static_inputs if graph.phase == "inference" else {}
        graphs.append(Graph(graph.lower(strict=True).program, frozen, {"library": False, **options}))
        return empty_results(graph.module)

    call_once(model, inputs, lambda module, examples: trace(module, examples, collect).run, backward)
    return graphs
