"""One of a bundle's builds on one device: from its stored code where that can run, and else from its IR."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import torch

from tilewright.bundle.format.archive import BundleError, Contents
from tilewright.bundle.format.constants import decode_constant
from tilewright.bundle.format.hardware import suits
from tilewright.bundle.format.native import NativeEngine, why_unusable
from tilewright.ir.index import Symbol
from tilewright.ir.program import Call, Opaque, Program, tensors_in
from tilewright.jit.target import named_targets
from tilewright.passes.plan.plan import Plan
from tilewright.passes.schedule.size_buckets import Key, SizeBuckets
from tilewright.runtime.dispatch import RangePlans
from tilewright.runtime.engine import Engine, Pinned, Run, device_target
from tilewright.runtime.wrapper_codegen import executable
from tilewright.support.forks import fork_safe_lock
from tilewright.support.targets import DEVICES, is_cpu

log = logging.getLogger("tilewright")

Entry = Mapping[str, Any]  # of the manifest


def place(contents: Contents, device: torch.device, target: str | None = None) -> Placement:
    """Picks the build that suits the device best. `target` says what to run it as."""
    builds = contents.manifest["builds"]
    if device.type not in DEVICES or (device.type == "cuda" and all(is_cpu(x["target"]) for x in builds)):
        names = ", ".join(x["target"] for x in builds)
        raise BundleError(f"the inputs are on {device}, but the bundle was compiled for {names}")
    wanted = target or device_target(device)

    def merit(build: Entry) -> tuple[Any, ...]:
        is_ready = "native" in build and not why_unusable(build["native"])
        width = build["native"]["cpu"]["vector_bytes"] if is_ready else _width_as_built(build)
        is_named = build["target"] == wanted
        return is_cpu(build["target"]) == is_cpu(wanted), is_named and bool(target), is_ready, width, is_named

    build = max(builds, key=merit)
    if wanted == "cpu" and not target and (build["target"] == "interpreter" or _width_as_built(build)):
        wanted = build["target"]
    elif wanted == "cpu" and not target and not is_cpu(build["target"]):
        message = (
            f"This bundle was compiled for {build['target']}. With inputs on the CPU it runs there, slowly"
        )
        warnings.warn(message, stacklevel=4)
    if "native" in build and is_cpu(wanted) and target in (None, build["target"]):
        if not (reason := why_unusable(build["native"])):
            return Placement(contents, build, device)
        log.info("rebuilding the bundle from its IR: %s", reason)
    return Placement(contents, build, device, _running_engine(device, wanted))


def _width_as_built(build: Entry) -> int:
    """The bytes of its vectors if this CPU can rebuild it for its own target and with its schedules, or else 0."""
    own = named_targets().get(build["target"])
    return own.vector_bytes if own and own.runs_here and suits(build["hardware"], own.machine(1)) else 0


def _running_engine(device: torch.device, target: str) -> Engine:
    from tilewright.driver.engines import cannot_run, engine_for

    engine = engine_for(device, None if device.type == "cuda" else target)
    if engine is None or not engine.runs_here:
        raise cannot_run(device, target)
    return engine


def planning_engine(target: str) -> Engine:
    """The engine for a target. It can run code only if the hardware is here."""
    from tilewright.driver.engines import engine_for

    gpus = (torch.device("cuda", number) for number in range(torch.cuda.device_count()))
    device = next((gpu for gpu in gpus if device_target(gpu) == target), torch.device("cpu"))
    engine = engine_for(device, target)
    assert engine
    return engine


class Placement:
    """One build on one device. It runs the stored code, unless it has an engine to rebuild with."""

    def __init__(
        self, contents: Contents, build: Entry, device: torch.device, engine: Engine | None = None
    ) -> None:
        self.contents, self.build, self.device, self.engine = contents, build, device, engine
        self.native = None if engine else NativeEngine(build["native"], contents.files)
        self.graphs = [Graph(self, entry) for entry in build["graphs"]]
        self.functions = {
            name: Graph(self, entry, name) for name, entry in build.get("functions", {}).items()
        }
        self.lock = fork_safe_lock()
        self._weights: dict[str, torch.Tensor] = {}

    def graph_for(self, sizes: Mapping[str, int], function: str | None = None) -> Graph:
        """A function's graph, or the first main graph that takes these sizes. The last one takes all."""
        if function:
            return self.functions[function]
        return next(x for x in self.graphs if x.entry["fixed"].items() <= sizes.items())

    def constant(self, entry: Any) -> Any:
        if isinstance(entry, dict) and "body" in entry:
            return self._body(entry)
        if not (isinstance(entry, dict) and "weight" in entry):
            return decode_constant(entry, self.device)
        flat = self.weight(entry["weight"]).view(-1).view(getattr(torch, entry["dtype"]))
        return flat.as_strided(entry["shape"], entry["strides"])

    def _body(self, entry: Entry) -> Run:
        """A branch or a loop's step, compiled from its IR."""
        from tilewright.driver.compile import compile_program
        from tilewright.driver.context import CompileContext
        from tilewright.ir.parser import parse
        from tilewright.options import Options

        options = Options(**self.contents.manifest["options"] | {"tune": "predict"}).for_bodies
        context = CompileContext(
            self.engine or _running_engine(self.device, "cpu"), options, dict(entry["static"])
        )
        constants = list(map(self.constant, entry["constants"]))
        return compile_program(cast(Program, parse(entry["body"])), context, constants, entry["loops"])

    def weight(self, name: str) -> torch.Tensor:
        """The memory that this placement's kernels read and write. On a CPU it is the bundle's own."""
        if name not in self._weights:
            with torch.inference_mode(False):
                self._weights[name] = self.contents.weights[name].to(self.device)
        return self._weights[name]

    def state(self) -> dict[str, torch.Tensor]:
        """The weights that its calls may have written, on the CPU. The first bundles do not say which those are."""
        names = self.contents.manifest.get("state", self.contents.weights)
        return {name: self._weights[name].cpu() for name in names if name in self._weights}


