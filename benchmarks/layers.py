"""Layers beyond a plain transformer's, and training steps of convolutional networks."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from harness import Compiled, Row, race, relative_error, seconds_of, speed_columns, time_in_turns
from processes import in_fresh_process
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

WINDOW, LENGTH = 64, 2048
WIDTH, EXPERT_WIDTH, EXPERTS, CHOSEN = 512, 1024, 8, 2
CHANNELS, STATES = 1536, 16


def _frozen(function: Callable[..., Any]) -> Callable[..., Any]:
    return Compiled(function, freeze=True).run


def _race(name: str, function: Any, *inputs: Any, has_inductor: bool = True, plain: Any = None) -> Row:
    torch._dynamo.reset()
    runners = {"eager": function, "tilewright": _frozen(function)}
    runners |= {"Inductor": torch.compile(function, options={"freezing": True})} if has_inductor else {}
    row = race({who: partial(run, *inputs) for who, run in runners.items()})
    if plain is not None:
        rivals = {"tilewright": partial(runners["tilewright"], *inputs), "plain": partial(plain, *inputs)}
        row["against our plain form"] = speed_columns(time_in_turns(rivals))["against plain"]
    return {"layer": name, **{key: x for key, x in row.items() if key not in ("eager", "Inductor")}}


def _in_window(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
    return (query >= key) & (query - key < WINDOW)


def _windowed_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    positions = torch.arange(LENGTH)
    return F.scaled_dot_product_attention(q, k, v, _in_window(0, 0, positions[:, None], positions))


class _Gated(nn.Module):
    """A dense layer with the arithmetic of the chosen experts."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * CHOSEN * EXPERT_WIDTH, bias=False)
        self.down = nn.Linear(CHOSEN * EXPERT_WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * value)


def _experts() -> nn.Module:
    config = transformers.MixtralConfig(
        hidden_size=WIDTH,
        intermediate_size=EXPERT_WIDTH,
        num_local_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
    )
    config._experts_implementation = "grouped_mm"  # a whole model's default
    block = MixtralSparseMoeBlock(config).eval()
    for weight in block.parameters():
        nn.init.normal_(weight, std=WIDTH**-0.5)
    return block


def _mamba(length: int) -> tuple[Callable[..., Any], Tensor]:
    model = transformers.MambaModel(transformers.MambaConfig(num_hidden_layers=1, vocab_size=1000)).eval()
    return lambda tokens: model(tokens, use_cache=False)[0], torch.randint(1000, (1, length))


def _selective_scan(length: int) -> tuple[Any, ...]:
    rates = -torch.rand(CHANNELS, STATES)

    def step(state: Tensor, given: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        x, interval, into, out_of = given
        state = (interval[:, None] * rates).exp() * state + (interval * x)[:, None] * into
        return state, (state * out_of).sum(-1)

    def function(*given: Tensor) -> Tensor:
        return scan(step, torch.zeros(CHANNELS, STATES), given)[1]

    return function, *torch.rand(2, length, CHANNELS), *torch.randn(2, length, STATES)


@torch.no_grad()
def layers(settings: Namespace) -> Iterator[Row]:
    """Single layers with `freeze`. The plain form of `flex_attention` is SDPA, and that of experts a dense layer."""
    mask = create_block_mask(_in_window, None, None, LENGTH, LENGTH, device="cpu")
    yield _race(
        f"flex_attention, 8 x {LENGTH} x 64, a window of {WINDOW}",
        lambda q, k, v: flex_attention(q, k, v, block_mask=mask),
        *torch.randn(3, 1, 8, LENGTH, 64),
        plain=_frozen(_windowed_sdpa),
    )
    for tokens in (1, 32, 512, 2048):
        name = f"{CHOSEN} of {EXPERTS} experts, {tokens} x {WIDTH}"
        yield _race(name, _experts(), torch.randn(1, tokens, WIDTH), plain=_frozen(_Gated()))
    yield _race("Mamba, 512 x 768", *_mamba(512))
    yield _race(f"a selective scan by `scan`, 512 x {CHANNELS}", *_selective_scan(512), has_inductor=False)
    with torch._dynamo.config.patch(allow_rnn=True):
        for kind, batch in ((nn.LSTM, 1), (nn.LSTM, 32), (nn.GRU, 1), (nn.GRU, 32)):
            name, x = f"{kind.__name__}, 128 x {batch} x 256", torch.randn(128, batch, 256)
            yield _race(name, kind(256, 256).eval(), x, has_inductor=False)


@torch.no_grad()
def _first_call(build: Callable[[int], Sequence[Any]], length: int) -> float:
    function, *inputs = build(length)
    return seconds_of(partial(_frozen(function), *inputs))[0]


def lengths(settings: Namespace) -> Iterator[Row]:
    """Seconds for a recurrence's first call at several lengths, each in a new process with an empty cache."""
    for name, build in (("Mamba", _mamba), ("a selective scan by `scan`", _selective_scan)):
        yield {"layer": name} | {
            f"{n} tokens": in_fresh_process(_first_call, build, n) for n in (64, 512, 2048)
        }


def _small_network() -> nn.Module:
    def block(channels: int, filters: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(channels, filters, 3, stride, 1), nn.BatchNorm2d(filters), nn.ReLU()]

    blocks = [*block(3, 32), *block(32, 32), nn.MaxPool2d(2), *block(32, 64), *block(64, 128, 2)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def _resnet18() -> nn.Module:
    config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


def _gradient(run: Callable[..., Any], model: nn.Module, images: Tensor) -> Tensor:
    result = run(images)
    loss = F.cross_entropy(getattr(result, "logits", result), torch.arange(len(images)) % 2)
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])


def convolution_training(settings: Namespace) -> Iterator[Row]:
    """A forward and a backward pass. Errors are those of the gradient, against eager in float64."""
    networks = (("four convolutions", _small_network, 64, 32), ("ResNet-18", _resnet18, 8, 224))
    for name, build, batch, side in networks:
        model, images = build(), torch.randn(batch, 3, side, side)
        want = _gradient(model.double(), model, images.double())
        runners = {
            "eager": model.float(),
            "Inductor": torch.compile(model),
            "tilewright": Compiled(model).run,
        }
        steps = {who: partial(_gradient, run, model, images) for who, run in runners.items()}
        errors = {who: relative_error(step(), want) for who, step in steps.items()}
        row = {"network": f"{name}, {batch} x {side} x {side}", "error": errors["tilewright"]}
        yield row | {"eager's error": errors["eager"], **speed_columns(time_in_turns(steps))}
