"""The speed of a plain matmul, of symbolic sizes, and of `generate()`."""

from __future__ import annotations

import itertools
import random
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from harness import GENERATED_ONLY, Compiled, Row, checked_error, race
from pretrained import MINILM, SMOLLM, load, tokens

from tilewright.support import background

FROZEN = {**GENERATED_ONLY, "freeze": True}


def first_output(model: Callable[..., Any], inputs: Mapping[str, Any]) -> Callable[[], torch.Tensor]:
    return lambda: model(**inputs)[0]


@torch.no_grad()
def matmul(settings: Namespace) -> Iterator[Row]:
    """An fp32 matmul on two threads. Neither operand is frozen."""
    torch.set_num_threads(2)
    size = 1024
    operands = torch.randn(size, size), torch.randn(size, size)
    runners = {"torch.mm": torch.mm, "tilewright": Compiled(lambda a, b: a @ b, **GENERATED_ONLY).run}
    runners["tilewright"](*operands)
    result = race({name: partial(runner, *operands) for name, runner in runners.items()})
    yield {"size": f"{size}^3", **result, "GFLOP/s": 2 * size**3 / result["tilewright"]["ms"] / 1e6}


@torch.no_grad()
def shapes(settings: Namespace) -> Iterator[Row]:
    """Frozen MiniLM over 50 shapes, with Dynamo's automatic switch to symbolic sizes.

    Three of the shapes are then timed against a graph that was compiled for that shape alone.
    """
    model, rng = load(MINILM), random.Random(0)
    timed = [(2, 24), (4, 64), (8, 128)]
    others = [shape for shape in itertools.product(range(2, 9), range(8, 129)) if shape not in timed]
    dynamic = Compiled(model, dynamic=None, **FROZEN)
    errors = []
    for shape in timed + rng.sample(others, 50 - len(timed)):
        inputs = tokens(*shape)
        errors.append(checked_error(str(shape), dynamic.run(**inputs)[0], model(**inputs)[0]))
    yield {"tokens": f"{len(errors)} shapes", "compiles": dynamic.compiles, "error": max(errors)}
    background.wait()
    for batch, length in timed:
        runners = {"eager": model, "static": Compiled(model, **FROZEN).run, "tilewright": dynamic.run}
        inputs = tokens(batch, length)
        result = race({name: first_output(runner, inputs) for name, runner in runners.items()})
        yield {"tokens": f"{batch} x {length}", **result}


@torch.no_grad()
def generate(settings: Namespace) -> Iterator[Row]:
    """SmolLM2-135M's greedy `generate()` in fp32, with a static cache and a frozen, compiled `forward`."""
    from transformers import AutoTokenizer

    new_tokens = 24
    prompt = AutoTokenizer.from_pretrained(SMOLLM)("A compiler is a program that", return_tensors="pt")
    eager, model = (load(SMOLLM, "AutoModelForCausalLM") for _ in range(2))
    ours = Compiled(model.forward, dynamic=None, **FROZEN)
    model.forward = ours.run
    fixed = {"do_sample": False, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    contenders = {
        "eager": partial(eager.generate, **prompt, **fixed, cache_implementation="static"),
        "eager, growing cache": partial(eager.generate, **prompt, **fixed),
        "tilewright": partial(model.generate, **prompt, **fixed, cache_implementation="static"),
    }
    compiles: list[int] = []

    def note_compiles(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        compiles.append(ours.compiles)
        return scores

    if not torch.equal(contenders["tilewright"](logits_processor=[note_compiles]), contenders["eager"]()):
        raise AssertionError("the tokens differ from eager's")
    result = race(contenders)
    yield {
        "new tokens": new_tokens,
        "compiles": ours.compiles,
        "after step 2": ours.compiles - compiles[1],
        **result,
        "tokens/s": 1e3 * new_tokens / result["tilewright"]["ms"],
    }
