"""Two rules on sums. Together they derive online softmax and flash attention from any spelling.

1. A factor or a select that does not vary along the sum moves out of it.
2. A sum of `exp(x - c)`, where `c` comes from a maximum along the same axes, needs no finished maximum:
   it becomes an `expsum`, which rescales itself as the maximum grows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilewright.ir.expr import Apply, Const, Expr, Reduce, apply, const, where
from tilewright.ir.index import Axis
from tilewright.ir.node import rewriter, walk
from tilewright.ir.program import Kernel
from tilewright.passes.contraction import factors, multiply
from tilewright.passes.machine import Machine
from tilewright.passes.measures import most_points, reductions_in

Finish = Callable[[Expr], Expr]  # what is left to do to a result once something has moved out


def apply_algebra(kernel: Kernel, machine: Machine) -> Kernel:
    if not any(_is_float_sum(node) for node in kernel.nodes):
        return kernel
    kernel = kernel.map(rewriter(_hoist))
    stored = set(walk(*kernel.roots, enter=lambda node: not isinstance(node, Reduce)))

    def make_online(node: Any) -> Any:
        if not _is_float_sum(node):
            return node
        # A short softmax is quicker keeping its exponentials than computing them twice.
        if node.args[0] in stored and most_points(node.axes) <= machine.longest_row:
            return node
        return _online(node)

    return kernel.map(rewriter(make_online))


def shift_for(maximum: Expr) -> Expr:
    """What an `expsum` subtracts from its keys. It is finite, so that a row of -inf gives no NaN."""
    return where(apply("eq", apply("abs", maximum), math.inf), 0, maximum)


def _is_float_sum(node: Any) -> bool:
    return isinstance(node, Reduce) and node.kind == "sum" and node.dtype.is_float


def _hoist(node: Any) -> Any:
    if not _is_float_sum(node) or node.args[0].free.isdisjoint(node.axes) or most_points(node.axes) == 0:
        return node
    term, finish = _factor_out(node.args[0], node.axes, depth=8)
    return finish(Reduce("sum", node.axes, (term,)))


def _factor_out(term: Expr, axes: tuple[Axis, ...], depth: int) -> tuple[Expr, Finish]:
    if not isinstance(term, Apply) or not depth:
        return term, _unchanged
    fixed = [arg.free.isdisjoint(axes) for arg in term.args]
    if term.op == "mul" and not any(fixed):
        (left, finish_left), (right, finish_right) = (_factor_out(arg, axes, depth - 1) for arg in term.args)
        return left * right, lambda result: finish_right(finish_left(result))
    if _is_linear(term, fixed):
        varying = term.args[fixed.index(False)]
        inner, finish = _factor_out(varying, axes, depth - 1)
        return inner, lambda result: apply(
            term.op, *(finish(result) if a is varying else a for a in term.args)
        )
    unrounded = without_rounding(term)
    if unrounded is not term and any(reduction.axes == axes for reduction in reductions_in(unrounded)):
        # Rounding weights that are normalised along this sum would pin the normaliser inside it.
        return _factor_out(unrounded, axes, depth - 1)
    return term, _unchanged


def _unchanged(result: Expr) -> Expr:
    return result


def _is_linear(term: Apply, fixed: list[bool]) -> bool:
    """Whether the op commutes with a sum over its one varying operand."""
    if fixed.count(False) != 1:
        return False
    if term.op == "where":
        return fixed[0] and any(isinstance(arg, Const) and arg.value == 0 for arg in term.args[1:])
    return term.op in ("mul", "neg") or (term.op == "div" and fixed[1])


def without_rounding(value: Expr) -> Expr:
    """The value from before a round trip through a 16-bit float."""
    match value:
        case Apply("cast", (Apply("cast", (source,), narrow),), wide) if (
            narrow.is_half and source.dtype is wide
        ):
            return without_rounding(source)
    return value


def _online(total: Reduce) -> Expr:
    parts = factors(total.args[0])
    for position, part in enumerate(parts):
        part = without_rounding(part)
        if not (isinstance(part, Apply) and part.op == "exp"):
            continue
        key, shifted = _peel_shift(part.args[0], total.axes)
        others = parts[:position] + parts[position + 1 :]
        waits_for = {r for r in reductions_in(part) if r.kind == "max" and r.axes == total.axes}
        if waits_for and waits_for.isdisjoint(reductions_in(key, *others)):
            weight = multiply(others) if others else const(1, total.dtype)
            online = Reduce("expsum", total.axes, (key, weight))
            maximum = Reduce("max", total.axes, (key,))
            return online * apply("exp", shifted(shift_for(maximum)))
    return total


def _peel_shift(exponent: Expr, axes: tuple[Axis, ...]) -> tuple[Expr, Finish]:
    """Split `key - c - d` into the key and the function that subtracts what is fixed along the axes."""
    match without_rounding(exponent):
        case Apply("add" | "sub" as op, (varying, fixed)) if fixed.free.isdisjoint(axes) and reductions_in(
            fixed
        ):
            key, shifted = _peel_shift(varying, axes)
            return key, lambda value: apply(op, shifted(value), fixed)
    return exponent, _unchanged
