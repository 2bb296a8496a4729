"""The call on which formats are measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from tilewright.passes.quantise import QuantSpec


@dataclass(frozen=True)
class Sample:
    """One real call of the graph that a program was made from."""

    graph: fx.GraphModule | None  # only where the options measure a sample
    inputs: Sequence[Any]  # by position; None where a value is not known
    phase: str = "inference"  # or "forward" or "backward", in training
    # By each weight's name, since a backward graph must round as its forward did.
    decided: dict[str, QuantSpec] = field(default_factory=dict)
    is_calibrated: bool = False  # the weights will be rounded to suit sample inputs
