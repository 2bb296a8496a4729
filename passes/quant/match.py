"""Recognises quantised values in expressions, and lifts them into `Dequantise` records.

Kernels hold decoding as plain shifts, masks and products, whether `decode.py` wrote it, or a user, or an earlier
release. Passes and emitters read the records that this file makes of those trees.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Const, Expr, IndexValue, Load, apply, cast, const
from tilewright.ir.index import Axis, bounds
from tilewright.ir.node import rewriter, substitute
from tilewright.passes.analysis.casts import uncast, without_casts
from tilewright.passes.analysis.contraction import factors
from tilewright.passes.analysis.work import loads_in
from tilewright.passes.quant.decode import bit_field, code_from_float, float_from_code, power_of_two
from tilewright.passes.quant.formats import E4M3, Float, Integer

ONE = const(1, DType.f32)

# By the names that `tl.dot_scaled` has for them.
MX_ELEMENTS = {Float(2, 1): "e2m1", E4M3: "e4m3", Float(5, 2): "e5m2"}


@dataclass(frozen=True)
class Dequantise:
    """A value as `unscaled * scale + offset`, where `unscaled` is what `codes` stand for in the format `element`."""

    unscaled: Expr
    scale: Expr = ONE
    offset: Expr | None = None

    @cached_property
    def _decoding(self) -> tuple[Expr, Integer | Float | None]:
        value = self.unscaled
        found = (_small_integer(value) or _small_float(value)) if value.dtype.is_float else None
        return found or (uncast(value), None)

    @property
    def codes(self) -> Expr:
        return self._decoding[0]

    @property
    def element(self) -> Integer | Float | None:
        """The format of codes of up to 8 bits. An integer is `codes + low`. A table or a plain number has none."""
        return self._decoding[1]

    @property
    def is_int8(self) -> bool:
        """Whether `unscaled` is a widened int8, which needs no decoding."""
        return uncast(self.unscaled).dtype is DType.i8

    @property
    def int8_range(self) -> tuple[int, int]:
        """The least and the greatest value of that int8."""
        match uncast(self.unscaled):
            case Apply("shr", (_, Const(1))):
                return -64, 63
            case Apply("and", (_, Const(127))):
                return 0, 127
        return -128, 127

    @property
    def exponents(self) -> Load | None:
        """The load of an MX format's exponents, if the scale is their power of two."""
        stored = next((x for x in loads_in(self.scale) if x.dtype is DType.u8), None)
        return stored if stored and power_of_two(stored) is self.scale else None


def match_dequantise(value: Expr, axes: Collection[Axis] = ()) -> Dequantise:
    """The value as a record whose scale and offset do not vary along the axes. With no axes, it has neither."""
    if not (isinstance(value, Apply) and value.op in ("add", "sub", "mul")):
        return Dequantise(value)
    varies = [not arg.free.isdisjoint(axes) for arg in value.args]
    if varies.count(True) != 1 or (value.op == "sub" and varies[1]):
        return Dequantise(value)
    inner, fixed = match_dequantise(value.args[varies.index(True)], axes), value.args[varies.index(False)]
    if value.op == "mul":
        return Dequantise(inner.unscaled, inner.scale * fixed, inner.offset and inner.offset * fixed)
    added = fixed if value.op == "add" else -fixed
    return Dequantise(inner.unscaled, inner.scale, inner.offset + added if inner.offset else added)


def with_zero_points(value: Expr) -> Expr:
    """The value with each code's lowest value added as an integer, so that it does not count as an offset."""

    def as_integer(node: Any) -> Any:
        if isinstance(node, Apply) and node.op == "add" and node.dtype is DType.f32:
            match match_dequantise(node):
                case Dequantise(codes=codes, element=Integer(low=low)):
                    return cast(cast(codes, DType.i32) + low, DType.f32)
        return node

    return rewriter(as_integer)(value)


def as_microscaled(operand: Expr) -> Dequantise | None:
    """The record of an MX value that is rounded to bfloat16, if the operand is one."""
    match operand:
        case Apply("cast", (Apply("mul", (unscaled, scale)),), DType.bf16):
            found = Dequantise(unscaled, scale)
            return found if found.element in MX_ELEMENTS and found.exponents else None
    return None


def as_e4m3_of(codes: Expr) -> Expr | None:
    """The value that `code_from_float` rounded to e4m3."""
    match codes:
        case Apply("or", (_, Apply("and", (Apply("shr", (Apply("bitcast", (value,)), _)), _)))):
            return value if value.dtype is DType.f32 and code_from_float(value, E4M3) is codes else None
    return None


def is_small_float(node: object) -> bool:
    """Whether it decodes a float of up to 8 bits."""
    return isinstance(node, Expr) and isinstance(match_dequantise(node).element, Float)


