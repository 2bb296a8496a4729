"""The search against a made-up machine, on a clock that only measurements advance."""

import logging
import math
import random
from collections import Counter

import numpy as np
import optuna
import pytest
import torch
from tuning_harness import MACHINE, matmul_kernel

from tilewright.autotune.graph_search import MAX_BUSY, Task, search_graph
from tilewright.autotune.kernel_search import PATIENCE
from tilewright.autotune.measure import Busy, Rejected
from tilewright.passes.scheduling import space_of

COST = 0.25  # of one measurement


@pytest.fixture(scope="module")
def kernels():
    return [matmul_kernel(96, 256, 128), matmul_kernel(64, 128, 256), matmul_kernel(48, 64, 64)]


def default_of(kernel):
    return space_of(kernel, MACHINE).default


class FakeMachine:
    def __init__(self, seconds):
        self.seconds, self.now, self.calls = seconds, 0.0, []

    def measure(self, kernel, schedules):
        assert all(map(space_of(kernel, MACHINE).is_legal, schedules))
        self.now += COST
        self.calls.append((kernel, schedules))
        return [self.seconds(kernel, schedule) for schedule in schedules]

    def search(self, instances, budget):
        tasks = [Task(kernel, count, default_of(kernel)) for kernel, count in instances.items()]
        return search_graph(tasks, MACHINE, self.measure, budget, clock=lambda: self.now)


def bowl(kernel, schedule):
    """Fastest, at 1, when three choices are each one place from their defaults."""
    space, seconds = space_of(kernel, MACHINE), 1
    for key in ("unroll", "pack", "block_m"):
        place = space.choices[key].index
        seconds *= 1 + 0.3 * abs(place(schedule[key]) - abs(place(space.default[key]) - 1))
    return seconds


def test_the_search_finds_the_optimum(kernels):
    assert bowl(kernels[0], default_of(kernels[0])) > 1.5
    outcome = FakeMachine(bowl).search({kernels[0]: 1}, budget=30)
    assert bowl(kernels[0], outcome.winners[kernels[0]]) == 1
    assert not outcome.disturbed


@pytest.mark.parametrize("budget", [0, 0.1, 1.1, 3])
def test_no_measurement_starts_after_the_budget(kernels, budget):
    machine = FakeMachine(bowl)
    machine.search(dict.fromkeys(kernels, 1), budget)
    assert len(machine.calls) == math.ceil(budget / COST)


def test_the_budget_goes_to_the_kernels_that_take_the_time(kernels):
    slow, repeated, negligible = kernels
    machine = FakeMachine(lambda kernel, _: {slow: 3, repeated: 1, negligible: 0.01}[kernel])
    machine.search({slow: 1, repeated: 12, negligible: 1}, budget=9)
    trials = [kernel for kernel, schedules in machine.calls if len(schedules) == 2]
    assert trials[0] == repeated
    counts = Counter(trials)
    assert counts[repeated] > 2 * counts[slow] > 0
    assert counts[negligible] == 0


def test_a_search_that_stops_improving_ends_early_and_keeps_the_default(kernels):
    machine = FakeMachine(lambda kernel, schedule: 1 if schedule == default_of(kernel) else 0.99)
    assert machine.search({kernels[0]: 1}, budget=1000).winners == {}
    candidates = [tuple(sorted(schedules[1].items())) for _, schedules in machine.calls[1:]]
    assert len(candidates) == len(set(candidates)) == PATIENCE


def test_one_lucky_timing_does_not_win(kernels):
    seen = []

    def lucky_at_first(kernel, schedule):
        seen.append(schedule)
        return 0.5 if seen.count(schedule) == 1 and schedule != default_of(kernel) else 1

    assert FakeMachine(lucky_at_first).search({kernels[0]: 1}, budget=3).winners == {}


def test_rejected_candidates_are_skipped(kernels):
    def picky(kernel, schedule):
        if schedule["pack"] != default_of(kernel)["pack"]:
            raise Rejected("wrong")
        return bowl(kernel, schedule)

    machine = FakeMachine(picky)
    winner = machine.search({kernels[0]: 1}, budget=15).winners[kernels[0]]
    assert winner["pack"] == default_of(kernels[0])["pack"]
    assert any(schedules[-1]["pack"] != winner["pack"] for _, schedules in machine.calls)


def test_a_kernel_that_cannot_be_measured_leaves_the_others_their_search(kernels):
    def partly(kernel, schedule):
        if kernel == kernels[0]:
            raise Rejected("no valid inputs")
        return bowl(kernel, schedule)

    assert list(FakeMachine(partly).search(dict.fromkeys(kernels[:2], 1), budget=6).winners) == [kernels[1]]


def test_the_search_gives_up_on_a_busy_machine(kernels):
    def busy(kernel, schedule):
        raise Busy

    machine = FakeMachine(busy)
    outcome = machine.search(dict.fromkeys(kernels, 1), budget=1000)
    assert (outcome.winners, outcome.disturbed, len(machine.calls)) == ({}, True, MAX_BUSY)


def test_a_disturbed_measurement_is_repeated(kernels):
    def once_busy(kernel, schedule):
        if len(machine.calls) == 2:
            raise Busy
        return 1

    machine = FakeMachine(once_busy)
    assert not machine.search({kernels[0]: 1}, budget=1).disturbed
    assert machine.calls[1] == machine.calls[2] != machine.calls[3]


def test_the_search_leaves_no_trace(kernels, capfd):
    def state():
        generators = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
        return generators, optuna.logging.get_verbosity(), torch.get_num_threads()

    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("optuna").addHandler(handler)
    before = state()
    try:
        FakeMachine(bowl).search({kernels[0]: 1}, budget=6)
    finally:
        logging.getLogger("optuna").removeHandler(handler)
    assert state() == before
    assert (records, *capfd.readouterr()) == ([], "", "")
