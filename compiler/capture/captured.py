"""What lowering makes of a graph, and of the bodies of its branches and loops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.ir.program import Program


@dataclass(frozen=True)
class Captured:
    """A program, with its constants and its device."""

    program: Program
    constants: tuple[Any, ...]  # the program's last inputs, after the graph's own arguments
    device: torch.device
    declined: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)  # each op left to ATen, and why

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The inputs that a caller gives."""
        return self.program.inputs[: len(self.program.inputs) - len(self.constants)]


@dataclass(frozen=True)
class Body(Captured):
    """A branch or a loop's step. It is a constant of the program around it, until it is compiled."""

    sources: Mapping[
        int, str
    ]  # for inputs that every step shares: the name of the outer tensor that each lies in
    loops: bool = False  # it takes a count first, and runs that many steps itself

    def static_in(self, outer: Program, static_inputs: Mapping[int, str]) -> dict[int, str]:
        """The model's name of each input that is a weight, by position, given those of the outer program."""
        names = {outer.inputs[position].name: name for position, name in static_inputs.items()}
        return {position: names[source] for position, source in self.sources.items() if source in names}
