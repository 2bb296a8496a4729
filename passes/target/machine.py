"""What the passes need to know about the hardware."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tilewright.ir.dtypes import DType
from tilewright.passes.target.gpus import Gpu, gpu_named

CACHE_LINE = 64  # bytes, on a CPU


@dataclass(frozen=True)
class MachineKind:
    """What the shared passes may ask about a kind of machine."""

    name: str  # its key in the table of back ends
    most_operands: int  # of one launch
    has_scratch: bool = False  # a task stages operands and long rows in memory of its own
    packs_panels: bool = False  # frozen weights are cut into panels as wide as a register tile
    rounds_weights: bool = False  # a decoded 16-bit weight must be rounded to 16 bits, as tensor cores need
    shuffles_bytes: bool = False  # a table of 16 bytes is looked up in a register
    limits_library: bool = False  # its libraries take only the calls that `suits_gpu` accepts


CPU_KIND = MachineKind("cpu", 1 << 20, has_scratch=True, packs_panels=True, shuffles_bytes=True)
# A GPU has 4 KiB for a kernel's pointers and sizes.
GPU_KIND = MachineKind("gpu", 256, rounds_weights=True, limits_library=True)


@dataclass(frozen=True)
class Machine:
    """One CPU or GPU. Its fields are stored in timing records, databases and bundles."""

    is_gpu: bool
    threads: int  # tasks that run at once
    vector_bytes: int
    registers: int  # vector registers per thread
    l1_bytes: int  # on a GPU, shared memory per block
    l2_bytes: int  # on a GPU, the part that one value can count on
    gpu_target: str = ""  # such as "cuda:90"
    byte_dots: int = 0  # byte products that one CPU instruction adds up: 4, 2, or 0 for none
    bf16_dots: bool = False  # a CPU instruction multiplies pairs of bf16
    tf32: bool = False  # the float32 products of the kernel at hand may run on a GPU's tensor cores
    amx: bool = False  # the CPU has a matrix unit for bf16, which only the library's kernels use
    cublas_tf32: bool = False  # torch's flag for matrix products
    cudnn_tf32: bool = False  # torch's flag for convolutions
    deterministic: bool = False  # a GPU's results must not depend on the order in which its tasks run

    # The most elements of a row that a task keeps close at hand, to pass over them more than once.
    longest_row: ClassVar[int] = 8192

    @property
    def kind(self) -> MachineKind:
        return GPU_KIND if self.is_gpu else CPU_KIND

    @property
    def gpu(self) -> Gpu:
        return gpu_named(self.gpu_target)

    def lanes(self, dtype: DType) -> int:
        """Elements per vector. Narrow types are widened as they are loaded."""
        return self.vector_bytes // max(dtype.size, 4)

    @property
    def panel_vectors(self) -> int:
        """Vectors per row of a contraction's register tile, which leaves room for six rows."""
        return self.registers // 8

    @property
    def most_operands(self) -> int:
        return self.kind.most_operands


def gpu_machine(
    target: str,
    cores: int | None = None,
    tf32: bool = False,
    cudnn_tf32: bool = False,
    deterministic: bool = False,
) -> Machine:
    """The machine for a GPU target. `tf32` holds for every kernel that does not come from a convolution."""
    gpu = gpu_named(target)
    return Machine(
        True,
        cores or gpu.cores,
        16,
        gpu.registers_per_thread,
        gpu.shared_per_block,
        4 << 20,
        target,
        tf32=tf32 and gpu.has_tf32,
        cublas_tf32=tf32 and gpu.has_tf32,
        cudnn_tf32=cudnn_tf32 and gpu.has_tf32,
        deterministic=deterministic,
    )


GPU = gpu_machine("cuda:90")  # what the interpreter stands in for
