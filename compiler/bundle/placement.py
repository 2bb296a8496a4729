"""One of a bundle's builds on one device: from its stored code where that can run, and else from its IR."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from tilewright.bundle.archive import BundleError, Contents
from tilewright.bundle.constants import decode_constant
from tilewright.bundle.native import NativeEngine, why_unusable
from tilewright.ir.index import Symbol
from tilewright.passes.plan import Plan
from tilewright.passes.ranges import Key, Ranges
from tilewright.runtime.engine import Pinned
from tilewright.runtime.executable import executable

if TYPE_CHECKING:
    from tilewright.runtime.engine import Engine

log = logging.getLogger("tilewright")

Run = Callable[[list[Any]], list[Any]]
Entry = Mapping[str, Any]  # of the manifest


def is_cpu(target: str) -> bool:
    return target.startswith("cpu")


def place(contents: Contents, device: torch.device, target: str | None = None) -> Placement:
    """Picks the build that suits the device best. `target` says what to run it as."""
    builds = contents.manifest["builds"]
    if device.type not in ("cpu", "cuda") or (
        device.type == "cuda" and all(is_cpu(x["target"]) for x in builds)
    ):
        names = ", ".join(x["target"] for x in builds)
        raise BundleError(f"the inputs are on {device}, but the bundle was compiled for {names}")
    wanted = target or device_target(device)

    def merit(build: Entry) -> tuple[Any, ...]:
        is_ready = "native" in build and not why_unusable(build["native"])
        width = build["native"]["cpu"]["vector_bytes"] if is_ready else 0
        is_named = build["target"] == wanted
        return is_cpu(build["target"]) == is_cpu(wanted), is_named and bool(target), width, is_named

    build = max(builds, key=merit)
    if wanted == "cpu" and not target and build["target"] == "interpreter":
        wanted = "interpreter"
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


def device_target(device: torch.device) -> str:
    if device.type != "cuda":
        return "cpu"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return f"hip:{properties.gcnArchName.partition(':')[0]}"
    return f"cuda:{properties.major}{properties.minor}"


def _running_engine(device: torch.device, target: str) -> Engine:
    from tilewright.targets import cannot_run, engine_for

    engine = engine_for(device, None if device.type == "cuda" else target)
    if engine is None or not engine.runs_here:
        raise cannot_run(device, target)
    return engine


def planning_engine(target: str) -> Engine:
    """It runs here only if the hardware is here."""
    from tilewright.targets import engine_for

    gpus = (torch.device("cuda", number) for number in range(torch.cuda.device_count()))
    engine = engine_for(
        next((gpu for gpu in gpus if device_target(gpu) == target), torch.device("cpu")), target
    )
    assert engine
    return engine


class Placement:
    """Without an engine to rebuild with, it runs the stored code."""

    def __init__(
        self, contents: Contents, build: Entry, device: torch.device, engine: Engine | None = None
    ) -> None:
        self.contents, self.build, self.device, self.engine = contents, build, device, engine
        self.native = None if engine else NativeEngine(build["native"], contents.files)
        self.graphs = [Graph(self, entry) for entry in build["graphs"]]
        self.lock = threading.Lock()
        self._weights: dict[str, torch.Tensor] = {}

    def graph_for(self, sizes: Mapping[str, int]) -> Graph:
        """The last graph takes all sizes."""
        return next(x for x in self.graphs if x.entry["fixed"].items() <= sizes.items())

    def constant(self, entry: Any) -> Any:
        if not (isinstance(entry, dict) and "weight" in entry):
            return decode_constant(entry, self.device)
        name = entry["weight"]
        if name not in self._weights:
            self._weights[name] = self.contents.weights[name].to(self.device).view(-1)
        flat = self._weights[name].view(getattr(torch, entry["dtype"]))
        return flat.as_strided(entry["shape"], entry["strides"])


class Graph:
    """It has a plan for each of several ranges of sizes. Any of them is right at every size."""

    def __init__(self, placement: Placement, entry: Entry) -> None:
        self.placement, self.entry = placement, entry
        symbols = placement.contents.manifest["signature"]["symbols"]
        self.ranges = Ranges((), tuple(Symbol(x, None, None, symbols[x]["hint"]) for x in entry["ranged"]))
        self.stored = {tuple(key): name for key, name in entry["plans"]} if placement.native else {}
        self._runs: dict[Key, Run] = {}

    def key_for(self, sizes: Mapping[str, int]) -> Key:
        return self.ranges.key([sizes[name] for name in self.entry["ranged"]])

    def run(self, key: Key) -> Run:
        if key not in self._runs:
            with self.placement.lock:
                nearest = self.ranges.nearest(key, list(self.stored)) if self.stored else key
                if nearest not in self._runs:
                    self._runs[nearest] = self._load(nearest)
                self._runs[key] = self._runs[nearest]
        return self._runs[key]

    def _load(self, key: Key) -> Run:
        native: Any = self.placement.native
        if native:
            return executable(native.plan(self.stored[key]), native, self.constants)
        engine: Any = self.placement.engine
        if engine.device.type == "cpu":
            return executable(self.plan(key, engine), engine, self.constants)
        from tilewright.triton.graphs import gpu_executable

        cuda_graphs = self.placement.contents.manifest["options"]["cuda_graphs"]
        return gpu_executable(self.plan(key, engine), engine, list(self.constants), False, cuda_graphs)

    @cached_property
    def constants(self) -> Sequence[Any]:
        """The weights and other objects that follow the caller's inputs."""
        return Pinned(map(self.placement.constant, self.entry["constants"]))

    def plan(self, key: Key, engine: Engine) -> Plan:
        """Made from the IR. It keeps its schedules if they were chosen for such hardware."""
        from tilewright.bundle.graph_format import read_graph
        from tilewright.options import Options
        from tilewright.planning import plan_kernels, plan_range

        contents, build = self.placement.contents, self.placement.build
        graph, schedules = read_graph(contents.files, self.entry["ir"], engine.machine.most_operands)
        options = Options(
            library=contents.manifest["options"]["library"] and build["target"] != "interpreter"
        )
        if key != self.ranges.first:
            return plan_range(graph, key, engine, options)
        return plan_kernels(
            graph, engine, options, schedules if build["hardware"] == hardware(engine) else None
        )


def hardware(engine: Engine) -> str:
    """Equal where the same schedules are good."""
    return repr(engine.machine)
