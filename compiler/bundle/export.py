"""From a model to one program with symbolic sizes, by way of `torch.export`."""

from __future__ import annotations

import re
import traceback
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges

from tilewright.bundle.export_guards import conditions_of
from tilewright.bundle.signature import Input, Signature
from tilewright.bundle.symbols import program_with, signature_with
from tilewright.capture.aten_graph import aten_graph
from tilewright.capture.early_rules import early_rules
from tilewright.capture.layouts import memory_order
from tilewright.capture.lower import lower
from tilewright.capture.sizes import SYMBOLIC, Sizes, expression
from tilewright.ir.arithmetic import torch_dtype
from tilewright.ir.expr import Tensor
from tilewright.ir.index import Symbol
from tilewright.ir.program import Program
from tilewright.models.exported import first_line, quietly, user_inputs
from tilewright.models.model import Model, ModelError
from tilewright.support.progress import doing
from tilewright.support.pytrees import Structure, flatten, map_tensors

aten = torch.ops.aten

_WRAPPERS = re.compile(r"^(wrapped_(\.|$))+")
_BRANCHES_ON_VALUES = (
    "its control flow depends on the values in a tensor, and a bundle is one graph. Write the branch with"
    ' torch.where, or use torch.compile(model, backend="tilewright")'
)


@dataclass(frozen=True)
class Traced:
    """The program's inputs are the signature's, and then `constants`."""

    program: Program
    signature: Signature
    constants: tuple[Any, ...] = ()
    names: tuple[str | None, ...] = ()  # of each constant that is a tensor
    state: frozenset[str] = frozenset()  # the names of those that the program writes
    graph: fx.GraphModule | None = None  # of ATen ops, which the program was made from
    example: tuple[Any, ...] = ()  # that graph's inputs

    @property
    def static_inputs(self) -> dict[int, str]:
        named = enumerate(self.names, start=len(self.signature.inputs))
        return {position: name for position, name in named if name and name not in self.state}


def trace_model(model: Model, strict: bool) -> Traced:
    """Exports a model, and lowers it to a program with a signature."""
    if model.program:
        return _from_text(model, model.program)
    # Without this mark, a trace makes compiled functions raise in other threads. Newer torch has and needs none.
    compiling = mock.patch.object(torch.compiler, "_is_compiling_flag", True, create=True)
    with torch.no_grad(), quietly(), compiling:
        if model.exported:
            exported, result = model.exported, _result_of(model.exported)
        else:
            exported, result = export_model(model)
        return _lower(model, exported, result, strict)


def _from_text(model: Model, program: Program) -> Traced:
    written = dict(program.updates)
    inputs = tuple(
        Input(x.name, torch_dtype(x.dtype), x.shape, x.strides, is_written=x in written)
        if isinstance(x, Tensor)
        else Input(x.name, None, (x,))  # type: ignore[arg-type]
        for x in program.inputs
    )
    slots = tuple(range(len(program.outputs)))
    result = flatten(slots[0] if len(slots) == 1 else slots, lambda x: isinstance(x, int))[0]
    signature = Signature({x.name: {"leaf": number} for number, x in enumerate(inputs)}, inputs, (), result)
    return Traced(program, signature)


def is_output(value: Any) -> bool:
    """Whether the graph returns this value. A number may be a size, so it is returned too."""
    return isinstance(value, (torch.Tensor, int, float, *SYMBOLIC))


def _result_of(exported: ExportedProgram) -> Structure:
    pairs = zip(exported.graph_signature.output_specs, exported.graph.output_node().args[0], strict=True)
    outputs = [x for spec, x in pairs if spec.kind is OutputKind.USER_OUTPUT]
    examples = [x.meta.get("val") if isinstance(x, fx.Node) else x for x in outputs]
    return flatten(pytree.tree_unflatten(examples, exported.call_spec.out_spec), is_output, "the result")[0]


class _Flat(torch.nn.Module):
    """Takes and returns only leaves, so that torch need not know the model's containers."""

    def __init__(self, model: Model, results: list[Structure]) -> None:
        super().__init__()
        function: Any = model.module
        self.wrapped_ = getattr(function, "__self__", function)
        if isinstance(function, types.FunctionType):  # torch records the lines only of functions named so
            code = function.__code__.replace(co_name="forward")
            renamed = types.FunctionType(
                code, function.__globals__, None, function.__defaults__, function.__closure__
            )
            renamed.__kwdefaults__, function = function.__kwdefaults__, renamed

        def call(*tensors: torch.Tensor) -> tuple[Any, ...]:
            remaining = iter(tensors)
            items = list(map_tensors(model.arguments, lambda _: next(remaining)).items())
            args, kwargs = [value for _, value in items[: model.positional]], dict(items[model.positional :])
            with model.running():
                result = function(*args, **kwargs)
            structure, leaves = flatten(result, is_output, "the result")
            results.append(structure)
            return tuple(leaves.values())

        self.call = call

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return self.call(*tensors)


