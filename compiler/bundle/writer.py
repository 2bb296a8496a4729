"""Compiles a traced model for each target, and collects the contents of its bundle."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import math
import zlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewright.bundle.calls import CAUSAL_INPUTS
from tilewright.bundle.export import Traced
from tilewright.bundle.format.archive import Contents, Weights, bytes_of
from tilewright.bundle.format.constants import encode_constant
from tilewright.bundle.format.graph import write_graph
from tilewright.bundle.format.hardware import hardware
from tilewright.bundle.format.native import NativeWriter
from tilewright.bundle.last_position import at_last_position
from tilewright.bundle.loader import planning_engine
from tilewright.bundle.samples import run_in_eager
from tilewright.bundle.symbols import program_with
from tilewright.capture.captured import Body
from tilewright.cpu.engine import CpuEngine
from tilewright.driver.context import CompileContext
from tilewright.driver.optimise import optimise_program
from tilewright.driver.planning import plan_kernels
from tilewright.driver.ranges import RangePlanner
from tilewright.ir.expr import Tensor
from tilewright.ir.index import hint
from tilewright.ir.printer import to_text
from tilewright.ir.program import Call, Opaque, values_in
from tilewright.models.model import Model
from tilewright.options import Options
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.plan.plan import Plan
from tilewright.passes.quant.packing import Packing
from tilewright.passes.schedule.size_buckets import Key, SizeBuckets
from tilewright.quant.calibration import Balances, calibrated
from tilewright.quant.coded import codes_of, materialised
from tilewright.quant.packer import dequantised
from tilewright.quant.sample import Sample, forget
from tilewright.report.explain import layer_report
from tilewright.runtime.engine import Engine
from tilewright.runtime.frozen_weights import Preparation
from tilewright.support.progress import counted, doing

MOST_POINTS = 1 << 14

Weighted = Mapping[Packing, torch.Tensor]


class BundleWriter:
    """Collects a bundle's contents. Graphs and targets share each weight whose bytes are the same."""

    def __init__(
        self,
        model: Model,
        functions: Mapping[str | None, Traced],
        options: Options,
        all_ranges: bool,
        samples: Sequence[Model] | None,
    ) -> None:
        """`functions` has the main one under None. Rounding is fitted to `samples`, even if there are none."""
        self.model, self.functions, self.options = model, dict(functions), options
        self.traced = traced = functions[None]
        self.all_ranges, self._samples = all_ranges, samples
        self._fitted: dict[Hashable, torch.Tensor] = {}
        is_causal = model.step is not None and not model.step.functions
        if is_causal and all_ranges and (last := at_last_position(traced.program)):
            self.functions["last"] = replace(traced, program=last)
        manifest: dict[str, Any] = {
            "tilewright": importlib.metadata.version("tilewright"),
            "name": model.name,
            **_interface(model, functions),
            "options": {key: value for key, value in dataclasses.asdict(options).items() if key != "target"},
            "signature": traced.signature.to_json(),
            "functions": {
                name: None if x.signature is traced.signature else x.signature.to_json()
                for name, x in self.functions.items()
                if name
            },
            "pretrained": {},
            "state": [],
            "builds": [],
        }
        self.contents = Contents(manifest, {}, Weights())
        self.dequantised: dict[str, dict[str, torch.Tensor]] = {}  # by target, then by name
        self._balances: Balances = {}
        forget(x for function in functions.values() for x in function.constants)
        self._by_content: dict[Any, list[str]] = {}
        self._models_memory = {
            x.untyped_storage().data_ptr() for x in traced.constants if isinstance(x, torch.Tensor)
        }

    def add_target(self, target: str) -> None:
        engine, folder = planning_engine(target), target.replace(":", "-")
        build: dict[str, Any] = {
            "target": target,
            "hardware": hardware(engine.machine),
            "graphs": [],
            "functions": {},
        }
        native = NativeWriter(engine, f"code/{folder}") if isinstance(engine, CpuEngine) else None
        graphs: list[tuple[str | None, dict[str, int]]] = [(name, {}) for name in self.functions]
        if (
            step := self.model.step
        ):  # decoding has a graph of its own, because one token fuses otherwise than many
            graphs.insert(0, (None, {step.dims["input_ids"][1]: 1}))
        packed: dict[str, tuple[Packing, torch.Tensor, torch.Tensor]] = {}
        for number, (function, fixed) in enumerate(graphs):
            traced, path = self.functions[function], f"{folder}/{function or number}"
            is_calibrated = bool(self._samples)
            sample = (
                Sample(traced.graph, traced.example, is_calibrated=is_calibrated) if traced.graph else None
            )
            context = CompileContext(
                engine, replace(self.options, target=target), traced.static_inputs, sample
            )
            program = program_with(traced.program, {traced.signature.symbols[x]: n for x, n in fixed.items()})
            doing(f"graph {number + 1} of {len(graphs)}, fusing")
            optimised = optimise_program(program, context)
            doing("packing weights")
            originals = _originals(optimised, traced)
            sources = self._to_pack(originals)
            for packing, weight in originals.items():
                if packing.name not in packed or packing.activations:
                    packed[packing.name] = packing, weight, sources[packing]
            graph, constants = self._prepared(optimised, traced, sources)
            entry = {"fixed": fixed, "constants": constants, **self._planned(graph, context, native, path)}
            if function:
                build["functions"][function] = entry
            else:
                build["graphs"].append(entry)
        build["formats"] = self._formats(packed.values(), target)
        if native:
            build["native"] = native.entry()
            self.contents.files |= native.files
        self.contents.manifest["builds"].append(build)

    def _planned(
        self, graph: KernelGraph, context: CompileContext, native: NativeWriter | None, path: str
    ) -> dict[str, Any]:
        """Stores a graph's IR and code, and returns what the manifest says of them."""
        planner = RangePlanner(graph, context)
        plan, ranges = planner.first, planner.ranges
        entry: dict[str, Any] = {"ir": f"ir/{path}", "ranged": [symbol.name for symbol in ranges.symbols]}
        entry |= {"kernels": len(plan.launches), "calls": len(plan.steps) - len(plan.launches)}
        keys = _other_keys(ranges) if native and self.all_ranges else ()
        plans = {ranges.first: plan} | {key: planner.plan(key) for key in counted("planning range", keys)}
        others = {key: planner.schedules(key) for key in keys}
        self.contents.files |= write_graph(graph, plan.schedules, others, entry["ir"])
        if native:
            entry["plans"] = list(zip(plans, native.add_plans(list(plans.values())), strict=True))
        else:
            self.contents.files[f"code/{path}.py"] = _triton_source(plan, context.engine).encode()
        return entry

    def _prepared(
        self, optimised: KernelGraph, traced: Traced, to_pack: Weighted
    ) -> tuple[KernelGraph, list[Any]]:
        """The graph with the results of `prepare` as inputs, and without the weights that it no longer reads."""
        count = len(traced.signature.inputs)
        declared = {x.name: x for x in optimised.inputs[count:]}
        values = dict(zip(declared, traced.constants, strict=True))
        labels = dict(zip(declared, traced.names, strict=True))
        used = _values_used(optimised)
        if optimised.prepare:
            coded = {packing.source.name: x for packing, x in to_pack.items() if codes_of(x)}
            host = planning_engine("cpu")
            steps = plan_kernels(replace(optimised, steps=()), CompileContext(host)).prepare
            preparation = Preparation(steps, host, used.keys())
            sources = (
                coded[x] if x in coded else _laid_out(values[x], declared[x]) for x in preparation.sources
            )
            results = preparation(tuple(sources))
            values |= zip(preparation.results, results, strict=True)
            declared |= {name: used[name] for name in preparation.results}
        inputs = [x for name, x in declared.items() if name in used]
        constants = [self._constant(labels.get(x.name) or x.name, values[x.name], x, traced) for x in inputs]
        visible = {name: x for name, x in optimised.visible.items() if name in used or name not in declared}
        graph = replace(optimised, inputs=(*optimised.inputs[:count], *inputs), prepare=(), visible=visible)
        return graph, constants

    def _to_pack(self, weights: Weighted) -> Weighted:
        """The weights to quantise, or their calibrated stand-ins, which graphs and targets share."""
        if self._samples is None:
            return weights
        keys = {x: (x.name, x.arrangement, x.layout.format, x.layout.rotated, x.balance_of) for x in weights}
        new = {x: weight for x, weight in weights.items() if keys[x] not in self._fitted}
        fitted = calibrated(new, partial(run_in_eager, self._samples, self.traced), self._balances)
        self._fitted |= {keys[packing]: x for packing, x in fitted.items()}
        return {x: self._fitted[key] for x, key in keys.items()}

    def _constant(self, name: str, value: Any, declared: Any, traced: Traced) -> Any:
        if isinstance(value, Body):
            return self._body(name, value, value.static_in(traced.program, traced.static_inputs))
        if not isinstance(value, torch.Tensor):
            return encode_constant(value)
        tensor = _laid_out(value, declared).detach()
        order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
        span = hint(declared.span) if isinstance(declared, Tensor) else tensor.numel()
        memory = tensor.permute(order) if span == tensor.numel() else tensor.as_strided((span,), (1,))
        return {
            "weight": self._keep(name, memory),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
        }

    def _body(self, name: str, body: Body, static: Mapping[int, str]) -> Any:
        declared = body.program.inputs[len(body.arguments) :]
        constants = [
            self._body(name, value, value.static_in(body.program, static))
            if isinstance(value, Body)
            else self._constant(f"{name}.{x.name}", value, x, self.traced)
            for value, x in zip(body.constants, declared, strict=True)
        ]
        return {
            "body": to_text(body.program),
            "loops": body.loops,
            "static": list(static.items()),
            "constants": constants,
        }

    def _keep(self, name: str, memory: torch.Tensor) -> str:
        """Returns the name that it is kept under. State is shared by name, and the rest by content."""
        weights, is_state = self.contents.weights, name in self.traced.state
        memory = memory.contiguous()
        key = name if is_state else (memory.dtype, zlib.crc32(bytes_of(memory)))
        alike = self._by_content.setdefault(key, [])
        for other in alike:
            if is_state or torch.equal(*(x.view(-1).view(torch.uint8) for x in (memory, weights[other]))):
                return other
        while name in weights:
            name += "'"
        is_the_models = memory.untyped_storage().data_ptr() in self._models_memory
        weights[name] = memory.clone() if is_the_models else memory
        self.contents.manifest["state"] += [name] * is_state
        alike.append(name)
        return name

    def _formats(
        self, packed: Collection[tuple[Packing, torch.Tensor, torch.Tensor]], target: str
    ) -> list[dict[str, Any]]:
        """The report on each weight, given its packing, its original, and what was packed."""
        reports = []
        self.dequantised[target] = {}
        for packing, weight, source in counted("measuring weight", packed):
            rounded = dequantised(packing, source).to(weight.device)
            if not ((codes := codes_of(weight)) and codes.suit(packing)):  # or else eager decodes it
                self.dequantised[target][packing.name] = rounded
            reports.append(dataclasses.asdict(layer_report(packing, materialised(weight), rounded=rounded)))
        return reports


