"""A program as canonical kernels and calls, in running order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.ir.expr import Tensor
from tilewright.ir.index import Symbol
from tilewright.ir.program import Argument, Call, Kernel, Opaque
from tilewright.passes.alternatives import Decision
from tilewright.passes.kernel.canonicalise import KernelCall
from tilewright.passes.quant.packing import Packing


@dataclass(frozen=True)
class KernelGraph:
    """What the pipeline returns. The fields are those of a `Plan`, with kernels that have no schedules yet."""

    inputs: tuple[Tensor | Opaque | Symbol, ...]
    prepare: tuple[KernelCall | Packing, ...]  # each writes new tensors from frozen ones
    steps: tuple[KernelCall | Call, ...]
    outputs: tuple[Argument, ...]
    visible: dict[str, Tensor]
    reasons: dict[str, str]
    most_operands: int  # of one launch
    decisions: tuple[Decision, ...] = ()  # those that overruled the rules
    # What a search of the decisions leaves: the schedules that they won with, and the seconds of the budget it took.
    schedules: dict[Kernel, Mapping[str, int]] = field(default_factory=dict)
    searched_seconds: float = 0

    @property
    def calls(self) -> list[KernelCall]:
        """Those that run in each call, without the ones that prepare weights."""
        return [step for step in self.steps if isinstance(step, KernelCall)]

    @property
    def instances(self) -> list[KernelCall]:
        return [step for step in (*self.prepare, *self.steps) if isinstance(step, KernelCall)]
