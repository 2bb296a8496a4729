"""Compiles kernels under random schedules, and records their registers, spills and shared memory.

    python benchmarks/gpu/corpus.py --records 2000

Stop it at any time: the same command continues. `tilewright train` fits the model to the records.
"""

from __future__ import annotations

import argparse
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
from plans import Graph, engine_for, graphs_of, without_values
from workloads import WORKLOADS

from tilewright.costmodel.gpu.records import SHIPPED, Compiled, read_compiled, write_compiled
from tilewright.costmodel.gpu.resources import resource_features
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.passes.gpu.lower import LAUNCH_KNOBS, tile_for_gpu
from tilewright.passes.gpu.mma import mmas_of
from tilewright.passes.lower import space_of
from tilewright.passes.schedule.space import Schedule
from tilewright.passes.target.gpus import GPUS
from tilewright.passes.target.machine import Machine, gpu_machine
from tilewright.triton.codegen.settings import Settings
from tilewright.triton.compile import resources
from tilewright.triton.launcher import Launcher

# Of the records. A chain of products takes ten times as long to compile as a kernel with none.
SHARES = {"plain": 0.58, "product": 0.25, "decoding": 0.07, "chain": 0.1}
SAVE_EVERY = 25


def small_graphs() -> Iterator[Graph]:
    def attention(a, b, c):
        return F.scaled_dot_product_attention(a, b, c, is_causal=a.size(1) > 8)

    for dtype in (torch.float32, torch.float16):
        cases = [
            (lambda a, b: a @ b, (1024, 2048), (2048, 1024)),
            (lambda a, b: F.linear(a, b).relu(), (777, 1000), (1500, 1000)),
            (lambda a: a.softmax(-1), (512, 32000)),
            (lambda a: a.log_softmax(-1), (4096, 1000)),
            (lambda a: a.sum(0), (8192, 1024)),
            (lambda a: a.argmax(1), (512, 5000)),
            (lambda a: a.cumsum(1), (512, 5000)),
            (lambda a, b: a.t().tanh() + b, (1024, 2048), (2048, 1024)),
            (lambda a, b: F.conv2d(a, b, padding=1, groups=64), (8, 64, 56, 56), (64, 1, 3, 3)),
            *(
                (attention, *[(1, heads, 2048, size)] * 3)
                for heads, size in ((8, 64), (16, 128), (8, 256), (16, 80))
            ),
        ]
        for function, *shapes in cases:
            inputs = {
                name: torch.empty(shape, dtype=dtype) for name, shape in zip("abc", shapes, strict=False)
            }
            yield from graphs_of(function, inputs, {})


def kernels_by_family() -> dict[str, list[Kernel]]:
    graphs = list(small_graphs())
    for workload in WORKLOADS:
        graphs += graphs_of(*without_values(workload, 1), workload.options, workload.backward)
    calls = (call for graph in graphs for call in graph.optimised(engine_for("cuda:90")).calls)
    families: dict[str, list[Kernel]] = {family: [] for family in SHARES}
    for kernel in dict.fromkeys(call.kernel for call in calls):
        families[family_of(kernel)].append(kernel)
    return families


def family_of(kernel: Kernel) -> str:
    products = mmas_of(kernel)
    if any(product.is_nested for product in products):
        return "chain"
    if any("_codes" in tensor.name for tensor in kernel.reads):
        return "decoding"
    return "product" if products else "plain"


def is_quick(kernel: Kernel, schedule: Schedule, machine: Machine) -> bool:
    """Whether the code is short enough to compile in a second or two."""
    found = resource_features(kernel, schedule, machine)
    length = sum(
        found.get(f"{place}operations", 0) + 20 * found.get(f"{place}functions", 0) for place in ("", "loop ")
    )
    if found["scalar dot"]:
        length += found["loop results" if "loop results" in found else "results"] * found["dot depth"]
    return length <= (2500 if found.get("dots") else 700) and found["demand over limit"] <= 2


def draw(kernel: Kernel, machine: Machine, rng: random.Random, centre: Schedule | None = None) -> Schedule:
    """A schedule near `centre` or the default, as those are that a ranking must tell apart. It leans to large tiles."""
    space = space_of(kernel, machine)
    for _ in range(8):
        schedule = dict(centre or space.default)
        for key, values in space.choices.items():
            place = values.index(schedule[key]) + rng.choice(
                (-1, 0, 0, 1, 1, 2) if "block" in key else (-1, 0, 0, 1)
            )
            schedule[key] = values[min(max(place, 0), len(values) - 1)]
        if space.is_legal(schedule) and is_quick(kernel, schedule, machine):
            return schedule
    return space.default


def compile_one(kernel: Kernel, target: str, rng: random.Random) -> Compiled:
    machine = gpu_machine(target, tf32=rng.random() < 0.5)
    schedule = draw(kernel, machine, rng)
    programs, _ = tile_for_gpu(kernel, schedule, machine)
    settings = Settings(machine.gpu, machine.tf32, **{knob: schedule.get(knob, 0) for knob in LAUNCH_KNOBS})
    return compiled_record(kernel, schedule, machine, Launcher("kernel", programs[:1], settings).compile())


def compiled_record(kernel: Kernel, schedule: Schedule, machine: Machine, compiled: Any) -> Compiled:
    """What Triton's compiled kernel uses. The schedule gets the stages that it was really compiled with."""
    used = resources(compiled)
    schedule = {**schedule, "stages": compiled.metadata.num_stages}
    return Compiled(
        to_text(kernel),
        schedule,
        machine.gpu_target,
        machine.tf32,
        triton.__version__,
        used.registers,
        used.spills,
        used.shared,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--records", type=int, default=2000, help="stop once the file has this many")
    parser.add_argument("--file", type=Path, default=SHIPPED)
    parser.add_argument("--families", nargs="+", choices=SHARES, default=list(SHARES))
    arguments = parser.parse_args()
    records = read_compiled(arguments.file) if arguments.file.exists() else []
    families = kernels_by_family()
    triton.knobs.compilation.disable_line_info = True
    while len(records) < arguments.records:
        with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
            for _ in range(SAVE_EVERY):
                rng = random.Random(len(records))
                (family,) = rng.choices(arguments.families, [SHARES[name] for name in arguments.families])
                records.append(compile_one(rng.choice(families[family]), rng.choice(list(GPUS)), rng))
        write_compiled(arguments.file, records)
        print(len(records), "records", flush=True)


if __name__ == "__main__":
    main()
