"""Exponentials, logarithms, powers and the hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.cpu.codegen.math.floats import (
    FRACTION_BITS,
    Fit,
    Pair,
    bits,
    equal,
    fused,
    magnitude,
    parts,
    real,
    times_sign,
)
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, apply, bitcast, cast, const, where
from tilewright.ir.packed_ops import ROUNDER

_LARGEST = {DType.f32: 160.0, DType.f64: 1100.0}  # as a power of 2 or of e, it overflows or vanishes
_HUGE = 2.0**60  # adding 1 to it changes nothing, and its square is finite

_EXP_TAIL = Fit(lambda r: (real.expm1(r) - r) / r**2, -0.347, 0.348, (6, 11))
_SINH_TAIL = Fit(lambda z: (real.sinh(z**0.5) / z**0.5 - 1) / z, 0, 1, (4, 7))
# log(m) is 2 s + 2/3 s^3 + ..., where s is (m - 1) / (m + 1).
_LOG_TAIL = Fit(lambda z: (2 * real.atanh(z**0.5) / z**0.5 - 2 - 2 * z / 3) / z**2, 0, 0.0295, (3, 7))


def _scaled(x: Expr, count: Expr) -> Expr:
    """`x * 2**count`, for a whole number. It takes two factors to reach both ends of the range."""
    if x.dtype is DType.f32:
        return apply("times_power", x, count + ROUNDER)
    whole = bits(count + 1.5 * 2**52)
    half = apply("shr", whole, 1)
    for part in (half, whole - half):
        x = x * bitcast(apply("shl", part, 52) + (1023 << 52), x.dtype)
    return x


def _clamped(x: Expr) -> Expr:
    return apply("min", apply("max", x, -_LARGEST[x.dtype]), _LARGEST[x.dtype])


def _near_zero(rest: Pair) -> Pair:
    """`expm1` of a number within half of log 2."""
    total = rest.high + rest.low
    return Pair(rest.high, fused(total * total, _EXP_TAIL(total), rest.low))


def _reduced(x: Pair) -> tuple[Expr, Pair]:
    """The count and the pair for which `exp(x)` is `2**count * (1 + pair)`."""
    high = _clamped(x.high)
    count, log_two = apply("round", high * math.log2(math.e)), parts(-real.ln2, high.dtype, 2)
    low = where(equal(high, x.high), x.low, -0.0)
    return count, _near_zero(Pair(fused(count, log_two[0], high), fused(count, log_two[1], low)))


def _restored(count: Expr, excess: Pair) -> Expr:
    high, low = Pair.of(const(1, count.dtype)).plus(excess)
    return _scaled(high + low, count)


def exp_of(x: Pair) -> Expr:
    return _restored(*_reduced(x))


def _exp2(x: Expr) -> Expr:
    count = apply("round", x := _clamped(x))
    return _restored(count, _near_zero(Pair.constant(real.ln2, x.dtype).times(x - count)))


def _expm1(x: Expr) -> Expr:
    count, excess = _reduced(Pair.of(x))
    scale = _scaled(const(1, x.dtype), count)
    result = fused(excess.low, scale, fused(excess.high, scale, scale - 1))
    return where(equal(x, 0), x, where(scale > _HUGE, _restored(count, excess), result))


def _half_exp(x: Expr) -> Expr:
    count, excess = _reduced(Pair.of(magnitude(x)))
    return _restored(count - 1, excess)


def _sinh(x: Expr) -> Expr:
    size, half = magnitude(x), _half_exp(x)
    return times_sign(where(size < 1, fused(size * x * x, _SINH_TAIL(x * x), size), half - 0.25 / half), x)


def _tanh(x: Expr) -> Expr:
    grown = _expm1(2 * apply("min", magnitude(x), 20.0))
    return times_sign(grown / (grown + 2), x)


def _log_pair(x: Expr, is_precise: bool = False) -> Pair:
    """The logarithm of a positive, finite number. Only with `is_precise` is the low part far below the high one."""
    dtype, width = x.dtype, FRACTION_BITS[x.dtype]
    is_tiny, root_half = x < 1 / _HUGE, bits(const(math.sqrt(0.5), dtype))
    shifted = bits(where(is_tiny, x * _HUGE, x)) - root_half
    exponent = cast(cast(apply("shr", shifted, width), DType.i32), dtype)
    exponent = where(is_tiny, exponent - math.log2(_HUGE), exponent)
    excess = bitcast((shifted & (1 << width) - 1) + root_half, dtype) - 1
    s = excess / (excess + 2)
    ratio = Pair(s, fused(-s, excess, excess - 2 * s) * fused(s, -0.5, 0.5))
    z, whole = ratio.times(ratio), Pair.constant(real.ln2, dtype).times(exponent)
    tail = z.high * _LOG_TAIL(z.high)
    if not is_precise:
        return whole.plus(Pair(2 * s, fused(s * z.high, tail + 2 / 3, 2 * ratio.low)))
    series = Pair.constant(real.mpf(2) / 3, dtype).plus(Pair.of(tail))
    return whole.plus(ratio.times(Pair.of(const(2, dtype)).plus(z.times(series))))


def _at_the_edges(x: Expr, logarithm: Expr) -> Expr:
    edge = where(equal(x, 0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, edge)


def _log(factor: Any, x: Expr) -> Expr:
    high, low = _log_pair(x).times(Pair.constant(factor, x.dtype)) if factor != 1 else _log_pair(x)
    return _at_the_edges(x, high + low)


def _log1p(x: Expr) -> Expr:
    total = 1 + x
    logarithm, lost = apply("log", total), (x - (total - 1)) / total
    return where(equal(total, 1), x, where(magnitude(logarithm) < math.inf, logarithm + lost, logarithm))


def _log1p_or_of_twice(x: Expr, excess: Expr) -> Expr:
    """`log1p(excess)`, where `1 + excess` tends to `2 * x`."""
    return _log1p(where(x > _HUGE, x, excess)) + where(x > _HUGE, const(math.log(2), x.dtype), 0.0)


def _asinh(x: Expr) -> Expr:
    excess = magnitude(x) + x * x / (1 + apply("sqrt", fused(x, x, 1)))
    return times_sign(_log1p_or_of_twice(magnitude(x), excess), x)


def _acosh(x: Expr) -> Expr:
    return where(x < 1, math.nan, _log1p_or_of_twice(x, x - 1 + apply("sqrt", fused(x, x, -1))))


def _power(x: Expr, y: Expr) -> Expr:
    size = magnitude(x)
    high, low = _log_pair(size, is_precise=True)
    result = exp_of(Pair(_at_the_edges(size, high), low).times(y))
    result = where(equal(y, 0) | (equal(size, 1) & (equal(x, 1) | equal(y, y))), 1.0, result)
    is_whole = equal(apply("floor", y), y)
    is_odd = is_whole & ~equal(2 * apply("floor", y * 0.5), y)
    return where(
        (x < 0) & (x > -math.inf) & ~is_whole, math.nan, where(is_odd, times_sign(result, x), result)
    )


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": lambda x: exp_of(Pair.of(x)),
    "exp2": _exp2,
    "expm1": _expm1,
    "sinh": _sinh,
    "cosh": lambda x: _half_exp(x) + 0.25 / _half_exp(x),
    "tanh": _tanh,
    "log": partial(_log, 1),
    "log2": partial(_log, 1 / real.ln2),
    "log10": partial(_log, 1 / real.ln10),
    "log1p": _log1p,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: times_sign(0.5 * _log1p(2 * magnitude(x) / (1 - magnitude(x))), x),
    "pow": _power,
}
