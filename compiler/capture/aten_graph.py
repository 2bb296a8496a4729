"""Decomposes an exported graph into the functional ATen ops that `lower` takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from tilewright.capture.aot import AtenGraph, Boxed, trace
from tilewright.capture.errors import ShapeMismatchError


def aten_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """The module as ATen ops, for these fake inputs."""
    graphs: list[fx.GraphModule] = []

    def keep(graph: AtenGraph) -> Boxed:
        graphs.append(graph.module)
        return graph.run_in_eager

    trace(module, inputs, keep)
    if not graphs:
        raise ShapeMismatchError("the shapes of an op's operands do not match")
    return graphs[0]
