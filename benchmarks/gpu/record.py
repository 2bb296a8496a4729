"""Times schedules of matmul and attention on this GPU, into a CSV file that `tilewright train` reads."""

from __future__ import annotations

import argparse
import csv
import itertools
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import triton.testing

from tilewright.costmodel.gpu_problems import TIMING_COLUMNS, problem_of
from tilewright.ir.arithmetic import torch_dtype
from tilewright.passes.canonical import Operand
from tilewright.passes.plan import Launch, Part
from tilewright.passes.scheduling import apply_schedule, space_of
from tilewright.triton.engine import TritonEngine

SCHEDULES = 16  # of each problem
MATMULS = [
    (4096, 4096, 4096),
    (128, 4096, 4096),
    (1024, 1536, 384),
    (16, 14336, 4096),
    (2048, 14336, 4096),
    (512, 512, 512),
]
ATTENTIONS = [(32, 4096, 128), (16, 4096, 64), (96, 512, 64), (32, 1024, 128), (8, 2048, 256), (96, 128, 32)]

Row = dict[str, str]


def groups(rehearse: bool) -> Iterator[list[Row]]:
    """For each problem, every config."""
    for (m, n, k), (heads, length, size) in (
        [((32, 32, 64), (1, 32, 16))] if rehearse else zip(MATMULS, ATTENTIONS, strict=True)
    ):
        sides = {
            "block_m": (16, 32, 64, 128, 256),
            "block_n": (32, 64, 128, 256),
            "num_warps": (4, 8),
            "num_stages": (1, 2, 3, 4),
        }
        for fixed, knobs in (
            (
                {"kernel": "matmul", "m": m, "n": n, "k": k, "layout": "nk"},
                sides | {"block_k": (32, 64, 128)},
            ),
            ({"kernel": "attention", "batch": 1, "heads": heads, "seq_len": length, "head_dim": size}, sides),
        ):
            configs = (
                fixed | dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values())
            )
            yield [
                {"dtype": "bf16"} | {name: str(value) for name, value in config.items()} for config in configs
            ]


def launch_of(row: Row, engine: TritonEngine) -> Launch | None:
    """None where the config is not legal. What it does not name is as in the default schedule."""
    kernel, knobs = problem_of(row)
    space = space_of(kernel, engine.machine)
    if not space.is_legal(
        schedule := {knob: knobs.get(knob, value) for knob, value in space.default.items()}
    ):
        return None
    (program,) = apply_schedule(kernel, schedule, engine.machine).programs
    return Launch((Part(program, tuple(map(Operand, program.tensors)), (), kernel, schedule, ()),))


def milliseconds(run: Callable[[], None], device: torch.device) -> float:
    if device.type == "cuda":
        return triton.testing.do_bench(
            run, warmup=5, rep=25, return_mode="median"
        )  # by events, with L2 flushed
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--rehearse", action="store_true", help="in the interpreter, where times mean nothing"
    )
    arguments = parser.parse_args()
    device = torch.device("cpu") if arguments.rehearse else torch.device("cuda", 0)
    engine = TritonEngine(device, interpret=arguments.rehearse)
    card = "interpreter" if arguments.rehearse else torch.cuda.get_device_name()
    labels = {"run": f"{card} {time.strftime('%F')}", "gpu": card, "target": engine.machine.gpu_target}
    sizes = ["m", "n", "k", "layout", "batch", "heads", "seq_len", "head_dim", "block_k"]
    with arguments.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*sorted(TIMING_COLUMNS), "target", *sizes])
        writer.writeheader()
        for group, rows in enumerate(groups(arguments.rehearse)):
            random.Random(group).shuffle(rows)
            legal = ((row, launch) for row in rows if (launch := launch_of(row, engine)))
            chosen = list(itertools.islice(legal, 3 if arguments.rehearse else SCHEDULES))
            engine.compile_all(launch for _, launch in chosen)
            declared = chosen[0][1].parts[0].program.tensors
            tensors = [torch.randn(x.shape, dtype=torch_dtype(x.dtype), device=device) for x in declared]
            for row, launch in chosen:
                run = engine.load([launch], [x.name for x in declared], [])
                elapsed = milliseconds(lambda run=run, tensors=tensors: run(tensors, ()), device)
                writer.writerow(row | labels | {"group": group, "time_ms": f"{elapsed:.5f}"})
            file.flush()


if __name__ == "__main__":
    main()