def export_model(model: Model) -> tuple[ExportedProgram, Structure]:
    """One `torch.export` of the model, and the structure of its result."""
    # torch takes a size of 1 to be fixed.
    wider = model.resized({name: max(size, 2) for name, size in model.sizes.items()})
    tensors = {name: x.detach().clone() for name, x in wider.tensors.items()}
    dynamic = tuple(dict.fromkeys(model.dims.get(name, ()), Dim.AUTO) for name in tensors)
    results: list[Structure] = []
    doing("step 1 of 3, torch.export")
    try:
        with early_rules():  # torch's own rules fix the length of a recurrent layer's input
            exported = torch.export.export(
                _Flat(model, results),
                tuple(tensors.values()),
                dynamic_shapes=(dynamic,) if model.dims else None,
                strict=False,
            )
    except Exception as error:
        reason = _BRANCHES_ON_VALUES if "data-dependent" in str(error).lower() else first_line(error)
        raise ModelError(f"torch.export can't trace {model.name}{place_of(error)}: {reason}") from error
    return exported, results[-1]


def place_of(error: BaseException) -> str:
    """The innermost line that is neither torch's nor ours."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "torch").partition(".")[0]
        if package not in ("torch", "tilewright", "contextlib"):
            return f" ({frame.f_code.co_filename}, line {line})"
    return ""


def _lower(model: Model, exported: ExportedProgram, result: Structure, strict: bool) -> Traced:
    doing("step 2 of 3, decomposing")
    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    symbols, parameters, inputs = _symbolic_inputs(model, exported, mode)
    module, weights = _plain_graph(exported)
    with mode:
        fakes = [_like(weight, weight.shape) for weight in weights.values()]
    graph = aten_graph(module, [*inputs.values(), *fakes])
    state = []
    for name, node in zip((*inputs, *weights), graph.graph.find_nodes(op="placeholder"), strict=True):
        node.meta |= {"input_path": name, "input_name": re.sub(r"\W", "_", name)}
        state.append(any(user.target is aten.copy_.default and user.args[0] is node for user in node.users))
    _allow_size_one(shapes, symbols.values())
    doing("step 3 of 3, lowering")
    captured = lower(graph, strict=strict)
    if len(captured.program.outputs) != len(module.graph.output_node().args[0]):  # type: ignore[arg-type]
        raise ModelError(f"{model.name} changes an input's shape or storage in place, which a bundle can't")

    sizes = Sizes()
    for size in symbols.values():
        sizes.bind(size)

    def describe(name: str, x: Any, is_written: bool) -> Input:
        if not torch.is_tensor(x):
            return Input(name, None, (sizes.index(x),))
        shape, strides = tuple(map(sizes.index, x.shape)), tuple(map(sizes.index, x.stride()))
        return Input(name, x.dtype, shape, strides, model.fills.get(name), is_written)

    described = tuple(map(describe, inputs, inputs.values(), state))
    signature = Signature(parameters, described, conditions_of(shapes, sizes), result)
    renames: dict[Any, Any] = {}
    for name, size in symbols.items():
        if isinstance(old := sizes.index(size), Symbol):
            hint = max(model.sizes.get(name, old.hint), old.low or 0)
            renames.setdefault(old, Symbol(name, old.low, old.high, hint))
    extra = [
        f"constant.{number}" if torch.is_tensor(x) else None for number, x in enumerate(captured.constants)
    ]
    return Traced(
        program_with(captured.program, renames),
        signature_with(signature, renames),
        (*weights.values(), *captured.constants),
        (*weights, *extra),
        frozenset(name for name, is_written in zip(weights, state[len(inputs) :], strict=True) if is_written),
        graph,
        (*signature.leaves(*model.example()), *weights.values()),
    )


def _like(tensor: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """An empty dense tensor of this shape, with its dimensions in the same order in memory as `tensor`'s."""
    order = range(tensor.dim()) if tensor.is_contiguous() or 0 in tensor.stride() else memory_order(tensor)
    return torch.empty_permuted(shape, list(order), dtype=tensor.dtype, device=tensor.device)


