"""The loop nests and the extern calls that Inductor plans on a CPU, and the bytes that they move. Nothing is built."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from plans import call_once, empty_results
from torch._inductor import config
from torch._inductor.compile_fx import (
    compile_fx,
    fake_tensor_prop,
    record_original_output_strides,
    shape_env_from_inputs,
)
from torch._inductor.debug import DebugContext
from torch._inductor.dependencies import MemoryDep
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import MultiOutput
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V


def inductor_plan(model: Any, inputs: Mapping[str, Any], backward: bool) -> tuple[int, int]:
    """Launches and bytes. As in our count, an element that a launch reads or writes counts once."""
    launches, moved = 0, 0

    def count(graph: torch.fx.GraphModule, examples: list[Any], is_inference: bool = False, **_: Any) -> Any:
        nonlocal launches, moved
        results = empty_results(graph)
        torch._inductor.fx_passes.post_grad.view_to_reshape(graph)
        with V.set_fake_mode(fake_tensor_prop(graph, examples)):
            record_original_output_strides(graph)
            post_grad_passes(graph, is_inference=is_inference)
            lowering = GraphLowering(
                graph, examples, shape_env_from_inputs(examples), is_inference=is_inference
            )
            with DebugContext(), V.set_graph_handler(lowering):
                lowering.run(*examples)
                lowering.init_wrapper_code()
                lowering._update_scheduler()
                nodes = [node for node in lowering.scheduler.nodes if _is_launch(node)]
                launches += len(nodes)
                moved += sum(map(_bytes_moved, lowering.scheduler.nodes))
        return results

    # oneDNN's packed ops exist only on a CPU.
    uncached = config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False)
    with uncached[0], uncached[1], torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        call_once(model, inputs, lambda module, examples: compile_fx(module, examples, count), backward)
    return launches, moved


def _is_launch(node: Any) -> bool:
    return not isinstance(node, NopKernelSchedulerNode) and not isinstance(node.node, MultiOutput)


def _bytes_moved(node: Any) -> int:
    """Inductor's own count, except that a gather reads only the elements that it picks."""
    sizes = node.get_read_write_buffer_accesses(include_reads=True, include_writes=True)
    for read in node.read_writes.reads:
        if isinstance(read, MemoryDep) and read.is_indirect() and read.name in sizes:
            sizes[read.name] = min(
                sizes[read.name], int(math.prod(read.size)) * V.graph.get_dtype(read.name).itemsize
            )
    return sum(sizes.values())
