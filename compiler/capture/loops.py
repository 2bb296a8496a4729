"""Makes a scan's body into a loop that reads each slice where it lies, and writes its state and results in place.

A step then allocates nothing and needs nothing of Python, so an engine can run many in one call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.capture.builder import Builder
from tilewright.capture.captured import Body, Captured
from tilewright.capture.control_flow import Form, Operands, conformed, sources_of
from tilewright.capture.errors import require
from tilewright.capture.values import Value, axes_of, point
from tilewright.ir.arithmetic import torch_dtype
from tilewright.ir.expr import Tensor, dense_tensor, load
from tilewright.ir.index import Symbol, minimum
from tilewright.ir.node import walk
from tilewright.ir.program import Definition
from tilewright.passes.kernel.inplace import copy_of

COUNTER = Symbol("step", 0, None, 0)


def _successor(x: Tensor) -> Tensor:
    return Tensor(f"{x.name}.next", x.dtype, x.shape, x.strides)


def call_of_loop(
    b: Builder, form: Form, bodies: Sequence[Captured], given: Operands
) -> tuple[Any, list[Any]]:
    """The function and the arguments that run a scan."""
    require(form.run is not None, "states that depend on each other")
    (body,), count, origins = bodies, len(given.carried), (b.origin,)
    program, first_shared = body.program, count + len(given.sliced)
    inputs: Any = body.arguments
    outputs: Any = program.outputs
    is_plain = all(isinstance(x, Tensor) for x in (*inputs[:first_shared], *outputs[:count]))
    is_plain &= all(isinstance(x, Tensor | None) for x in outputs)
    is_plain &= all(isinstance(x, Value) for x in (*given.carried, *given.sliced))
    require(is_plain and not program.updates, "a state, a slice or a result that only torch can read")
    length = given.sliced[0].shape[0]
    step = minimum(COUNTER, length - 1)  # so that any value of the counter is safe to time a kernel with

    def slice_of(whole: Tensor, x: Tensor) -> Definition:
        at = point(x.shape)
        return Definition(x, axes_of(at), at, load(whole, (step, *at)), origins=origins)

    def stacking(x: Tensor, whole: Tensor) -> Definition:
        at, written = point(x.shape), _successor(whole)
        return Definition(written, axes_of(at), (step, *at), load(x, at), base=whole, origins=origins)

    states = [dense_tensor(f"{x.name}.state", x.dtype, x.shape) for x in inputs[:count]]
    wholes = [
        Tensor(f"{x.name}.all", x.dtype, outer.shape, outer.seen.strides)
        for x, outer in zip(inputs[count:], given.sliced, strict=False)
    ]
    results = [
        x and dense_tensor(f"result.{place}", x.dtype, (length, *x.shape))
        for place, x in enumerate(outputs[count:])
    ]
    before = [copy_of(state, x, origins) for state, x in zip(states, inputs, strict=False)]
    before += map(slice_of, wholes, inputs[count:])
    after = [copy_of(x, _successor(y), origins) for x, y in zip(outputs, states, strict=False)]
    after += (stacking(x, whole) for x, whole in zip(outputs[count:], results, strict=True) if x)
    changed = [*states, *filter(None, results)]

    shared, own = conformed(b, given.shared, inputs[first_shared:]), inputs[first_shared:]
    symbols = [x for x in walk(*inputs, *wholes) if isinstance(x, Symbol) and x not in own]
    require(all(map(b.sizes.knows, symbols)), "a size that only the body can read")
    loop = replace(
        program,
        inputs=(COUNTER, *changed, *wholes, *own, *symbols, *program.inputs[len(inputs) :]),
        steps=(*before, *program.steps, *after),
        outputs=(),
        updates=tuple((x, y.tensor) for x, y in zip(changed, after, strict=True)),
    )
    sources = sources_of(shared, 1 + len(changed) + len(wholes))
    described = [x and [torch_dtype(x.dtype), list(x.shape)] for x in results]
    operands = [*given.sliced, *shared, *symbols]
    return form.run, [
        Body(loop, body.constants, body.device, sources, True),
        [*given.carried],
        described,
        operands,
    ]
