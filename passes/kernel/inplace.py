"""Lets a result take over the memory of a value that is no longer needed.

Values are pure until here. Each scatter first gets a private copy of its base to work on. After fusion, a
copy whose source is finished with is dropped, and an input's new value is written straight into the input.
So an update costs what it touches.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tilewright.ir.expr import Expr, Load, Tensor, axes_in, dense_tensor, load
from tilewright.ir.index import Axis, by_name, hint, offset
from tilewright.ir.node import rewriter
from tilewright.ir.program import OVERWRITES, Call, Definition, Kernel, Origin, Program, leaves
from tilewright.passes.analysis.access import are_apart, box_of
from tilewright.passes.analysis.loop_nest import conflicting_axes
from tilewright.passes.analysis.work import loads_in, reductions_in


def copy_of(source: Tensor, target: Tensor, origins: tuple[Origin, ...]) -> Definition:
    indices = tuple(0 if size == 1 else Axis(f"i{dim}", size) for dim, size in enumerate(target.shape))
    return Definition(target, axes_in(indices), indices, load(source, indices), origins=origins)


def isolate_scatters(program: Program) -> Program:
    """The program with each scatter, and each call that overwrites, working on a copy that nothing else reads."""
    steps: list[Definition | Call] = []
    for step in program.steps:
        private = {
            result: Tensor(f"{result.name}.base", like.dtype, like.shape, like.strides)
            for result, base in _bases(step).items()
            for like in [result if isinstance(result, Tensor) else base]
        }
        steps += (copy_of(base, private[result], step.origins) for result, base in _bases(step).items())
        if private and isinstance(step, Call):
            step = dataclasses.replace(
                step, kwargs=tuple((dict(step.kwargs) | {OVERWRITES: (*private.values(),)}).items())
            )
        elif private and isinstance(step, Definition):
            step = dataclasses.replace(step, base=private[step.tensor])
        steps.append(step)
    return dataclasses.replace(program, steps=tuple(steps))


def _bases(step: Definition | Kernel | Call) -> dict[Any, Tensor]:
    """The tensors that a step changes, by the results that they become."""
    if isinstance(step, Call):
        return dict(zip([*leaves(step.result)][-len(step.bases) :], step.bases, strict=False))
    return {d.tensor: d.base for d in (step.definitions if isinstance(step, Kernel) else [step]) if d.base}


class _Memory:
    """Which of a program's tensors may be overwritten."""

    def __init__(self, program: Program) -> None:
        calls = [step for step in program.steps if isinstance(step, Call)]
        # Any other call may return a view of an operand, for a later one to read.
        self.aliased = {x for call in calls if not call.bases for x in (*call.reads, *call.writes)}
        self.bases = {result: base for step in program.steps for result, base in _bases(step).items()}
        self.partial = {step.tensor for step in program.definitions if not step.is_map} | self.bases.keys()
        self.exposed = self.aliased | program.returned
        self.reusable = self.partial - self.exposed - set(program.new_values)


def with_saved_pieces(
    program: Program, steps: Sequence[Kernel | Call], reasons: dict[Tensor, str]
) -> list[Kernel | Call]:
    """The steps with the source of a base no longer read after its copy, where it costs less to save what is read."""
    memory, waiting, done = _Memory(program), list(steps), list[Kernel | Call]()
    bases, sources = set(memory.bases.values()), memory.reusable | {target for target, _ in program.updates}
    while waiting:
        step = waiting.pop(0)
        if (source := _copied_tensor(step)) and source in sources and step.writes[0] in bases:
            for piece in _save_pieces(source, step.writes[0], waiting):
                done.append(Kernel((piece,)))
                reasons[piece.tensor] = "it is read after an update in place has overwritten it"
        done.append(step)
    return done


