"""Weighs bytes moved against work repeated, for one definition and the kernel that could take it in."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Expr, Indirect, Load, Tensor
from tilewright.ir.index import Axis, Div, Mod, hint
from tilewright.ir.node import contains, free_axes
from tilewright.ir.program import Definition, Kernel
from tilewright.passes.analysis.contraction import Contraction, contraction_of
from tilewright.passes.analysis.loop_nest import revisited_axes
from tilewright.passes.analysis.work import (
    arithmetic,
    can_raise,
    fewest_points,
    loads_in,
    most_trips,
    reductions_in,
    size_in_bytes,
    trip_count,
)
from tilewright.passes.fusion.producers import ProducerSummary
from tilewright.passes.fusion.region import Region, Uses, UseSite
from tilewright.passes.target.machine import Machine

# These two bound compile time and recursion.
MAX_DEPTH = 64
MAX_MEMBERS = 160
# A contraction with a reduced or reused extent up to this does little work for each byte that it moves.
THIN = 256
# Work that is too small to be worth sharing between threads.
SMALL = 1 << 15
# A gather that takes so many times fewer results than a contraction has gains by computing them one by one.
SPARSE = 16


@dataclass(frozen=True)
class Policy:
    """Says whether a producer can be fused into a kernel, and by rules of thumb whether it should be."""

    machine: Machine
    profiles: dict[Tensor, ProducerSummary]
    static: frozenset[Tensor]

    def obstacle(self, region: Region, definition: Definition, uses: Uses) -> str | None:
        """Why the kernel can't compute the definition, if it can't."""
        tensor = definition.tensor
        known = self.profiles.get(tensor)
        if known is None:
            return "it comes from a scatter or a scan"
        if len(region.inlined) >= MAX_MEMBERS or any(site.depth > MAX_DEPTH for _, site in uses):
            return "the kernel that uses it is as large as a kernel gets"
        if self._is_folded(region, tensor) and (known.reduces or known.follows_reduction(tensor)):
            return "it is computed once from frozen weights"
        is_partly_read = sum(trip_count(load.free) for load, _ in uses) < hint(tensor.numel)
        if is_partly_read and can_raise(definition.value):
            return "its user reads a part, and a bad index or divisor in the rest must raise"
        if any(load.guard is not TRUE for load, _ in uses) and (
            known.reduces or known.ends_contraction(tensor)
        ):
            return "its user reads it under a guard"
        obstacles = (_obstacle_to_reduction(region, load, site) for load, site in uses if known.reduces)
        return next(filter(None, obstacles), None)

    def objection(self, region: Region, definition: Definition, uses: Uses, last: bool) -> str | None:
        """Why loading the definition should be faster than computing it. `last`: no other kernel needs it."""
        tensor = definition.tensor
        if not (last or self.profiles[tensor].cheap or self._is_cheaper_recomputed(tensor, uses)):
            return "more than one kernel uses it"
        if self._is_read_too_often(region, tensor, uses):
            return "its user reads each element several times"
        if self._is_folded(region, tensor):
            return None
        objections = (self._objection_at(region, definition, load, site) for load, site in uses)
        return next(filter(None, objections), None)

    def is_free(self, tensor: Tensor) -> bool:
        """Whether computing a value beats loading it, even though it is in memory."""
        known = self.profiles.get(tensor, ProducerSummary())
        return known.cheap and 4 * sum(map(size_in_bytes, known.sources)) < size_in_bytes(tensor)

    def choose_feed(self, contraction: Contraction) -> Expr | None:
        """The operand to compute tile by tile. One block must span its reuse, so that nothing is repeated."""
        candidates = []
        others = (contraction.right, contraction.left)
        for (operand, reuse), other in zip(contraction.sides, others, strict=True):
            if reuse and self._is_prepacked(other):
                continue
            # Rounded activations are a quarter of the size of their source, so their producer stores them.
            if any(x.dtype in (DType.i8, DType.u8) and x.tensor in self.profiles for x in loads_in(operand)):
                continue
            for load in loads_in(operand):
                known = self.profiles.get(load.tensor, ProducerSummary())
                # Normalised weights grow with the square of a length, so they are worth wider blocks.
                limit = 2 * THIN if known.normalised and known.length else THIN
                thin = trip_count(reuse) <= limit and (known.length <= limit or not reuse)
                if thin and known.follows_reduction(load.tensor):
                    candidates.append((not known.normalised, known.length + trip_count(reuse), operand))
        return min(candidates, key=lambda candidate: candidate[:2])[2] if candidates else None

    def passes_are_affordable(self, kernel: Kernel) -> bool:
        """Whether each contraction that the kernel passes over more than once stays at hand, or is cheap to repeat."""
        for reduction, axes in revisited_axes(kernel).items():
            never_stored = axes.isdisjoint(kernel.axes)
            if contraction_of(reduction) is None or (never_stored and trip_count(reduction.axes) <= THIN):
                continue
            # Tasks can divide only the rows, and each reads all of the other operand.
            enough_rows = fewest_points(reduction.free - axes) >= 32 * self.machine.threads
            operand_bytes = trip_count(axes) * trip_count(reduction.axes) * reduction.dtype.size
            small = operand_bytes <= self.machine.l2_bytes // 2
            longest = self.machine.longest_row // 4 if self.machine.kind.has_scratch else THIN
            if most_trips(axes) > longest or not (enough_rows or small):
                return False
        return True

    def _is_prepacked(self, operand: Expr) -> bool:
        """Whether a CPU reads it from panels. That saves more than a chain does, whose blocks have few rows."""
        sources = {x.tensor for x in loads_in(operand)}
        return self.machine.kind.packs_panels and bool(sources) and sources <= self.static

    def _is_folded(self, region: Region, tensor: Tensor) -> bool:
        return tensor in self.static and region.root.tensor not in self.static

    def _is_large(self, tensor: Tensor) -> bool:
        return size_in_bytes(tensor) >= self.machine.l2_bytes

    def _is_cheaper_recomputed(self, tensor: Tensor, uses: Uses) -> bool:
        """Whether a reduction uses a short contraction far larger than its operands, such as attention's scores."""
        known = self.profiles[tensor]
        expands = self._is_large(tensor) and size_in_bytes(tensor) >= 4 * known.operand_bytes
        return 0 < known.length <= THIN and expands and all(site.is_reduced for _, site in uses)

    def _is_read_too_often(self, region: Region, tensor: Tensor, uses: Uses) -> bool:
        known, elements = self.profiles[tensor], hint(tensor.numel)
        loads = list(dict.fromkeys(load for load, _ in uses))
        if known.length > 16 and known.reduces and len(loads) > 8:
            return True  # so many contractions in one kernel leave each with tiles too small
        evaluations = sum(trip_count(load.free) for load in loads)
        if evaluations <= 1.25 * elements:
            return False
        if not any(site.is_reduced for _, site in uses):
            # The pieces of a `cat`, or the two halves of a rotation. Each producer is weighed again in its turn.
            pieces = len(loads) == 1 and loads[0].guard is not TRUE
            if not known.reduces and evaluations <= 4 * elements and (pieces or known.cost <= 4):
                return bool(known.length) and not pieces
        # A CPU would stage a padded operand once for every tap of a window. One padded copy costs less.
        staged = self.machine.kind.has_scratch and any(site.reuse for _, site in uses)
        return not known.cheap or len(loads) > 8 or staged

    def _objection_at(self, region: Region, definition: Definition, load: Load, site: UseSite) -> str | None:
        tensor = definition.tensor
        known = self.profiles[tensor]
        epilogue = known.follows_reduction(tensor)
        if site.contractions and not site.fed and not known.cheap:
            if epilogue or known.reduces:
                return "it ends one reduction and is an operand of a contraction"
            if known.cost > 8 and trip_count(site.reuse) > THIN:
                return "a contraction would compute it again for each block"
        if known.reduces:
            if _entangles(definition, load):
                return "its user ties its rows to another of its axes, so an operand would not be reused"
            # The kernel's tasks could divide only the axes of this result among themselves.
            tasks = trip_count(load.free)
            if (
                _ties_tasks(region, load, site)
                and tasks < self.machine.threads
                and known.work > SMALL * tasks
            ):
                return "it has too few results to keep the threads of its user busy"
            return None
        broadcast = trip_count(frozenset().union(*site.scopes) - load.free - site.reuse) > 1
        tiny, huge = hint(tensor.numel) <= 64, site.fed and self._is_large(tensor)
        if broadcast and arithmetic(definition.value) >= 16 and not (epilogue or tiny or huge):
            return "it is costly, and its user broadcasts it"
        return None


