"""A program under some decisions, and its predicted time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tilewright.costmodel.records import CacheState, cache_states
from tilewright.ir.index import Symbol, evaluate
from tilewright.ir.program import Kernel
from tilewright.passes.alternatives import Decisions
from tilewright.passes.kernel.canonicalise import KernelCall
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.pipeline import PassInput, PassState, run_passes
from tilewright.passes.schedule.size_buckets import for_range, ranges_of
from tilewright.passes.subprogram import Cutter, Subprogram
from tilewright.tuning.predict import predicted_seconds


@dataclass
class Variant:
    """A program under some decisions. For a subprogram, `weights` and `graph_bytes` are as they are in the whole."""

    given: PassInput
    decisions: Decisions
    weights: Collection[str] | None = None
    graph_bytes: int = 0
    _last: Variant | None = field(default=None, init=False, repr=False, compare=False)

    @cached_property
    def state(self) -> PassState:
        return run_passes(self.given, self.decisions)

    @cached_property
    def graph(self) -> KernelGraph:
        assert self.state.graph
        return self.state.graph

    @cached_property
    def counts(self) -> Counter[Kernel]:
        """How often each kernel runs."""
        return Counter(step.kernel for step in self.graph.calls)

    @cached_property
    def identity(self) -> tuple[Hashable, ...]:
        """What is equal for two variants that run the same code."""
        return tuple(step.kernel if isinstance(step, KernelCall) else step for step in self.graph.steps)

    @cached_property
    def caches(self) -> dict[Kernel, CacheState]:
        calls = self.graph.calls
        if self.weights is None:
            return cache_states(calls)
        computed = {x.name for x in self.given.program.inputs}.difference(self.weights)
        return {
            x: replace(own, graph_bytes=self.graph_bytes) for x, own in cache_states(calls, computed).items()
        }

    def kernel_seconds(self, kernel: Kernel, chooses: bool = True) -> float:
        """The predicted time of all a kernel's runs: under the schedule that it would get, or else its default."""
        return self.counts[kernel] * predicted_seconds(
            kernel, self.given.machine, self.caches[kernel], chooses
        )

    def seconds(self, chooses: bool = True) -> float:
        """The predicted time of its kernels. Ops that run in ATen are left out."""
        return sum(self.kernel_seconds(kernel, chooses) for kernel in self.counts)

    def in_range(self, number: int) -> Variant:
        """The same kernels, with every symbolic size in the range of that number."""
        other = replace(self)
        other.graph = for_range(self.graph, (number,) * len(ranges_of(self.graph).symbols))
        return other

    def largest_bytes(self, sizes: Mapping[Symbol, int]) -> int:
        """The size of its largest tensor, at these values of its symbols."""
        tensors = (x.memory for call in self.graph.instances for x in call.operands.values())
        return max((evaluate(x.span, sizes) * x.dtype.size for x in tensors), default=0)

    @cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.given, self.state)

    def part(self, subprogram: Subprogram) -> Variant:
        """One of its subprograms, as the rules leave it."""
        return Variant(subprogram.given, {}, subprogram.weights, next(iter(self.caches.values())).graph_bytes)

    def with_decisions(self, more: Decisions) -> Variant:
        """The variant with further decisions. It keeps the last one that it gave, since passes take long."""
        decisions = {**self.decisions, **more}
        if more and not (self._last and self._last.decisions == decisions):
            self._last = replace(self, decisions=decisions)
        return (more and self._last) or self
