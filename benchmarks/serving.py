"""One compiled model under many threads."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from harness import GENERATED_ONLY, Compiled, Row, checked_error, seconds_of
from processes import resident_mib
from torch import nn

THREADS, CALLS, STAGES = 8, 10_000, 4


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
