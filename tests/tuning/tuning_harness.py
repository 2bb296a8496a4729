import torch

from tilewright.capture.lower import lower
from tilewright.capture.trace import trace
from tilewright.passes.canonical import Instance
from tilewright.passes.machine import Machine
from tilewright.passes.pipeline import optimise

MACHINE = Machine(False, threads=4, vector_bytes=32, registers=16, l1_bytes=32 << 10, l2_bytes=512 << 10)


def instances_of(function, *inputs, machine=MACHINE, dynamic=False):
    """The kernels of a function, in running order."""
    found = []

    def compile_graph(graph, static_inputs):
        steps = optimise(lower(graph, strict=True).program, machine).steps
        found.extend(step for step in steps if isinstance(step, Instance))
        return lambda arguments: graph(*arguments)

    torch._dynamo.reset()
    backend = lambda module, examples: trace(module, examples, compile_graph)  # noqa: E731
    torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*inputs)
    return found


def matmul_kernel(m, n, k, machine=MACHINE):
    (instance,) = instances_of(lambda a, b: a @ b, torch.ones(m, k), torch.ones(k, n), machine=machine)
    return instance.kernel
