"""Reads the text form. Nodes are built as written, with no simplification, so a round trip is exact."""

from __future__ import annotations

import functools
import json
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.ir import syntax, tile
from tilewright.ir.dtypes import DType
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
    const,
)
from tilewright.ir.index import Axis, Div, Idx, Index, Max, Min, Mod, Symbol, contiguous_strides, terms, total
from tilewright.ir.ops import ALL_OPS, COMBINERS
from tilewright.ir.program import Argument, Call, Definition, Kernel, Opaque, Origin, Program, View
from tilewright.ir.source import ParseError, decode, syntax_tree
from tilewright.ir.syntax import unquote
from tilewright.ir.tile import Dot, Fold, Lane, TileProgram, Var
from tilewright.ir.verifier import Malformed, check_node, check_write

__all__ = ["ParseError", "parse"]

# Each `let` could otherwise square the size of an index.
_MAX_TERMS, _MAX_DEGREE, _MAX_DIGITS = 4096, 64, 60

_INFIX = {sign: op for op, (sign, _) in syntax.INFIX.items()}
_PREFIX = {sign: op for op, sign in syntax.PREFIX.items()}
_SCANS = {name: kind for kind, name in syntax.SCANS.items()}
_TILE_FOLDS = {name: op for op, name in syntax.TILE_FOLDS.items()}
_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf, "nan": math.nan}


def parse(source: str | bytes) -> Program | Kernel | TileProgram:
    """The IR in a `.tile` text. Names, types and ranks are checked here, and the rest by `verifier.verify`."""
    text = decode(source)
    tree = syntax_tree(text)
    reader = _Reader()
    try:
        return getattr(reader, tree.data)(*tree.children)
    except Malformed as problem:
        raise ParseError(str(problem), text, reader.position) from None
    except RecursionError:
        raise ParseError("this is nested too deeply", text, reader.position) from None


def _is_index(item: Any) -> bool:
    return isinstance(item, Index) or type(item) is int


def _checked(node: Any) -> Any:
    check_node(node)
    _ = node.free, node.fingerprint  # cached now, while those of the children are, so neither recurses
    return node


def _value(item: Any, dtype: DType | None = None) -> Expr:
    """An expression; a bare number takes `dtype`."""
    if isinstance(item, Expr):
        return item
    if isinstance(item, bool):
        return Const(item, DType.bool)
    if isinstance(item, Index):
        raise Malformed("an index is not a value; write i64(...) around it")
    if not isinstance(item, int | float):
        raise Malformed("expected a value")
    if dtype is None:
        raise Malformed(f"the type of {item} is not known; write it as in f32({item})")
    if not dtype.is_float and not (isinstance(item, int) and dtype.lowest <= item <= dtype.highest):
        raise Malformed(f"{item} is not a value of type {dtype.name}")
    return const(item, dtype)


def _values(items: Sequence[Any]) -> tuple[Expr, ...]:
    dtype = next((item.dtype for item in items if isinstance(item, Expr)), None)
    return tuple(_value(item, dtype) for item in items)


def _apply(op: str, items: Sequence[Any]) -> Expr:
    if len(items) != ALL_OPS[op].arity:
        raise Malformed(f"{op} takes {ALL_OPS[op].arity} operands, not {len(items)}")
    args = (_value(items[0]), *_values(items[1:])) if op == "where" else _values(items)
    return _checked(Apply(op, args, DType.bool if ALL_OPS[op].compares else args[op == "where"].dtype))


def _multiply(left: Idx, right: Idx) -> Idx:
    if len(terms(left)) * len(terms(right)) <= _MAX_TERMS:
        result = left * right
        if all(len(term) <= _MAX_DEGREE and abs(factor) < 10**_MAX_DIGITS for term, factor in terms(result)):
            return result
    raise Malformed("this index is too large")


