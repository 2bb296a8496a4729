"""Finds the values that can't be negative."""

from __future__ import annotations

from collections.abc import Container

from tilewright.ir.expr import Apply, Const, Expr, Load, Tensor
from tilewright.ir.program import Program


def nonnegative_tensors(program: Program) -> set[Tensor]:
    """The tensors in which no element is below zero, such as a ReLU's result and its padded copy."""
    found: set[Tensor] = set()
    for step in program.definitions:
        if step.is_map and is_nonnegative(step.value, found):
            found.add(step.tensor)
    return found


def is_nonnegative(value: Expr, tensors: Container[Tensor]) -> bool:
    """Whether a float is NaN or at least zero, given that the tensors are."""
    match value:
        case Const(number):
            return number >= 0
        case Load(tensor):
            return tensor in tensors
        case Apply("max", args):
            return any(is_nonnegative(arg, tensors) for arg in args)
        case Apply("min" | "add" | "mul" | "cast", args) | Apply("where", (_, *args)):
            return value.dtype.is_float and all(is_nonnegative(arg, tensors) for arg in dict.fromkeys(args))
    return False
