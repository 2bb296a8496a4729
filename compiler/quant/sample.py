"""The call on which formats are measured."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.passes.quantise import QuantSpec

# By weight, so that prefill and decoding, or another input shape, round a model alike and share its packed weights.
_measured: WeakIdKeyDictionary = WeakIdKeyDictionary()


def measured_for(weight: torch.Tensor) -> dict[Any, Any]:
    """What earlier samples have shown of a weight."""
    return _measured.setdefault(weight, {})


def forget(values: Iterable[Any]) -> None:
    """Has the weights among some values measured anew."""
    for weight in filter(torch.is_tensor, values):
        _measured.pop(weight, None)


@dataclass(frozen=True)
class Sample:
    """One real call of the graph that a program was made from."""

    graph: fx.GraphModule | None  # only where the options measure a sample
    inputs: Sequence[Any]  # by position; None where a value is not known
    phase: str = "inference"  # or "forward" or "backward", in training
    # By each weight's name, since a backward graph must round as its forward did.
    decided: dict[str, QuantSpec] = field(default_factory=dict)
    is_calibrated: bool = False  # the weights will be rounded to suit sample inputs
