"""Keeps what `freeze` computes from weights, for as long as the weights are alive and unchanged.

The store is shared by all graphs, so a second input shape packs nothing again.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.formats import packer
from tilewright.ir.arithmetic import torch_dtype
from tilewright.ir.expr import Tensor
from tilewright.passes.packing import Packing
from tilewright.passes.plan import Launch
from tilewright.runtime.engine import Engine, Pinned, Runner

Tensors = tuple[torch.Tensor, ...]

_SMALL_BUFFER_BYTES = 16 << 10

_version = operator.attrgetter("_version")
_unique = itertools.count()
_lock = threading.RLock()
_store: WeakIdKeyDictionary = WeakIdKeyDictionary()  # weight -> {what was computed -> _Entry}
_preparations: weakref.WeakSet[Preparation] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):  # a child would wait for ever for a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _stamp(weights: Sequence[torch.Tensor]) -> object:
    """Equal stamps mean that nothing has visibly written to the weights or moved them."""
    try:
        return (*map(torch.Tensor.data_ptr, weights), *map(_version, weights), *_contents(weights))
    except RuntimeError:  # an inference tensor does not count its writes
        return next(_unique)


def _contents(weights: Sequence[torch.Tensor]) -> list[bytes]:
    """Of the small buffers on the host. Batch norm writes its running statistics without counting the write."""
    return [
        ctypes.string_at(x.data_ptr(), x.nbytes)
        for x in weights
        if type(x) is torch.Tensor and x.nbytes <= _SMALL_BUFFER_BYTES and x.is_cpu and x.is_contiguous()
    ]


@cache
def _watch_fused_optimisers() -> None:
    """Unlike the others, they do not count their writes unless they are compiled."""

    def count_writes(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            fused = (x for group in optimiser.param_groups if group.get("fused") for x in group["params"])
            torch.autograd.graph.increment_version([x for x in fused if x.grad is not None])

    register_optimizer_step_post_hook(count_writes)


@dataclass
class _Entry:
    stamp: object
    results: Tensors
    held: list[Any]  # storages, so that no other takes their addresses; and references that drop the entry


def _remember(table: dict[Any, _Entry], key: Any, weights: Sequence[torch.Tensor], results: Tensors) -> None:
    references = [weakref.ref(weight, lambda _: table.pop(key, None)) for weight in weights]
    table[key] = _Entry(
        _stamp(weights), results, [*references, *(weight.untyped_storage() for weight in weights)]
    )


def refresh(model: torch.nn.Module) -> None:
    """Make `freeze` read the model's weights again at the next call.

    Call it after a write that PyTorch does not record: one through `.data`, NumPy or a raw pointer.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"refresh takes an nn.Module, not {type(model).__name__}")
    attributes = (value for module in model.modules() for value in vars(module).values())
    stale = set(map(id, (*model.parameters(), *model.buffers(), *attributes)))
    # The packed copy of a weight that was freed is the only one.
    stale -= {id(x) for x in (*model.parameters(), *model.buffers()) if packer.is_freed(x)}
    with _lock:
        for table in list(_store.values()):
            for key in [key for key in table if stale.intersection(key[-1])]:
                del table[key]
        for preparation in _preparations:
            preparation.recent.clear()


class _Recipe(ABC):
    """Computes some tensors from frozen ones, unless the store has them."""

    reads: list[str]
    writes: list[str]
    identity: object

    def results(self, weights: Tensors) -> Tensors:
        table = _store.setdefault(weights[0], {})
        key = (self.identity, tuple(map(id, weights)))
        if key not in table or not self.is_current(table[key], weights):
            table.pop(key, None)
            # Results are the weights of later recipes, so they need versions.
            with torch.inference_mode(False), torch.no_grad():
                results = self.compute(weights)
            _remember(table, key, weights, results)
        return table[key].results

    def is_current(self, entry: _Entry, weights: Tensors) -> bool:
        return entry.stamp == _stamp(weights)

    @abstractmethod
    def compute(self, weights: Tensors) -> Tensors: ...


class _Packer(_Recipe):
    def __init__(self, packing: Packing, engine: Engine) -> None:
        self.reads, self.writes = [packing.source.name], [tensor.name for tensor in packing.results]
        self.identity = (packing.arrangement, packing.layout)
        self._packing, self._engine = packing, engine

    def is_current(self, entry: _Entry, weights: Tensors) -> bool:
        (weight,) = weights
        if packer.is_freed(weight):
            return True
        if self._packing.frees_source:
            return False
        # Writes to an inference tensor can't be seen, and rounding it again at each call would take too long.
        if weight.is_inference():
            return entry.held[-1].data_ptr() == weight.untyped_storage().data_ptr()
        return super().is_current(entry, weights)

    def compute(self, weights: Tensors) -> Tensors:
        (weight,) = weights
        results = packer.pack(self._packing, weight, self._engine.allocate_weight)
        if self._packing.frees_source:
            _store[weight].clear()  # other entries would keep its memory alive
            packer.free(weight)
        return results


class _Kernel(_Recipe):
    def __init__(self, launches: Sequence[Launch], engine: Engine) -> None:
        parts = [part for launch in launches for part in launch.parts]
        self.memory = {operand.memory.name: operand.memory for part in parts for operand in part.operands}
        written = frozenset().union(*(part.writes for part in parts))
        self.reads = [name for name in self.memory if name not in written]
        self.writes = [name for name in self.memory if name in written]
        self.identity = (
            tuple(part.kernel for part in parts),
            tuple(operand.start for part in parts for operand in part.operands),
        )
        self._engine = engine
        self._runners: list[Runner] = [
            engine.load([launch], self.reads + self.writes, []) for launch in launches
        ]

    def compute(self, weights: Tensors) -> Tensors:
        results = tuple(self._allocate(self.memory[name]) for name in self.writes)
        for runner in self._runners:
            runner(weights + results, ())
        return results

    def _allocate(self, memory: Tensor) -> torch.Tensor:
        assert isinstance(memory.numel, int)
        return self._engine.allocate_weight(memory.numel, torch_dtype(memory.dtype))


class Preparation:
    """Call it with the tensors named by `sources`, for those named by `results`."""

    def __init__(
        self, steps: Sequence[Sequence[Launch] | Packing], engine: Engine, needed: Collection[str]
    ) -> None:
        self._recipes = [_Packer(x, engine) if isinstance(x, Packing) else _Kernel(x, engine) for x in steps]
        made = dict.fromkeys(name for recipe in self._recipes for name in recipe.writes)
        self.sources = list(
            dict.fromkeys(name for r in self._recipes for name in r.reads if name not in made)
        )
        self.results = [name for name in made if name in needed]
        self.recent: dict[tuple[int, ...], _Entry] = {}  # one graph serves every instance of a class
        with _lock:
            _preparations.add(self)
            _watch_fused_optimisers()

    def __call__(self, weights: Tensors) -> Tensors:
        key = tuple(map(id, weights))
        entry = self.recent.get(key)
        if entry is not None and entry.stamp == _stamp(weights):
            return entry.results
        with _lock:
            self.recent.pop(key, None)
            known = dict(zip(self.sources, weights, strict=True))
            for recipe in self._recipes:
                known |= zip(
                    recipe.writes, recipe.results(tuple(known[name] for name in recipe.reads)), strict=True
                )
            results = Pinned(known[name] for name in self.results)
            _remember(self.recent, key, weights, results)
            return results
