"""One compiled model under many threads, and under requests of changing sizes."""

from __future__ import annotations

import gc
import random
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from harness import GENERATED_ONLY, Compiled, Row, checked_error, seconds_of
from pretrained import MINILM, load, tokens
from processes import in_fresh_process, resident_mib
from torch import nn

import tilewright
from tilewright.support import background

THREADS, CALLS, STAGES = 8, 10_000, 4
REQUESTS = 500


def threads(settings: Namespace) -> Iterator[Row]:
    """8 threads make 10,000 calls each to one frozen MLP, on their own inputs. Every answer is checked."""
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64)).eval()
    ours = Compiled(model, freeze=True, **GENERATED_ONLY)
    inputs = [torch.randn(8, 64) for _ in range(THREADS)]
    with torch.no_grad():
        answers = [ours.run(x) for x in inputs]
        error = checked_error("tilewright", answers, [model(x) for x in inputs])

    @torch.no_grad()
    def serve(x: torch.Tensor, answer: torch.Tensor) -> int:
        return sum(not torch.equal(ours.run(x), answer) for _ in range(CALLS // STAGES))

    calls = THREADS * CALLS // STAGES
    with ThreadPoolExecutor(THREADS) as pool:
        for stage in range(1, STAGES + 1):
            seconds, wrong = seconds_of(lambda: sum(pool.map(serve, inputs, answers)))
            if wrong:
                raise AssertionError(f"{wrong} of {calls} answers changed")
            row = {"calls so far": stage * calls, "calls/s": calls / seconds, "error": error}
            yield row | {"compiles": ours.compiles, "resident MiB": f"{resident_mib():.1f}"}


@torch.no_grad()
def _latencies(kind: str) -> Row:
    model, rng = load(MINILM), random.Random(0)
    inputs = [tokens(round(2 ** rng.uniform(0, 5)), round(2 ** rng.uniform(2, 7))) for _ in range(REQUESTS)]
    if kind == "a bundle":
        run = tilewright.compile(MINILM)
    else:
        run = torch.compile(model, backend="tilewright", dynamic=True, options={"freeze": True})
    for batch in (8, 1):  # Dynamo has a graph of its own for a size of 1
        run(**tokens(batch, 40))
    gc.collect()
    first = [seconds_of(partial(run, **x))[0] for x in inputs]
    background.wait()
    steady = [min(seconds_of(partial(run, **x))[0] for _ in range(2)) for x in inputs]
    beyond = [1e3 * (once - 3 * usual) for once, usual in zip(first, steady, strict=True)]
    return {
        "model": kind,
        "over the limit": sum(x > 50 for x in beyond),
        "most ms beyond 3x": max(beyond),
        "all, s": sum(first),
        "all when steady, s": sum(steady),
    }


def requests(settings: Namespace) -> Iterator[Row]:
    """500 requests of 1 to 32 sentences and 4 to 128 tokens to MiniLM, with an empty cache and no pause between them.

    A request's limit is three times its steady time, plus 50 ms.
    """
    for kind in ("a bundle", "torch.compile"):
        yield in_fresh_process(_latencies, kind)
