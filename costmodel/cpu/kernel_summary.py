"""What all the schedules of a kernel have in common, as arrays with an entry for each axis.

The last entry is for an extra axis of one position. Scalar code counts as running along it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tilewright.costmodel.records import CacheState
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Apply, Expr, Indirect, Load, NonNegative, Reduce, Tensor, apply
from tilewright.ir.index import Axis, Idx, hint, stride_of
from tilewright.ir.node import free_axes, walk
from tilewright.ir.ops import ALL_OPS
from tilewright.ir.program import Kernel
from tilewright.passes.analysis.casts import uncast
from tilewright.passes.analysis.contraction import contraction_of, factors
from tilewright.passes.analysis.loop_nest import loop_nest_of, revisited_axes
from tilewright.passes.analysis.work import bytes_moved, flops, size_in_bytes, trip_count
from tilewright.passes.cpu.task_grid import grid_orders
from tilewright.passes.cpu.vector_axis import is_direct, is_panelled, size_of, wrap_of
from tilewright.passes.lower import space_of
from tilewright.passes.quant.match import has_int8_codes, is_decoded, match_dequantise
from tilewright.passes.target.machine import Machine


@dataclass(frozen=True, eq=False)
class Access:
    """Loads or stores of a tensor. Those that differ only in where they start are one."""

    axes: np.ndarray
    strides: np.ndarray  # in elements; NaN where the steps are uneven
    panelled: np.ndarray  # along these it is a packed weight's panels
    in_two_runs: np.ndarray  # along these each vector of it takes two masked loads
    element_bytes: float
    size: float  # in bytes, of all that it touches
    is_weight: bool
    is_stored: bool
    is_guarded: bool


@dataclass(frozen=True, eq=False)
class Value:
    """An expression, short of the reductions in it."""

    axes: np.ndarray
    accesses: tuple[Access, ...]
    results: tuple[Reduce, ...]  # it reads these from scratch
    arithmetic: tuple[tuple[np.ndarray, int], ...]  # the cost of the ops that vary along each set of axes
    is_direct: bool
    is_decoded: bool
    is_int8: bool
    is_masked: bool  # that int8 has 7 bits
    is_bf16: bool
    is_guarded: bool

    @property
    def widest(self) -> Access | None:
        return max(self.accesses, key=lambda access: access.size, default=None)


@dataclass(frozen=True, eq=False)
class Statement:
    """A loop nest over a tile: a store or a fold of one value, or a contraction of two."""

    reduction: Reduce | None
    kept: np.ndarray
    folded: np.ndarray
    values: tuple[Value, ...]
    revisited: np.ndarray  # it is computed again by each pass along these, unless a block spans them
    points: int


class KernelSummary:
    """A kernel's axes, accesses and statements, as arrays."""

    def __init__(self, kernel: Kernel, machine: Machine, cache: CacheState) -> None:
        self.machine, self.cache, self.space = machine, cache, space_of(kernel, machine)
        self.axes, self.loop_nest = self.space.axes, loop_nest_of(kernel)
        self.extents = np.array([*map(size_of, self.axes), 1], dtype=float)
        self.symbolic = self.mask(axis for axis in self.axes if not isinstance(axis.extent, int))
        self.own, self.inner = self.mask(self.loop_nest.axes), self.mask(self.loop_nest.inner)
        self.orders = np.array([[*map(self.axes.index, order)] for order in grid_orders(kernel)], dtype=int)
        self.work, self.bytes = flops(kernel), bytes_moved(kernel)
        doubles = any(tensor.dtype is DType.f64 for tensor in (*kernel.reads, *kernel.writes))
        self.lanes = machine.lanes(DType.f64 if doubles else DType.f32)
        self.kinds = Counter(_kind(node) for node in kernel.nodes)
        self.diagonal = self.mask(_diagonal(kernel) if self.kinds["expsum"] else ())
        self._stored, self._guarded = kernel.writes, {x.tensor for x in kernel.loads if x.guard is not TRUE}
        self._accesses: dict[tuple[object, ...], Access] = {}
        self.statements = self._statements(kernel)
        self.loops_around = {
            access: statement.kept | statement.folded | (self.own & ~self.inner)
            for statement in self.statements
            for value in statement.values
            for access in value.accesses
        }
        self.accesses = list(self.loops_around)

    def mask(self, axes: Iterable[Axis]) -> np.ndarray:
        chosen = set(axes)
        return np.array([*(axis in chosen for axis in self.axes), False])

    def _statements(self, kernel: Kernel) -> list[Statement]:
        """The kernel's statements, each after the reductions that it reads."""
        revisited, statements = revisited_axes(kernel), []
        for node in kernel.reductions:
            values = tuple(map(self._value, _operands(node)))
            kept, folded, again = map(self.mask, (node.free, node.axes, revisited.get(node, ())))
            points = trip_count({*node.free, *node.axes})
            statements.append(Statement(node, kept, folded, values, again, points))
        for axes in dict.fromkeys(definition.axes for definition in kernel.definitions):
            group = [definition for definition in kernel.definitions if definition.axes == axes]
            stores = [self._access(definition.tensor, definition.indices[0]) for definition in group]
            value = self._value([definition.value for definition in group], stores)
            kept, none = self.mask(axes), self.mask(())
            statements.append(Statement(None, kept, none, (value,), none, trip_count(axes)))
        return statements

    def _value(self, roots: Sequence[Expr], stores: Sequence[Access] = ()) -> Value:
        nodes = list(walk(*roots, enter=lambda node: not isinstance(node, Reduce)))
        costs: Counter[frozenset[Axis]] = Counter()
        for node in nodes:
            if isinstance(node, Apply):
                costs[node.free] += ALL_OPS[node.op].cost
        return Value(
            self.mask(free_axes(*roots)),
            (*stores, *(self._access(x.tensor, x.offset) for x in nodes if isinstance(x, Load))),
            tuple(node for node in nodes if isinstance(node, Reduce)),
            tuple((self.mask(axes), cost) for axes, cost in costs.items()),
            is_direct(roots[0]) or isinstance(roots[0], Reduce),
            is_decoded(roots[0]),
            has_int8_codes(roots[0]),
            any(x.is_int8 and x.int8_range != (-128, 127) for x in map(match_dequantise, factors(roots[0]))),
            uncast(roots[0]).dtype is DType.bf16,
            any(isinstance(x, Load) and x.guard is not TRUE for x in nodes),
        )

    def _access(self, tensor: Tensor, offset: Idx) -> Access:
        axes = free_axes(offset)
        steps = tuple(stride_of(offset, axis) for axis in self.axes)
        if (tensor, steps) not in self._accesses:
            size = max(min(trip_count(axes) * tensor.dtype.size, size_in_bytes(tensor)), 1)
            self._accesses[tensor, steps] = Access(
                self.mask(axes),
                np.array([*(np.nan if step is None else abs(hint(step)) for step in steps), 0]),
                panelled := self.mask(axis for axis in self.axes if is_panelled(offset, axis)),
                # Released models price a panel that vectors straddle as a gather.
                self.mask(
                    x for x in self.axes if tensor not in self._stored and wrap_of(offset, x, self.lanes)
                )
                & ~panelled,
                # Several positions share one word of a quantised weight.
                size / max(trip_count(axes), 1) if None in steps else tensor.dtype.size,
                size,
                tensor.name in self.cache.weights,
                tensor in self._stored,
                tensor in self._guarded,
            )
        return self._accesses[tensor, steps]


summary_of = lru_cache(maxsize=64)(KernelSummary)


def _diagonal(kernel: Kernel) -> frozenset[Axis]:
    """The two axes of a causal mask, which lets the tiles on one side of it be skipped."""
    for test in (node for node in kernel.nodes if isinstance(node, NonNegative)):
        steps = {stride_of(test.index, axis) for axis in test.free}
        if len(test.free) == 2 and steps == {-1, 1} and len({axis.extent for axis in test.free}) == 1:
            return test.free
    return frozenset()


def _operands(reduction: Reduce) -> list[Sequence[Expr]]:
    """The roots of a contraction's two values, or of a fold's one."""
    if found := contraction_of(reduction):
        return [[found.left], [found.right]]
    return [[apply("exp", reduction.args[0])]] if reduction.kind == "expsum" else [reduction.args]


def _kind(node: object) -> str:
    if isinstance(node, Reduce):
        return node.kind
    if isinstance(node, Load):
        return "load" if node.guard is TRUE else "guarded load"
    return "indirect" if isinstance(node, Indirect) else node.op if isinstance(node, Apply) else ""
