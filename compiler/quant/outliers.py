"""Finds the layers whose inputs have outliers, which coarse int8 activations would turn into noise."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.quant.sample import Sample
from tilewright.quant.sensitivity import WatchedRun, rounding_error

MOST_ERROR = 0.03  # of a layer's result. Inputs with a normal distribution give 0.011.
ROWS = 64  # of each operand, that are measured

# By weight, so that all of a model's graphs round alike.
_has_outliers: WeakIdKeyDictionary = WeakIdKeyDictionary()


def layers_with_outliers(sample: Sample, positions: Sequence[int]) -> set[int]:
    """The positions of those weights among the inputs. There are none if the sample can't be run."""
    if sample.graph is None or any(x is None for x in sample.inputs):
        return set()
    weights = {position: sample.inputs[position] for position in positions}
    if new := [position for position, weight in weights.items() if weight not in _has_outliers]:
        run = _Measuring(sample.graph, new)
        # If the inputs are bad, the compiled graph will say so.
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            contextlib.suppress(RuntimeError, IndexError),
        ):
            run.run(*sample.inputs)
        for position in new:
            _has_outliers[weights[position]] = any(position == found for found, _ in run.operands)
    return {position for position, weight in weights.items() if _has_outliers[weight]}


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