def _interface(model: Model, functions: Mapping[str | None, Traced]) -> dict[str, Any]:
    """What the manifest says of how to call the bundle."""
    signature = functions[None].signature
    if model.step is None:
        return {"inputs": str(signature), "interface": "plain"}
    if "encoder" not in functions:
        # The first release would take a quantised cache for a plain one.
        is_quantised = "groups" in signature.symbols
        return {"inputs": CAUSAL_INPUTS, "interface": "causal" + ", quantised cache" * is_quantised}
    inputs = f"{functions['encoder'].signature}, decoder_input_ids: {signature.inputs[0]}"
    return {"inputs": inputs, "interface": "encoder-decoder", "arguments": list(model.tensors)}


def _originals(optimised: KernelGraph, traced: Traced) -> Weighted:
    weights = dict(zip(traced.names, traced.constants, strict=True))
    return {x: weights[x.name] for x in optimised.prepare if isinstance(x, Packing)}


def _values_used(optimised: KernelGraph) -> dict[str, Tensor | Opaque]:
    """The values that the graph reads or returns, by the name of their memory."""
    found = list(values_in(optimised.outputs))
    for step in optimised.steps:
        if isinstance(step, Call):
            found += values_in(step.operands)
        else:
            found += (x.memory for x in step.operands.values())
    owners = (optimised.visible.get(x.name, x) for x in found)
    return {owner.name: owner for owner in owners}


