"""The plan that the runtime executes: launches of tile programs, and calls between them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.expr import Tensor
from tilewright.ir.index import Symbol
from tilewright.ir.node import substitute
from tilewright.ir.program import Argument, Call, Kernel, Opaque, Origin
from tilewright.ir.tile import TileProgram
from tilewright.passes.canonical import Instance, Operand
from tilewright.passes.launches import Group, join
from tilewright.passes.pipeline import Optimised
from tilewright.passes.schedule import Schedule
from tilewright.passes.scheduling import Scheduled


@dataclass(frozen=True)
class Part:
    """A tile program with its arguments."""

    program: TileProgram
    operands: tuple[Operand, ...]
    sizes: tuple[Symbol, ...]
    kernel: Kernel
    schedule: Schedule
    origins: tuple[Origin, ...]

    @cached_property
    def writes(self) -> frozenset[str]:
        pairs = zip(self.program.tensors, self.operands, strict=True)
        return frozenset(operand.memory.name for tensor, operand in pairs if tensor in self.program.written)

    @cached_property
    def reads(self) -> frozenset[str]:
        loaded = {load.tensor for definition in self.kernel.definitions for load in definition.loads}
        pairs = zip(self.program.tensors, self.operands, strict=True)
        return frozenset(operand.memory.name for tensor, operand in pairs if tensor in loaded)


@dataclass(frozen=True)
class Launch:
    """Independent parts that run as one kernel: one Triton launch, or one parallel loop."""

    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Plan:
    """Memory goes by name. A name with no entry in `visible` is a flat buffer that torch never sees."""

    inputs: tuple[Tensor | Opaque | Symbol, ...]
    prepare: tuple[tuple[Launch, ...], ...]  # for each kernel on frozen weights, its launches
    steps: tuple[Launch | Call, ...]
    outputs: tuple[Argument, ...]
    visible: dict[str, Tensor]  # by the name of each tensor that torch sees, the tensor that owns its memory
    reasons: dict[str, str]  # why each buffer is in memory

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def make_plan(optimised: Optimised, scheduled: Mapping[Kernel, Scheduled]) -> Plan:
    def parts(instance: Instance) -> list[Part]:
        return parts_of(instance, scheduled[instance.kernel])

    steps: list[Launch | Call] = []
    for _, run in itertools.groupby(optimised.steps, key=lambda step: isinstance(step, Call)):
        groups: list[Group[Part]] = []
        for step in run:
            if isinstance(step, Call):
                steps.append(step)
                continue
            for part in parts(step):
                box = step.box if part.writes == {step.name} else None
                join(groups, part, set(part.reads), set(part.writes), box, optimised.most_operands)
        steps += [Launch(tuple(group.members)) for group in groups]
    return Plan(
        inputs=optimised.inputs,
        prepare=tuple(tuple(Launch((part,)) for part in parts(instance)) for instance in optimised.prepare),
        steps=tuple(steps),
        outputs=optimised.outputs,
        visible=optimised.visible,
        reasons=optimised.reasons,
    )


def parts_of(instance: Instance, scheduled: Scheduled) -> list[Part]:
    def operand(tensor: Tensor) -> Operand:
        if tensor in instance.operands:
            return instance.operands[tensor]
        size = substitute(tensor.shape[0], instance.sizes)
        return Operand(
            Tensor(f"{instance.name}.{tensor.name}.{tensor.fingerprint:x}", tensor.dtype, (size,), (1,))
        )

    return [
        Part(
            program,
            tuple(map(operand, program.tensors)),
            tuple(instance.sizes[symbol] for symbol in program.symbols),
            kernel,
            scheduled.schedule,
            instance.origins,
        )
        for program, kernel in zip(scheduled.programs, scheduled.kernels, strict=True)
    ]
