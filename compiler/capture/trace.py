"""Runs AOTAutograd on a Dynamo graph, and hands each ATen graph that comes out to a compiler."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._guards import TracingContext

from tilewright.capture.attention import attention_as_plain_ops
from tilewright.capture.decompositions import decompositions
from tilewright.capture.errors import ShapeMismatchError
from tilewright.capture.origins import dotted_path
from tilewright.capture.overlap import unless_overlapping
from tilewright.capture.partition import partition

log = logging.getLogger("tilewright")

# Takes the arguments as one list, which it may clear.
Boxed = Callable[[list[Any]], Sequence[Any]]
# Takes an ATen graph, and the name of each input that may be frozen by its position.
GraphCompiler = Callable[[fx.GraphModule, Mapping[int, str]], Boxed]


def trace(
    module: fx.GraphModule, example_inputs: Sequence[Any], compile_graph: GraphCompiler
) -> Callable[..., Any]:
    names = [_input_name(node) for node in module.graph.find_nodes(op="placeholder")]
    written: set[int] = set()

    def compiler(inference: bool) -> Callable[..., Boxed]:
        def compile_aten(graph: fx.GraphModule, _examples: Any) -> Boxed:
            _name_inputs(graph, names)
            written.update(_written_inputs(graph))
            compiled = compile_graph(graph, _static_inputs(graph) if inference else {})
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
    try:
        with attention_as_plain_ops(module):
            traced = backend(module, example_inputs)
    except ShapeMismatchError as error:
        log.info("a graph runs in eager, where it should raise: %s", error)
        return module.forward
    return unless_overlapping(traced, module.forward, example_inputs, written)


def _may_need_gradients(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    tensors = (x for x in (*inputs, *module.parameters()) if isinstance(x, torch.Tensor))
    return bool(torch.is_grad_enabled() or switches) and any(x.requires_grad for x in tensors)


def _input_name(node: fx.Node) -> str:
    source = getattr(getattr(node, "_dynamo_source", None), "name", "")
    path = source() if callable(source) else source
    # Dynamo names some sources after the address of an object, which differs from process to process.
    return dotted_path(path) if path.startswith("L[") else ""


def _name_inputs(graph: fx.GraphModule, names: Sequence[str]) -> None:
    for node in graph.graph.find_nodes(op="placeholder"):
        description = node.meta.get("desc")
        if isinstance(description, PlainAOTInput) and description.idx < len(names):
            node.meta["input_path"] = names[description.idx]
            node.meta["input_name"] = names[description.idx].replace(".", "_")


def _written_inputs(graph: fx.GraphModule) -> list[int]:
    """Their positions among the inputs of the Dynamo graph."""
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return []
    uses = context.fw_metadata.input_info
    inputs = graph.graph.find_nodes(op="placeholder")[len(context.fw_metadata.tokens) :]
    descriptions = (
        node.meta.get("desc") for node, use in zip(inputs, uses, strict=False) if use.mutates_data
    )
    return [x.idx for x in descriptions if isinstance(x, PlainAOTInput)]


def _static_inputs(graph: fx.GraphModule) -> dict[int, str]:
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return {}
    metadata, inputs = context.fw_metadata, graph.graph.find_nodes(op="placeholder")

    def is_written(node: fx.Node) -> bool:
        schemas = (getattr(user.target, "_schema", None) for user in node.users if user.args[:1] == (node,))
        return any(schema is not None and schema.is_mutable for schema in schemas)

    # AOTAutograd applies some mutations itself, after the graph has run.
    outside = set(metadata.mutated_inp_runtime_indices)
    if outside and len(inputs) != len(metadata.input_info):
        return {}
    static = (i for i in metadata.static_input_indices if i not in outside and not is_written(inputs[i]))
    return {i: inputs[i].meta.get("input_path") or inputs[i].name for i in static}
