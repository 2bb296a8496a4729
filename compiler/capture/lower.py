"""Turns an ATen graph into a program: definitions for the ops in the table, and calls for the rest."""

from __future__ import annotations

import logging
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.utils._pytree import tree_leaves

from tilewright.capture import control_flow
from tilewright.capture.builder import Builder
from tilewright.capture.captured import Captured
from tilewright.capture.errors import DeclinedError, UnsupportedOpError, require
from tilewright.capture.loops import call_of_loop
from tilewright.capture.ops import lowering_of
from tilewright.capture.ops.table import named_arguments
from tilewright.capture.origins import op_name, origin_of
from tilewright.capture.recurrences import as_recurrence
from tilewright.capture.sizes import SYMBOLIC, expression
from tilewright.capture.values import DTYPES, Layout, Value
from tilewright.ir.expr import Tensor, dense_tensor
from tilewright.ir.index import Index, Symbol
from tilewright.ir.program import OVERWRITES, Argument, Call, Definition, Opaque, Origin, Program
from tilewright.passes.analysis.work import is_pointwise
from tilewright.passes.graph.aten_ops import usable_calls
from tilewright.passes.graph.dead_steps import live_steps

aten = torch.ops.aten
log = logging.getLogger("tilewright")

_ASSERTS = ("aten._assert_", "aten._functional_assert_", "aten.sym_constrain_range")
_SIZE_QUERIES = ("aten.sym_",)
_REPLAYS_OF_RANDOM_OPS = (run_and_save_rng_state, run_with_rng_state)  # from activation checkpointing
_PLACE: Any = object()  # stands for a node in a container


def lower(graph_module: fx.GraphModule, *, strict: bool) -> Captured:
    """Translates an ATen graph into a program."""
    return _GraphLowering(graph_module, strict, _device_of(graph_module.graph)).run()


def _describe_replays(graph: fx.Graph) -> None:
    """Adds the example result of each replay of a random op in a backward graph, which torch 2.11 omits."""
    for node in graph.find_nodes(op="call_function", target=run_with_rng_state):
        if "val" not in node.meta:
            described: Any = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            (state, op, *arguments), named = described
            with state.fake_mode:
                node.meta["val"] = op(*arguments, **named)


def _device_of(graph: fx.Graph) -> torch.device:
    examples = tree_leaves([node.meta.get("val") for node in graph.nodes])
    devices = dict.fromkeys(example.device for example in examples if isinstance(example, torch.Tensor))
    return min(devices, key=lambda d: {"cpu": 1, "meta": 2}.get(d.type, 0), default=torch.device("cpu"))


def _is_effect_token(node: fx.Node) -> bool:
    """Whether an input is an effect token, which is traced as a tensor but passed as None."""
    return any(op_name(user) == "with_effects" and user.args[0] is node for user in node.users)


def _is_random(op: Any) -> bool:
    """Whether an op draws random numbers. They come from ATen by design, so that they follow torch's generators."""
    if not isinstance(op, torch._ops.OpOverload):
        return op in _REPLAYS_OF_RANDOM_OPS
    # Fused attention and recurrent layers are tagged as random too, but none of them takes a generator.
    schemas = op.overloadpacket._schemas.values()
    return any(argument.name == "generator" for schema in schemas for argument in schema.arguments)


def _used_results(node: fx.Node, examples: Any) -> list[Any]:
    """A call's examples, with None for those that nothing reads: tracing misdescribes some, such as a workspace."""
    if any(user.target is not operator.getitem for user in node.users):
        return list(examples)
    used = {user.args[1] for user in node.users if user.users}
    return [x if place in used else None for place, x in enumerate(examples)]


