"""Value expressions over named axes.

Build them with the lower-case functions and Python's operators, which fold what can be folded exactly.
`==` on nodes is identity: compare values with `apply("eq", a, b)`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.ir.dtypes import DType, Scalar
from tilewright.ir.index import (
    Atom,
    Axis,
    Bounds,
    Idx,
    bounds,
    contiguous_strides,
    digits,
    extreme,
    maximum,
    minimum,
    nonnegative,
    product,
    within,
)
from tilewright.ir.node import Node, Rewriter, contains, free_axes, rewriter, walk
from tilewright.ir.ops import ALL_OPS, LEADERS


@dataclass(frozen=True, eq=False)
class Tensor(Node):
    """A named array. The strides are eager PyTorch's, and bind only where torch sees the tensor."""

    name: str
    dtype: DType
    shape: tuple[Idx, ...]
    strides: tuple[Idx, ...]

    def children(self) -> Iterable[Any]:
        return (*self.shape, *self.strides)

    def map(self, rewrite: Rewriter) -> Any:
        shape, strides = tuple(map(rewrite, self.shape)), tuple(map(rewrite, self.strides))
        return Tensor(self.name, self.dtype, shape, strides)

    @cached_property
    def numel(self) -> Idx:
        return product(self.shape)

    @cached_property
    def span(self) -> Idx:
        """The number of elements from the first to the last in memory."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if self.numel == 0 else 1 + sum((size - 1) * stride for size, stride in steps)


def dense_tensor(name: str, dtype: DType, shape: Sequence[Idx]) -> Tensor:
    return Tensor(name, dtype, tuple(shape), contiguous_strides(shape))


def flat_tensor(name: str, dtype: DType, axes: Iterable[Axis]) -> Tensor:
    """A tensor of one dimension, with an element for each point of some axes."""
    return dense_tensor(name, dtype, [product(axis.extent for axis in axes)])


def _operator(op: str, swapped: bool = False) -> Callable[[Expr, Expr | Scalar], Expr]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Expr(Node):
    """A value with a type, which may vary with axes."""

    dtype: DType

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        if self.dtype is DType.bool and isinstance(self, Apply | NonNegative | Const):
            raise TypeError("a condition in the IR has no truth value; use `where`")
        return True


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: Scalar
    dtype: DType

    @classmethod
    def identity(cls, *fields: Any) -> tuple[Any, ...]:
        return (cls, repr(fields[0]), fields[1])  # tells 0.0 from -0.0, and makes NaN equal itself


@dataclass(frozen=True, eq=False)
class IndexValue(Expr):
    """An index used as an int64 value."""

    index: Idx
    dtype = DType.i64

    def children(self) -> Iterable[Any]:
        return (self.index,)

    def map(self, rewrite: Rewriter) -> Any:
        return index_value(rewrite(self.index))


@dataclass(frozen=True, eq=False)
class NonNegative(Expr):
    """The test `index >= 0`, which is what every comparison of indices becomes."""

    index: Idx
    dtype = DType.bool

    def children(self) -> Iterable[Any]:
        return (self.index,)

    def map(self, rewrite: Rewriter) -> Any:
        return at_least(rewrite(self.index), 0)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element of a tensor. Where the guard is false nothing is read, and the value is unspecified."""

    tensor: Tensor
    indices: tuple[Idx, ...]
    guard: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype

    @property
    def offset(self) -> Idx:
        """The index into a flat tensor."""
        return self.indices[0]

    def children(self) -> Iterable[Any]:
        return (self.tensor, *self.indices, self.guard)

    def map(self, rewrite: Rewriter) -> Any:
        return load(rewrite(self.tensor), [rewrite(index) for index in self.indices], rewrite(self.guard))


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A pointwise op on some operands."""

    op: str  # a key of ALL_OPS
    args: tuple[Expr, ...]
    dtype: DType

    def children(self) -> Iterable[Any]:
        return self.args

    def map(self, rewrite: Rewriter) -> Any:
        return apply(self.op, *[rewrite(arg) for arg in self.args], dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """A reduction, which binds its axes: inside it they hide the same axes outside."""

    kind: str  # a key of FOLDS, with one operand, or of LEADERS, with two
    axes: tuple[Axis, ...]
    args: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.args[-1].dtype

    @property
    def leader(self) -> Reduce | None:
        return Reduce(LEADERS[self.kind], self.axes, self.args[:1]) if self.kind in LEADERS else None

    def children(self) -> Iterable[Any]:
        return (*self.axes, *self.args)

    def map(self, rewrite: Rewriter) -> Any:
        indices = list(map(rewrite, self.axes))
        if self.kind == "serial":  # the parts of a split axis keep its order
            indices = [part for index in indices for part in digits(index) or [index]]
        return reduce(self.kind, axes_in(indices), *[rewrite(arg) for arg in self.args])

    @cached_property
    def free(self) -> frozenset[Axis]:
        return free_axes(*self.args).difference(self.axes)


@dataclass(frozen=True, eq=False)
class Scan(Expr):
    """The inclusive running fold of `value` along one of the axes of the definition that holds it.

    A recurrence folds nothing: its `value` is the whole of each step, in terms of `Previous`.
    """

    kind: str  # a key of FOLDS, or RECURRENCE
    axis: Axis
    value: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    def children(self) -> Iterable[Any]:
        return (self.axis, self.value)

    def map(self, rewrite: Rewriter) -> Any:
        return Scan(self.kind, rewrite(self.axis), rewrite(self.value))


@dataclass(frozen=True, eq=False)
class Previous(Expr):
    """The value that the recurrence around it had one position earlier along its axis. At the first, it is 0."""

    axis: Axis
    dtype: DType

    def children(self) -> Iterable[Any]:
        return (self.axis,)

    def map(self, rewrite: Rewriter) -> Any:
        return previous(rewrite(self.axis), self.dtype)


@dataclass(frozen=True, eq=False)
class Indirect(Atom):
    """An int64 value used as an index. Outside `0 .. size - 1` it is a run-time error, and counts as 0."""

    value: Expr
    size: Idx

    def children(self) -> Iterable[Any]:
        return (self.value, self.size)

    def map(self, rewrite: Rewriter) -> Any:
        return indirect(rewrite(self.value), rewrite(self.size))

    @cached_property
    def bounds(self) -> Bounds:
        return (0, max(bounds(self.size)[1] - 1, 0))

    def extreme(self, upper: bool) -> Idx | None:
        return extreme(self.size - 1, True) if upper else 0


TRUE, FALSE = Const(True, DType.bool), Const(False, DType.bool)


def const(value: Scalar, dtype: DType) -> Const:
    return Const(dtype.convert(value), dtype)


def index_value(index: Idx) -> Expr:
    return const(index, DType.i64) if isinstance(index, int) else IndexValue(index)


def as_index(value: Expr) -> Idx | None:
    """The index that an int64 value is, if it is one."""
    if isinstance(value, Const) and value.dtype is DType.i64:
        return int(value.value)
    return value.index if isinstance(value, IndexValue) else None


def indirect(value: Expr, size: Idx) -> Idx:
    """An int64 value as an index below `size`. It is checked at run time unless it is known to fit."""
    known = as_index(value)
    return known if known is not None and within(known, size) else Indirect(value, size)


def at_least(index: Idx, limit: Idx) -> Expr:
    """The condition `index >= limit`, which is a constant if the ranges decide it."""
    difference = index - limit
    if nonnegative(difference):
        return TRUE
    return FALSE if nonnegative(-1 - difference) else NonNegative(difference)


def in_range(index: Idx, start: Idx, stop: Idx) -> Expr:
    """The condition `start <= index < stop`."""
    return at_least(index, start) & at_least(stop - 1, index)


def load(tensor: Tensor, indices: Sequence[Idx], guard: Expr = TRUE) -> Expr:
    if guard is FALSE:
        return const(0, tensor.dtype)
    # A guard that protects nothing would only make the load vary with more axes.
    if guard is not TRUE and all(map(within, indices, tensor.shape)):
        guard = TRUE
    return Load(tensor, tuple(indices), guard)


def reduce(kind: str, axes: Iterable[Axis], *args: Expr) -> Expr:
    axes = tuple(axes)
    return Reduce(kind, axes, args) if axes or kind == "expsum" else args[-1]


def previous(position: Idx, dtype: DType) -> Expr:
    return Previous(position, dtype) if isinstance(position, Axis) else const(0, dtype)


def axes_in(indices: Iterable[Idx]) -> tuple[Axis, ...]:
    """The axes of some indices, in order of appearance."""
    found = (node for index in indices for node in walk(index) if isinstance(node, Axis))
    return tuple(dict.fromkeys(found))


def cast(value: Expr, dtype: DType) -> Expr:
    return apply("cast", value, dtype=dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    return apply("bitcast", value, dtype=dtype)


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `&` joins into this one. `TRUE` has none."""
    if isinstance(condition, Apply) and condition.op == "and":
        return [part for side in condition.args for part in conjuncts(side)]
    return [] if condition is TRUE else [condition]