def _index_operator(sign: str, left: Idx, right: Idx) -> Any:
    if sign == "*":
        return _multiply(left, right)
    if sign in ("+", "-"):
        return left + right if sign == "+" else left - right
    if sign in ("//", "%"):
        node = _checked((Div if sign == "//" else Mod)(left, right))
        return node.apply(left, right) if isinstance(left, int) and isinstance(right, int) else node
    if sign in ("<", "<="):
        slack = right - left - int(sign == "<")
        return slack >= 0 if isinstance(slack, int) else NonNegative(slack)
    raise Malformed(f"{sign} is not an operator of indices; write i64(...) around them")


def _operator(sign: str, left: Any, right: Any) -> Any:
    if sign in (">", ">="):
        sign, left, right = sign.replace(">", "<"), right, left
    if _is_index(left) and _is_index(right):
        return _index_operator(sign, left, right)
    if sign not in _INFIX:
        raise Malformed(f"{sign} is an operator of indices; values have quot and rem")
    return _apply(_INFIX[sign], (left, right))


def _dtype(name: str) -> DType:
    if name not in DType.__members__:
        raise Malformed(f"{name} is not a type; the types are {', '.join(DType.__members__)}")
    return DType[name]


def _function(name: str, items: list[Any]) -> Any:
    match items:
        case [item] if name in DType.__members__:
            if type(item) in (int, float):
                return _value(item, DType[name])
            if isinstance(item, Index) and name == "i64":
                return IndexValue(item)
            operand = IndexValue(item) if isinstance(item, Index) else _value(item)
            return Apply("cast", (operand,), DType[name])
        case [item] if name.startswith("bitcast_"):
            return Apply("bitcast", (_value(item),), _dtype(name.removeprefix("bitcast_")))
        case [Axis() as axis] if name.startswith("previous_"):
            return Previous(axis, _dtype(name.removeprefix("previous_")))
        case [value, size] if name == "indirect" and _is_index(size):
            return Indirect(_value(value, DType.i64), size)
        case [left, right] if name in ("min", "max") and _is_index(left) and _is_index(right):
            return (Min if name == "min" else Max)(left, right)
    if name not in ALL_OPS or name in ("cast", "bitcast"):
        raise Malformed(f"there is no function {name} of these {len(items)} operands")
    return _apply(name, items)


def _reduction(name: str, axes: tuple[Any, ...], items: list[Any]) -> Expr:
    args = _values(items)
    if name in COMBINERS and args:
        return Reduce(name, axes, args)
    if name in _SCANS and len(axes) == len(args) == 1:
        return Scan(_SCANS[name], axes[0], args[0])
    if name in _TILE_FOLDS and len(args) == 2:
        return Fold(_TILE_FOLDS[name], axes, *args)
    if name == "dot" and len(args) == 3:
        return Dot(axes, *args)
    raise Malformed(f"there is no reduction {name} of {len(axes)} axes and {len(args)} operands")


