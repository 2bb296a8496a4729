"""What the end-to-end tests share."""

import dataclasses
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tilewright.backend import compile_module
from tilewright.options import parse_options
from tilewright.passes.target.gpus import gpu_named


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


class Compiled:
    """A strictly compiled function that keeps the plan and the engine of each of its graphs."""

    def __init__(self, function, dynamic=None, **options):
        self.graphs = graphs = []
        parsed = parse_options({"strict": True, "library": False, **options})
        backend = partial(compile_module, options=parsed, observe=lambda *graph: graphs.append(graph))
        self._function = torch.compile(function, backend=backend, dynamic=dynamic)

    def __call__(self, *args, **kwargs):
        with torch.no_grad():
            return self._function(*args, **kwargs)

    @property
    def launches(self):
        return [launch for plan, _ in self.graphs for launch in plan.launches]

    @property
    def parts(self):
        return [part for launch in self.launches for part in launch.parts]

    @property
    def largest_written(self):
        """In elements, of any buffer that a kernel writes."""
        return max(
            x.memory.numel for part in self.parts for x in part.operands if x.memory.name in part.writes
        )


def widened(value):
    return value.double() if value.is_floating_point() else value.clone()


def check(function, *inputs, tolerance=2e-6, **options):
    """Compare with eager in float64, and return the compiled function."""
    want = function(*tree_map(widened, inputs))
    compiled = Compiled(function, **options)
    for actual, expected in zip(tree_leaves(compiled(*inputs)), tree_leaves(want), strict=True):
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) <= tolerance
    return compiled


def compile_for(launcher, target):
    """A launcher's programs, for another GPU than its own."""
    settings = dataclasses.replace(launcher.settings, gpu=gpu_named(target))
    return type(launcher)(launcher.module.kernel, launcher.programs, settings).compile()


def with_byte_dots(monkeypatch, byte_dots):
    """Plans as for a CPU whose integer dots add up so many products."""
    from tilewright.jit.target import CpuTarget

    machine = CpuTarget.machine
    monkeypatch.setattr(
        CpuTarget, "machine", lambda *args: dataclasses.replace(machine(*args), byte_dots=byte_dots)
    )
