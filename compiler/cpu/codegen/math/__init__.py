"""Every mathematical function as an expression of simple ops, so that it vectorises and inlines on any CPU.

`tests/cpu` holds each to a few units in the last place.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tilewright.cpu.codegen.math import exponential, float32, special, trigonometric
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import FALSE, Expr
from tilewright.ir.ops import OPS
from tilewright.ir.tile import Var

_FUNCTIONS: dict[str, Callable[..., Expr]] = (
    exponential.FUNCTIONS | trigonometric.FUNCTIONS | special.FUNCTIONS
)


class Expansion(NamedTuple):
    arguments: tuple[Var, ...]
    value: Expr
    is_beyond: Expr  # of the few arguments for which only the C library's function is right


@cache
def expansion(op: str, dtype: DType) -> Expansion | None:
    """The expression for an op, unless the op is an instruction."""
    if op not in _FUNCTIONS or not dtype.is_float:
        return None
    function = float32.FUNCTIONS.get(op, _FUNCTIONS[op]) if dtype is DType.f32 else _FUNCTIONS[op]
    arguments = tuple(Var(f"argument{place}", dtype, ()) for place in range(OPS[op].arity))
    is_beyond = trigonometric.BEYOND.get(op)
    return Expansion(arguments, function(*arguments), is_beyond(*arguments) if is_beyond else FALSE)
