"""Hands some ops back to ATen, in place of the definitions that they were captured as."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from tilewright.ir.expr import Tensor
from tilewright.ir.program import Call, Definition, Opaque, Program
from tilewright.passes.alternatives import Chooser

# These need a loop whose length comes from the data. Our kernels have none, and take every row in turn.
PROPOSED = ("aten._embedding_bag.default", "aten._embedding_bag_forward_only.default")


def usable_calls(calls: Iterable[Call], program: Program) -> tuple[Call, ...]:
    """Those of the calls that can take the place of some of the program's definitions."""
    defined = {step.tensor for step in program.definitions}
    known = {*program.inputs, *(tensor for step in program.steps for tensor in step.writes)}
    updates = {tensor for pair in program.updates for tensor in pair}

    def without_dead_results(call: Call) -> Call:
        if not isinstance(call.result, tuple):
            return call
        return replace(call, result=tuple(x if x in defined else Opaque(x.name) for x in call.result))

    return tuple(
        call
        for call in map(without_dead_results, calls)
        if call.writes
        and defined.issuperset(call.writes)
        and known.issuperset(call.reads)
        and updates.isdisjoint(call.writes)
    )


def with_aten_ops(program: Program, chooser: Chooser, packed: Collection[Tensor]) -> Program:
    """The program with a call for each op that is decided to run in ATen, which can't read the `packed` weights."""
    chosen = [
        call
        for call in program.alternatives
        if not any(tensor in packed for tensor in call.reads)
        and chooser.choose("op", call.writes[0].name, "aten" if call.target in PROPOSED else "kernel")
        == "aten"
    ]
    calls, placed = {tensor: call for call in chosen for tensor in call.writes}, set[Tensor]()
    steps: list[Definition | Call] = []
    for step in program.steps:
        if not (isinstance(step, Definition) and step.tensor in calls):
            steps.append(step)
        elif step.tensor not in placed:
            steps.append(calls[step.tensor])
            placed.update(calls[step.tensor].writes)
    return replace(program, steps=tuple(steps), alternatives=())