class _GraphLowering:
    def __init__(self, module: fx.GraphModule, strict: bool, device: torch.device) -> None:
        _describe_replays(module.graph)
        self.module = module
        self.strict = strict
        self.builder = Builder(device)
        # A node stands for a Value, an Opaque, an index, a literal, or a tuple of those.
        self.values: dict[fx.Node, Any] = {}
        self.inputs: list[Tensor | Opaque | Symbol] = []
        self.constants: dict[Tensor | Opaque, Any] = {}
        self.opaque_constants: dict[int, Opaque] = {}
        self.updates: dict[Tensor, Tensor] = {}
        self.on_demand: set[Tensor | Opaque] = set()  # results of calls that are dropped unless used
        self.overwritten: set[Tensor] = set()  # results of calls that are operands, changed in place
        self.declined: dict[str, str] = {}
        self.alternatives: list[Call] = []

    def run(self, carried: int | None = None) -> Captured:
        """For a body, `carried` is the number of its first results that become its first inputs."""
        graph = self.module.graph
        self.take_inputs(graph.find_nodes(op="placeholder"))
        for node in graph.nodes:
            if node.op == "get_attr":
                self.values[node] = self.attribute(node)
            elif node.op == "call_function":
                self.values[node] = self.operation(node)
            elif node.op not in ("placeholder", "output"):
                raise ValueError(f"{node.format_node()} is not part of an ATen graph")
        results = tree_leaves(graph.output_node().args[0])
        if carried is not None:
            self.builder.node, self.builder.origin = graph.output_node(), Origin("output")
            results = [self.values[x] if isinstance(x, fx.Node) else x for x in results]
            results = control_flow.own_results(self.builder, results, self.inputs, carried)
        outputs = tuple(map(self.argument, results))
        # This drops, for one, the second result of most poolings.
        steps, used = live_steps(self.builder.steps, (outputs, tuple(self.updates.values())), self.on_demand)
        constants = {key: item for key, item in self.constants.items() if key in used}
        program = Program((*self.inputs, *constants), steps, outputs, tuple(self.updates.items()))
        program = replace(program, alternatives=usable_calls(self.alternatives, program))
        return Captured(
            program, tuple(constants.values()), self.builder.device, declined=(*self.declined.items(),)
        )

    def take_inputs(self, nodes: list[fx.Node]) -> None:
        examples: list[Any] = [None if _is_effect_token(node) else node.meta.get("val") for node in nodes]
        for example in examples:
            self.builder.sizes.bind(example)
        for example in examples:
            if self.is_plain(example):
                self.builder.sizes.bind_all((*example.shape, *example.stride()))
        for node, example in zip(nodes, examples, strict=True):
            name = self.builder.name(node.meta.get("input_name") or node.name)
            entry, value = self.receive(name, example)
            self.inputs.append(value if isinstance(value, Symbol) else entry)
            self.values[node] = value
        self.input_tensors = {entry for entry in self.inputs if isinstance(entry, Tensor)}

    def is_plain(self, example: Any) -> bool:
        return (
            isinstance(example, torch.Tensor)
            and example.dtype in DTYPES
            and example.layout is torch.strided
            and example.device == self.builder.device
            and not (example.is_nested or example.is_conj() or example.is_neg())
        )

    def layout(self, example: Any) -> Layout:
        require(self.is_plain(example), "a tensor of a type, layout or device that kernels do not handle")
        index = self.builder.sizes.index
        shape, strides = tuple(map(index, example.shape)), tuple(map(index, example.stride()))
        return Layout(DTYPES[example.dtype], shape, strides, expression(example.storage_offset()))

    def receive(self, name: str, example: Any) -> tuple[Tensor | Opaque, Any]:
        """The program's name for something that torch hands over, and what the graph's nodes take it for."""
        try:
            if isinstance(example, torch.SymInt):
                return Opaque(name), self.builder.sizes.index(example)
            layout = self.layout(example)
        except DeclinedError:
            return Opaque(name), Opaque(name)
        tensor = Tensor(name, layout.dtype, layout.shape, layout.strides)
        return tensor, Value.of(tensor, layout.start)

    def attribute(self, node: fx.Node) -> Any:
        item = operator.attrgetter(str(node.target))(self.module)
        entry, value = self.receive(self.builder.name(node.name.lstrip("_")), item)
        self.constants[entry] = item
        return value

    def constant(self, item: Any) -> Opaque:
        if id(item) not in self.opaque_constants:
            self.opaque_constants[id(item)] = entry = Opaque(self.builder.name("constant"))
            self.constants[entry] = item
        return self.opaque_constants[id(item)]

    def operation(self, node: fx.Node) -> Any:
        first = self.values.get(node.args[0]) if node.args and isinstance(node.args[0], fx.Node) else None
        if node.target is operator.getitem and isinstance(first, tuple):
            return first[node.args[1]]  # type: ignore[index]
        builder, example = self.builder, node.meta.get("val")
        builder.node, builder.origin = node, origin_of(node)
        op = builder.origin.op
        is_aten = isinstance(node.target, torch._ops.OpOverload)
        if isinstance(example, (*SYMBOLIC, int, float)) and (not is_aten or op.startswith(_SIZE_QUERIES)):
            return self.size_arithmetic(node, example)
        if node.target is aten._assert_tensor_metadata.default:
            return None  # tracing has checked it
        is_opaque_detach = node.target is aten.detach.default and isinstance(first, Opaque)
        if op.startswith(_ASSERTS) or node.target is operator.getitem or is_opaque_detach:
            return self.call(node)  # no work that a kernel could do
        mark = len(builder.steps)
        try:
            if op in control_flow.FORMS:
                return self.control_flow(node, control_flow.FORMS[op])
            return self.update(node) if node.target is aten.copy_.default else self.define(node)
        except DeclinedError as reason:
            del builder.steps[mark:]
            if self.strict and not _is_random(node.target):
                raise UnsupportedOpError(builder.origin, str(reason)) from None
            if op not in self.declined:
                self.declined[op] = str(reason)
                log.info("%s runs in ATen: %s", op, reason)
            return self.call_in_place(node) or self.call(node)

    def size_arithmetic(self, node: fx.Node, example: Any) -> Any:
        if isinstance(example, torch.SymInt):
            known = self.receive(node.name, example)[1]
            if not isinstance(known, Opaque):
                return known
        result = self.call(node)
        if not isinstance(node.target, torch._ops.HigherOrderOperator):
            self.on_demand.add(self.builder.steps[-1].result)  # type: ignore[union-attr, arg-type]
        return result

    def define(self, node: fx.Node) -> Any:
        lowering = lowering_of(node.target)
        if lowering is None or "val" not in node.meta:
            raise DeclinedError("it has no lowering")
        example = node.meta["val"]
        examples = example if isinstance(example, list | tuple) else (example,)
        self.builder.results = [None if item is None else self.layout(item) for item in examples]
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.operand)
        self.builder.arguments = named_arguments(node.target, args, kwargs)
        mark = len(self.builder.steps)
        result = lowering(self.builder, *args, **kwargs)
        result = tuple(result) if isinstance(result, list) else result
        self.note_alternative(node, result, self.builder.steps[mark:])
        return result

    def control_flow(self, node: fx.Node, form: control_flow.Form) -> Any:
        """A branch or a loop: a recurrence in kernels where it can be one, and else a call on its lowered bodies."""
        builder, examples = self.builder, node.meta.get("val")
        require(not node.kwargs and isinstance(examples, list | tuple), "a body that writes to its operands")
        given = form.operands(fx.map_arg(node.args, self.values.__getitem__))
        modules = (operator.attrgetter(str(x.target))(self.module) for x in form.operands(node.args).bodies)
        bodies = [
            _GraphLowering(module, self.strict, builder.device).run(carried)
            for module, carried in zip(modules, form.carried_by_each(given), strict=True)
        ]
        if found := as_recurrence(builder, form, bodies[0], given):
            return tuple(map(builder.copy, map(self.layout, examples or ()), found))
        run, args = (call_of_loop if given.sliced else control_flow.call_of)(builder, form, bodies, given)
        # It has no origin, so that no report takes it for an op that runs in ATen.
        return self.call(node, Call(self.constant(run), tuple(map(self.argument, args)), (), ()))

    def note_alternative(self, node: fx.Node, result: Any, steps: list[Definition | Call]) -> None:
        """Keeps the call of an ATen op that is more than pointwise, if it takes only tensors and numbers."""
        definitions = {step.tensor: step for step in steps if isinstance(step, Definition)}
        if not self.builder.origin.op.startswith("aten.") or all(map(is_pointwise, definitions.values())):
            return
        values = result if isinstance(result, tuple) else (result,)
        operands = tree_leaves(fx.map_arg((node.args, node.kwargs), self.values.__getitem__))
        is_own = all(x is None or (x.is_whole and x.seen in definitions) for x in values)
        if is_own and all(isinstance(x, Value | Index | int | float | None) for x in operands):
            entries = tuple(
                Opaque(f"{node.name}.{n}") if x is None else x.tensor for n, x in enumerate(values)
            )
            self.alternatives.append(self.call_of(node, entries if isinstance(result, tuple) else entries[0]))

    def operand(self, node: fx.Node) -> Any:
        """What a lowering is given for a node."""
        value = self.values[node]
        example: Any = node.meta.get("val")
        if not isinstance(value, Opaque):
            return value
        if isinstance(example, torch.SymFloat):
            return self.builder.sizes.real(example)
        # Eager lets a scalar tensor on the host take part in an accelerator's ops.
        on_host = isinstance(example, torch.Tensor) and example.is_cpu and example.dtype in DTYPES
        movable = on_host and example.dim() == 0 and self.builder.device.type != "cpu"
        require(movable, "an operand that only torch can read")
        moved = Tensor(self.builder.name(f"{node.name}_moved"), DTYPES[example.dtype], (), ())
        device = (("device", self.constant(self.builder.device)),)
        self.add_call("aten._to_copy.default", (value,), device, moved)
        return Value.of(moved)

    def update(self, node: fx.Node) -> Value:
        """The `copy_` that ends the mutation of an input."""
        builder = self.builder
        operands: Any = fx.map_arg(node.args, self.operand)
        target, source = operands[:2]
        require(isinstance(source, Value), "a source that is no tensor")
        old = target.seen
        require(old in self.input_tensors and old not in self.updates, "it writes to part of an input")
        new = source.tensor
        fits = source.is_whole and (new.dtype, new.shape, new.strides) == (old.dtype, old.shape, old.strides)
        if (
            not (fits and (new in builder.definitions or new in self.overwritten))
            or new in self.updates.values()
        ):
            new = builder.copy(Layout(old.dtype, old.shape, old.strides), source.expand(old.shape)).tensor
        builder.definitions.pop(new, None)  # it will lie in the input's storage
        self.updates[old] = new
        return Value(new, old.shape, target.indices, old, target.start)

    def call_of(self, node: fx.Node, result: Any) -> Call:
        target = node.target
        path = str(target) if isinstance(target, torch._ops.OpOverload) else self.constant(target)

        def passed(item: Any) -> Argument:
            # A schema takes a list for a tuple, but a Python function may tell them apart.
            return self.argument(list(item) if isinstance(item, tuple) and isinstance(path, str) else item)

        args = tuple(map(passed, node.args))
        kwargs = tuple((key, passed(item)) for key, item in node.kwargs.items())
        return Call(path, args, kwargs, result, (self.builder.origin,))

    def call(self, node: fx.Node, instead: Call | None = None) -> Any:
        target, example = node.target, node.meta.get("val")
        unpacked = isinstance(example, list | tuple) and len(example) > 0
        examples: Any = _used_results(node, example) if unpacked else (example,)
        entries, values = zip(*(self.receive(self.builder.name(node.name), x) for x in examples), strict=True)
        result = entries if unpacked else entries[0]
        self.builder.steps.append(replace(instead, result=result) if instead else self.call_of(node, result))
        if getattr(target, "is_view", False) or target is aten._unsafe_view.default:
            values = tuple(self.snapshot(value) if isinstance(value, Value) else value for value in values)
        return values if unpacked else values[0]

    def call_in_place(self, node: fx.Node) -> Any:
        """The results of a custom op that writes to whole tensors, which then need not be copied; or else None."""
        written: Any = node.kwargs.get("_all_bases") if node.target is auto_functionalized_v2 else None
        bases = [self.values[x] for x in written or ()]
        if not bases or not all(isinstance(x, Value) and x.seen is x.tensor and x.start == 0 for x in bases):
            return None
        examples = node.meta["val"][-len(bases) :]
        if any(
            0 in x.shape or self.layout(y).strides != x.tensor.strides
            for x, y in zip(bases, examples, strict=True)
        ):
            return None
        results, steps = self.call(node), self.builder.steps
        call: Any = steps.pop()
        kwargs = tuple((OVERWRITES if key == "_all_bases" else key, x) for key, x in call.kwargs)
        steps.append(replace(call, target=self.constant(_overwrite), kwargs=kwargs))
        self.overwritten.update(x.tensor for x in results[-len(bases) :] if isinstance(x, Value))
        return results

    def add_call(self, target: str | Opaque, args: tuple[Argument, ...], kwargs: Any, result: Any) -> None:
        self.builder.steps.append(Call(target, args, kwargs, result, (self.builder.origin,)))

    def snapshot(self, alias: Value) -> Value:
        """Kernels read a copy of a view that ATen made, since passes take each tensor for its own storage."""
        seen = alias.tensor
        copy = dense_tensor(self.builder.name(f"{seen.name}_copy"), seen.dtype, seen.shape)
        self.add_call("aten.clone.default", (seen,), (), copy)
        self.on_demand.add(copy)
        return Value(copy, alias.shape, alias.indices, seen, alias.start)

    def argument(self, item: Any) -> Argument:
        """An fx argument, as torch is to see it."""
        if isinstance(item, fx.Node):
            value = self.values[item]
            return self.argument(list(value) if isinstance(value, tuple) else value)
        if isinstance(item, Value):
            return item.seen
        if item is None or isinstance(item, Opaque | Index | bool | int | float | str):
            return item
        if isinstance(item, torch.SymInt):
            return self.builder.sizes.index(item)
        if isinstance(item, list):
            return tuple(map(self.argument, item))
        return self.container(item)

    def container(self, item: Any) -> Opaque:
        """An opaque value for anything but a list. One that holds nodes, such as a dict, is rebuilt by a call."""
        nodes: list[fx.Node] = []
        fx.map_arg(item, nodes.append)
        if not nodes:
            return self.constant(item)
        result = Opaque(self.builder.name("container"))
        args = tuple(map(self.argument, nodes))
        self.add_call(self.constant(_Refill(item)), args, (), result)
        return result


def _overwrite(op: Any, overwrites: list[torch.Tensor], **kwargs: Any) -> Any:
    return auto_functionalized_v2_dense(op, (), _all_bases=overwrites, **kwargs)


class _Refill:
    """Puts values in the places of a container's nodes."""

    def __init__(self, container: Any) -> None:
        self.template = fx.map_arg(container, lambda _: _PLACE)

    def __call__(self, *values: Any) -> Any:
        remaining = iter(values)
        return fx.node.map_aggregate(self.template, lambda item: next(remaining) if item is _PLACE else item)
