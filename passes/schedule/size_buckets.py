"""Divides symbolic sizes into ranges, each with schedules of its own: one row is not 500."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from tilewright.ir.expr import Tensor
from tilewright.ir.index import Axis, Symbol
from tilewright.ir.node import Rewriter, rewriter, walk
from tilewright.ir.program import Call, Kernel, Opaque, Program

if TYPE_CHECKING:
    from tilewright.passes.kernel.canonicalise import KernelCall
    from tilewright.passes.kernel.graph import KernelGraph

STARTS = (2, 8, 64, 512)  # of every range but the first
TYPICAL = (1, 4, 24, 192, 1024)  # the size that each range's schedules are chosen for

Sized = TypeVar("Sized", Kernel, Program)
Key = tuple[int, ...]  # the number of a range for each symbol


@dataclass(frozen=True)
class SizeBuckets:
    """The ranges of a graph's symbolic sizes. Each range's plan is right at every size, and fastest in its own."""

    inputs: tuple[Tensor | Opaque | Symbol, ...]
    symbols: tuple[Symbol, ...]  # those that the extents of axes depend on

    def key(self, values: Iterable[int]) -> Key:
        return tuple([bisect_right(STARTS, value) for value in values])

    @property
    def first(self) -> Key:
        """The range of the example inputs."""
        return self.key(symbol.hint for symbol in self.symbols)

    def hints(self, key: Key) -> list[int]:
        """The size that stands for each symbol in a range. One that is still in its first range keeps its hint."""
        return [
            symbol.hint if number == first else _nearest_size(symbol, TYPICAL[number])
            for symbol, number, first in zip(self.symbols, key, self.first, strict=True)
        ]

    def diagonal(self) -> list[Key]:
        """A few keys to compile ahead of time: the first, and those with all symbols in one range."""
        alike = (self.key(self.hints((number,) * len(self.symbols))) for number in range(len(TYPICAL)))
        return list(dict.fromkeys((self.first, *alike)))

    def nearest(self, key: Key, known: Sequence[Key]) -> Key:
        """The known key nearest to one: first by the product of the sizes, which most axes span, then size by size."""

        def distance(other: Key) -> tuple[int, int]:
            return abs(sum(other) - sum(key)), sum(abs(a - b) for a, b in zip(other, key, strict=True))

        return min(known, key=distance)


def range_number(size: int) -> int:
    return bisect_right(STARTS, size)


def _nearest_size(symbol: Symbol, size: float) -> int:
    low, high = symbol.bounds
    return int(min(max(size, low), high))


def _hinted(symbol: Symbol, hint: int) -> Symbol:
    return Symbol(symbol.name, symbol.low, symbol.high, hint)


def with_hints(kernel: Sized, wanted: Callable[[int], float]) -> Sized:
    """A kernel or a program with each symbol's hint replaced by a function of it, within the symbol's range."""
    changed = {x: _hinted(x, _nearest_size(x, wanted(x.hint))) for x in kernel.symbols}
    return kernel.map(rewriter(replace=changed)) if changed else kernel


def with_typical_hints(kernel: Sized) -> Sized:
    """A kernel or a program with each symbol's hint replaced by the typical size of its range."""
    return with_hints(kernel, lambda hint: TYPICAL[range_number(hint)])


def ranges_of(optimised: KernelGraph) -> SizeBuckets:
    """The ranges of the symbols that a graph's loops depend on."""

    @cache
    def in_extents(kernel: Kernel) -> list[Symbol]:
        extents = (node.extent for node in kernel.nodes if isinstance(node, Axis))
        return [node for node in walk(*extents) if isinstance(node, Symbol)]

    calls = (step for step in optimised.steps if not isinstance(step, Call) and step.sizes)
    symbols = dict.fromkeys(x.sizes[symbol] for x in calls for symbol in in_extents(x.kernel))
    return SizeBuckets(optimised.inputs, tuple(symbols))


def for_range(optimised: KernelGraph, key: Key) -> KernelGraph:
    """The graph with the hints of one range. Only the kernels' own symbols change, and not the graph's."""
    ranges = ranges_of(optimised)
    hints = dict(zip(ranges.symbols, ranges.hints(key), strict=True))

    @cache
    def rehinted(kernel: Kernel, *changes: tuple[Symbol, Symbol]) -> tuple[Kernel, Rewriter]:
        rewrite = rewriter(replace=dict(changes))
        return kernel.map(rewrite), rewrite

    def rehint(call: KernelCall) -> KernelCall:
        changed = {own: _hinted(own, hints.get(size, own.hint)) for own, size in call.sizes.items()}
        kernel, rewrite = rehinted(call.kernel, *changed.items())
        return replace(
            call,
            kernel=kernel,
            operands={rewrite(tensor): operand for tensor, operand in call.operands.items()},
            sizes={changed[own]: size for own, size in call.sizes.items()},
        )

    return replace(optimised, steps=tuple(x if isinstance(x, Call) else rehint(x) for x in optimised.steps))
