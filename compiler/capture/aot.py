"""Turns a Dynamo graph into ATen graphs, by expansion or else by AOTAutograd, and hands each to a compiler."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._guards import TracingContext
from torch._subclasses import FakeTensor

from tilewright.capture.alias_guard import unless_overlapping
from tilewright.capture.attention import attention_as_plain_ops
from tilewright.capture.captured import Captured
from tilewright.capture.decompositions import decompositions
from tilewright.capture.early_rules import early_rules
from tilewright.capture.errors import ShapeMismatchError
from tilewright.capture.expansion import expand
from tilewright.capture.lower import lower
from tilewright.capture.origins import dotted_path
from tilewright.capture.partition import partition
from tilewright.capture.sizes import depends_on_data, example, note_unbacked_inputs

_HAS_ADDRESS = re.compile(r"\d{9}")

log = logging.getLogger("tilewright")

# Takes the arguments as one list, which it may clear.
Boxed = Callable[[list[Any]], Sequence[Any]]


@dataclass
class AtenGraph:
    """One graph that tracing hands to a compiler."""

    load_module: Callable[[], fx.GraphModule]
    phase: str  # "inference", or in training "forward" or "backward"
    static_inputs: Mapping[int, str]  # the name of each weight that no call changes or trains, by position
    places: tuple[int | None, ...]  # of its inputs, among those of the Dynamo graph
    mutates: bool
    written: Sequence[int | None] = ()  # as `_written_inputs` gives them
    is_expanded: bool = False  # it has the Dynamo graph's inputs and outputs, and needs no wrappers
    captured: Captured | None = None  # once it is lowered

    @cached_property
    def module(self) -> fx.GraphModule:
        return self.load_module()

    def values(self, example_inputs: Sequence[Any]) -> list[Any]:
        """The real value of each input, or None."""
        known: dict[int | None, Any] = dict(enumerate(example_inputs))
        return [example(x) if isinstance(x, torch.SymInt) else x for x in map(known.get, self.places)]

    def lower(self, strict: bool) -> Captured:
        self.captured = self.captured or lower(self.module, strict=strict)
        return self.captured

    def run_in_eager(self, inputs: list[Any]) -> Sequence[Any]:
        return self.module(*inputs)


class Traced(NamedTuple):
    """The result of tracing a Dynamo graph."""

    run: Callable[..., Any]  # takes the place of the Dynamo graph
    written: tuple[int, ...] | None = None  # the positions of the inputs that it mutates, if all are known


GraphCompiler = Callable[[AtenGraph], Boxed]


def trace(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: GraphCompiler,
    library_attention: Collection[str] = (),
) -> Traced:
    """Traces a Dynamo graph. On the devices in `library_attention`, attention that needs gradients stays in ATen."""
    note_unbacked_inputs([x.meta.get("example_value") for x in _placeholders(module)], example_inputs)
    names, training = input_paths(module), may_need_gradients(module, example_inputs)
    if not training and (graph := _expanded(module, example_inputs, names)):
        return without_wrappers(compile_graph(graph), graph, module, example_inputs)
    forward: list[AtenGraph] = []
    gradients = [getattr(x, "requires_grad", False) for x in example_inputs]
    fixed: dict[str, str] = {}

    def compile_aten(phase: str, graph: fx.GraphModule, _examples: Any) -> Boxed:
        inputs, static, written = _placeholders(graph), {}, []
        places = tuple(map(place_of, inputs))
        _name_inputs(graph, names, places)
        if phase != "backward" and (metadata := forward_metadata()):
            static, written = _static_inputs(inputs, metadata), _written_inputs(inputs, metadata)
            metadata.bw_donated_idxs = []  # we overwrite no saved tensor, so `retain_graph` is always allowed
        # A saved input has the same name in both graphs.
        for i, path in static.items():
            if not _needs_gradient(inputs[i], gradients):
                fixed[inputs[i].name] = path
        if phase != "inference":
            static = {i: fixed[x.name] for i, x in enumerate(inputs) if x.name in fixed}
        found = AtenGraph(lambda: graph, phase, static, places, _mutates(graph), written)
        forward.extend([found] * (phase != "backward"))
        boxed: Any = partial(compile_graph(found))  # a method can't take the mark
        boxed._boxed_call, boxed.__wrapped__ = True, boxed.func
        return boxed

    backend = aot_autograd(
        inference_compiler=partial(compile_aten, "inference"),
        fw_compiler=partial(compile_aten, "forward"),
        bw_compiler=partial(compile_aten, "backward"),
        decompositions=decompositions(training),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    try:
        with attention_as_plain_ops(module, library_attention), early_rules():
            traced = backend(module, example_inputs)
    except ShapeMismatchError as error:
        log.info("a graph runs in eager, where it should raise: %s", error)
        return Traced(module.forward)
    return with_alias_guard(traced, forward.pop(), module, example_inputs) if forward else Traced(traced)


def _expanded(module: fx.GraphModule, inputs: Sequence[Any], names: Sequence[str]) -> AtenGraph | None:
    if torch._C._is_any_autocast_enabled() or not are_plain(inputs):
        return None
    nodes = _placeholders(module)
    examples = [
        x if isinstance(x, FakeTensor | torch.SymInt) else node.meta.get("example_value")
        for x, node in zip(inputs, nodes, strict=True)
    ]
    with attention_as_plain_ops(module), early_rules():
        found = expand(module, examples)
    if found is None:
        return None
    (graph, written), places = found, tuple(range(len(inputs)))
    _name_inputs(graph, names, places)
    weights = (i for i in places if nodes[i].meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
    static = {i: names[i] or f"arg{i}_1" for i in weights if i not in written}
    return AtenGraph(lambda: graph, "inference", static, places, bool(written), written, is_expanded=True)


def are_plain(inputs: Sequence[Any]) -> bool:
    """Whether all are ordinary tensors, or sizes with a value."""

    def is_plain(x: Any) -> bool:
        if type(x) not in (torch.Tensor, torch.nn.Parameter, FakeTensor):
            return isinstance(x, torch.SymInt) and not depends_on_data(x)
        return x.layout is torch.strided and not (x.is_nested or x.is_conj() or x.is_neg())

    return all(map(is_plain, inputs)) and not torch._C._are_functorch_transforms_active()


def without_wrappers(
    compiled: Boxed, graph: AtenGraph, module: fx.GraphModule, examples: Sequence[Any]
) -> Traced:
    """An expanded graph's function, as Dynamo calls it."""
    written: Any = graph.written

    def run(*inputs: Any) -> Sequence[Any]:
        return compiled(list(inputs))

    def run_and_count_writes(*inputs: Any) -> Sequence[Any]:
        torch.autograd.graph.increment_version([inputs[place] for place in written])
        return compiled(list(inputs))

    return with_alias_guard(run_and_count_writes if written else run, graph, module, examples)


