"""Turns a kernel and a schedule into tile programs for a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from tilewright.ir.expr import cast
from tilewright.ir.index import Axis
from tilewright.ir.program import Kernel
from tilewright.ir.tile import Assign, Body, For, If, Statement, TileProgram, Var, assigned_once
from tilewright.passes.analysis.casts import narrowed
from tilewright.passes.analysis.loop_nest import loop_nest_of
from tilewright.passes.gpu.attention_loops import split_masked_loops
from tilewright.passes.gpu.fast_softmax import cheapen_softmax, rounds_weights
from tilewright.passes.gpu.implicit_gemm import gemv_as_gemm
from tilewright.passes.gpu.mma import mmas_of
from tilewright.passes.gpu.quantised_dot import multiply_codes
from tilewright.passes.gpu.space import gpu_space, ordered_axes
from tilewright.passes.schedule.space import Schedule, block_key
from tilewright.passes.target.machine import Machine
from tilewright.passes.tile.rewrite import rewrite_body, tile_rewriter, without_dead_assignments
from tilewright.passes.tile.split_reduction import split_reductions
from tilewright.passes.tile.tiling import block_counter, tile

# What Triton takes for a whole launch, and not for each of its parts.
LAUNCH_KNOBS = ("warps", "stages", "group", "tma", "waves_per_eu", "mfma")


def tile_for_gpu(
    kernel: Kernel, schedule: Schedule, machine: Machine
) -> tuple[tuple[TileProgram, ...], tuple[Kernel, ...]]:
    """The programs to run one after another, and what each computes."""
    kernel = gemv_as_gemm(kernel)
    if schedule.get("split", 1) == 1:
        return (_tiled(kernel, schedule, machine, rounds_weights(kernel)),), (kernel,)
    parts, merge, part = split_reductions(kernel, schedule["split"])
    first = _tiled(parts, {**schedule, block_key(part): 1}, machine, rounds_weights(kernel), part)
    return (first, _tiled(merge, merge_schedule(merge, schedule, machine), machine, False)), (parts, merge)


def launch_class(kernel: Kernel, schedule: Schedule) -> Hashable:
    """What must be equal for programs to share a launch, where each gets the largest one's registers and memory."""
    if mmas_of(kernel):
        return tuple(schedule.get(knob) for knob in LAUNCH_KNOBS)
    return schedule["warps"], schedule.get("waves_per_eu")


def merge_schedule(merge: Kernel, schedule: Schedule, machine: Machine) -> Schedule:
    """The schedule of the kernel that merges a split's parts: its own default, if that suits the parts' warps."""
    space = gpu_space(merge, machine)
    own = {**space.default, "split": 1, "warps": schedule["warps"]}
    return own if space.fits(own) else dict.fromkeys(space.choices, 1)


def _tiled(
    kernel: Kernel, schedule: Schedule, machine: Machine, round_weights: bool, part: Axis | None = None
) -> TileProgram:
    program = tile(
        kernel, schedule, parallel_scatter=not ordered_axes(kernel, machine), parallel_scan=True, part=part
    )
    if not loop_nest_of(kernel).contractions:
        return program
    body = _kept_narrow(multiply_codes(program.body, machine.gpu))
    body = split_masked_loops(cheapen_softmax(body, round_weights))
    # Tasks that share an operand, as the rows of one head share its keys, run together.
    unblocked = {block_counter(axis, 1) for axis in loop_nest_of(kernel).axes}
    grid = sorted(program.grid, key=lambda counter: counter not in unblocked)
    return dataclasses.replace(program, grid=tuple(grid), body=without_dead_assignments(body))


def _kept_narrow(body: Body) -> Body:
    """The body with each variable that only holds a widened value made narrow, so that tensor cores take it."""
    widened = {var: value for var, value in assigned_once(body).items() if narrowed(value) is not value}
    narrow = {var: Var(var.name, narrowed(value).dtype, var.lanes) for var, value in widened.items()}
    widen = tile_rewriter(replace={var: cast(held, var.dtype) for var, held in narrow.items()})

    def retyped(statement: Statement) -> Statement:
        if isinstance(statement, For | If):
            return dataclasses.replace(statement, body=tuple(map(retyped, statement.body)))
        if isinstance(statement, Assign) and statement.var in narrow:
            return Assign(narrow[statement.var], narrowed(statement.value))
        return statement

    return rewrite_body(map(retyped, body), widen) if narrow else body
