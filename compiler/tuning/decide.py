"""Decides among a program's alternatives with nothing measured: from stored winners, or else by predicted time."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.program import Kernel
from tilewright.passes.alternatives import Decision, Decisions, Site
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.schedule.size_buckets import ranges_of
from tilewright.tuning.openings import Opening, openings
from tilewright.tuning.variants import Variant

# Each variant that is costed runs the passes again, so their number follows what there is to gain.
VARIANTS = 24  # for a graph all of whose time could be saved
USUAL = 1.7  # times its bound, that a good kernel takes
WINOGRAD_GAIN = 0.5  # of a convolution's time, at most
SHORTLIST = 2
# A prediction overrules the rules only by more than its usual error, as a share of the kernels that it replaces.
MARGIN = 0.15
BRIEF_SECONDS = (
    2e-4  # a graph that takes less gains too little to overrule the activations that were asked for
)
# The model has no times for ATen's ops, and panels change a time by less than its error. A search measures both.
PREDICTED_KINDS = ("winograd", "fusion", "layout", "rows", "arithmetic")


@dataclass(frozen=True)
class Verdict:
    """The decisions for a subprogram, with its time before and after them."""

    decisions: Decisions
    is_measured: bool
    before: float
    after: float


Verdicts = Sequence[tuple[Opening, Verdict]]  # a later one overrules an earlier


def decide(rules: Variant, stored: Mapping[str, Verdict], kept: Collection[Kernel]) -> Verdicts:
    """The stored verdicts that apply to a graph, by signature, and predicted ones elsewhere.

    A prediction never replaces a kernel that is in `kept`.
    """
    everywhere = openings(rules, rules.counts if stored else ())
    measured = [(x, stored[x.signature]) for x in everywhere if x.signature in stored]
    verdicts, per_second = list(measured), VARIANTS / rules.seconds()
    heavy = [x for x in rules.counts if x not in kept and round(per_second * rules.kernel_seconds(x))]
    for opening in openings(rules, heavy):
        count = round(per_second * _most_gain(opening))
        is_open = count > 0 and not (stored and opening.signature in stored)
        if is_open and (verdict := _descend(opening, opening.under(decisions_of(verdicts)), kept, count)):
            verdicts.append((opening, verdict))
    # Each was predicted with only its own neighbours.
    if verdicts != measured and applied(rules, verdicts).seconds() >= applied(rules, measured).seconds():
        return measured
    return verdicts


def _most_gain(opening: Opening) -> float:
    """The seconds that an alternative could save. Near its bound, only less arithmetic can save any."""
    sites = [site.tensor for site in opening.whole.state.chooser.offers if site.kind == "winograd"]
    part = opening.subprogram if sites else None
    has_winograd = bool(part and any(part.names[name] in sites for name in part.centre))
    return max(
        opening.seconds - USUAL * opening.least_seconds, has_winograd * WINOGRAD_GAIN * opening.seconds
    )


def _descend(opening: Opening, start: Variant, kept: Collection[Kernel], count: int) -> Verdict | None:
    """Takes the best single change while one is clearly faster. It costs up to `count` variants."""
    current, decisions = start, dict[Site, str]()
    kinds = [x for x in PREDICTED_KINDS if x != "arithmetic" or opening.whole.seconds() > BRIEF_SECONDS]
    while changes := opening.changes(current, kinds)[:count]:
        variants, count = {x: current.with_decisions(dict([x])) for x in changes}, count - len(changes)
        needed = {kernel for kernel in current.counts if kernel in kept}
        allowed = (
            pair
            for pair in variants.items()
            if needed <= pair[1].counts.keys() and opening.fits_memory(pair[1])
        )
        distinct = {x.identity: change for change, x in allowed}
        # Choosing schedules is slow, so it only confirms what the default ones suggest.
        shortlist = sorted(distinct.values(), key=lambda x: variants[x].seconds(chooses=False))[:SHORTLIST]
        if not (faster := [x for x in shortlist if _is_clearly_faster(variants[x], current)]):
            break
        change = min(faster, key=lambda x: variants[x].seconds())
        current, decisions = variants[change], decisions | dict([change])
    if decisions and _holds_at_other_sizes(current, start):
        return Verdict(decisions, False, start.seconds(), current.seconds())
    return None


def _is_clearly_faster(variant: Variant, other: Variant) -> bool:
    if variant.seconds(chooses=False) >= other.seconds(chooses=False):
        return False
    gone = other.counts - variant.counts
    replaced = sum(other.kernel_seconds(kernel) * n / other.counts[kernel] for kernel, n in gone.items())
    return variant.seconds() < other.seconds() - MARGIN * replaced


def _holds_at_other_sizes(variant: Variant, start: Variant) -> bool:
    """Whether it is not clearly slower in another range of symbolic sizes, which it must serve too."""
    numbers = {number for key in ranges_of(start.graph).diagonal()[1:] for number in key if number}
    times = ([x.in_range(number).seconds(chooses=False) for x in (variant, start)] for number in numbers)
    return all(after * (1 - MARGIN) < before for after, before in times)


def decisions_of(verdicts: Verdicts) -> dict[Site, str]:
    """The verdicts as decisions for the whole program."""
    return {site: way for opening, x in verdicts for site, way in opening.in_whole(x.decisions).items()}


def applied(rules: Variant, verdicts: Verdicts) -> Variant:
    return rules.with_decisions(decisions_of(verdicts))


def decided_graph(rules: Variant, verdicts: Verdicts) -> KernelGraph:
    """The graph under the verdicts, with a record of them."""

    def record(opening: Opening, verdict: Verdict) -> Decision:
        ways = tuple(f"{site}={way}" for site, way in opening.in_whole(verdict.decisions).items())
        source, count = "measured" if verdict.is_measured else "predicted", len(opening.places)
        return Decision(ways, source, count * verdict.before, count * verdict.after)

    records = tuple(record(opening, verdict) for opening, verdict in verdicts if verdict.decisions)
    return replace(applied(rules, verdicts).graph, decisions=records)