class _Expressions:
    """Turns syntax trees into indices, values and arguments."""

    def __init__(self) -> None:
        self.position = 0  # of what is being read, for errors
        self.declared: dict[str, Any] = {}
        self.names: ChainMap[str, Any] = ChainMap({}, self.declared)  # axes and lets come first
        self.extents: dict[str, Any] = {}

    def at(self, token: Any) -> str:
        self.position = token.start_pos
        return token.value

    def integer(self, token: Any) -> int:
        if len(self.at(token)) > _MAX_DIGITS:
            raise Malformed("this number is too large")
        return int(token)

    def foresee(self, trees: Iterable[Any]) -> None:
        """Note the axes that some trees bind, since a `let` may use one ahead of its binder."""
        for tree in trees:
            for part in tree.iter_subtrees_topdown():
                if part.data in ("binder", "reduction"):
                    for binder in [part] if part.data == "binder" else part.children[1].children:
                        if self.is_binder(binder):
                            self.extents.setdefault(binder.children[0].children[0].value, binder.children[2])

    @staticmethod
    def is_binder(tree: Any) -> bool:
        parts = tree.children
        return tree.data in ("binder", "comparison") and parts[0].data == "name" and parts[1] == "<"

    @contextmanager
    def binding(self, binders: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
        axes, bound = [], {}
        for binder in binders:
            if self.is_binder(binder):
                label = self.at(binder.children[0].children[0])
                bound[label] = _checked(Axis(unquote(label), self.index(binder.children[2])))
                axes.append(bound[label])
            else:
                axes.append(self.expect(binder, Axis, "an axis with its extent, as in `k < 8`"))
        hidden = {label: self.names.maps[0][label] for label in bound if label in self.names.maps[0]}
        self.names.update(bound)
        yield tuple(axes)
        for label in bound:
            del self.names[label]
        self.names.update(hidden)

    def expect(self, tree: Any, kind: Any, wanted: str) -> Any:
        item = self.read(tree)
        if not isinstance(item, kind) or isinstance(item, bool):
            raise Malformed(f"expected {wanted}")
        return item

    def index(self, tree: Any) -> Idx:
        return self.expect(tree, int | Index, "an index; a value becomes one through indirect(value, size)")

    def indices(self, tree: Any) -> tuple[Idx, ...]:
        return tuple(map(self.index, tree.children))

    def guard(self, tree: Any) -> Expr:
        return TRUE if tree is None else _value(self.read(tree))

    def lookup(self, label: str) -> Any:
        if label in self.extents and label not in self.names.maps[0]:
            return _checked(Axis(unquote(label), self.index(self.extents[label])))
        if label not in self.names:
            raise Malformed(f"{label} is not defined")
        return self.names[label]

    def read(self, tree: Any) -> Any:
        match tree.data, tree.children:
            case "name", [token]:
                return self.lookup(self.at(token))
            case "string", [token]:
                return json.loads(self.at(token))
            case "literal", [token]:
                if token.type == "INT":
                    return self.integer(token)
                return _WORDS[token.value] if self.at(token) in _WORDS else float(token)
            case "list", [token, _]:
                self.at(token)
                raise Malformed("a list is only an argument of a call, or an output")
            case "load", [name, indices, guard]:
                node = Load(self.expect(name, Tensor, "a tensor"), self.indices(indices), self.guard(guard))
                self.at(name.children[0])
                return _checked(node)
            case "function", [token, operands]:
                items = [self.read(operand) for operand in operands.children]
                return _checked(_function(self.at(token), items))
            case "reduction", [token, binders, operands]:
                with self.binding(binders.children) as axes:
                    items = [self.read(operand) for operand in operands.children]
                return _checked(_reduction(self.at(token), axes, items))
            case "unary", [token, operand]:
                item = self.read(operand)
                if self.at(token) == "-" and (_is_index(item) or isinstance(item, float)):
                    return -item
                return _apply(_PREFIX[token.value], [item])
        return self.chain(tree)

    def chain(self, tree: Any) -> Any:
        """Operands between operators of one precedence."""
        result, *others = (self.read(operand) for operand in tree.children[::2])
        signed = list(zip(tree.children[1::2], others, strict=True))
        if tree.data == "sum" and all(map(_is_index, (result, *others))):
            return total([result, *(item if sign == "+" else -item for sign, item in signed)])
        for sign, item in signed:
            result = _operator(self.at(sign), result, item)
        return result

    def argument(self, tree: Any) -> Argument:
        match tree.data, tree.children:
            case "list", [_, items]:
                return tuple(map(self.argument, items.children))
            case "function", [token, items] if token == "view":
                parts = items.children
                if len(parts) != 4 or (parts[1].data, parts[2].data) != ("list", "list"):
                    self.at(token)
                    raise Malformed("expected view(tensor, [sizes], [strides], offset)")
                shape, strides = (self.indices(part.children[1]) for part in parts[1:3])
                return View(self.expect(parts[0], Tensor, "a tensor"), shape, strides, self.index(parts[3]))
        item = self.read(tree)
        if isinstance(item, Expr):
            raise Malformed("a value is not an argument; define a tensor that holds it")
        return item


class _Reader(_Expressions):
    """Builds the IR from a syntax tree, with one method for each rule of the grammar that is not an expression."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: list[Origin] = []

    def visit(self, tree: Any) -> Any:
        return getattr(self, tree.data)(*tree.children)

    def visit_all(self, trees: Iterable[Any]) -> tuple[Any, ...]:
        """The results of those that are more than declarations."""
        return tuple(result for result in map(self.visit, trees) if result is not None)

    def program(self, *items: Any) -> Program:
        found: dict[str, list[Any]] = {"input": [], "step": [], "update": []}
        for item in items[:-1]:
            self.foresee([item])
            result = self.visit(item)
            if result is not None:
                found.get(item.data, found["step"]).append(result)
                self.names.maps[0].clear()
                self.extents.clear()
        outputs = tuple(map(self.argument, items[-1].children))
        return Program(tuple(found["input"]), tuple(found["step"]), outputs, tuple(found["update"]))

    def kernel(self, *items: Any) -> Kernel:
        self.foresee(items)
        return Kernel(self.visit_all(items))

    def tiles(self, name: Any, *items: Any) -> TileProgram:
        self.foresee(items)
        *header, grid, body = items
        declared = [(item.data, self.visit(item)) for item in header]
        parameters = [value for kind, value in declared if kind == "parameter"]
        tensors = tuple(value for value in parameters if isinstance(value, Tensor))
        symbols = tuple(value for value in parameters if isinstance(value, Symbol))
        scratch = tuple(value for kind, value in declared if kind == "scratch")
        views = tuple(value for kind, value in declared if kind == "words")
        with self.binding(grid.children) as axes:
            return TileProgram(unquote(name.value), tensors, symbols, axes, self.visit(body), scratch, views)

    def declare(self, token: Any, kind: Any, *fields: Any) -> Any:
        label = self.at(token)
        value = kind(unquote(label), *fields)
        check_node(value)
        if self.declared.setdefault(label, value) != value:
            raise Malformed(f"{label} is already defined")
        return value

    def symbol(self, name: Any, low: Any, high: Any, hint: Any) -> None:
        limits = [self.expect(limit, int | float, "an integer, -inf or inf") for limit in (low, high)]
        ends = [None if limits[0] == -math.inf else limits[0], None if limits[1] == math.inf else limits[1]]
        if limits[0] > limits[1] or any(isinstance(end, float) for end in ends):
            raise Malformed("expected a range of integers, as in [2, inf]")
        self.declare(name, Symbol, *ends, self.expect(hint, int, "an integer"))

    def tensor(self, name: Any, dtype: Any, sizes: Any, steps: Any) -> Tensor:
        element, shape = _dtype(self.at(dtype)), self.indices(sizes)
        if len(shape) > _MAX_DEGREE:
            raise Malformed(f"a tensor has at most {_MAX_DEGREE} dimensions")
        if steps is None:
            functools.reduce(_multiply, (1, *shape[1:]))  # refuses strides too large to write out
        strides = self.indices(steps) if steps else contiguous_strides(shape)
        return self.declare(name, Tensor, element, shape, strides)

    def opaque(self, name: Any) -> Opaque:
        return self.declare(name, Opaque)

    def input(self, value: Any) -> Any:
        return self.expect(value, Symbol, "a symbol") if value.data == "name" else self.visit(value)

    parameter = input

    def scratch(self, value: Any) -> Tensor:
        return self.visit(value)

    def words(self, view: Any, base: Any) -> tuple[Tensor, Tensor]:
        return self.visit(view), self.expect(base, Tensor, "a tensor")

    def extern(self, value: Any) -> None:
        self.visit(value)

    def let(self, name: Any, value: Any) -> None:
        self.names[name.value] = self.read(value)

    def origin(self, op: Any, file: Any, line: Any, code: Any, module: Any) -> None:
        op, file, code, module = map(json.loads, (op, file, code, module))
        self.origins.append(Origin(op, file, self.integer(line), code, module))

    def take_origins(self) -> tuple[Origin, ...]:
        origins, self.origins = tuple(self.origins), []
        return origins

    def access(self, name: Any, at: Any, value: Any, combine: Any, guard: Any) -> tuple[Any, ...]:
        tensor = self.expect(name, Tensor, "a tensor")
        parts = self.indices(at), _value(self.read(value), tensor.dtype), self.guard(guard)
        self.at(name.children[0])
        op = combine and combine.value
        check_write(tensor, *parts, op)
        return (tensor, *parts, op)

    def definition(self, declared: Any, base: Any, binders: Any, *body: Any) -> Definition:
        start = base and self.expect(base, Tensor, "a tensor")
        tensor = self.visit(declared)
        name, at, written, op, atomic, when = body[-1].children
        with self.binding(binders.children if binders else ()) as axes:
            self.visit_all(body[:-1])
            target, indices, value, guard, combine = self.access(name, at, written, op, when)
        if target is not tensor or atomic:
            raise Malformed(f"expected a write to {tensor.name}, without `atomic`")
        return Definition(tensor, axes, indices, value, start, combine, guard, self.take_origins())

    def call(self, result: Any, target: Any, arguments: Any) -> Call:
        function = self.expect(target, str | Opaque, "the name of an op, or an opaque value")
        args = tuple(self.argument(a) for a in arguments.children if a.data != "keyword")
        kwargs = self.visit_all(a for a in arguments.children if a.data == "keyword")
        return Call(function, args, kwargs, self.visit(result), self.take_origins())

    def keyword(self, name: Any, value: Any) -> tuple[str, Argument]:
        return unquote(name.value), self.argument(value)

    def results(self, *values: Any) -> tuple[Any, ...]:
        return self.visit_all(values)

    def update(self, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(self.expect(tensor, Tensor, "a tensor") for tensor in tensors)

    def block(self, *statements: Any) -> tuple[tile.Statement, ...]:
        return self.visit_all(statements)

    def lanes(self, tree: Any) -> tuple[Lane, ...]:
        return tuple(self.expect(lane, Lane, "a lane") for lane in tree.children)

    def lane(self, name: Any, extent: Any, width: Any, vector: Any) -> None:
        self.declare(name, Lane, self.index(extent), self.integer(width), vector is not None)

    def var(self, name: Any, dtype: Any, lanes: Any) -> None:
        self.declare(name, Var, _dtype(self.at(dtype)), self.lanes(lanes))

    def assign(self, name: Any, value: Any) -> tile.Assign:
        var = self.expect(name, Var, "a variable")
        return tile.Assign(var, _value(self.read(value), var.dtype))

    def store(self, lanes: Any, *writes: Any) -> tile.Store:
        return tile.Store(self.lanes(lanes), self.visit_all(writes))

    def write(self, name: Any, at: Any, value: Any, combine: Any, atomic: Any, guard: Any) -> tile.Write:
        tensor, indices, *rest = self.access(name, at, value, combine, guard)
        if len(indices) != 1:
            raise Malformed(f"{tensor.name} is not flat")
        return tile.Write(tensor, indices[0], rest[0], rest[1], rest[2], atomic is not None)

    def prefetch(self, name: Any, offset: Any) -> tile.Prefetch:
        return tile.Prefetch(self.expect(name, Tensor, "a tensor"), self.index(offset))

    def loop(self, binder: Any, unroll: Any, body: Any) -> tile.For:
        with self.binding([binder]) as (axis,):
            return tile.For(axis, self.visit(body), self.integer(unroll) if unroll else 1)

    def branch(self, condition: Any, body: Any) -> tile.If:
        return tile.If(self.guard(condition), self.visit(body))
