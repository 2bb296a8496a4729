"""Compares all that a call leaves behind with eager: values, layouts, aliases, gradients and errors."""

import contextlib
import copy
import os
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.utils._pytree import tree_leaves

from tilewright.driver.ranges import RangePlanner

no_fallback = pytest.mark.filterwarnings("error::tilewright.faults.FallbackWarning")

TOLERANCES = {  # (rtol, atol); any other type must match exactly
    torch.float64: (1e-9, 1e-10),
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
}


def compiled(function, dynamic=None, fullgraph=False, **options):
    return torch.compile(
        function, backend="tilewright", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def record_plans(monkeypatch):
    """A list that gains the plan of each graph that is compiled, backward graphs too."""
    plans, start = [], RangePlanner.__init__

    def recording(planner, *args):
        start(planner, *args)
        plans.append(planner.first)

    monkeypatch.setattr(RangePlanner, "__init__", recording)
    return plans


def assert_close(got, want, exact=False, what="result"):
    rtol, atol = (0, 0) if exact else TOLERANCES.get(want.dtype, (0, 0))
    torch.testing.assert_close(
        got, want, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
    if exact and want.is_floating_point():
        assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0]), f"{what}: sign of zero"


class Outcome(NamedTuple):
    tensors: dict
    gradients: dict
    error: Exception | None = None


def _labelled(label, tree):
    return {f"{label} {i}": x for i, x in enumerate(tree_leaves(tree)) if isinstance(x, Tensor)}


def _outcome(function, args, may_raise):
    torch.manual_seed(1)
    try:
        outputs = _labelled("output", function(*args))
    except (IndexError, RuntimeError) as error:
        if not may_raise:
            raise
        return Outcome({}, {}, error)
    inputs = _labelled("input", args)
    if isinstance(function, torch.nn.Module):
        inputs |= _labelled("state", [*function.parameters(), *function.buffers()])
    bases = {f"base of {label}": x._base for label, x in inputs.items() if x._base is not None}
    roots = [x for x in outputs.values() if x.requires_grad]
    leaves = {label: x for label, x in inputs.items() if x.requires_grad}
    seeds = [torch.randn(x.shape).to(x) for x in roots]
    found = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True) if roots else ()
    gradients = {label: g for label, g in zip(leaves, found, strict=False) if g is not None}
    return Outcome(inputs | outputs | bases, gradients)


def _layouts(tensors):
    """For each tensor, the strides that matter, and where it lies in an earlier tensor's storage."""
    owners, layouts = {}, {}
    for label, x in tensors.items():
        if x.numel():
            owner = owners.setdefault(x.untyped_storage().data_ptr(), label)
            strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
            layouts[label] = (strides, owner, x.storage_offset() if owner != label else None)
    return layouts


def check_built(build, exact=False, raises=False, **options):
    """`build` returns a function, and the arguments of each call to it."""

    def outcomes(wrap):
        torch.manual_seed(0)
        function, calls = build()
        function = wrap(function)
        return [_outcome(function, args, raises) for args in calls]

    expected = outcomes(lambda function: function)
    assert any(outcome.error for outcome in expected) == raises
    # Compared after the last call, so that a result that a later call overwrites shows.
    for got, want in zip(outcomes(lambda f: compiled(f, **options)), expected, strict=True):
        assert isinstance(got.error, type(want.error)), f"{got.error!r}, but eager has {want.error!r}"
        assert not isinstance(got.error, TorchDynamoException), got.error
        assert _layouts(got.tensors) == _layouts(want.tensors)
        assert (got.tensors.keys(), got.gradients.keys()) == (want.tensors.keys(), want.gradients.keys())
        for label, tensor in want.tensors.items():
            assert_close(got.tensors[label], tensor, exact, label)
        for label, gradient in want.gradients.items():
            assert_close(got.gradients[label], gradient, exact, f"gradient of {label}")


def check(function, *calls, **settings):
    """Each side gets its own copy of the arguments, and of the function if that is a module."""
    check_built(lambda: copy.deepcopy((function, calls)), **settings)


@contextlib.contextmanager
def _python(script, *args):
    command = [sys.executable, "-c", script, *map(str, args)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run_scripts(script, *argument_lists):
    """Runs a process for each list of arguments, all at once. A hang fails, and leaves nothing running."""
    with contextlib.ExitStack() as stack:
        for process in [stack.enter_context(_python(script, *args)) for args in argument_lists]:
            output = process.communicate(timeout=180)[0]
            assert process.returncode == 0, output
