"""The passes over a whole program, from what was captured to nameless kernels in running order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.ir.expr import Tensor
from tilewright.ir.index import Symbol
from tilewright.ir.program import Argument, Call, Opaque, Program
from tilewright.passes.axes import merge_axes
from tilewright.passes.blame import blaming
from tilewright.passes.canonical import Instance, canonicalise
from tilewright.passes.freeze import Freezer, static_tensors
from tilewright.passes.fusion import fuse
from tilewright.passes.inplace import isolate_scatters, share_memory
from tilewright.passes.launches import written_box
from tilewright.passes.layout import Layouts
from tilewright.passes.machine import Machine
from tilewright.passes.simplify import simplify


@dataclass(frozen=True)
class Optimised:
    """The fields are those of a `Plan`, with kernels that have no schedules yet."""

    inputs: tuple[Tensor | Opaque | Symbol, ...]
    prepare: tuple[Instance, ...]  # each writes new tensors from frozen ones
    steps: tuple[Instance | Call, ...]
    outputs: tuple[Argument, ...]
    visible: dict[str, Tensor]
    reasons: dict[str, str]
    most_operands: int  # of one launch

    @property
    def instances(self) -> list[Instance]:
        return [step for step in (*self.prepare, *self.steps) if isinstance(step, Instance)]


def optimise(program: Program, machine: Machine, frozen: frozenset[Tensor] = frozenset()) -> Optimised:
    program = isolate_scatters(simplify(program))
    static = static_tensors(program, frozen)
    fused = fuse(program, machine, static)
    ordered, owners = share_memory(program, fused.steps)
    layouts, freezer = Layouts(owners, static), Freezer(static, machine)
    steps: list[Instance | Call] = []
    for step in ordered:
        if isinstance(step, Call):
            steps.append(step)
            continue
        with blaming(step.writes[0].name, step.origins):
            kernel = layouts.flatten(step)
            if all(map(freezer.is_static, kernel.writes)):
                freezer.prepare.append(kernel)
            else:
                repackable = frozenset(filter(freezer.is_static, kernel.reads))
                instance = canonicalise(freezer.freeze(merge_axes(kernel, repackable)))
                steps.append(replace(instance, box=written_box(step)))
    return Optimised(
        inputs=program.inputs,
        prepare=tuple(canonicalise(merge_axes(kernel, frozenset())) for kernel in freezer.prepare),
        steps=tuple(steps),
        outputs=program.outputs,
        most_operands=machine.most_operands,
        visible={tensor.name: owners[tensor] for tensor in program.visible},
        reasons={owners.get(tensor, tensor).name: reason for tensor, reason in fused.reasons.items()},
    )
