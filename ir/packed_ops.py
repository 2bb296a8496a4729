"""What the ops on packed words compute, in terms of ordinary ops.

The evaluator runs these definitions, and so does a CPU that lacks the instruction.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, apply, bitcast, where
from tilewright.ir.ops import DOT_OPS

ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits


def _parts(word: Expr, dtype: DType) -> list[Expr]:
    """The values of a narrow type that a word holds, lowest first, each widened to 32 bits."""
    if dtype is DType.bf16:
        bits = bitcast(word, DType.i32)
        return [bitcast(half, DType.f32) for half in (apply("shl", bits, 16), bits & -0x10000)]
    lows, rest = range(0, 32, dtype.bits), 32 - dtype.bits
    if dtype.is_signed:
        return [apply("shr", apply("shl", word, rest - low), rest) for low in lows]
    return [apply("shr", word, low) & dtype.highest for low in lows]


def _times_power(value: Expr, rounded: Expr) -> Expr:
    """`value * 2**n`, by two factors, so as to reach both the subnormal range and the top of the normal one."""
    bits = bitcast(rounded, DType.i32)
    half = apply("shr", bits, 1)
    for count in (half, bits - half):
        value = value * bitcast(apply("shl", count, 23) + (127 << 23), DType.f32)
    return value


def _shuffled(word: Expr, *table: Expr) -> Expr:
    def entry(place: Expr) -> Expr:
        low, high = where(place < 4, table[0], table[1]), where(place < 12, table[2], table[3])
        return apply("shr", where(place < 8, low, high), apply("shl", place & 3, 3)) & 0xFF

    entries = map(entry, _parts(word, DType.u8))
    return reduce(operator.or_, (apply("shl", x, 8 * number) for number, x in enumerate(entries)))


def definition_of(op: str, args: Sequence[Expr]) -> Expr:
    """One of `WORD_OPS` as an expression of ordinary ops."""
    if op == "add_halves":
        return operator.add(*_parts(args[0], DType.i16))
    if op == "times_power":
        return _times_power(*args)
    if op == "shuffle_bytes":
        return _shuffled(*args)
    dot, (left, right, total) = DOT_OPS[op], args
    products = list(map(operator.mul, _parts(left, dot.left), _parts(right, dot.right)))
    if dot.accumulator is dot.word:
        return reduce(operator.add, products, total)
    low, high = total + products[0] + products[1], apply("shr", total, 16) + products[2] + products[3]
    return low & 0xFFFF | apply("shl", high, 16)