def with_alias_guard(
    run: Callable[..., Any], graph: AtenGraph, module: fx.GraphModule, examples: Sequence[Any]
) -> Traced:
    """The function of a Dynamo graph whose forward graph is `graph`, guarded against new aliases of what it writes."""
    known = tuple(sorted({place for place in graph.written if place is not None}))
    return Traced(
        unless_overlapping(run, module.forward, examples, known), None if None in graph.written else known
    )


def _mutates(graph: fx.GraphModule) -> bool:
    ops = (node.target for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    return any(op._schema.is_mutable for op in ops)


def forward_metadata() -> ViewAndMutationMeta | None:
    """What AOTAutograd has found out about the inputs and outputs of the graph that it is tracing."""
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def _placeholders(graph: fx.GraphModule) -> list[fx.Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def place_of(node: fx.Node) -> int | None:
    """The position of an ATen graph's input among the inputs of the Dynamo graph."""
    description = node.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None


def _needs_gradient(node: fx.Node, gradients: Sequence[bool]) -> bool:
    place = place_of(node)
    return place is None or place >= len(gradients) or gradients[place]


def may_need_gradients(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    tensors = (x for x in (*inputs, *module.parameters()) if isinstance(x, torch.Tensor))
    return bool(torch.is_grad_enabled() or switches) and any(x.requires_grad for x in tensors)


def input_paths(module: fx.GraphModule) -> list[str]:
    """The dotted name in the user's program of each input of a Dynamo graph, or an empty one."""
    return list(map(_input_name, _placeholders(module)))


def _input_name(node: fx.Node) -> str:
    source = getattr(getattr(node, "_dynamo_source", None), "name", "")
    path = source() if callable(source) else source
    # Dynamo names some sources after the address of an object, which differs from process to process.
    return dotted_path(path) if path.startswith(("L[", "G[")) and not _HAS_ADDRESS.search(path) else ""


def _name_inputs(graph: fx.GraphModule, names: Sequence[str], places: Sequence[int | None]) -> None:
    for node, place in zip(_placeholders(graph), places, strict=True):
        if place is not None and place < len(names):
            node.meta["input_path"], node.meta["input_name"] = names[place], names[place].replace(".", "_")


def _written_inputs(inputs: Sequence[fx.Node], metadata: ViewAndMutationMeta) -> list[int | None]:
    """The positions of the Dynamo graph's mutated inputs. None stands for a shared base, or a subclass's part."""
    uses, inputs = metadata.input_info, inputs[len(metadata.tokens) :]
    places = [place_of(node) for node, use in zip(inputs, uses, strict=False) if use.mutates_data]
    return [*places, None] if places and len(inputs) != len(uses) else places


def _static_inputs(inputs: Sequence[fx.Node], metadata: ViewAndMutationMeta) -> dict[int, str]:
    def is_written(node: fx.Node) -> bool:
        schemas = (getattr(user.target, "_schema", None) for user in node.users if user.args[:1] == (node,))
        return any(schema is not None and schema.is_mutable for schema in schemas)

    # AOTAutograd applies some mutations itself, after the graph has run.
    outside = set(metadata.mutated_inp_runtime_indices)
    if outside and len(inputs) != len(metadata.input_info):
        return {}
    static = (i for i in metadata.static_input_indices if i not in outside and not is_written(inputs[i]))
    return {i: inputs[i].meta.get("input_path") or inputs[i].name for i in static}
