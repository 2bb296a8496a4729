"""What `tilewright.explain` returns."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from dataclasses import dataclass

from tilewright.passes.alternatives import Decision
from tilewright.support.units import duration, scaled

FORMAT_VERSION = 1
FAR_FROM_BOUND, NEGLIGIBLE_SECONDS = 5, 50e-6


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.code}"


@dataclass(frozen=True)
class StoredValue:
    name: str
    bytes: int
    reason: str  # why it is in memory


@dataclass(frozen=True)
class KernelReport:
    """One kernel. With symbolic sizes, the figures are for the sizes of the example inputs."""

    name: str
    ops: tuple[str, ...]
    lines: tuple[SourceLine, ...]
    flops: int
    bytes: int  # read and written, each element counted once
    stores: tuple[StoredValue, ...]
    source: str = dataclasses.field(repr=False)  # Triton or LLVM IR
    predicted_seconds: float | None = None  # by the cost model, which has none for a library's kernel
    bound_seconds: float | None = None  # at the peak rates that the cost model assumes

    @property
    def is_far_from_bound(self) -> bool:
        predicted, bound = self.predicted_seconds or 0, self.bound_seconds or 0
        return predicted > FAR_FROM_BOUND * bound and predicted > NEGLIGIBLE_SECONDS


@dataclass(frozen=True)
class Fallback:
    """An op that runs in ATen."""

    op: str
    lines: tuple[SourceLine, ...]


@dataclass(frozen=True)
class WeightReport:
    """A quantised weight: its format, its size and its error."""

    name: str
    format: str
    activations: str | None  # the type that its other operand is rounded to
    shape: tuple[int, ...]
    bytes: int  # with its scales and its padding
    original_bytes: int
    error: float | None  # relative; unknown once the original is freed

    def __str__(self) -> str:
        facts = [self.format, f"{scaled(self.bytes, 'B')} from {scaled(self.original_bytes, 'B')}"]
        facts += [] if self.error is None else [f"error {self.error:.2g}"]
        facts += [f"{self.activations} activations"] if self.activations else []
        return f"{self.name} {list(self.shape)}: {', '.join(facts)}"


@dataclass(frozen=True)
class Loss:
    """How far a model with quantised weights is from the original."""

    inputs: str  # what it was measured on
    error: float  # relative
    kl: float | None = None  # the mean divergence of logits
    agreement: float | None = None  # the share of positions at which their largest is the same

    def __str__(self) -> str:
        facts = f"relative error {self.error:.2g}"
        if self.kl is not None and self.agreement is not None:
            facts = f"KL {self.kl:.2g}, top-1 agreement {self.agreement:.1%}"
        return f"against the original model, on {self.inputs}: {facts}"


@dataclass(frozen=True)
class Report:
    """The kernels, the ops left to ATen and the quantised weights of a compiled model."""

    graphs: int
    kernels: tuple[KernelReport, ...]  # in the order that they run
    fallbacks: tuple[Fallback, ...]  # the ops that run in ATen
    weights: tuple[WeightReport, ...] = ()  # those that the `weights` option gave a format
    decisions: tuple[Decision, ...] = ()  # where times overruled the rules
    loss: Loss | None = None  # of a bundle with quantised weights

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        flops, moved = sum(k.flops for k in self.kernels), sum(k.bytes for k in self.kernels)
        counts = f"{_count(len(self.kernels), 'kernel')} in {_count(self.graphs, 'graph')}"
        lines = [f"{counts}, {_count(len(self.fallbacks), 'op')} in ATen; {_work(flops, moved)}"]
        for number, kernel in enumerate(self.kernels):
            lines += ["", f"kernel {number}: {kernel.name}; {_work(kernel.flops, kernel.bytes)}"]
            lines += textwrap.wrap(
                ", ".join(kernel.ops), 100, initial_indent="  fuses ", subsequent_indent=" " * 8
            )
            lines += [f"  from {line}" for line in kernel.lines]
            lines += [f"  stores {v.name} ({scaled(v.bytes, 'B')}): {v.reason}" for v in kernel.stores]
            if kernel.is_far_from_bound:
                times = map(duration, filter(None, (kernel.predicted_seconds, kernel.bound_seconds)))
                lines.append(f"  is far from its bound: predicted {', against '.join(times)}")
        for decision in self.decisions:
            times = map(duration, (decision.seconds_before, decision.seconds_after))
            lines += ["", f"decided, by {decision.source} times of {' before and '.join(times)} after:"]
            lines += textwrap.wrap(", ".join(decision.ways), 100, initial_indent="  ", subsequent_indent="  ")
        for fallback in self.fallbacks:
            lines += ["", f"in ATen: {fallback.op}", *(f"  from {line}" for line in fallback.lines)]
        if self.weights:
            packed, original = (
                sum(sizes) for sizes in zip(*((x.bytes, x.original_bytes) for x in self.weights), strict=True)
            )
            lines += [
                "",
                f"weights: {scaled(packed, 'B')} from {scaled(original, 'B')}",
                *(f"  {x}" for x in self.weights),
            ]
        return "\n".join([*lines, *([str(self.loss)] if self.loss else ())])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _work(flops: int, moved: int) -> str:
    return f"{scaled(flops, 'FLOP')}, {scaled(moved, 'B')}"
