"""The value of a packed weight, as an expression that takes the place of each load of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from functools import reduce

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Tensor, apply, bitcast, cast, index_value, indirect, load, where
from tilewright.ir.index import Idx
from tilewright.passes.quant.formats import (
    E4M3,
    SUPERBLOCK,
    ByteTable,
    Element,
    Float,
    Half,
    Integer,
    Plane,
    Scale,
)
from tilewright.passes.quant.packing import BitLayout

_MANTISSA_BITS, _BIAS = 23, 127  # of fp32


def decode(
    layout: BitLayout, parts: Mapping[str, Tensor], at: tuple[Idx, ...], guard: Expr, table: ByteTable | None
) -> Expr:
    """The fp32 value of one weight. `at` is its position in the stack, its row and its depth.

    With a table, its element is looked up there.
    """
    (stack, row, depth), format = at, layout.format

    def read(part: str, item: Idx, items: int) -> Expr:
        return load(parts[part], [layout.position(stack, row, item, items)], guard)

    def word_of(plane: Plane) -> Expr:
        return read(f"codes{plane.bits}", depth // layout.per_word(plane), layout.words(plane))

    def field(plane: Plane) -> Expr:
        word = cast(word_of(plane), DType.u32)
        if layout.per_word(plane) > 1:
            word = bit_field(word, layout.shift(plane, depth), (1 << plane.bits) - 1)
        return apply("shl", word, plane.low) if plane.low else word

    def of_group(part: str) -> Expr:
        stored = read(part, depth // layout.group, layout.groups)
        if format.scale is not Scale.BLOCK:
            return stored
        of_block = read(f"block_{part}", depth // SUPERBLOCK, layout.blocks)
        return cast(of_block, DType.f32) * cast(stored, DType.f32)

    if isinstance(format.element, Half):
        return cast(word_of(layout.planes[0]), DType.f32)
    code = reduce(operator.or_, map(field, layout.planes))
    element = _looked_up(code, table) if table else _element(code, format.element, parts)
    scale = _scale(of_group("scales"), format.scale, parts)
    if not format.has_offset:
        return element * scale
    offset = cast(of_group("offsets"), DType.f32)
    return element * scale + (-offset * scale if format.has_zero_point else offset)


def bit_field(word: Expr, shift: Idx, mask: int) -> Expr:
    """The bits of a u32 that lie under a mask once it is shifted down."""
    return apply("shr", word, cast(index_value(shift), DType.u32)) & mask


def _element(code: Expr, element: Element, parts: Mapping[str, Tensor]) -> Expr:
    if isinstance(element, Integer):  # its packed code counts from the lowest value
        counted = cast(cast(code, DType.i32), DType.f32)
        return (counted + element.low if element.low else counted) * element.unit
    if isinstance(element, Float):
        return float_from_code(code, element)
    return load(parts["table"], [indirect(cast(code, DType.i64), 1 << element.bits)])


def _looked_up(code: Expr, table: ByteTable) -> Expr:
    entries, element = bytes(table.codes).ljust(16, b"\0"), table.element
    words = (int.from_bytes(entries[first : first + 4], "little") for first in range(0, 16, 4))
    return _element(apply("shuffle_bytes", code, *words) & (1 << element.bits) - 1, element, {})


def _scale(stored: Expr, kind: Scale, parts: Mapping[str, Tensor]) -> Expr:
    if kind is Scale.POWER:
        exponent = apply("shl", cast(stored, DType.u32), _MANTISSA_BITS)
        return bitcast(apply("max", exponent, 1 << _MANTISSA_BITS - 1), DType.f32)  # code 0 is a subnormal
    if kind is Scale.E4M3:
        return _magnitude(cast(stored, DType.u32), E4M3) * load(parts["tensor_scale"], [0])
    return cast(stored, DType.f32)


def power_of_two(stored: Expr) -> Expr:
    """The scale that an MX format stores as its exponent."""
    return _scale(stored, Scale.POWER, {})


def _magnitude(code: Expr, element: Float) -> Expr:
    """The value of a code with no sign. No step is a subnormal in fp32, which some CPUs are slow on."""
    shifted = apply("shl", code, _MANTISSA_BITS - element.mantissa)
    normal = bitcast(shifted + (_BIAS - element.bias << _MANTISSA_BITS), DType.f32)
    # A subnormal code was given a leading 1, and an exponent one too low.
    subnormal = apply("fma", normal, 2, -math.ldexp(1, 1 - element.bias))
    return where(subnormal < normal, subnormal, normal)


def float_from_code(code: Expr, element: Float) -> Expr:
    """The fp32 value of a u32 code, unless that stands for infinity or NaN."""
    sign_bit = 1 << element.bits - 1
    sign = apply("shl", code & sign_bit, 32 - element.bits)
    return bitcast(bitcast(_magnitude(code & sign_bit - 1, element), DType.u32) | sign, DType.f32)


def code_from_float(value: Expr, element: Float) -> Expr:
    """The u32 code nearest to an fp32 value. Ties go to even, and large values saturate."""
    least = _BIAS + 1 - element.bias
    magnitude = apply("min", apply("abs", value), element.largest)
    exponent = apply("max", apply("shr", bitcast(magnitude, DType.u32), _MANTISSA_BITS), least)
    per_step = bitcast(apply("shl", 2 * _BIAS + element.mantissa - exponent, _MANTISSA_BITS), DType.f32)
    steps = cast(cast(apply("round", magnitude * per_step), DType.i32), DType.u32)
    sign = apply("shr", bitcast(value, DType.u32), 32 - element.bits) & 1 << element.bits - 1
    return apply("shl", exponent - least, element.mantissa) + steps | sign
