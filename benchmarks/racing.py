"""The race against what a user would pick instead."""

from __future__ import annotations

import contextlib
import math
import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator

import runtimes
import torch
from contenders import INT8, OURS, PEERS, Entry, bundle_file, onnx_file, openvino_file
from harness import Row, as_rows, checked_error
from lanes import Lane
from standings import SEARCH
from torch.utils._pytree import tree_map
from workloads import Workload, int8_workloads, workloads

from tilewright.bench.peaks import measure_peaks
from tilewright.bench.race import sample_in_turns

PAUSE_SECONDS = 0.06  # ONNX Runtime's threads spin for longer than OpenMP's
ENOUGH_SECONDS = 12
IN_MEMORY = "MiniLM 1x32,MiniLM 8x128,distilgpt2,SmolLM2 1x128,ViT-B 1,ResNet-50 1,ResNet-50 8"


def race(settings: Namespace) -> Iterator[Row]:
    """Whole models against every peer. Each contender has a process of its own, and they take turns."""
    for workload in workloads(settings.only):
        names = [name for name in PEERS | OURS if name == "eager" or name in (settings.contenders or [name])]
        yield {"workload": workload.name, "budget": settings.budget, **_race(workload, names, settings)}


def int8(settings: Namespace) -> Iterator[Row]:
    """Whole models in int8, on real text and photographs. Errors are against fp32, in the order of the times."""
    peers, ratios = ["ONNX Runtime", "OpenVINO"], []
    for workload in int8_workloads(settings.only):
        found = _race(workload, ["eager", *peers, "tilewright freeze", *INT8], settings)
        best = min(found[name].get("ms", math.inf) for name in peers)
        plain, calibrated = (found[name]["ms"] for name in INT8)
        against = {
            "int8 against our fp32": found["tilewright freeze"]["ms"] / plain,
            "int8 against the faster peer": best / plain,
            "calibrated against the faster peer": best / calibrated,
        }
        ratios.append(against)
        times = {name: found[name] for name in (*peers, *INT8)}
        errors = ", ".join(f"{x.get('error', math.nan):.3f}" for x in times.values())
        yield {"workload": workload.name, **times, **against, "errors": errors}
    means = {column: statistics.geometric_mean(x[column] for x in ratios) for column in ratios[0]}
    yield {"workload": "geometric mean", **means}


def memory(settings: Namespace) -> Iterator[Row]:
    """Peak MiB of a new process that opens a compiled file and calls it, beyond that of importing torch."""
    files = {"ONNX Runtime": onnx_file, "OpenVINO": openvino_file, "tilewright": bundle_file}
    for workload in workloads(settings.only or IN_MEMORY):
        if workload.dtype is not torch.float32:
            continue
        entry = Entry(workload, *workload.build(), settings.work, settings.budget)
        torch.save(entry.inputs, inputs := entry.file(".pt"))
        commands = {
            name: [sys.executable, runtimes.__file__, file(entry), inputs] for name, file in files.items()
        }
        *peers, ours = peaks = [float(subprocess.check_output(x)) for x in commands.values()]
        row = dict(zip(files, peaks, strict=True))
        yield {"workload": workload.name, **row, "against the leaner peer": min(peers) / ours}


def _race(workload: Workload, names: list[str], settings: Namespace) -> Row:
    lanes: dict[str, Lane] = {}
    found: dict[str, Row] = {}
    with contextlib.ExitStack() as stack:
        for name in names:
            # A search measures, so it starts last and alone.
            at_once = 1 if name == SEARCH else settings.jobs
            while len(starting := [x for x in lanes if x not in found]) >= at_once:
                found[starting[0]] = lanes[starting[0]].ready()
            print(f"{workload.name}: starting {name}", file=sys.stderr)
            lanes[name] = stack.enter_context(contextlib.closing(Lane(workload, name, settings)))
        found |= {name: lane.ready() for name, lane in lanes.items() if name not in found}
        want = found["eager"]["answer"]
        found = {name: _checked(name, result, want, workload) for name, result in found.items()}
        samplers = {name: lanes[name].sample for name in names if "error" in found[name]}
        before = measure_peaks()
        times = as_rows(sample_in_turns(samplers, ENOUGH_SECONDS, PAUSE_SECONDS))
    work = {name: result.pop("work", None) for name, result in found.items()}
    # A peak that is taken in a slow moment is no bound. Nor is that of fp32 a bound for bf16.
    # Training can compile graphs that it then does not run, and their work would count.
    has_bound = workload.dtype is torch.float32 and not workload.trains
    peaks = max(before, measure_peaks(), key=lambda x: x.flops)
    for name in filter(work.get, times) if has_bound else ():
        times[name]["least ms"] = 1e3 * sum(peaks.least_seconds(*kernel) for kernel in work[name])
    return {name: found[name] | times.get(name, {}) for name in names}


def _checked(name: str, result: Row, want: object, workload: Workload) -> Row:
    """A contender's row with its error. A peer that is wrong or fails is reported, but one of ours raises."""
    try:
        if "failed" in result:
            raise AssertionError(f"{name} failed: {result['failed']}")
        if "answer" not in result:
            return result
        answers = tree_map(torch.as_tensor, (result["answer"], want))
        error = checked_error(name, *answers, workload.tolerance)
    except AssertionError as problem:
        if name not in PEERS:
            raise
        return {"failed": str(problem)}
    return {"error": error, "work": result["work"]}
