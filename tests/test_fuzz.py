"""Random programs, shapes, strides, dtypes, decisions and schedules, through both emitters, against eager."""

import dataclasses
import math
import os
import random

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from random_programs import AtTheEnds, RandomProgram
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.capture.decompositions import decompositions
from tilewright.capture.lower import lower
from tilewright.driver.engines import engine_for
from tilewright.ir.expr import Tensor
from tilewright.ir.index import hint
from tilewright.ir.verifier import verify
from tilewright.passes.alternatives import WAYS, Chooser, Site
from tilewright.passes.lower import apply_schedule, space_of
from tilewright.passes.pipeline import optimise
from tilewright.passes.plan.plan import make_plan
from tilewright.passes.schedule.space import block_key
from tilewright.runtime.wrapper_codegen import executable

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "80"))
ROUNDING = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def random_engine(rng, device):
    if device.type == "cuda":
        return engine_for(device, None)
    if rng.random() < 0.15:
        return engine_for(torch.device("cpu"), "interpreter")
    engine = engine_for(torch.device("cpu"), "cpu")
    # LLVM splits vectors that are wider than the host's, so any CPU runs the tiles of AVX-512 and of NEON.
    vector_bytes, registers = rng.choice(((32, 16), (32, 16), (64, 32), (16, 32)))
    threads = rng.choice((1, 2, 16))
    bf16_dots = engine.machine.bf16_dots or vector_bytes == 64
    engine.machine = dataclasses.replace(
        engine.machine, vector_bytes=vector_bytes, registers=registers, threads=threads, bf16_dots=bf16_dots
    )
    return engine


def random_schedule(rng, kernel, engine):
    space = space_of(kernel, engine.machine)
    schedule = space.sample(rng) if rng.random() < 0.6 else space.default
    assert space.is_legal(schedule)
    steps = math.prod(-(-hint(axis.extent) // schedule[block_key(axis)]) for axis in space.axes)
    # The interpreter takes a millisecond for each step, and tiny blocks can make nested loops take seconds.
    most = 100 if engine.machine.is_gpu and engine.device.type == "cpu" else 10**7
    return schedule if steps * schedule.get("split", 1) < most else space.default


def copy(tensor, device="cpu"):
    """With the same strides and offset."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone()).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class RandomChooser(Chooser):
    """Overrules about a third of the rules' proposals."""

    def __init__(self, seed):
        super().__init__({})
        self.rng, self.seen = random.Random(seed), set()

    def choose(self, kind, tensor, proposal, ways=None):
        if (site := Site(kind, tensor)) not in self.seen and self.rng.random() < (
            0.15 if kind == "op" else 0.5
        ):
            self.decisions[site] = self.rng.choice(ways or WAYS[kind])
        self.seen.add(site)
        return super().choose(kind, tensor, proposal, ways)


def compile_randomly(program, rng, chooser, device):
    mode = "symbolic" if rng.random() < 0.15 else "fake"
    function = torch.func.functionalize(lambda *inputs: program(*inputs))
    examples = [copy(x, device) for x in program.inputs]
    with device:
        graph = make_fx(function, decompositions(training=False), tracing_mode=mode)(*examples)
    graph.graph.eliminate_dead_code()
    captured, engine = lower(graph, strict=False), random_engine(rng, device)
    verify(captured.program)
    inputs = enumerate(captured.program.inputs[: len(program.inputs)])
    frozen = {
        x
        for i, x in inputs
        if i and isinstance(x, Tensor) and i not in program.mutated and rng.random() < 0.8
    }
    frozen = frozenset(frozen if rng.random() < 0.3 else ())
    optimised = optimise(captured.program, engine.machine, frozen, allows_aten=True, chooser=chooser)
    scheduled = {}
    for kernel in dict.fromkeys(instance.kernel for instance in optimised.instances):
        scheduled[kernel] = apply_schedule(kernel, random_schedule(rng, kernel, engine), engine.machine)
        for checked in (kernel, *scheduled[kernel].programs):
            verify(checked)
    return executable(make_plan(optimised, scheduled), engine, captured.constants)


def check(seed, at_the_ends=False, decides=False, device="cpu"):
    rng = random.Random(seed)
    program = RandomProgram(rng, most_steps=4 if at_the_ends else 11)
    floats = [
        value.tensor for value in program.values if value.tensor.is_floating_point() and value.tensor.numel()
    ]
    # One rounding of the largest intermediate, in its own type, is within the rights of any order of summation.
    rounding = max((ROUNDING[x.dtype] * max(x.abs().max().item(), 1) for x in floats), default=0)
    program = AtTheEnds(program) if at_the_ends else program
    ours, eagers, wides = ([copy(x, own) for x in program.inputs] for own in (device, "cpu", "cpu"))
    wides = [x.double() if x.is_floating_point() else x for x in wides]
    run = compile_randomly(program, rng, RandomChooser(seed) if decides else Chooser(), torch.device(device))
    got = [x.cpu() for x in (*run(list(ours)), *ours)]
    want, precise = [*program(*eagers), *eagers], [*program(*wides, wide=True), *wides]
    for actual, expected, exact in zip(got, want, precise, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if not expected.is_floating_point() or not expected.numel():
            assert torch.equal(actual, expected)
        else:
            eagers_error = (expected - exact).abs().max().item()
            assert (actual - exact).abs().max().item() <= 4 * eagers_error + 2 * rounding


@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 2**32))
@example(18510)  # a staged panel is read from scratch
@example(18697)  # a running total must not take the place of its term
def test_random_programs_match_eager(seed):
    check(seed)


@settings(
    max_examples=EXAMPLES // 2, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.integers(0, 2**32))
def test_any_decisions_match_eager(seed):
    check(seed, decides=True)


@settings(
    max_examples=EXAMPLES // 3, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.integers(0, 2**32))
@example(55)  # these two overflow if any factor moves out of a sum
@example(85)
def test_inputs_near_the_ends_of_the_range_match_eager(seed):
    check(seed, at_the_ends=True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2 * EXAMPLES))
def test_random_programs_match_eager_on_a_gpu(seed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    check(seed, decides=seed % 4 == 0, device="cuda:0")
