"""Consecutive launches as one native call: the tables that `driver.ll` walks."""

from __future__ import annotations

import ctypes
import itertools
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from tilewright.cpu.threads import Team, team_size
from tilewright.ir.errors import error_for
from tilewright.ir.index import Idx, Symbol, maximum, product
from tilewright.ir.node import substitute
from tilewright.ir.tile import TileProgram
from tilewright.passes.plan.memory import assign_slots
from tilewright.passes.plan.plan import Launch, Part
from tilewright.runtime import arena
from tilewright.runtime.arena import aligned, scratch_offsets
from tilewright.runtime.engine import Pinned
from tilewright.runtime.sizes import size_function
from tilewright.support.cores import most_threads

# Positions in a job's pointers. A size is added to the first, which is 0.
NOTHING, ARENA, FIRST_STEP, FIRST_EXTERNAL = range(4)
STEPS_PER_CALL = 64  # of a loop
STATUS = 9
WORD = 8


class _Tables(NamedTuple):
    words: array[int]  # the launches come first
    arena_bytes: int
    most_tasks: int
    row: int  # the length of a row of counters


class LaunchTable:
    """Runs some launches. Call it with the tensors of the external buffers, and the values of the symbols.

    The last of those tensors may come after the sizes, in `Pinned` tuples.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        external: Sequence[str],
        symbols: Sequence[Symbol],
        address_of: Callable[[TileProgram], int],
        team: Team,
    ) -> None:
        self._team, self._most_threads, self._symbols = team, most_threads(), symbols
        self._launches = tuple(launches)
        self._parts = [part for launch in launches for part in launch.parts]
        self._functions = [address_of(part.program) for part in self._parts]
        self._external = {name: FIRST_EXTERNAL + number for number, name in enumerate(external)}
        self._slots, slot_sizes = assign_slots(launches, set(external))
        self._scratch_bytes = max(scratch_offsets(part.program)[-1] for part in self._parts)
        per_part = [index for part in self._parts for index in (_tasks(part), *part.sizes)]
        self._slot_count = len(slot_sizes)
        self._evaluate = size_function([*slot_sizes, *per_part], symbols)
        self._tables = lru_cache(maxsize=64)(self._make_tables)

    def __call__(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, ...], *pinned: Pinned) -> None:
        self._run(self._tables(sizes), 0, 1, tensors, pinned)

    def loop(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, ...], *pinned: Pinned) -> None:
        """Runs the launches once for each value of the first symbol that is less than the one given."""
        tables = self._tables((0, *sizes[1:]), self._symbols[0])
        for first in range(0, sizes[0], STEPS_PER_CALL):
            self._run(tables, first, min(sizes[0] - first, STEPS_PER_CALL), tensors, pinned)

    def _run(
        self,
        tables: _Tables,
        first: int,
        steps: int,
        tensors: Sequence[torch.Tensor],
        pinned: Sequence[Pinned],
    ) -> None:
        words, arena_bytes, most_tasks, row = tables
        threads = team_size(self._most_threads) if most_tasks > 1 else 1
        counter_bytes = WORD * row * (threads + 1)
        memory = arena.acquire(arena_bytes + counter_bytes + self._scratch_bytes * threads)
        start = memory.data_ptr()
        counters = start + arena_bytes
        ctypes.memset(counters, 0, counter_bytes)
        job = array(
            "q",
            (
                *(words.buffer_info()[0], steps * len(self._launches), counters, row),
                *(counters + counter_bytes, self._scratch_bytes, *self._team.openmp, 0),
                *(0, start, first, *map(torch.Tensor.data_ptr, tensors)),
            ),
        )
        for group in pinned:
            job.extend(group.addresses)
        self._team.run(job.buffer_info()[0], threads)
        arena.release(memory)
        if job[STATUS]:
            raise error_for(job[STATUS])

    def _make_tables(self, sizes: tuple[int, ...], counter: Symbol | None = None) -> _Tables:
        """Three tables in one array: the driver's `%Launch` records, its `%Part` records, and their arguments."""
        steps, known = STEPS_PER_CALL if counter else 1, self._evaluate(*sizes)
        values, functions = itertools.cycle(known[self._slot_count :]), itertools.cycle(self._functions)
        starts = list(
            itertools.accumulate((aligned(max(n, 0)) for n in known[: self._slot_count]), initial=0)
        )
        argument_count = sum(len(part.operands) + len(part.sizes) for part in self._parts)
        words = (
            array("q", [0]) * steps * (2 * len(self._launches) + 4 * len(self._parts) + 2 * argument_count)
        )
        parts_at = words.buffer_info()[0] + WORD * steps * 2 * len(self._launches)
        arguments_at = parts_at + WORD * steps * 4 * len(self._parts)
        launches, parts, arguments = array("q"), array("q"), array("q")
        for step, launch in itertools.product(range(steps), self._launches):
            first_part, total = parts_at + WORD * len(parts), 0
            for part in launch.parts:
                first, total = total, total + next(values)
                parts.extend((next(functions), arguments_at + WORD * len(arguments), first, total))
                for operand in part.operands:
                    name, skipped = operand.memory.name, operand.start * operand.memory.dtype.size
                    if name in self._slots:
                        arguments.extend((ARENA, starts[self._slots[name]] + skipped))
                    else:
                        arguments.extend((self._external[name], skipped))
                for size, value in zip(part.sizes, values, strict=False):
                    arguments.extend((FIRST_STEP, step) if size is counter else (NOTHING, value))
            launches.extend((first_part, total))
        memoryview(words)[:] = launches + parts + arguments  # in place, since they hold its addresses
        return _Tables(words, starts[-1], max(launches[1::2]), aligned(WORD * len(launches) // 2) // WORD)


def _tasks(part: Part) -> Idx:
    count = product(maximum(axis.extent, 0) for axis in part.program.grid)
    return substitute(count, dict(zip(part.program.symbols, part.sizes, strict=True)))
