"""The kernels of a graph that a search may spend time on, and how much each matters."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.autotune.recall import family_of, signature_of, sizes_of
from tilewright.autotune.studies import Study
from tilewright.costmodel.records import CacheState, cache_states
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.measure.platforms import platform_of
from tilewright.passes.canonical import Instance
from tilewright.passes.machine import Machine
from tilewright.passes.pipeline import Optimised
from tilewright.passes.ranges import for_range, ranges_of
from tilewright.passes.scheduling import space_of
from tilewright.passes.vendor import has_vendor
from tilewright.planning import cost_model
from tilewright.runtime.engine import Engine

OTHER_RANGES = 0.4  # their weight together, against 1 for the example's range of sizes
NAMED_OPS = 4


@dataclass(frozen=True)
class Subject:
    kernel: Kernel
    cache: CacheState
    source: str
    weight: float  # in the example's range, how often it runs
    seconds: float  # predicted

    def study(self, engine: Engine, library: bool, sampler: str) -> Study:
        kernel, machine = self.kernel, engine.machine
        return Study(
            platform=platform_of(engine),
            kernel=to_text(kernel),
            signature=signature_of(kernel),
            family=family_of(kernel, machine),
            sizes=sizes_of(kernel),
            choices=space_of(kernel, machine).choices,
            library=library and has_vendor(kernel),
            sampler=sampler,
            machine=dataclasses.asdict(machine),
            cache=dataclasses.asdict(self.cache),
            source=self.source,
        )


def subjects_of(optimised: Optimised, machine: Machine) -> Iterator[Subject]:
    """Those of the example's range of sizes come first. Each other range counts alike, however long it takes."""
    seen: dict[Kernel, Subject] = {}
    for subject in _distinct(optimised, machine):
        yield seen.setdefault(subject.kernel, subject)
    total = sum(subject.weight * subject.seconds for subject in seen.values())
    _, *others = ranges_of(optimised).diagonal()
    for key in others:
        found = list(_distinct(for_range(optimised, key), machine))
        scale = OTHER_RANGES / len(others) * total / sum(x.weight * x.seconds for x in found)
        for subject in found:
            if subject.kernel not in seen:
                yield seen.setdefault(
                    subject.kernel, dataclasses.replace(subject, weight=subject.weight * scale)
                )


def _distinct(graph: Optimised, machine: Machine) -> Iterator[Subject]:
    instances = [step for step in graph.steps if isinstance(step, Instance)]
    states, origins = cache_states(instances), {x.kernel: x.origins for x in instances}
    for kernel, count in Counter(instance.kernel for instance in instances).items():
        default, cache = space_of(kernel, machine).default, states[kernel]
        (seconds,) = cost_model().seconds(kernel, machine, [default], cache)
        ops = dict.fromkeys(origin.op.removeprefix("aten.").partition(".")[0] for origin in origins[kernel])
        yield Subject(kernel, cache, "+".join(list(ops)[:NAMED_OPS]) or "kernel", count, float(seconds))
