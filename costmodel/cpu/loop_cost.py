"""What one statement costs under many schedules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tilewright.costmodel.cpu.kernel_summary import Access, Statement, Value
from tilewright.costmodel.cpu.tilings import Tilings, product
from tilewright.ir.expr import Reduce
from tilewright.passes.cpu.decisions import BROADCAST, FOLD_CHAINS, GATHERED, TRANSPOSED, vector_cost
from tilewright.passes.target.machine import CACHE_LINE
from tilewright.passes.tile.tiling import WORTH_KEEPING

PASSES = 3  # over a row whose statistics it needs
PAGE = 4096  # bytes, which is also how far apart the lines in one set of L1 are


def alignment(step: np.ndarray) -> np.ndarray:
    """The power of two in a step, up to a page. The larger it is, the fewer of a cache's sets are in use."""
    return np.gcd(np.nan_to_num(step).astype(int), PAGE) * (step > 0)


class LoopCost:
    """The cost of a statement. `events` counts what takes time in the kernel; `shape` describes the inner loop."""

    def __init__(
        self, statement: Statement, tilings: Tilings, laid_along: Mapping[Reduce, np.ndarray]
    ) -> None:
        """Counts the statement's events. `laid_along` has the contiguous axis of each earlier result."""
        self.statement, self.tilings, self._laid_along = statement, tilings, laid_along
        self.lanes, self.axes = tilings.analysis.lanes, statement.kept | statement.folded
        self.events: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(tilings.count))
        self.shape: dict[str, np.ndarray] = {}
        self._scanned = tilings.analysis.mask(tilings.analysis.loop_nest.scanned)
        self.places = np.arange(len(self.axes))
        # Vectors for each position, if an axis runs along them.
        self.padding = tilings.pieces(self.lanes) / tilings.extents
        self.repeats = product(tilings.counts, (tilings.parallel | tilings.serial) & ~self.axes)
        self.repeats *= np.where((statement.revisited & (tilings.counts > 1)).any(axis=1), PASSES, 1)
        if (diagonal := tilings.analysis.diagonal & self.axes).sum() == 2:
            self.repeats *= (1 + (tilings.blocks / tilings.extents)[:, diagonal].max(axis=1)) / 2
        # Each block of the folded axes gives a partial result at each point that is kept.
        self.results = self.repeats * product(tilings.extents, statement.kept)
        self.results *= product(tilings.counts, statement.folded)
        self.events["statements"] += self.repeats * product(tilings.counts, self.axes)
        self.vector = self._count()

    def _layouts(self, value: Value) -> list[tuple[np.ndarray, np.ndarray]]:
        """The axes that each access varies along, and those that it is contiguous along."""
        aligned = (self.tilings.blocks % self.lanes == 0) | (self.tilings.counts == 1)
        layouts = [(x.axes, (x.strides == 1) | (x.panelled & aligned)) for x in value.accesses]
        for result in value.results:
            axes, along = self.tilings.analysis.mask(result.free), self._laid_along[result]
            is_placed = axes[along][:, None]
            layouts.append((axes, np.where(is_placed, self.places == along[:, None], axes)))
        return layouts

    def _loads(self, value: Value) -> np.ndarray:
        """Contiguous, transposed and gathered accesses for one vector along each axis: [kind, schedule, axis]."""
        loads, square = np.zeros((3, *self.padding.shape)), self.tilings.blocks >= self.lanes
        runs = (x.in_two_runs for x in value.accesses)
        for axes, contiguous in self._layouts(value):
            # Lowering transposes only with an axis of the result. The shipped model was trained with any axis.
            crossed = (contiguous & square).any(axis=1)[:, None] | next(runs, False)
            apart = axes & ~contiguous
            loads += [np.where(axes, contiguous, BROADCAST), apart & crossed, apart & ~crossed]
        return loads

    def _arithmetic(self, value: Value, axes: np.ndarray) -> np.ndarray:
        """A value's arithmetic at one point. A costly part that varies along fewer axes is computed once."""
        total = np.zeros(self.tilings.count)
        for varying, cost in value.arithmetic:
            total += cost / product(self.tilings.blocks, axes & ~varying) if cost >= WORTH_KEEPING else cost
        return total

    def _cheapest(self, axes: np.ndarray, arithmetic: np.ndarray, loads: np.ndarray) -> np.ndarray:
        tilings, folded = self.tilings, self.statement.folded & axes
        accesses = loads[0] + TRANSPOSED * loads[1] + GATHERED * self.lanes * loads[2]
        depth = product(tilings.blocks, folded)[:, None]
        costs = vector_cost(arithmetic[:, None], accesses, self.padding, folded, depth)
        allowed = (axes & ~self._scanned & (tilings.widths > 1)) | (self.places == self.places[-1])
        # A tie goes to the later axis.
        return np.where(allowed, costs * (1 - 1e-6 * self.places), np.inf).argmin(axis=1)

    def _straddles(self, access: Access, along: np.ndarray) -> np.ndarray:
        """The share of an access's vectors that lie across two cache lines."""
        tilings, size = self.tilings, self.lanes * access.element_bytes
        steps = np.where(self.places == along[:, None], tilings.blocks * (tilings.counts > 1), 1)
        unit = np.gcd.reduce(np.nan_to_num(steps * access.strides).astype(int), axis=1, initial=self.lanes)
        return (access.strides[along] == 1) * (1 - unit / self.lanes) * size / CACHE_LINE

    def _compute(
        self, value: Value, axes: np.ndarray, along: np.ndarray, times: np.ndarray, loads: np.ndarray
    ) -> np.ndarray:
        """Counts the work of computing a value some times at each point, and returns the number of vectors."""
        tilings, events = self.tilings, self.events
        vectors = times * product(tilings.extents, axes) * tilings.at(self.padding, along)
        events["arithmetic"] += vectors * self._arithmetic(value, axes)
        for kind, count in zip(("loads", "transposes", "gathers"), loads, strict=True):
            events[kind] += vectors * tilings.at(count, along) * (self.lanes if kind == "gathers" else 1)
        events["split loads"] += vectors * sum(self._straddles(x, along) for x in value.accesses)
        rows = vectors / np.ceil(tilings.at(tilings.blocks, along) / self.lanes)
        events["rows"] += rows
        masked = (tilings.at(tilings.blocks, along) % self.lanes > 0) & (along < self.places[-1])
        has_mask_registers = tilings.machine.vector_bytes >= 64
        events["rows with a mask register" if has_mask_registers else "masked rows"] += rows * masked
        events["scalars"] += vectors * (along == self.places[-1])
        events["ragged rows"] += rows * tilings.at(tilings.ragged, along)
        self._count_irregular(value, along, vectors)
        return vectors

    def _count_irregular(self, value: Value, along: np.ndarray, vectors: np.ndarray) -> None:
        """Counts what some accesses cost beyond a plain gather, where they are not contiguous along the vector."""
        tilings, events, square = self.tilings, self.events, self.tilings.blocks >= self.lanes
        for access, (axes, contiguous) in zip(value.accesses, self._layouts(value), strict=False):
            lanes = vectors * self.lanes * tilings.at(axes & ~contiguous & ~access.in_two_runs, along)
            step = access.strides[along] * access.element_bytes
            is_crossed = (contiguous & square).any(axis=1) & (not access.is_guarded)
            events["guarded vectors"] += vectors * access.is_guarded
            # Finding the runs takes a division, and a guard on them takes one for each lane.
            in_runs = vectors * access.in_two_runs[along]
            events["vectors in two runs"] += in_runs
            events["guarded vectors in two runs"] += in_runs * access.is_guarded
            events["guarded lanes"] += lanes * access.is_guarded
            events["uneven lanes"] += lanes * np.isnan(step)
            events["stored lanes"] += lanes * access.is_stored * ~is_crossed
            events["lanes in one set"] += lanes * (alignment(step) >= PAGE // 4)

    def _count(self) -> np.ndarray:
        """Counts the events, and returns the axis that runs along the vectors."""
        statement, tilings, (value,) = self.statement, self.tilings, self.statement.values
        loads = self._loads(value)
        vector = self._cheapest(self.axes, self._arithmetic(value, self.axes), loads)
        vectors = self._compute(value, self.axes, vector, self.repeats, loads)
        self._describe(vector)
        if not statement.reduction:
            self.events["scanned vectors"] += vectors * bool(tilings.analysis.loop_nest.scanned)
            if self._scanned.any():
                rows, steps = (
                    product(tilings.blocks, self.axes & x) for x in (~self._scanned, self._scanned)
                )
                self.events["steps through scratch"] += statement.points / rows * (rows * steps > 1)
                self.events["staged scans"] += vectors * (steps > 1)
            self.events["combined vectors"] += vectors * bool(tilings.analysis.loop_nest.write_conflicts)
        else:
            self.events["sums across"] += self.results * statement.folded[vector]
            chains = np.minimum(np.ceil(self.shape["vectors per block"]), FOLD_CHAINS)
            self.events["fold latency"] += vectors / chains
        self.shape |= {"transposed": tilings.at(loads[1], vector), "gathered": tilings.at(loads[2], vector)}
        return vector

    def _describe(self, vector: np.ndarray) -> None:
        statement, tilings = self.statement, self.tilings
        self.shape |= {
            "vectors per block": tilings.at(tilings.blocks, vector) / self.lanes,
            "vector use": 1 / (self.lanes * tilings.at(self.padding, vector)),
            "vector is reduced": statement.folded[vector],
            "ragged vectors": tilings.at(tilings.ragged, vector),
            "kept block": product(tilings.blocks, statement.kept),
            "depth block": product(tilings.blocks, statement.folded),
        }
