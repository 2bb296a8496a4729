"""Skips AOTAutograd for a Dynamo graph that was lowered before, in this process or another.

It serves plain inference: fixed sizes, torch's own ops, and nothing for AOTAutograd to do at run time but count
the writes to inputs. Such a graph is also called without AOTAutograd's wrappers.
"""

from __future__ import annotations

import types
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from tilewright.capture.alias_guard import unless_overlapping
from tilewright.capture.aot import (
    AtenGraph,
    Boxed,
    GraphCompiler,
    Traced,
    forward_metadata,
    input_paths,
    may_need_gradients,
    place_of,
    trace,
)
from tilewright.capture.captured import Captured
from tilewright.ir.program import Call
from tilewright.support.cache import Cache

# Functions from these modules are the same wherever torch's version is.
_KNOWN_MODULES = ("torch", "torch.functional", "torch.nn.functional", "_operator", "builtins", "math")


@dataclass(frozen=True)
class _Known:
    captured: Captured
    static_inputs: Mapping[int, str]
    written: tuple[int, ...]


def trace_or_recall(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: GraphCompiler,
    library_attention: Collection[str] = (),
) -> Traced:
    """Does what `trace` does, but takes a plain graph's lowered program from the cache if it is there."""
    key, cache = _key(module, example_inputs), Cache()
    if key is None:
        return trace(module, example_inputs, compile_graph, library_attention)
    with unset_fake_temporarily():
        known = cache.lookup(key)
    if known:
        # The Dynamo graph has the inputs and outputs of the ATen graph, so it can stand in for it.
        graph = AtenGraph(module, "inference", known.static_inputs, known.captured)
        for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
            node.meta["desc"] = PlainAOTInput(place)
        return _direct(compile_graph(graph), known, module, example_inputs)

    plain: list[tuple[Boxed, _Known]] = []

    def compile_and_note(graph: AtenGraph) -> Boxed:
        compiled = compile_graph(graph)
        if found := _as_known(graph, len(example_inputs)):
            plain.append((compiled, found))
        return compiled

    traced = trace(module, example_inputs, compile_and_note, library_attention)
    if not plain:
        return traced
    ((compiled, known),) = plain
    with unset_fake_temporarily():
        cache.store(key, known)
    return _direct(compiled, known, module, example_inputs)


def _direct(compiled: Boxed, known: _Known, module: fx.GraphModule, examples: Sequence[Any]) -> Traced:
    written = known.written

    def run(*inputs: Any) -> Sequence[Any]:
        return compiled(list(inputs))

    def run_and_count_writes(*inputs: Any) -> Sequence[Any]:
        torch.autograd.graph.increment_version([inputs[place] for place in written])
        return compiled(list(inputs))

    guarded = unless_overlapping(run_and_count_writes, module.forward, examples, written) if written else run
    return Traced(guarded, written)


def _as_known(graph: AtenGraph, input_count: int) -> _Known | None:
    facts, captured = forward_metadata(), graph.captured
    if not (facts and captured) or graph.phase != "inference":
        return None
    places = [place_of(node) for node in graph.module.graph.find_nodes(op="placeholder")]
    if (
        places != list(range(input_count))
        or facts.num_outputs_aliased + facts.num_intermediate_bases + facts.num_mutated_inp_runtime_indices
        or facts.grad_enabled_mutation is not None
        or any(isinstance(step, Call) for step in captured.program.steps)
        or any(type(constant) is not torch.Tensor for constant in captured.constants)
    ):
        return None
    written = tuple(place for place, use in enumerate(facts.input_info) if use.mutates_data)
    return _Known(captured, graph.static_inputs, written)


def _key(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[str, ...] | None:
    """A key of all that tracing depends on, or None if the graph is not plain."""
    if (
        not all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided for x in inputs)
        or not all(map(_is_plain, module.graph.nodes))
        or may_need_gradients(module, inputs)
        or torch._C._is_any_autocast_enabled()
        or torch._C._are_functorch_transforms_active()
        or any(x.is_nested or x.is_conj() or x.is_neg() for x in inputs)
    ):
        return None
    storages: dict[int, int] = {}
    aliasing = [storages.setdefault(x.untyped_storage()._cdata, place) for place, x in enumerate(inputs)]
    kinds = [(type(x).__name__, x.requires_grad, x.is_inference(), x.storage_offset()) for x in inputs]
    modes = (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
    )
    nodes = map(_describe, module.graph.nodes)
    return ("traced", module.code, *input_paths(module), repr((aliasing, kinds, modes)), *nodes)


def _is_plain(node: fx.Node) -> bool:
    if node.op == "output":
        return True
    for example in tree_leaves(node.meta.get("example_value")):
        sizes = (*example.shape, *example.stride()) if isinstance(example, torch.Tensor) else (example,)
        if any(isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) for size in sizes):
            return False
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method")
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith("aten.")
    origin = getattr(target, "__module__", None) or ""
    is_known = origin in _KNOWN_MODULES or origin.startswith("torch._C")
    return is_known and isinstance(target, types.FunctionType | types.BuiltinFunctionType)


def _describe(node: fx.Node) -> str:
    """What its text leaves out: its result's layout, whether it is a static input, and where it comes from."""
    meta = node.meta
    results = (x for x in tree_leaves(meta.get("example_value")) if isinstance(x, torch.Tensor))
    layouts = [(x.dtype, x.device, x.shape, x.stride()) for x in results]
    is_static = meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    modules = [path for path, _ in meta.get("nn_module_stack", {}).values()]
    return f"{layouts} {is_static} {modules[-1:]} {meta.get('stack_trace')}"
