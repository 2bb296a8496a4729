"""The pointwise operations and the reductions."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.dtypes import DType, Scalar

FLOAT = frozenset({DType.f32, DType.f64})
INTEGER = frozenset(dtype for dtype in DType if dtype.is_integer)
BITS = INTEGER | {DType.bool}
NUMBER = FLOAT | INTEGER
ORDERED = NUMBER | {DType.bool}
ANY = frozenset(DType)


@dataclass(frozen=True)
class Op:
    """The signature and the cost of a pointwise op."""

    arity: int
    accepts: frozenset[DType]  # all operands have the same one of these, unless the table says otherwise
    cost: int = 1  # roughly, in vector additions
    compares: bool = False  # the result is a bool


def _ops(names: str, op: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), op)


OPS: dict[str, Op] = {
    **_ops("add sub mul", Op(2, NUMBER)),  # integers wrap
    **_ops("max min", Op(2, ORDERED)),  # a NaN in either operand is the result
    **_ops("neg abs", Op(1, NUMBER)),
    "div": Op(2, FLOAT, cost=4),
    "fma": Op(3, FLOAT),  # a * b + c, rounded once or twice
    # Both round toward zero. An integer divisor of 0 is a run-time error; lowest / -1 wraps.
    "quot": Op(2, INTEGER, cost=40),
    "rem": Op(2, NUMBER, cost=40),
    **_ops("and or xor", Op(2, BITS)),
    "not": Op(1, BITS),
    **_ops("shl shr", Op(2, INTEGER)),  # a count outside 0 .. bits - 1 shifts every bit out
    **_ops("lt le eq ne", Op(2, ORDERED, compares=True)),
    **_ops("floor ceil trunc round", Op(1, FLOAT)),  # round: halves go to even
    "sqrt": Op(1, FLOAT, cost=4),
    **_ops("exp log tanh erf", Op(1, FLOAT, cost=16)),
    **_ops("sin cos tan asin acos atan sinh cosh asinh acosh atanh", Op(1, FLOAT, cost=32)),
    **_ops("exp2 expm1 log2 log10 log1p", Op(1, FLOAT, cost=32)),
    **_ops("erfc lgamma", Op(1, FLOAT, cost=100)),
    "atan2": Op(2, FLOAT, cost=32),
    "pow": Op(2, FLOAT, cost=100),
    "where": Op(3, ANY),  # the first operand is a bool; both of the others are evaluated
    "cast": Op(1, ANY),  # to the node's type, as torch's `to`
    "bitcast": Op(1, ANY - {DType.bool}, cost=0),  # to the node's type, of the same width
    "after": Op(2, ANY, cost=0),  # the first operand; the second, of any type, is there for its checks
}


@dataclass(frozen=True)
class DotOp:
    """An op `name(left, right, total)` on 32-bit words. It multiplies their parts in pairs, and adds to `total`."""

    name: str
    left: DType  # of each part of the word
    right: DType
    accumulator: DType  # with 16 bits, each half of the word has a total of its own
    largest_code: int = 0  # of the left parts, if they are integers

    @property
    def depth(self) -> int:
        """The number of products that each total takes."""
        return self.accumulator.bits // self.left.bits

    @property
    def word(self) -> DType:
        """The type of the operands and the result."""
        return DType.f32 if self.accumulator.is_float else DType.i32


DOT_SMALL_BYTES = DotOp("dot_small_bytes", DType.u8, DType.i8, DType.i32, 127)
DOT_BYTES = DotOp("dot_bytes", DType.u8, DType.i8, DType.i32, 255)
DOT_BYTE_PAIRS = DotOp("dot_byte_pairs", DType.u8, DType.i8, DType.i16, 127)  # no pair's sum may overflow
DOT_HALVES = DotOp("dot_halves", DType.i16, DType.i16, DType.i32)
DOT_BF16 = DotOp("dot_bf16", DType.bf16, DType.bf16, DType.f32)
# Those for smaller codes come first.
DOT_OPS = {op.name: op for op in (DOT_SMALL_BYTES, DOT_BYTES, DOT_BYTE_PAIRS, DOT_HALVES, DOT_BF16)}

# Only code for a CPU has these. packed_ops.py defines them.
WORD_OPS: dict[str, Op] = {
    # Each byte of the first word, which is below 16, picks one of the 16 bytes of the other four.
    "shuffle_bytes": Op(5, frozenset({DType.u32})),
    **{name: Op(3, frozenset({op.word})) for name, op in DOT_OPS.items()},
    "add_halves": Op(1, frozenset({DType.i32})),  # the sum of two 16-bit totals, in earlier releases' text
    "times_power": Op(2, frozenset({DType.f32})),  # x * 2**n, given x and ROUNDER + n
}
ALL_OPS = OPS | WORD_OPS

# A plain reduction folds one operand with a pointwise op.
# A serial sum adds its terms one by one in the order of its axes, and a product of f32 in one fused step.
FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "serial": "add"}
RECURRENCE = "recurrence"  # the kind of a scan that is no fold

# A led reduction of (key, item) keeps a second state beside its leader, a running extreme of the key:
#   argmax, argmin: the least item among the positions where the key is the extreme (or NaN)
#   expsum: the sum of exp(key - shift) * item, where shift is the maximum of the key, or 0 if that is infinite
# Applied to the partial (leader, state) pairs of a split axis, each one is its own merge.
LEADERS = {"argmax": "max", "argmin": "min", "expsum": "max"}
COMBINERS = FOLDS | {"argmax": "min", "argmin": "min", "expsum": "add"}


def identity(op: str, dtype: DType) -> Scalar:
    """The value that a combining op leaves its other operand unchanged with."""
    return {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[op]
