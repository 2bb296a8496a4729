"""The text form of the IR, which `parser.parse` reads back to equal nodes."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.ir import syntax, tile
from tilewright.ir.dtypes import DType, Scalar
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
)
from tilewright.ir.index import (
    Axis,
    Div,
    Idx,
    Max,
    Min,
    Mod,
    Polynomial,
    Symbol,
    Term,
    contiguous_strides,
    terms,
)
from tilewright.ir.node import Node, walk
from tilewright.ir.program import Argument, Call, Definition, Kernel, Opaque, Origin, Program, View, leaves
from tilewright.ir.syntax import ATOM, COMPARISON, PRODUCT, SUM, UNARY, quote
from tilewright.ir.tile import Dot, Fold, Lane, TileProgram, Var

# A text gets a name if it is used twice and not trivial, or if it is long. That keeps the whole linear in
# the number of nodes, and the nesting shallow.
_TRIVIAL, _LONG = 20, 120

Text = tuple[str, int]  # and how tightly it binds


def to_text(
    item: Program | Kernel | TileProgram | Definition | Call | tile.Statement | Node | int,
    *,
    origins: bool = False,
) -> str:
    """A whole file for a program, a kernel or a tile program; for a part of one, a fragment for messages."""
    if isinstance(item, Program):
        return _Printer(origins).program(item)
    if isinstance(item, Kernel):
        return _Printer(origins).kernel(item)
    if isinstance(item, TileProgram):
        return _Printer(origins).tiles(item)
    return _Printer(origins, declares=False).fragment(item)


class _Expressions:
    """Gives nodes their text, and writes the declarations and `let` lines that the text relies on."""

    def __init__(self, declares: bool) -> None:
        self.declares = declares
        self.symbols: list[str] = []
        self.lines: list[str] = []
        self.indent = ""
        self.labels: dict[Any, str] = {}
        self.taken: set[str] = set()
        self.texts: dict[Any, Text] = {}
        self.uses: Counter[Any] = Counter()
        self.lets = 0

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        self.indent += "  "
        yield
        self.indent = self.indent[:-2]
        self.line("}")

    def claim(self, name: str) -> str:
        label, copy = quote(name), 1
        while label in self.taken:
            copy += 1
            label = f"{quote(name)}'{copy}"
        self.taken.add(label)
        return label

    def label(self, node: Any) -> str:
        if node not in self.labels:
            self.labels[node] = self.claim(node.name)
        return self.labels[node]

    def count(self, *roots: Any) -> None:
        """Note how often each node is used by what is about to be printed."""
        self.uses = Counter(roots)
        for node in walk(*roots, enter=lambda node: not isinstance(node, Tensor)):
            if not isinstance(node, Tensor):
                self.uses.update(node.children())

    def show(self, root: Any) -> str:
        if isinstance(root, int):
            return str(root)
        texts = self.texts
        for node in walk(root, enter=lambda node: node not in texts and node not in self.labels):
            if node not in texts:
                texts[node] = self.abbreviate(node, self.render(node), is_root=node is root)
        return texts[root][0]

    def show_all(self, roots: Iterable[Any]) -> str:
        return ", ".join([self.show(root) for root in roots])

    def abbreviate(self, node: Node, text: Text, is_root: bool) -> Text:
        limit = _TRIVIAL if self.uses[node] > 1 else math.inf if is_root else _LONG
        if len(text[0]) <= limit or node in self.labels or isinstance(node, Const):
            return text
        label = self.claim(f"t{self.lets}")
        self.lets += 1
        self.line(f"let {label} = {text[0]}")
        return label, ATOM

    def operand(self, node: Any, level: int = 0) -> str:
        """The text of a child that is already rendered, in brackets if it binds less tightly than `level`."""
        text, binding = _signed(str(node)) if isinstance(node, int) else self.texts[node]
        return text if binding >= level else f"({text})"

    def operands(self, nodes: Iterable[Any]) -> str:
        return ", ".join([self.operand(node) for node in nodes])

    def binders(self, axes: Iterable[Axis]) -> str:
        return ", ".join(
            [self.show(a) if isinstance(a, Lane) else f"{self.show(a)} < {self.show(a.extent)}" for a in axes]
        )

    def typed(self, value: Tensor | Opaque) -> str:
        """The declaration of a tensor or an opaque value."""
        if isinstance(value, Opaque):
            return f"{self.label(value)}: opaque"
        layout = f"{value.dtype.name}[{self.show_all(value.shape)}]"
        if value.strides != contiguous_strides(value.shape):
            layout += f" strides [{self.show_all(value.strides)}]"
        return f"{self.label(value)}: {layout}"

    def declare(self, node: Any) -> None:
        label = self.label(node)
        if not self.declares:
            return
        match node:
            case Symbol(_, low, high, hint):
                span = f"[{'-inf' if low is None else low}, {'inf' if high is None else high}]"
                self.symbols.append(f"symbol {label} in {span} hint {hint}")
            case Lane(_, extent, width, vector):
                self.line(f"lane {label} < {self.operand(extent)} width {width}{' vector' * vector}")
            case Var(_, dtype, lanes):
                self.line(f"var {label}: {dtype.name}[{self.operands(lanes)}]")
            case Tensor() | Opaque():
                self.line(f"extern {self.typed(node)}")

    def name(self, node: Any) -> str:
        if node not in self.labels:
            self.declare(node)
        return self.labels[node]

    def render(self, node: Node) -> Text:
        match node:
            case Apply():
                return self.apply(node)
            case Axis() | Symbol() | Tensor() | Var():
                return self.name(node), ATOM
            case Load(tensor, indices, guard):
                when = "" if guard is TRUE else f" when {self.operand(guard)}"
                return f"{self.operand(tensor)}[{self.operands(indices)}{when}]", ATOM
            case Const(value, dtype):
                literal = literal_text(value, dtype)
                return literal if dtype is DType.bool else f"{dtype.name}({literal})", ATOM
            case Polynomial():
                return self.polynomial(node.terms), SUM
            case Div(left, right) | Mod(left, right):
                sign = "//" if isinstance(node, Div) else "%"
                return f"{self.operand(left, PRODUCT)} {sign} {self.operand(right, ATOM)}", PRODUCT
            case Min() | Max() | Indirect():
                return f"{type(node).__name__.lower()}({self.operands(node.children())})", ATOM
            case IndexValue(index):
                return f"i64({self.operand(index)})", ATOM
            case NonNegative(index):
                return self.comparison(index), COMPARISON
            case Reduce(kind, axes, args):
                return f"{kind}({self.binders(axes)}: {self.operands(args)})", ATOM
            case Scan(kind, axis, value):
                return f"{syntax.SCANS.get(kind, kind)}({self.operand(axis)}: {self.operand(value)})", ATOM
            case Previous(axis, dtype):
                return f"previous_{dtype.name}({self.operand(axis)})", ATOM
            case Fold(op, lanes, value, start):
                function = syntax.TILE_FOLDS.get(op, op)
                return f"{function}({self.operands(lanes)}: {self.operands((value, start))})", ATOM
            case Dot(lanes, left, right, start):
                return f"dot({self.operands(lanes)}: {self.operands((left, right, start))})", ATOM
        raise TypeError(f"a {type(node).__name__} has no text form")

    def apply(self, node: Apply) -> Text:
        op, args = node.op, node.args
        if op == "cast":
            return f"{node.dtype.name}({self.operands(args)})", ATOM
        if op == "bitcast":
            return f"bitcast_{node.dtype.name}({self.operands(args)})", ATOM
        # A constant needs no type beside an operand that has the same one.
        peers = () if op == "after" else args[op == "where" :]
        implied = next((arg.dtype for arg in peers if not isinstance(arg, Const)), None)

        def operand(arg: Expr, level: int = 0) -> str:
            if isinstance(arg, Const) and arg.dtype is implied:
                return literal_text(arg.value, arg.dtype)
            return self.operand(arg, level)

        if op in syntax.INFIX and len(args) == 2:
            sign, level = syntax.INFIX[op]
            left = operand(args[0], level + (level == COMPARISON))
            return f"{left} {sign} {operand(args[1], level + 1)}", level
        if op in syntax.PREFIX and len(args) == 1:
            return syntax.PREFIX[op] + operand(args[0], ATOM), UNARY
        return f"{op}({', '.join(map(operand, args))})", ATOM

    def polynomial(self, parts: Sequence[tuple[Term, int]]) -> str:
        pieces: list[str] = []
        for term, factor in sorted(parts, key=lambda part: part[1] < 0):
            scale = [str(abs(factor))] if abs(factor) != 1 or not term else []
            alone = len(term) == 1 and not scale and (factor > 0 or bool(pieces))
            text = " * ".join(scale + [self.operand(atom, PRODUCT if alone else ATOM) for atom in term])
            signs = (" + ", " - ") if pieces else ("", "-")
            pieces.append(signs[factor < 0] + text)
        return "".join(pieces) or "0"

    def comparison(self, index: Idx) -> str:
        if self.operand(index) in self.taken:
            return f"{self.operand(index)} >= 0"
        above = [(term, factor) for term, factor in terms(index) if factor > 0]
        below = [(term, -factor) for term, factor in terms(index) if factor < 0]
        if any(term for term, _ in above):
            return f"{self.polynomial(above)} >= {self.polynomial(below)}"
        return f"{self.polynomial(below)} <= {self.polynomial(above)}"


class _Printer(_Expressions):
    def __init__(self, origins: bool, declares: bool = True) -> None:
        super().__init__(declares)
        self.origins = origins

    def file(self, form: str) -> str:
        return "\n".join([f"tilewright {syntax.VERSION} {form}", *self.symbols, *self.lines, ""])

    def program(self, program: Program) -> str:
        for value in program.inputs:
            with self.scope():
                self.count(*_sizes(value))
                self.line(f"input {self.name(value) if isinstance(value, Symbol) else self.typed(value)}")
        for step in program.steps:
            with self.scope():
                self.step(step)
        for target, source in program.updates:
            self.line(f"update {self.show(target)} = {self.show(source)}")
        self.count(*_sizes(program.outputs))
        self.line(f"return {', '.join(map(self.argument, program.outputs))}".rstrip())
        return self.file("program")

    def kernel(self, kernel: Kernel) -> str:
        tensors = (*kernel.reads, *kernel.writes)
        self.count(*_sizes(tensors), *kernel.roots)
        for tensor in kernel.reads:
            self.show(tensor)
        for definition in kernel.definitions:
            self.definition(definition)
        return self.file("kernel")

    def tiles(self, program: TileProgram) -> str:
        operands = [node for each in tile.statements(program.body) for node in tile.operands(each)]
        self.count(*_sizes((*program.tensors, *dict(program.views))), *program.grid, *operands)
        for tensor in program.tensors:
            self.line(f"parameter {self.typed(tensor)}")
        for symbol in program.symbols:
            self.line(f"parameter {self.name(symbol)}")
        for tensor in program.scratch:
            self.line(f"scratch {self.typed(tensor)}")
        for view, base in program.views:
            self.line(f"words {self.typed(view)} = {self.name(base)}")
        with self.block(f"grid {self.binders(program.grid)}".rstrip()):
            self.statements(program.body)
        return self.file(f"tiles {quote(program.name)}")

    def fragment(self, item: Any) -> str:
        if isinstance(item, Definition | Call):
            self.step(item)
        elif isinstance(item, Node | int):
            self.count(item)
            self.line(self.show(item))
            return "; ".join(self.lines)
        else:
            self.count(*(node for each in tile.statements([item]) for node in tile.operands(each)))
            self.statements([item])
        return "\n".join(self.lines)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The names of axes and lets last for one step of a program."""
        yield
        for node, (text, _) in self.texts.items():
            if not isinstance(node, Tensor | Symbol) and text in self.taken:
                self.taken.remove(text)
                self.labels.pop(node, None)
        self.texts.clear()
        self.lets = 0

    def step(self, step: Definition | Call) -> None:
        if isinstance(step, Definition):
            self.count(*_sizes(step.tensor), *step.roots)
            self.definition(step)
        else:
            self.count(*_sizes((*step.operands, step.result)))
            self.call(step)

    def provenance(self, origins: Iterable[Origin]) -> None:
        for origin in origins if self.origins else ():
            fields = (origin.op, origin.file, origin.line, origin.code, origin.module)
            self.line("origin " + " ".join(map(json.dumps, fields)))

    def definition(self, step: Definition) -> None:
        for tensor in step.reads:
            self.show(tensor)
        header = f"def {self.typed(step.tensor)}"
        if step.base is not None:
            header += f" from {self.show(step.base)}"
        if step.axes:
            header += f" for {self.binders(step.axes)}"
        self.provenance(step.origins)
        with self.block(header):
            self.write(step.tensor, step.indices, step.value, step.combine, False, step.guard)

    def write(
        self, tensor: Tensor, at: Iterable[Idx], value: Expr, combine: str | None, atomic: bool, guard: Expr
    ) -> None:
        text = f"{self.show(tensor)}[{self.show_all(at)}] = {self.show(value)}"
        text += (f" combine {combine}" if combine else "") + " atomic" * atomic
        self.line(text if guard is TRUE else f"{text} when {self.show(guard)}")

    def call(self, call: Call) -> None:
        arguments = [self.argument(argument) for argument in call.args]
        arguments += [f"{quote(key)}={self.argument(value)}" for key, value in call.kwargs]
        invocation = f"{self.argument(call.target)}({', '.join(arguments)})"
        if isinstance(call.result, tuple):
            result = f"[{', '.join(map(self.typed, call.result))}]"
        else:
            result = self.typed(call.result)
        self.provenance(call.origins)
        self.line(f"call {result} = {invocation}")

    def argument(self, argument: Argument) -> str:
        match argument:
            case tuple():
                return f"[{', '.join(map(self.argument, argument))}]"
            case View(tensor, shape, strides, offset):
                layout = f"[{self.show_all(shape)}], [{self.show_all(strides)}], {self.show(offset)}"
                return f"view({self.show(tensor)}, {layout})"
            case Opaque():
                return self.name(argument)
            case str():
                return json.dumps(argument)
            case None | bool() | float():
                return repr(argument).lower()
        return self.show(argument)

    def statements(self, body: Iterable[tile.Statement]) -> None:
        for statement in body:
            match statement:
                case tile.Assign(var, value):
                    self.line(f"{self.show(var)} = {self.show(value)}")
                case tile.Store(lanes, writes):
                    with self.block(f"store {self.show_all(lanes)}".rstrip()):
                        for w in writes:
                            self.write(w.tensor, (w.offset,), w.value, w.combine, w.atomic, w.guard)
                case tile.Prefetch(tensor, offset):
                    self.line(f"prefetch {self.show(tensor)}[{self.show(offset)}]")
                case tile.For(axis, inner, unroll):
                    with self.block(f"for {self.binders([axis])}" + f" unroll {unroll}" * (unroll != 1)):
                        self.statements(inner)
                case tile.If(condition, inner):
                    with self.block(f"if {self.show(condition)}"):
                        self.statements(inner)


def _sizes(argument: Argument) -> Iterator[Any]:
    """The indices that the text of an argument or a declaration holds."""
    for leaf in leaves(argument):
        if isinstance(leaf, Tensor):
            yield from leaf.shape
        elif isinstance(leaf, View):
            yield from (*leaf.shape, *leaf.strides, leaf.offset)
        elif isinstance(leaf, Node):
            yield leaf


def _signed(text: str) -> Text:
    return text, UNARY if text.startswith("-") else ATOM


def literal_text(value: Scalar, dtype: DType) -> str:
    """The shortest of a few spellings that reads back as the same value of this type."""
    if dtype.is_float and dtype is not DType.f64 and math.isfinite(value):
        for digits in (3, 6, 7, 8):
            short = float(f"{value:.{digits}g}")
            if dtype.convert(short) == value:
                return repr(short)
    return repr(value).lower()
