"""Where each bit of a quantised weight lies in memory.

A weight is a stack of matrices, whose rows are channels and whose columns are summed over. Each plane of its codes,
its scales and its offsets are laid out as `[stack, row // panel, word or group, row % panel]`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Tensor, dense_tensor
from tilewright.ir.index import Idx, hint
from tilewright.passes.quant.formats import SUPERBLOCK, Float, Format, Half, Plane, Table, planes_of
from tilewright.passes.target.machine import Machine

ROTATED_BLOCK = 32  # values that one Hadamard matrix mixes
GPU_ROW_BITS = 128  # the widest load


@dataclass(frozen=True)
class DimRoles:
    """The dimensions of a weight by their role."""

    stack: tuple[int, ...]
    rows: tuple[int, ...]
    depth: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.stack, *self.rows, *self.depth)

    def shape_of(self, shape: tuple[Idx, ...]) -> tuple[int, int, int]:
        stack, rows, depth = (
            math.prod(hint(shape[dim]) for dim in dims) for dims in (self.stack, self.rows, self.depth)
        )
        return stack, rows, depth


@dataclass(frozen=True)
class BitLayout:
    """The place of each code and scale. It does not depend on the batch, so all graphs read one packed copy."""

    format: Format
    shape: tuple[int, int, int]  # stack, rows, depth
    panel: int
    word: DType
    ways: int  # consecutive codes go to this many equal parts of a word in turn
    row_words: int  # the words of a row are padded to a multiple of this
    rotated: bool
    balanced: bool = (
        False  # each column was divided by its entry of `balance`, which multiplies the other operand
    )

    @property
    def planes(self) -> list[Plane]:
        return planes_of(self.format.element)

    @property
    def group(self) -> int:
        return self.format.group_size(self.shape[2])

    def per_word(self, plane: Plane) -> int:
        return self.word.bits // plane.bits

    def words(self, plane: Plane) -> int:
        """The number of words that a plane has in a row."""
        return -(-self.shape[2] // (self.per_word(plane) * self.row_words)) * self.row_words

    @property
    def groups(self) -> int:
        return -(-self.shape[2] // self.group)

    @property
    def blocks(self) -> int:
        return -(-self.shape[2] // SUPERBLOCK)

    @property
    def panels(self) -> int:
        return -(-self.shape[1] // self.panel)

    def position(self, stack: Idx, row: Idx, item: Idx, items: int) -> Idx:
        return ((stack * self.panels + row // self.panel) * items + item) * self.panel + row % self.panel

    def shift(self, plane: Plane, depth: Idx) -> Idx:
        field = depth % self.per_word(plane)
        return field % self.ways * (self.word.bits // self.ways) + field // self.ways * plane.bits

    @cached_property
    def parts(self) -> dict[str, tuple[DType, int]]:
        """The type and the length of each flat array."""
        format, rows = self.format, self.shape[0] * self.panels * self.panel
        parts = {f"codes{plane.bits}": (self.word, rows * self.words(plane)) for plane in self.planes}
        extras = {
            "scales": (format.scale.dtype, rows * self.groups),
            "offsets": (format.offset_dtype, rows * self.groups),
            "tensor_scale": (DType.f32, 1),
            **dict.fromkeys(("block_scales", "block_offsets"), (DType.f16, rows * self.blocks)),
        }
        parts |= {name: extras[name] for name in format.extras}
        if isinstance(format.element, Table):
            parts["table"] = (DType.f32, 1 << format.element.bits)
        if self.balanced:
            parts["balance"] = (DType.f32, self.shape[2])
        return parts

    @property
    def bytes(self) -> int:
        return sum(dtype.size * length for dtype, length in self.parts.values())

    def tensors(self, stem: str) -> dict[str, Tensor]:
        return {part: dense_tensor(f"{stem}_{part}", dtype, [n]) for part, (dtype, n) in self.parts.items()}


def gpu_layout(format: Format, shape: tuple[int, int, int], machine: Machine, rotated: bool) -> BitLayout:
    """The order of bits that a GPU decodes cheapest."""
    element = format.element
    word = element.dtype if isinstance(element, Half) else DType.u32
    # Tensor cores take bytes, and 4-bit floats in pairs, in their natural order.
    if element.bits == 8 or (isinstance(element, Float) and element.bits == 4):
        word = DType.u8
    # In a word, neighbours lie 16 bits apart: one shift and one mask then make a pair of 16-bit floats.
    ways = 2 if word is DType.u32 else 1
    return BitLayout(format, shape, 1, word, ways, GPU_ROW_BITS // word.bits, rotated)


def cpu_layout(format: Format, shape: tuple[int, int, int], machine: Machine, rotated: bool) -> BitLayout:
    """The order of bits that a CPU decodes cheapest."""
    word = format.element.dtype if isinstance(format.element, Half) else DType.u32
    # A vector holds one word of each of several rows. One shift and one mask then give either a code for each
    # lane, or four consecutive codes as the bytes of each lane, which is what an integer dot product takes.
    lanes, rows = machine.lanes(DType.f32), shape[1]
    panel = min(machine.panel_vectors, -(-rows // lanes)) * lanes if rows >= 4 else 1
    return BitLayout(format, shape, panel, word, 4 if word is DType.u32 else 1, 1, rotated)


@dataclass(frozen=True)
class Packing:
    """A step that runs once: it quantises a weight into the parts of a layout."""

    name: str  # in the model
    source: Tensor
    arrangement: DimRoles
    layout: BitLayout
    activations: str | None  # the type that the weight's other operands are rounded to
    frees_source: bool
    balance_of: str | None = None  # the name of the weight whose balance it shares, which may be its own

    @property
    def parts(self) -> dict[str, Tensor]:
        return self.layout.tensors(f"{self.source.name}.packed")

    @property
    def results(self) -> tuple[Tensor, ...]:
        return tuple(self.parts.values())