def is_e4m3(value: Expr) -> bool:
    return match_dequantise(value).element == E4M3


def is_decoded(operand: Expr) -> bool:
    """Whether a float operand is made from integers in memory, other than those that only index."""
    is_float = operand.dtype is DType.f32
    return is_float and any(x.dtype.is_integer and x.dtype.bits <= 32 for x in loads_in(operand))


def has_int8_codes(operand: Expr) -> bool:
    """Whether the operand is an int8, perhaps with a scale."""
    return any(match_dequantise(part).is_int8 for part in factors(operand))


def has_byte_codes(operand: Expr) -> bool:
    """Whether the operand is an int8 or an e4m3, perhaps with a scale."""
    return has_int8_codes(operand) or any(map(is_e4m3, factors(operand)))


def side_by_side(
    codes: Expr, places: Sequence[dict[Any, Any]], otherwise: Callable[[Expr], Expr] | None = None
) -> Expr | None:
    """A u32 whose equal parts hold the codes at some places, which are substitutions. The first is lowest.

    Codes that lie so in memory take one shift and one mask for them all. `otherwise` gathers any that do not.
    """
    step = 32 // len(places)
    match None if _code_mask(codes) is None else without_casts(codes):
        case Apply("or", args):
            left, right = (side_by_side(arg, places, otherwise) for arg in args)
            return left and right and left | right
        case Apply("shl", (field, Const(count))) if (_code_mask(field) or 256) << int(count) <= 255:
            word = side_by_side(field, places, otherwise)
            return word and apply("shl", word, count)
        case Apply("and", (Apply("shuffle_bytes", (field, *table)), Const(mask))) if step == 8:
            word = side_by_side(field, places, otherwise)
            return word and apply("shuffle_bytes", word, *(x & int(mask) * 0x01010101 for x in table))
        case Apply("and", (Apply("shr", (source, Apply("cast", (IndexValue(shift),)))), Const(mask))):
            words, shifts = ([substitute(x, place) for place in places] for x in (source, shift))
            in_step = shifts == [shifts[0] + low for low in range(0, 32, step)] and bounds(shifts[-1])[1] < 32
            if source.dtype is DType.u32 and len(set(words)) == 1 and in_step:
                return bit_field(words[0], shifts[0], sum(int(mask) << low for low in range(0, 32, step)))
    return otherwise(codes) if otherwise else None


def _small_integer(value: Expr) -> tuple[Expr, Integer] | None:
    """The codes and the element of an integer or a float that is a code of up to 8 bits plus a small constant."""
    is_wide = value.dtype.is_signed and value.dtype.bits > 8
    match value:
        case Apply("add" | "sub" as op, (inner, Const(number))) if is_wide:
            if abs(number) <= 128 and number == int(number) and (found := _small_integer(inner)):
                (codes, x), added = found, int(number if op == "add" else -number)
                return codes, Integer(x.bits, x.low + added, x.high + added)
        case Apply("cast", (inner,), dtype) if is_wide:
            found = _small_integer(inner)
            is_rounded = found and dtype.is_half and abs(found[1].low) + found[1].top_code > 256
            return None if is_rounded else found
        case _ if value.dtype.is_integer and (mask := _code_mask(value)):
            return value, Integer(mask.bit_length(), 0, mask)
    return None


def _small_float(value: Expr) -> tuple[Expr, Float] | None:
    """The codes and the element that `float_from_code` made a value from."""
    match value:
        case Apply("bitcast", (Apply("or", (_, Apply("shl", (Apply("and", (codes, _)), Const(shift))))),)):
            bits = 32 - int(shift)
            elements = (Float(exponent, bits - 1 - exponent) for exponent in range(1, bits) if bits <= 8)
            return next(((codes, x) for x in elements if float_from_code(codes, x) is value), None)
    return None


def _code_mask(value: Expr) -> int | None:
    """A mask of the bits that may be set, if the value is known to lie in 0 .. 255."""
    match value:
        case Const(number) if value.dtype.is_integer and 0 <= number <= 255:
            return int(number)
        case Apply("and", args):
            known = [mask for mask in map(_code_mask, args) if mask is not None]
            return reduce(operator.and_, known) if known else None
        case Apply("or", args):
            left, right = map(_code_mask, args)
            return None if left is None or right is None else left | right
        case Apply("shl", (code, Const(count))) if 0 <= count < 8 and value.dtype.bits > 8:
            mask = _code_mask(code)
            return mask << int(count) if mask is not None and mask << int(count) <= 255 else None
        case Apply("cast", (code,), dtype) if dtype.is_integer and dtype is not DType.i8:
            return _code_mask(code)
    return 255 if value.dtype is DType.u8 else None
