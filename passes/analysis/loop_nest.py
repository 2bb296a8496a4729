"""The shape of a kernel's loops: which reductions share one, and which axes tasks can divide."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tilewright.ir.expr import Indirect, Reduce, Scan
from tilewright.ir.index import Axis, Idx, extreme, hint, nonnegative, product, terms, total
from tilewright.ir.node import contains, free_axes, walk
from tilewright.ir.ops import RECURRENCE
from tilewright.ir.program import Definition, Kernel
from tilewright.passes.analysis.access import by_stride, scanned_axes
from tilewright.passes.analysis.contraction import Contraction, contraction_of
from tilewright.passes.analysis.work import reductions_in

Group = tuple[Reduce, ...]  # reductions that share a loop, leaders before their followers


def sibling_groups(roots: Iterable[Any]) -> list[Group]:
    """The outermost reductions. Those over the same axes share a group unless one needs another's result."""
    outermost = [n for n in walk(*roots, enter=lambda n: not isinstance(n, Reduce)) if isinstance(n, Reduce)]
    members = dict.fromkeys(member for r in outermost for member in (r.leader, r) if member is not None)
    groups: dict[tuple[Collection[Axis], int], list[Reduce]] = {}
    for member in members:
        axes = member.axes if member.kind == "serial" else frozenset(member.axes)
        groups.setdefault((axes, _rank(member.leader or member, member)), []).append(member)
    return [tuple(groups[key]) for key in sorted(groups, key=lambda key: key[1])]


@lru_cache(maxsize=1 << 12)
def _rank(*reductions: Reduce) -> int:
    """How many rounds of reductions must finish before the loop of these can start."""
    axes = reductions[0].axes
    inner = reductions_in(*(arg for reduction in reductions for arg in reduction.args))
    awaited = (r for r in inner if r.free.isdisjoint(axes) and r.free <= free_axes(*reductions))
    return max((_rank(r) + 1 for r in awaited), default=0)


def revisited_axes(kernel: Kernel) -> dict[Reduce, frozenset[Axis]]:
    """The reductions whose results more than one loop runs over, with the axes of those loops."""
    loops: dict[Reduce, set[Group]] = {}
    seen: set[tuple[Group, tuple[Group, ...]]] = set()

    def visit(roots: Iterable[Any], around: tuple[Group, ...]) -> None:
        for group in sibling_groups(roots):
            free, outer = free_axes(*group), around
            while outer and free.isdisjoint(outer[-1][0].axes):
                outer = outer[:-1]
            for reduction in group:
                loops.setdefault(reduction, set()).add(outer[-1] if outer else ())
            if (group, outer) not in seen:
                seen.add((group, outer))
                visit([arg for reduction in group for arg in reduction.args], (*outer, group))

    visit(kernel.roots, ())
    return {
        reduction: reduction.free & {axis for group in groups if group for axis in group[0].axes}
        for reduction, groups in loops.items()
        if len(groups) > 1
    }


@dataclass(frozen=True)
class LoopNest:
    """The loops of a kernel on flat tensors."""

    axes: tuple[Axis, ...]  # the kernel's own, outermost in memory first
    reduced: tuple[Axis, ...]  # the other axes, which only reductions bind
    groups: tuple[Group, ...]
    contractions: tuple[Contraction, ...]  # inner ones first
    inner: frozenset[Axis]  # a task runs through these itself, because a reduction is shared along them
    write_conflicts: frozenset[Axis]  # different positions along these may write to the same element
    scanned: frozenset[Axis]
    recurrent: frozenset[Axis]  # those scanned axes that only go a position at a time
    ordered: tuple[tuple[Axis, ...], ...]  # the axes of each serial sum

    @property
    def can_split(self) -> bool:
        """Whether the outermost reductions can be computed in parts and merged by a second program."""
        members = {reduction for group in self.groups for reduction in group}
        nested = reductions_in(*(arg for reduction in members for arg in reduction.args))
        divisible = all(r.axes and r.kind != "serial" for r in members)
        return bool(members) and members.isdisjoint(nested) and divisible and not self.inner


@lru_cache(maxsize=1 << 10)
def loop_nest_of(kernel: Kernel) -> LoopNest:
    axes = tuple(by_stride(kernel.axes, kernel.offset))
    reductions = kernel.reductions
    groups = tuple(sibling_groups(kernel.roots))
    return LoopNest(
        axes=axes,
        reduced=tuple(dict.fromkeys(axis for r in reductions for axis in r.axes if axis not in axes)),
        groups=groups,
        contractions=tuple(found for found in map(contraction_of, reductions) if found),
        inner=frozenset(axis for axis in axes for group in groups if axis not in free_axes(*group)),
        write_conflicts=conflicting_axes(kernel.definitions[0], kernel.offset),
        scanned=scanned_axes(kernel.nodes),
        recurrent=scanned_axes(x for x in kernel.nodes if isinstance(x, Scan) and x.kind == RECURRENCE),
        ordered=tuple(dict.fromkeys(r.axes for r in reductions if r.kind == "serial")),
    )


def conflicting_axes(definition: Definition, offset: Idx) -> frozenset[Axis]:
    """The axes along which different positions may write to the same offset."""
    if definition.base is None and not contains(Indirect, offset):
        return frozenset()
    # Going from the largest step down, an axis can be read back from the offset while each step clears the rest.
    parts = []
    for term, factor in terms(offset):
        if moving := [atom for atom in term if atom.free or isinstance(atom, Indirect)]:
            fixed = product(atom for atom in term if atom not in moving)
            parts.append((fixed * abs(factor), product(moving)))
    parts.sort(key=lambda part: hint(part[0]))
    distinct = set()
    while parts:
        step, position = parts.pop()
        rest = total(stride * smaller for stride, smaller in parts)
        reach = extreme(rest, upper=True)
        if reach is None or not nonnegative(rest) or not nonnegative(step - reach - 1):
            break
        distinct.add(position)
    return frozenset(axis for axis in definition.axes if axis not in distinct)
