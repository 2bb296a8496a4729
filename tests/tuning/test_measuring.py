"""Real kernels are compiled, run and compared. Their times are made up, so no test depends on a clock."""

import gc
import itertools
import math
import random
from pathlib import Path

import pytest
import torch
from tuning_harness import instances_of

import tilewright
from tilewright.autotune.measure import Busy, Rejected
from tilewright.measure import bench
from tilewright.measure.inputs import matches
from tilewright.measure.timing import time_in_turns
from tilewright.passes.scheduling import apply_schedule, space_of
from tilewright.targets import engine_for


@pytest.fixture
def engine():
    return engine_for(torch.device("cpu"), None)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Every candidate runs once and is a tenth faster than the incumbent. Lists the measurements made."""
    calls = []

    def time_in_turns(samples):
        calls.append([sample() for sample in samples])
        return [1, 0.9][: len(samples)] if len(calls) < 6 else [1] * len(samples)

    monkeypatch.setattr(bench, "time_in_turns", time_in_turns)
    monkeypatch.setattr("tilewright.autotune.kernel_search.PATIENCE", 2)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    return calls


def update_cache(cache, position, new):
    cache.index_copy_(0, position, new)


def decay(weight, gradient):
    weight.mul_(0.9).sub_(gradient)


X, INTEGERS = torch.ones(24, 40), torch.ones(24, 40, dtype=torch.int64)
PROGRAMS = {
    "index": (lambda table, index: table[index] * 2, X, INTEGERS),
    "shifted index": (lambda table, index: table[index + 22], X, INTEGERS),
    "divisor": (lambda a, b: a // b, INTEGERS, INTEGERS + 1),
    "mask": (lambda x, mask: (x + (1 - mask) * torch.finfo(x.dtype).min).softmax(-1), X, INTEGERS),
    "root": (lambda x: x.log() + x.rsqrt(), X),
    "scatter": (update_cache, X.clone(), torch.arange(5), torch.ones(5, 40)),
    "in place": (decay, X.clone(), X),
    "bfloat16": (lambda a: (a @ a.T).tanh(), X.bfloat16()),
}


@pytest.mark.parametrize("name", [*PROGRAMS, "symbolic"])
def test_made_up_inputs_are_valid_and_other_schedules_agree_on_them(name, engine, timings):
    function, *inputs = PROGRAMS.get(name, (lambda a: (a @ a.T).sum(0), X))
    instances = instances_of(function, *inputs, machine=engine.machine, dynamic=name == "symbolic")
    measure = bench.Bench(instances, engine)
    for instance in instances:
        space = space_of(instance.kernel, engine.machine)
        assert measure(instance.kernel, [space.default, space.sample(random.Random(0))]) == [1, 0.9]
    assert len(timings) == len(instances) > 0


@pytest.mark.parametrize("fault", ["differs", "does not compile"])
def test_a_faulty_candidate_is_rejected(fault, engine, timings, monkeypatch):
    (right,) = instances_of(lambda x: x * 2, X, machine=engine.machine)
    (wrong,) = instances_of(lambda x: x * 2.001, X, machine=engine.machine)
    space = space_of(right.kernel, engine.machine)

    def miscompile(kernel, schedule, machine):
        if schedule is not space.default and fault != "differs":
            raise NotImplementedError(fault)
        return apply_schedule(kernel if schedule is space.default else wrong.kernel, schedule, machine)

    monkeypatch.setattr(bench, "apply_schedule", miscompile)
    candidate = {key: values[0] for key, values in space.choices.items()}
    with pytest.raises(Rejected, match=fault):
        bench.Bench([right], engine)(right.kernel, [space.default, candidate])
    assert timings == []


def test_one_wrong_element_among_a_million_is_a_mismatch():
    want = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0))
    want[:2] = torch.tensor([math.nan, -math.inf])
    assert matches(want * (1 + 1e-6), want, 1e-4)
    for position, value in ((0, 0), (1, math.inf), (2, want[2] + 0.01), (2, math.nan)):
        assert not matches(want.index_fill(0, torch.tensor(position), value), want, 1e-4)


def test_a_weight_is_timed_in_as_many_copies_as_the_graph_has_layers(engine, timings, monkeypatch):
    def layers(x, *weights):
        return [x := (x @ weight).relu() for weight in weights]

    weights = [torch.ones(256, 256) for _ in range(6)]
    instances = instances_of(layers, torch.ones(8, 256), *weights, machine=engine.machine)
    kernel, addresses, run = instances[1].kernel, set(), bench._Loaded.run

    def spy(self, tensors):
        addresses.update(tensor.data_ptr() for tensor in tensors if tensor.numel() == 256 * 256)
        run(self, tensors)

    measure, schedules = bench.Bench(instances, engine), [space_of(kernel, engine.machine).default]
    measure(kernel, schedules)
    monkeypatch.setattr(bench._Loaded, "run", spy)
    for _ in range(8):
        measure(kernel, schedules)
    assert len(addresses) == 7  # six layers' weights, and their activations rounded up


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_the_code_of_candidates_is_neither_kept_nor_cached(engine, timings, tmp_path):
    def executable_bytes():
        gc.collect()
        fields = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
        spans = (span.split("-") for span, rights, *rest in fields if "x" in rights and len(rest) == 3)
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    (instance,) = instances_of(lambda x: x * 2, X, machine=engine.machine)
    space, rng = space_of(instance.kernel, engine.machine), random.Random(0)

    def measure(count):
        measuring = bench.Bench([instance], engine)
        for _ in range(count):
            measuring(instance.kernel, [space.default, space.sample(rng)])

    measure(1)
    before = executable_bytes()
    measure(4)
    assert executable_bytes() <= before
    assert list(tmp_path.rglob("*.object")) == []


def linear(x, weight):
    return (x @ weight).relu()


def compile_linear(**options):
    """The source of its kernel, after checking its answer."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(48, 64, generator=generator), torch.randn(64, 32, generator=generator)]
    torch._dynamo.reset()
    compiled = torch.compile(linear, backend="tilewright", options={"strict": True, **options})
    torch.testing.assert_close(compiled(*inputs), linear(*inputs))
    return [kernel.source for kernel in tilewright.explain(linear, *inputs, **options).kernels]


