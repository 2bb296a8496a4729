"""One node of a graph, traced by itself into functional ATen ops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tilewright.capture.decompositions import decompositions
from tilewright.capture.errors import require
from tilewright.capture.sizes import SYMBOLIC, expression

TRACED = (torch.Tensor, *SYMBOLIC)


@dataclass(frozen=True)
class Place:
    """Stands for a tensor or a symbolic number in a node's arguments or in its result."""

    number: int


@dataclass(frozen=True)
class Template:
    """The ops of one call. Values are numbered, with the operands first and then the new results."""

    module: fx.GraphModule  # takes the operands, and gives every value as it is afterwards
    result: Any  # with a `Place` for each value
    owners: tuple[int, ...]  # for each value, the first that shares its storage
    signatures: tuple[Hashable, ...]


def signature_of(x: Any) -> Hashable:
    """All that tracing can know of a fake tensor or a symbolic number."""
    if not isinstance(x, torch.Tensor):
        return type(x).__name__, expression(x)
    require(x.layout is torch.strided and not x.is_nested, "a tensor without strides")
    # The stride of a dimension of size 1 says nothing of the memory, but can decide a result's strides.
    sizes = (*x.shape, *x.stride(), x.storage_offset())
    return x.dtype, x.device, x.is_conj(), x.is_neg(), *map(expression, sizes)


def filled(structure: Any, values: Sequence[Any]) -> Any:
    return fx.node.map_aggregate(structure, lambda x: values[x.number] if isinstance(x, Place) else x)


def trace_call(function: Callable[..., Any], arguments: Any, operands: Sequence[Any]) -> Template:
    """The template of a call. `arguments` are its positional and its named ones, with a `Place` for each operand."""
    found: list[Any] = []

    def call(*given: Any) -> list[Any]:
        values, storages = list(given), list(map(_storage, given))

        def place(x: Any) -> Any:
            if not isinstance(x, TRACED):
                return x
            values.extend([x] * all(x is not other for other in values))
            return Place(next(number for number, other in enumerate(values) if other is x))

        args, kwargs = filled(arguments, given)
        result = fx.node.map_aggregate(function(*args, **kwargs), place)
        after = list(map(_storage, values))
        require(after[: len(given)] == storages, "a change of storage")
        require(not any(getattr(x, "requires_grad", False) for x in values), "a result that needs a gradient")
        found.extend((result, tuple(map(after.index, after))))
        return values

    # Operands may share one fake tensor, which the tracer would take for one value.
    own = [x.detach() if isinstance(x, torch.Tensor) else x for x in operands]
    module = make_fx(dispatch_functionalize(call, FunctionalTensorMode()), decompositions(training=False))(
        *own
    )
    require(not any("unbacked_bindings" in x.meta for x in module.graph.nodes), "a size that depends on data")
    examples = [x.meta["val"] if isinstance(x, fx.Node) else x for x in outputs_of(module)]
    require(free_unbacked_symbols(examples) <= free_unbacked_symbols(operands), "a size that depends on data")
    return Template(module, found[0], found[1], tuple(map(signature_of, examples)))


def outputs_of(module: fx.GraphModule) -> Any:
    return module.graph.output_node().args[0]


def _storage(x: Any) -> int:
    return x.untyped_storage()._cdata if isinstance(x, torch.Tensor) else id(x)
