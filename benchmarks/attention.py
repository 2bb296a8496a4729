"""Attention that is written out by hand, so that only general rules can fuse it."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import torch
from harness import GENERATED_ONLY, Compiled, Row, race
from processes import EXACT_MEMORY, in_fresh_process, peak_mib
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

HEADS, LENGTH, WIDTH = 8, 4096, 64
CAPACITY = 8192


def causal(q: Tensor, k: Tensor, v: Tensor, cap: float | None = None) -> Tensor:
    scores = q @ k.mT / math.sqrt(WIDTH)
    if cap:
        scores = cap * torch.tanh(scores / cap)
    position = torch.arange(q.shape[-2])
    return scores.masked_fill(position > position[:, None], -math.inf).softmax(-1) @ v


def soft_capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return causal(q, k, v, cap=30.0)


def _operands(length: int) -> list[Tensor]:
    return [torch.randn(1, HEADS, length, WIDTH) for _ in range(3)]


@torch.no_grad()
def attention(settings: Namespace) -> Iterator[Row]:
    """Hand-written causal attention in fp32: 8 heads x 4,096 tokens x 64."""
    operands = _operands(LENGTH)
    for function in (causal, soft_capped):
        runners = {"tilewright": Compiled(function, **GENERATED_ONLY).run}
        if function is causal:
            runners["ATen fused"] = partial(scaled_dot_product_attention, is_causal=True)
        else:
            runners["eager"] = function
            if settings.inductor:
                runners["Inductor"] = torch.compile(function)
        contenders = {name: partial(runner, *operands) for name, runner in runners.items()}
        yield {"scores": function.__name__.replace("_", "-"), **race(contenders, want=function(*operands))}


@torch.no_grad()
def _peaks() -> Row:
    operands = _operands(LENGTH)
    runners = {
        "tilewright MiB": Compiled(causal, **GENERATED_ONLY).run,
        "ATen fused MiB": partial(scaled_dot_product_attention, is_causal=True),
        "eager MiB": causal,
    }
    for runner in runners.values():
        runner(*operands)
    return {name: peak_mib(partial(runner, *operands)) for name, runner in runners.items()}


def attention_memory(settings: Namespace) -> Iterator[Row]:
    """Peak memory of one call of hand-written causal attention, with its 8 MiB result."""
    yield {"size": f"{HEADS} x {LENGTH} x {WIDTH}", **in_fresh_process(_peaks, **EXACT_MEMORY)}


def decode_step(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, at: Tensor, mask: Tensor
) -> Tensor:
    keys.index_copy_(2, at, k)
    values.index_copy_(2, at, v)
    return (q @ keys.mT / math.sqrt(WIDTH)).masked_fill(~mask, -math.inf).softmax(-1) @ values


@torch.no_grad()
def decoding(settings: Namespace) -> Iterator[Row]:
    """One token's cache update and masked attention, in a cache of 8 heads x 8,192 positions x 64."""
    token, cache = _operands(1), _operands(CAPACITY)[:2]
    ours, our_cache = Compiled(decode_step, **GENERATED_ONLY), [tensor.clone() for tensor in cache]
    for filled in (128, 512, 2048, CAPACITY):
        place = (torch.tensor([filled - 1]), torch.arange(CAPACITY) < filled)
        contenders = {
            "eager": partial(decode_step, *token, *cache, *place),
            "tilewright": partial(ours.run, *token, *our_cache, *place),
        }
        yield {"filled": filled, **race(contenders), "compiles": ours.compiles}
