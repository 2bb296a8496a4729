"""The form of a step that gives only the logits of its last token, which is all that generating needs of a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.expr import Tensor, dense_tensor, load
from tilewright.ir.index import Axis, Idx, contiguous_strides, offset, unflatten
from tilewright.ir.program import Definition, Program, View


def at_last_position(program: Program) -> Program | None:
    """The program with its `[batch, length, vocabulary]` result cut down. Slice pushdown then saves the work."""
    (logits,) = program.outputs
    if not isinstance(logits, Tensor | View) or len(logits.shape) != 3:
        return None
    batch, length, vocabulary = logits.shape
    row, token = Axis("row", batch), Axis("token", vocabulary)
    indices: Sequence[Idx] = (row, length - 1, token)
    if isinstance(logits, View):
        position, logits = offset(indices, logits.strides) + logits.offset, logits.tensor
        if logits.strides != contiguous_strides(logits.shape):
            return None
        indices = unflatten(position, logits.shape)
    last = dense_tensor(f"{logits.name}_last", logits.dtype, [batch, 1, vocabulary])
    step = Definition(last, (row, token), (row, 0, token), load(logits, indices))
    return replace(program, steps=(*program.steps, step), outputs=(last,))
