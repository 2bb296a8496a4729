"""Torch's symbolic scalars as IR expressions. Nothing here compares a SymInt, which would add a guard."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from tilewright.capture.errors import DeclinedError, require
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, apply, cast, const, index_value
from tilewright.ir.index import Idx, Symbol, maximum, minimum, nonnegative, product, total

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(size: Any) -> Any:
    """The sympy expression of a symbolic scalar; a plain number is its own."""
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def example(size: int | torch.SymInt) -> int:
    """The value that a size had when the graph was traced. One that depends on data counts as small."""
    return 2 if (value := _value_of(size)) is None else value


def depends_on_data(size: int | torch.SymInt) -> bool:
    """Whether a size is unknown until run time. So is the ragged dimension of a nested tensor."""
    return _value_of(size) is None


def _value_of(size: Any) -> int | None:
    if isinstance(size, int):
        return size
    if size.node.is_nested_int():
        return None
    if size.node.hint is not None:
        return int(size.node.hint)
    shapes = size.node.shape_env
    if not shapes.var_to_hint_override:
        return None
    symbols = size.node.expr.free_symbols
    hints = {x: shapes.var_to_hint_override.get(x, shapes.backed_var_to_val.get(x)) for x in symbols}
    return None if None in hints.values() else int(size.node.expr.subs(hints))


def note_unbacked_inputs(fakes: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Gives each size that `mark_unbacked` has hidden its real value as a hint, which no guard reads."""
    for fake, real in zip(fakes, inputs, strict=True):
        if isinstance(fake, torch.Tensor) and not fake.is_nested:
            sizes: Any = fake.shape
            for size, value in zip(sizes, real.shape, strict=True):
                if depends_on_data(size) and isinstance(value, int) and expression(size).is_Symbol:
                    size.node.shape_env.var_to_hint_override[expression(size)] = value


def _positive(divisor: Idx) -> Idx:
    # Torch divides only by sizes that it has checked against 0, so only the sign is in doubt.
    require(divisor != 0 and nonnegative(divisor), "a divisor of unknown sign")
    return divisor


def _quotient(index: Idx, divisor: Idx) -> Idx:
    return index // _positive(divisor)


def _remainder(index: Idx, divisor: Idx) -> Idx:
    return index % _positive(divisor)


def _power(base: Idx, exponent: Idx) -> Idx:
    if not isinstance(exponent, int) or exponent < 0:
        raise DeclinedError("a symbolic exponent")
    return product([base] * exponent)


# Both tables are keyed by the name of the sympy class, as torch's own subclasses are private.
_INTEGER_RULES: dict[str, Callable[..., Idx]] = {
    "Add": lambda *parts: total(parts),
    "Mul": lambda *parts: product(parts),
    "Max": lambda *parts: functools.reduce(maximum, parts),
    "Min": lambda *parts: functools.reduce(minimum, parts),
    "Identity": lambda *parts: parts[0],
    **dict.fromkeys(("Pow", "PowByNatural"), _power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _quotient),
    **dict.fromkeys(("Mod", "PythonMod"), _remainder),
}
_REAL_RULES: dict[str, Callable[..., Expr]] = {
    "Add": lambda *parts: functools.reduce(operator.add, parts),
    "Mul": lambda *parts: functools.reduce(operator.mul, parts),
    "ToFloat": lambda part: part,
    "OpaqueUnaryFn_sqrt": functools.partial(apply, "sqrt"),
    **dict.fromkeys(("Pow", "FloatPow"), functools.partial(apply, "pow")),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
}


class Sizes:
    """Converts expressions over the symbols that a graph's inputs bind, and declines all others."""

    def __init__(self) -> None:
        self._indices: dict[sympy.Expr, Idx] = {}

    def knows(self, symbol: Symbol) -> bool:
        return symbol in self._indices.values()

    def bind(self, size: Any) -> None:
        """Note that the runtime can read `size` off an input, if it is a bare symbol with a hint."""
        if not isinstance(size, torch.SymInt) or depends_on_data(size):
            return
        symbol = size.node.expr
        if symbol.is_Symbol and symbol not in self._indices:
            limits = size.node.shape_env.var_to_range[symbol]
            low, high = (_finite(end) for end in (limits.lower, limits.upper))
            # Under `backed_size_oblivious`, a guard may fix a symbol without replacing it. Shapes then mix the two.
            value, guards = example(size), size.node.shape_env.guards
            is_fixed = value < 2 and any(
                sympy.Eq(symbol, value) in (x.expr, x.expr.canonical) for x in guards if x.expr.is_Equality
            )
            self._indices[symbol] = value if is_fixed else Symbol(symbol.name, low, high, value)

    def bind_all(self, sizes: Sequence[Any]) -> None:
        """Bind a tensor's sizes and strides, unless one is beyond us: an opaque input binds nothing."""
        if all(isinstance(size, int) for size in sizes):
            return
        before = dict(self._indices)
        try:
            for step in (self.bind, self.index):
                for size in sizes:
                    step(size)
        except DeclinedError:
            self._indices = before

    def index(self, size: Any) -> Idx:
        if isinstance(size, int):
            return size
        expr = expression(size)
        if expr not in self._indices:
            if isinstance(expr, sympy.Integer):
                return int(expr)
            rule = _INTEGER_RULES.get(type(expr).__name__)
            if rule is None:
                raise DeclinedError(f"the size {expr} does not follow from the inputs' shapes")
            self._indices[expr] = rule(*map(self.index, expr.args))
        return self._indices[expr]

    def real(self, number: Any) -> Expr:
        expr = expression(number)
        if expr.is_Number:
            return const(float(expr), DType.f64)
        if expr.is_integer:
            return cast(index_value(self.index(expr)), DType.f64)
        rule = _REAL_RULES.get(type(expr).__name__)
        if rule is None:
            raise DeclinedError(f"the number {expr} does not follow from the inputs' shapes")
        return rule(*map(self.real, expr.args))


def _finite(end: sympy.Expr) -> int | None:
    return int(end) if isinstance(end, sympy.Integer) and abs(int(end)) < 2**62 else None
