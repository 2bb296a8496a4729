"""The plan that the runtime executes: launches of tile programs, and calls between them."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tilewright.ir.expr import Tensor, dense_tensor
from tilewright.ir.index import Symbol
from tilewright.ir.node import rewriter
from tilewright.ir.program import Argument, Call, Kernel, Opaque, Origin, View
from tilewright.ir.tile import TileProgram
from tilewright.passes.kernel.canonicalise import KernelCall, Operand
from tilewright.passes.plan.horizontal_fusion import Group, join
from tilewright.passes.plugins import overridden

if TYPE_CHECKING:  # running a plan needs none of the passes
    from tilewright.passes.alternatives import Decision
    from tilewright.passes.kernel.graph import KernelGraph
    from tilewright.passes.schedule.lowered import LoweredKernel
    from tilewright.passes.schedule.space import Schedule

ATTENTION = "aten.scaled_dot_product_attention.default"
ATTENTION_ALIGNMENT = 16  # bytes; a GPU's fused kernels raise unless each row starts at a multiple
DESCRIPTOR_OPERANDS = 16  # with its shape, strides and padding, a TMA descriptor takes up to 256 bytes


@dataclass(frozen=True)
class Part:
    """A tile program with its arguments."""

    program: TileProgram
    operands: tuple[Operand, ...]
    sizes: tuple[Symbol, ...]
    kernel: Kernel
    schedule: Schedule
    origins: tuple[Origin, ...]
    launch_class: Hashable = None
    merges: bool = False  # it combines the partial results of a split reduction

    @cached_property
    def writes(self) -> frozenset[str]:
        pairs = zip(self.program.tensors, self.operands, strict=True)
        return frozenset(operand.memory.name for tensor, operand in pairs if tensor in self.program.written)

    @cached_property
    def reads(self) -> frozenset[str]:
        loaded = {load.tensor for load in self.kernel.loads}
        pairs = zip(self.program.tensors, self.operands, strict=True)
        return frozenset(operand.memory.name for tensor, operand in pairs if tensor in loaded)

    @property
    def parameter_space(self) -> int:
        """The most that it takes of its launch's parameters, in operands. With TMA, any load may be a descriptor."""
        loads = sum(len(d.loads) for d in self.kernel.definitions) if self.schedule.get("tma") else 0
        return len(self.operands) + len(self.sizes) + DESCRIPTOR_OPERANDS * loads


@dataclass(frozen=True)
class Launch:
    """Independent parts that run as one kernel: one Triton launch, or one parallel loop."""

    parts: tuple[Part, ...]


@dataclass(frozen=True)
class LibraryCall(Call):
    """A library's GEMM, convolution or attention, chosen in place of code of ours. It works on flat buffers."""

    kernel: Kernel = field(default=Kernel(()), compare=False)  # what it computes, with its neighbours


@dataclass(frozen=True)
class Plan:
    """The launches and calls that run a graph, in order.

    Memory goes by name. A name with no entry in `visible` is a flat buffer that torch never sees.
    """

    inputs: tuple[Tensor | Opaque | Symbol, ...]
    prepare: tuple[Any, ...]  # for each kernel on frozen weights, a tuple of its launches
    steps: tuple[Launch | Call, ...]
    outputs: tuple[Argument, ...]
    visible: dict[str, Tensor]  # by the name of each tensor that torch sees, the tensor that owns its memory
    reasons: dict[str, str]  # why each buffer is in memory
    schedules: dict[Kernel, Schedule] = field(default_factory=dict)  # of each kernel
    decisions: tuple[Decision, ...] = ()
    loops: bool = False  # the first input is a count, and the steps run once for each value of it from 0

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def make_plan(optimised: KernelGraph, scheduled: Mapping[Kernel, LoweredKernel]) -> Plan:
    """The plan of a graph whose kernels are lowered. Independent programs are joined into launches."""
    inputs = {value.name for value in optimised.inputs}
    most_operands = 0 if "join_launches" in overridden.get().disabled else optimised.most_operands
    steps: list[Launch | Call] = []
    groups: list[Group] = []

    def end_launches() -> None:
        steps.extend(Launch(tuple(group.parts)) for group in groups)
        groups.clear()

    for step in optimised.steps:
        parts = parts_of(step, scheduled[step.kernel], inputs) if isinstance(step, KernelCall) else [step]
        for part in parts:
            if isinstance(part, Call):
                end_launches()
                steps.append(part)
            elif isinstance(step, KernelCall):
                join(groups, part, step.box if part.writes == {step.name} else None, most_operands)
    end_launches()

    def launches(kernel_call: KernelCall) -> tuple[Launch, ...]:
        parts = parts_of(kernel_call, scheduled[kernel_call.kernel])
        return tuple(Launch((part,)) for part in parts if isinstance(part, Part))

    return Plan(
        inputs=optimised.inputs,
        prepare=tuple(launches(x) if isinstance(x, KernelCall) else x for x in optimised.prepare),
        steps=tuple(steps),
        outputs=optimised.outputs,
        visible=optimised.visible,
        reasons=optimised.reasons,
        schedules={kernel: chosen.schedule for kernel, chosen in scheduled.items()},
        decisions=optimised.decisions,
    )


def parts_of(
    kernel_call: KernelCall, scheduled: LoweredKernel, inputs: Collection[str] = ()
) -> list[Part | Call]:
    """The programs and library calls that run a kernel call.

    A library's result becomes the kernel's own without a copy, unless that must be written into one of `inputs`.
    """
    resize = rewriter(replace=dict(kernel_call.sizes))
    operands, pieces = dict(kernel_call.operands), scheduled.pieces or (scheduled,)

    def operand(tensor: Tensor) -> Operand:
        if tensor not in operands:
            name = f"{kernel_call.name}.{tensor.name}.{tensor.fingerprint:x}"
            operands[tensor] = Operand(dense_tensor(name, tensor.dtype, [resize(tensor.numel)]))
        return operands[tensor]

    def flat(result: Any) -> Tensor:
        return dense_tensor(result.name, result.dtype, [result.numel])

    def bind(argument: Argument) -> Argument:
        if isinstance(argument, View):
            place = operand(argument.tensor)
            shape, strides = (tuple(map(resize, sizes)) for sizes in (argument.shape, argument.strides))
            return View(place.memory, shape, strides, resize(argument.offset) + place.start)
        return tuple(map(bind, argument)) if isinstance(argument, tuple) else resize(argument)

    if scheduled.ends_in_copy and kernel_call.name not in inputs:
        (written,), call = kernel_call.kernel.writes, pieces[-2]
        if isinstance(call, Call) and operands[written].memory.numel == resize(written.numel):
            operands[flat(call.result)], pieces = operands[written], pieces[:-1]

    parts: list[Part | Call] = []
    for piece in pieces:
        if isinstance(piece, Call):
            shaped, memory = resize(piece.result), operand(flat(piece.result)).memory
            result = Tensor(memory.name, shaped.dtype, shaped.shape, shaped.strides)
            fields = (piece.target, tuple(map(bind, piece.args)), piece.kwargs, result)
            parts.append(LibraryCall(*fields, kernel_call.origins, kernel_call.kernel))
            continue
        for program, kernel, kind in zip(piece.programs, piece.kernels, piece.launch_classes, strict=True):
            sizes = tuple(kernel_call.sizes[symbol] for symbol in program.symbols)
            places = tuple(map(operand, program.tensors))
            origins, merges = kernel_call.origins, program is not piece.programs[0]
            parts.append(Part(program, places, sizes, kernel, piece.schedule, origins, kind, merges))
    return parts
