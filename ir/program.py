"""The named-axes form: a program is a list of definitions and calls, each of which makes new values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from tilewright.ir.expr import TRUE, Expr, Load, Reduce, Tensor, axes_in, load_rewriter
from tilewright.ir.index import Axis, Idx, Index, Symbol
from tilewright.ir.node import Rewriter, walk

OVERWRITES = "overwrites"


@dataclass(frozen=True)
class Origin:
    """Where in the user's program a step comes from."""

    op: str
    file: str = ""
    line: int = 0
    code: str = ""
    module: str = ""  # the path of the nn.Module, such as "encoder.layer.0.output"

    def __str__(self) -> str:
        return f"{self.op} at {self.file}:{self.line}: {self.code}" if self.file else self.op


@dataclass(frozen=True)
class Opaque:
    """A Python object that only calls can use: a complex tensor, a dtype, a subgraph, a data-dependent size."""

    name: str


@dataclass(frozen=True)
class View:
    """An `as_strided` view for torch to see. The offset counts from the first element of `tensor`."""

    tensor: Tensor
    shape: tuple[Idx, ...]
    strides: tuple[Idx, ...]
    offset: Idx


# A tuple stands for a Python list.
Argument: TypeAlias = (
    "Tensor | View | Opaque | Index | bool | int | float | str | tuple[Argument, ...] | None"
)


@dataclass(frozen=True)
class Definition:
    """`tensor[indices] = value` at each point of `axes` where the guard holds.

    In a map, each index is an axis of its own, or 0 for a dimension of size 1. Anything else is a scatter:
    the tensor starts as `base`, or unspecified without one, and `combine` merges each value with what is there.
    """

    tensor: Tensor
    axes: tuple[Axis, ...]
    indices: tuple[Idx, ...]
    value: Expr
    base: Tensor | None = None
    combine: str | None = None  # "add", "mul", "max" or "min"; None overwrites
    guard: Expr = TRUE
    origins: tuple[Origin, ...] = field(default=(), compare=False)

    @cached_property
    def is_map(self) -> bool:
        extents = tuple(i.extent if isinstance(i, Axis) else 1 if i == 0 else None for i in self.indices)
        axes = [index for index in self.indices if index != 0]
        plain = self.base is None and self.combine is None and self.guard is TRUE
        return plain and extents == self.tensor.shape and len(axes) == len(self.axes) == len(set(axes))

    @property
    def roots(self) -> tuple[Any, ...]:
        """Everything that is evaluated at a point."""
        return (*self.indices, self.guard, self.value)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(node for node in walk(*self.roots) if isinstance(node, Load))

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        base = [self.base] if self.base else []
        return tuple(dict.fromkeys(base + [load.tensor for load in self.loads]))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return (self.tensor,)

    def map(self, rewrite: Rewriter) -> Definition:
        return dataclasses.replace(
            self,
            tensor=rewrite(self.tensor),
            axes=axes_in(map(rewrite, self.axes)),
            indices=tuple(map(rewrite, self.indices)),
            value=rewrite(self.value),
            base=rewrite(self.base),
            guard=rewrite(self.guard),
        )

    def map_loads(self, tensors: Container[Tensor], rule: Callable[[Load], Expr]) -> Definition:
        """The definition with each load of one of the tensors replaced by the rule's result."""
        if not any(tensor in tensors for tensor in self.reads):
            return self
        return self.map(load_rewriter(lambda x: rule(x) if x.tensor in tensors else x))


@dataclass(frozen=True)
class Call:
    """A function that runs outside our kernels.

    The target is the path of an op under `torch.ops`, such as "aten.sort.default", or an opaque callable.
    The keyword `overwrites` lists operands that it is given copies of. It changes those, and returns them last.
    """

    target: str | Opaque
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...]
    result: Tensor | Opaque | tuple[Tensor | Opaque, ...]  # a tuple unpacks a sequence
    origins: tuple[Origin, ...] = field(default=(), compare=False)

    @property
    def operands(self) -> tuple[Argument, ...]:
        return (self.target, *self.args, *(value for _, value in self.kwargs))

    @property
    def bases(self) -> tuple[Tensor, ...]:
        """The operands that it overwrites."""
        return tensors_in(dict(self.kwargs).get(OVERWRITES))

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tensors_in(self.operands)

    @cached_property
    def writes(self) -> tuple[Tensor, ...]:
        return tensors_in(self.result)

    @property
    def symbols(self) -> list[Symbol]:
        parts = (
            (*x.shape, *x.strides, x.offset) if isinstance(x, View) else (x,) for x in leaves(self.operands)
        )
        return [node for part in parts for node in walk(*part) if isinstance(node, Symbol)]


