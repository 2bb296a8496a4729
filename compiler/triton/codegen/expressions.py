"""Translates the indices and the values of a tile program."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tilewright.ir.dtypes import DType, Scalar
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
    Scan,
    Tensor,
    as_index,
    at_least,
)
from tilewright.ir.index import (
    Axis,
    BlockCount,
    Div,
    Idx,
    Max,
    Min,
    Mod,
    Polynomial,
    Scale,
    Term,
    bounds,
    ceil_div,
    minimum,
    nonnegative,
    product,
    terms,
    total,
    within,
)
from tilewright.ir.node import free_axes, rewriter, walk
from tilewright.ir.ops import FOLDS, WORD_OPS
from tilewright.ir.packed_ops import definition_of
from tilewright.ir.tile import Lane, Var, lane_spanning, lanes_of
from tilewright.passes.analysis.casts import without_casts
from tilewright.passes.gpu.attention_loops import uncut
from tilewright.passes.gpu.mma import as_plain_load
from tilewright.triton.codegen.code import ATOM, PRODUCT, Value, block_text, has_dimension, shape, shape_of
from tilewright.triton.codegen.operations import SHIFTS, Operations, fits_i32
from tilewright.triton.codegen.settings import Settings

FAULTS = {BAD_INDEX: "index out of range", ZERO_DIVISOR: "integer division by zero"}


def index_type(index: Idx) -> DType:
    return DType.i32 if fits_i32(*bounds(index)) else DType.i64


class Expressions:
    """Translates expressions. An index is 32 bits wide until its bounds no longer prove that it fits."""

    def __init__(self, code: Operations, settings: Settings) -> None:
        self.code, self.settings = code, settings
        self.bound: dict[Any, Value] = {}  # tensors, symbols, variables and the axes of loops
        self.done: dict[Any, Value] = {}  # for the current statement
        self.unsynced: set[Tensor] = set()  # written since the last barrier
        self.loaded: dict[Var, Load] = {}  # the variables that only ever hold one load

    def value(self, root: Any) -> Value:
        if isinstance(root, int):
            return self.code.constant(root, index_type(root))
        for node in walk(root, enter=lambda x: x not in self.done and not isinstance(x, Tensor | Axis)):
            if node not in self.done:
                self.done[node] = self.bound.get(node) or self.translate(node)
        return self.done[root]

    def translate(self, node: Any) -> Value:
        code = self.code
        match node:
            case Lane(name, _, width):
                if not has_dimension(node):
                    return code.full(0, DType.i32)
                text = f"tl.arange(0, {block_text(node.span) or width})"
                return code.make(text, [], DType.i32, (node,), hint=name, named=True)
            case Scale() | Polynomial() if block := block_text(node):
                return code.literal(block, DType.i32, ATOM if block.isidentifier() else PRODUCT)
            case BlockCount(extent, size):
                if isinstance(extent, int) and fits_i32(0, 2 * extent):
                    return code.literal(f"tl.cdiv({extent}, {block_text(size)})", DType.i32)
                wide = code.cast(self.value(extent), index_type(extent + size))
                return code.call("tl.cdiv", [wide, self.value(size)], wide.dtype, hint="blocks")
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
                if _is_clamped(value, size):
                    return code.cast(position, index_type(node))
                inside = code.apply("and", code.apply("le", 0, position), self.compare(position, "<", size))
                inside.hint = "in_range"
                self.require(inside, node, BAD_INDEX)
                return code.cast(code.apply("where", inside, position, 0, hint="position"), index_type(node))
            case Const(number, dtype):
                return code.constant(number, dtype)
            case IndexValue(index):
                return code.cast(self.value(index), DType.i64)
            case NonNegative(index):
                above = total(product(term) * factor for term, factor in terms(index) if factor > 0)
                below = above - index
                # Triton sees that a mask is the same for a whole vector only in `lane < limit` and `lane >= limit`.
                if isinstance(above, int) or (lanes_of(below) and not lanes_of(above)):
                    return self.compare(self.value(below), "<", above + 1)
                return self.compare(self.value(above), ">=", below)
            case Load():
                return self.loaded_once(node, 0)
            case Scan(kind, Lane() as lane, value):
                scanned = code.tile(self.value(value), code.dims(node.free, [lane]))
                return code.scan(FOLDS[kind], scanned, lane)
            case Apply():
                return self.shortcut(node) or self.apply(node)
        raise TypeError(f"a {type(node).__name__} has no value here")

    def shortcut(self, node: Apply) -> Value | None:
        """One instruction for several nodes."""
        code = self.code
        match node:
            case Apply("where", (guard, Load() as load, Const(fill))) if load.guard is guard:
                return self.loaded_once(load, fill) if repr(fill) != "-0.0" else None
            case Apply("div", (Const(1), Apply("sqrt", (square,))), DType.f32):
                return code.call("tl.rsqrt", [code.tile(self.value(square))], node.dtype)
            case Apply("shl" | "shr" as op, (value, Apply("cast", (IndexValue(count),))), dtype):
                if within(count, dtype.bits):
                    shift = code.cast(self.value(count), dtype)
                    return code.infix(code.tile(self.value(value)), SHIFTS[op], shift, dtype, hint="shifted")
        return None

    def coarser(self, lane: Lane, run: int) -> Lane:
        """A lane with one position for each run of another's."""
        # In this form its mask shows Triton that whole vectors are valid.
        extent = minimum(lane.span // run, ceil_div(uncut(lane), run))
        coarse = lane_spanning(f"{lane.name}_by_{run}", extent, lane.span // run)
        self.code.rank.setdefault(coarse, self.code.rank[lane])
        return coarse

    def for_each_run(self, load: Load, lane: Lane, run: int, fill: Scalar = 0) -> Value:
        (offset,), coarse = load.indices, self.coarser(lane, run)
        moved = rewriter(replace={node: coarse // (node.right // run) for node in _divisions(offset, lane)})
        return self.loaded_once(Load(load.tensor, (moved(offset),), load.guard), fill)

    def loaded_once(self, load: Load, fill: Scalar) -> Value:
        """The tile of a load. Positions that share an element, as codes share a word, load it once."""
        if not (found := shared_runs(load)):
            pointers, mask = self.access(load.tensor, load.indices[0], load.guard, load.free)
            return self.load(load.tensor, pointers, mask, fill)
        lane, run = found
        few, lanes = self.for_each_run(load, lane, run, fill), self.code.dims(load.free)
        spread = ", ".join(":" if x in lanes else ":, None" for x in few.lanes)
        widths = shape_of([span for x in few.lanes for span in ((x.span,) if x in lanes else (x.span, run))])
        text = f"tl.reshape(tl.broadcast_to({{}}[{spread}], {widths}), {shape(lanes)})"
        return self.code.make(text, [(few, ATOM)], few.dtype, lanes, hint=f"{few.hint}_spread", named=True)

    def apply(self, node: Apply) -> Value:
        if node.op in WORD_OPS:
            return self.value(definition_of(node.op, node.args))
        code, args = self.code, [self.value(arg) for arg in node.args]
        if node.op in ("cast", "bitcast"):
            return (code.cast if node.op == "cast" else code.bitcast)(args[0], node.dtype)
        if node.op == "after":
            return args[0]
        if node.op in ("quot", "rem") and node.dtype.is_integer and not code.constants.get(args[1]):
            self.require(code.apply("ne", args[1], 0), node, ZERO_DIVISOR)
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
        for place, atom in enumerate(factors):
            if isinstance(atom, Scale):  # it takes as much of the factor as makes it a block size
                share = math.gcd(factor, atom.unit)
                factors[place], factor = atom * share, factor // share
        match sorted(factors, key=lambda x: not isinstance(x, Axis)):
            case [Axis(name) as block, size] if block_text(size):  # where a block starts, times a stride
                start = self.arithmetic(self.value(block), "*", self.value(size), block * size)
                start.hint = f"{name.removesuffix('_block')}_start"
                whole = block * size * factor
                return start if factor == 1 else self.arithmetic(self.value(factor), "*", start, whole)
        if factor != 1 or not term:
            factors.insert(0, factor)
        value = self.value(factors[0])
        for count, index in enumerate(factors[1:], 2):
            value = self.arithmetic(value, "*", self.value(index), product(factors[:count]))
        return value

    def ordered_terms(self, index: Idx) -> list[tuple[Term, int]]:
        """The terms of an index. What changes least comes first, so that the start of a sum can leave a loop."""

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
            extent = uncut(lane)
            if not nonnegative(extent - lane.span):
                masks.append(self.compare(self.value(lane), "<", extent, f"{lane.name}_mask"))
                masks[-1].named = True
        return masks

    def all_of(self, masks: Sequence[Value]) -> Value | None:
        result = None
        for mask in sorted(masks, key=lambda mask: mask.block.depth):
            result = mask if result is None else self.code.apply("and", result, mask, hint="mask")
        return result

    def require(self, holds: Value, node: Any, fault: int) -> None:
        mask = self.all_of(self.validity(node.free))
        text = f'tl.device_assert({{}}, "{FAULTS[fault]}"{", mask={}" if mask else ""})'
        args = [self.code.tile(holds), *([mask] if mask else [])]
        self.code.pointwise(text, args, None, touches_memory=True, is_statement=True)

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
        """Emits a barrier if one thread of a block may have written what another is about to read."""
        if not self.unsynced.isdisjoint(read):
            self.code.statement("tl.debug_barrier()")
            self.unsynced.clear()

    def load(self, tensor: Tensor, pointers: Value, mask: Value | None, fill: Scalar | Value = 0) -> Value:
        self.synchronise([tensor])
        code, text, args = self.code, "tl.load({})", [pointers]
        if mask:
            if not isinstance(fill, Value):
                fill = code.constant(fill, tensor.dtype.compute) if fill else self.value(0)
            text, args = "tl.load({}, mask={}, other={})", [pointers, mask, fill]
        return code.pointwise(text, args, tensor.dtype, touches_memory=True, hint=tensor.name, named=True)

    def padded(self, node: Expr, lanes: Sequence[Lane], fill: Any) -> Value:
        """The value with a dimension for each of `lanes`, and `fill` at their invalid positions."""
        code, value, source = self.code, self.value(node), without_casts(node)
        load = self.loaded.get(source) if isinstance(source, Var) else as_plain_load(source)
        zeroed = load.free if load and fill == 0 and not shared_runs(load) else ()
        mask = self.all_of(self.validity(lane for lane in lanes if lane not in zeroed))
        if mask is not None:
            value = code.apply("where", mask, value, fill, hint="padded")
        return code.tile(value, code.dims(value.lanes, lanes))


def _wider(one: Value, other: Value) -> DType:
    return DType.i64 if DType.i64 in (one.dtype, other.dtype) else DType.i32


def _is_arithmetic(node: Any) -> bool:
    return not isinstance(node, Indirect | Axis)


def _is_clamped(value: Expr, size: Idx) -> bool:
    match value:
        case Apply("min", (Apply("max", (_, low)), high)):
            ends = [as_index(low), as_index(high)]
            return all(end is not None and within(end, size) for end in ends)
    return False


def _divisions(offset: Idx, lane: Lane) -> list[Any]:
    return [node for node in walk(offset) if isinstance(node, Div) and node.left is lane]


def shared_runs(load: Load) -> tuple[Lane, int] | None:
    """A lane that the load only divides by powers of two, and the least of them."""
    (offset,) = load.indices
    for lane in lanes_of(offset):
        divisions = _divisions(offset, lane)
        if divisions and all(isinstance(x.right, int) and lane.width % x.right == 0 for x in divisions):
            rest = rewriter(replace=dict.fromkeys(divisions, 0))(offset)
            if lane not in free_axes(rest, load.guard):
                return lane, min(division.right for division in divisions)
    return None
