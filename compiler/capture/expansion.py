"""Expands a graph for inference into functional ATen ops, in place of AOTAutograd.

Each distinct call is traced once, so a repeated layer costs only the copying of its ops.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _make_graph_module, _use_lazy_graph_module

from tilewright.capture.errors import require
from tilewright.capture.known_calls import has_only_known_calls, sets_a_mode
from tilewright.capture.op_templates import (
    TRACED,
    Place,
    Template,
    filled,
    outputs_of,
    signature_of,
    trace_call,
)
from tilewright.capture.sizes import SYMBOLIC

log = logging.getLogger("tilewright")

_ORIGIN, _OWN = ("stack_trace", "nn_module_stack"), ("val", "original_aten")  # what lowering reads of a node


@dataclass(eq=False)
class _Variable:
    """A tensor or a symbolic number of the graph. A write gives it another node."""

    node: Any
    signature: Hashable
    aliases: list[_Variable] = field(default_factory=list)  # all that share its storage, in one shared list
    is_stale: bool = False  # an alias has been written


def expand(module: fx.GraphModule, examples: Sequence[Any]) -> tuple[fx.GraphModule, list[int]] | None:
    """The ATen graph, and the positions of the inputs that it overwrites at its end. `examples` are fake.

    It is None for what takes AOTAutograd: a write that is seen through an alias, a result that is a view of an input,
    a size that depends on data, a change of mode, a call of anything but torch, or an error.
    """
    if not has_only_known_calls(module) or any(map(sets_a_mode, module.graph.nodes)):
        return None
    mode = next((x.fake_mode for x in examples if isinstance(x, FakeTensor)), None)
    try:
        with (
            mode or detect_fake_mode() or FakeTensorMode(),
            enable_python_dispatcher(),
            _use_lazy_graph_module(True),
            fx.traceback.preserve_node_meta(),
        ):
            return _Expansion(module).run(examples)
    except Exception as error:
        log.debug("the graph is left to AOTAutograd: %r", error)
        return None


class _Expansion:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.graph = module, fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.values: dict[fx.Node, Any] = {}
        self.templates: dict[Hashable, Template] = {}

    def run(self, examples: Sequence[Any]) -> tuple[fx.GraphModule, list[int]]:
        inputs = self._take_inputs(examples)
        placeholders = [x.node for x in inputs]
        for node in self.module.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = getattr(self.module, node.target)
            elif node.op.startswith("call_"):
                self.values[node] = self._call(node)
        written = [place for place, x in enumerate(inputs) if x.node is not placeholders[place]]
        require(not any(x.is_stale for x in inputs), "a write through an alias of an input")
        for place in written:
            update = self.graph.call_function(
                torch.ops.aten.copy_.default, (placeholders[place], inputs[place].node)
            )
            update.meta = inputs[place].node.meta | {"val": placeholders[place].meta["val"]}
        results, variables = self._with_places(outputs_of(self.module))
        shared = {id(x.aliases) for x in inputs if isinstance(x.node.meta["val"], torch.Tensor)}
        given = dict(zip(inputs, placeholders, strict=True))
        require(
            shared.isdisjoint(id(x.aliases) for x in variables if x not in given),
            "a result that is a view of an input",
        )
        self.graph.output(tuple(filled(results, [given.get(x, x.node) for x in variables])))
        expanded = _make_graph_module(self.attributes, self.graph)
        self.graph.eliminate_dead_code()
        return expanded, written

    def _take_inputs(self, examples: Sequence[Any]) -> list[_Variable]:
        inputs: list[_Variable] = []
        aliases: dict[Any, list[_Variable]] = {}
        for number, (node, x) in enumerate(
            zip(self.module.graph.find_nodes(op="placeholder"), examples, strict=True)
        ):
            require(isinstance(x, TRACED), "an input that is neither a tensor nor a size")
            storage = x.untyped_storage() if isinstance(x, torch.Tensor) else number
            variable = _Variable(
                self.graph.placeholder(f"arg{number}_1"), signature_of(x), aliases.setdefault(storage, [])
            )
            variable.node.meta["val"], self.values[node] = x, variable
            variable.aliases.append(variable)
            inputs.append(variable)
        return inputs

    def _with_places(self, structure: Any) -> tuple[Any, list[_Variable]]:
        """The structure with a `Place` for each variable in it, and those variables."""
        numbers: dict[_Variable, int] = {}

        def place(x: Any) -> Any:
            if not isinstance(x, _Variable):
                return x
            require(not x.is_stale, "a write that is seen through an alias")
            return Place(numbers.setdefault(x, len(numbers)))

        return fx.node.map_aggregate(fx.map_arg(structure, self.values.__getitem__), place), list(numbers)

    def _call(self, node: fx.Node) -> Any:
        match node.args if node.target is operator.getitem else ():
            case (fx.Node() as whole, int(position)) if isinstance(self.values[whole], tuple | list):
                return self.values[whole][position]
        arguments, variables = self._with_places((node.args, node.kwargs))
        subgraphs = (self.values[x] for x in node.all_input_nodes if x.op == "get_attr")
        key = (node.target, repr(arguments), *subgraphs, *(x.signature for x in variables))
        if key not in self.templates:
            operands = [x.node.meta["val"] if isinstance(x.node, fx.Node) else x.node for x in variables]
            self.templates[key] = trace_call(_function_of(node), arguments, operands)
        return self._instance(self.templates[key], variables, node)

    def _instance(self, template: Template, variables: list[_Variable], source: fx.Node) -> Any:
        """The result of a call, whose ops are added to the graph."""
        before = [x.node for x in variables]
        nodes = self._copy(
            template.module, before, {key: source.meta[key] for key in _ORIGIN if key in source.meta}
        )
        for x, node, signature in zip(variables, nodes, template.signatures, strict=False):
            if node is not x.node and not isinstance(x.node.meta["val"], SYMBOLIC):
                require(signature == x.signature, "a write that changes a layout")
                require(
                    all(y is x or y not in variables for y in x.aliases), "a write to an alias of an operand"
                )
                for alias in x.aliases:
                    alias.is_stale = alias is not x
                x.node = node
        for number in range(len(variables), len(nodes)):
            owner = template.owners[number]
            aliases = variables[owner].aliases if owner < number else []
            aliases.append(_Variable(nodes[number], template.signatures[number], aliases))
            variables.append(aliases[-1])
        return filled(template.result, variables)

    def _copy(self, part: fx.GraphModule, operands: Sequence[Any], origin: dict[str, Any]) -> Any:
        copies = dict(zip(part.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in part.graph.nodes:
            if node.op == "get_attr":
                name = f"{node.target}_{len(self.attributes)}"
                self.attributes[name], copies[node] = getattr(part, node.target), self.graph.get_attr(name)
            elif node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                name = getattr(node.target, "overloadpacket", node.target).__name__
                copies[node] = self.graph.create_node("call_function", node.target, args, kwargs, name)
            else:
                continue
            copies[node].meta = origin | {key: node.meta[key] for key in _OWN if key in node.meta}
        return fx.map_arg(outputs_of(part), copies.__getitem__)


def _function_of(node: fx.Node) -> Any:
    if isinstance(name := node.target, str):
        return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
    return node.target
