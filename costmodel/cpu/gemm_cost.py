"""What a contraction costs under many schedules: its register tiles, and how its operands reach them."""

from __future__ import annotations

import numpy as np

from tilewright.costmodel.cpu.kernel_summary import Access, Value
from tilewright.costmodel.cpu.loop_cost import PAGE, LoopCost, alignment
from tilewright.costmodel.cpu.tilings import overflow, product
from tilewright.passes.cpu.decisions import is_staged, is_staged_by_panel, register_tile
from tilewright.passes.cpu.grouped_dot import RUNS
from tilewright.passes.target.machine import CACHE_LINE

FMA_LATENCY = 4  # cycles, in each of which two can start
CODE_SHARE = 0.4  # of the arithmetic that decodes a weight, which is left when its scale is taken out
FREE_WAYS = 6  # of one set of L1, for the rows of a register tile


class GemmCost(LoopCost):
    """The cost of a contraction. `overlaps` has the share of the multiplying during which each operand can load."""

    def _count(self) -> np.ndarray:
        statement, tilings = self.statement, self.tilings
        loads = [self._loads(value) for value in statement.values]
        uses = [product(tilings.blocks, statement.kept & ~value.axes) for value in statement.values]
        shared = sum(count / times[:, None] for count, times in zip(loads, uses, strict=True))
        cheapest = self._cheapest(self.axes, np.ones(tilings.count), np.asarray(shared))
        preferred = tilings.knob("vector", -1)
        vector = np.where(tilings.at(self.axes & (tilings.widths > 1), preferred), preferred, cheapest)
        self.overlaps: dict[str, dict[Access, np.ndarray]] = {"prefetched": {}, "demanded": {}}
        self._describe(vector)
        self._group(vector)
        self._register_tiles(vector)
        operands = [self._operand(*each, vector) for each in zip(statement.values, loads, uses, strict=True)]
        # Describe the operands by their roles, which the schedule may swap.
        left_is_vector = statement.values[0].axes[vector] & ~statement.values[1].axes[vector]
        for name in operands[0]:
            left, right = operands[0][name], operands[1][name]
            self.shape[f"vector operand {name}"] = np.where(left_is_vector, left, right)
            self.shape[f"other operand {name}"] = np.where(left_is_vector, right, left)
        self._panel_traffic()
        return vector

    def _group(self, vector: np.ndarray) -> None:
        """Finds the sums that scale once for each quantisation group, or take pairs of bf16 in one instruction.

        It estimates what `as_grouped_dot` finds from a tile's expressions. Stored models were trained on the estimate.
        """
        statement, tilings, machine = self.statement, self.tilings, self.tilings.machine
        left, right = statement.values
        is_wanted = (tilings.knob("grouped") > 0) & statement.kept[vector]
        even = np.gcd(tilings.blocks.astype(int), tilings.last_blocks.astype(int))

        def group_of(*values: Value) -> np.ndarray:
            scales = [x.strides > 0 for value in values for x in value.accesses if x is not value.widest]
            return product(even, statement.folded & ~np.any(scales, axis=0))

        run = np.gcd(group_of(right), RUNS[0])
        self._in_runs = is_wanted & right.is_decoded & right.axes[vector] & (run >= RUNS[-1])
        self._on_integers = self._in_runs & left.is_int8 & (machine.byte_dots > 0)
        in_pairs = is_wanted & (left.is_bf16 and right.is_bf16 and machine.bf16_dots) & (run >= 2)
        # A sum of integers runs on for as long as no scale changes, where the strides show that.
        group = group_of(left, right)
        is_known = not any(np.isnan(x.strides[statement.folded]).any() for x in left.accesses)
        is_long = self._on_integers & is_known & (group % RUNS[0] == 0) & (len(left.accesses) > 1)
        self._run = np.where(is_long, group, np.where(self._in_runs, run, 1))
        self._terms = np.where(self._on_integers, 4, np.where(in_pairs, 2, 1))  # that one step takes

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
        is_batch = statement.values[0].axes[vector] & statement.values[1].axes[vector] & ~is_reduced

        heights, is_grouped = (height, tilings.at(tilings.blocks, short)), self._in_runs | (self._terms > 1)
        rows, second, vectors = register_tile(
            rows, vectors, heights, is_reduced, is_grouped, self._on_integers
        )
        vectors = np.clip(length // lanes, 1, vectors)
        rows = tilings.extents[tall] / tilings.at(tilings.pieces(rows[:, None]), tall)

        def step(wide: np.ndarray | int) -> np.ndarray:
            """Cycles for one step down a register tile of so many vectors."""
            loads = np.where(is_reduced | is_batch, (rows + second) * wide, rows + wide)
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

        terms = self.repeats * statement.points / self._terms
        steps = terms / tilings.extents[vector] / (rows * second)
        multiplies = terms * tilings.at(self.padding, vector)
        depth, results = self.shape["depth block"], self.results
        deepest = np.where(statement.folded, tilings.blocks, 0).argmax(axis=1)
        turn = np.where(self._in_runs, np.minimum(self._run, RUNS[0]) / self._terms, tilings.knob("unroll"))
        is_masked = length % lanes > 0
        masks = is_masked * (tilings.machine.vector_bytes < 64)
        held = (np.ceil(rows) * second * (1 + self._in_runs) + 1) * vectors + 1 + masks
        spills = np.maximum(held - tilings.machine.registers, 0)
        is_long = tilings.extents[deepest] > tilings.knob("unroll")
        is_rolled = is_long | (tilings.at(tilings.counts, deepest) > 1)
        events["multiplies"] += multiplies * ~self._on_integers
        events["byte multiplies"] += multiplies * self._on_integers * 4 / max(tilings.machine.byte_dots, 1)
        events["scaled runs"] += multiplies * self._in_runs * self._terms / self._run
        events["stalls"] += steps * cycles - multiplies / 2
        events["tile loads"] += steps * tiles * rows + multiplies / rows
        events["loop turns"] += steps * tiles / turn
        events["spills in runs"] += steps * tiles * spills * self._in_runs
        # One accumulator in memory holds up every step.
        events["spilt steps"] += steps * tiles * (spills > 0) * ~self._in_runs
        events["border tests"] += multiplies * is_rolled * any(value.is_guarded for value in statement.values)
        events["short loops"] += steps * tiles / tilings.at(tilings.blocks, deepest)
        events["register tiles"] += np.where(is_reduced, results / (rows * second), steps * tiles / depth)
        events["partial results"] += results * tilings.at(self.padding, vector) * ~is_reduced
        events["sums across"] += results * is_reduced
        events["masked steps"] += steps * tilings.at(tilings.counts, vector) * is_masked * (length > 1)
        self.shape |= {
            "rows": rows * second,
            "vectors": vectors,
            "accumulators": rows * second * vectors,
            "register pressure": held / tilings.machine.registers,
            "multiplier use": multiplies / 2 / (steps * cycles),
            "loop body": rows * second * vectors * turn,
            "vector is batch": is_batch,
            "vectors left over": length / lanes % vectors,
            "height": height,
            "across": product(tilings.blocks, statement.kept) / np.where(is_reduced, 1, length),
            "deepest block": tilings.at(tilings.blocks, deepest),
            "depth blocks": product(tilings.counts, statement.folded),
            "depth loops": (statement.folded & (tilings.blocks > 1)).sum(axis=1),
            "ragged rows": tilings.at(tilings.ragged, tall),
            "ragged depth": tilings.at(tilings.ragged, deepest),
            "repeats": self.repeats,
            "run": self._run,
            "terms per step": self._terms,
        }
        self.cycles, self._steps = steps * cycles, steps * tiles
        self._tall, self._deepest = tall, deepest

    def _operand(
        self, value: Value, loads: np.ndarray, uses: np.ndarray, vector: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Counts the work of staging an operand, or of reading it where it lies, and describes it."""
        statement, tilings, events, shape = self.statement, self.tilings, self.events, self.shape
        widest, machine = value.widest, tilings.machine
        element = widest.element_bytes if widest else 4
        in_memory = widest is not None and not value.results
        steps = widest.strides if widest and in_memory else np.zeros(len(self.axes))
        strides = steps * element
        along, scattered = value.axes[vector], tilings.at(loads[1] + loads[2], vector) > 0
        in_panels, rows = along & statement.kept[vector], tilings.knob("rows")
        staged = is_staged(
            rows,
            tilings.knob("pack"),
            uses=uses,
            along=along,
            in_panels=in_panels,
            scattered=scattered,
            computed=((self._terms == 1) | value.is_masked) & (not value.is_direct),
            in_scratch=value.is_direct and not in_memory,
            in_groups=self._in_runs,
            depth_step=steps[self._deepest],
        )
        share = np.where(self._in_runs & value.is_decoded, CODE_SHARE, 1) / self._terms

        # It is staged outside the task's innermost loops, as far as it does not vary with them.
        looped = (tilings.counts > 1) & ~tilings.parallel
        innermost = np.where(looped & value.axes, tilings.depths, -1).max(axis=1)
        hoisted = looped & (tilings.depths > innermost[:, None]) & in_memory
        times = self.repeats * product(tilings.counts, statement.kept & ~value.axes & ~hoisted)
        rows_outer = tilings.knob("rows_outer") > 0
        is_matrix = (statement.kept & (tilings.widths > 1)).sum(axis=1) == 2
        in_turn = is_staged_by_panel(rows, rows_outer, uses, is_matrix, hoisted.any(axis=1))
        by_panel = staged & in_panels & in_turn
        arithmetic = self._arithmetic(value, value.axes)
        lane = np.where(along, vector, self._cheapest(value.axes, arithmetic, loads))
        written = self._compute(value, value.axes, lane, times * staged * share, loads)
        events["staged"] += written
        width = shape["vectors"] * np.where(shape["vector is reduced"], 1, self.lanes)
        length = tilings.at(tilings.blocks, vector)
        size = product(tilings.blocks, value.axes) * element
        buffer = size * np.where(by_panel, np.minimum(width / length, 1), 1)
        events["staged past L1"] += written * overflow(buffer, machine.l1_bytes)
        events["staged past L2"] += written * overflow(2 * buffer, machine.l2_bytes)

        reads = self.repeats * statement.points * tilings.at(self.padding, vector) * ~staged
        reads /= np.where(value.axes[self._tall], np.where(along, 1, shape["vectors"]), shape["rows"])
        events["decoding"] += reads * share * arithmetic
        events["gathers"] += reads * scattered * self.lanes
        events["gathers in sums"] += reads * scattered * self.lanes
        self._count_irregular(value, vector, reads)
        step = np.where(staged, 0, np.nan_to_num(strides[self._deepest]))
        used = np.where(along, width * element, 0)
        events["strided steps"] += self._steps * np.minimum(step / PAGE, 1) * (step > 2 * used)

        row_alignment = alignment(np.where(staged, 0, strides[self._tall]))
        ways = shape["rows"] * row_alignment / PAGE
        events["row conflicts"] += self._steps * shape["rows"] * np.clip((ways - FREE_WAYS) / 2, 0, 1)

        # The tiles that share one part of the operand follow each other, and the first of them waits for it.
        one_row, one_column = shape["height"] <= shape["rows"], length <= width
        streams = np.where(along, ~rows_outer | one_row, (rows_outer | one_column) & ~one_row)
        sharing = np.maximum(uses / np.where(along, shape["rows"], width), 1)
        prefetched = (tilings.knob("prefetch") > 0) & streams & (~staged | by_panel)
        lines = np.ceil(np.where(along, shape["vectors"], shape["rows"] / self.lanes) / sharing)
        events["prefetches"] += self._steps * tilings.knob("prefetch") * streams * lines
        if widest and in_memory:
            events["split loads"] += reads * self._straddles(widest, vector)
            self.overlaps["prefetched"][widest] = prefetched * 1.0
            self.overlaps["demanded"][widest] = ~prefetched * ~staged / sharing
        return {
            "is staged": staged,
            "is staged by panel": by_panel,
            "is prefetched": prefetched,
            "is weight": np.full(tilings.count, bool(widest and widest.is_weight)),
            "is packed": widest.panelled[vector] if widest else np.zeros(tilings.count),
            "is scattered": scattered,
            "uses": uses,
            "sharing": sharing,
            "stagings": times * staged,
            "block over L1": size / machine.l1_bytes,
            "block over L2": size / machine.l2_bytes,
            "depth step": step,
            "crowding": np.maximum(alignment(step) / np.maximum(used, CACHE_LINE), 1),
            "row alignment": row_alignment,
            "run": tilings.run_bytes(widest) if widest else size,
        }

    def _panel_traffic(self) -> None:
        """Counts cache misses as consecutive register tiles share one operand's panel and the other streams by."""
        tilings, shape, machine = self.tilings, self.shape, self.tilings.machine
        rows_outer = tilings.knob("rows_outer") > 0
        element = machine.vector_bytes / self.lanes / self._terms
        width = shape["vectors"] * np.where(shape["vector is reduced"], 1, self.lanes)

        def by_role(of_vector: np.ndarray, of_other: np.ndarray) -> np.ndarray:
            return np.where(rows_outer, [of_other, of_vector], [of_vector, of_other])

        held, streamed = by_role(width, shape["rows"])
        crowding = by_role(shape["vector operand crowding"], shape["other operand crowding"])
        _, block = by_role(shape["vector operand block over L1"], shape["other operand block over L1"])
        block = block * machine.l1_bytes
        panel, passing = [held, streamed] * crowding * shape["depth block"] * element
        multiplied = self.repeats * self.statement.points * element
        for name, capacity in (("L1", machine.l1_bytes), ("L2", machine.l2_bytes)):
            missing = overflow(np.maximum(block, passing) + panel, capacity)
            self.events[f"block misses of {name}"] += multiplied / held * missing
            self.events[f"panel misses of {name}"] += (
                multiplied / streamed * overflow(panel + passing, capacity)
            )
        shape["panel over L1"], shape["streamed over L2"] = panel / machine.l1_bytes, block / machine.l2_bytes
