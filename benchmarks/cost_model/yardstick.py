"""Races the rules alone, `predict`, `search` and eager on many architectures and on generated programs.

    python benchmarks/cost_model/yardstick.py architectures programs [--part held-out] [--search 120]

A third of each is held out of all training and tuning. Each contender compiles in an empty cache. Rows are added to
the output file as they end, and those that it already has are not run again.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import programs
import torch
from architectures import ARCHITECTURES, is_held_out
from programs import Program, generate, of_architecture

from tilewright.backend import backend
from tilewright.bench.race import time_in_turns
from tilewright.driver import planning
from tilewright.passes.debug import overrides
from tilewright.passes.lower import space_of
from tilewright.support.compare import errors_between

PROGRAMS = 200
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9, torch.bfloat16: 5e-2}
RACE_SECONDS = 1
LEAST_EAGER_SECONDS = 0.5e-3  # below this, the cost of a call decides the ratio to eager
RATIOS = (
    ("predict", "rules"),
    ("search", "rules"),
    ("search", "predict"),
    ("predict", "eager"),
    ("search", "eager"),
)

Row = dict[str, Any]


def generated() -> dict[str, Callable[[], Program]]:
    """Programs from every family with plain weights in turn. The corpus's have other seeds."""

    def make(family: Callable[..., Program], number: int) -> Program:
        program = next(generate(family, f"yardstick {number}"))
        for x in (*program.inputs, *program.weights):
            if x.is_floating_point():
                x.data.normal_(std=x.shape[-1] ** -0.5 if isinstance(x, torch.nn.Parameter) else 1)
        return program

    families = itertools.cycle(x for x in programs.FAMILIES if x is not programs.low_precision)
    return {f"{x.__name__} {n}": partial(make, x, n) for n, x in zip(range(PROGRAMS), families, strict=False)}


def cases(suite: str, part: str) -> Iterator[tuple[str, Callable[[], Program]]]:
    architectures = {name: partial(of_architecture, make) for name, make in ARCHITECTURES.items()}
    for number, case in enumerate((architectures if suite == "architectures" else generated()).items()):
        if part in ("all", "held-out" if is_held_out(number) else "tuning"):
            yield case


@contextlib.contextmanager
def rules_alone() -> Iterator[None]:
    def default(kernel: Any, machine: Any, *_: Any) -> Any:
        return space_of(kernel, machine).default

    with overrides(disabled=["decide"]), mock.patch.object(planning, "predicted_schedule", default):
        yield


def race(program: Program, budget: float | None) -> Row:
    """Each contender's seconds for a call and for the first one. Ours must first give eager's answer."""
    torch._dynamo.reset()
    settings = {"rules": {}, "predict": {}} | (
        {"search": {"tune": "search", "budget": budget}} if budget else {}
    )
    runs, first = {"eager": partial(program.run, program)}, {}
    want = runs["eager"]()
    for name, options in settings.items():
        runs[name] = partial(
            program.run, torch.compile(program, backend=partial(backend, options=program.options | options))
        )
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, TILEWRIGHT_CACHE_DIR=folder),
            rules_alone() if name == "rules" else contextlib.nullcontext(),
        ):
            start = time.perf_counter()
            got = runs[name]()
            first[name] = time.perf_counter() - start
        check(name, got, want)
    return {
        "seconds": {name: x.seconds for name, x in time_in_turns(runs, RACE_SECONDS).items()},
        "first": first,
    }


def check(name: str, got: Any, want: Any) -> None:
    """Raises unless a result is right. Gradients count as one vector, since some are zero but for rounding."""
    if isinstance(want, tuple):
        got, want = ([x[0], torch.cat([gradient.flatten() for gradient in x[1]])] for x in (got, want))
    error = max(errors_between(got, want).values())
    if not error <= TOLERANCE[want[0].dtype if isinstance(want, list) else want.dtype]:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.1e}")


def summary(rows: list[Row]) -> Iterator[str]:
    yield "| speed of | against | cases | geometric mean | lowest | highest |\n|---|---|---|---|---|---|"
    for ours, other in RATIOS:
        times = [x["seconds"] for x in rows if ours in x["seconds"]]
        ratios = [x[other] / x[ours] for x in times if other != "eager" or x[other] > LEAST_EAGER_SECONDS]
        if ratios:
            figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            yield f"| {ours} | {other} | {len(ratios)} | {' | '.join(f'{x:.2f}' for x in figures)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=("architectures", "programs"))
    parser.add_argument("--part", choices=("tuning", "held-out", "all"), default="tuning")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="cases with one of these in their name"
    )
    parser.add_argument("--search", type=float, metavar="SECONDS", help="also search, with this budget")
    parser.add_argument("--out", type=Path, default=Path("build/yardstick.jsonl"))
    settings = parser.parse_args()
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    lines = settings.out.read_text().splitlines() if settings.out.exists() else []
    known = {(row["name"], row["budget"]): row for row in map(json.loads, lines)}
    for suite in settings.suites:
        rows = []
        for name, make in cases(suite, settings.part):
            if not any(text in name for text in settings.only):
                continue
            if not (row := known.get((name, settings.search))):
                torch.manual_seed(0)
                row = {"name": name, "budget": settings.search, **race(make(), settings.search)}
                with settings.out.open("a") as file:
                    print(json.dumps(row), file=file)
            rows.append(row)
            print(
                f"{name:28}", *(f"{who} {1e3 * x:8.3f} ms" for who, x in row["seconds"].items()), flush=True
            )
        print("", *summary(rows), "", sep="\n")


if __name__ == "__main__":
    main()
