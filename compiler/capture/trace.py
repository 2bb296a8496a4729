"""Runs AOTAutograd on a Dynamo graph, and hands each ATen graph that comes out to a compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from tilewright.capture.attention import attention_as_plain_ops
from tilewright.capture.decompositions import decompositions
from tilewright.capture.origins import dotted_path
from tilewright.capture.partition import partition

# Takes the arguments as one list, which it may clear.
Boxed = Callable[[list[Any]], Sequence[Any]]
# Takes an ATen graph, and the positions of the inputs that may be frozen.
GraphCompiler = Callable[[fx.GraphModule, frozenset[int]], Boxed]


def trace(
    module: fx.GraphModule, example_inputs: Sequence[Any], compile_graph: GraphCompiler
) -> Callable[..., Any]:
    names = [_input_name(node) for node in module.graph.find_nodes(op="placeholder")]

    def compiler(inference: bool) -> Callable[..., Boxed]:
        def compile_aten(graph: fx.GraphModule, _examples: Any) -> Boxed:
            _name_inputs(graph, names)
            compiled = compile_graph(graph, _static_inputs(graph) if inference else frozenset())
            if getattr(compiled, "_boxed_call", False):
                return compiled

            def boxed(args: list[Any]) -> Sequence[Any]:
                return compiled(args)

            boxed._boxed_call = True  # type: ignore[attr-defined]
            return boxed

        return compile_aten

    backend = aot_autograd(
        inference_compiler=compiler(inference=True),
        fw_compiler=compiler(inference=False),
        bw_compiler=compiler(inference=False),
        decompositions=decompositions(training=_may_need_gradients(module, example_inputs)),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with attention_as_plain_ops(module):
        return backend(module, example_inputs)


def _may_need_gradients(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    tensors = (x for x in (*inputs, *module.parameters()) if isinstance(x, torch.Tensor))
    return bool(torch.is_grad_enabled() or switches) and any(x.requires_grad for x in tensors)


def _input_name(node: fx.Node) -> str:
    source = getattr(getattr(node, "_dynamo_source", None), "name", "")
    path = source() if callable(source) else source
    # Dynamo names some sources after the address of an object, which differs from process to process.
    return dotted_path(path).replace(".", "_") if path.startswith("L[") else ""


def _name_inputs(graph: fx.GraphModule, names: Sequence[str]) -> None:
    for node in graph.graph.find_nodes(op="placeholder"):
        description = node.meta.get("desc")
        if type(description).__name__ == "PlainAOTInput" and description.idx < len(names):
            node.meta["input_name"] = names[description.idx]


def _static_inputs(graph: fx.GraphModule) -> frozenset[int]:
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return frozenset()
    metadata, inputs = context.fw_metadata, graph.graph.find_nodes(op="placeholder")

    def is_written(node: fx.Node) -> bool:
        schemas = (getattr(user.target, "_schema", None) for user in node.users if user.args[:1] == (node,))
        return any(schema is not None and schema.is_mutable for schema in schemas)

    # AOTAutograd applies some mutations itself, after the graph has run.
    outside = set(metadata.mutated_inp_runtime_indices)
    if outside and len(inputs) != len(metadata.input_info):
        return frozenset()
    return frozenset(
        i for i in metadata.static_input_indices if i not in outside and not is_written(inputs[i])
    )
