"""What the ops on packed words compute, in terms of ordinary ops.

The evaluator runs these definitions, and so does a CPU that lacks the instruction.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, apply


def _signed(word: Expr, low: int, bits: int) -> Expr:
    return apply("shr", apply("shl", word, 32 - low - bits), 32 - bits)


def _bfloats(word: Expr) -> list[Expr]:
    bits = apply("bitcast", word, dtype=DType.i32)
    return [apply("bitcast", half, dtype=DType.f32) for half in (apply("shl", bits, 16), bits & -0x10000)]


def definition_of(op: str, args: Sequence[Expr]) -> Expr:
    if op == "add_halves":
        return _signed(args[0], 0, 16) + _signed(args[0], 16, 16)
    left, right, total = args
    if op == "dot_bf16":
        return reduce(operator.add, map(operator.mul, _bfloats(left), _bfloats(right)), total)
    products = [(apply("shr", left, low) & 255) * _signed(right, low, 8) for low in range(0, 32, 8)]
    if op != "dot_byte_pairs":
        return reduce(operator.add, products, total)
    low, high = total + products[0] + products[1], apply("shr", total, 16) + products[2] + products[3]
    return low & 0xFFFF | apply("shl", high, 16)
