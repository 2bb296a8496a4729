import os
import subprocess
import sys
import threading

import pytest
import torch
from support import Compiled, relative_error

import tilewright
from tilewright.driver.ranges import RangePlanner
from tilewright.ir.index import hint
from tilewright.support import background


@pytest.fixture
def plans(monkeypatch):
    """The plans of the further ranges, as they get compiled."""
    made, original = [], RangePlanner.plan
    monkeypatch.setattr(RangePlanner, "plan", lambda *args: made.append(original(*args)) or made[-1])
    return made


def linear_at(compiled, layer, rows):
    x = torch.randn(rows, layer.in_features)
    torch._dynamo.mark_dynamic(x, 0)
    assert relative_error(compiled(x), layer(x)) < 1e-6


def test_each_range_of_rows_gets_its_own_schedule_when_it_is_first_called(plans):
    layer = torch.nn.Linear(200, 256)
    compiled = Compiled(layer, freeze=True)
    for rows, ranges in [(3, 0), (7, 0), (600, 1), (2, 1), (5000, 1), (20, 2)]:
        linear_at(compiled, layer, rows)
        assert len(plans) == ranges
    (first,), (large,) = compiled.parts, plans[0].launches[0].parts
    assert [hint(part.kernel.axes[0].extent) for part in (first, large)] == [3, 1024]
    assert first.schedule != large.schedule
    assert len(compiled.graphs) == 1


def test_a_range_that_fails_to_compile_keeps_the_first_schedules(monkeypatch, caplog):
    monkeypatch.setattr(RangePlanner, "plan", None)
    layer = torch.nn.Linear(20, 16)
    compiled = Compiled(layer, strict=False)
    for rows in (3, 100, 101):
        linear_at(compiled, layer, rows)
    assert caplog.text.count("keeps other schedules") == 1


def test_under_strict_that_fault_is_raised(monkeypatch):
    monkeypatch.setattr(RangePlanner, "plan", lambda *_: 1 / 0)
    layer = torch.nn.Linear(20, 16)
    linear_at(compiled := Compiled(layer), layer, 3)
    with pytest.raises(ZeroDivisionError):
        linear_at(compiled, layer, 100)
    linear_at(compiled, layer, 2)


def test_a_kernel_that_takes_no_time_shares_its_code_between_ranges():
    def function(x, small):
        return x @ x.T, small.sin()

    dims = {"x": {0: "rows"}, "small": {0: "rows"}}
    bundle = tilewright.compile(function, (torch.randn(3, 512), torch.randn(3)), dynamic=dims)
    placement = bundle.placement(torch.device("cpu"))
    plans = [placement.native.plan(name) for name in placement.graphs[0].stored.values()]
    parts = [part for plan in plans for launch in plan.launches for part in launch.parts]
    product, sine = (
        {x.program.name for x in parts if x.operands[-1].memory.name == y} for y in ("x", "small")
    )
    assert len(plans) == 5 and len(product) > 1 and len(sine) == 1


@pytest.fixture
def held(monkeypatch):
    """Further ranges compile in the background, once this is set."""
    may_start, original = threading.Event(), RangePlanner.plan
    monkeypatch.setattr(background, "is_enabled", True)
    monkeypatch.setattr(RangePlanner, "plan", lambda *args: may_start.wait(60) and original(*args))
    yield may_start
    may_start.set()
    background.wait()


def test_no_call_waits_for_its_range(held, plans):
    layer, interval = torch.nn.Linear(200, 256), sys.getswitchinterval()
    compiled = Compiled(layer, freeze=True)
    for rows in (3, 600, 20, 700, 20):
        linear_at(compiled, layer, rows)
    assert not plans
    held.set()
    background.wait()
    for rows in (600, 20):
        linear_at(compiled, layer, rows)
    assert len(plans) == 2 and sys.getswitchinterval() == pytest.approx(interval)


def test_with_deterministic_algorithms_a_call_has_its_own_plan(held, plans):
    held.set()
    layer = torch.nn.Linear(200, 256)
    compiled = Compiled(layer)
    torch.use_deterministic_algorithms(True)
    try:
        for rows in (3, 600):
            linear_at(compiled, layer, rows)
        assert len(plans) == 1 and not background._jobs
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_program_may_fork_and_end_while_ranges_compile(tmp_path):
    script = """
import os, torch
from tilewright.support import background
layer = torch.nn.Linear(200, 256).requires_grad_(False)
compiled = torch.compile(layer, backend="tilewright", dynamic=True)
def call(*sizes):
    for x in (torch.randn(rows, 200) for rows in sizes):
        torch.testing.assert_close(compiled(x), layer(x))
call(3, 20, 100)
if not os.fork():
    call(100, 600)
    background.wait()
    os._exit(0)
assert os.wait()[1] == 0
call(600)
"""
    environment = os.environ | {"TILEWRIGHT_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