def _symbolic_inputs(
    model: Model, exported: ExportedProgram, mode: FakeTensorMode
) -> tuple[dict[str, torch.SymInt], dict[str, Structure], dict[str, Any]]:
    """The symbols, the parameters and the inputs. Sizes of one name are one symbol, under export's own guards."""
    shapes = mode.shape_env
    symbols: dict[str, Any] = {}
    assert shapes

    def symbol(name: str, traced: Any) -> Any:
        if isinstance(expression(traced), int) or expression(traced).is_number:
            return int(traced)
        if name not in symbols:
            hint = max(int(traced.node.hint or model.sizes.get(name, 2)), 2)
            created = shapes.create_symbol(hint, ConstantSource(f"size{len(symbols)}"), DimDynamic.DYNAMIC)
            symbols[name] = shapes.create_symintnode(created, hint=hint)
        return symbols[name]

    flat = user_inputs(exported)
    real = pytree.tree_leaves(exported.example_inputs) if model.exported else list(model.tensors.values())
    arguments = model.arguments
    if model.exported:  # an integer may be dynamic there
        marked = [x if isinstance(x, torch.SymInt) else value for x, value in zip(flat, real, strict=True)]
        args, kwargs = pytree.tree_unflatten(marked, exported.call_spec.in_spec)
        arguments = dict(zip(model.arguments, (*args, *kwargs.values()), strict=True))
    structure, leaves = flatten(arguments, _is_input)
    inputs = {}
    with mode:
        for (name, leaf), traced in zip(leaves.items(), filter(_is_input, flat), strict=True):
            if torch.is_tensor(leaf):
                dims = model.dims.get(name, {})
                shape = [symbol(dims.get(dim, ""), size) for dim, size in enumerate(traced.shape)]
                inputs[name] = _like(leaf, shape)
            else:
                inputs[name] = symbol(name, traced)
        remaining = iter(inputs.values())
        values = [next(remaining) if _is_input(x) else value for x, value in zip(flat, real, strict=True)]
    if symbols:
        module = model.module if model.exported else exported.module()
        if guards := getattr(module, "_guards_fn", None):
            guards(*values)
    return symbols, dict(structure["items"]), inputs


def _is_input(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt)


def _plain_graph(exported: ExportedProgram) -> tuple[fx.GraphModule, dict[str, torch.Tensor]]:
    """The graph as Dynamo would hand it over, and its weights. They follow the caller's inputs, tied ones once."""
    signature, graph = exported.graph_signature, fx.Graph()
    pairs = list(zip(signature.input_specs, exported.graph.find_nodes(op="placeholder"), strict=True))
    copies: dict[fx.Node, Any] = {}
    targets: dict[str | None, fx.Node] = {}  # by the name that a mutation gives
    for spec, node in pairs:
        if spec.kind is InputKind.USER_INPUT:
            traced = node.meta.get("val")
            copies[node] = targets[node.name] = graph.placeholder(node.name) if _is_input(traced) else traced
    stored: Mapping[Any, Any] = {**exported.constants, **exported.state_dict}
    weights: dict[str, torch.Tensor] = {}
    tied: dict[Any, fx.Node] = {}
    for spec, node in pairs:
        if spec.kind is not InputKind.USER_INPUT:
            if not isinstance(weight := stored.get(spec.target), torch.Tensor):
                raise ModelError(
                    f"the graph takes {node.name}, a {spec.kind.name.lower()}, which a bundle can't hold"
                )
            key = (weight.data_ptr() or id(weight), weight.dtype, weight.shape, weight.stride())
            if key not in tied:
                tied[key] = graph.placeholder(node.name)
                weights[_WRAPPERS.sub("", str(spec.target))] = weight
            copies[node] = targets[spec.target] = tied[key]
    results: Any = graph.graph_copy(exported.graph, copies)
    outputs = []
    for written, value in zip(signature.output_specs, results, strict=True):
        if written.kind is not OutputKind.USER_OUTPUT:
            graph.call_function(aten.copy_.default, (targets[written.target], value))
        elif isinstance(value, fx.Node) or is_output(value):
            outputs.append(value)
    graph.output(tuple(outputs))
    for node in graph.nodes:
        if node.target is aten.scaled_dot_product_attention.default:
            node.target = F.scaled_dot_product_attention
        modules = node.meta.get("nn_module_stack") or {}
        node.meta = {
            "example_value": node.meta.get("val"),
            "stack_trace": node.meta.get("stack_trace"),
            "nn_module_stack": {
                key: (_WRAPPERS.sub("", path), kind) for key, (path, kind) in modules.items()
            },
        }
    return fx.GraphModule(exported.graph_module, graph), weights


def _allow_size_one(shapes: ShapeEnv, sizes: Any) -> None:
    """Lets each size be 1. torch traces for 2 and more, but runs the graph on 1 too, and our check tries it."""
    for size in sizes:
        limits = shapes.var_to_range.get(size.node.expr)
        if limits is not None and limits.lower == 2:
            shapes.var_to_range[size.node.expr] = ValueRanges(1, limits.upper)