def _save_pieces(source: Tensor, base: Tensor, later: list[Kernel | Call]) -> list[Definition]:
    """Copies of what later steps read of the source, which they are changed to read; or none if that is too much."""
    readers = {place: step for place, step in enumerate(later) if source in step.reads}
    kernels = {
        place: x for place, x in readers.items() if isinstance(x, Kernel) and source not in _bases(x).values()
    }
    if not readers or len(kernels) < len(readers):
        return []
    unmade = {tensor for step in later for tensor in step.writes}
    pieces: dict[Load, Definition] = {}
    rewritten = {}
    for place, kernel in kernels.items():
        moved: dict[Expr, Expr] = {}
        for x in (x for x in kernel.loads if x.tensor is source):
            if kernel.definitions[0].base is base and _is_intact(x, kernel):
                moved[x] = Load(base, x.indices, x.guard)
                continue
            if reductions_in(x) or any(part.tensor in unmade for part in loads_in(x)):
                return []
            axes = tuple(axis for axis in axes_in([*x.indices, *by_name(x.guard.free)]) if axis in x.free)
            saved = dense_tensor(f"{base.name}.{len(pieces)}", x.dtype, [axis.extent for axis in axes])
            moved[x] = load(
                pieces.setdefault(x, Definition(saved, axes, axes, x, origins=kernel.origins)).tensor, axes
            )
        rewritten[place] = kernel.map(rewriter(replace=moved))
    if sum(hint(piece.tensor.numel) for piece in pieces.values()) >= hint(source.numel):
        return []
    for place, kernel in rewritten.items():
        later[place] = kernel
    return list(pieces.values())


def _is_intact(x: Load, kernel: Kernel) -> bool:
    """Whether a scatter that reads this from its own base can't have written it already."""
    scatter = kernel.definitions[0]
    if kernel.reductions or len(loads_in(x)) > 1:
        return False
    if x.indices == scatter.indices:
        return not conflicting_axes(scatter, offset(scatter.indices, scatter.tensor.strides))
    return are_apart(box_of(x.indices), box_of(scatter.indices))


def share_memory(
    program: Program, steps: Sequence[Kernel | Call]
) -> tuple[list[Kernel | Call], dict[Tensor, Tensor]]:
    """The steps that are left, and for each tensor that keeps eager's strides, the one whose memory it is in."""
    memory = _Memory(program)
    last_read = {tensor: position for position, step in enumerate(steps) for tensor in step.reads}
    made_at = {tensor: position for position, step in enumerate(steps) for tensor in step.writes}
    bases = {base for step in steps for base in _bases(step).values()}
    owner = {x: x for x in (*program.visible, *program.new_values, *memory.partial) if isinstance(x, Tensor)}
    dropped: set[int] = set()

    for position, step in enumerate(steps):
        for tensor in step.writes:
            if tensor in memory.bases:
                owner[tensor] = owner[memory.bases[tensor]]
            elif tensor in bases:
                source = _copied_tensor(step)
                if source and source in memory.reusable and last_read[source] == position:
                    dropped.add(position)
                owner[tensor] = owner[source] if source and position in dropped else tensor

    sharers = defaultdict(list)
    for tensor, first in owner.items():
        sharers[first].append(tensor)
    final_copies = []
    for target, value in program.updates:
        first = owner[value]
        made = made_at.get(first, -1)
        private = made >= 0 and memory.exposed.isdisjoint(sharers[first]) and target not in memory.aliased
        if private and _may_overwrite(steps[made], first, target, last_read.get(target, -1) - made):
            owner |= dict.fromkeys(sharers[first], target)
            if _copied_tensor(steps[made]) is target:
                dropped.add(made)
        elif target.numel != 0:
            final_copies.append(Kernel((copy_of(value, target, (Origin("aten.copy_.default"),)),)))
    return [step for position, step in enumerate(steps) if position not in dropped] + final_copies, owner


def _copied_tensor(step: Kernel | Call) -> Tensor | None:
    """The source, if the kernel does nothing but copy it byte for byte."""
    if isinstance(step, Call) or len(step.definitions) > 1:
        return None
    (copy,) = step.definitions
    value = copy.value
    if not isinstance(value, Load) or value.indices != copy.indices:
        return None
    is_alike = (value.tensor.shape, value.tensor.strides) == (copy.tensor.shape, copy.tensor.strides)
    return value.tensor if is_alike else None


def _may_overwrite(step: Kernel | Call, value: Tensor, target: Tensor, last_read_after: int) -> bool:
    """The kernel that makes the value may itself read the target, but only at the element that it is writing."""
    if last_read_after != 0 or isinstance(step, Call):
        return last_read_after < 0
    (writer,) = (d for d in step.definitions if d.tensor is value)
    readers = [d for d in step.definitions if target in d.reads]
    same_points = all(set(d.axes) == set(step.axes) and d.base is None for d in (writer, *readers))
    same_element = all(x.indices == writer.indices for d in readers for x in d.loads if x.tensor is target)
    return same_points and same_element and not step.reductions
