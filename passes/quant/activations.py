"""Rounds the other operand of a quantised weight's contraction to 8 bits.

The rounding is made of ordinary definitions, so fusion moves it into the kernel that produces the operand.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import (
    TRUE,
    Expr,
    Load,
    Reduce,
    apply,
    bitcast,
    cast,
    const,
    dense_tensor,
    index_value,
    load,
    reduce,
    where,
)
from tilewright.ir.index import Axis, Idx, minimum, stride_of
from tilewright.ir.node import free_axes, substitute
from tilewright.ir.packed_ops import ROUNDER
from tilewright.ir.program import Definition
from tilewright.passes.analysis.casts import uncast
from tilewright.passes.quant.decode import code_from_float, float_from_code
from tilewright.passes.quant.formats import E4M3, ByteTable, Format, Integer, byte_table
from tilewright.passes.quant.packing import ROTATED_BLOCK, DimRoles, Packing
from tilewright.passes.quant.weights import WeightUse
from tilewright.passes.target.machine import Machine, MachineKind

INT8_GROUP = 32  # values that share a scale
LONG_GROUPS = (128, 96, 64)  # longer ones save little more, and can't be rounded in their producer's epilogue
_LEAST_PEAK = 1e-30  # keeps a scale from being 0

Row = Callable[[Idx], Expr]  # the operand at a position along the sum


@dataclass(frozen=True)
class Rounding:
    """How an operand is rounded."""

    kind: str  # "int8" or "fp8"
    rotates: bool
    group: int  # of an int8
    is_halved: bool  # an int8 has 7 bits, so that two products with any byte fit in 16
    is_unsigned: bool  # the operand is never negative, so 7 bits hold all of its int8


def byte_table_on(format: Format, kind: MachineKind) -> ByteTable | None:
    return byte_table(format.element) if kind.shuffles_bytes else None


def integer_element(format: Format, machine: Machine) -> Integer | None:
    """The element that a machine's integer dots would take a format's codes as."""
    if isinstance(format.element, Integer):
        return format.element
    table = byte_table_on(format, machine.kind)
    return table.element if table else None


def has_coarse_scales(format: Format) -> bool:
    """Whether it has whole bytes and no groups, so that only the activations' scales interrupt an integer sum."""
    return format.group <= 0 and isinstance(format.element, Integer) and format.element.bits == 8


def rounding_for(packing: Packing, machine: Machine, is_unsigned: bool, is_sensitive: bool) -> Rounding:
    """How to round a weight's other operand. It gives up a bit or takes longer groups, and both only if balanced."""
    assert packing.activations
    layout, element = packing.layout, integer_element(packing.layout.format, machine)
    is_unsigned = is_unsigned and machine.byte_dots > 0 and not layout.rotated
    is_coarse = has_coarse_scales(layout.format) and (layout.balanced or not is_sensitive)
    # Integer bytes in groups are chosen for their accuracy, so they keep all 8 bits at a cost in speed.
    may_halve = is_coarse or element is not layout.format.element
    overflows = machine.byte_dots == 2 and element is not None and element.bits == 8
    is_halved = may_halve and overflows and not is_unsigned
    may_lengthen = is_coarse and (layout.balanced or not is_halved)
    channels = packing.source.shape[packing.arrangement.depth[-1]]
    group = next((x for x in LONG_GROUPS if may_lengthen and channels % x == 0), INT8_GROUP)
    return Rounding(packing.activations, layout.rotated, group, is_halved, is_unsigned)


def channel_axis(product: WeightUse, arrangement: DimRoles) -> Axis | None:
    """The axis of a sum that runs down the innermost of a weight's depth: a layer's inputs or a filter's channels."""
    weight, axes = product.weight, product.total.axes
    if product.total.dtype is not DType.f32 or len(axes) != len(arrangement.depth):
        return None
    dim = arrangement.depth[-1]
    axis = next((x for x in axes if stride_of(weight.indices[dim], x) == 1), None)
    if axis is None or axis.extent != weight.tensor.shape[dim] or not _is_in_one(axis, weight.indices):
        return None
    if len(axes) == 1:
        return axis
    image = uncast(product.other)
    is_image = isinstance(image, Load) and image.guard is TRUE and _is_in_one(axis, image.indices)
    return axis if is_image and axis in image.indices and axis.extent % 4 == 0 else None  # type: ignore[attr-defined]


def _is_in_one(axis: Axis, indices: Sequence[Idx]) -> bool:
    return sum(axis in free_axes(index) for index in indices) == 1


def round_operand(user: Definition, product: WeightUse, depth: Axis, rounding: Rounding) -> list[Definition]:
    """The definitions to put in the user's place. Scales are shared along `depth`."""
    return _Rounder(user, product, depth).definitions(rounding)


