"""The tools that lowerings write definitions with."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tilewright.capture.errors import require
from tilewright.capture.sizes import Sizes
from tilewright.capture.values import IndexMap, Layout, Point, Shape, Value, axes_of, broadcast_shape, point
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Expr, Tensor, cast, const, dense_tensor, index_value, reduce
from tilewright.ir.index import Idx, Index
from tilewright.ir.node import walk
from tilewright.ir.ops import FOLDS, identity
from tilewright.ir.program import Call, Definition, Origin, View

# One of the op's results, or the name of an intermediate, which takes the type of its expression.
Target = Layout | str

_AXIS_OR_SYMBOL = re.compile(r"[iks]\d+")
_MAX_INDEX_NODES = 64  # a larger index map is read from a copy, so that long chains of views stay shallow


class Builder:
    """Collects a program's steps. The fields declared here describe the op being lowered."""

    node: fx.Node
    origin: Origin
    arguments: dict[str, Any]  # by their names in the op's schema; one that has its default may be missing
    results: Sequence[Any]  # a Layout for each tensor that the op returns

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.sizes = Sizes()
        self.steps: list[Definition | Call] = []
        self.definitions: dict[Tensor, Definition] = {}
        self.scatter_bases: dict[Tensor, Value] = {}  # what each scatter starts from, before any copy
        self._names: dict[str, int] = {}

    @property
    def out(self) -> Layout:
        return self.results[0]

    def name(self, wanted: str) -> str:
        name = wanted = f"t_{wanted}" if wanted[0].isdigit() or _AXIS_OR_SYMBOL.fullmatch(wanted) else wanted
        while name in self._names:
            self._names[wanted] += 1
            name = f"{wanted}_v{self._names[wanted]}"
        self._names[name] = 0
        return name

    def _emit(self, target: Target, shape: Shape, axes: Point, at: Point, value: Expr, **how: Any) -> Value:
        if isinstance(target, str):
            result = Value.of(dense_tensor(self.name(f"{self.node.name}_{target}"), value.dtype, shape))
        else:
            steps = zip(target.shape, target.strides, strict=True)
            distinct = all(stride != 0 or size == 1 for size, stride in steps)
            require(distinct or 0 in target.shape, "a result whose elements overlap")
            tensor = Tensor(self.name(self.node.name), target.dtype, target.shape, target.strides)
            result = Value.of(tensor, target.start)
        value = cast(value, result.dtype)
        definition = Definition(result.tensor, axes_of(axes), at, value, origins=(self.origin,), **how)
        self.steps.append(definition)
        self.definitions[result.tensor] = definition
        return result

    def define(self, target: Target, element: Callable[[Point], Expr], shape: Sequence[Idx] = ()) -> Value:
        """A map. Only an intermediate needs `shape`."""
        shape = tuple(shape) if isinstance(target, str) else target.shape
        at = point(shape)
        return self._emit(target, shape, at, at, element(at))

    def copy(self, target: Target, source: Value) -> Value:
        return self.define(target, source.at, source.shape)

    def map(self, target: Target, function: Callable[..., Expr], *operands: Value) -> Value:
        """A pointwise function of operands, which are broadcast and widened."""
        shape = broadcast_shape(*(x.shape for x in operands)) if isinstance(target, str) else target.shape
        expanded = [x.expand(shape) for x in operands]
        return self.define(target, lambda at: function(*(x.widened(at) for x in expanded)), shape)

    def fold(
        self, target: Target, kind: str, shape: Shape, dims: Sequence[int], element: Callable[[Point], Any]
    ) -> Value:
        """A reduction over some dimensions of `shape`. An intermediate keeps them, with size 1."""
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        reduced = point(tuple(shape[dim] for dim in dims), "k")

        def folded(at: Point) -> Expr:
            outer = iter(at if len(at) < len(shape) else (i for dim, i in enumerate(at) if dim not in dims))
            inner = iter(reduced)
            source = tuple(next(inner if dim in dims else outer) for dim in range(len(shape)))
            return reduction(kind, reduced, element(source))

        return self.define(target, folded, kept)

    def scatter(
        self,
        target: Target,
        base: Value | None,
        domain: Point,
        at: Sequence[Idx],
        value: Expr,
        combine: str | None = None,
        guard: Expr = TRUE,
        shape: Shape = (),
    ) -> Value:
        """`base`, with `value` written at `at` for each position of the axes in `domain`.

        Only an intermediate with no base needs `shape`.
        """
        if base is None:
            return self._emit(target, shape, domain, tuple(at), value)
        if any(axis.extent == 0 for axis in axes_of(domain)):
            return self.copy(target, base)
        whole = base if base.is_whole else self.copy("base", base)
        how = {"base": whole.tensor, "combine": combine, "guard": guard}
        result = self._emit(target, base.shape, domain, tuple(at), cast(value, base.dtype), **how)
        self.scatter_bases[result.tensor] = base
        return result

    def accumulate(
        self,
        target: Target,
        base: Value,
        domain: Point,
        at: Sequence[Idx],
        value: Expr,
        combine: str,
        guard: Expr,
    ) -> Value:
        """A combining scatter, in a type that can be computed on."""
        value = cast(value, base.dtype.compute)
        if base.dtype is DType.bool:
            combine = {"add": "max", "mul": "min"}.get(combine, combine)
        if base.dtype.is_half:
            base = self.map("wide", lambda x: x, base)
        if isinstance(target, str) or target.dtype is base.dtype:
            return self.scatter(target, base, domain, at, value, combine, guard)
        return self.copy(target, self.scatter("total", base, domain, at, value, combine, guard))

    def zeros(self, shape: Shape, dtype: DType) -> Value:
        return self.define("zeros", lambda _: const(0, dtype), shape)

    def view(self, layout: Layout, source: Value, index_map: IndexMap) -> Value:
        """A result that shares the storage of `source`."""
        return self.alias(layout, source, source.view(layout.shape, index_map))

    def alias(self, layout: Layout, source: Value, elements: Value) -> Value:
        """A result that kernels read as `elements`, and that torch sees in the storage of `source`."""
        root = storage_of(source)
        seen: Tensor | View = View(root, layout.shape, layout.strides, self.offset(layout, source))
        if seen == View(root, root.shape, root.strides, 0):
            seen = root
        nested = [index for index in elements.indices if isinstance(index, Index) and len(index.free) > 1]
        if nested and sum(1 for _ in walk(*nested)) > _MAX_INDEX_NODES:
            elements = self.copy("gathered", elements)
        return dataclasses.replace(elements, seen=seen, start=source.start)

    def offset(self, layout: Layout, source: Value) -> Idx:
        """How far a view starts from the first element of the tensor that `source` lies in."""
        return self.sizes.index(layout.start - source.start)


def storage_of(value: Value) -> Tensor:
    """The tensor that owns the memory of a value that torch sees."""
    assert value.seen is not None
    return value.seen.tensor if isinstance(value.seen, View) else value.seen


def reduction(kind: str, over: Point, operands: Expr | tuple[Expr, Expr]) -> Expr:
    """A reduction over the axes of a point, or its identity if one of them is empty."""
    args = operands if isinstance(operands, tuple) else (operands,)
    if any(axis.extent == 0 for axis in axes_of(over)):
        return const(identity(FOLDS[kind], args[0].dtype) if kind in FOLDS else 0, args[-1].dtype)
    return reduce(kind, axes_of(over), *args)


def scalar(number: Any, dtype: DType) -> Expr:
    """A Python number, a size, or a number computed from sizes, as a value of some type."""
    if isinstance(number, Value):
        return cast(number.at((0,) * number.rank), dtype)
    if isinstance(number, Index | Expr):
        return cast(index_value(number) if isinstance(number, Index) else number, dtype)
    require(isinstance(number, int | float), f"a scalar of type {type(number).__name__}")
    require(not dtype.is_integer or abs(number) < 2**64, "a scalar that no integer type holds")
    return const(number, dtype)
