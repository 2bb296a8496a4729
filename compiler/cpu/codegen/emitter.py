"""Translates a tile program of register tiles to LLVM IR.

The module exports `void name(i64 *arguments, i64 *pointers, i64 task, void *scratch, i32 *status)`. `arguments`
has a pair for each tensor and then each symbol: the argument is `pointers[first] + second`.
"""

from __future__ import annotations

from functools import reduce

from tilewright.cpu.codegen.builder import POSITIONS, Builder, Value, constant, integer, sequence
from tilewright.cpu.codegen.instructions import Instructions
from tilewright.cpu.codegen.intrinsics import Packed
from tilewright.cpu.codegen.values import ZEROS, Frame, Point, Values, points
from tilewright.ir.ops import identity
from tilewright.ir.tile import Assign, Fold, For, If, Prefetch, Statement, Store, TileProgram
from tilewright.jit.target import CpuTarget
from tilewright.runtime.arena import scratch_offsets


def emit(program: TileProgram, target: CpuTarget) -> str:
    """The LLVM module of a tile program, as text."""
    return _Emitter(program, target).module()


class _Emitter:
    def __init__(self, program: TileProgram, target: CpuTarget) -> None:
        self.program, self.target = program, target
        self.builder = Builder()
        self.frame = Frame(self.builder, Instructions(self.builder), Packed(self.builder, target))
        self.metadata: list[str] = []

    def module(self) -> str:
        program, target, b, names = self.program, self.target, self.builder, self.frame.names
        tensors = (*program.tensors, *program.scratch)
        names |= {tensor: Value(f"%t{number}", "ptr") for number, tensor in enumerate(tensors)}
        names |= {symbol: Value(f"%s{number}", "i64") for number, symbol in enumerate(program.symbols)}
        names |= {view: names[base] for view, base in program.views}
        parameters = [f"ptr noalias {names[tensor].text}" for tensor in tensors]
        parameters += (str(names[symbol]) for symbol in program.symbols)
        parameters += ("i64 %task", "ptr noalias %status")

        task = Value("%task", "i64")
        for axis in reversed(program.grid):
            count = Values(self.frame, ()).at(axis.extent, {})
            names[axis] = task if axis is program.grid[0] else b.binary("urem", task, count)
            task = b.binary("udiv", task, count)
        self._block(program.body)
        if fault := self.frame.fault:
            code = b.get(fault)
            with b.only_if(b.binary("icmp ne", code, 0)):
                b.do(f"store atomic {code}, ptr %status monotonic, align 4")

        # LLVM's x86 back end can turn a masked load with a partly constant mask into a plain one, which reads
        # out of bounds. Masks are made from the lane positions, so there it must not know their values.
        opaque = "hidden global" if target.is_x86 else "private constant"
        widths = (f'"{name}-vector-width"="{8 * target.vector_bytes}"' for name in ("min-legal", "prefer"))
        return "\n".join(
            [
                f'target triple = "{target.triple}"',
                f"{ZEROS.text} = private constant [128 x i8] zeroinitializer, align 64",
                f"{POSITIONS.text} = {opaque} {sequence(range(16), 'i32')}, align 64",
                f"define internal void @task({', '.join(parameters)}) alwaysinline #0 {{",
                *b.entry,
                *b.lines,
                "  ret void\n}",
                *self._entry_point(),
                *b.declarations.values(),
                f'attributes #0 = {{ nounwind alignstack=64 "no-builtins" {" ".join(widths)} }}',
                *self.metadata,
            ]
        )

    def _entry_point(self) -> list[str]:
        program, b = self.program, Builder()

        def element(array: str, position: Value) -> Value:
            address = b.value(f"getelementptr i64, ptr {array}, {position}", "ptr")
            return b.value(f"load i64, {address}", "i64")

        def argument(number: int) -> Value:
            slot, added = (element("%arguments", integer(2 * number + half)) for half in (0, 1))
            return b.binary("add", element("%pointers", slot), added)

        count = len(program.tensors)
        arguments = [b.convert("inttoptr", argument(number), "ptr") for number in range(count)]
        for offset in scratch_offsets(program)[:-1]:
            arguments.append(b.value(f"getelementptr i8, ptr %scratch, i64 {offset}", "ptr"))
        arguments += [argument(count + number) for number in range(len(program.symbols))]
        b.do(f"call void @task({''.join(f'{value}, ' for value in arguments)}i64 %task, ptr %status)")
        parameters = "ptr %arguments, ptr %pointers, i64 %task, ptr %scratch, ptr %status"
        return [f"define void @{program.name}({parameters}) #0 {{", *b.lines, "  ret void\n}"]

    def _block(self, body: tuple[Statement, ...]) -> None:
        b, frame = self.builder, self.frame
        for statement in body:
            match statement:
                case For(axis, inner, unroll):
                    with b.loop(Values(frame, ()).at(axis.extent, {}), self._loop_hints(unroll)) as position:
                        frame.names[axis] = position
                        self._block(inner)
                case If(condition, inner):
                    with b.only_if(Values(frame, ()).at(condition, {})):
                        self._block(inner)
                case Assign(var, value):
                    if isinstance(value, Fold):
                        values = Values(frame, var.lanes + value.lanes)
                        results = [self._fold(value, values, point) for point in points(var.lanes)]
                    else:
                        values = Values(frame, var.lanes)
                        results = [values.at(value, point) for point in points(var.lanes)]
                    for point, result in zip(points(var.lanes), results, strict=True):
                        b.set(frame.variable(var, point), result)
                case Store(lanes, writes):
                    values = Values(frame, lanes)
                    prepared = [[values.prepare(write, point) for point in points(lanes)] for write in writes]
                    for write, tile in zip(writes, prepared, strict=True):
                        values.store(write, tile)
                    b.forget()
                case Prefetch(tensor, offset):
                    address = Values(frame, ()).address(tensor, offset, {})
                    b.call("llvm.prefetch.p0", None, address, *(integer(flag, "i32") for flag in (0, 2, 1)))

    def _fold(self, fold: Fold, values: Values, point: Point) -> Value:
        b, dtype = self.builder, fold.dtype

        def combine(left: Value, right: Value) -> Value:
            return values.apply(fold.op, [left, right], dtype, dtype)

        result = reduce(combine, (values.at(fold.value, point | inner) for inner in points(fold.lanes)))
        if values.vector in fold.lanes:
            result = b.widen(result, values.vector.width)
            if valid := values.valid():
                result = b.select(valid, result, constant(identity(fold.op, dtype), dtype))
            while result.lanes > 1:
                half = result.lanes // 2
                low, high = (b.shuffle(result, result, range(start, start + half)) for start in (0, half))
                result = combine(low, high)
            result = b.extract(result, 0)
        return combine(values.at(fold.start, point), result)

    def _loop_hints(self, unroll: int) -> str:
        number = len(self.metadata)
        hint = f'!"llvm.loop.unroll.count", i32 {unroll}' if unroll > 1 else '!"llvm.loop.unroll.disable"'
        self.metadata.append(f"!{number} = distinct !{{!{number}, !{{{hint}}}}}")
        return f"!{number}"