def load_rewriter(rule: Callable[[Load], Expr], replace: dict[Any, Any] | None = None) -> Rewriter:
    """A `rewriter` whose rule is given only the loads."""
    return rewriter(lambda node: rule(node) if isinstance(node, Load) else node, replace)


def where(condition: Expr, chosen: Expr | Scalar, otherwise: Expr | Scalar) -> Expr:
    return apply("where", condition, chosen, otherwise)


def apply(op: str, *operands: Expr | Scalar, dtype: DType | None = None) -> Expr:
    """A pointwise op. Python scalars take the type of the other operands; `dtype` is the target of a cast."""
    typed = next(x for x in operands[op == "where" :] if isinstance(x, Expr)).dtype
    args = tuple(x if isinstance(x, Expr) else const(x, typed) for x in operands)
    dtype = DType.bool if ALL_OPS[op].compares else dtype or typed
    for fold in (_fold_constants, _fold_indices, _fold_identities):
        if (folded := fold(op, args, dtype)) is not None:
            return folded
    return Apply(op, args, dtype)


_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")}
_RING = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}


def _fold_constants(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if len(values) < len(args):
        return None
    if op == "cast":
        # Python would round a large integer twice, and has no integer for NaN.
        exact = dtype.is_float == args[0].dtype.is_float or abs(values[0]) < 2**31
        return const(values[0], dtype) if exact else None
    function = _RING.get(op) or _COMPARISONS.get(op)
    return const(function(*values), dtype) if function else None


def _fold_indices(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    indices = [index for index in map(as_index, args) if index is not None]
    # Index arithmetic does not wrap, so it takes over only from values that are far from wrapping.
    if len(indices) < len(args) or any(2**40 < abs(end) < math.inf for i in indices for end in bounds(i)):
        return None
    if contains(Indirect, *indices):
        return None
    if op in _RING:
        return index_value(_RING[op](*indices))
    if op in ("min", "max"):
        return index_value((minimum if op == "min" else maximum)(*indices))
    if op in ("lt", "le"):
        return at_least(indices[1], indices[0] + (op == "lt"))
    if op in ("quot", "rem") and nonnegative(indices[0]) and nonnegative(indices[1] - 1):
        return index_value(indices[0] // indices[1] if op == "quot" else indices[0] % indices[1])
    return None


def _fold_identities(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    first, last = args[0], args[-1]
    if op == "where":
        if isinstance(first, Const) or args[1] is last:
            return last if first is FALSE else args[1]
    elif op in ("cast", "bitcast"):
        if first.dtype is dtype:
            return first
        if op == "cast" and isinstance(first, Apply) and first.op == "cast":
            source = first.args[0]
            if source.dtype.is_float and first.dtype.is_float and first.dtype.bits > source.dtype.bits:
                return cast(source, dtype)
    elif op == "after":
        if all(node in set(walk(first)) for node in walk(last) if isinstance(node, Indirect)):
            return first
    elif op == "not" and dtype is DType.bool:
        if isinstance(first, Const):
            return const(not first.value, dtype)
        if isinstance(first, NonNegative):
            return at_least(-1, first.index)
        if isinstance(first, Apply) and first.op == "not":
            return first.args[0]
    elif op in ("and", "or") and dtype is DType.bool:
        for one, other in ((first, last), (last, first)):
            if isinstance(one, Const):
                return other if one.value == (op == "and") else one
        if first is last:
            return first
    elif op in ("add", "mul", "sub", "div"):
        # Adding +0.0 turns -0.0 into +0.0, so the neutral element of a float addition is -0.0.
        neutral = const({"add": -0.0, "sub": 0.0}.get(op, 1), dtype)
        if last is neutral:
            return first
        if first is neutral and op in ("add", "mul"):
            return last
    return None
