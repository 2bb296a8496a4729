"""The instructions that some CPUs have for packed dot products, powers of two and small tables."""

from __future__ import annotations

from tilewright.cpu.codegen.builder import PURE, Builder, Value, constant, element_of, integer, type_name
from tilewright.ir.dtypes import DType
from tilewright.ir.ops import DOT_BYTES, DOT_OPS, DOT_SMALL_BYTES, DotOp
from tilewright.ir.packed_ops import ROUNDER
from tilewright.jit.target import CpuTarget
from tilewright.passes.target.instructions import DotInstruction

_IN_ORDER = "nounwind willreturn memory(inaccessiblemem: readwrite)"
_X86_PERMUTE = {256: "x86.avx2.permps", 512: "x86.avx512.permvar.sf.512"}
_SHUFFLES = {
    "+avx512bw": (512, "x86.avx512.pshuf.b.512"),
    "+avx2": (256, "x86.avx2.pshuf.b"),
    "+neon": (128, "aarch64.neon.tbl1.v16i8"),
}
_X86_SCALE = "x86.avx512.mask.scalef.ps.512"


class Packed:
    """Emits those instructions. A method gives None where the target has none for vectors of that size."""

    def __init__(self, builder: Builder, target: CpuTarget) -> None:
        self.builder, self.target = builder, target
        self.bits = 8 * target.vector_bytes

    def apply(self, op: str, args: list[Value]) -> Value | None:
        if 32 * max(arg.lanes for arg in args) != self.bits:
            return None
        if op == "shuffle_bytes":
            return self._shuffle_bytes(*args)
        args = self.builder.alike(*args)
        if op in DOT_OPS:
            return self._dot(DOT_OPS[op], *args)
        return self._times_power(*args) if op == "times_power" and self.bits == 512 else None

    def _dot(self, op: DotOp, left: Value, right: Value, total: Value) -> Value | None:
        b, instructions = self.builder, self.target.dot_instructions
        if found := next((x for x in instructions if x.computes(op)), None):
            return self._instruction(found, left, right, total)
        small = next((x for x in instructions if x.op is DOT_SMALL_BYTES), None)
        if op is not DOT_BYTES or not small:
            return None
        # A signed instruction takes the top bit for -128.
        low, top = (b.binary("and", left, mask) for mask in (0x7F7F7F7F, ~0x7F7F7F7F))
        zero = integer(0, "i32", total.lanes)
        of_low_bits = self._instruction(small, low, right, total)
        return b.binary("sub", of_low_bits, self._instruction(small, top, right, zero))

    def _instruction(self, instruction: DotInstruction, left: Value, right: Value, total: Value) -> Value:
        b, operands = self.builder, (self._as(x, instruction.element) for x in (left, right))
        if instruction.accumulates:
            return self._call(instruction.intrinsic, total, total, *operands)
        total = self._as(total, element_of(instruction.op.accumulator))
        total = b.binary("add", total, self._call(instruction.intrinsic, total, *operands))
        # An empty piece of assembly keeps LLVM from reordering the additions, which would spill their operands.
        barrier = f'call {total.type} asm sideeffect "", "=v,0"({total}) {_IN_ORDER}'
        return self._as(b.value(barrier, total.element, total.lanes), "i32")

    def _shuffle_bytes(self, word: Value, *table: Value) -> Value | None:
        present = (_SHUFFLES[feature] for feature in _SHUFFLES if feature in self.target.features)
        name = next((name for bits, name in present if bits == self.bits), None)
        if name is None or any(x.lanes for x in table):
            return None
        # x86 shuffles each 16 bytes on their own, so each has a copy of the table.
        entries = self._as(self.builder.gather_lanes(table * (self.bits // 128)), "i8")
        return self._as(self._call(name, entries, entries, self._as(word, "i8")), "i32")

    def _times_power(self, value: Value, rounded: Value) -> Value:
        count = self.builder.binary("fsub", rounded, constant(ROUNDER, DType.f32))
        every_lane, current_rounding = integer(-1, "i16"), integer(4, "i32")
        return self._call(_X86_SCALE, value, value, count, value, every_lane, current_rounding)

    def look_up(self, table: Value, size: int, positions: Value) -> Value | None:
        """The entries at some positions of a table in registers. `table` points to `size` floats."""
        b, lanes = self.builder, positions.lanes
        if not (self.target.is_x86 and 32 * lanes == self.bits in _X86_PERMUTE and size <= 2 * lanes):
            return None
        entries = b.load(table, "float", size, align=4)
        narrow = b.convert("trunc", positions, "i32")
        parts = (
            b.shuffle(entries, entries, [min(first + lane, size - 1) for lane in range(lanes)])
            for first in range(0, size, lanes)
        )
        low, *high = (self._call(_X86_PERMUTE[self.bits], part, part, narrow) for part in parts)
        return b.select(b.binary("icmp sgt", narrow, lanes - 1), high[0], low) if high else low

    def _as(self, vector: Value, element: str) -> Value:
        if vector.element == element:
            return vector
        lanes = self.bits // {"i8": 8, "i16": 16, "bfloat": 16, "i32": 32}[element]
        return self.builder.value(f"bitcast {vector} to {type_name(element, lanes)}", element, lanes)

    def _call(self, name: str, like: Value, *args: Value) -> Value:
        return self.builder.call(f"llvm.{name}", like, *args, attributes=PURE)
