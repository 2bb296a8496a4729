"""What earlier trials say about a kernel: its winner, and where a search should start."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from tilewright.autotune.studies import Entry, Study, digest
from tilewright.autotune.terrain import Terrain
from tilewright.ir.index import hint
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.passes.machine import Machine
from tilewright.passes.measures import reductions_in
from tilewright.passes.ranges import with_typical_hints
from tilewright.passes.schedule import Schedule, Space
from tilewright.passes.scheduling import space_of
from tilewright.passes.structure import structure_of
from tilewright.passes.vendor import VENDOR, has_vendor

SEEDS = 3
ELSEWHERE = 2  # other hardware, or another thread count, is as far off as so many doublings of a size


def signature_of(kernel: Kernel) -> str:
    return digest(to_text(with_typical_hints(kernel)))


def sizes_of(kernel: Kernel) -> dict[str, int]:
    structure = structure_of(kernel)
    return {axis.name: hint(axis.extent) for axis in (*structure.axes, *structure.reduced)}


def family_of(kernel: Kernel, machine: Machine) -> str:
    kinds = sorted({reduction.kind for reduction in reductions_in(*kernel.roots)})
    operands = [found.left.dtype.name for found in structure_of(kernel).contractions]
    return digest(machine.is_gpu, list(sizes_of(kernel)), kinds, operands)


def standing_winner(
    winners: Iterable[Entry], kernel: Kernel, machine: Machine, library: bool
) -> Entry | None:
    """The fastest that is legal here, among those of the kernel's signature that were timed at the nearest sizes."""
    vendor, sizes = library and has_vendor(kernel), sizes_of(kernel)

    def counts(entry: Entry) -> bool:
        if entry.trial.schedule == VENDOR:
            return vendor
        # A GPU takes the vendor's kernel by default, and keeps it against whatever never ran against it.
        has_met_default = entry.study.library or not (vendor and machine.is_gpu)
        return has_met_default and space_of(kernel, machine).is_legal(entry.trial.schedule)

    def rank(entry: Entry) -> tuple[float, float]:
        return _distance(entry.study.sizes, sizes), entry.trial.seconds

    return min(filter(counts, winners), key=rank, default=None)


def near_seeds(relatives: Iterable[Entry], study: Study, space: Space) -> list[Schedule]:
    """The last winners of the few studies that are most like one, from any emitter, moved into its space."""
    here = study.platform

    def distance(entry: Entry) -> float:
        there = entry.study.platform
        moves = (there.hardware != here.hardware) + (there.threads != here.threads)
        return _distance(entry.study.sizes, study.sizes) + ELSEWHERE * moves

    last = {x.study.id: x for x in relatives if x.study.id != study.id and x.trial.schedule != VENDOR}
    nearest = sorted(last.values(), key=lambda entry: (distance(entry), -entry.created))[:SEEDS]
    terrain = Terrain(space, seed=0)
    points = (terrain.open_near(terrain.point(entry.trial.schedule)) for entry in nearest)
    return [terrain.schedule(point) for point in points if point is not None]


def _distance(left: Mapping[str, int], right: Mapping[str, int]) -> float:
    return sum(abs(math.log2(max(left.get(axis, 1), 1) / max(size, 1))) for axis, size in right.items())
