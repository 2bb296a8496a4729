"""The reference evaluator: what a program means, computed plainly on CPU tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tilewright.ir import arithmetic, tile
from tilewright.ir.arithmetic import COMBINE, Array, as_array
from tilewright.ir.errors import BAD_INDEX, error_for
from tilewright.ir.expr import (
    TRUE,
    Apply,
    Const,
    Expr,
    IndexValue,
    Indirect,
    Load,
    NonNegative,
    Previous,
    Reduce,
    Scan,
    Tensor,
    dense_tensor,
)
from tilewright.ir.index import Axis, Div, Idx, Index, Max, Min, Mod, Polynomial, Symbol, by_name, evaluate
from tilewright.ir.node import Node, substitute, walk
from tilewright.ir.ops import COMBINERS, FOLDS, LEADERS, RECURRENCE, WORD_OPS, identity
from tilewright.ir.packed_ops import definition_of
from tilewright.ir.printer import to_text
from tilewright.ir.program import OVERWRITES, Argument, Call, Definition, Kernel, Opaque, Program, View
from tilewright.ir.tile import Dot, Fold, Lane, TileProgram, Var

_INDEX_OPS: dict[type, np.ufunc] = {Div: np.floor_divide, Mod: np.mod, Min: np.minimum, Max: np.maximum}


class OutOfBoundsError(Exception):
    """An access outside a tensor that no `Indirect` checks: a fault of the program, not of its data."""


def run_program(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of a program. Inputs that the program updates are overwritten."""
    frame = _Frame(program, inputs)
    for step in program.steps:
        if isinstance(step, Call):
            frame.call(step)
        else:
            frame.define(step)
    with torch.no_grad():
        for target, source in program.updates:
            frame.values[target].copy_(frame.values[source])
    return [frame.argument(output) for output in program.outputs]


def run_kernel(kernel: Kernel, tensors: Mapping[str, torch.Tensor], symbols: Mapping[Symbol, int]) -> None:
    """Computes a kernel into `tensors`. The tensor of a definition with a base already holds the base's values."""
    memory = {}
    for tensor in (*(load.tensor for load in kernel.loads), *kernel.writes):
        shape = tuple(evaluate(size, symbols) for size in tensor.shape)
        memory[tensor] = as_array(tensors[tensor.name])
        if memory[tensor].shape != shape:
            raise ValueError(f"{tensor.name} must have the shape {shape}, not {memory[tensor].shape}")
    _define(kernel.definitions, memory, symbols)


