"""What it would take to compute each definition where it is used, from everything pointwise before it."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.expr import TRUE, Scan, Tensor
from tilewright.ir.index import hint
from tilewright.ir.node import contains
from tilewright.ir.program import Definition, Program
from tilewright.passes.analysis.work import arithmetic, reductions_in, size_in_bytes, trip_count


@dataclass(frozen=True)
class ProducerSummary:
    """What it costs to compute a definition inside a kernel that uses it."""

    cost: int = 0  # per element, of the definition and of the cheap ones that it reads
    sources: frozenset[Tensor] = frozenset()  # what those read
    cheap: bool = False  # better computed again than read from memory
    reduces: bool = False  # the definition itself holds a reduction
    # The rest describe the reductions that lead to it through pointwise definitions alone.
    work: int = 0  # the most points of any
    length: int = 0  # the longest reduced extent among those with as many results as it has elements
    operand_bytes: int = 0  # the most that any of those reads
    normalised: bool = False  # one has fewer results, as the statistics of a softmax or a norm do

    def follows_reduction(self, tensor: Tensor) -> bool:
        """Whether the tensor is an epilogue: storing it, in place of the reduction's result, costs nothing."""
        return self.work >= max(hint(tensor.numel), 1)

    def ends_contraction(self, tensor: Tensor) -> bool:
        """Whether the tensor has one element for each result of a reduction, and no norm lies between."""
        return not self.normalised and 0 < self.work == self.length * hint(tensor.numel)


def profile(program: Program) -> dict[Tensor, ProducerSummary]:
    """A summary of each definition that is no scatter or scan, by its tensor."""
    profiles: dict[Tensor, ProducerSummary] = {}
    for step in program.definitions:
        if step.is_map and not contains(Scan, step.value):
            profiles[step.tensor] = _profile(step, profiles)
    return profiles


def _profile(definition: Definition, profiles: dict[Tensor, ProducerSummary]) -> ProducerSummary:
    cost, elements = arithmetic(definition.value), hint(definition.tensor.numel)
    if reductions := reductions_in(definition.value):
        length = max(trip_count(reduction.axes) for reduction in reductions)
        read = sum(map(size_in_bytes, definition.reads))
        return ProducerSummary(cost, reduces=True, work=elements * length, length=length, operand_bytes=read)
    before = {tensor: profiles.get(tensor, ProducerSummary()) for tensor in definition.reads}
    # No kernel computes a reduction under a guard, so such a value comes from memory.
    guarded = {x.tensor for x in definition.loads if x.guard is not TRUE}
    before |= {tensor: ProducerSummary() for tensor in guarded if before[tensor].ends_contraction(tensor)}
    alike = [p for tensor, p in before.items() if hint(tensor.numel) >= elements]
    cost += sum(p.cost for p in before.values() if p.cheap)
    sources = frozenset().union(*(p.sources if p.cheap else {tensor} for tensor, p in before.items()))
    work = max((p.work for p in before.values()), default=0)
    read_share = sum(map(size_in_bytes, sources)) / max(elements * max(definition.tensor.dtype.size, 4), 1)
    return ProducerSummary(
        cost,
        sources,
        cheap=work < elements and ((cost <= 4 and read_share <= 1.25) or (cost <= 32 and read_share <= 0.5)),
        work=work,
        length=max((p.length for p in alike), default=0),
        operand_bytes=max((p.operand_bytes for p in alike), default=0),
        normalised=any(p.normalised or (p.work >= elements > hint(t.numel)) for t, p in before.items()),
    )
