"""Races eager, Inductor and Tilewright on one workload, in bfloat16 and in turns. `day.py race` runs all of them.

Contenders join one at a time. Each is checked, and then all so far are timed, so a crash loses none of the earlier.
At the end each is profiled.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import rehearsal
import torch
from reporting import alone, attempt, report
from torch.utils._pytree import tree_leaves, tree_map_only
from workloads import WORKLOADS, Workload, in_type

import tilewright

LAYERS = 2
CHECKS = 5  # the third call replays a CUDA graph, and a race in a kernel need not show in each
ROUNDS = {"cuda": 30, "cpu": 3}
LEAST_SECONDS = 0.2  # of one timing; its first third lets the GPU's clocks rise
PROFILED = 5  # calls

Run = Callable[[], torch.Tensor]


def step(
    model: Callable[..., Any], inputs: dict[str, Any], weights: list[torch.Tensor] | None
) -> torch.Tensor:
    """The first result, or with `weights` the gradient of the first of them."""
    with torch.set_grad_enabled(weights is not None):
        result = tree_leaves(model(**inputs))[0]
    return result if weights is None else torch.autograd.grad(result, weights, result.detach())[0]


def contenders(
    workload: Workload, model: torch.nn.Module, device: str, max_autotune: bool
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each name, and what makes the function. Those that are least likely to fail come first."""

    def ours(**options: Any) -> Any:
        from tilewright.faults import FallbackWarning

        warnings.simplefilter("error", FallbackWarning)  # or eager's time would pass for ours
        target = None if device == "cuda" else "interpreter"
        return torch.compile(
            model, backend="tilewright", options=workload.options | options | {"target": target}
        )

    inductor = partial(torch.compile, model)
    yield "eager", lambda: model
    if device == "cuda":
        yield "inductor", inductor
        yield "inductor, graphs", partial(inductor, mode="reduce-overhead")
    yield from workload.rivals.items()
    yield "tilewright", ours
    yield "tilewright, graphs", partial(ours, cuda_graphs=True)
    yield "tilewright, own kernels and graphs", partial(ours, library=False, strict=True, cuda_graphs=True)
    if max_autotune:
        yield "inductor, max-autotune", partial(inductor, mode="max-autotune")


def rounded(model: torch.nn.Module, format: str) -> torch.nn.Module:
    """A copy whose matrices have the values that the format keeps."""
    model = copy.deepcopy(model)
    for weight in (x.detach() for x in model.parameters() if x.dim() == 2):
        weight.copy_(tilewright.dequantize(tilewright.quantize(weight, format)))
    return model


def seconds_of(run: Run, device: str) -> tuple[float, float]:
    """The time until the device has finished, and that until the call returns."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    returned = time.perf_counter()
    synchronize()
    return time.perf_counter() - start, returned - start


def timed(runs: dict[str, Run], device: str) -> dict[str, dict[str, float]]:
    """The median of each, and the distance of its quartiles as a share of that."""
    one_round = sum(seconds_of(run, device)[0] for run in runs.values())
    rounds: list[list[tuple[float, float]]] = []
    with alone(3 + 10 * ROUNDS[device] * one_round):
        end = time.perf_counter() + LEAST_SECONDS
        while len(rounds) < ROUNDS[device] or time.perf_counter() < end:
            rounds.append([seconds_of(run, device) for run in runs.values()])
    figures = {}
    for name, own in zip(runs, zip(*rounds[len(rounds) // 3 :], strict=True), strict=True):
        wholes, hosts = zip(*own, strict=True)
        (low, median, high), host = statistics.quantiles(wholes), statistics.median(hosts)
        figures[name] = {"ms": 1e3 * median, "spread": (high - low) / median, "host ms": 1e3 * host}
    return figures


def kernels_of(run: Run) -> list[tuple[str, float]]:
    """The kernels and copies of one call in order, with their microseconds on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED):
            seconds_of(run, "cuda")
    events = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    return [(x.name[:100], round(x.device_time, 1)) for x in events[-(len(events) // PROFILED) :]]


def race(workload: Workload, device: str, max_autotune: bool, skipped: Sequence[str]) -> None:
    def running(function: Any, owner: torch.nn.Module, given: dict[str, Any]) -> Run:
        own = tree_map_only(torch.Tensor, torch.clone, given)
        for name in own.keys() & {"keys", "values"}:  # or Inductor records no graph that writes the cache
            torch._dynamo.mark_static_address(own[name])
        return partial(step, function, own, list(owner.parameters()) if workload.backward else None)

    def in_float32(copied: torch.nn.Module) -> torch.Tensor:
        exact, wide_inputs = in_type((copied, inputs), torch.float32, device)
        return running(exact, exact, wide_inputs)()

    torch._dynamo.config.recompile_limit = 64  # each contender counts, and beyond it Dynamo runs eager
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = in_type(workload.build(LAYERS), torch.bfloat16, device)
    want = ours_want = in_float32(copy.deepcopy(model))
    if format := workload.options.get("weights"):
        ours_want = in_float32(rounded(model, format))

    runs: dict[str, Run] = {}
    checks: dict[str, dict[str, float]] = {}
    times: dict[str, dict[str, float]] = {}
    for name, make in contenders(workload, model, device, max_autotune):
        if name != "eager" and any(text in name for text in skipped):
            continue
        with attempt(name):
            start, own = time.perf_counter(), ours_want if name.startswith("tilewright") else want
            run = running(make(), model, inputs)
            errors = torch.stack([(run().float() - own).norm() / own.norm() for _ in range(CHECKS)])
            checks[name] = {"error": errors.max().item(), "seconds to start": time.perf_counter() - start}
            if not checks[name]["error"] <= 2 * checks["eager"]["error"] + 2**-8:
                raise AssertionError(
                    f"errors of {errors.numpy(force=True)}; eager's is {checks['eager']['error']:.2g}"
                )
            times = {who: x | checks[who] for who, x in timed(runs | {name: run}, device).items()}
            report(times)
            runs[name] = run
    if device == "cuda":
        # The profiler takes seconds to start, and slows every later launch.
        with attempt("the profile"):
            kernels_of(runs["eager"])
            with alone(30):
                report({name: times[name] | {"kernels": kernels_of(run)} for name, run in runs.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="its name")
    parser.add_argument("--max-autotune", action="store_true", help="also race that mode of Inductor")
    parser.add_argument("--skip", action="append", default=[], help="contenders whose names hold this")
    parser.add_argument(
        "--rehearse", action="store_true", help="in the interpreter, where times mean nothing"
    )
    arguments = parser.parse_args()
    named = {
        x.name: x for x in ((*rehearsal.WORKLOADS, *rehearsal.FAULTY) if arguments.rehearse else WORKLOADS)
    }
    if arguments.workload not in named:
        parser.error(f"the workloads are {'; '.join(named)}")
    device = "cpu" if arguments.rehearse else "cuda"
    race(named[arguments.workload], device, arguments.max_autotune, arguments.skip)


if __name__ == "__main__":
    main()
