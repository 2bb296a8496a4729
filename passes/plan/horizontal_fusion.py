"""Groups independent parts into launches, which is horizontal fusion."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilewright.ir.index import maximum, minimum
from tilewright.passes.analysis.access import Box, are_apart

if TYPE_CHECKING:
    from tilewright.passes.plan.plan import Part

# A part may join one of this many launches before it. Going further back would keep its results alive longer.
LOOKBACK = 3


@dataclass
class Group:
    """Independent parts that can share one launch. All have the same launch class."""

    parts: list[Part] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    operands: int = 0
    writes: dict[str, Box | None] = field(default_factory=dict)  # None stands for all of the buffer

    def admits(self, part: Part, box: Box | None) -> bool:
        if not part.reads.isdisjoint(self.writes) or not part.writes.isdisjoint(self.reads):
            return False
        return all(are_apart(box, self.writes[name]) for name in part.writes if name in self.writes)

    def add(self, part: Part, box: Box | None) -> None:
        self.parts.append(part)
        self.reads.update(part.reads)
        self.operands += part.parameter_space
        for name in part.writes:
            known = self.writes.get(name)
            self.writes[name] = _hull(box, known) if box and known else box


def _hull(first: Box, second: Box) -> Box:
    return tuple((minimum(a[0], b[0]), maximum(a[1], b[1])) for a, b in zip(first, second, strict=True))


def join(groups: list[Group], part: Part, box: Box | None, most_operands: int) -> None:
    """Adds a part to the earliest recent group that comes after everything it depends on, or to a new one."""
    chosen = None
    for group in reversed(groups[-LOOKBACK:]):
        if not group.admits(part, box):
            break
        if group.operands < most_operands and group.parts[0].launch_class == part.launch_class:
            chosen = group
    if chosen is None:
        groups.append(chosen := Group())
    chosen.add(part, box)