@dataclass(frozen=True)
class Program:
    """A graph as a list of steps. A symbol takes its value from an input that is it, or from a size or a stride."""

    inputs: tuple[Tensor | Opaque | Symbol, ...]
    steps: tuple[Definition | Call, ...]
    outputs: tuple[Argument, ...]
    # At the end, each input is overwritten with a defined tensor of the same type, shape and strides.
    updates: tuple[tuple[Tensor, Tensor], ...] = ()
    # The ATen ops that some definitions were captured from, each of which can take their place. Text omits them.
    alternatives: tuple[Call, ...] = field(default=(), compare=False)

    @property
    def definitions(self) -> list[Definition]:
        return [step for step in self.steps if isinstance(step, Definition)]

    @property
    def symbols(self) -> list[Symbol]:
        return [node for node in walk(*self.inputs) if isinstance(node, Symbol)]

    @property
    def new_values(self) -> tuple[Tensor, ...]:
        """The tensors that overwrite inputs."""
        return tuple(value for _, value in self.updates)

    @cached_property
    def returned(self) -> frozenset[Tensor]:
        return frozenset(tensors_in(self.outputs))

    @cached_property
    def visible(self) -> frozenset[Tensor]:
        """The tensors that torch sees: they live in torch's memory, with eager's strides."""
        in_calls = [t for step in self.steps if isinstance(step, Call) for t in (*step.reads, *step.writes)]
        return frozenset((*tensors_in(self.inputs), *self.returned, *in_calls))

    def rewritten(self, rewrite: Callable[[Definition], Iterable[Definition]]) -> Program:
        """The program with each definition, in order, replaced by any number of others."""
        groups = (rewrite(step) if isinstance(step, Definition) else [step] for step in self.steps)
        return dataclasses.replace(self, steps=tuple(step for group in groups for step in group))

    def map(self, rewrite: Rewriter) -> Program:
        def visit(item: Any) -> Any:
            match item:
                case tuple():
                    return tuple(map(visit, item))
                case Definition():
                    return item.map(rewrite)
                case Call():
                    parts = {name: visit(getattr(item, name)) for name in ("args", "kwargs", "result")}
                    return dataclasses.replace(item, **parts)
                case View(tensor, shape, strides, offset):
                    return View(*visit((tensor, shape, strides, offset)))
            return rewrite(item)

        return Program(*visit((self.inputs, self.steps, self.outputs, self.updates, self.alternatives)))


@dataclass(frozen=True)
class Kernel:
    """Definitions that are computed together. None reads another's result, and the first has all their axes."""

    definitions: tuple[Definition, ...]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.definitions[0].axes

    @property
    def offset(self) -> Idx:
        """Where the first definition writes, once its tensor is flat."""
        return self.definitions[0].indices[0]

    @property
    def roots(self) -> tuple[Any, ...]:
        return tuple(root for definition in self.definitions for root in definition.roots)

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for d in self.definitions for tensor in d.reads))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(definition.tensor for definition in self.definitions)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for d in self.definitions for origin in d.origins))

    @cached_property
    def nodes(self) -> tuple[Any, ...]:
        """Every node, children first."""
        return tuple(walk(*self.axes, *self.roots, *self.writes))

    @property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @property
    def reductions(self) -> list[Reduce]:
        return [node for node in self.nodes if isinstance(node, Reduce)]

    @property
    def symbols(self) -> list[Symbol]:
        return [node for node in self.nodes if isinstance(node, Symbol)]

    def map(self, rewrite: Rewriter) -> Kernel:
        return Kernel(tuple(definition.map(rewrite) for definition in self.definitions))


def leaves(argument: Argument) -> Iterator[Argument]:
    """The parts of a call's argument that are not lists."""
    if isinstance(argument, tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


def values_in(argument: Argument) -> tuple[Tensor | Opaque, ...]:
    """The distinct tensors and opaque values in an argument. A view counts as its tensor."""
    found = (leaf.tensor if isinstance(leaf, View) else leaf for leaf in leaves(argument))
    return tuple(dict.fromkeys(leaf for leaf in found if isinstance(leaf, Tensor | Opaque)))


def tensors_in(argument: Argument) -> tuple[Tensor, ...]:
    return tuple(value for value in values_in(argument) if isinstance(value, Tensor))