class _Rounder:
    def __init__(self, user: Definition, product: WeightUse, depth: Axis) -> None:
        self.user, self.product, self.depth = user, product, depth
        assert isinstance(depth.extent, int)
        self.length = depth.extent
        self.operand, self.rows = product.other, {x: x for x in user.axes if x in product.other.free}
        if len(product.total.axes) > 1:
            self._take_whole_image()
        self.steps: list[Definition] = []

    def _take_whole_image(self) -> None:
        """Makes each pixel a row, which is rounded once for all the windows that it lies in."""
        image: Any = uncast(self.operand)
        sides = enumerate(zip(image.indices, image.tensor.shape, strict=True))
        own = [x if x is self.depth or size == 1 else Axis(f"dim{dim}", size) for dim, (x, size) in sides]
        self.rows = {axis: x for axis, x in zip(own, image.indices, strict=True) if axis is not x}
        self.operand = cast(load(image.tensor, own), DType.f32)

    def definitions(self, rounding: Rounding) -> list[Definition]:
        def source(position: Idx) -> Expr:
            return substitute(self.operand, {self.depth: position})

        operand = self._rotated(source) if rounding.rotates else source
        if rounding.kind == "int8":
            element, scale = self._in_int8(operand, rounding)
        else:
            scale = self._scale(operand, self.length, E4M3.largest)
            codes = self._define(
                "codes", self.length, lambda k: cast(code_from_float(operand(k) / scale(k), E4M3), DType.u8)
            )
            element = float_from_code(cast(codes(self.depth), DType.u32), E4M3)
        total, size = self.product.total, substitute(scale(self.depth), self.rows)
        inside, outside = (1, size) if size.free.isdisjoint(total.axes) else (size, 1)
        term = substitute(element, self.rows) * inside * self.product.factor
        rounded = Reduce(total.kind, total.axes, (term,)) * outside
        user = dataclasses.replace(self.user, value=substitute(self.user.value, {total: rounded}))
        return [*self.steps, user]

    def _in_int8(self, operand: Row, rounding: Rounding) -> tuple[Expr, Row]:
        """The element, and its scale. A mask or a shift shows the range of 7 bits, whatever the memory holds."""
        is_halved = rounding.is_halved
        scale = self._scale(operand, rounding.group, 63 if is_halved else 127)

        def code(k: Idx) -> Expr:
            nearest = bitcast(operand(k) * (1 / scale(k)) + ROUNDER, DType.i32)
            return cast(nearest + nearest if is_halved else nearest, DType.i8)

        stored = self._define("codes", self.length, code)(self.depth)
        element = stored & 127 if rounding.is_unsigned else apply("shr", stored, 1) if is_halved else stored
        return cast(element, DType.f32), scale

    def _define(self, stem: str, length: int, element: Row) -> Row:
        """A tensor with `length` elements in each row. Equal operands give equal definitions, which then merge."""
        rows = [Axis(f"row{number}", axis.extent) for number, axis in enumerate(self.rows)]
        last = [Axis("item", length)] if length > 1 else []
        value = substitute(element(last[0] if last else 0), dict(zip(self.rows, rows, strict=True)))
        axes = (*rows, *last)
        tensor = dense_tensor(f"{self.user.tensor.name}.{stem}", value.dtype, [axis.extent for axis in axes])
        self.steps.append(Definition(tensor, axes, axes, value, origins=self.user.origins))
        return lambda position: load(tensor, [*self.rows, position][: len(axes)])

    def _scale(self, operand: Row, group: int, largest: float) -> Row:
        """The scale at each position. A NaN or an infinity reaches the result through it."""
        group = min(group, self.length)
        within, groups = Axis("within", group), -(-self.length // group)

        def peak(number: Idx) -> Expr:
            # As integers, sizes keep their order and NaN is the largest, so a maximum is one instruction.
            position = minimum(number * group + within, self.length - 1)
            return reduce("max", [within], bitcast(operand(position), DType.i32) & 0x7FFFFFFF)

        def step(number: Idx) -> Expr:
            return apply("max", bitcast(peaks(number), DType.f32), _LEAST_PEAK) * (1 / largest)

        peaks = self._define("peaks", groups, peak)
        scales = self._define("scales", groups, step)
        return lambda k: scales(k // group)

    def _rotated(self, operand: Row) -> Row:
        """Each block times a Hadamard matrix, which spreads an outlier over the block. The weight has the same."""
        within, size = Axis("mixed", ROTATED_BLOCK), 1 / math.sqrt(ROTATED_BLOCK)

        def entry(row: Idx, column: Idx) -> Expr:
            bits = cast(index_value(row), DType.i32) & cast(index_value(column), DType.i32)
            for shift in (4, 2, 1):
                bits ^= apply("shr", bits, shift)
            return where(apply("eq", bits & 1, 0), const(size, DType.f32), -size)

        def mixed(k: Idx) -> Expr:
            block = k // ROTATED_BLOCK * ROTATED_BLOCK
            return reduce("sum", [within], operand(block + within) * entry(within, k % ROTATED_BLOCK))

        return self._define("rotated", self.length, mixed)
