"""Decomposes a graph into the functional ATen ops that `lower` takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.capture.aot import AtenGraph, Boxed, trace
from tilewright.capture.attention import attention_as_plain_ops
from tilewright.capture.decompositions import decompositions
from tilewright.capture.early_rules import early_rules
from tilewright.capture.errors import ShapeMismatchError


def aten_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """The module as ATen ops. AOTAutograd is kept for mutations: with symbolic sizes it takes three times as long."""
    if _is_functional(module):
        with (
            attention_as_plain_ops(module),
            early_rules(),
            enable_python_dispatcher(),
            fx.traceback.preserve_node_meta(),
        ):
            run = fx.Interpreter(module).run
            graph = make_fx(lambda *args: run(*args), decompositions(training=False), "symbolic")(*inputs)
        if _is_functional(graph):
            graph.graph.eliminate_dead_code()
            graph.graph.set_codegen(fx.CodeGen())
            graph.recompile()
            return graph
    graphs: list[fx.GraphModule] = []

    def keep(graph: AtenGraph) -> Boxed:
        graphs.append(graph.module)
        return graph.run_in_eager

    trace(module, inputs, keep)
    if not graphs:
        raise ShapeMismatchError("the shapes of an op's operands do not match")
    return graphs[0]


def _is_functional(module: fx.GraphModule) -> bool:
    """Whether it mutates nothing, apart from overwriting some inputs with new tensors at its end."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    while calls and _is_update(calls[-1]):
        calls.pop()
    subgraphs = (part.graph for part in module.children() if isinstance(part, fx.GraphModule))
    calls += (node for graph in subgraphs for node in graph.nodes)
    return not any(isinstance(x.target, OpOverload) and x.target._schema.is_mutable for x in calls)


def _is_update(node: fx.Node) -> bool:
    match node.args:
        case (fx.Node(op="placeholder"), fx.Node(target=OpOverload() as maker)):
            return node.target is torch.ops.aten.copy_.default and not maker.is_view
    return False
