"""The points at which a pass may go several ways, with results that differ only in how they are rounded.

A pass names the legal ways and proposes one. A decision overrules the proposal. Kinds and ways are stored, by name and
by position, so a new way goes last.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

MOST_DIMS = 8

WAYS = {
    "op": ("kernel", "aten"),
    "winograd": ("direct", "f2", "f4"),
    "fusion": ("inline", "store"),
    "layout": tuple(f"dim{dim}" for dim in range(MOST_DIMS)),  # the dimension that is innermost in memory
    "panels": ("none", "1", "2", "3", "4"),  # their width, in vectors
    "arithmetic": ("int8", "float"),  # of a quantised layer, where activations may be int8
    "rows": ("merged", "apart"),  # the axes of a convolution's pixels
}


class Site(NamedTuple):
    """One choice in a program: its kind, and the tensor that it is about."""

    kind: str
    tensor: str

    def __str__(self) -> str:
        return f"{self.kind}:{self.tensor}"


Decisions: TypeAlias = Mapping[Site, str]


class Offer(NamedTuple):
    ways: tuple[str, ...]  # the legal ones
    taken: str


@dataclass
class Chooser:
    """Answers the passes from some decisions, and notes what they offered."""

    decisions: Decisions = field(default_factory=dict)
    offers: dict[Site, Offer] = field(default_factory=dict)

    def choose(self, kind: str, tensor: str, proposal: str, ways: Sequence[str] | None = None) -> str:
        """The way that was decided, if that is legal here, and else the proposal. All ways are legal by default."""
        site, legal = Site(kind, tensor), WAYS[kind] if ways is None else tuple(ways)
        taken = self.decisions[site] if self.decisions.get(site) in legal else proposal
        self.offers[site] = Offer(legal, taken)
        return taken


@dataclass(frozen=True)
class Decision:
    """Some ways that overruled the rules together, with the time of the kernels around them before and after."""

    ways: tuple[str, ...]  # each as `kind:tensor=way`
    source: str  # of the times: "predicted" or "measured"
    seconds_before: float
    seconds_after: float


def as_numbers(decisions: Decisions) -> dict[str, int]:
    """The decisions as a flat record of integers, like a schedule."""
    return {str(site): WAYS[site.kind].index(way) for site, way in sorted(decisions.items())}


def from_numbers(record: Mapping[str, int]) -> Decisions:
    """The decisions in such a record, without any of a kind or a way that this release lacks."""
    sites = ((Site(*key.partition(":")[::2]), number) for key, number in record.items())
    return {site: WAYS[site.kind][n] for site, n in sites if 0 <= n < len(WAYS.get(site.kind, ()))}


def parse_decision(text: str) -> tuple[Site, str]:
    """The site and the way in `kind:tensor=way`."""
    place, _, way = text.strip().rpartition("=")
    kind, _, tensor = place.partition(":")
    if kind not in WAYS or not tensor:
        raise ValueError(f"{text!r} is not KIND:TENSOR=WAY, with one of the kinds {', '.join(WAYS)}")
    if way not in WAYS[kind]:
        raise ValueError(f"{way!r} is no way of {kind}; these are: {', '.join(WAYS[kind])}")
    return Site(kind, tensor), way
