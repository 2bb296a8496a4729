"""What one statement costs under many schedules. This follows the choices of `passes/scratch.py` and `nesting.py`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tilewright.costmodel.analysis import Statement, Value
from tilewright.costmodel.tilings import Tilings, overflow, product
from tilewright.ir.expr import Reduce
from tilewright.passes.tiling import WORTH_KEEPING

FMA_LATENCY = 4  # cycles, in each of which two can start
RUN = 8  # positions of a grouped sum, at least
CODE_SHARE = 0.4  # of the arithmetic that decodes a weight, which is left when its scale is taken out
PASSES = 3  # over a row whose statistics it needs


class Sweep:
    """`events` counts what takes time in the whole kernel. `shape` describes the inner loop."""

    def __init__(
        self, statement: Statement, tilings: Tilings, laid_along: Mapping[Reduce, np.ndarray]
    ) -> None:
        """`laid_along` has the contiguous axis of each earlier result."""
        self.statement, self.tilings, self._laid_along = statement, tilings, laid_along
        self.lanes, self.axes = tilings.analysis.lanes, statement.kept | statement.folded
        self.events: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(tilings.count))
        self.shape: dict[str, np.ndarray] = {}
        self.places = np.arange(len(self.axes))
        # Vectors for each position, if an axis runs along them.
        self.padding = tilings.pieces(self.lanes) / tilings.extents
        self.repeats = product(tilings.counts, (tilings.parallel | tilings.serial) & ~self.axes)
        self.repeats *= np.where((statement.revisited & (tilings.counts > 1)).any(axis=1), PASSES, 1)
        self.events["statements"] += self.repeats * product(tilings.counts, self.axes)
        self.vector = self._contraction() if len(statement.values) == 2 else self._pointwise()

    def _layouts(self, value: Value) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each access: the axes that it varies along, and those that it is contiguous along."""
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
        for axes, contiguous in self._layouts(value):
            crossed = (contiguous & square).any(axis=1)[:, None]
            apart = axes & ~contiguous
            loads += [np.where(axes, contiguous, 0.5), apart & crossed, apart & ~crossed]
        return loads

    def _arithmetic(self, value: Value, axes: np.ndarray) -> np.ndarray:
        """At one point. A costly part that varies along fewer axes is computed once for its users."""
        total = np.zeros(self.tilings.count)
        for varying, cost in value.arithmetic:
            total += cost / product(self.tilings.blocks, axes & ~varying) if cost >= WORTH_KEEPING else cost
        return total

    def _cheapest(self, axes: np.ndarray, cost: np.ndarray, loads: np.ndarray) -> np.ndarray:
        tilings, folded = self.tilings, self.statement.folded & axes
        costs = (cost[:, None] + loads[0] + 3 * loads[1] + 1.5 * self.lanes * loads[2]) * self.padding
        costs += folded * (8 / product(tilings.blocks, folded))[:, None]
        allowed = (axes & (tilings.widths > 1)) | (self.places == self.places[-1])
        # A tie goes to the later axis.
        return np.where(allowed, costs * (1 - 1e-6 * self.places), np.inf).argmin(axis=1)

    def _compute(
        self, value: Value, axes: np.ndarray, along: np.ndarray, times: np.ndarray, loads: np.ndarray
    ) -> np.ndarray:
        """Counts the work of computing a value some times at each point, and returns the number of vectors."""
        tilings, events = self.tilings, self.events
        vectors = times * product(tilings.extents, axes) * tilings.at(self.padding, along)
        events["arithmetic"] += vectors * self._arithmetic(value, axes)
        for kind, count in zip(("loads", "transposes", "gathers"), loads, strict=True):
            events[kind] += vectors * tilings.at(count, along) * (self.lanes if kind == "gathers" else 1)
        rows = vectors / np.ceil(tilings.at(tilings.blocks, along) / self.lanes)
        events["rows"] += rows
        events["masked rows"] += (
            rows * (tilings.at(tilings.blocks, along) % self.lanes > 0) * (along < self.places[-1])
        )
        events["ragged rows"] += rows * tilings.at(tilings.ragged, along)
        return vectors

    def _pointwise(self) -> np.ndarray:
        statement, tilings, (value,) = self.statement, self.tilings, self.statement.values
        loads = self._loads(value)
        vector = self._cheapest(self.axes, np.maximum(self._arithmetic(value, self.axes), 1) / 2, loads)
        vectors = self._compute(value, self.axes, vector, self.repeats, loads)
        length = tilings.at(tilings.blocks, vector)
        if statement.reduction:
            results = (
                self.repeats
                * product(tilings.extents, statement.kept)
                * product(tilings.counts, statement.folded)
            )
            self.events["sums across"] += results * statement.folded[vector]
            self.events["fold latency"] += vectors / np.minimum(np.ceil(length / self.lanes), 4)
        self.shape = {
            "vectors per block": length / self.lanes,
            "vector use": 1 / (self.lanes * tilings.at(self.padding, vector)),
            "vector is reduced": statement.folded[vector],
            "ragged vectors": tilings.at(tilings.ragged, vector),
            "transposed": tilings.at(loads[1], vector),
            "gathered": tilings.at(loads[2], vector),
            "kept block": product(tilings.blocks, statement.kept),
            "depth block": product(tilings.blocks, statement.folded),
        }
        return vector

    def _contraction(self) -> np.ndarray:
        statement, tilings = self.statement, self.tilings
        loads = [self._loads(value) for value in statement.values]
        uses = [product(tilings.blocks, statement.kept & ~value.axes) for value in statement.values]
        shared = sum(count / times[:, None] for count, times in zip(loads, uses, strict=True))
        cheapest = self._cheapest(self.axes, np.full(tilings.count, 0.5), np.asarray(shared))
        preferred = tilings.knob("vector", -1)
        vector = np.where(tilings.at(self.axes & (tilings.widths > 1), preferred), preferred, cheapest)
        # A grouped contraction sums runs of codes and scales each once, on integers if both operands are.
        has_runs = (product(tilings.blocks, statement.folded) % RUN == 0) & statement.kept[vector]
        self._grouped = (tilings.knob("grouped") > 0) & has_runs & statement.values[1].is_decoded
        self._on_integers = self._grouped & statement.values[0].is_int8 & (tilings.machine.byte_dots > 0)
        self._register_tiles(vector)
        operands = [self._operand(*each, vector) for each in zip(statement.values, loads, uses, strict=True)]
        # Describe the operands by their roles, which the schedule may swap.
        left_is_vector = statement.values[0].axes[vector] & ~statement.values[1].axes[vector]
        for name in operands[0]:
            self.shape[f"vector operand {name}"] = np.where(
                left_is_vector, operands[0][name], operands[1][name]
            )
            self.shape[f"other operand {name}"] = np.where(
                left_is_vector, operands[1][name], operands[0][name]
            )
        self._panel_traffic()
        return vector

    def _register_tiles(self, vector: np.ndarray) -> None:
        statement, tilings, events, lanes = self.statement, self.tilings, self.events, self.lanes
        rows, vectors, is_reduced = tilings.knob("rows"), tilings.knob("vectors"), statement.folded[vector]
        sides = []
        for value in statement.values:
            side = statement.kept & ~value.axes
            usable = np.where(side & ~side[vector][:, None], tilings.blocks, 0)
            sides.append(np.where(usable.max(axis=1) > 1, usable.argmax(axis=1), self.places[-1]))
        swapped = tilings.at(tilings.blocks, sides[0]) < tilings.at(tilings.blocks, sides[1])
        tall, short = np.where(swapped, sides[::-1], sides)
        height, length = tilings.at(tilings.blocks, tall), tilings.at(tilings.blocks, vector)

        used = np.minimum(rows, height)
        spare = np.where(
            used <= rows // 2, np.maximum(np.minimum(rows * vectors // used, 8) // vectors, 1), 1
        )
        second = np.where(is_reduced, np.minimum(tilings.at(tilings.blocks, short), 3), 1)
        rows = np.where(is_reduced, np.clip(rows * vectors // second, 1, 4), rows)
        vectors = np.where(is_reduced, np.where(second > 1, 1, 2), vectors * spare)
        vectors = np.clip(length // lanes, 1, vectors)
        rows = tilings.extents[tall] / tilings.at(tilings.pieces(rows[:, None]), tall)

        def step(wide: np.ndarray | int) -> np.ndarray:
            """Cycles for one step down a register tile of so many vectors."""
            loads = np.where(is_reduced, (rows + second) * wide, rows + wide)
            return np.maximum(np.maximum(rows * second * wide, loads) / 2, FMA_LATENCY)

        tiles = cycles = np.zeros(tilings.count)
        is_ragged = tilings.at(tilings.ragged, vector)
        for times, extent in (
            (tilings.at(tilings.counts, vector) - 1, length),
            (1, tilings.at(tilings.last_blocks, vector)),
        ):
            full, left = np.divmod(extent // lanes, vectors)
            single = (extent % lanes > 0) + left * is_ragged
            joined = (left > 0) & ~is_ragged
            tiles = tiles + times * (full + single + joined)
            cycles = cycles + times * (full * step(vectors) + single * step(1) + joined * step(left))

        steps = self.repeats * statement.points / tilings.extents[vector] / (rows * second)
        multiplies = self.repeats * statement.points * tilings.at(self.padding, vector)
        depth = product(tilings.blocks, statement.folded)
        deepest = np.where(statement.folded, tilings.blocks, 0).argmax(axis=1)
        results = (
            self.repeats
            * product(tilings.extents, statement.kept)
            * product(tilings.counts, statement.folded)
        )
        events["multiplies"] += multiplies * ~self._on_integers
        events["byte multiplies"] += multiplies * self._on_integers / max(tilings.machine.byte_dots, 1)
        events["stalls"] += (steps * cycles - multiplies / 2) / np.where(self._on_integers, 4, 1)
        events["loop turns"] += steps * tiles / np.where(self._grouped, 4 * RUN, tilings.knob("unroll"))
        spills = np.maximum((2 * rows + 1) * vectors + 1 - tilings.machine.registers, 0)
        events["spills"] += steps * tiles * spills * self._grouped / np.where(self._on_integers, 4, 1)
        events["short loops"] += steps * tiles / tilings.at(tilings.blocks, deepest)
        events["register tiles"] += np.where(is_reduced, results / (rows * second), steps * tiles / depth)
        events["partial results"] += results * tilings.at(self.padding, vector) * ~is_reduced
        events["sums across"] += results * is_reduced
        events["masked steps"] += (
            steps * tilings.at(tilings.counts, vector) * (length % lanes > 0) * (length > 1)
        )
        self.shape = {
            "rows": rows * second,
            "vectors": vectors,
            "accumulators": rows * second * vectors,
            "register pressure": ((rows * second + 1) * vectors + 1) / tilings.machine.registers,
            "multiplier use": multiplies / 2 / (steps * cycles),
            "vector use": 1 / (lanes * tilings.at(self.padding, vector)),
            "vector is reduced": is_reduced,
            "vector is batch": statement.values[0].axes[vector]
            & statement.values[1].axes[vector]
            & ~is_reduced,
            "vectors per block": length / lanes,
            "vectors left over": length / lanes % vectors,
            "height": height,
            "across": product(tilings.blocks, statement.kept) / np.where(is_reduced, 1, length),
            "kept block": product(tilings.blocks, statement.kept),
            "depth block": depth,
            "deepest block": tilings.at(tilings.blocks, deepest),
            "depth blocks": product(tilings.counts, statement.folded),
            "ragged vectors": is_ragged,
            "ragged rows": tilings.at(tilings.ragged, tall),
            "ragged depth": tilings.at(tilings.ragged, deepest),
            "repeats": self.repeats,
            "is grouped": self._grouped,
            "is on integers": self._on_integers,
        }
        self._tall, self._deepest = tall, deepest

    def _operand(
        self, value: Value, loads: np.ndarray, uses: np.ndarray, vector: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Counts the work of staging an operand, or of reading it where it lies, and describes it."""
        statement, tilings = self.statement, self.tilings
        widest = max(value.accesses, key=lambda access: access.size, default=None)
        in_memory = widest is not None and not value.results
        strides = widest.strides * widest.element_bytes if widest and in_memory else np.zeros(len(self.axes))
        along, scattered = value.axes[vector], tilings.at(loads[1] + loads[2], vector) > 0
        in_panels = along & statement.kept[vector]
        far_apart = ~along & (uses >= 64) & (strides[self._deepest] >= 1024)
        in_place = (uses == 1) | (in_panels & ~scattered & (uses <= tilings.knob("rows")))
        repacks = (tilings.knob("pack") > 0) & (in_panels | far_apart)
        in_place |= self._grouped & in_panels & ~scattered & (tilings.knob("pack") == 0)
        staged = ~in_place & (scattered | repacks | (~self._on_integers & (not value.is_direct)))
        share = np.where(self._grouped & value.is_decoded, CODE_SHARE, 1) / np.where(self._on_integers, 4, 1)

        # A task that holds the whole depth stages before its own loops.
        hoisted = (product(tilings.counts, statement.folded) == 1)[:, None] & ~tilings.parallel & in_memory
        times = self.repeats * product(tilings.counts, statement.kept & ~value.axes & ~hoisted)
        cost = np.maximum(self._arithmetic(value, value.axes), 1) / 2
        lane = np.where(
            along, vector, np.where(far_apart, self._deepest, self._cheapest(value.axes, cost, loads))
        )
        self.events["staged"] += self._compute(value, value.axes, lane, times * staged * share, loads)
        reads = self.repeats * statement.points * tilings.at(self.padding, vector) * ~staged
        reads /= np.where(
            value.axes[self._tall], np.where(along, 1, self.shape["vectors"]), self.shape["rows"]
        )
        self.events["decoding"] += reads * share * self._arithmetic(value, value.axes)
        self.events["gathers"] += reads * scattered * self.lanes

        size = product(tilings.blocks, value.axes) * (widest.element_bytes if widest else 4)
        step = np.where(staged, 0, strides[self._deepest])
        return {
            "is staged": staged,
            "is weight": np.full(tilings.count, bool(widest and widest.is_weight)),
            "is packed": widest.panelled[vector] if widest else np.zeros(tilings.count),
            "is scattered": scattered,
            "uses": uses,
            "stagings": times * staged,
            "block over L1": size / tilings.machine.l1_bytes,
            "block over L2": size / tilings.machine.l2_bytes,
            "depth step": step,
            "depth alignment": _alignment(step),
            "row alignment": _alignment(np.where(staged, 0, strides[self._tall])),
            "run": tilings.run_bytes(widest) if widest else size,
        }

    def _panel_traffic(self) -> None:
        """Consecutive register tiles share a panel of one operand, while the other's whole block streams by."""
        tilings, shape, machine = self.tilings, self.shape, self.tilings.machine
        rows_outer, element = tilings.knob("rows_outer") > 0, machine.vector_bytes / self.lanes
        width = shape["vectors"] * np.where(shape["vector is reduced"], 1, self.lanes)
        held, streamed = np.where(rows_outer, [shape["rows"], width], [width, shape["rows"]])
        panel = held * shape["depth block"] * element
        block = (
            np.where(rows_outer, shape["vector operand block over L1"], shape["other operand block over L1"])
            * machine.l1_bytes
        )
        multiplied = self.repeats * self.statement.points * element
        for name, capacity in (("L1", machine.l1_bytes), ("L2", machine.l2_bytes)):
            self.events[f"block misses of {name}"] += multiplied / held * overflow(block + panel, capacity)
        self.events["panel misses of L1"] += (
            multiplied / streamed * overflow(panel * (1 + streamed / held), machine.l1_bytes)
        )
        shape["panel over L1"], shape["streamed over L2"] = panel / machine.l1_bytes, block / machine.l2_bytes


def _alignment(step: np.ndarray) -> np.ndarray:
    """The power of two in a step, up to a page. The larger it is, the fewer of a cache's sets are in use."""
    return np.gcd(np.nan_to_num(step).astype(int), 4096) * (step > 0)
