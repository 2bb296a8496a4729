"""Describes a kernel under many schedules by numbers that bear on its time on a CPU. Nothing is compiled.

The machine enters through ratios to its caches, registers, vectors and threads, so that what is learnt on one
carries to others. Stored models know features and events by name, so one that changes its meaning needs a new name.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from tilewright.costmodel.cpu.gemm_cost import GemmCost
from tilewright.costmodel.cpu.kernel_summary import Access, KernelSummary
from tilewright.costmodel.cpu.loop_cost import LoopCost
from tilewright.costmodel.cpu.prices import CLOCK, LAST_LEVEL, LAUNCH, Prices
from tilewright.costmodel.cpu.tilings import Tilings, overflow, product
from tilewright.costmodel.forest import Columns
from tilewright.ir.expr import Reduce
from tilewright.passes.target.machine import CACHE_LINE, Machine

COUNTED = ("expsum", "max", "sum", "load", "guarded load", "indirect", "cast", "where")


def machine_features(machine: Machine) -> dict[str, float]:
    return {
        "threads": machine.threads,
        "vector bytes": machine.vector_bytes,
        "registers": machine.registers,
        "L1 bytes": machine.l1_bytes,
        "L2 bytes": machine.l2_bytes,
        "byte dots": machine.byte_dots,
        "bf16 dots": machine.bf16_dots,
    }


class Description:
    """The features of some schedules, of which the first is the default. `seconds` has their analytic estimates."""

    def __init__(self, analysis: KernelSummary, choices: Mapping[str, np.ndarray], prices: Prices) -> None:
        self._analysis, self._tilings = analysis, (tilings := Tilings(analysis, choices))
        self._choices, self._prices = choices, prices
        laid_along: dict[Reduce, np.ndarray] = {}
        self._loops = []
        self.events = self._traffic()
        for statement in analysis.statements:
            kind = GemmCost if len(statement.values) == 2 else LoopCost
            self._loops.append(loop := kind(statement, tilings, laid_along))
            self.events |= {name: self.events.get(name, 0) + count for name, count in loop.events.items()}
            if statement.reduction:
                laid_along[statement.reduction] = loop.vector
        self.events |= self._overlaps()
        self.busy = tilings.busy_threads()
        self.launches = 1 + (tilings.split > 1)
        self._spent = self._priced(self.events)
        self._cycles = np.maximum(sum(self._spent.values()), 1)
        self.seconds = (self._cycles / self.busy + prices[LAUNCH] * self.launches) / prices[CLOCK]

    def _priced(self, events: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The cycles of each kind of event. One that is newer than the model is free: its trees make up for it."""
        return {name: count * self._prices.get(name, 0) for name, count in events.items()}

    def _traffic(self) -> dict[str, np.ndarray]:
        analysis, tilings, machine = self._analysis, self._tilings, self._analysis.machine
        sizes = np.array([access.size for access in analysis.accesses], dtype=float)
        evicted = overflow(analysis.cache.graph_bytes, self._prices[LAST_LEVEL])
        cold = np.array([access.is_weight for access in analysis.accesses]) * evicted
        cold = np.maximum(cold, overflow(analysis.bytes, self._prices[LAST_LEVEL]))
        into_l1, into_l2 = tilings.refetches((machine.l1_bytes, machine.l2_bytes))
        into_l1 = into_l1 * overflow(analysis.bytes, machine.l1_bytes)
        into_l2 = into_l2 * np.maximum(overflow(analysis.bytes / machine.threads, machine.l2_bytes), cold)
        self._runs = np.stack([tilings.run_bytes(access) for access in analysis.accesses], axis=1)
        runs = sizes / np.maximum(self._runs, CACHE_LINE)
        far = {
            "misses of L2": into_l2 * sizes,
            "from memory": np.tile(cold * sizes, (tilings.count, 1)),
            "runs from memory": runs * cold,
            "runs from L3": runs * into_l2,
        }
        self._waits = np.sum(list(self._priced(far).values()), axis=0)
        stored = analysis.statements[-1].values[0].accesses[0]
        run = tilings.run_bytes(stored)
        is_shared = (machine.threads > 1) * (tilings.tasks > 1) * (run % CACHE_LINE > 0)
        return {name: count.sum(axis=1) for name, count in far.items()} | {
            "misses of L1": into_l1 @ sizes,
            "shared lines": is_shared * stored.size / run,
            "tasks": tilings.tasks,
            "merged": (tilings.split > 1) * tilings.split * product(analysis.extents, analysis.own),
        }

    def _overlaps(self) -> dict[str, np.ndarray]:
        """Cycles of waiting for an operand that are spent multiplying too. They are savings, so negative."""
        saved = {"prefetched": np.zeros(self._tilings.count), "demanded": np.zeros(self._tilings.count)}
        for loop in (x for x in self._loops if isinstance(x, GemmCost)):
            for name, shares in loop.overlaps.items():
                for access, share in shares.items():
                    wait, work = self._waits[:, self._analysis.accesses.index(access)], share * loop.cycles
                    saved[name] -= wait * work / np.hypot(wait, work + 1)
        return saved

    def columns(self) -> Columns:
        """All features, and each one's change from the default, which is what compares across kernels."""
        own = np.array(list(self._own.values()), dtype=np.float32)
        # A logarithm that takes zero and negative numbers too. In float32 its last bit would depend on the CPU.
        scaled = np.arcsinh(20 * own, dtype=np.float64).astype(np.float32)
        changes = zip((f"{name} change" for name in self._own), scaled - scaled[:, :1], strict=True)
        return {**self._common, **self._own, **dict(changes)}

    def changes(self) -> np.ndarray:
        """How many choices differ from the default's."""
        return sum((values != values[0] for values in self._choices.values()), np.zeros(self._tilings.count))

    def keeps_vectors(self) -> np.ndarray:
        """Whether every statement runs along the same axis as under the default, and fills its vectors as well."""
        axes = np.array([self._tilings.knob("vector"), *(loop.vector for loop in self._loops)])
        used = np.array([loop.shape["vector use"] for loop in self._loops])
        return (axes == axes[:, :1]).all(axis=0) & (used >= 0.9 * used[:, :1]).all(axis=0)

    def of_first(self) -> Columns:
        """The features of the first schedule alone."""
        return {**self._common, **{name: values[:1] for name, values in self._own.items()}}

    @cached_property
    def _common(self) -> dict[str, float]:
        analysis, machine = self._analysis, self._analysis.machine
        weights = sum(access.size for access in analysis.accesses if access.is_weight)
        return {
            **machine_features(machine),
            "lanes": analysis.lanes,
            "work": analysis.work,
            "work per byte": analysis.work / max(analysis.bytes, 1),
            "bytes over L2": analysis.bytes / machine.l2_bytes,
            "share of weights": weights / max(analysis.bytes, 1),
            "graph bytes": analysis.cache.graph_bytes,
            "contractions": len(analysis.loop_nest.contractions),
            "inner axes": len(analysis.loop_nest.inner),
            "symbolic axes": analysis.symbolic.sum(),
            "narrowest element": min(access.element_bytes for access in analysis.accesses),
            **{f"{kind} count": analysis.kinds[kind] for kind in COUNTED},
        }

    @cached_property
    def _own(self) -> dict[str, np.ndarray]:
        analysis, tilings, machine = self._analysis, self._tilings, self._analysis.machine
        tile_bytes = sum(map(tilings.tile_bytes, analysis.accesses))
        by_size = np.argsort([-access.size for access in analysis.accesses], kind="stable")
        features = {f"share of {name}": cycles / self._cycles for name, cycles in self._spent.items()}
        features |= {name: tilings.knob(name) for name in analysis.space.features}
        features |= {
            "estimate": self.seconds * 1e9,
            "cycles per work": self._cycles * analysis.lanes / max(analysis.work, 1),
            "balance": self.busy / machine.threads,
            "tasks per thread": tilings.tasks / machine.threads,
            "cycles per task": self._cycles / tilings.tasks,
            "split": tilings.split,
            "choices changed": self.changes(),
            "serial blocks": product(tilings.counts, tilings.serial),
            "inner blocks": product(tilings.counts, analysis.inner),
            "ragged axes": tilings.ragged.sum(axis=1),
            "tile over L1": tile_bytes / machine.l1_bytes,
            "tile over L2": tile_bytes / machine.l2_bytes,
            "result over L1": product(tilings.blocks, analysis.own) * 4 / machine.l1_bytes,
            "result run": tilings.run_bytes(analysis.statements[-1].values[0].accesses[0]),
        }
        outermost = np.where(tilings.parallel, tilings.depths, 1 << 10).argmin(axis=1)
        innermost = np.where(tilings.parallel | tilings.serial, tilings.depths, -1).argmax(axis=1)
        for place, at in enumerate(by_size[:2]):
            features[f"access {place} run"] = self._runs[:, at]
            for name, axis in (("threads", outermost), ("tasks", innermost)):
                step = _step(tilings, analysis.accesses[at], axis)
                features[f"access {place} step of {name}"] = np.where(tilings.parallel.any(axis=1), step, -1)
        heaviest = sorted(self._loops, key=lambda loop: -loop.statement.points)
        contractions = [loop for loop in heaviest if len(loop.statement.values) == 2]
        others = [loop for loop in heaviest if len(loop.statement.values) == 1]
        for role, loop in (*zip(("first", "second"), contractions, strict=False), ("sweep", others[0])):
            features |= {f"{role} {name}": value for name, value in loop.shape.items()}
        return features


def _step(tilings: Tilings, access: Access, axis: np.ndarray) -> np.ndarray:
    """How many tiles on an access moves from one block of an axis to the next. It is 0 if the data is shared."""
    step = access.strides[axis] * tilings.at(tilings.blocks, axis) * access.element_bytes
    return np.where(np.isnan(step), 1, step / tilings.tile_bytes(access))
