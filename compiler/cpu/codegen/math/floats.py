"""The tools that the functions are written with: a float's bits, fitted polynomials, and pairs of floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import mpmath

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Expr, apply, bitcast, const

real = mpmath.MPContext()
real.dps = 60

FRACTION_BITS = {DType.f32: 23, DType.f64: 52}


def bits(x: Expr) -> Expr:
    return bitcast(x, DType.i32 if x.dtype is DType.f32 else DType.i64)


def magnitude(x: Expr) -> Expr:
    return apply("abs", x)


def equal(x: Expr, y: Expr | float) -> Expr:
    return apply("eq", x, y)


def times_sign(x: Expr, signed: Expr) -> Expr:
    """`x`, negated where the sign bit of `signed` is set."""
    return bitcast(bits(x) ^ (bits(signed) & bits(x).dtype.lowest), x.dtype)


def fused(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    """`a * b + c`, rounded once. The IR's `fma` may round twice."""
    return Apply("fused", tuple(x if isinstance(x, Expr) else const(x, a.dtype) for x in (a, b, c)), a.dtype)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = apply("fma", result, x, coefficient)
    return result


class Fit:
    """A smooth function on an interval, as a polynomial of so many terms in float32 and in float64."""

    def __init__(
        self, function: Callable[[Any], Any], low: float, high: float, terms: tuple[int, int]
    ) -> None:
        self._function, self._low, self._high, self._terms = function, low, high, terms
        self._coefficients = cache(self._interpolate)

    def __call__(self, x: Expr) -> Expr:
        return polynomial(x, self._coefficients(self._terms[x.dtype is DType.f64]))

    def _interpolate(self, terms: int) -> list[float]:
        """The coefficients that are exact at Chebyshev's nodes, which is close to the best fit."""
        shares = ((1 + real.cospi(real.mpf(n + 0.5) / terms)) / 2 for n in range(terms))
        nodes = [self._low + (self._high - self._low) * share for share in shares]
        powers = [[x**n for n in range(terms)] for x in nodes]
        return list(map(float, real.lu_solve(powers, list(map(self._function, nodes)))))


def parts(value: Any, dtype: DType, count: int) -> list[float]:
    """Floats of a type, from the largest down, that add up to a real number."""
    found: list[float] = []
    for _ in range(count):
        found.append(dtype.convert(float(value - real.fsum(found))))
    return found


class Pair(NamedTuple):
    """A number with twice a float's precision, as the sum of two."""

    high: Expr
    low: Expr

    @staticmethod
    def of(x: Expr) -> Pair:
        return Pair(x, const(-0.0, x.dtype))

    @staticmethod
    def constant(value: Any, dtype: DType) -> Pair:
        return Pair(*(const(part, dtype) for part in parts(value, dtype, 2)))

    def plus(self, smaller: Pair) -> Pair:
        """The sum with a pair that is no larger, unless this one is 0."""
        high = self.high + smaller.high
        return Pair(high, (self.high - high + smaller.high) + (self.low + smaller.low))

    def times(self, other: Pair | Expr) -> Pair:
        factor = other.high if isinstance(other, Pair) else other
        high = self.high * factor
        low = fused(self.low, factor, fused(self.high, factor, -high))
        return Pair(high, fused(self.high, other.low, low) if isinstance(other, Pair) else low)
