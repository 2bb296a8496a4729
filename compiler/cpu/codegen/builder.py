"""Writes one LLVM function as text. `llvmlite.ir` is slower, and refuses the attribute that 512-bit vectors need."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.ir.dtypes import DType, Scalar

PURE = "nounwind willreturn memory(none)"  # the attributes of a function that only computes
_FLOATS = {DType.f32: "float", DType.f64: "double", DType.f16: "half"}
_SUFFIXES = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}


class Value(NamedTuple):
    """An LLVM operand: its text and its type."""

    text: str
    element: str  # an LLVM scalar type
    lanes: int = 0  # 0 for a scalar

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        element = _SUFFIXES.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


POSITIONS = Value("@positions", "ptr")  # 0, 1, 2, ... as i32


def type_name(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def element_of(dtype: DType) -> str:
    """The LLVM type of a dtype in a register. A bfloat16 is its bits, since LLVM converts one by a library call."""
    return "i1" if dtype is DType.bool else _FLOATS.get(dtype, f"i{dtype.bits}")


def stored_element_of(dtype: DType) -> str:
    """The LLVM type of a dtype in memory."""
    return "i8" if dtype is DType.bool else element_of(dtype)


def integer(value: int, element: str = "i64", lanes: int = 0) -> Value:
    return Value(f"splat ({element} {value})" if lanes else str(value), element, lanes)


def sequence(values: Sequence[int], element: str) -> Value:
    """A constant vector."""
    return Value(f"<{', '.join(f'{element} {value}' for value in values)}>", element, len(values))


def constant(value: Scalar, dtype: DType) -> Value:
    if dtype is DType.bf16:
        text = str(struct.unpack("<i", struct.pack("<f", value))[0] >> 16)
    elif dtype is DType.f16:
        text = f"0xH{struct.pack('>e', value).hex()}"
    else:
        text = f"0x{struct.pack('>d', value).hex()}" if dtype.is_float else str(int(value))
    return Value(text, element_of(dtype))


class Builder:
    """Writes the instructions of one LLVM function as text."""

    def __init__(self) -> None:
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self._count = 0
        self._known: dict[str, str] = {}

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def forget(self) -> None:
        """Stops reusing earlier instructions, because memory has changed or a block has ended."""
        self._known.clear()

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, instruction: str, element: str, lanes: int = 0) -> Value:
        if instruction not in self._known:
            self._known[instruction] = self.fresh("%v")
            self.do(f"{self._known[instruction]} = {instruction}")
        return Value(self._known[instruction], element, lanes)

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.forget()

    def variable(self, element: str, lanes: int = 0) -> Value:
        """Stack memory that LLVM turns into a register. The value is its address, with the type of its content."""
        name = self.fresh("%slot")
        self.entry.append(f"  {name} = alloca {type_name(element, lanes)}")
        return Value(name, element, lanes)

    def load(self, address: Value, element: str, lanes: int, align: int) -> Value:
        return self.value(f"load {type_name(element, lanes)}, {address}, align {align}", element, lanes)

    def get(self, variable: Value) -> Value:
        return self.value(f"load {variable.type}, ptr {variable.text}", variable.element, variable.lanes)

    def set(self, variable: Value, value: Value) -> None:
        self.do(f"store {self.widen(value, variable.lanes)}, ptr {variable.text}")
        self._known.pop(f"load {variable.type}, ptr {variable.text}", None)

    def widen(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.text.startswith(("%", "@")):
            return Value(f"splat ({value})", value.element, lanes)
        first = self.insert(Value("poison", value.element, lanes), value, 0)
        return self.shuffle(first, first, [0] * lanes)

    def alike(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.widen(value, lanes) for value in values]

    def binary(self, op: str, left: Value, right: Value | int) -> Value:
        left, right = self.alike(left, integer(right, left.element) if isinstance(right, int) else right)
        element = "i1" if op.startswith(("icmp", "fcmp")) else left.element
        return self.value(f"{op} {left}, {right.text}", element, left.lanes)

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        lanes = max(condition.lanes, chosen.lanes, otherwise.lanes)
        chosen, otherwise = self.widen(chosen, lanes), self.widen(otherwise, lanes)
        return self.value(f"select {condition}, {chosen}, {otherwise}", chosen.element, lanes)

    def convert(self, op: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.value(f"{op} {value} to {type_name(element, value.lanes)}", element, value.lanes)

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        instruction = f"shufflevector {first}, {second}, {sequence(order, 'i32')}"
        return self.value(instruction, first.element, len(order))

    def extract(self, vector: Value, lane: int) -> Value:
        return self.value(f"extractelement {vector}, i32 {lane}", vector.element) if vector.lanes else vector

    def insert(self, vector: Value, value: Value, lane: int) -> Value:
        return self.value(f"insertelement {vector}, {value}, i32 {lane}", vector.element, vector.lanes)

    def gather_lanes(self, values: Sequence[Value]) -> Value:
        vector = Value("poison", values[0].element, len(values))
        for lane, value in enumerate(values):
            vector = self.insert(vector, value, lane)
        return vector

    def call(self, name: str, like: Value | None, *args: Value, attributes: str = "") -> Value:
        """The result of a call. `like` has the type of that result; None means that there is none."""
        result = like.type if like else "void"
        parameters = ", ".join(arg.type for arg in args)
        self.declarations[name] = f"declare {result} @{name}({parameters}) {attributes}"
        instruction = f"call {result} @{name}({', '.join(map(str, args))})"
        if like is None:
            self.do(instruction)
            return Value("", "void")
        return self.value(instruction, like.element, like.lanes)

    def intrinsic(self, name: str, *args: Value) -> Value:
        alike = self.alike(*args)
        return self.call(f"llvm.{name}.{alike[0].suffix}", alike[0], *alike)

    def opaque_false(self, lanes: int) -> Value:
        """A mask of no lanes, which LLVM can't see to be constant where it can't see `POSITIONS`."""
        return self.binary("icmp slt", self.load(POSITIONS, "i32", lanes, align=64), 0)

    def across(self, op: str, mask: Value) -> Value:
        """The "and" or the "or" of all a mask's lanes."""
        return (
            self.call(f"llvm.vector.reduce.{op}.{mask.suffix}", Value("", "i1"), mask) if mask.lanes else mask
        )

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        name = self.fresh("if")
        self.do(f"br {condition}, label %{name}, label %{name}.end")
        self.label(name)
        yield
        self.do(f"br label %{name}.end")
        self.label(f"{name}.end")

    @contextmanager
    def loop(self, count: Value, hints: str) -> Iterator[Value]:
        name, counter = self.fresh("for"), self.variable("i64")
        self.set(counter, integer(0))
        self.do(f"br {self.binary('icmp sgt', count, 0)}, label %{name}, label %{name}.end")
        self.label(name)
        position = self.get(counter)
        yield position
        following = self.binary("add nuw nsw", position, 1)
        self.set(counter, following)
        again = self.binary("icmp slt", following, count)
        self.do(f"br {again}, label %{name}, label %{name}.end, !llvm.loop {hints}")
        self.label(f"{name}.end")

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of a square, by the steps that x86 and Arm each have one instruction for."""
        size, rows = len(rows), list(rows)
        distance = 1
        if size >= 4:
            groups = range(0, size, 4)

            def interleaved(first: Value, second: Value, pattern: Sequence[int]) -> Value:
                order = [group + i % 4 + i // 4 * size for group in groups for i in pattern]
                return self.shuffle(first, second, order)

            for start in groups:
                a, b, c, d = rows[start : start + 4]
                halves = [
                    [interleaved(*pair, pattern) for pair in ((a, b), (c, d))]
                    for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))
                ]
                rows[start : start + 4] = [
                    interleaved(x, y, p) for x, y in halves for p in ((0, 1, 4, 5), (2, 3, 6, 7))
                ]
            distance = 4
        while distance < size:
            low = [lane - distance + size if lane & distance else lane for lane in range(size)]
            for row in (row for row in range(size) if not row & distance):
                pair = rows[row], rows[row + distance]
                rows[row] = self.shuffle(*pair, low)
                rows[row + distance] = self.shuffle(*pair, [lane + distance for lane in low])
            distance *= 2
        return rows
