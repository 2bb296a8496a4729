"""The way from a captured program to a function: optimise, plan, load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.capture.captured import Body
from tilewright.driver.context import CompileContext
from tilewright.driver.optimise import optimise_program
from tilewright.driver.ranges import RangePlanner
from tilewright.ir.program import Program
from tilewright.passes.plan.plan import Plan
from tilewright.passes.schedule.size_buckets import Key
from tilewright.runtime.dispatch import by_range
from tilewright.runtime.engine import Run


def plan_program(program: Program, context: CompileContext) -> RangePlanner:
    """The program's planner, which has the plan for the example's sizes. The target need not be able to run here."""
    planner = RangePlanner(optimise_program(program, context), context)
    if context.observe:
        context.observe(planner.first, context.engine)
    return planner


def compile_program(
    program: Program, context: CompileContext, constants: Sequence[Any] = (), loops: bool = False
) -> Run:
    """A function that runs the program. Each further range of symbolic sizes is planned once a call has met it.

    With `loops`, it runs once for each value of its first input that is less than the one given.
    """
    planner = plan_program(program, context)
    constants = [_compiled(x, program, context) if isinstance(x, Body) else x for x in constants]
    owns_inputs = context.sample is not None and context.sample.phase == "backward"
    # The function keeps what it needs for further ranges, which must not include the sample's tensors.
    context = CompileContext(context.engine, context.options)

    def load(plan: Plan) -> Run:
        return context.engine.load_plan(
            replace(plan, loops=loops), constants, owns_inputs, context.options.cuda_graphs
        )

    def build(key: Key) -> Run:
        return load(planner.plan(key))

    return by_range(planner.ranges, load(planner.first), build, context.options.strict)


def _compiled(body: Body, outer: Program, context: CompileContext) -> Run:
    static = body.static_in(outer, context.static_inputs)
    own = replace(context, options=context.options.for_bodies, static_inputs=static, sample=None)
    return compile_program(body.program, own, body.constants, body.loops)
