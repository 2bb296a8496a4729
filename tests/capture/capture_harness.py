"""A backend that captures a graph and runs it on the reference evaluator, with no pass in between."""

import torch

from tilewright.capture.aot import trace
from tilewright.capture.captured import Body
from tilewright.ir.evaluator import run_program
from tilewright.ir.program import Call, Definition
from tilewright.ir.verifier import verify


class Evaluated:
    def __init__(self, strict=True):
        self.strict = strict
        self.programs = []
        self.static_inputs = []

    def __call__(self, module, example_inputs):
        return trace(module, example_inputs, self.compile_graph).run

    def compile_graph(self, graph):
        self.static_inputs.append(graph.static_inputs)
        return self.evaluated(graph.lower(self.strict))

    def evaluated(self, captured):
        verify(captured.program)
        self.programs.append(captured.program)
        constants = [self.evaluated(x) if isinstance(x, Body) else x for x in captured.constants]
        if getattr(captured, "loops", False):
            return lambda args: [
                run_program(captured.program, [n, *args[1:], *constants]) for n in range(args[0])
            ]
        return lambda args: run_program(captured.program, [*args, *constants])

    @property
    def definitions(self):
        return [step for program in self.programs for step in program.steps if isinstance(step, Definition)]

    @property
    def calls(self):
        return [step for program in self.programs for step in program.steps if isinstance(step, Call)]


def layout(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def copies(args):
    def copy(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x.detach())

    return [copy(x).requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in args]


def outcome(function, args):
    """The results, then the arguments after the call, then the gradients."""
    results = function(*args)
    results = list(results) if isinstance(results, tuple | list) else [results]
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    roots, leaves = ([x for x in group if x.requires_grad] for group in (results, tensors))
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in roots]
    return results, tensors, torch.autograd.grad(roots, leaves, seeds) if roots else ()


def check(function, *calls, strict=True, dynamic=False):
    """Compare with eager for each tuple of arguments. Returns the backend, which holds the programs."""
    torch._dynamo.reset()
    backend = Evaluated(strict)
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    for args in calls:
        got, want = outcome(compiled, copies(args)), outcome(function, copies(args))
        torch.testing.assert_close(got, want, equal_nan=True)
        assert list(map(layout, got[0])) == list(map(layout, want[0]))
    return backend
