"""The schedules of a kernel on a GPU, and the one that rules of thumb choose. Blocks are powers of two."""

from __future__ import annotations

import math

from tilewright.ir.index import Axis, bounds, hint
from tilewright.ir.node import free_axes
from tilewright.ir.program import Kernel
from tilewright.passes.axes import by_stride
from tilewright.passes.contraction import Contraction
from tilewright.passes.machine import Machine
from tilewright.passes.measures import loads_in, points, reductions_in
from tilewright.passes.schedule import Schedule, Space, block_key, tile_points, tile_shapes
from tilewright.passes.structure import revisited_axes, structure_of

MAX_TILE_POINTS = 1 << 14
MIN_DOT_WIDTH = 16


def _covering(extent: float) -> int:
    """The least power of two that spans an extent, up to the largest tile."""
    return 1 << (int(min(max(extent, 1), MAX_TILE_POINTS)) - 1).bit_length()


def gpu_space(kernel: Kernel, machine: Machine) -> Space:
    structure = structure_of(kernel)
    axes = (*structure.axes, *structure.reduced)
    shapes = tile_shapes(kernel)
    dots = [c for c in structure.contractions if c.rows]
    dot_axes = {axis for c in dots for axis in _dot_axes(c)}
    # `tl.dot` takes one row, one column and one reduced axis: the others go a position at a time.
    single = {axis for c in dots for axis in c.left.free | c.right.free} - dot_axes | structure.scanned
    if not dots:
        single |= set(_memory_order(kernel, axes)[3:])

    def sizes(axis: Axis) -> tuple[int, ...]:
        if axis in single:
            return (1,)
        least, most = (MIN_DOT_WIDTH, 256) if axis in dot_axes else (1, MAX_TILE_POINTS)
        most = max(least, min(most, _covering(bounds(axis.extent)[1])))
        return tuple(1 << power for power in range(15) if least <= 1 << power <= most)

    def fits(schedule: Schedule) -> bool:
        products = [c.right.free | c.left.free for c in structure.contractions if not c.rows]
        operands = [x for c in dots for x in (c.left, c.right)]
        shared = sum(tile_points(x.free, schedule) * x.dtype.size for x in operands) * schedule["stages"]
        largest = max(tile_points(shape, schedule) for shape in (*shapes, *products))
        smallest = all(schedule[block_key(axis)] == sizes(axis)[0] for axis in axes)
        return smallest or (largest <= MAX_TILE_POINTS and shared <= machine.l1_bytes)

    choices = {block_key(axis): sizes(axis) for axis in axes} | {
        "warps": (1, 2, 4, 8),
        "stages": (1, 2, 3, 4),
    }
    wanted = _wanted_blocks(kernel, axes, dots)
    default = {block_key(a): max((s for s in sizes(a) if s <= wanted[a]), default=sizes(a)[0]) for a in axes}
    default |= {"warps": 4, "stages": 2 if dots else 1}
    # Shrinking an axis that a reduction is shared along would repeat the reduction, so those go last.
    whole = structure.inner.union(*revisited_axes(kernel).values())
    while not fits(default):
        shrinkable = [axis for axis in axes if default[block_key(axis)] > sizes(axis)[0]]
        default[block_key(max(shrinkable, key=lambda a: (a not in whole, default[block_key(a)])))] //= 2
    if structure.can_split:
        choices["split"] = (1, 2, 4, 8, 16, 32, 64, 128)
        tasks = math.prod(-(-hint(a.extent) // default[block_key(a)]) for a in structure.axes)
        steps = max(hint(a.extent) // default[block_key(a)] for a in structure.groups[0][0].axes)
        # A matmul's partial results are whole tiles, so only a very long one repays the second kernel.
        is_matmul = dots and all(r.kind == "sum" for group in structure.groups for r in group)
        useful = min(machine.threads // max(tasks, 1), steps // (64 if is_matmul else 8))
        default["split"] = max(parts for parts in choices["split"] if parts <= max(useful, 1))
    return Space(axes, choices, default, fits)


def _dot_axes(contraction: Contraction) -> list[Axis]:
    sides = (contraction.rows, contraction.columns, contraction.reduced)
    return [max(side, key=lambda axis: (hint(axis.extent), axis.name)) for side in sides]


def _memory_order(kernel: Kernel, axes: tuple[Axis, ...]) -> list[Axis]:
    """Innermost first, in the access that touches the most."""
    accesses = [kernel.definitions[0].indices[0], *(x.indices[0] for x in loads_in(*kernel.roots))]
    return by_stride(axes, max(accesses, key=lambda index: points(free_axes(index))))[::-1]


def _wanted_blocks(kernel: Kernel, axes: tuple[Axis, ...], dots: list[Contraction]) -> dict[Axis, int]:
    structure = structure_of(kernel)
    wanted: dict[Axis, int] = {}
    for contraction in dots:
        row, column, reduced = _dot_axes(contraction)
        wanted = {row: 64, column: 64, reduced: 32} | wanted
        if reductions_in(contraction.left, contraction.right):
            wanted[column] = 256
    for axis in structure.inner.union(*revisited_axes(kernel).values()):
        wanted[axis] = min(_covering(hint(axis.extent)), 4096)
    room = 2048 if structure.groups else 1024
    for axis in _memory_order(kernel, axes):
        most = 64 if structure.groups and axis not in structure.reduced else room
        wanted.setdefault(axis, min(_covering(hint(axis.extent)), room, most))
        room = max(room // wanted[axis], 1)
    return wanted
