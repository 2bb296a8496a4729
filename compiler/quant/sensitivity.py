"""Measures how much noise in each weight, and in each weight's other operand, disturbs a graph's outputs.

Each random probe of the outputs takes one backward pass, which serves every layer at once. The error is the mean
KL divergence where the graph gives logits, and otherwise the square of the relative error.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.utils._pytree import tree_leaves

from tilewright.passes.quant.activations import INT8_GROUP
from tilewright.passes.quant.packing import DimRoles
from tilewright.quant.matrices import as_matrices

aten = torch.ops.aten

PROBES = 4
# The place of each product's left operand.
_PRODUCTS: dict[Any, int] = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1}
_COPIES = (aten._to_copy.default, aten.clone.default, aten._unsafe_view.default)
_CONVERT = torch.ops.prims.convert_element_type.default


@dataclass
class Sensitivity:
    """What a weight's noise costs: the sum of `rows[n] * depth[k] * noise[n, k] ** 2`. `rows` spans all matrices."""

    rows: torch.Tensor
    depth: torch.Tensor  # adds up to 1
    activations: float  # the error from rounding the other operand to int8


def _source(node: fx.Node) -> fx.Node:
    """What a node is a view or a copy of."""
    while getattr(node.target, "is_view", False) or node.target in (*_COPIES, _CONVERT):
        node = node.all_input_nodes[0]
    return node


class WatchedRun(fx.Interpreter):
    """Runs a graph without writing to its inputs, and keeps what the watched weights are multiplied with."""

    def __init__(self, graph: fx.GraphModule, watched: Collection[int] = ()) -> None:
        super().__init__(graph)
        inputs = graph.graph.find_nodes(op="placeholder")
        self._watched = {inputs[position]: position for position in watched}
        self.operands: list[tuple[int, torch.Tensor]] = []

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is aten.copy_.default:
            return args[1]
        if node.target is _CONVERT:  # it has no derivative
            return args[0].to(args[1])
        if (left := _PRODUCTS.get(node.target)) is not None:
            position = self._watched.get(_source(node.args[left + 1]))  # type: ignore[arg-type]
            if position is not None:
                args = (*args[:left], self.watch(position, *args[left : left + 2]), *args[left + 1 :])
        return self.call_function(node.target, args, kwargs)

    def watch(self, position: int, operand: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """What to multiply the weight at a position with, in place of the operand."""
        # A node of its own gets only the gradient that comes through this product.
        own = operand.view_as(operand).requires_grad_()
        self.operands.append((position, own))
        return own


class Calibration:
    """A graph with sample inputs, which shows how much an error in each weight changes the outputs."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._graph = graph
        self._inputs = [_plain(x) for x in inputs]
        outputs = self._outputs(WatchedRun(graph), {})
        nodes = tree_leaves(graph.graph.output_node().args[0])
        floats = [i for i, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        logits = [i for i in floats if _source(nodes[i]).target in _PRODUCTS and _is_peaked(outputs[i])]
        self.gives_logits = bool(logits)
        self._reference = {i: outputs[i].float() for i in logits or floats if outputs[i].count_nonzero()}

    def _outputs(self, run: WatchedRun, replaced: Mapping[int, torch.Tensor]) -> list[Any]:
        with torch.random.fork_rng(devices=[]):
            return tree_leaves(run.run(*(replaced.get(i, x) for i, x in enumerate(self._inputs))))

    def error(self, weights: Mapping[int, torch.Tensor]) -> float:
        """The measured error of the outputs, with other weights in the place of some."""
        outputs, total = self._outputs(WatchedRun(self._graph), weights), 0.0
        for position, want in self._reference.items():
            got = outputs[position].float()
            if self.gives_logits:
                ours, theirs = got.log_softmax(-1), want.log_softmax(-1)
                total += float((theirs.exp() * (theirs - ours)).sum(-1).mean())
            else:
                total += float((got - want).square().sum() / want.square().sum())
        return total / max(len(self._reference), 1)

    def sensitivities(self, arrangements: Mapping[int, DimRoles]) -> dict[int, Sensitivity]:
        weights = {position: self._inputs[position].detach().requires_grad_() for position in arrangements}
        run, found = WatchedRun(self._graph, weights), {}
        with torch.enable_grad():
            outputs = self._outputs(run, weights)
        for position, weight in weights.items():
            stack, rows, depth = arrangements[position].shape_of(tuple(weight.shape))
            found[position] = Sensitivity(torch.zeros(stack * rows), torch.zeros(depth), 0.0)
        probed = [position for position in self._reference if outputs[position].requires_grad]
        generator = torch.Generator().manual_seed(0)
        for _ in range(PROBES if probed else 0):
            probes = [self._probe(self._reference[i], generator).to(outputs[i]) for i in probed]
            gradients = torch.autograd.grad(
                [outputs[i] for i in probed],
                [*weights.values(), *(operand for _, operand in run.operands)],
                probes,
                retain_graph=True,
                materialize_grads=True,
            )
            for position, gradient in zip(weights, gradients, strict=False):
                squares = as_matrices(gradient, arrangements[position]).float().square().flatten(0, 1)
                found[position].rows += squares.sum(1).cpu() / PROBES
                found[position].depth += squares.sum(0).cpu()
            for (position, operand), gradient in zip(run.operands, gradients[len(weights) :], strict=True):
                found[position].activations += rounding_error(operand.detach(), gradient) / PROBES
        for sensitivity in found.values():
            sensitivity.depth /= sensitivity.depth.sum().clamp(min=1e-38)
        return found

    def _probe(self, output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """A random tensor. Its product with a small change of the output has that change's error as its variance."""
        noise = torch.randn(output.shape, generator=generator).to(output.device)
        noise /= math.sqrt(len(self._reference))
        if not self.gives_logits:
            return noise / output.norm()
        probabilities = output.softmax(-1)
        noise *= probabilities.sqrt() / math.sqrt(2 * output[..., 0].numel())
        return noise - probabilities * noise.sum(-1, keepdim=True)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone() if value.is_inference() else value.detach()
    return value


def _is_peaked(scores: torch.Tensor) -> bool:
    """Whether the results of a last linear layer look like the logits of a trained model."""
    if scores.dim() < 2 or scores.shape[-1] < 2:
        return False
    entropy = float(torch.special.entr(scores.float().softmax(-1)).sum(-1).mean())
    return entropy < math.log(scores.shape[-1]) / 2


def rounding_error(operand: torch.Tensor, gradient: torch.Tensor, largest: int = 127) -> float:
    """The variance of the operand's rounding noise, summed with the squares of the gradient for weights."""

    def groups(x: torch.Tensor) -> torch.Tensor:
        return F.pad(x.float(), (0, -x.shape[-1] % INT8_GROUP)).unflatten(-1, (-1, INT8_GROUP))

    steps = groups(operand).abs().amax(-1) / largest
    return float((groups(gradient).square().sum(-1) * steps.square()).sum() / 12)