def _laid_out(tensor: torch.Tensor, declared: Any) -> torch.Tensor:
    """The tensor on the CPU, with the strides that it was traced with."""
    tensor = materialised(tensor)
    if not isinstance(declared, Tensor):
        return tensor.cpu().resolve_conj().contiguous()
    if tensor.is_cpu and tensor.stride() == declared.strides:
        return tensor
    strides: Any = declared.strides
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def _other_keys(ranges: SizeBuckets) -> Sequence[Key]:
    """The ranges to compile ahead of time. A size that is 1 in the example, as a batch may be, often stays 1."""
    diagonal = list(ranges.diagonal())
    keys = [tuple(n * bool(first) for n, first in zip(key, ranges.first, strict=True)) for key in diagonal]
    # Where all sizes grow together, the schedules soon stop changing.
    keys += [key for key in diagonal if math.prod(ranges.hints(key)) <= MOST_POINTS]
    # The largest come first, since their code can serve smaller ones.
    return sorted({*keys} - {ranges.first}, reverse=True)


def _triton_source(plan: Plan, engine: Engine) -> str:
    """The plan's kernels, for people to read. Loading writes them anew from the IR."""
    from tilewright.triton.engine import TritonEngine
    from tilewright.triton.standalone import kernels_source

    assert isinstance(engine, TritonEngine)
    return kernels_source(engine, plan, tunes=False)[0]
