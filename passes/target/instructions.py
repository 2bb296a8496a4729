"""The dot instructions of CPUs, as a table.

A pass picks an op of the IR with `dot_op_for`. The emitter then takes the CPU's first instruction that computes it.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.dtypes import DType
from tilewright.ir.ops import DOT_BF16, DOT_BYTE_PAIRS, DOT_BYTES, DOT_HALVES, DOT_OPS, DOT_SMALL_BYTES, DotOp
from tilewright.passes.target.machine import Machine


@dataclass(frozen=True)
class DotInstruction:
    """One instruction that computes an op in each 32-bit word of a vector."""

    op: DotOp  # its operand types, accumulator, depth and largest code
    vector_bytes: int
    feature: str  # what the CPU must have, as LLVM names it
    intrinsic: str  # takes (total, left, right)
    element: str  # of the vectors that the intrinsic takes for left and right
    accumulates: bool = True  # or else the intrinsic takes no total, and an addition follows

    def computes(self, op: DotOp) -> bool:
        """Whether it can stand for an op, which may promise smaller codes than it takes."""
        own = self.op
        is_alike = (own.left, own.right, own.accumulator) == (op.left, op.right, op.accumulator)
        return is_alike and op.largest_code <= own.largest_code


DOT_INSTRUCTIONS = (
    DotInstruction(DOT_BYTES, 64, "avx512vnni", "x86.avx512.vpdpbusd.512", "i32"),
    DotInstruction(DOT_BYTES, 32, "avxvnni", "x86.avx512.vpdpbusd.256", "i32"),
    DotInstruction(DOT_BYTES, 16, "i8mm", "aarch64.neon.usdot.v4i32.v16i8", "i8"),
    DotInstruction(DOT_SMALL_BYTES, 16, "dotprod", "aarch64.neon.sdot.v4i32.v16i8", "i8"),
    DotInstruction(DOT_BYTE_PAIRS, 64, "avx512bw", "x86.avx512.pmaddubs.w.512", "i8", accumulates=False),
    DotInstruction(DOT_BYTE_PAIRS, 32, "avx2", "x86.avx2.pmadd.ub.sw", "i8", accumulates=False),
    DotInstruction(DOT_HALVES, 64, "avx512bw", "x86.avx512.pmaddw.d.512", "i16", accumulates=False),
    DotInstruction(DOT_HALVES, 32, "avx2", "x86.avx2.pmadd.wd", "i16", accumulates=False),
    DotInstruction(DOT_BF16, 64, "avx512bf16", "x86.avx512bf16.dpbf16ps.512", "bfloat"),
    DotInstruction(DOT_BF16, 16, "bf16", "aarch64.neon.bfdot.v4f32.v8bf16", "bfloat"),
)


def dot_op_for(machine: Machine, left: DType, largest_code: int = 0) -> DotOp | None:
    """The op that a machine multiplies codes of a type with. If none takes codes so large, it is the nearest."""
    depth = {DType.u8: machine.byte_dots, DType.bf16: 2 * machine.bf16_dots}[left]
    ops = [op for op in DOT_OPS.values() if op.left is left and op.depth == depth]
    return next((op for op in ops if largest_code <= op.largest_code), ops[-1] if ops else None)
