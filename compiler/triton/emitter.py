"""Translates one tile program to the body of a Triton function."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir import tile
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Expr, Tensor
from tilewright.ir.index import nonnegative
from tilewright.ir.ops import identity
from tilewright.ir.tile import Dot, Fold, Lane, TileProgram, Var
from tilewright.triton.code import Names, Value, type_name
from tilewright.triton.expressions import STATUS, Expressions, index_type
from tilewright.triton.helpers import COMBINERS
from tilewright.triton.operations import Operations
from tilewright.triton.orientation import Matmul, find_matmuls, lane_order

TASK = "task"


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    is_pointer: bool
    hint: int = 0  # the typical value of a size

    def __str__(self) -> str:
        # With a type, a size is never narrowed, made unsigned or turned into a constant by its value.
        return self.name if self.is_pointer else f"{self.name}: {type_name(self.dtype)}"


@dataclass(frozen=True)
class Function:
    parameters: tuple[Parameter, ...]  # the program's tensors, then its symbols
    lines: tuple[str, ...]
    helpers: frozenset[str]

    @property
    def can_fault(self) -> bool:
        return "report" in self.helpers


def emit(program: TileProgram, *, is_part: bool, tf32: bool, taken: Iterable[str]) -> Function:
    """A part of a launch has its task as a parameter. `taken` are the names of the module."""
    if program.scratch:
        raise ValueError(f"{program.name} has scratch, which only a CPU program may have")
    matmuls = find_matmuls(program)
    code = Operations(Names([*taken, TASK, STATUS]), lane_order(program, matmuls.values()))
    emitter = _Emitter(code, matmuls, tf32)
    parameters = emitter.parameters(program)
    if is_part:
        task = code.name(TASK, DType.i32)
    else:
        code.names.taken.remove(TASK)
        task = code.make("tl.program_id(0)", [], DType.i32, (), hint=TASK, named=True)
    emitter.grid(program, task)
    emitter.block(program.body)
    return Function(parameters, tuple(code.lines()), frozenset(code.helpers))


class _Emitter(Expressions):
    def __init__(self, code: Operations, matmuls: dict[Dot, Matmul], tf32: bool) -> None:
        super().__init__(code)
        self.matmuls = matmuls
        self.tf32 = tf32
        self.identifiers: dict[Any, str] = {}

    def parameters(self, program: TileProgram) -> tuple[Parameter, ...]:
        parameters = []
        for tensor in program.tensors:
            self.rebind(tensor)
            parameters.append(Parameter(self.identifier(tensor), tensor.dtype, is_pointer=True))
        for symbol in program.symbols:
            parameters.append(Parameter(self.identifier(symbol), index_type(symbol), False, symbol.hint))
            self.bound[symbol] = self.code.name(self.identifier(symbol), index_type(symbol))
        return tuple(parameters)

    def identifier(self, node: Any) -> str:
        if node not in self.identifiers:
            self.identifiers[node] = self.code.names.claim(node.name + "_ptr" * isinstance(node, Tensor))
        return self.identifiers[node]

    def rebind(self, node: Tensor | Var) -> None:
        """Note that the contents of a tensor or a variable have changed."""
        if isinstance(node, Tensor):
            self.bound[node] = self.code.name(self.identifier(node), None)
        else:
            self.bound[node] = self.code.name(self.identifier(node), node.dtype, self.code.dims(node.lanes))

    def grid(self, program: TileProgram, task: Value) -> None:
        self.bound.update({axis: self.code.full(0, DType.i32) for axis in program.grid})
        moving = [axis for axis in program.grid if axis.extent not in (0, 1)]
        for axis in reversed(moving):
            position = task
            if axis is not moving[0]:
                extent = self.value(axis.extent)
                position, task = (self.arithmetic(task, sign, extent, 0) for sign in ("%", "//"))
            position.hint, position.named, position.cheap = axis.name, True, False
            self.bound[axis] = position

    def block(self, body: Iterable[tile.Statement]) -> None:
        for statement in body:
            self.done.clear()
            match statement:
                case tile.Assign(var, value):
                    self.assign(var, value)
                case tile.Store():
                    self.store(statement)
                case tile.For() | tile.If():
                    self.nested(statement)

    def nested(self, statement: tile.For | tile.If) -> None:
        inner = list(tile.statements(statement.body))
        written = [write.tensor for s in inner if isinstance(s, tile.Store) for write in s.writes]
        assigned = [s.var for s in inner if isinstance(s, tile.Assign) and s.var in self.bound]
        changed: list[Tensor | Var] = [*written, *assigned]
        # Loads may leave the block, so the barrier that they need comes before it.
        self.synchronise(
            node for node in tile.nodes(statement.body) if isinstance(node, Tensor) and node not in written
        )
        if isinstance(statement, tile.For):
            axis = statement.axis
            operand, always_runs = self.value(axis.extent), nonnegative(axis.extent - 1)
            steps = (
                "range({})"
                if statement.unroll == 1
                else f"tl.range({{}}, loop_unroll_factor={statement.unroll})"
            )
            header = f"for {self.identifier(axis)} in {steps}:"
            self.unsynced.update(written)
        else:
            header, operand, always_runs = "if {}:", self.value(statement.condition), False
        outer, unsynced = dict(self.bound), self.unsynced | {*written}
        with self.code.nested(header, operand, always_runs):
            if isinstance(statement, tile.For):
                self.bound[axis] = self.code.name(self.identifier(axis), operand.dtype)
            for node in changed:
                self.rebind(node)
            self.block(statement.body)
        self.bound, self.unsynced = outer, unsynced
        for node in changed:
            self.rebind(node)

    def assign(self, var: Var, node: Expr) -> None:
        if isinstance(node, Fold):
            value = self.fold(node.op, node.lanes, node.value, node.start)
        elif not isinstance(node, Dot):
            value = self.value(node)
        elif matmul := self.matmuls.get(node):
            value = self.matmul(matmul, node)
        else:
            value = self.fold(
                "add", node.lanes, Apply("mul", (node.left, node.right), node.dtype), node.start
            )
        self.code.statement(
            f"{self.identifier(var)} = {{}}", [self.code.tile(value, self.code.dims(var.lanes))]
        )
        self.rebind(var)

    def fold(self, op: str, lanes: Sequence[Lane], node: Expr, start: Expr) -> Value:
        code, neutral = self.code, identity(op, node.dtype)
        folded, first = code.fold(op, self.padded(node, lanes, neutral), code.dims(lanes)), self.value(start)
        # Adding 0.0 is not idle: it makes the sum of negative zeros positive.
        is_idle = code.constants.get(first) == neutral and not (op == "add" and node.dtype.is_float)
        return folded if is_idle else code.apply(op, first, folded)

    def matmul(self, matmul: Matmul, dot: Dot) -> Value:
        code, sides = self.code, (matmul.row, matmul.column)
        operands = [
            self.oriented(self.padded(matmul.left, dot.lanes, 0), (matmul.row, matmul.inner)),
            self.oriented(self.padded(matmul.right, dot.lanes, 0), (matmul.inner, matmul.column)),
        ]
        start = self.value(dot.start)
        accumulates = set(start.lanes) <= set(sides)
        if accumulates and code.constants.get(start) != 0:
            operands.append(self.oriented(code.tile(start, code.dims(sides)), sides))
        arguments = ["{}"] * len(operands)
        if matmul.left.dtype is DType.f32 and not self.tf32:
            arguments.append('input_precision="ieee"')
        if dot.dtype is DType.i32:
            arguments.append("out_dtype=tl.int32")
        text = f"tl.dot({', '.join(arguments)})"
        result = code.make(text, [(operand, 0) for operand in operands], dot.dtype, sides, hint="product")
        result = self.oriented(result, code.dims(sides))
        return result if accumulates else code.apply("add", start, result)

    def oriented(self, matrix: Value, lanes: tuple[Lane, ...]) -> Value:
        matrix = self.code.tile(matrix, self.code.dims(lanes)) if len(matrix.lanes) < 2 else matrix
        if matrix.lanes == lanes:
            return matrix
        return self.code.make("tl.trans({})", [(matrix, 0)], matrix.dtype, lanes, hint=f"{matrix.hint}_t")

    def store(self, store: tile.Store) -> None:
        code, staged = self.code, []
        for write in store.writes:
            value = self.value(write.value)
            pointers, mask = self.access(write.tensor, write.offset, write.guard, store.lanes)
            if write.combine and not write.atomic:
                value = code.apply(write.combine, self.load(write.tensor, pointers, mask), value)
            staged.append((write, pointers, value, mask))
        for write, pointers, value, mask in staged:
            if write.combine and write.atomic:
                self.atomic(write.tensor, write.combine, pointers, value, mask)
            elif mask is None:
                code.statement("tl.store({}, {})", [pointers, value])
            else:
                code.statement("tl.store({}, {}, mask={})", [pointers, value, mask])
            self.rebind(write.tensor)
            self.unsynced.add(write.tensor)

    def atomic(self, tensor: Tensor, op: str, pointers: Value, value: Value, mask: Value | None) -> None:
        code, dtype = self.code, tensor.dtype
        # Triton's atomic maximum of floats does not keep NaN.
        if dtype.bits >= 32 and (op == "add" or (op != "mul" and dtype.is_integer)):
            masks = [mask] if mask else []
            text = f'tl.atomic_{op}({{}}, {{}}, {"mask={}, " * len(masks)}sem="relaxed")'
            code.statement(text, [pointers, code.tile(value, pointers.lanes), *masks])
            return
        value = code.cast(value, DType.u8) if dtype is DType.bool else value
        pending = code.tile(mask or code.constant(True, DType.bool), pointers.lanes)
        if not pending.lanes:
            pending = code.make("tl.broadcast_to({}, (1,))", [(pending, 0)], DType.bool, (), hint="mask")
        types = f"tl.uint{dtype.bits}, tl.uint{max(dtype.bits, 32)}"
        text = (
            f"{code.helper('atomic_update')}({{}}, {{}}, {{}}, {{}}, {code.helper(COMBINERS[op])}, {types})"
        )
        code.statement(text, [self.bound[tensor], pointers, code.tile(value), pending])
