"""Ranks a kernel's schedules and predicts their times, with no measurement."""

from __future__ import annotations

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from tilewright.costmodel.cpu.candidates import columns_of
from tilewright.costmodel.cpu.model import CpuModel
from tilewright.costmodel.cpu.prices import CLOCK, LAST_LEVEL, LAUNCH, Prices
from tilewright.costmodel.forest import (
    CostModelError,
    Forest,
    forests_in,
    load_forests,
    open_model,
    save_forests,
)
from tilewright.costmodel.gpu import model as gpu_model
from tilewright.costmodel.online_correction import corrected
from tilewright.costmodel.records import HOT, CacheState, Record
from tilewright.ir.dtypes import DType
from tilewright.ir.printer import to_text
from tilewright.ir.program import Kernel
from tilewright.passes.analysis.work import bytes_moved, flops
from tilewright.passes.lower import space_of
from tilewright.passes.schedule.space import Schedule
from tilewright.passes.target.machine import Machine

TRAINED = Path(__file__).parent / "trained"
SHIPPED = TRAINED / "cpu.npz"
FIRST_PRICES = TRAINED / "first-prices.json"  # of the first release's models, whose files hold none
CACHE_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 24, 12  # the most that one thread of a CPU moves
GREATEST_LEAF = 20  # no tree corrects a logarithm by nearly so much

log = logging.getLogger("tilewright")


@dataclass(frozen=True, eq=False)
class CostModel:
    """The trained models of CPUs and GPUs. The first three fields are those of `CpuModel`."""

    prices: Prices
    ranking: Forest
    level: Forest
    paces: Mapping[str, float] = field(default_factory=dict)  # a factor on the times of each kind of CPU
    gpu_forests: Mapping[str, Forest] | None = None  # in place of the shipped ones
    timings: tuple[Record, ...] = ()

    @cached_property
    def digest(self) -> str:
        """A hash that tells models apart, for the key of anything that is cached from one."""
        forests = (self.ranking, self.level, *(self.gpu_forests or gpu_model.shipped()).values())
        leaves = b"".join(forest.leaves.tobytes() for forest in forests)
        return hashlib.sha256(repr((self.prices, self.paces)).encode() + leaves).hexdigest()

    def seconds(
        self, kernel: Kernel, machine: Machine, schedules: Sequence[Schedule], cache: CacheState = HOT
    ) -> np.ndarray:
        """The predicted time of each schedule. The least is the one that ranks first."""
        space, text = space_of(kernel, machine), to_text(kernel) if self.timings else ""
        own = (x for x in self.timings if (x.kernel, x.machine) == (text, machine))
        timed = [record for record in own if space.is_legal(record.schedule)]
        everything = [*(record.schedule for record in timed), *schedules]
        logarithms = self._for(machine).log_seconds(kernel, machine, everything, cache)
        logarithms += math.log(self._pace(machine))
        if timed:
            measured = np.array([record.seconds for record in timed])
            logarithms = corrected(columns_of(space, everything), logarithms, measured)
        return np.exp(logarithms[len(timed) :])

    def rank(self, kernel: Kernel, machine: Machine, cache: CacheState = HOT) -> list[Schedule]:
        """The most promising legal schedules, best first."""
        return self._for(machine).rank(kernel, machine, cache)

    def best(self, kernel: Kernel, machine: Machine, cache: CacheState = HOT) -> Schedule:
        """The schedule that `tune="predict"` takes."""
        return self._for(machine).best(kernel, machine, cache)

    def least_seconds(self, kernel: Kernel, machine: Machine, cache: CacheState = HOT) -> float:
        """The kernel's bound: the time of its arithmetic or of its traffic, at the machine's peak rates."""
        if machine.is_gpu:
            gpu = machine.gpu
            multiplies, bandwidth = gpu.tensor_multiplies * machine.threads * gpu.clock, gpu.bandwidth
        else:
            cycles = self.prices[CLOCK] * machine.threads / self._pace(machine)
            multiplies = 2 * machine.lanes(DType.f32) * cycles
            is_cold = cache.weights and cache.graph_bytes > self.prices[LAST_LEVEL]
            bandwidth = cycles * (MEMORY_BYTES_PER_CYCLE if is_cold else CACHE_BYTES_PER_CYCLE)
        return max(flops(kernel) / 2 / multiplies, bytes_moved(kernel) / bandwidth)

    def refitted(self, records: Sequence[Record]) -> CostModel:
        """This model, whose `seconds` for a kernel follow that kernel's timings."""
        return replace(self, timings=tuple(records))

    def save(self, path: Path) -> None:
        forests = {"ranking": self.ranking, "level": self.level}
        prices, paces = (np.array(json.dumps(x)) for x in (self.prices, self.paces))
        save_forests(path, forests, prices=prices, paces=paces)

    def _pace(self, machine: Machine) -> float:
        return self.paces.get(kind_of(machine), 1)

    def _for(self, machine: Machine) -> CpuModel | gpu_model.GpuModel:
        if machine.is_gpu:
            return gpu_model.GpuModel(self.gpu_forests)
        return CpuModel(self.prices, self.ranking, self.level)


def kind_of(machine: Machine) -> str:
    """What two CPUs have in common if they share a pace. It is stored, so its recipe never changes."""
    vectors = f"{machine.registers} x {machine.vector_bytes} B, dots of {machine.byte_dots}"
    return f"{vectors}, L1 {machine.l1_bytes}, L2 {machine.l2_bytes}"


def load_model(local: Path | None = None) -> CostModel:
    """The shipped model. A CPU's in the file `local`, and a GPU's beside it, take its place if they are there."""
    files = (local, local.with_name(gpu_model.SHIPPED.name)) if local else ()
    return _load(*((path, path.stat().st_mtime_ns) for path in files if path.exists()))


@lru_cache(maxsize=4)
def _load(*files: tuple[Path, int]) -> CostModel:
    """The model in some files. Each comes with the time of its last change, so that a new one is read."""
    model = _load() if files else read_model(SHIPPED)
    for path, _ in files:
        try:
            if path.name == gpu_model.SHIPPED.name:
                model = replace(model, gpu_forests=load_forests(path, ("registers", "shared", "spills")))
            else:
                model = read_model(path)
        except CostModelError as error:
            log.warning("%s. Using the shipped model; `tilewright train` makes a new one", error)
    return model


def read_model(path: Path) -> CostModel:
    """The CPU's model in a file. A damaged one raises `CostModelError`."""
    with open_model(path) as arrays:
        forests = forests_in(arrays)
        if "ranking 2" in forests:
            ranking, text = forests["ranking 2"], FIRST_PRICES.read_text("utf-8")
        else:
            ranking, text = forests["ranking"], arrays["prices"].item()
        prices = {name: float(price) for name, price in json.loads(text).items()}
        are_finite = all(0 <= price < math.inf for price in prices.values())
        if not are_finite or not all(prices[name] for name in (CLOCK, LAUNCH, LAST_LEVEL)):
            raise ValueError("a price is out of range")
        if any(abs(forest.leaves).max() > GREATEST_LEAF for forest in forests.values()):
            raise ValueError("a leaf is out of range")
        paces = json.loads(arrays["paces"].item()) if "paces" in arrays else {}
        if not all(0 < pace < math.inf for pace in paces.values()):
            raise ValueError("a pace is out of range")
        return CostModel(prices, ranking, forests["level"], paces)
