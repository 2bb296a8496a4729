"""Emits the expressions of one statement, one register at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tilewright.cpu.codegen import strided
from tilewright.cpu.codegen.builder import (
    POSITIONS,
    Builder,
    Value,
    constant,
    element_of,
    integer,
    stored_element_of,
)
from tilewright.cpu.codegen.instructions import Instructions
from tilewright.cpu.codegen.intrinsics import Packed
from tilewright.cpu.codegen.math import Expansion, expansion
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import BAD_INDEX, ZERO_DIVISOR
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Expr,
    IndexValue,
    Indirect,
    Load,
    NonNegative,
    Tensor,
)
from tilewright.ir.index import Binary, Div, Idx, Max, Min, Polynomial, bounds, nonnegative, stride_of
from tilewright.ir.node import free_axes, substitute, walk
from tilewright.ir.ops import WORD_OPS
from tilewright.ir.packed_ops import definition_of
from tilewright.ir.tile import Lane, Var, Write
from tilewright.passes.cpu.vector_axis import short_stride, wrap_of

# The position along each unrolled lane. With the vector lane in it too, a point stands for a single element.
Point = dict[Lane, int | Value]

ZEROS = Value("@zeros", "ptr")  # what a load reads in place of memory that its guard rules out


@dataclass
class Frame:
    """What the statements of one function share."""

    builder: Builder
    instructions: Instructions
    packed: Packed
    names: dict[Any, Value] = field(default_factory=dict)  # of tensors, symbols and loop axes
    variables: dict[tuple[Any, ...], Value] = field(default_factory=dict)
    fault: Value | None = None

    def variable(self, var: Var, point: Point) -> Value:
        key = (var, *(point[lane] for lane in var.lanes if not lane.vector))
        if key not in self.variables:
            width = next((lane.width for lane in var.lanes if lane.vector), 0)
            self.variables[key] = self.builder.variable(element_of(var.dtype), width)
        return self.variables[key]


def points(lanes: Iterable[Lane]) -> Iterator[Point]:
    """Each position along the unrolled lanes of a register tile."""
    unrolled = [lane for lane in lanes if not lane.vector]
    for positions in itertools.product(*(range(lane.width) for lane in unrolled)):
        yield dict(zip(unrolled, positions, strict=True))


class Values:
    """Translates the expressions of one statement, at each point of its register tile."""

    def __init__(self, frame: Frame, lanes: Iterable[Lane]) -> None:
        self.frame, self.builder, self.lanes = frame, frame.builder, tuple(lanes)
        self.vector = next((lane for lane in self.lanes if lane.vector), None)
        self._done: dict[tuple[Any, ...], Value] = {}

    def valid(self) -> Value | None:
        """The mask of the vector lane, unless all of it is valid."""
        if self.vector is None or self.vector.extent == self.vector.width:
            return None
        extent = self.builder.convert("trunc", self.at(self.vector.extent, {}), "i32")
        return self.builder.binary("icmp slt", self._positions(self.vector), extent)

    def _positions(self, lane: Lane) -> Value:
        return self.builder.load(POSITIONS, "i32", lane.width, align=64)

    def at(self, node: Any, point: Point) -> Value:
        if isinstance(node, int):
            return integer(node)
        key = (node, *(position if lane in node.free else None for lane, position in point.items()))
        if key not in self._done:
            translate = self._expression if isinstance(node, Expr) else self._index
            self._done[key] = translate(node, point)
        return self._done[key]

    def _index(self, node: Any, point: Point) -> Value:
        b = self.builder
        if node in point:
            position = point[node]
            return integer(position) if isinstance(position, int) else position
        if isinstance(node, Lane) and node.vector:
            return b.convert("zext", self._positions(node), "i64")
        if isinstance(node, Polynomial):
            return self._polynomial(node, point)
        if isinstance(node, Indirect):
            position = self.at(node.value, point)
            inside = b.binary("icmp ult", position, self.at(node.size, point))
            self._fault_unless(inside, BAD_INDEX)
            return b.select(inside, position, integer(0))
        if not isinstance(node, Binary):
            return self.frame.names[node]
        left, right = self.at(node.left, point), self.at(node.right, point)
        if isinstance(node, Min | Max):
            return b.intrinsic("smin" if isinstance(node, Min) else "smax", left, right)
        if nonnegative(node.left):
            quotient = self._divide(left, right, max(bounds(node.left)[1], bounds(node.right)[1]))
        else:
            sign = b.binary("ashr", left, 63)  # a negative number with its bits flipped rounds down
            quotient = b.binary("xor", b.binary("udiv", b.binary("xor", left, sign), right), sign)
        return quotient if isinstance(node, Div) else b.binary("sub", left, b.binary("mul", quotient, right))

    def _divide(self, left: Value, right: Value, most: float) -> Value:
        b = self.builder
        if most >= 2**31 or not left.lanes:
            return b.binary("udiv", left, right)
        quotient = b.binary("udiv", b.convert("trunc", left, "i32"), b.convert("trunc", right, "i32"))
        return b.convert("zext", quotient, "i64")

    def _polynomial(self, polynomial: Polynomial, point: Point) -> Value:
        """The value of an index. Constants are added last, so that they become the displacements of addresses."""
        b, fixed, parts = self.builder, 0, []
        for term, factor in polynomial.terms:
            atoms = []
            for atom in term:
                if isinstance(position := point.get(atom), int):  # type: ignore[call-overload]
                    factor *= position
                else:
                    atoms.append(self.at(atom, point))
            if not atoms:
                fixed += factor
            elif factor:
                part = reduce(lambda x, y: b.binary("mul", x, y), sorted(atoms, key=lambda atom: atom.lanes))
                parts.append(part if factor == 1 else b.binary("mul", part, factor))
        if not parts:
            return integer(fixed)
        result = reduce(lambda x, y: b.binary("add", x, y), sorted(parts, key=lambda part: part.lanes))
        return b.binary("add", result, fixed) if fixed else result

    def _expression(self, node: Expr, point: Point) -> Value:
        match node:
            case Const(value, dtype):
                return constant(value, dtype)
            case Var():
                return self.builder.get(self.frame.variable(node, point))
            case IndexValue(index):
                return self.at(index, point)
            case NonNegative(index):
                return self._nonnegative(index, point)
            case Load():
                loaded = self._load(node, point)
                return self.builder.binary("icmp ne", loaded, 0) if node.dtype is DType.bool else loaded
            case Apply("cast", (IndexValue(index),), dtype) if max(map(abs, bounds(index))) < 2**31:
                narrow = self.builder.convert("trunc", self.at(index, point), "i32")
                return self.apply("cast", [narrow], DType.i32, dtype)
            case Apply(op, args) if op in WORD_OPS:
                native = self.frame.packed.apply(op, [self.at(arg, point) for arg in args])
                return native or self.at(definition_of(op, args), point)
            case Apply(op, args, dtype):
                return self.apply(op, [self.at(arg, point) for arg in args], args[0].dtype, dtype)
        raise TypeError(f"a {type(node).__name__} can't be part of a register tile")

    def apply(self, op: str, args: list[Value], source: DType, result: DType) -> Value:
        if function := expansion(op, source):
            return self._expand(op, function, args)
        if op in ("quot", "rem") and source.is_integer:
            nonzero = self.builder.binary("icmp ne", args[1], 0)
            self._fault_unless(nonzero, ZERO_DIVISOR)
            args = [args[0], self.builder.select(nonzero, args[1], integer(1, args[1].element))]
        return self.frame.instructions.apply(op, args, source, result)

    def _expand(self, op: str, function: Expansion, args: list[Value]) -> Value:
        b, inner = self.builder, Values(self.frame, ())
        inner._done = {(argument,): value for argument, value in zip(function.arguments, args, strict=True)}
        value = inner.at(function.value, {})
        if function.is_beyond is FALSE:
            return value
        is_beyond, result = inner.at(function.is_beyond, {}), b.variable(value.element, value.lanes)
        b.set(result, value)
        with b.only_if(b.across("or", is_beyond)):
            b.set(result, b.select(is_beyond, self.frame.instructions.library_call(op, args), value))
        return b.get(result)

    def _fault_unless(self, fine: Value, code: int) -> None:
        b, frame = self.builder, self.frame
        if fine.lanes and (valid := self.valid()):
            fine = b.select(valid, fine, integer(1, "i1"))
        fine = b.across("and", fine)
        if frame.fault is None:
            frame.fault = b.variable("i32")
            b.entry.append(f"  store i32 0, ptr {frame.fault.text}")
        b.set(frame.fault, b.select(fine, b.get(frame.fault), integer(code, "i32")))

    def _varies(self, index: Idx, point: Point) -> Lane | None:
        return self.vector if self.vector in free_axes(index) and self.vector not in point else None

    def _nonnegative(self, index: Idx, point: Point) -> Value:
        b, lane = self.builder, self._varies(index, point)
        stride = stride_of(index, lane) if lane else None
        if lane is None or not isinstance(stride, int) or abs(stride) >= 2**24:
            return b.binary("icmp sge", self.at(index, point), 0)
        # Far from zero only the sign matters, so the comparison fits in 32-bit lanes.
        first = self.at(index, point | {lane: 0})
        near = b.intrinsic("smax", b.intrinsic("smin", first, integer(2**30)), integer(-(2**30)))
        steps = b.binary("mul", self._positions(lane), -stride)
        return b.binary("icmp sge", b.convert("trunc", near, "i32"), steps)

    def address(self, tensor: Tensor, offset: Idx, point: Point) -> Value:
        base, position = self.frame.names[tensor], self.at(offset, point)
        instruction = f"getelementptr {stored_element_of(tensor.dtype)}, {base}, {position}"
        return self.builder.value(instruction, "ptr", position.lanes)

    def _mask(self, guard: Expr, point: Point, lanes: int) -> Value | None:
        masks = [self.at(guard, point)] if guard is not TRUE else []
        masks += [valid] if lanes and (valid := self.valid()) else []
        return reduce(lambda x, y: self.builder.binary("and", x, y), masks) if masks else None

    def _elements(self, lane: Lane, point: Point) -> list[Point]:
        """One point for each position of the vector. Those that are not valid repeat the last that is."""
        b, positions = self.builder, range(lane.width)
        if isinstance(lane.extent, int):
            return [point | {lane: min(position, lane.extent - 1)} for position in positions]
        last = self.at(lane.extent - 1, {})
        return [point | {lane: b.intrinsic("smin", last, integer(position))} for position in positions]

    def _across(self, offset: Idx, lane: Lane) -> Lane | None:
        """An unrolled lane along which memory is contiguous, and that fills a short stride or else a square."""
        width = short_stride(offset, lane) or lane.width
        fitting = (other for other in self.lanes if not other.vector and other.width == width)
        return next((other for other in fitting if stride_of(offset, other) == 1), None)

    def _load(self, node: Load, point: Point) -> Value:
        b, (offset,), dtype = self.builder, node.indices, node.dtype
        lane = self.vector if self.vector in node.free and self.vector not in point else None
        lanes = lane.width if lane else 0
        mask = self._mask(node.guard, point, lanes)
        zeros, align = Value("zeroinitializer", stored_element_of(dtype), lanes), integer(dtype.size, "i32")

        def read(at: Point, width: int) -> Value:
            return b.load(self.address(node.tensor, offset, at), zeros.element, width, dtype.size)

        if lane is None or stride_of(offset, lane) == 1:
            address = self.address(node.tensor, offset, point | {lane: 0} if lane else point)
            if mask and mask.lanes:
                return b.call(f"llvm.masked.load.{zeros.suffix}.p0", zeros, address, align, mask, zeros)
            return b.load(
                b.select(mask, address, ZEROS) if mask else address, zeros.element, lanes, dtype.size
            )
        if stride := short_stride(offset, lane):
            first = self.address(node.tensor, offset, point | {lane: 0})
            return strided.load(b, first, zeros, dtype.size, stride, mask and b.widen(mask, lanes))
        if dtype.size >= 4 and (wrap := wrap_of(offset, lane, lanes)):
            # Scalar code works out where the two runs lie, and each lane takes its own.
            is_first = self._nonnegative(substitute(wrap, {lane: 0}) - 1 - lane, point)
            loaded = zeros
            for end, own in ((0, is_first), (lanes - 1, b.binary("xor", is_first, integer(1, "i1")))):
                address = self.address(node.tensor, offset - lane, point | {lane: end})
                own = b.binary("and", own, mask) if mask else own
                loaded = b.call(f"llvm.masked.load.{zeros.suffix}.p0", zeros, address, align, own, loaded)
            return loaded
        if _is_strided(offset, node.guard, lane):
            elements = self._elements(lane, point)
            if across := self._across(offset, lane):
                rows = [read(at | {across: 0}, lanes) for at in elements]
                return b.transpose(rows)[point[across]]  # type: ignore[index]
            return b.gather_lanes([read(at, 0) for at in elements])
        if dtype is DType.f32 and isinstance(size := node.tensor.numel, int) and size > 0:
            table = self.frame.names[node.tensor]
            if entries := self.frame.packed.look_up(table, size, b.widen(self.at(offset, point), lanes)):
                return entries
        addresses = b.widen(self.address(node.tensor, offset, point), lanes)
        everywhere = b.widen(mask or integer(1, "i1"), lanes)
        name = f"llvm.masked.gather.{zeros.suffix}.{addresses.suffix}"
        return b.call(name, zeros, addresses, align, everywhere, zeros)

    def prepare(self, write: Write, point: Point) -> Value:
        """The value to write. Whatever else the write needs from memory is read now too."""
        value, dtype = self.at(write.value, point), write.tensor.dtype
        if write.combine:
            present = self.at(Load(write.tensor, (write.offset,), write.guard), point)
            value = self.apply(write.combine, [present, value], dtype, dtype)
        for check in (write.guard, *(node for node in walk(write.offset) if isinstance(node, Indirect))):
            self.at(check, point)
        value = self.builder.convert("zext", value, stored_element_of(dtype))
        return self.builder.widen(value, self.vector.width if self.vector else 0)

    def store(self, write: Write, values: list[Value]) -> None:
        """Emits a write. `values` has one entry for each point."""
        b, lane, size = self.builder, self.vector, write.tensor.dtype.size
        tile = list(zip(points(self.lanes), values, strict=True))

        def put(value: Value, at: Point) -> None:
            b.do(f"store {value}, {self.address(write.tensor, write.offset, at)}, align {size}")

        if lane and _is_strided(write.offset, write.guard, lane):
            across = self._across(write.offset, lane)
            for point, value in tile:
                if across is None or lane.extent != lane.width:
                    count = lane.extent if isinstance(lane.extent, int) else lane.width
                    for at in self._elements(lane, point)[:count]:
                        position = self.at(lane, at)
                        put(b.value(f"extractelement {value}, {position}", value.element), at)
                elif point[across] == 0:
                    square = [v for p, v in tile if p | {across: 0} == point]
                    if short_stride(write.offset, lane):
                        start = self.address(write.tensor, write.offset, point | {lane: 0})
                        for number, row in enumerate(strided.interleaved(b, square)):
                            address = b.value(f"getelementptr {row.type}, {start}, i64 {number}", "ptr")
                            b.do(f"store {row}, {address}, align {size}")
                    else:
                        for row, at in zip(b.transpose(square), self._elements(lane, point), strict=True):
                            put(row, at)
            return
        for point, value in tile:
            mask, first = self._mask(write.guard, point, value.lanes), point | {lane: 0} if lane else point
            if lane and stride_of(write.offset, lane) != 1:
                addresses = b.widen(self.address(write.tensor, write.offset, point), lane.width)
                everywhere = b.widen(mask or integer(1, "i1"), lane.width)
                name = f"llvm.masked.scatter.{value.suffix}.{addresses.suffix}"
                b.call(name, None, value, addresses, integer(size, "i32"), everywhere)
            elif mask:
                vector = b.widen(value, value.lanes or 1)
                address = self.address(write.tensor, write.offset, first)
                name = f"llvm.masked.store.{vector.suffix}.p0"
                b.call(name, None, vector, address, integer(size, "i32"), b.widen(mask, vector.lanes))
            else:
                put(value, first)


def _is_strided(offset: Idx, guard: Expr, lane: Lane) -> bool:
    """Whether an access has no guard, and offsets along the lane that are neither contiguous nor from memory."""
    loaded = (node for node in walk(offset) if isinstance(node, Indirect))
    return guard is TRUE and stride_of(offset, lane) != 1 and not any(lane in node.free for node in loaded)
