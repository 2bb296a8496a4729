"""Translates the indices and the values of a tile program."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.errors import BAD_INDEX, ZERO_DIVISOR
from tilewright.ir.expr import (
    TRUE,
    Apply,
    Const,
    Expr,
    IndexValue,
    Indirect,
    Load,
    NonNegative,
    Tensor,
    at_least,
)
from tilewright.ir.index import (
    Axis,
    Div,
    Idx,
    Max,
    Min,
    Mod,
    Polynomial,
    Term,
    bounds,
    nonnegative,
    product,
    terms,
    total,
)
from tilewright.ir.node import free_axes, walk
from tilewright.ir.tile import Lane
from tilewright.triton.code import Value
from tilewright.triton.operations import Operations, fits_i32

STATUS = "status_ptr"


def index_type(index: Idx) -> DType:
    return DType.i32 if fits_i32(*bounds(index)) else DType.i64


class Expressions:
    """An index is 32 bits wide until its bounds no longer prove that it fits."""

    def __init__(self, code: Operations) -> None:
        self.code = code
        self.bound: dict[Any, Value] = {}  # tensors, symbols, variables and the axes of loops
        self.done: dict[Any, Value] = {}  # for the current statement
        self.unsynced: set[Tensor] = set()  # written since the last barrier
        self.status = code.name(STATUS, None)

    def value(self, root: Any) -> Value:
        if isinstance(root, int):
            return self.code.constant(root, index_type(root))
        for node in walk(
            root, enter=lambda node: node not in self.done and not isinstance(node, Tensor | Axis)
        ):
            if node not in self.done:
                self.done[node] = self.bound.get(node) or self.translate(node)
        return self.done[root]

    def translate(self, node: Any) -> Value:
        code = self.code
        match node:
            case Lane(name, _, width):
                if width == 1:
                    return code.full(0, DType.i32)
                return code.make(f"tl.arange(0, {width})", [], DType.i32, (node,), hint=name, named=True)
            case Polynomial():
                return self.polynomial(node)
            case Div() | Mod():
                return self.floor_division(node)
            case Min(left, right) | Max(left, right):
                one, other = self.value(left), self.value(right)
                function = "tl.minimum" if isinstance(node, Min) else "tl.maximum"
                return code.call(function, [one, other], _wider(one, other), hint="limit")
            case Indirect(value, size):
                position = self.value(value)
                inside = code.apply("and", code.apply("le", 0, position), self.compare(position, "<", size))
                inside.hint = "in_range"
                self.report(code.apply("not", inside), node, BAD_INDEX)
                return code.cast(code.apply("where", inside, position, 0, hint="position"), index_type(node))
            case Const(number, dtype):
                return code.constant(number, dtype)
            case IndexValue(index):
                return code.cast(self.value(index), DType.i64)
            case NonNegative(index):
                above = total(product(term) * factor for term, factor in terms(index) if factor > 0)
                if isinstance(above, int):
                    return self.compare(self.value(above - index), "<=", above)
                return self.compare(self.value(above), ">=", above - index)
            case Load(tensor, (offset,), guard):
                return self.load(tensor, *self.access(tensor, offset, guard, node.free))
            case Apply():
                return self.apply(node)
        raise TypeError(f"a {type(node).__name__} has no value here")

    def apply(self, node: Apply) -> Value:
        code, args = self.code, [self.value(arg) for arg in node.args]
        if node.op in ("cast", "bitcast"):
            return (code.cast if node.op == "cast" else code.bitcast)(args[0], node.dtype)
        if node.op == "after":
            return args[0]
        if node.op in ("quot", "rem") and node.dtype.is_integer and not code.constants.get(args[1]):
            self.report(code.apply("eq", args[1], 0), node, ZERO_DIVISOR)
        return code.apply(node.op, *args)

    def compare(self, left: Value, sign: str, right: Idx, hint: str = "mask") -> Value:
        limit = self.value(right)
        return self.code.infix(self.code.tile(left), sign, limit, DType.bool, hint=hint)

    def arithmetic(self, left: Value, sign: str, right: Value, result: Idx) -> Value:
        if _wider(left, right) is DType.i32 and index_type(result) is DType.i64:
            if left.is_literal:
                right = self.code.cast(right, DType.i64)
            else:
                left = self.code.cast(left, DType.i64)
        return self.code.infix(left, sign, right, _wider(left, right), hint="index", cheap=True)

    def term(self, term: Term, factor: int) -> Value:
        factors: list[Idx] = sorted(term, key=lambda atom: len(self.value(atom).lanes))
        if factor != 1 or not term:
            factors.insert(0, factor)
        value = self.value(factors[0])
        for count, index in enumerate(factors[1:], 2):
            value = self.arithmetic(value, "*", self.value(index), product(factors[:count]))
        return value

    def ordered_terms(self, index: Idx) -> list[tuple[Term, int]]:
        """What changes least comes first, so that the start of a sum can leave a loop."""

        def key(part: tuple[Term, int]) -> tuple[Any, ...]:
            values = [self.value(atom) for atom in part[0]]
            depth = max((value.block.depth for value in values), default=0)
            lanes = self.code.dims(*(value.lanes for value in values))
            return depth, [self.code.rank[lane] for lane in lanes], part[1] < 0, not values

        return sorted(terms(index), key=key)

    def polynomial(self, index: Polynomial) -> Value:
        (term, factor), *rest = self.ordered_terms(index)
        value, so_far = self.term(term, factor), product(term) * factor
        for term, factor in rest:
            so_far += product(term) * factor
            value = self.arithmetic(value, "+" if factor > 0 else "-", self.term(term, abs(factor)), so_far)
        return value

    def floor_division(self, node: Div | Mod) -> Value:
        code, left, right = self.code, self.value(node.left), self.value(node.right)
        sign = "//" if isinstance(node, Div) else "%"
        truncated = self.arithmetic(left, sign, right, 0)
        if nonnegative(node.left):
            return truncated
        # Triton rounds toward zero.
        remainder = self.arithmetic(left, "%", right, 0)
        floored = self.arithmetic(truncated, *(("-", self.value(1)) if sign == "//" else ("+", right)), 0)
        return code.apply("where", self.compare(remainder, "<", 0), floored, truncated, hint="index")

    def validity(self, axes: Iterable[Axis]) -> list[Value]:
        """A mask for each lane that may have invalid positions."""
        masks = []
        for lane in sorted((axis for axis in axes if isinstance(axis, Lane)), key=self.code.rank.__getitem__):
            extent = lane.extent
            if isinstance(extent, Min) and lane.width in (extent.left, extent.right):
                extent = extent.right if extent.left == lane.width else extent.left
            if not nonnegative(extent - lane.width):
                masks.append(self.compare(self.value(lane), "<", extent, f"{lane.name}_mask"))
                masks[-1].named = True
        return masks

    def all_of(self, masks: Sequence[Value]) -> Value | None:
        result = None
        for mask in sorted(masks, key=lambda mask: mask.block.depth):
            result = mask if result is None else self.code.apply("and", result, mask, hint="mask")
        return result

    def report(self, failed: Value, node: Any, status: int) -> None:
        mask = self.all_of([*self.validity(node.free), failed])
        assert mask is not None
        text = f"{self.code.helper('report')}({{}}, {{}}, {status})"
        self.code.pointwise(text, [self.status, mask], None, touches_memory=True, is_statement=True)

    def access(
        self, tensor: Tensor, offset: Idx, guard: Expr, axes: Iterable[Axis]
    ) -> tuple[Value, Value | None]:
        """Pointers with a dimension for each lane among `axes`, and their mask."""
        pointers = self.bound[tensor]
        for term, factor in self.ordered_terms(offset):
            sign, step = "+" if factor > 0 else "-", self.term(term, abs(factor))
            pointers = self.code.infix(pointers, sign, step, None, hint=f"{tensor.name}_ptrs")
        # A bad index counts as 0, which is still outside a dimension of size 0.
        checked = (node for node in walk(offset, enter=_is_arithmetic) if isinstance(node, Indirect))
        guards = [guard, *(at_least(node.size, 1) for node in checked)]
        masks = [*self.validity(axes), *(self.value(g) for g in guards if g is not TRUE)]
        return self.code.broadcast(pointers, self.code.dims(axes)), self.all_of(masks)

    def synchronise(self, read: Iterable[Tensor]) -> None:
        """One thread of a block may have written what another is about to read."""
        if not self.unsynced.isdisjoint(read):
            self.code.statement("tl.debug_barrier()")
            self.unsynced.clear()

    def load(self, tensor: Tensor, pointers: Value, mask: Value | None) -> Value:
        self.synchronise([tensor])
        text, args = (
            ("tl.load({}, mask={}, other=0)", [pointers, mask]) if mask else ("tl.load({})", [pointers])
        )
        return self.code.pointwise(
            text, args, tensor.dtype, touches_memory=True, hint=tensor.name, named=True
        )

    def padded(self, node: Expr, lanes: Sequence[Lane], fill: Any) -> Value:
        """The value with a dimension for each of `lanes`, and `fill` at their invalid positions."""
        code, value, source = self.code, self.value(node), node
        while isinstance(source, Apply) and source.op == "cast":
            source = source.args[0]
        zeroed = free_axes(source) if isinstance(source, Load) and fill == 0 else ()
        mask = self.all_of(self.validity(lane for lane in lanes if lane not in zeroed))
        if mask is not None:
            value = code.apply("where", mask, value, fill, hint="padded")
        return code.tile(value, code.dims(value.lanes, lanes))


def _wider(one: Value, other: Value) -> DType:
    return DType.i64 if DType.i64 in (one.dtype, other.dtype) else DType.i32


def _is_arithmetic(node: Any) -> bool:
    return not isinstance(node, Indirect | Axis)
