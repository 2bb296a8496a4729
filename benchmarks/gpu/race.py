"""Races eager, Inductor and Tilewright on a GPU, in bfloat16 and in turns. Every answer is checked first."""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS, Workload, in_type, llama_layer

LAYERS = 2
ROUNDS = 30
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
REHEARSAL = (
    Workload("a tiny Llama layer", partial(llama_layer, length=1, cached=20, sizes=TINY), {"freeze": True}),
)


def step(
    model: Callable[..., Any], inputs: dict[str, Any], weights: list[torch.Tensor] | None
) -> torch.Tensor:
    """The first result, or with `weights` the gradient of the first of them."""
    with torch.set_grad_enabled(weights is not None):
        result = tree_leaves(model(**inputs))[0]
    return result if weights is None else torch.autograd.grad(result, weights, result.detach())[0]


def race(workload: Workload, device: str) -> dict[str, Any]:
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = in_type(workload.build(LAYERS), torch.bfloat16, device)
    ours = {**workload.options, "target": None if device == "cuda" else "interpreter"}
    # Each option is a backend of its own to Dynamo, so all are compiled side by side.
    compiled = {
        "eager": model,
        "tilewright": torch.compile(model, backend="tilewright", options=ours),
        "tilewright, own kernels and graphs": torch.compile(
            model,
            backend="tilewright",
            options=ours | {"library": False, "strict": True, "cuda_graphs": True},
        ),
    }
    if device == "cuda":
        compiled |= {
            "inductor": torch.compile(model),
            "inductor, graphs": torch.compile(model, mode="reduce-overhead"),
        }

    def running(
        function: Any, weights_of: torch.nn.Module, given: dict[str, Any]
    ) -> Callable[[], torch.Tensor]:
        return partial(step, function, given, list(weights_of.parameters()) if workload.backward else None)

    exact, wide_inputs = in_type((copy.deepcopy(model), inputs), torch.float32, device)
    want = running(exact, exact, wide_inputs)()
    contenders = {name: running(function, model, inputs) for name, function in compiled.items()}
    errors = {}
    for name, run in contenders.items():
        errors[name] = [((run().float() - want).norm() / want.norm()).item() for _ in range(3)][
            -1
        ]  # a replay
    # Random weights lose a tenth or more to 4 bits. The tests check those kernels closely.
    allowed = 0.5 if "weights" in workload.options else 2 * errors["eager"] + 2**-8
    if wrong := {name: error for name, error in errors.items() if not error <= allowed}:
        raise AssertionError(f"{workload.name}: errors of {wrong}, where eager's is {errors['eager']}")

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS if device == "cuda" else 2):
        for name, run in contenders.items():
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            run()
            torch.get_device_module(device).synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
    quartiles = {name: statistics.quantiles(values) for name, values in times.items()}
    return {
        name: {"ms": q[1], "spread": (q[2] - q[0]) / q[1], "error": errors[name]}
        for name, q in quartiles.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--share", default="0/1", help="N/M: of every M workloads, only the Nth")
    parser.add_argument(
        "--rehearse", action="store_true", help="in the interpreter, where times mean nothing"
    )
    arguments = parser.parse_args()
    first, every = map(int, arguments.share.split("/"))
    device = "cpu" if arguments.rehearse else "cuda"
    card = "interpreter" if arguments.rehearse else torch.cuda.get_device_name()
    races: dict[str, Any] = {}
    results = {
        "version": 1,
        "gpu": card,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "races": races,
    }
    for workload in (REHEARSAL if arguments.rehearse else WORKLOADS)[first::every]:
        try:
            races[workload.name] = race(workload, device)
        except Exception:
            races[workload.name] = {"fault": traceback.format_exc()}
        if arguments.out:
            arguments.out.write_text(json.dumps(results, indent=1))
            shown = (
                f"{name} {x['ms']:.3f} ms" if name != "fault" else x
                for name, x in races[workload.name].items()
            )
            print(f"{workload.name}: {'; '.join(shown)}")
    return any("fault" in result for result in races.values())


if __name__ == "__main__":
    sys.exit(main())
