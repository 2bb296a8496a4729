"""Races every entry of PyTorch's op database against eager, on one of its float32 samples made large.

    python benchmarks/op_speeds.py [--backward] [NAME ...]

A speed is eager's time, plus that of an empty compiled call, over ours. Rows are added to the output file as they
end, and those that it already has are not run again.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import logging
import math
import resource
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tilewright.bench.race import seconds_of

ELEMENTS = 1 << 19  # of the largest operand
SAMPLES = 30  # that are looked at
MOST_SECONDS = 0.1  # of one call in eager
MOST_BYTES = 6 << 30
ROUNDS, BURST_SECONDS = 3, 0.008

Arguments = tuple[Any, Sequence[Any], dict[str, Any]]

# Which dimensions of which operands grow. The first way that eager accepts is taken.
GROWTHS: tuple[Callable[[int, int], bool], ...] = (
    lambda operand, dim: operand == 0 or dim < 2,
    lambda operand, dim: True,
    lambda operand, dim: operand == 0,
    lambda operand, dim: operand == 0 and dim != 1,
    lambda operand, dim: dim == 0,
    lambda operand, dim: operand == dim == 0,
)


def enlarged(arguments: Arguments) -> Iterator[Arguments]:
    """The arguments with their tensors repeated along some dimensions, which keeps their values valid."""
    leaves, spec = tree_flatten(arguments, lambda x: type(x) is torch.Size)
    places = [
        i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.dim() and x.layout is torch.strided
    ]
    for grows in GROWTHS if places else ():
        masks = {
            i: [grows(n, d) and size > 1 for d, size in enumerate(leaves[i].shape)]
            for n, i in enumerate(places)
        }
        factors = [
            (ELEMENTS / max(leaves[i].numel(), 1)) ** (1 / sum(mask))
            for i, mask in masks.items()
            if any(mask)
        ]
        if factors:
            new = {
                i: leaves[i].detach().repeat([round(min(factors)) if x else 1 for x in mask])
                for i, mask in masks.items()
            }
            yield tree_unflatten(
                [new[i].requires_grad_(x.requires_grad) if i in new else x for i, x in enumerate(leaves)],
                spec,
            )


def caller(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, args, kwargs: op(x, *args, **kwargs)


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def runner(function: Callable[..., Any], arguments: Arguments, backward: bool) -> Callable[[], Any]:
    sources = [x for x in tensors_in(arguments) if x.requires_grad]

    def step() -> Any:
        root = next(x for x in tensors_in(function(*arguments)) if x.requires_grad)
        return torch.autograd.grad(root, sources, root.detach(), allow_unused=True)

    return step if backward else partial(function, *arguments)


def workload(op: Any, function: Callable[..., Any], backward: bool) -> Arguments | None:
    """The first enlargement, of the largest samples, that eager runs."""
    torch.manual_seed(0)
    samples = itertools.islice(op.sample_inputs("cpu", torch.float32, requires_grad=backward), SAMPLES)
    small = sorted(
        ((x.input, x.args, x.kwargs) for x in samples), key=lambda x: -sum(map(Tensor.numel, tensors_in(x)))
    )
    for arguments in (large for x in small[:4] for large in enlarged(x)):
        with contextlib.suppress(Exception):
            run = runner(function, arguments, backward)
            is_modest = sum(map(Tensor.numel, tensors_in(traced(function, arguments)))) <= 16 * ELEMENTS
            if is_modest and seconds_of(run) < 5 * MOST_SECONDS and seconds_of(run) < MOST_SECONDS:
                return arguments
    return None


def traced(function: Callable[..., Any], arguments: Arguments) -> Any:
    """The results without their values, or nothing where they depend on values."""
    with contextlib.suppress(Exception), torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        return function(*arguments)


def race(function: Callable[..., Any], arguments: Arguments, backward: bool) -> list[float]:
    """The seconds of a call in eager, and of ours."""
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="tilewright", options={"freeze": True})
    runs = [runner(x, arguments, backward) for x in (function, compiled)]
    times: list[list[float]] = [[], []]
    for _, (run, found) in itertools.product(range(ROUNDS), zip(runs, times, strict=True)):
        run()
        found += (seconds_of(run) for _ in range(min(math.ceil(BURST_SECONDS / seconds_of(run)), 100)))
    return list(map(statistics.median, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="entries such as add or max.binary; by default all")
    parser.add_argument("--backward", action="store_true", help="time the gradients too")
    parser.add_argument("--out", type=Path, default=Path("build/op-speeds.jsonl"))
    settings = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))  # some enlargements ask for far more
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    # The database's own seeding would hide an op from Dynamo.
    common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    backward, speeds = settings.backward, []
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    lines = settings.out.read_text().splitlines() if settings.out.exists() else []
    known = {row["name"]: row for row in map(json.loads, lines) if row["backward"] == backward}
    _, empty_call = race(lambda x, *_: x + 1, (torch.ones(2, requires_grad=backward), (), {}), backward)
    for op in common_methods_invocations.op_db:
        types = op.supported_backward_dtypes("cpu") if backward else op.supported_dtypes("cpu")
        if torch.float32 not in types or op.full_name not in (settings.names or [op.full_name]):
            continue
        if not (row := known.get(op.full_name)):
            function = caller(op.op)
            if not (arguments := workload(op, function, backward)):
                continue
            eager, ours = race(function, arguments, backward)
            row = {
                "name": op.full_name,
                "backward": backward,
                "eager": eager,
                "speed": (eager + empty_call) / ours,
            }
            row["shapes"] = [list(x.shape) for x in tensors_in(arguments)][:4]
            with settings.out.open("a") as file:
                print(json.dumps(row), file=file)
        speeds.append(row["speed"])
        print(
            f"{row['name']:44} {row['speed']:6.2f}x of {1e6 * row['eager']:7.0f} us  {row['shapes']}",
            flush=True,
        )
    level = sum(x >= 0.95 for x in speeds)
    print(f"{level} of {len(speeds)} at 0.95x or more; {sum(x < 0.5 for x in speeds)} under 0.5x")
    print(
        f"Geometric mean {statistics.geometric_mean(speeds):.2f}x. An empty call takes {1e6 * empty_call:.0f} us"
    )


if __name__ == "__main__":
    main()
