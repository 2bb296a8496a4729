"""What the runtime asks of a target."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import torch

from tilewright.ir.index import Symbol
from tilewright.passes.machine import Machine
from tilewright.passes.plan import Launch

# Takes a tensor for each external buffer, and the value of each symbol.
Runner = Callable[[Sequence[torch.Tensor], tuple[int, ...]], None]


class Pinned(tuple):
    """Values whose tensors never move. An engine that joins launches takes such tuples whole, after the sizes.

    Reading the addresses of hundreds of weights at every call would cost a tenth of a decoding step.
    """

    @cached_property
    def addresses(self) -> array[int]:
        return array("q", [x.data_ptr() if isinstance(x, torch.Tensor) else 0 for x in self])


class Engine(Protocol):
    machine: Machine
    device: torch.device
    runs_here: bool  # otherwise it can only write source
    identity: str  # tells apart all hardware and settings that could change the code
    joins_launches: bool  # it runs many launches at once, and finds memory for the buffers between them
    checks_spills: bool  # planning compiles a schedule, to see whether it fits in the registers

    def load(
        self, launches: Sequence[Launch], external: Sequence[str], symbols: Sequence[Symbol]
    ) -> Runner: ...

    def source(self, launch: Launch) -> str: ...

    def allocate_weight(self, size: int, dtype: torch.dtype) -> torch.Tensor: ...
