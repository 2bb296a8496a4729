"""Bundles that are copied, sent to other processes, and compiled in several threads."""

import collections
import copy
import gc
import io
import multiprocessing
import operator
import os
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from against_eager import compiled, run_scripts
from torch import nn

import tilewright
from tilewright.capture import op_templates
from tilewright.runtime.engine import Pinned

Pair = collections.namedtuple("Pair", "scaled total")


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 32)
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x):
        self.total += 1
        return Pair(self.layer(x) * self.total, self.total)


@pytest.fixture(scope="module")
def tally():
    model, x = Tally().requires_grad_(False), torch.randn(5, 64)
    return model, tilewright.compile(model, x), x


def assert_step(bundle, model, x, count):
    total = torch.full((32,), float(count))
    torch.testing.assert_close(tuple(bundle(x)), (model.layer(x) * count, total))


def overwrite_freed_memory():
    gc.collect()
    return [torch.full((size,), 1e30) for size in (32, 64, 64 * 32, 64 * 64) for _ in range(20)]


def through(pickler):
    return lambda value: pickle.loads(pickler.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through(pickle), through(ForkingPickler)])
def test_a_copy_has_the_state_so_far_and_then_its_own(tally, duplicate, tmp_path):
    model, original, x = tally
    original.save(tmp_path / "tally.tw")
    for bundle in (duplicate(original), tilewright.load(tmp_path / "tally.tw")):
        assert_step(bundle, model, x, 1)
        other = duplicate(bundle)
        _litter = overwrite_freed_memory()
        for each in (other, bundle):
            assert_step(each, model, x, 2)
        assert duplicate(bundle(x)).total[0] == 3


def test_a_pickle_names_only_the_public_loader(tally):
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(tally[1])) if isinstance(word, str)}
    assert {word for word in words if word.startswith("tilewright")} == {"tilewright"}
    with pytest.raises(ValueError, match="the data is not a bundle"):
        tilewright.load(io.BytesIO(b"text"))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_bundle_runs_in_a_pool_and_the_sender_is_unharmed(tally, method):
    model, bundle, x = tally[0], copy.deepcopy(tally[1]), tally[2]
    assert_step(bundle, model, x, 1)
    with multiprocessing.get_context(method).Pool(1) as pool:
        result = pool.apply_async(operator.call, (bundle, x)).get(180)
    torch.testing.assert_close(result.scaled, model.layer(x) * 2)
    _litter = overwrite_freed_memory()
    assert_step(bundle, model, x, 2)


class Revealing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.pairs = nn.Linear(64, 32), nn.Parameter(torch.randn(32, 2))

    def forward(self, x):
        y = self.layer(x) + self.pairs.sum(1)
        return y, self.layer.bias, self.layer.bias[3:9], torch.view_as_complex(self.pairs)


def test_weights_and_results_may_be_moved_to_shared_memory_and_results_written():
    model, x = Revealing().requires_grad_(False), torch.randn(5, 64)
    frozen = compiled(model, freeze=True)
    frozen(x)
    bundle = tilewright.compile(model, x)
    for result in bundle(x):
        result.zero_().share_memory_()
    for weight in bundle.contents.weights.values():
        weight.share_memory_()
    ForkingPickler.dumps(bundle.contents)
    for _ in range(2):
        _litter = overwrite_freed_memory()
        torch.testing.assert_close((bundle(x), frozen(x)), (model(x), model(x)))
        model.share_memory()


def test_an_op_that_moves_its_operand_frees_no_pinned_address():
    weight = torch.arange(8.0)[2:]
    pinned = Pinned([weight, 3])
    pinned[0].share_memory_()
    assert list(pinned.addresses) == [weight.data_ptr(), 0]
    assert torch.equal(pinned[0], weight)


def test_three_threads_compile_while_another_runs_models(tally):
    shared, x = nn.Linear(64, 8).requires_grad_(False), tally[2]
    models = [shared, shared, nn.Sequential(nn.Linear(64, 8), nn.Tanh()).requires_grad_(False)]
    wanted, running, calls = [model(x) for model in models], copy.deepcopy(tally[1]), 0
    product = tally[0].layer(x)
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(tilewright.compile, model, x) for model in models]
        while wait(futures, timeout=0.01).not_done:
            calls += 1
            torch.testing.assert_close((running(x).scaled / calls, tally[0].layer(x)), (product, product))
    torch.testing.assert_close([future.result()(x) for future in futures], wanted)


def test_a_compiled_function_runs_in_the_middle_of_another_threads_trace(monkeypatch):
    served, x, results = torch.compile(lambda y: -y, backend="eager"), torch.randn(3), []
    run = op_templates.filled

    def interrupted(*args, **kwargs):
        results.append(pool.submit(served, x).result(60))
        return run(*args, **kwargs)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(served, x).result()
        monkeypatch.setattr(op_templates, "filled", interrupted)
        tilewright.compile(lambda y: y.cos(), x)
    torch.testing.assert_close(results[0], -x)


FORKING = """
import copy, os, signal, threading, time, torch, tilewright
from tilewright.bundle.format import native

torch.set_num_threads(2)
model, x = torch.nn.Linear(64, 8).requires_grad_(False), torch.randn(1024, 64)
want, inside = model(x), threading.Event()

def fork_during(work, in_child):
    inside.clear()
    (thread := threading.Thread(target=work)).start()
    inside.wait()
    if (pid := os.fork()) == 0:
        signal.alarm(120)
        torch.testing.assert_close(in_child(), want)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    thread.join()

def slow(function):
    def run(*args):
        if not inside.is_set():
            inside.set()
            time.sleep(0.3)
        return function(*args)
    return run

made = []
fork_during(
    lambda: made.append(tilewright.compile(slow(model), x)), lambda: tilewright.compile(model, x)(x)
)

# The thread that traced first has ended.
torch.testing.assert_close(tilewright.compile(model, x)(x), want)

# The first call links the code. Laying the input out takes torch's threads, which the parent has used.
native.link = slow(native.link)
bundle, strided = made[0], x.T.contiguous().T
fork_during(lambda: bundle(x), lambda: bundle(strided))

from llvmlite.binding import ffi

def inside_llvm():
    with ffi.lib._lock:
        slow(int)()

fork_during(inside_llvm, lambda: copy.deepcopy(bundle)(x))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles():
    run_scripts(FORKING, [])
