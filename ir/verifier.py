"""Checks that a program, a kernel or a tile program is well formed."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.ir import tile
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Const, Expr, Indirect, Load, Previous, Reduce, Scan, Tensor
from tilewright.ir.index import Axis, Div, Index, Mod, Symbol, bounds
from tilewright.ir.node import Node, free_axes, walk
from tilewright.ir.ops import ALL_OPS, COMBINERS, FLOAT, FOLDS, LEADERS, OPS, RECURRENCE, WORD_OPS
from tilewright.ir.printer import to_text
from tilewright.ir.program import Argument, Call, Definition, Kernel, Opaque, Program, View, leaves
from tilewright.ir.tile import Dot, Fold, Lane, TileProgram, Var


class VerificationError(ValueError):
    """IR that is not well formed. The message says what is wrong, and shows the step or the statement."""


class Malformed(Exception):
    """What is wrong, before it is known where."""


def verify(item: Program | Kernel | TileProgram) -> None:
    """Raises `VerificationError`, which shows the step at fault, unless the IR is well formed."""
    if isinstance(item, Program):
        _verify_program(item)
    elif isinstance(item, Kernel):
        _verify_kernel(item)
    else:
        _TileVerifier(item).verify()


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Malformed(problem)


@contextmanager
def _inside(place: str, item: Any = None) -> Iterator[None]:
    try:
        yield
    except Malformed as problem:
        shown = "" if item is None else ":\n" + textwrap.indent(to_text(item, origins=True), "  ")
        raise VerificationError(f"{problem}, in {place}{shown}") from None


def check_node(node: Any) -> None:
    """Raises `Malformed` unless the node fits its own children."""
    match node:
        case Const(value, dtype):
            is_exact = repr(dtype.convert(value)) == repr(value)
            _require(is_exact, f"{value!r} is not a value of type {dtype.name}")
        case Tensor(name, _, shape, strides):
            _require(len(shape) == len(strides), f"{name} has {len(shape)} sizes but {len(strides)} strides")
            _require(not node.free, f"the layout of {name} varies with an axis")
            _require(all(bounds(size)[1] >= 0 for size in shape), f"{name} has a negative size")
        case Lane(name, extent, width):
            _require(width > 0, f"the lane {name} has no width")
            _require(not tile.lanes_of(extent), f"the extent of the lane {name} varies with a lane")
        case Var(name, _, lanes):
            _check_lanes(lanes, name)
        case Div(_, divisor) | Mod(_, divisor):
            _require(bounds(divisor)[1] > 0, "the divisor of an index must be positive")
        case Indirect(value):
            _require(value.dtype is DType.i64, f"an indirect index must be i64, not {value.dtype.name}")
        case Load(tensor, indices, guard):
            _check_access(tensor, indices, guard)
        case Apply():
            _check_apply(node)
        case Reduce():
            _check_reduce(node)
        case Scan(kind, _, value) if kind != RECURRENCE:
            _require(kind in FOLDS and kind != "serial", f"{kind} is not a scan")
            _check_combine(FOLDS[kind], value.dtype)
        case Fold(op, lanes, value, start):
            _check_lanes(lanes, "a fold")
            _check_combine(op, _common_type("a fold", (value, start)))
        case Dot(lanes, left, right, start):
            _check_lanes(lanes, "a dot")
            _check_combine("add", _common_type("a dot", (left, right, start)))


def _common_type(owner: str, operands: Sequence[Expr]) -> DType:
    names = list(dict.fromkeys(operand.dtype.name for operand in operands))
    _require(len(names) == 1, f"{owner} mixes the types {' and '.join(names)}")
    return operands[0].dtype


def _check_lanes(lanes: Sequence[Lane], owner: str) -> None:
    _require(all(isinstance(lane, Lane) for lane in lanes), f"{owner} has an axis that is not a lane")
    _require(len(set(lanes)) == len(lanes), f"{owner} has the same lane twice")


def _check_combine(op: str, dtype: DType) -> None:
    _require(op in FOLDS.values(), f"{op} can't combine values")
    _require(dtype in OPS[op].accepts, f"{op} does not accept {dtype.name}")


def _check_bool(value: Expr, role: str) -> None:
    _require(value.dtype is DType.bool, f"{role} must be bool, not {value.dtype.name}")


def _check_access(tensor: Tensor, indices: Sequence[Any], guard: Expr) -> None:
    rank = len(tensor.shape)
    _require(len(indices) == rank, f"{tensor.name} takes {rank} indices, not {len(indices)}")
    _require(all(isinstance(i, int | Index) for i in indices), f"{tensor.name} is indexed by a value")
    _check_bool(guard, "a guard")


def _check_apply(node: Apply) -> None:
    name, args = node.op, node.args
    _require(name in ALL_OPS, f"{name} is not an op")
    op = ALL_OPS[name]
    _require(len(args) == op.arity, f"{name} takes {op.arity} operands, not {len(args)}")
    if name == "where":
        _check_bool(args[0], "a condition")
    source = _common_type(name, args[:1] if name == "after" else args[name == "where" :])
    _require(source in op.accepts, f"{name} does not accept {source.name}")
    if name == "bitcast":
        fits = node.dtype in op.accepts and node.dtype.bits == source.bits
        _require(fits, f"the bits of {source.name} can't be read as {node.dtype.name}")
    elif name != "cast":
        result = DType.bool if op.compares else source
        _require(node.dtype is result, f"{name} gives {result.name}, not {node.dtype.name}")


def _check_reduce(node: Reduce) -> None:
    kind, args = node.kind, node.args
    _require(kind in COMBINERS, f"{kind} is not a reduction")
    arity = 2 if kind in LEADERS else 1
    _require(len(args) == arity, f"{kind} takes {arity} operands, not {len(args)}")
    _require(len(set(node.axes)) == len(node.axes), f"{kind} binds the same axis twice")
    _check_combine(COMBINERS[kind], node.dtype)
    if kind in LEADERS:
        _check_combine(LEADERS[kind], args[0].dtype)
    if kind == "expsum":
        _require(_common_type(kind, args) in FLOAT, f"expsum does not accept {node.dtype.name}")


def check_write(
    tensor: Tensor, indices: Sequence[Any], value: Expr, guard: Expr, combine: str | None
) -> None:
    """Raises `Malformed` unless the indices, the value and the guard fit the tensor."""
    _check_access(tensor, indices, guard)
    _require(value.dtype is tensor.dtype, f"{tensor.name} holds {tensor.dtype.name}, not {value.dtype.name}")
    if combine is not None:
        _check_combine(combine, tensor.dtype)


def _parts(*roots: Any) -> list[Node]:
    """The checked nodes of some expressions, without the sizes of the tensors that they read."""
    nodes = list(walk(*roots, enter=lambda node: not isinstance(node, Tensor)))
    for node in nodes:
        check_node(node)
        _ = node.free  # children come first, so a long chain never recurses
    return nodes


def _check_bound(used: Iterable[Any], bound: Collection[Any], problem: str) -> None:
    unbound = sorted(node.name for node in used if node not in bound)
    _require(not unbound, problem.format(", ".join(unbound)))


def _check_symbols(nodes: Iterable[Node], symbols: Collection[Any]) -> None:
    _check_bound((node for node in nodes if isinstance(node, Symbol)), symbols, "the symbol {} has no value")


def _check_definition(step: Definition) -> list[Node]:
    tensor, base = step.tensor, step.base
    nodes = _parts(tensor, *tensor.children(), *step.axes, *step.roots)
    check_write(tensor, step.indices, step.value, step.guard, step.combine)
    _require(len(set(step.axes)) == len(step.axes), "an axis is listed twice")
    _check_bound(free_axes(*step.roots), step.axes, "the axis {} is not bound")
    if base is not None:
        same = (base.dtype, base.shape) == (tensor.dtype, tensor.shape)
        _require(same, f"the base {base.name} has another type or shape")
    top = step.value
    while isinstance(top, Apply) and top.op == "cast":
        top = top.args[0]
    for node in nodes:
        _require(not isinstance(node, Lane | Var | Fold | Dot), "only a tile program has lanes and variables")
        if isinstance(node, Apply):
            is_allowed = node.op not in WORD_OPS or node.op == "shuffle_bytes"
            _require(is_allowed, f"only a tile program has {node.op}")
        if isinstance(node, Axis):
            _require(not free_axes(node.extent), f"the extent of {node.name} varies with an axis")
        if isinstance(node, Scan):
            alone = node is top and node not in walk(*step.indices, step.guard)
            _require(alone, "a scan must be the whole value, apart from casts")
        if isinstance(node, Previous):
            is_own = isinstance(top, Scan) and (top.kind, top.axis, top.dtype) == (
                RECURRENCE,
                node.axis,
                node.dtype,
            )
            is_inside = node not in walk(
                *step.indices, step.guard, *(x for x in nodes if isinstance(x, Reduce))
            )
            _require(
                is_own and is_inside,
                "a previous value must have the axis and the type of a recurrence around it",
            )
    return nodes


def _verify_program(program: Program) -> None:
    names: set[str] = set()
    defined: set[Any] = set()
    sizes = (size for value in program.inputs if isinstance(value, Tensor) for size in value.children())
    symbols = {node for node in (*program.inputs, *sizes) if isinstance(node, Symbol)}

    def define(values: Argument) -> None:
        for value in leaves(values):
            if isinstance(value, Tensor | Opaque):
                check_node(value)
                _require(value.name not in names, f"{value.name} is defined twice")
                names.add(value.name)
                defined.add(value)

    def use(arguments: Argument) -> None:
        for leaf in leaves(arguments):
            if isinstance(leaf, View):
                _require(len(leaf.shape) == len(leaf.strides), "a view needs one stride for each size")
                use((leaf.tensor, *leaf.shape, *leaf.strides, leaf.offset))
            elif isinstance(leaf, Tensor | Opaque):
                _require(leaf in defined, f"{leaf.name} is used before it is defined")
            elif isinstance(leaf, Index):
                _check_symbols(_parts(leaf), symbols)
                _check_bound(leaf.free, (), "the axis {} is not bound")
            else:
                _require(leaf is None or isinstance(leaf, int | float | str), f"{leaf!r} is not an argument")

    with _inside("the inputs"):
        define(program.inputs)
    for number, step in enumerate(program.steps):
        with _inside(f"step {number}", step):
            if isinstance(step, Call):
                use(step.operands)
                define(step.result)
            else:
                _check_symbols(_check_definition(step), symbols)
                use(step.reads)
                define(step.tensor)
    with _inside("the outputs"):
        use(program.outputs)
    for target, source in program.updates:
        with _inside(f"the update of {target.name}"):
            use(source)
            _require(target in program.inputs, f"{target.name} is not an input")
            layouts = {(tensor.dtype, tensor.shape, tensor.strides) for tensor in (target, source)}
            _require(len(layouts) == 1, f"{source.name} has another type, shape or strides")


def _verify_kernel(kernel: Kernel) -> None:
    with _inside("the kernel"):
        _require(kernel.definitions, "there is no definition")
    written = kernel.writes
    named: dict[str, Tensor] = {}
    for number, step in enumerate(kernel.definitions):
        with _inside(f"definition {number}", step):
            _check_definition(step)
            _check_bound(step.axes, kernel.axes, "the first definition lacks the axis {}")
            _require(step.tensor not in written[:number], f"{step.tensor.name} is defined twice")
            for tensor in (*step.reads, step.tensor):
                first = named.setdefault(tensor.name, tensor)
                _require(first is tensor, f"two tensors are named {tensor.name}")
            for load in step.loads:
                # An update in place may read the old value of the very element that it is about to write.
                writers = (d for d in kernel.definitions if d.tensor is load.tensor and d is not step)
                same_element = all(load.indices == writer.indices for writer in writers)
                _require(same_element, f"{load.tensor.name} is read too early")


class _TileVerifier:
    def __init__(self, program: TileProgram) -> None:
        self.program = program
        self.tensors = {*program.tensors, *program.scratch, *dict(program.views)}

    def verify(self) -> None:
        program = self.program
        with _inside(f"the header of {program.name}"):
            declared = (*program.tensors, *program.scratch, *program.symbols, *program.grid)
            _require(len(set(declared)) == len(declared), "something is declared twice")
            for tensor in (*program.tensors, *program.scratch):
                _require(len(tensor.shape) == 1, f"{tensor.name} is not flat")
            for tensor in program.scratch:
                _require(isinstance(tensor.shape[0], int), f"the scratch {tensor.name} has no constant size")
            for view, base in program.views:
                _require(base in program.tensors, f"{view.name} is a view of no parameter")
            _require(not tile.lanes_of(*program.grid), "the grid has a lane")
            self.expressions([axis.extent for axis in program.grid], (), set())
        self.block(program.body, set(program.grid))

    def block(self, body: Iterable[tile.Statement], outer: set[Any]) -> None:
        scope = set(outer)  # the axes of enclosing loops, and the variables that have a value
        for statement in body:
            with _inside(f"a statement of {self.program.name}", statement):
                self.statement(statement, scope)
            if isinstance(statement, tile.For):
                self.block(statement.body, scope | {statement.axis})
            elif isinstance(statement, tile.If):
                self.block(statement.body, scope)

    def statement(self, statement: tile.Statement, scope: set[Any]) -> None:
        match statement:
            case tile.Assign(var, value):
                check_node(var)
                self.expressions([*var.lanes, value], var.lanes, scope, whole=value)
                _require(
                    value.dtype is var.dtype, f"{var.name} holds {var.dtype.name}, not {value.dtype.name}"
                )
                scope.add(var)
            case tile.Store(lanes, writes):
                _check_lanes(lanes, "a store")
                self.expressions(tile.operands(statement), lanes, scope)
                for write in writes:
                    check_write(write.tensor, [write.offset], write.value, write.guard, write.combine)
            case tile.Prefetch(tensor, offset):
                self.expressions([tensor, offset], tile.lanes_of(offset), scope)
            case tile.For(axis, _, unroll):
                _require(not isinstance(axis, Lane), f"a loop can't run over the lane {axis.name}")
                _require(axis not in scope, f"an outer loop already runs over {axis.name}")
                _require(unroll > 0, "a loop must be unrolled at least once")
                self.expressions([axis.extent], (), scope)
            case tile.If(condition):
                self.expressions([condition], (), scope)
                _check_bool(condition, "a condition")

    def expressions(
        self, roots: Sequence[Any], lanes: Iterable[Lane], scope: set[Any], whole: Any = None
    ) -> None:
        nodes = _parts(*roots)
        _check_symbols(nodes, self.program.symbols)
        _check_bound(free_axes(*roots), scope.union(lanes), "the axis {} is not bound")
        _check_bound((n for n in nodes if isinstance(n, Tensor)), self.tensors, "{} is not a parameter")
        _check_bound((n for n in nodes if isinstance(n, Var)), scope, "{} is used before it is assigned")
        for node in nodes:
            _require(not isinstance(node, Reduce), "a tile program has folds, not reductions")
            _require(not isinstance(node, Scan) or isinstance(node.axis, Lane), "a scan runs along a lane")
            is_recurrent = isinstance(node, Previous) or (isinstance(node, Scan) and node.kind == RECURRENCE)
            _require(not is_recurrent, "a tile program carries a recurrence in a variable")
            if isinstance(node, Fold | Dot):
                _require(node is whole, "a fold or a dot must be the whole value")
