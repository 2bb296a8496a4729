"""Measures the noise that coarse int8 activations add, which is large where a layer's inputs have outliers."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.passes.quant.activations import INT8_GROUP
from tilewright.quant.coded import Decoding
from tilewright.quant.rounding import grouped, nonzero
from tilewright.quant.sample import Sample, measured_for
from tilewright.quant.sensitivity import WatchedRun, rounding_error

MOST_ERROR = 0.03  # of a layer's result. Inputs with a normal distribution give 0.011.
ROWS = 64  # of each operand, that are measured


def layers_with_outliers(sample: Sample, positions: Sequence[int]) -> set[int]:
    """The positions of those weights among the inputs. There are none if the sample can't be run."""
    if sample.graph is None or any(x is None for x in sample.inputs):
        return set()
    known = {position: measured_for(sample.inputs[position]) for position in positions}
    if new := [position for position in known if "outliers" not in known[position]]:
        run = _Measuring(sample.graph, new)
        # If the inputs are bad, the compiled graph will say so.
        with (
            torch.no_grad(),
            Decoding(),
            torch.random.fork_rng(devices=[]),
            contextlib.suppress(RuntimeError, IndexError),
        ):
            run.run(*sample.inputs)
        for position in new:
            known[position]["outliers"] = any(position == found for found, _ in run.operands)
    return {position for position in known if known[position]["outliers"]}


class _Measuring(WatchedRun):
    """Keeps only the operands whose rounding costs too much."""

    def watch(self, position: int, operand: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if operand.dim() == 2:
            rows, matrix = operand[:: max(len(operand) // ROWS, 1)].float(), weight.float()
            # Each row counts alike, since a few huge ones would hide the noise in all the others.
            rows = rows / (rows @ matrix).norm(dim=1, keepdim=True).clamp(min=1e-30)
            if rounding_error(rows, matrix.norm(dim=1), 63) > len(rows) * MOST_ERROR**2:
                self.operands.append((position, rows))
        return operand


class RoundedOperands(TorchDispatchMode):
    """Rounds the left operand of each of eager's matrix products, as coarsely as a kernel may."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and args[-2].is_floating_point():
            groups = grouped(args[-2].float(), INT8_GROUP, 1)
            steps = nonzero(groups.abs().amax(2, keepdim=True) / 63)
            rounded = ((groups / steps).round() * steps).flatten(1)[:, : args[-2].shape[1]]
            args = (*args[:-2], rounded.to(args[-2].dtype), args[-1])
        return func(*args, **(kwargs or {}))
