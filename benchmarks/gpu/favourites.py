"""Adds compiles of the large tiles that contend for first place to the records that corpus.py keeps.

    python benchmarks/gpu/favourites.py attention cuda:90 --records 40

Such tiles nearly fill the registers, and schedules that are drawn around the default seldom reach them.
The model's own favourites come first, and then random ones.
"""

from __future__ import annotations

import argparse
import random
import tempfile
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
import triton
from corpus import compiled_record
from plans import engine_for, graphs_of

from tilewright.costmodel.gpu import model as gpu_model
from tilewright.costmodel.gpu.records import SHIPPED, Compiled, read_compiled, write_compiled
from tilewright.costmodel.gpu.reference_kernels import attention_kernel, matmul_kernel
from tilewright.costmodel.gpu.resources import rough_usage
from tilewright.ir.dtypes import DType
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.passes.gpu.heuristic import whole_axes
from tilewright.passes.gpu.lower import LAUNCH_KNOBS, tile_for_gpu
from tilewright.passes.gpu.mma import mmas_of
from tilewright.passes.gpu.space import gpu_space
from tilewright.passes.schedule.space import Schedule, block_key
from tilewright.passes.target.machine import Machine, gpu_machine
from tilewright.triton.codegen.settings import Settings
from tilewright.triton.launcher import Launcher

LEAST_REGISTERS, MOST_SPILLS = 160, 100  # by the rough estimate


def attentions() -> Iterator[Kernel]:
    for heads, length, size in ((32, 2048, 128), (24, 1000, 128), (12, 1024, 64)):
        yield attention_kernel(heads, length, size, DType.f16)
        inputs = {name: torch.empty(1, heads, length, size, dtype=torch.bfloat16) for name in ("a", "b", "c")}
        attend = partial(F.scaled_dot_product_attention, is_causal=True)
        for graph in graphs_of(lambda a, b, c, attend=attend: attend(a, b, c), inputs, {}):
            yield from (x.kernel for x in graph.optimised(engine_for("cuda:90")).calls)


def matmuls() -> Iterator[Kernel]:
    for sizes in ((4096, 4096, 4096), (1000, 3072, 768), (512, 1024, 8192)):
        yield from (matmul_kernel(*sizes, DType.bf16, depth_innermost) for depth_innermost in (False, True))


FAMILIES = {"attention": attentions, "matmul": matmuls}


def draw(kernel: Kernel, machine: Machine, rng: random.Random) -> Schedule:
    space, products = gpu_space(kernel, machine), mmas_of(kernel)
    axes = {axis for p in products if not p.is_nested for axis in p.axes} - whole_axes(kernel)
    choices = dict.fromkeys(sorted(map(block_key, axes)), (32, 64, 64, 128, 128, 256))
    choices |= {"warps": (4, 8), "stages": (2, 3, 4, 5), "split": (1,)}
    while True:
        schedule = space.default | {knob: rng.choice(values) for knob, values in choices.items()}
        rough = rough_usage(kernel, schedule, machine)
        is_large = products[0].blocks(schedule)[0] >= 64 and rough.registers >= LEAST_REGISTERS
        if is_large and rough.spills <= MOST_SPILLS and space.is_legal(schedule):
            return schedule


def compile_under(kernel: Kernel, schedule: Schedule, machine: Machine) -> Compiled:
    settings = Settings(machine.gpu, machine.tf32, **{knob: schedule.get(knob, 0) for knob in LAUNCH_KNOBS})
    launcher = Launcher("kernel", tile_for_gpu(kernel, schedule, machine)[0][:1], settings)
    return compiled_record(kernel, schedule, machine, launcher.compile())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("target")
    parser.add_argument("--records", type=int, default=40, help="how many to add")
    arguments = parser.parse_args()
    records, machine = read_compiled(SHIPPED), gpu_machine(arguments.target)
    kernels = list(FAMILIES[arguments.family]())
    known = [(x.kernel, x.schedule) for x in records if x.target == arguments.target]
    firsts = ((kernel, next(gpu_model.attempts(kernel, machine))) for kernel in kernels)
    favourites = (pair for pair in firsts if (to_text(pair[0]), pair[1]) not in known)
    triton.knobs.compilation.disable_line_info = True
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        for _ in range(arguments.records):
            rng = random.Random(len(records))
            kernel, schedule = next(favourites, None) or (x := rng.choice(kernels), draw(x, machine, rng))
            records.append(compile_under(kernel, schedule, machine))
            write_compiled(SHIPPED, records)
    print(len(records), "records")


if __name__ == "__main__":
    main()
