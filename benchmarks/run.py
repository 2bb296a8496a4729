"""Run benchmarks, each in a process of its own, and print Markdown tables. Keep the machine otherwise idle.

Times are medians, with half the distance between the quartiles. "against X" is X's time over Tilewright's.
"""

from __future__ import annotations

import argparse
import inspect
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attention
import compile_cost
import compile_time
import generation
import inference
import lanes
import layers
import llama_cpp
import low_precision
import racing
import results
import serving
import torch
import training
from contenders import CONTENDERS
from harness import Row
from processes import in_fresh_process, others_cpu_seconds

Benchmark = Callable[[argparse.Namespace], Iterator[Row]]

RACE = (racing.race, racing.int8, racing.memory)
BENCHMARKS: dict[str, Benchmark] = {
    function.__name__: function
    for function in (
        *RACE,
        *(llama_cpp.decode, generation.chat, generation.encoder_decoders, generation.sentences),
        *(inference.matmul, inference.shapes, inference.generate),
        *(attention.attention, attention.attention_memory, attention.decoding),
        *(low_precision.gemv, low_precision.batches, low_precision.quality),
        *(low_precision.calibration, layers.layers, layers.lengths, layers.convolution_training),
        *(compile_time.first_call, compile_time.bundles, compile_cost.scaling, compile_cost.overhead),
        *(training.finetune, serving.threads, serving.requests),
    )
}
MAX_OTHER_CORES = 0.1


def collect(name: str, settings: argparse.Namespace) -> tuple[list[Row], list[str]]:
    """The rows, and what went wrong. A failure keeps the rows before it."""
    rows: list[Row] = []
    try:
        rows.extend(BENCHMARKS[name](settings))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        return rows, [f"failed with {type(error).__name__}: {first_line}"]
    finally:
        lanes.stop_server()
    return rows, []


def run(name: str, settings: argparse.Namespace) -> dict[str, Any]:
    start, others = time.perf_counter(), others_cpu_seconds()
    environment = {"OMP_NUM_THREADS": str(settings.threads)}
    try:
        rows, warnings = in_fresh_process(collect, name, settings, **environment)
    except RuntimeError as error:
        rows, warnings = [], [f"its process died: {error}"]
    failed, seconds = bool(warnings), time.perf_counter() - start
    if (cores := (others_cpu_seconds() - others) / seconds) > MAX_OTHER_CORES:
        warnings.append(f"the machine was busy: other work used {cores:.1f} cores")
    about = inspect.getdoc(BENCHMARKS[name])
    return {"about": about, "rows": rows, "warnings": warnings, "failed": failed, "seconds": seconds}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    race = [function.__name__ for function in RACE]
    parser.add_argument(
        "names", nargs="*", default=race, help=f"by default the first three of: {', '.join(BENCHMARKS)}"
    )
    parser.add_argument(
        "--only", default="", metavar="A,B", help="workloads, or graphs of scaling, with these words"
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="in race; by default all")
    parser.add_argument("--budget", type=float, default=20, help="seconds for each of our searches")
    parser.add_argument(
        "--work", type=Path, default=Path("build/bench"), help="keeps what contenders compile"
    )
    parser.add_argument("--jobs", type=int, default=2, help="contenders that compile at once")
    parser.add_argument("--inductor", action="store_true", help="add Inductor as a peer in attention")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    settings = parser.parse_args()
    if unknown := [name for name in settings.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark named {', '.join(unknown)}; there are: {', '.join(BENCHMARKS)}")

    settings.work = settings.work.resolve()
    settings.work.mkdir(parents=True, exist_ok=True)
    machine, done = results.describe_machine(settings.threads), {}
    print(results.heading(machine), flush=True)
    for name in settings.names:
        done[name] = run(name, settings)
        results.save(settings.json, machine, name, done[name], keep_rows=bool(settings.only))
        print(results.section(name, done[name]), flush=True)
    print(f"{sum(result['seconds'] for result in done.values()):.0f} s; saved in {settings.json}")
    return any(result["failed"] for result in done.values())


if __name__ == "__main__":
    sys.exit(main())
