"""A scan in which each element of the state follows from its own past, as definitions over all steps.

Each state becomes a recurrence, which is a loop inside one kernel. All else that the body computes gets an axis for
the steps, and fuses as any other work does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.capture.builder import Builder
from tilewright.capture.captured import Captured
from tilewright.capture.control_flow import Form, Operands
from tilewright.capture.values import Point, Value
from tilewright.ir.expr import (
    TRUE,
    Expr,
    Load,
    Reduce,
    Scan,
    Tensor,
    at_least,
    load_rewriter,
    previous,
    where,
)
from tilewright.ir.index import Axis, Idx, Index, hint
from tilewright.ir.node import contains
from tilewright.ir.ops import RECURRENCE
from tilewright.ir.program import Definition, Opaque
from tilewright.passes.graph.dead_steps import live_steps
from tilewright.passes.graph.inline import inline


def as_recurrence(b: Builder, form: Form, body: Captured, given: Operands) -> list[Value] | None:
    """The op's results. There are none if the states are coupled, or if holding every step would take more memory."""
    program, count = body.program, form.state_count(given)
    if not (
        given.sliced
        and not program.updates
        and all(isinstance(x, Definition) and x.is_map for x in program.steps)
        and all(isinstance(x, Tensor) for x in program.outputs)
        and not body.constants
        and all(isinstance(x, Value | Index | int) for x in _inputs(form, given))
        and not any(isinstance(x, Opaque) for x in program.inputs)
    ):
        return None
    streamed: Any = (*program.inputs[count : count + len(given.sliced)], *program.outputs[count:])
    if any(hint(x.tensor.numel) > sum(hint(y.numel) for y in streamed) for x in program.definitions):
        return None
    mark, unrolled = len(b.steps), _AllSteps(b, form, body, given)
    if not unrolled.define():
        del b.steps[mark:]
        return None
    results = [unrolled.known[x] for x in program.outputs]
    if form.starts_from_slices:
        return results
    last = unrolled.length - 1
    return [*(x.view(x.shape[1:], lambda at: (last, *at)) for x in results[:count]), *results[count:]]


def _inputs(form: Form, given: Operands) -> list[Any]:
    return [*(given.sliced if form.starts_from_slices else given.carried), *given.sliced, *given.shared]


class _AllSteps:
    def __init__(self, b: Builder, form: Form, body: Captured, given: Operands) -> None:
        self.b, self.form, self.program = b, form, body.program
        self.length: Idx = given.sliced[0].shape[0]
        count, pairs = (
            form.state_count(given),
            list(zip(body.program.inputs, _inputs(form, given), strict=True)),
        )
        self.starts: dict[Any, Value] = dict(pairs[:count])
        self.updates: dict[Any, Any] = dict(zip(self.starts, body.program.outputs, strict=False))
        # Each tensor of the body at every step.
        self.known: dict[Any, Value] = {
            own: x.expand((self.length, *own.shape)) for own, x in pairs[count:] if isinstance(own, Tensor)
        }

    def define(self) -> bool:
        """Defines each tensor once all that it reads is known. Returns whether that reached them all."""
        waiting = list(self.starts)
        while True:
            for step in self.program.definitions:
                if step.tensor not in self.known and all(x in self.known for x in step.reads):
                    self._define(step.tensor, partial(self._element, step))
            ready = next(((x, update) for x in waiting if (update := self._update_of(x))), None)
            if ready is None:
                return not waiting
            state, step = ready
            waiting.remove(state)
            self._define(step.tensor, partial(self._next, state, step))
            self._define(state, partial(self._before, state))

    def _define(self, tensor: Tensor, element: Callable[[Point], Expr]) -> None:
        self.known[tensor] = self.b.define("steps", element, (self.length, *tensor.shape))

    def _update_of(self, state: Tensor) -> Definition | None:
        """The next state as one pointwise definition, if it reads only known tensors and its own old element."""
        inlined: dict[Tensor, Definition] = {}
        steps: Any = live_steps(self.program.steps, self.updates[state])[0]
        for step in steps:
            if step.tensor not in self.known or step is steps[-1]:
                if contains(Reduce | Scan, step.value):
                    return None
                inlined[step.tensor] = step.map_loads(inlined, lambda use: inline(inlined[use.tensor], use))
        update = inlined[self.updates[state]]
        own = Load(state, update.indices, TRUE)
        return update if all(x is own or x.tensor in self.known for x in update.loads) else None

    def _element(self, step: Definition, at: Point, old: Expr | None = None) -> Expr:
        def at_step(x: Load) -> Expr:
            if x.tensor in self.known:
                return self.known[x.tensor].at((at[0], *x.indices), x.guard)
            assert old is not None
            return old

        return load_rewriter(at_step)(inline(step, Load(step.tensor, at[1:], TRUE)))

    def _next(self, state: Tensor, step: Definition, at: Point) -> Expr:
        is_later, old, start = at_least(at[0], 1), previous(at[0], state.dtype), self.starts[state]
        if self.form.starts_from_slices:
            value = where(is_later, self._element(step, at, old), start.at(at))
        else:
            value = self._element(step, at, where(is_later, old, start.at(at[1:])))
        return Scan(RECURRENCE, at[0], value) if isinstance(at[0], Axis) else value

    def _before(self, state: Tensor, at: Point) -> Expr:
        is_later, start = at_least(at[0], 1), self.starts[state]
        first = start.at(at if self.form.starts_from_slices else at[1:])
        return where(is_later, self.known[self.updates[state]].at((at[0] - 1, *at[1:]), is_later), first)
