"""ATen accumulates a float32 `cumsum` or `cumprod` in float64 on a CPU, and in float32 on a GPU."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Scan, cast
from tilewright.ir.ops import FOLDS
from tilewright.ir.program import Definition, Program


def with_float32_scans(program: Program) -> Program:
    """The program with its scans in float32. Capture gives them a CPU's float64, whatever the device."""
    return program.rewritten(lambda step: [_narrowed(step)])


def _narrowed(step: Definition) -> Definition:
    if any(x.op.startswith("aten.cum") for x in step.origins):
        match step.value:
            case Apply("cast", (Scan(kind, axis, value),)) if step.value.dtype is DType.f32 and kind in FOLDS:
                return replace(step, value=Scan(kind, axis, cast(value, DType.f32)))
    return step