def test_winners_are_remembered_until_a_larger_budget_is_given(timings):
    default = compile_linear()
    assert timings == []
    state = torch.get_rng_state()
    searched = compile_linear(tune="search", budget=600)
    assert torch.equal(torch.get_rng_state(), state)
    assert timings
    assert searched != default
    measured = len(timings)
    assert compile_linear(tune="search", budget=300) == compile_linear(tune="predict") == searched
    assert len(timings) == measured
    compile_linear(tune="search", budget=900)
    assert len(timings) > measured


def test_a_search_on_a_busy_machine_is_not_remembered(timings, monkeypatch, caplog):
    def busy(samples):
        raise Busy

    with monkeypatch.context() as patch:
        patch.setattr(bench, "time_in_turns", busy)
        assert compile_linear(tune="search") == compile_linear()
    assert "too busy" in caplog.text
    compile_linear(tune="search")
    assert timings


def test_the_interpreter_and_absent_hardware_keep_their_defaults(timings):
    pytest.importorskip("triton")
    compile_linear(tune="search", target="interpreter")
    assert tilewright.explain(linear, X, X.T, tune="search", target="cuda:90").kernels
    assert timings == []


class Timeline:
    def __init__(self):
        self.now = self.waiting = 0

    def sample(self, seconds, waits):
        steps = zip(itertools.cycle(seconds), itertools.cycle(waits))

        def run():
            seconds, wait = next(steps)
            self.now, self.waiting = self.now + seconds + wait, self.waiting + wait
            return seconds + wait

        return run

    def time(self, *samples):
        return time_in_turns(samples, waited=lambda: self.waiting, clock=lambda: self.now)


def test_rounds_in_which_threads_waited_are_left_out():
    line = Timeline()
    assert line.time(line.sample([1e-3], [0, 0, 7e-3]), line.sample([9e-4], [0])) == [1e-3, 9e-4]


@pytest.mark.parametrize(("seconds", "waits"), [([1e-3], [7e-3]), ([1e-3, 8e-3, 16e-3], [0])])
def test_timings_in_steps_of_a_time_slice_are_not_trusted(seconds, waits):
    line = Timeline()
    with pytest.raises(Busy):
        line.time(line.sample(seconds, waits))
