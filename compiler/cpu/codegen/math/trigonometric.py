"""The periodic functions, which are sine, cosine, tangent and the remainder, and the angles that invert them."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.cpu.codegen.math.floats import (
    FRACTION_BITS,
    Fit,
    bits,
    equal,
    fused,
    magnitude,
    parts,
    real,
    times_sign,
)
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, apply, const, where

# Up to here, pi in three floats leaves an accurate remainder.
_LARGEST_ANGLE = {DType.f32: 2.0**18, DType.f64: 2.0**40}

_SINE_TAIL = Fit(lambda z: (real.sinc(z**0.5) - 1) / z, 0, 0.66, (4, 7))
_COSINE_TAIL = Fit(lambda z: (real.cos(z**0.5) - 1) / z, 0, 0.66, (4, 7))
_ATAN_TAIL = Fit(lambda z: (real.atan(z**0.5) / z**0.5 - 1) / z, 0, 1, (9, 21))


def _is_far_out(x: Expr) -> Expr:
    return magnitude(x) > _LARGEST_ANGLE[x.dtype]


def _in_a_quadrant(x: Expr) -> tuple[Expr, Expr, Expr]:
    """An integer whose low bits count the right angles nearest to `x`, and the sine and cosine of what is left."""
    rounder = 1.5 * 2 ** FRACTION_BITS[x.dtype]
    rounded, rest = fused(x, 2 / math.pi, rounder), x
    for part in parts(-real.pi / 2, x.dtype, 3):
        rest = fused(rounded - rounder, part, rest)
    z = rest * rest
    return (
        bits(rounded),
        where(equal(x, 0), x, fused(rest * z, _SINE_TAIL(z), rest)),
        fused(z, _COSINE_TAIL(z), 1),
    )


def _sine(x: Expr, right_angles: int = 0) -> Expr:
    count, sine, cosine = _in_a_quadrant(x)
    result = where(equal((count + right_angles) & 1, 0), sine, cosine)
    return where(equal((count + right_angles) & 2, 0), result, -result)


def _tangent(x: Expr) -> Expr:
    count, sine, cosine = _in_a_quadrant(x)
    is_even = equal(count & 1, 0)
    return where(is_even, sine, -cosine) / where(is_even, cosine, sine)


def _angle(y: Expr, x: Expr) -> Expr:
    width, height = magnitude(x), magnitude(y)
    is_steep = height > width
    ratio = where(is_steep, width, height) / where(is_steep, height, width)
    ratio = where(equal(width, height), where(equal(width, 0), width, 1.0), ratio)
    angle = fused(ratio * ratio * ratio, _ATAN_TAIL(ratio * ratio), ratio)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return times_sign(where(bits(x) < 0, math.pi - angle, angle), y)


def _other_side(x: Expr) -> Expr:
    return apply("sqrt", fused(-x, x, 1))


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = fused(-apply("trunc", magnitude(x / y)), magnitude(y), magnitude(x))
    return times_sign(where(rest < 0, rest + magnitude(y), rest), x)  # the quotient may have been rounded up


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "sin": _sine,
    "cos": lambda x: _sine(x, 1),
    "tan": _tangent,
    "asin": lambda x: _angle(x, _other_side(x)),
    "acos": lambda x: _angle(_other_side(x), x),
    "atan": lambda x: _angle(x, const(1, x.dtype)),
    "atan2": _angle,
    "rem": _remainder,
}
# The arguments that lie too many periods out.
BEYOND: dict[str, Callable[..., Expr]] = {
    "sin": _is_far_out,
    "cos": _is_far_out,
    "tan": _is_far_out,
    "rem": lambda x, y: (magnitude(x / y) > 2.0 ** FRACTION_BITS[x.dtype]) | equal(magnitude(y), math.inf),
}
