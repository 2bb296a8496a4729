"""The error function, its complement, and the logarithm of the gamma function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilewright.cpu.codegen.math.exponential import exp_of
from tilewright.cpu.codegen.math.floats import Fit, Pair, equal, fused, magnitude, real, times_sign
from tilewright.ir.expr import Expr, apply, where

_ERFC_VANISHES = 27.5
_STIRLING_FROM = 8


def _erfc_flattened(t: Any) -> Any:
    """`erfc(x)` without its decay, where `t` is `(x - 3) / (x + 3)`."""
    x = 3 * (1 + t) / (1 - t)
    return real.erfc(x) * real.exp(x * x) * (1 + 2 * x)


def _stirling_tail(z: Any) -> Any:
    x = z**-0.5
    return (real.loggamma(x) - (x - 0.5) * real.log(x) + x - real.log(2 * real.pi) / 2) * x


_ERFC = Fit(_erfc_flattened, -1, 0.81, (12, 25))
_ERF = Fit(lambda z: real.erf(z**0.5) / z**0.5, 0, 1, (7, 13))
_GAMMA_NEAR_TWO = Fit(lambda t: real.loggamma(2 + t) / t, -0.5, 0.5, (10, 20))
_STIRLING_TAIL = Fit(_stirling_tail, 0, _STIRLING_FROM**-2, (2, 6))
_SINC = Fit(lambda z: real.sincpi(z**0.5), 0, 0.25, (6, 9))


def _erfc_of_size(x: Expr) -> Expr:
    size = apply("min", magnitude(x), _ERFC_VANISHES)
    return _ERFC((size - 3) / (size + 3)) / fused(size, 2, 1) * exp_of(Pair.of(-size).times(size))


def _log_gamma_of_size(x: Expr) -> Expr:
    """Below `_STIRLING_FROM`, the recurrence of the gamma function moves the argument next to 2."""
    size = magnitude(x)
    whole, is_large = apply("round", size), size > _STIRLING_FROM
    factors = where(whole < 1, fused(size, size, size), where(whole < 2, size, 1.0))
    for step in range(1, _STIRLING_FROM - 1):
        factors = where(whole >= step + 2, factors * (size - step), factors)
    logarithm, inverse = apply("log", where(is_large, size, factors)), 1 / size
    small = fused(size - whole, _GAMMA_NEAR_TWO(size - whole), where(whole < 2, 0 - logarithm, logarithm))
    correction = fused(inverse, _STIRLING_TAIL(inverse * inverse), math.log(2 * math.pi) / 2 - 0.5)
    return where(is_large, fused(size - 0.5, logarithm - 1, correction), small)


def _log_gamma(x: Expr) -> Expr:
    rest, of_size = x - apply("round", x), _log_gamma_of_size(x)
    reflected = -apply("log", magnitude(x * rest * _SINC(rest * rest))) - of_size
    is_pole = (x < 0) & (equal(rest, 0) | equal(x, -math.inf))
    return where(is_pole, math.inf, where(x < -(2.0**-60), reflected, of_size))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "erf": lambda x: where(magnitude(x) < 1, x * _ERF(x * x), times_sign(1 - _erfc_of_size(x), x)),
    "erfc": lambda x: where(x < 0, 2 - _erfc_of_size(x), _erfc_of_size(x)),
    "lgamma": _log_gamma,
}
