"""What the passes need to know about the hardware."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.dtypes import DType


@dataclass(frozen=True)
class Machine:
    is_gpu: bool
    threads: int  # tasks that run at once
    vector_bytes: int
    registers: int  # vector registers per thread
    l1_bytes: int  # on a GPU, shared memory per block
    l2_bytes: int

    def lanes(self, dtype: DType) -> int:
        """Elements per vector. Narrow types are widened as they are loaded."""
        return self.vector_bytes // max(dtype.size, 4)

    @property
    def panel_vectors(self) -> int:
        """Vectors per row of a contraction's register tile, which leaves room for six rows."""
        return self.registers // 8

    @property
    def most_operands(self) -> int:
        """Of one launch. A GPU has 4 KiB for a kernel's pointers and sizes."""
        return 256 if self.is_gpu else 1 << 20

    @property
    def longest_row(self) -> int:
        """The most elements of a row that a task keeps close at hand, to pass over them more than once."""
        return 8192


# Schedules for this machine are legal on every GPU that Triton supports.
GPU = Machine(is_gpu=True, threads=128, vector_bytes=16, registers=255, l1_bytes=64 << 10, l2_bytes=4 << 20)