def run_tiles(program: TileProgram, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
    """Runs a tile program on `tensors`. Offsets count from each tensor's first element, whatever its shape."""
    known: dict[Any, int] = dict(zip(program.symbols, sizes, strict=True))
    views = map(as_array, flat_views(program, tensors, sizes))
    memory: dict[Any, Array] = dict(zip(program.tensors, views, strict=True))
    for view, base in program.views:
        length = evaluate(view.span, known) * view.dtype.size // base.dtype.size
        memory[view] = memory[base][:length].view(arithmetic.numpy_type(view.dtype))
    for task in itertools.product(*(range(evaluate(axis.extent, known)) for axis in program.grid)):
        known.update(zip(program.grid, task, strict=True))
        for scratch in program.scratch:
            memory[scratch] = np.full(evaluate(scratch.span, known), arithmetic.unspecified(scratch.dtype))
        with np.errstate(all="ignore"):
            _execute(program.body, memory, known)


def flat_views(
    program: TileProgram, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
) -> list[torch.Tensor]:
    """The memory that a tile program may touch through each of its tensors."""
    known = dict(zip(program.symbols, sizes, strict=True))
    views = []
    for declared, tensor in zip(program.tensors, tensors, strict=True):
        storage, size = tensor.untyped_storage(), declared.dtype.size
        start = int(tensor.storage_offset()) * tensor.element_size() // size
        length = storage.nbytes() // size - start
        if all(node in known for node in walk(declared) if isinstance(node, Symbol)):
            length = min(length, evaluate(declared.span, known))
        view = torch.empty(0, dtype=arithmetic.torch_dtype(declared.dtype))
        views.append(view.set_(storage, start, (max(length, 0),), (1,)))
    return views


class Evaluator:
    """Evaluates nodes. A value has one dimension for each axis that it varies with, in one fixed order.

    So it does not depend on where it is used, even if a reduction there binds an axis anew.
    """

    def __init__(self, memory: Mapping[Any, Array], known: Mapping[Any, int]) -> None:
        self.memory = memory  # tensors and variables
        self.known = known  # symbols, and the axes that have one value at a time
        self.values: dict[Any, Array] = {}

    def dims(self, *groups: Iterable[Axis]) -> list[Axis]:
        axes = {axis for group in groups for axis in group if axis not in self.known}
        return by_name(axes)

    def size(self, axis: Axis) -> int:
        extent = max(int(self.over(axis.extent, [])), 0)
        return min(extent, axis.width) if isinstance(axis, Lane) else extent

    def over(self, node: Any, dims: Sequence[Axis]) -> Array:
        """The value, with size 1 in each of `dims` that it does not vary with."""
        if isinstance(node, int):
            return np.full([1] * len(dims), node, np.int64)
        if node not in self.values:
            for part in walk(node, enter=self.needs_children):
                if part not in self.values and not isinstance(part, Tensor):
                    self.values[part] = np.asarray(self.compute(part, self.dims(part.free)))
        sizes = iter(self.values[node].shape)
        return self.values[node].reshape([next(sizes) if axis in node.free else 1 for axis in dims])

    def filled(self, node: Any, dims: Sequence[Axis]) -> Array:
        return np.broadcast_to(self.over(node, dims), [self.size(axis) for axis in dims])

    def needs_children(self, node: Node) -> bool:
        # A reduction asks for its own operands, since it may not need them whole, or at all.
        return node not in self.values and not isinstance(node, Tensor | Axis | Reduce | Scan)

    def compute(self, node: Any, dims: list[Axis]) -> Any:
        match node:
            case Symbol() | Axis() if node in self.known:
                return np.int64(self.known[node])
            case Symbol():
                raise ValueError(f"the symbol {node.name} has no value")
            case Axis():
                return np.arange(self.size(node), dtype=np.int64)
            case Polynomial(terms):
                return sum(math.prod(self.over(a, dims) for a in term) * factor for term, factor in terms)
            case Div(left, right) | Mod(left, right) | Min(left, right) | Max(left, right):
                return _INDEX_OPS[type(node)](self.over(left, dims), self.over(right, dims))
            case Indirect(value, size):
                position, limit = self.filled(value, dims), self.over(size, dims)
                if ((position < 0) | (position >= limit)).any():
                    raise error_for(BAD_INDEX)
                return position
            case Const(value, dtype):
                return arithmetic.constant(value, dtype)
            case IndexValue(index):
                return self.over(index, dims)
            case NonNegative(index):
                return self.over(index, dims) >= 0
            case Var():
                return self.memory[node]
            case Load(tensor, indices, guard):
                active = self.filled(guard, dims)
                loaded = np.full(active.shape, arithmetic.unspecified(tensor.dtype))
                loaded[active] = self.memory[tensor][self.positions(tensor, indices, active, dims)]
                return loaded
            case Apply(op, args) if op in WORD_OPS:
                return self.over(definition_of(op, args), dims)
            case Apply(op, args, dtype):
                return arithmetic.pointwise(op, [self.over(arg, dims) for arg in args], args[-1].dtype, dtype)
            case Scan(kind) if kind == RECURRENCE:
                return self.recur(node, dims)
            case Scan(kind, axis, value):
                return arithmetic.scan(kind, self.filled(value, dims), dims.index(axis), value.dtype)
            case Reduce():
                return self.reduce(node, dims)
            case Fold(op, lanes, value, start):
                return COMBINE[op](self.over(start, dims), self.fold(op, lanes, value, dims))
            case Dot(lanes, left, right, start):
                return self.over(start, dims) + self.contract(lanes, left, right, dims)
        raise TypeError(f"a {type(node).__name__} has no value")

    def recur(self, scan: Scan, dims: list[Axis]) -> Array:
        others = [axis for axis in dims if axis is not scan.axis]
        state = dense_tensor("previous state", scan.dtype, [axis.extent for axis in others])
        value = substitute(scan.value, {Previous(scan.axis, scan.dtype): Load(state, tuple(others), TRUE)})
        states = [np.full([self.size(axis) for axis in others], arithmetic.constant(0, scan.dtype))]
        for position in range(self.size(scan.axis)):
            step = Evaluator({**self.memory, state: states[-1]}, {**self.known, scan.axis: position})
            states.append(step.filled(value, others))
        return np.stack(states[1:], dims.index(scan.axis))

    def positions(
        self, tensor: Tensor, indices: Sequence[Idx], active: Array, dims: Sequence[Axis]
    ) -> tuple[Array, ...]:
        positions = tuple(self.filled(index, dims)[active] for index in indices)
        for index, position, size in zip(indices, positions, self.memory[tensor].shape, strict=True):
            outside = position[(position < 0) | (position >= size)]
            if outside.size:
                where = f"{tensor.name} is indexed by {to_text(index)} = {outside[0]}"
                raise OutOfBoundsError(f"{where}, in a dimension of size {size}")
        return positions

    def widen(self, bound: Sequence[Axis], dims: list[Axis]) -> tuple[list[Axis], tuple[int, ...]]:
        """The dimensions inside a reduction, and the places of those that it binds."""
        inner = self.dims(dims, bound)
        return inner, tuple(inner.index(axis) for axis in bound)

    def narrow(self, value: Array, inner: list[Axis], dims: list[Axis]) -> Array:
        return value.reshape([size for axis, size in zip(inner, value.shape, strict=True) if axis in dims])

    def fold(self, op: str, bound: Sequence[Axis], value: Expr, dims: list[Axis]) -> Array:
        inner, places = self.widen(bound, dims)
        return self.narrow(arithmetic.fold(op, self.filled(value, inner), places, value.dtype), inner, dims)

    def contract(self, bound: Sequence[Axis], left: Expr, right: Expr, dims: list[Axis]) -> Array:
        """A sum of products, without ever holding all the products."""
        if not left.dtype.is_float:
            return self.fold("add", bound, Apply("mul", (left, right), left.dtype), dims)
        inner, places = self.widen(bound, dims)
        operands: list[Any] = []
        for factor in (left, right):
            own = self.dims(factor.free, bound)
            operands += [self.filled(factor, own).astype(np.float64), [inner.index(axis) for axis in own]]
        kept = sorted({*operands[1], *operands[3]} - {*places})
        summed = np.asarray(np.einsum(*operands, kept, optimize=True), arithmetic.numpy_type(left.dtype))
        return summed.reshape([self.size(axis) if inner.index(axis) in kept else 1 for axis in dims])

    def reduce(self, node: Reduce, dims: list[Axis]) -> Array:
        if any(self.size(axis) == 0 for axis in node.axes):
            op = COMBINERS[node.kind]
            empty = arithmetic.constant(identity(op, node.dtype), node.dtype)
            return np.full([self.size(axis) for axis in dims], empty)
        first, last = node.args[0], node.args[-1]
        if node.kind in LEADERS:
            inner, places = self.widen(node.axes, dims)
            key, item = self.filled(first, inner), self.filled(last, inner)
            result = arithmetic.led_reduction(node.kind, key, item, places, first.dtype, last.dtype)
            return self.narrow(result, inner, dims)
        if FOLDS[node.kind] == "add" and isinstance(first, Apply) and first.op == "mul":
            return self.contract(node.axes, first.args[0], first.args[1], dims)
        return self.fold(FOLDS[node.kind], node.axes, first, dims)

    def stage(
        self, tensor: Tensor, axes: Iterable[Axis], indices: Sequence[Idx], value: Expr, guard: Expr
    ) -> tuple[Array, tuple[Array, ...], Array]:
        """The array, the positions and the values of a write."""
        dims = self.dims(axes)
        active = self.filled(guard, dims)
        values = self.filled(value, dims)[active]
        if not indices:
            return self.memory[tensor][None], (np.zeros(values.shape, np.int64),), values
        return self.memory[tensor], self.positions(tensor, indices, active, dims), values


def _commit(array: Array, positions: tuple[Array, ...], values: Array, combine: str | None) -> None:
    if combine:
        COMBINE[combine].at(array, positions, values)
    else:
        array[positions] = values


def _define(
    definitions: Sequence[Definition], memory: Mapping[Any, Array], symbols: Mapping[Any, int]
) -> None:
    values = Evaluator(memory, symbols)
    live = [d for d in definitions if all(values.size(axis) for axis in d.axes)]
    with np.errstate(all="ignore"):
        staged = [values.stage(d.tensor, d.axes, d.indices, d.value, d.guard) for d in live]
        for definition, write in zip(live, staged, strict=True):
            _commit(*write, definition.combine)


def _execute(body: Iterable[tile.Statement], memory: dict[Any, Array], known: dict[Any, int]) -> None:
    for statement in body:
        values = Evaluator(memory, known)
        match statement:
            case tile.Assign(var, value):
                memory[var] = values.filled(value, values.dims(var.lanes))
            case tile.Store(lanes, writes):
                staged = [values.stage(w.tensor, lanes, [w.offset], w.value, w.guard) for w in writes]
                for write, effect in zip(writes, staged, strict=True):
                    _commit(*effect, write.combine)
            case tile.For(axis, inner):
                for position in range(values.size(axis)):
                    _execute(inner, memory, {**known, axis: position})
            case tile.If(condition, inner) if values.over(condition, []):
                _execute(inner, memory, known)


class _Frame:
    """The values of one run of a program."""

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.values: dict[Any, Any] = dict(zip(program.inputs, inputs, strict=True))
        self.symbols = {key: int(value) for key, value in self.values.items() if isinstance(key, Symbol)}
        for declared, value in self.values.items():
            if isinstance(declared, Tensor):
                for index, size in zip(declared.children(), (*value.shape, *value.stride()), strict=True):
                    if isinstance(index, Symbol):
                        self.symbols.setdefault(index, size)

    def sizes(self, indices: Iterable[Idx]) -> tuple[int, ...]:
        return tuple(evaluate(index, self.symbols) for index in indices)

    def allocate(self, tensor: Tensor, contents: torch.Tensor | None) -> torch.Tensor:
        dtype = arithmetic.torch_dtype(tensor.dtype)
        result = torch.empty_strided(self.sizes(tensor.shape), self.sizes(tensor.strides), dtype=dtype)
        start = arithmetic.unspecified(tensor.dtype) if contents is None else as_array(contents)
        as_array(result)[...] = start
        return result

    def define(self, step: Definition) -> None:
        self.values[step.tensor] = self.allocate(step.tensor, self.values[step.base] if step.base else None)
        memory = {tensor: as_array(self.values[tensor]) for tensor in (*step.reads, step.tensor)}
        _define([step], memory, self.symbols)

    def call(self, step: Call) -> None:
        if isinstance(step.target, Opaque):
            function = self.values[step.target]
        else:
            function = functools.reduce(getattr, step.target.split("."), torch.ops)
        kwargs = {key: self.argument(value) for key, value in step.kwargs}
        if step.bases:
            kwargs[OVERWRITES] = [self.allocate(base, self.values[base]) for base in step.bases]
        self.bind(step.result, function(*map(self.argument, step.args), **kwargs))

    def bind(self, declared: Any, value: Any) -> None:
        if isinstance(declared, tuple):
            for part, item in zip(declared, value, strict=True):
                self.bind(part, item)
        elif isinstance(declared, Tensor) and value.stride() != self.sizes(declared.strides):
            self.values[declared] = self.allocate(declared, value)
        else:
            self.values[declared] = value

    def argument(self, argument: Argument) -> Any:
        match argument:
            case tuple():
                return [self.argument(item) for item in argument]
            case Tensor() | Opaque():
                return self.values[argument]
            case View(tensor, shape, strides, offset):
                base = self.values[tensor]
                start = base.storage_offset() + evaluate(offset, self.symbols)
                return base.as_strided(self.sizes(shape), self.sizes(strides), start)
            case Index():
                return evaluate(argument, self.symbols)
        return argument
