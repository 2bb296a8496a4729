"""`nn.RNN`, `GRU` and `LSTM` as scans, so that a graph does not grow with the length. torch's own rules unroll them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.scan import scan_op
from torch.func import vjp

aten = torch.ops.aten

# The next state, from the state, the products of the input and of the hidden state, and any projection.
Cell = Callable[..., list[Tensor]]


def _rnn(
    activation: Callable[[Tensor], Tensor], _: Sequence[Tensor], fed: Tensor, own: Tensor
) -> list[Tensor]:
    return [activation(fed + own)]


def _gru(state: Sequence[Tensor], fed: Tensor, own: Tensor) -> list[Tensor]:
    (fed_reset, fed_update, fed_new), (own_reset, own_update, own_new) = fed.chunk(3, -1), own.chunk(3, -1)
    new = (fed_new + (fed_reset + own_reset).sigmoid() * own_new).tanh()
    return [(state[0] - new) * (fed_update + own_update).sigmoid() + new]


def _lstm(
    state: Sequence[Tensor], fed: Tensor, own: Tensor, projection: Tensor | None = None
) -> list[Tensor]:
    admit, keep, new, show = (fed + own).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    hidden = show.sigmoid() * cell.tanh()
    return [hidden if projection is None else F.linear(hidden, projection), cell]


class _Steps(torch.autograd.Function):
    """A layer's state after each step. The gradient that torch gives a scan would save the weights at every step."""

    @staticmethod
    def forward(ctx: Any, cell: Cell, count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        def step(*inputs: Tensor) -> list[Tensor]:
            old, (fed, weight, *others) = inputs[:count], inputs[count:]
            new = cell(old, fed, old[0].to(weight.dtype) @ weight.t(), *others)
            return [*new, *(x.clone() for x in new)]

        states = scan_op(step, list(inputs[:count]), [inputs[count]], inputs[count + 1 :])[count:]
        ctx.cell = cell
        ctx.save_for_backward(*states, *inputs)
        return tuple(states)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        """Only the states' gradients need a loop. All others follow from those, for every step at once."""
        cell, count = ctx.cell, len(given)
        states, first, (fed, weight, *others) = _parted(ctx.saved_tensors, count, 2)
        before = [torch.cat([start[None], x[:-1]]) for start, x in zip(first, states, strict=True)]
        hidden = before[0].to(weight.dtype)
        own = hidden @ weight.t()

        def step(*inputs: Tensor) -> list[Tensor]:
            later, direct, old, (fed, own, weight, *others) = _parted(inputs, count, 3)
            total = list(map(torch.add, later, direct))
            of_old, of_own = vjp(lambda old, own: cell(old, fed, own, *others), old, own)[1](total)
            return [of_old[0] + of_own @ weight, *(x.clone() for x in of_old[1:]), *total]

        backwards = [x.flip(0) for x in (*given, *before, fed, own)]
        found = scan_op(step, list(map(torch.zeros_like, first)), backwards, (weight, *others))
        totals = [x.flip(0) for x in found[count:]]
        of_fed, of_own, *of_others = vjp(partial(cell, before), fed, own, *others)[1](totals)
        return None, None, *found[:count], of_fed, of_own.flatten(0, 1).t() @ hidden.flatten(0, 1), *of_others


def _parted(items: Sequence[Tensor], size: int, groups: int) -> list[Sequence[Tensor]]:
    """Some groups of one size, and then the rest."""
    return [*(items[size * n : size * (n + 1)] for n in range(groups)), items[size * groups :]]


def _layer(
    cell: Cell, x: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor], has_biases: bool
) -> Sequence[Tensor]:
    """The states of one layer in one direction, after each step."""

    def biased(old: Sequence[Tensor], fed: Tensor, own: Tensor, *others: Tensor) -> list[Tensor]:
        new = cell(old, fed, own + others[0] if has_biases else own, *others[has_biases:])
        return [x.to(like.dtype) for x, like in zip(new, old, strict=True)]

    fed = F.linear(x, weights[0], weights[2] if has_biases else None)
    # Under autocast, the libraries' fused layers keep their state in the narrow type.
    first = [h.to(fed.dtype if cell is _lstm or h.is_cuda else h.dtype, copy=True) for h in first]
    shared = (weight.to(fed.dtype) for weight in (weights[1], *weights[2 + has_biases :]))
    return _Steps.apply(biased, len(first), *first, fed, *shared)


def _layers(cell: Cell, x: Tensor, first: Any, weights: Sequence[Tensor], *settings: Any) -> Sequence[Tensor]:
    has_biases, depth, dropout, training, is_bidirectional, is_batch_first = settings
    first, directions = [first] if isinstance(first, Tensor) else first, 1 + is_bidirectional
    each, last = len(weights) // (depth * directions), []
    x = x.transpose(0, 1) if is_batch_first else x
    for layer in range(depth):
        x, outputs = torch.dropout(x, dropout, training) if layer else x, []
        for is_reversed in range(directions):
            place = layer * directions + is_reversed
            own = weights[place * each : (place + 1) * each]
            states = _layer(cell, x.flip(0) if is_reversed else x, [h[place] for h in first], own, has_biases)
            outputs.append(states[0].flip(0) if is_reversed else states[0])
            last.append([h[-1] for h in states])
        x = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*last, strict=True))


RULES = {
    aten.rnn_tanh.input: partial(_layers, partial(_rnn, torch.tanh)),
    aten.rnn_relu.input: partial(_layers, partial(_rnn, torch.relu)),
    aten.gru.input: partial(_layers, _gru),
    aten.lstm.input: partial(_layers, _lstm),
}