def _entangles(definition: Definition, load: Load) -> bool:
    """Whether a load ties a contraction's rows to its columns or its batch, by a division or a gather."""
    is_mostly_read = SPARSE * trip_count(load.free) > hint(definition.tensor.numel)
    at = dict(zip(definition.indices, load.indices, strict=True))
    for found in filter(None, map(contraction_of, reductions_in(definition.value))):
        sides = (found.rows, found.columns, found.batch)
        rows, columns, batch = (free_axes(*(at.get(axis) for axis in side)) for side in sides)
        if rows & columns and contains(Div | Mod, *load.indices):
            return True
        if rows & columns and is_mostly_read and contains(Indirect, *load.indices):
            return True
        if rows & batch and contains(Indirect, *load.indices):
            return True
    return False


def _nesting(region: Region, load: Load, site: UseSite) -> tuple[int, frozenset[Axis]]:
    """How many reductions deep a value is computed, and the axes of the loops around it that it does not vary with."""
    level = max((level for level, axes in enumerate(site.scopes) if axes & load.free), default=0)
    return level, frozenset().union(*site.scopes[: level + 1]) - load.free - region.spanned


def _ties_tasks(region: Region, load: Load, site: UseSite) -> bool:
    """Whether a task must compute this result of a reduction before its loops over the kernel's other axes."""
    level, repeated = _nesting(region, load, site)
    return level == 0 and not site.fed and bool(repeated or site.is_reduced)


def _obstacle_to_reduction(region: Region, load: Load, site: UseSite) -> str | None:
    if region.scanned or contains(Indirect, *region.root.indices):
        return "its user is a scan or a scatter"
    if all(_nesting(region, load, site)):
        return "its user would compute it again for each block"
    nests = all(axes <= load.free or load.free <= axes for axes in region.result_axes)
    if _ties_tasks(region, load, site) and not nests:
        return "its user already holds a reduction along other axes"
    return None
