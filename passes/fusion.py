"""Chooses where each value lives: inside the kernels that use it, or in memory, and then why.

Kernels grow from the last step backwards. A definition that must be in memory and that no later kernel
has stored becomes the root of a kernel, which takes in its producers while that saves more than it repeats.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.ir.expr import TRUE, Expr, Indirect, Load, Tensor
from tilewright.ir.index import Axis, hint, nonnegative
from tilewright.ir.node import walk
from tilewright.ir.program import Call, Definition, Kernel, Program
from tilewright.passes.algebra import apply_algebra
from tilewright.passes.blame import blaming
from tilewright.passes.contraction import Contraction, contraction_of
from tilewright.passes.machine import Machine
from tilewright.passes.measures import arithmetic, loads_in, most_points, points, reductions_in, size_in_bytes
from tilewright.passes.profile import Profile, profile
from tilewright.passes.region import Region, Site
from tilewright.passes.structure import revisited_axes

Uses = list[tuple[Load, Site]]

# These two bound compile time and recursion.
MAX_DEPTH = 64
MAX_MEMBERS = 160
# A contraction with a reduced or reused extent up to this does little work for each byte that it moves.
THIN = 256
# Work that is too small to be worth sharing between threads.
SMALL = 1 << 15


@dataclass(frozen=True)
class Fused:
    steps: tuple[Kernel | Call, ...]
    reasons: dict[Tensor, str]  # why each defined tensor is in memory


@dataclass
class _Growth:
    """The effects of one attempt at a kernel, which count only if it is kept."""

    region: Region
    retired: set[Tensor]  # definitions that no earlier kernel needs to compute
    reasons: dict[Tensor, str] = field(default_factory=dict)
    kept_whole: list[frozenset[Axis]] = field(
        default_factory=list
    )  # the axes of each inlined reduction's result


def fuse(program: Program, machine: Machine, static: frozenset[Tensor] = frozenset()) -> Fused:
    return _Fuser(program, machine, static).run()


class _Fuser:
    def __init__(self, program: Program, machine: Machine, static: frozenset[Tensor]) -> None:
        self.program, self.machine, self.static = program, machine, static
        self.profiles = profile(program)
        self.definitions = {s.tensor: s for s in program.steps if isinstance(s, Definition)}
        self.position = {tensor: position for position, tensor in enumerate(self.definitions)}
        self.retired: set[Tensor] = set()
        # The steps that read each tensor and that are still to be placed.
        self.readers: dict[Tensor, set[Tensor | int]] = {}
        for position, step in enumerate(program.steps):
            for tensor in step.reads:
                self.readers.setdefault(tensor, set()).add(
                    position if isinstance(step, Call) else step.tensor
                )
        self.reasons = {
            t: "an op that runs in ATen reads it" for t in program.visible if t in self.definitions
        }
        self.reasons |= {t: "it is an output" for t in program.returned if t in self.definitions}
        self.reasons |= {value: "it overwrites an input" for _, value in program.updates}
        self.reasons |= {d.base: "a scatter updates it" for d in self.definitions.values() if d.base}

    def run(self) -> Fused:
        steps: list[Kernel | Call] = []
        for position, step in reversed(list(enumerate(self.program.steps))):
            if isinstance(step, Call):
                steps.append(step)
                self._retire(position, step)
            elif step.tensor not in self.retired:
                if step.tensor in self.reasons and step.tensor.numel != 0:
                    with blaming(step.tensor.name, step.origins):
                        steps.append(self._kernel(step))
                self._retire(step.tensor, step)
        return Fused(tuple(reversed(steps)), self.reasons)

    def _retire(self, reader: Tensor | int, step: Definition | Call) -> None:
        self.retired.update(step.writes)
        for tensor in step.reads:
            self.readers[tensor].discard(reader)

    def _kernel(self, root: Definition) -> Kernel:
        refused: set[Tensor] = set()
        while True:
            growth = self._grow(root, refused)
            kernel = apply_algebra(growth.region.build(), self.machine)
            inner = [
                d for d in growth.region.inlined.values() if any(map(contraction_of, reductions_in(d.value)))
            ]
            if not inner or self._passes_are_affordable(kernel):
                break
            refused.add(inner[-1].tensor)
        for tensor in growth.retired:
            self._retire(tensor, self.definitions[tensor])
        for tensor, reason in growth.reasons.items():
            self.reasons.setdefault(tensor, reason)
        return kernel

    def _passes_are_affordable(self, kernel: Kernel) -> bool:
        """Whether each contraction that the kernel passes over more than once can keep its rows at hand."""
        for reduction, axes in revisited_axes(kernel).items():
            if contraction_of(reduction):
                right_bytes = points(axes) * points(reduction.axes) * reduction.dtype.size
                enough_rows = points(reduction.free - axes) >= 32 * self.machine.threads
                limit = THIN if self.machine.is_gpu else self.machine.longest_row // 4
                if most_points(axes) > limit or not (
                    enough_rows or right_bytes <= self.machine.l2_bytes // 2
                ):
                    return False
        return True

    def _grow(self, root: Definition, refused: set[Tensor]) -> _Growth:
        region = Region(root, self._choose_feed)
        growth = _Growth(region, {root.tensor})
        while pending := region.pending:
            tensor = max(pending, key=lambda tensor: self.position.get(tensor, -1))
            uses = region.settle(tensor)
            if tensor not in self.definitions:
                continue
            definition = self.definitions[tensor]
            last = self.readers[tensor] <= growth.retired
            stored = tensor in self.reasons
            host = self._host(region, uses) if stored and last else None
            if tensor in refused:
                reason: str | None = (
                    "its users pass over it more than once, and its rows are too long or too few"
                )
            elif stored and not host and not self._is_free(tensor):
                reason = self.reasons[tensor]
            else:
                reason = self._objection(growth, definition, uses, last)
            if reason:
                growth.reasons[tensor] = reason
                continue
            region.inline(definition, uses)
            if host:
                region.host(definition, host)
            if last and (host or not stored):
                growth.retired.add(tensor)
        return growth

    def _is_free(self, tensor: Tensor) -> bool:
        """Whether computing a value beats loading it, even though it is in memory."""
        known = self.profiles.get(tensor)
        return bool(
            known and known.cheap and 4 * sum(map(size_in_bytes, known.sources)) < size_in_bytes(tensor)
        )

    def _host(self, region: Region, uses: Uses) -> Load | None:
        use = region.covering(uses) if region.root.is_map and not region.scanned else None
        if use is None or (use.tensor in self.static) != (region.root.tensor in self.static):
            return None
        return use if all(nonnegative(axis.extent - 1) for axis in region.axes - use.free) else None

    def _objection(self, growth: _Growth, definition: Definition, uses: Uses, last: bool) -> str | None:
        """Why the definition should not be computed inside the kernel, if there is a reason."""
        tensor, region = definition.tensor, growth.region
        known = self.profiles.get(tensor)
        if known is None:
            return "it comes from a scatter or a scan"
        if len(region.inlined) >= MAX_MEMBERS or any(site.depth > MAX_DEPTH for _, site in uses):
            return "the kernel that uses it is as large as a kernel gets"
        epilogue = known.follows_reduction(tensor)
        if tensor in self.static and region.root.tensor not in self.static and (epilogue or known.reduces):
            return "it is computed once from frozen weights"
        if not (last or known.cheap or self._is_cheaper_recomputed(tensor, uses)):
            return "more than one kernel uses it"
        loads = list(dict.fromkeys(load for load, _ in uses))
        if sum(_evaluations(load, region) for load in loads) > 1.25 * hint(tensor.numel):
            in_contraction = any(site.contractions for _, site in uses) and not self.machine.is_gpu
            if not known.cheap or len(loads) > 8 or in_contraction:
                return "its user reads each element several times"
        for load, site in uses:
            if site.contractions and not site.fed and not known.cheap and tensor not in self.static:
                if epilogue or known.reduces:
                    return "it ends one reduction and is an operand of a contraction"
                if known.cost > 8 and points(site.reuse) > THIN:
                    return "a contraction would compute it again for each block"
            if not epilogue and tensor not in self.static and arithmetic(definition.value) >= 16:
                if points(frozenset().union(*site.scopes) - load.free - site.reuse) > 1:
                    return "it is costly, and its user broadcasts it"
        if known.reduces:
            return next(filter(None, (self._reduction_objection(growth, known, *use) for use in uses)), None)
        return None

    def _reduction_objection(self, growth: _Growth, known: Profile, load: Load, site: Site) -> str | None:
        root = growth.region.root
        if load.guard is not TRUE:
            return "its user reads it under a guard"
        if growth.region.scanned or any(isinstance(node, Indirect) for node in walk(*root.indices)):
            return "its user is a scan or a scatter"
        level = max((level for level, axes in enumerate(site.scopes) if axes & load.free), default=0)
        repeated = frozenset().union(*site.scopes[: level + 1]) - load.free
        if site.fed:
            repeated -= site.reuse
        if level > 0:
            return "its user would compute it again for each block" if repeated else None
        if site.fed or not (repeated or len(site.scopes) > 1):
            return None
        # The kernel's tasks can now divide only the axes of this result among themselves.
        tasks = points(load.free)
        if tasks < self.machine.threads and known.work > SMALL * tasks:
            return "it has too few results to keep the threads of its user busy"
        earlier = map(growth.region.current_axes, growth.kept_whole)
        if not all(axes <= load.free or load.free <= axes for axes in earlier):
            return "its user already holds a reduction along other axes"
        growth.kept_whole.append(load.free)
        return None

    def _is_cheaper_recomputed(self, tensor: Tensor, uses: Uses) -> bool:
        """A thin contraction far larger than its operands, such as attention's scores, inside a reduction."""
        known = self.profiles[tensor]
        large = size_in_bytes(tensor) >= max(4 * known.operand_bytes, self.machine.l2_bytes)
        return 0 < known.length <= THIN and large and all(len(site.scopes) > 1 for _, site in uses)

    def _choose_feed(self, contraction: Contraction) -> Expr | None:
        """The operand to compute tile by tile: one block must span its reuse, so that nothing is repeated."""
        candidates = []
        for operand, reuse in (
            (contraction.left, contraction.columns),
            (contraction.right, contraction.rows),
        ):
            for load in loads_in(operand):
                known = self.profiles.get(load.tensor)
                if not known or not known.follows_reduction(load.tensor) or points(reuse) > THIN:
                    continue
                if known.length <= THIN or not reuse:
                    candidates.append((not known.normalised, known.length + points(reuse), operand))
        return min(candidates, key=lambda candidate: candidate[:2])[2] if candidates else None


def _evaluations(load: Load, region: Region) -> int:
    """A piece of a `cat` or a pad counts only as often as it is valid, if that is not much less than always."""
    count, elements = points(load.free), hint(load.tensor.numel)
    is_piece = load.guard is not TRUE and load.free <= region.axes and count <= 4 * elements
    return min(count, elements) if is_piece else count
