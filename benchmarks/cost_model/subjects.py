"""The kernels that the corpus times, as this machine's compiler makes them."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from architectures import ARCHITECTURES, is_held_out
from models import MODELS
from programs import FAMILIES, Program, generate, of_architecture

from tilewright.capture.aot import AtenGraph, trace
from tilewright.costmodel.records import CacheState
from tilewright.driver.context import CompileContext
from tilewright.driver.engines import engine_for
from tilewright.driver.optimise import pass_input
from tilewright.ir.printer import to_text
from tilewright.options import parse_options
from tilewright.passes.analysis.work import bytes_moved, flops
from tilewright.tuning.decide import PREDICTED_KINDS
from tilewright.tuning.openings import openings
from tilewright.tuning.variants import Variant

# No kernel of these models and families is trained on before the model is tested on them.
HELD_OUT = ("minilm", "t5_small", "whisper_tiny", "resnet18", "mobilenet_v2", "convolution_1d", "einsum")
# The shipped model is never trained on these families. Their records are a test's.
UNSEEN = ("dilated", "perceptron")
HELD_OUT_EACH, HELD_OUT_WORK = 7, range(800_000, 160_000_000)  # kernels that can be timed hundreds of times
LEAST_WORK = 30_000  # operations and bytes; a smaller kernel takes a microsecond under any schedule
MOST_OPERATIONS = 1e9
MOST_BYTES = 32 << 20
# The alternatives of a graph that add their kernels: so many for each of so many of its slowest kernels.
OPENINGS, ALTERNATIVES = 2, 2


@dataclass(frozen=True)
class Subject:
    kernel: str
    cache: CacheState
    source: str
    work: int


SOURCES = [*(function.__name__ for function in (*FAMILIES, *MODELS)), "architectures"]


def subjects_of(source: str, seed: int) -> list[Subject]:
    makers = {model.__name__: model for model in MODELS}
    makers |= {family.__name__: partial(generate, family, seed) for family in FAMILIES}
    makers["architectures"] = lambda: (
        of_architecture(x) for n, x in enumerate(ARCHITECTURES.values()) if not is_held_out(n)
    )
    rng = random.Random(seed)
    found = {x.kernel: x for program in makers[source]() for x in _subjects(program, source, rng)}
    return list(found.values())


def _with_alternatives(whole: Variant, rng: random.Random) -> Iterator[Variant]:
    yield whole
    slowest = sorted(whole.counts, key=lambda kernel: -whole.kernel_seconds(kernel, chooses=False))
    for opening in openings(whole, slowest[: OPENINGS + len(slowest) // 8]):
        changes = list(opening.changes(opening.start, PREDICTED_KINDS))
        weights = [1 / sum(site.kind == other.kind for other, _ in changes) for site, _ in changes]
        for site, way in rng.choices(changes, weights, k=ALTERNATIVES) if changes else ():
            yield opening.start.with_decisions({site: way})


def _subjects(program: Program, source: str, rng: random.Random) -> Iterator[Subject]:
    for variant in (x for whole in _graphs(program) for x in _with_alternatives(whole, rng)):
        for kernel, cache in variant.caches.items():
            work, size = flops(kernel), bytes_moved(kernel)
            if work + size < LEAST_WORK or work > MOST_OPERATIONS or size > MOST_BYTES:
                continue
            cache = dataclasses.replace(cache, graph_bytes=max(cache.graph_bytes, program.graph_bytes))
            yield Subject(to_text(kernel), cache, source, work + size)


def _graphs(program: Program) -> list[Variant]:
    """Optimises the program without generating code, and runs it in eager."""
    graphs, options = [], parse_options({"library": False, **program.options})
    engine = engine_for(torch.device("cpu"), None)

    def optimise(graph: AtenGraph) -> Any:
        context = CompileContext(engine, options, graph.static_inputs if graph.phase == "inference" else {})
        graphs.append(Variant(pass_input(graph.lower(strict=False).program, context), {}))
        return graph.run_in_eager

    torch._dynamo.reset()
    program.run(torch.compile(program, backend=lambda module, inputs: trace(module, inputs, optimise).run))
    return graphs
