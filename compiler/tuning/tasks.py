"""The kernels of a graph that a search may spend time on, and how much each matters."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.autotune.db.schema import Study
from tilewright.autotune.warm_start import family_of, signature_of, sizes_of
from tilewright.costmodel.records import CacheState, cache_states
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.passes.kernel.canonicalise import KernelCall
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.library import has_library_call
from tilewright.passes.lower import space_of
from tilewright.passes.quant.packing import Packing
from tilewright.passes.schedule.precision import kernel_machines
from tilewright.passes.schedule.size_buckets import for_range, ranges_of
from tilewright.passes.target.machine import Machine
from tilewright.runtime.engine import Engine
from tilewright.tuning.fingerprint import platform_of
from tilewright.tuning.predict import cost_model

OTHER_RANGES = 0.4  # their weight together, against 1 for the example's range of sizes
NAMED_OPS = 4


@dataclass(frozen=True)
class TuningTask:
    """One kernel to tune, with what a search needs to weigh it against the others."""

    kernel: Kernel
    machine: Machine
    cache: CacheState
    source: str
    format: str
    weight: float  # in the example's range, how often it runs
    seconds: float  # predicted

    def study(self, engine: Engine, library: bool, sampler: str) -> Study:
        kernel, machine = self.kernel, self.machine
        return Study(
            platform=platform_of(engine),
            kernel=to_text(kernel),
            signature=signature_of(kernel),
            family=family_of(kernel, machine),
            sizes=sizes_of(kernel),
            choices=space_of(kernel, machine).choices,
            library=library and has_library_call(kernel, machine),
            sampler=sampler,
            machine=dataclasses.asdict(machine),
            cache=dataclasses.asdict(self.cache),
            source=self.source,
            format=self.format,
        )


def subjects_of(optimised: KernelGraph, machine: Machine) -> Iterator[TuningTask]:
    """A graph's tuning tasks, first those of the example's range of sizes. Each other range counts alike."""
    seen: dict[Kernel, TuningTask] = {}
    for subject in _distinct(optimised, machine):
        yield seen.setdefault(subject.kernel, subject)
    total = sum(subject.weight * subject.seconds for subject in seen.values())
    _, *others = ranges_of(optimised).diagonal()
    for key in others:
        found = list(_distinct(for_range(optimised, key), machine))
        scale = OTHER_RANGES / len(others) * total / sum(x.weight * x.seconds for x in found)
        for subject in found:
            if subject.kernel not in seen:
                seen[subject.kernel] = subject
                yield dataclasses.replace(subject, weight=subject.weight * scale)


def _distinct(graph: KernelGraph, machine: Machine) -> Iterator[TuningTask]:
    kernel_calls = graph.calls
    states, examples = cache_states(kernel_calls), {x.kernel: x for x in kernel_calls}
    packings = {part.name: x for x in graph.prepare if isinstance(x, Packing) for part in x.results}
    machines = kernel_machines(kernel_calls, machine)
    for kernel, count in Counter(kernel_call.kernel for kernel_call in kernel_calls).items():
        default, cache = space_of(kernel, machine).default, states[kernel]
        (seconds,) = cost_model().seconds(kernel, machines[kernel], [default], cache)
        example = examples[kernel]
        weights = filter(None, (packings.get(x.memory.name) for x in example.operands.values()))
        formats = ", ".join(dict.fromkeys(map(_format_of, weights)))
        yield TuningTask(kernel, machines[kernel], cache, title_of(example), formats, count, float(seconds))


def title_of(call: KernelCall) -> str:
    """The first few ops that a kernel was made from."""
    ops = dict.fromkeys(origin.op.removeprefix("aten.").partition(".")[0] for origin in call.origins)
    return "+".join(list(ops)[:NAMED_OPS]) or "kernel"


def _format_of(packing: Packing) -> str:
    name = packing.layout.format.name
    return f"{name} with {packing.activations} activations" if packing.activations else name
