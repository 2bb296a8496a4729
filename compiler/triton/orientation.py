"""Which dots are matrix products, and in which order tiles have their dimensions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.ir import tile
from tilewright.ir.expr import Expr
from tilewright.ir.node import walk
from tilewright.ir.tile import Dot, Lane, TileProgram, Var
from tilewright.passes.gpu_dots import DOT_TYPES, LEAST_SIDE, as_plain_load, narrowed


@dataclass(frozen=True)
class Matmul:
    """A `Dot` that `tl.dot` can do, with its operands as narrow as they were loaded."""

    left: Expr
    right: Expr
    row: Lane
    inner: Lane
    column: Lane


def find_matmuls(program: TileProgram) -> dict[Dot, Matmul]:
    dots = (node for node in tile.nodes(program.body) if isinstance(node, Dot))
    found = {dot: matmul for dot in dots if (matmul := _as_matmul(dot))}
    reduced = {matmul.inner for matmul in found.values()}

    # Only a left operand can stay in registers, so that is where a product or a decoded weight should go.
    def claim_to_left(operand: Expr, side: Lane) -> tuple[bool, bool, bool]:
        follows = any(isinstance(node, Var) for node in walk(operand))
        return side not in reduced, follows, as_plain_load(operand) is None

    for dot, m in found.items():
        if claim_to_left(m.right, m.column) > claim_to_left(m.left, m.row):
            found[dot] = Matmul(m.right, m.left, m.column, m.inner, m.row)
    return found


def _as_matmul(dot: Dot) -> Matmul | None:
    operands = [dot.left, dot.right]
    sources = [narrowed(x) for x in operands]
    reduced = [lane for lane in dot.lanes if lane.width > 1]
    sides = [[lane for lane in tile.lanes_of(x) if lane.width > 1 and lane not in reduced] for x in operands]
    if [len(lanes) for lanes in (reduced, *sides)] != [1, 1, 1] or sides[0] == sides[1]:
        return None
    (inner,), (row,), (column,) = reduced, *sides
    for left, right in (sources, operands):
        total_type, least = DOT_TYPES.get(left.dtype, (None, 0))
        wide_enough = inner.width >= least and min(row.width, column.width) >= LEAST_SIDE
        if left.dtype is right.dtype and total_type is dot.dtype and wide_enough:
            return Matmul(left, right, row, inner, column)
    return None


def lane_order(program: TileProgram, matmuls: Iterable[Matmul]) -> list[Lane]:
    """One order for all tiles: that of the matmuls as far as they agree, so that none has to transpose."""
    chains: list[Sequence[Lane]] = [(matmul.row, matmul.inner, matmul.column) for matmul in matmuls]
    chains += [s.lanes for s in tile.statements(program.body) if isinstance(s, tile.Store)]
    earlier: dict[Lane, set[Lane]] = {n: set() for n in tile.nodes(program.body) if isinstance(n, Lane)}
    for first, second in itertools.chain.from_iterable(map(itertools.pairwise, chains)):
        if second not in earlier[first]:
            for lane, before in earlier.items():
                if lane is second or second in before:
                    before |= earlier[first] | {first}
    return sorted(earlier, key=lambda lane: len(earlier[lane]))