class Graph:
    """A build's graph, with a plan for each of several ranges of sizes. Any plan is right at every size."""

    def __init__(self, placement: Placement, entry: Entry, function: str | None = None) -> None:
        self.placement, self.entry = placement, entry
        manifest = placement.contents.manifest
        symbols = ((function and manifest["functions"][function]) or manifest["signature"])["symbols"]
        ranged = tuple(Symbol(name, None, None, symbols[name]["hint"]) for name in entry["ranged"])
        self.ranges = SizeBuckets((), ranged)
        self.stored = {tuple(key): name for key, name in entry["plans"]} if placement.native else {}
        self._runs: dict[Key, Run] = {}
        self._loaded: dict[str, Run] = {}  # by the name of a stored plan, which ranges may share
        self._rebuilt = RangePlans(self.ranges, self._rebuild)

    def run_for(self, sizes: Mapping[str, int]) -> Run:
        """The function of the plan that suits these sizes. It is loaded when it is first needed."""
        key = self.ranges.key([sizes.get(name, 1) for name in self.entry["ranged"]])
        if not self.stored:
            return self._rebuilt.run_for(key)
        if key not in self._runs:
            with self.placement.lock:
                name = self.stored[self.ranges.nearest(key, list(self.stored))]
                self._runs[key] = self._loaded[name] = self._loaded.get(name) or self._load(name)
        return self._runs[key]

    def _load(self, name: str) -> Run:
        native = self.placement.native
        assert native
        plan = native.plan(name)
        run = executable(plan, cast(Engine, native), self.constants)  # it has all that this takes
        return _with_own_results(run, plan, self.constants)

    def _rebuild(self, key: Key) -> Run:
        engine, options = self.placement.engine, self.placement.contents.manifest["options"]
        assert engine
        with self.placement.lock:
            constants = self.constants
        plan = self.plan(key, engine)
        return _with_own_results(
            engine.load_plan(plan, constants, cuda_graphs=options["cuda_graphs"]), plan, constants
        )

    @cached_property
    def constants(self) -> Sequence[Any]:
        """The weights and other objects that follow the caller's inputs."""
        return Pinned(map(self.placement.constant, self.entry["constants"]))

    def plan(self, key: Key, engine: Engine) -> Plan:
        """A plan made from the IR. It keeps its schedules if they were chosen for such hardware."""
        from tilewright.bundle.format.graph import read_graph
        from tilewright.driver.context import CompileContext
        from tilewright.driver.planning import plan_kernels
        from tilewright.options import Options

        contents, build, machine = self.placement.contents, self.placement.build, engine.machine
        other = None if key == self.ranges.first else key
        graph, schedules = read_graph(contents.files, self.entry["ir"], machine.most_operands, other)
        library = contents.manifest["options"]["library"] and build["target"] != "interpreter"
        given = schedules if suits(build["hardware"], machine) else None
        return plan_kernels(graph, CompileContext(engine, Options(library=library)), given)


def _with_own_results(run: Run, plan: Plan, constants: Sequence[Any]) -> Run:
    """Copies each result that is a weight or a view of one, since the caller may write to it or move it."""
    names = {x.name for x in plan.inputs[len(plan.inputs) - len(constants) :]}
    names |= {x.name for step in plan.steps if isinstance(step, Call) for x in step.writes}
    suspects = [
        place
        for place, output in enumerate(plan.outputs)
        if isinstance(output, Opaque)
        or any(plan.visible.get(x.name, x).name in names for x in tensors_in(output))
    ]
    storages = {x.untyped_storage() for x in constants if suspects and isinstance(x, torch.Tensor)}

    def copying(inputs: list[Any]) -> list[Any]:
        outputs = run(inputs)
        for place in suspects:
            if isinstance(x := outputs[place], torch.Tensor) and x.untyped_storage() in storages:
                outputs[place] = x.clone()
        return outputs

    return copying if storages else run
