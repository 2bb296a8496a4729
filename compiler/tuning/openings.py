"""The places in a program whose alternatives are worth a look."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.autotune.db.schema import digest
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.passes.alternatives import Decisions, Site
from tilewright.passes.analysis.contraction import contraction_of
from tilewright.passes.analysis.work import reductions_in
from tilewright.passes.kernel.canonicalise import KernelCall
from tilewright.passes.schedule.size_buckets import with_typical_hints
from tilewright.passes.subprogram import Subprogram
from tilewright.tuning.predict import least_seconds
from tilewright.tuning.tasks import title_of
from tilewright.tuning.variants import Variant

MOST_GROWTH = 6  # of a subprogram's largest tensor. Winograd's are over 4 times an image.
LARGE = 1000  # times its hint, that a symbolic size may become


@dataclass
class Opening:
    """The calls of one kernel that have the same neighbours, as those in repeated layers do."""

    whole: Variant
    title: str
    positions: list[int] = field(default_factory=list)  # in the graph's steps
    seconds: float = 0  # of all those calls
    least_seconds: float = 0

    @cached_property
    def subprogram(self) -> Subprogram:
        return self.whole.cutter.around(self.positions[0])

    @cached_property
    def places(self) -> list[Subprogram]:
        """The subprogram in each place where it is the same."""
        others = map(self.whole.cutter.around, self.positions[1:])
        return [self.subprogram, *filter(self.subprogram.matches, others)]

    @cached_property
    def start(self) -> Variant:
        """The subprogram as the rules leave it."""
        return self.whole.part(self.subprogram)

    @cached_property
    def signature(self) -> str:
        """A digest that identifies it within one range of sizes. It is stored, so its recipe never changes."""
        given = self.subprogram.given
        formats = {x.name: (spec.format.name, spec.activations) for x, spec in given.quantised.items()}
        names = [sorted(x.name for x in given.frozen), sorted(self.subprogram.centre)]
        allowed = given.allows_winograd, given.allows_aten
        return digest(to_text(with_typical_hints(given.program)), names, formats, allowed)

    def under(self, decisions: Decisions) -> Variant:
        """The subprogram under some of the whole program's decisions."""
        return self.start.with_decisions(self.subprogram.from_whole(decisions))

    def changes(self, variant: Variant, kinds: Collection[str]) -> list[tuple[Site, str]]:
        """Each single decision about the central kernel that differs from a variant's, the likeliest to gain first.

        Those are less arithmetic, and then storing or laying out anew what a contraction reads or gives.
        """
        steps = [
            x for x in variant.given.program.definitions if any(map(contraction_of, reductions_in(x.value)))
        ]
        operands, results = {x.name for step in steps for x in step.reads}, {x.tensor.name for x in steps}

        def order(change: tuple[Site, str]) -> tuple[bool, ...]:
            (kind, name), way = change
            is_aside = name not in operands and name not in results
            return (
                kind not in ("winograd", "arithmetic"),
                way == "inline",
                is_aside,
                kind == "layout",
                way != "f4",
                name not in operands,
            )

        offers = variant.state.chooser.offers
        sites = (site for site in offers if site.kind in kinds and self.subprogram.is_central(site))
        return sorted(
            ((x, way) for x in sites for way in offers[x].ways if way != offers[x].taken), key=order
        )

    def fits_memory(self, variant: Variant) -> bool:
        """Whether a variant needs about as much memory as the rules do. Long attention with stored scores does not."""
        hints, l2_bytes = (
            {x: x.hint for x in variant.given.program.symbols},
            self.whole.given.machine.l2_bytes,
        )
        grown = (hints | {x: int(min(LARGE * x.hint, x.bounds[1]))} for x in hints)
        return all(
            variant.largest_bytes(sizes) <= max(MOST_GROWTH * self.start.largest_bytes(sizes), l2_bytes)
            for sizes in (hints, *grown)
        )

    def in_whole(self, decisions: Decisions) -> dict[Site, str]:
        return {place.in_whole(site): way for site, way in decisions.items() for place in self.places}


def openings(
    whole: Variant, kernels: Collection[Kernel], measured: Mapping[Kernel, float] | None = None
) -> list[Opening]:
    """The openings of some kernels. The one that loses most time against its bound comes first.

    Times are predicted unless `measured` has them, for all the runs of each kernel.
    """
    steps, found = whole.graph.steps, dict[Hashable, Opening]()
    for position, step in enumerate(steps):
        if isinstance(step, KernelCall) and (kernel := step.kernel) in kernels:
            neighbours = (whole.identity[x] for x in whole.cutter.neighbourhood(position))
            opening = found.setdefault(tuple(neighbours), Opening(whole, title_of(step)))
            opening.positions.append(position)
            opening.seconds += (
                measured[kernel] if measured else whole.kernel_seconds(kernel)
            ) / whole.counts[kernel]
            opening.least_seconds += least_seconds(kernel, whole.given.machine, whole.caches[kernel])
    return sorted(found.values(), key=lambda x: x.least_seconds - x.seconds)
