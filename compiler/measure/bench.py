"""Checks and times schedules through an engine, in the state that the caches have when the graph runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch

from tilewright.autotune.measure import Busy, Rejected
from tilewright.costmodel.features import Analysis
from tilewright.ir.expr import Tensor, dense_tensor
from tilewright.ir.index import Symbol, hint
from tilewright.ir.program import Kernel
from tilewright.measure.inputs import Fill, can_fault, make_inputs, matches, tolerance_of
from tilewright.measure.timing import seconds_of, time_in_turns
from tilewright.passes.canonical import Instance, Operand, tensors_of
from tilewright.passes.measures import bytes_moved, loads_in
from tilewright.passes.plan import Launch, parts_of
from tilewright.passes.schedule import Schedule
from tilewright.passes.scheduling import apply_schedule, space_of
from tilewright.runtime.engine import Engine, torch_dtype

SAMPLE_SECONDS = 3e-4  # a shorter call would mostly time Python
MAX_REPEATS = 32
MAX_COPIES = 128
MAX_COPIED_BYTES = 256 << 20

Contents = dict[Tensor, torch.Tensor]


class Bench:
    """A measuring function for the kernels of one graph."""

    def __init__(self, instances: Sequence[Instance], engine: Engine) -> None:
        self._engine = engine
        self._examples = {instance.kernel: instance for instance in instances}
        self._computed = {x.operands[t].memory.name for x in instances for t in x.kernel.writes}
        sizes = {kernel: bytes_moved(kernel) for kernel in self._examples}
        self._graph_bytes = sum(sizes[instance.kernel] for instance in instances)
        self._loaded: dict[Kernel, list[_Loaded]] = {}
        self._workload: _Workload | None = None

    def __call__(self, kernel: Kernel, schedules: Sequence[Schedule]) -> list[float]:
        try:
            return self._measure(kernel, schedules)
        except (Busy, Rejected):
            raise
        except Exception as error:
            raise Rejected(f"{type(error).__name__}: {error}") from error

    def _measure(self, kernel: Kernel, schedules: Sequence[Schedule]) -> list[float]:
        device = self._engine.device
        if device.type != "cpu" and can_fault(kernel):
            raise Rejected("a bad made-up index would leave the GPU unusable")
        # Only the code of each kernel's latest measurement is kept, and only the latest kernel's tensors.
        before = self._loaded.get(kernel, [])
        loaded = self._loaded[kernel] = [
            next((x for x in before if x.schedule == schedule), None)
            or _Loaded(kernel, schedule, self._engine)
            for schedule in schedules
        ]
        if self._workload is None or self._workload.kernel is not kernel:
            self._workload = None
            self._workload = self._make_workload(kernel, loaded[0])
        workload = self._workload
        for candidate in loaded[1:]:
            if not workload.is_reproduced_by(candidate):
                raise Rejected("its output differs from the incumbent's")
        return time_in_turns([partial(workload.sample, x, device) for x in loaded])

    def _make_workload(self, kernel: Kernel, incumbent: _Loaded) -> _Workload:
        for fill in Fill:
            contents = make_inputs(kernel, fill, self._engine.device)
            try:
                expected = incumbent.outputs_for(contents)
            except (IndexError, RuntimeError):
                continue
            if not any(output.isnan().any() for output in expected):
                return _Workload(kernel, contents, expected, self._copies(kernel, contents))
        raise Rejected("found no valid inputs")

    def _copies(self, kernel: Kernel, contents: Contents) -> list[Contents]:
        """Between two uses of a weight, the whole graph's data passes through the caches.

        Taking turns among copies of that total size leaves each as far away as it will be in the model.
        """
        operands = self._examples[kernel].operands
        weights = [t for t in kernel.reads if operands[t].memory.name not in self._computed]
        size = sum(contents[tensor].nbytes for tensor in weights)
        count = min(math.ceil(self._graph_bytes / size), MAX_COPIED_BYTES // size, MAX_COPIES) if size else 1
        if count <= 1:
            return [contents]
        copies = [dict(contents) for _ in range(count)]
        for tensor in weights:
            original = contents[tensor]
            padded = -(-len(original) // 64) * 64  # each copy starts a cache line
            block = self._engine.allocate_weight(count * padded, original.dtype)
            rows = block.view(count, padded)[:, : len(original)].copy_(original)
            for copy, row in zip(copies, rows, strict=True):
                copy[tensor] = row
        return copies


class _Loaded:
    """A schedule's code, which is gone when this is. A short kernel is repeated within one native call."""

    def __init__(self, kernel: Kernel, schedule: Schedule, engine: Engine) -> None:
        self.kernel, self.schedule = kernel, schedule
        machine, space = engine.machine, space_of(kernel, engine.machine)
        estimate = Analysis(kernel, space, machine).seconds(space.default)
        self.repeats = max(min(int(SAMPLE_SECONDS / estimate), MAX_REPEATS), 1)
        self._tensors = tensors_of(kernel)
        symbols = [node for node in kernel.nodes if isinstance(node, Symbol)]
        self._sizes = tuple(map(hint, symbols))
        scheduled = apply_schedule(kernel, schedule, machine)
        instances = [self._instance(number, symbols) for number in range(self.repeats)]
        launches = [Launch((part,)) for instance in instances for part in parts_of(instance, scheduled)]
        names = [x.memory.name for instance in instances for x in instance.operands.values()]
        memory = {x.memory.name: x.memory for launch in launches for x in launch.parts[0].operands}
        temporaries = [] if engine.joins_launches else [memory[name] for name in memory if name not in names]
        self._temporaries = [
            torch.empty(hint(t.numel), dtype=torch_dtype(t.dtype), device=engine.device) for t in temporaries
        ]
        external = names + [tensor.name for tensor in temporaries]
        load = getattr(engine, "load_briefly", engine.load)
        groups = [launches] if engine.joins_launches else [[launch] for launch in launches]
        self._runners = [load(group, external, symbols) for group in groups]

    def _instance(self, number: int, symbols: Sequence[Symbol]) -> Instance:
        operands = {t: Operand(dense_tensor(f"{t.name}.{number}", t.dtype, t.shape)) for t in self._tensors}
        return Instance(self.kernel, operands, {symbol: symbol for symbol in symbols}, ())

    def arguments(self, repeats: Sequence[Contents]) -> list[torch.Tensor]:
        return [contents[tensor] for contents in repeats for tensor in self._tensors] + self._temporaries

    def run(self, arguments: Sequence[torch.Tensor]) -> None:
        for runner in self._runners:
            runner(arguments, self._sizes)

    def outputs_for(self, contents: Contents) -> list[torch.Tensor]:
        """Of the first run. The repeats write to a second copy."""
        first, rest = (contents | {t: contents[t].clone() for t in self.kernel.writes} for _ in range(2))
        self.run(self.arguments([first] + [rest] * (self.repeats - 1)))
        return [first[tensor] for tensor in self.kernel.writes]


class _Workload:
    def __init__(
        self, kernel: Kernel, contents: Contents, expected: list[torch.Tensor], copies: list[Contents]
    ) -> None:
        self.kernel, self._contents, self._expected = kernel, contents, expected
        self._outputs = {tensor: contents[tensor].clone() for tensor in kernel.writes}
        self._copies = itertools.cycle([copy | self._outputs for copy in copies])
        self._updated = {load.tensor for load in loads_in(*kernel.roots)}.intersection(kernel.writes)

    def is_reproduced_by(self, candidate: _Loaded) -> bool:
        pairs = zip(candidate.outputs_for(self._contents), self._expected, strict=True)
        return all(matches(got, want, tolerance_of(self.kernel)) for got, want in pairs)

    def sample(self, loaded: _Loaded, device: torch.device) -> float:
        # Updated again and again, values would drift to denormals or infinity.
        for tensor in self._updated:
            self._outputs[tensor].copy_(self._contents[tensor])
        arguments = loaded.arguments(list(itertools.islice(self._copies, loaded.repeats)))
        return seconds_of(partial(loaded.run, arguments), device) / loaded.repeats
