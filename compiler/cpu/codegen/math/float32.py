"""Quicker forms of the commonest functions in float32. The coefficients are minimax fits for relative error."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.cpu.codegen.math.floats import bits, polynomial
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, apply, cast, const, where
from tilewright.ir.packed_ops import ROUNDER

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # the first has few enough bits to multiply exactly


def _from_bits(word: Expr) -> Expr:
    return apply("bitcast", word, dtype=DType.f32)


def _exp(x: Expr) -> Expr:
    # Masked scores are -inf. Computing their underflow would take a slow path on some CPUs.
    vanishes = x < -103.972084
    x = where(vanishes, 0.0, apply("min", x, 89.0))
    rounded = apply("fma", x, math.log2(math.e), ROUNDER)
    count = rounded - ROUNDER
    rest = apply("fma", count, -_LN2_LOW, apply("fma", count, -_LN2_HIGH, x))
    coefficients = (1.0, 1.0, 0.49999994, 0.166665196, 0.0416683927, 0.00836875569, 0.00138145173)
    series = polynomial(rest, coefficients)
    return where(vanishes, 0.0, apply("times_power", series, rounded))


def _log(x: Expr) -> Expr:
    subnormal = x < 2.0**-126
    from_root_half = bits(where(subnormal, x * 2.0**23, x)) - 0x3F3504F3
    exponent = cast(apply("shr", from_root_half, 23), DType.f32) - where(subnormal, const(23, DType.f32), 0.0)
    rest = _from_bits((from_root_half & 0x7FFFFF) + 0x3F3504F3) - 1.0
    lower = (-0.5, 0.333333313, -0.250008196, 0.200012267, -0.166233569)
    higher = (0.142017573, -0.131601825, 0.12761578, -0.0763449743)
    small = apply("fma", rest * rest, polynomial(rest, lower + higher), exponent * _LN2_LOW)
    result = apply("fma", exponent, _LN2_HIGH, rest + small)
    special = where(apply("eq", x, 0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, special)


def _saturating(x: Expr, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Expr:
    """An odd rational function that is exactly -1 or 1 from `limit` on."""
    square = x * x
    ratio = x * polynomial(square, top) / polynomial(square, bottom)
    one = _from_bits(bits(x) & -(1 << 31) | 0x3F800000)
    return where((apply("abs", x) >= limit) | (apply("abs", ratio) > 1.0), one, ratio)


def _tanh(x: Expr) -> Expr:
    top = (1.0, 0.133797199, 0.00349403615, 2.05835076e-05, 1.33191049e-08)
    return _saturating(x, 9.02, top, (1.0, 0.467130333, 0.0258710794, 0.000328309543, 7.76203365e-07))


def _erf(x: Expr) -> Expr:
    top = (1.12837911, 0.190406993, 0.0527487993, 0.00376564148, 0.000284883572, 2.05008678e-06)
    bottom = (1.0, 0.502076566, 0.114109337, 0.0149692651, 0.00116254191, 3.80917554e-05)
    return _saturating(x, 3.92, top, bottom)


FUNCTIONS: dict[str, Callable[..., Expr]] = {"exp": _exp, "log": _log, "tanh": _tanh, "erf": _erf}
