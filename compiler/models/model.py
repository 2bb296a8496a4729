"""A model with example inputs, wherever it came from."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.ir.program import Program
from tilewright.options import OptionError
from tilewright.support.pytrees import flatten, map_leaves, map_tensors

MAX_EXAMPLE_BYTES = 8 << 30


class ModelError(ValueError):
    """A model can't be read, run or traced."""


@dataclass(frozen=True, eq=False)
class Model:
    """A function with example inputs. An input is named by its parameter, and its dotted path in a container."""

    name: str
    module: Callable[..., Any]  # runs it in eager
    arguments: dict[str, Any]  # an example, by parameter
    positional: int = 0  # how many of them are passed by position
    dims: dict[str, dict[int, str]] = field(default_factory=dict)  # each input's dynamic dimensions, named
    fills: dict[str, int] = field(default_factory=dict)  # what an input that may be left out then holds
    dims_are_guessed: bool = False  # so they may turn out to be fixed
    exported: torch.export.ExportedProgram | None = None
    program: Program | None = None
    remake: Callable[[Mapping[str, int]], dict[str, Any]] | None = None  # makes an example of other sizes
    step: Model | None = None  # of a model that generates: the form that reads and writes a KV cache
    functions: dict[str, Model] = field(default_factory=dict)  # of a step: what runs before it, by name
    running: Callable[[], AbstractContextManager[Any]] = nullcontext  # holds while the module's code runs
    is_quantised: bool = False  # its weights are stand-ins for a checkpoint's codes

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return flatten(self.arguments, torch.is_tensor)[1]

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dynamic dimension in the example."""
        tensors = self.tensors
        return {name: tensors[x].shape[dim] for x, dims in self.dims.items() for dim, name in dims.items()}

    def example(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments that share no memory with the model's own, by position and by keyword."""
        items = list(map_tensors(self.arguments, torch.clone).items())
        return tuple(value for _, value in items[: self.positional]), dict(items[self.positional :])

    def resized(self, sizes: Mapping[str, int]) -> Model:
        """The model with an example of other sizes, which is cut from this one or repeats it."""
        if self.remake and sizes:
            return dataclasses.replace(self, arguments=self.remake(sizes))
        check_sizes(sizes, self.sizes)

        def resize(path: str, value: Any) -> Any:
            for dim, name in self.dims.get(path, {}).items():
                value = _resized(value, dim, sizes.get(name, value.shape[dim]))
            return value

        return dataclasses.replace(self, arguments=map_leaves(self.arguments, resize))

    def with_dims(self, dims: Mapping[str, Mapping[int, str]]) -> Model:
        tensors = self.tensors
        sizes: dict[str, int] = {}
        named: dict[str, dict[int, str]] = {x: {} for x in dims}
        for x, names in dims.items():
            if x not in tensors or not isinstance(names, Mapping):
                inputs = ", ".join(tensors)
                raise OptionError(f"dynamic is written as {{'x': {{0: 'batch'}}}}, for the inputs {inputs}")
            shape, rank = tensors[x].shape, tensors[x].dim()
            for dim, name in names.items():
                if dim not in range(-rank, rank) or not str(name).isidentifier():
                    raise OptionError(f"{x} has {rank} dimensions to name, so {dim}: {name!r} is wrong")
                if sizes.setdefault(name, shape[dim]) != shape[dim]:
                    raise OptionError(f"{name} is {sizes[name]} in one input, but {shape[dim]} in {x}")
                named[x][dim % rank] = name
        return dataclasses.replace(self, dims=named)

    def converted(self, dtype: torch.dtype) -> Model:
        """The model with floats of another type. Its module is converted in place."""
        if isinstance(self.module, torch.nn.Module):
            self.module.to(dtype)
        arguments = map_tensors(self.arguments, lambda x: x.to(dtype) if x.is_floating_point() else x)
        return dataclasses.replace(self, arguments=arguments)


def check_sizes(sizes: Mapping[str, int], known: Mapping[str, Any]) -> None:
    for name, size in sizes.items():
        if name not in known:
            listed = f"these are: {', '.join(known)}" if known else "it has none"
            raise OptionError(f"{name!r} is not a dynamic dimension of the model; {listed}")
        if size < 1:
            raise OptionError(f"the size of {name} must be at least 1, not {size}")


def check_example_bytes(count: int) -> None:
    if count > MAX_EXAMPLE_BYTES:
        limit = MAX_EXAMPLE_BYTES >> 30
        raise ModelError(f"an example input would take {count} bytes; the limit is {limit} GiB")


def _resized(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    old = tensor.shape[dim]
    if size <= old:
        return tensor if size == old else tensor.narrow(dim, 0, size).clone()
    check_example_bytes(tensor.nbytes // old * size)
    # Each repeat is shifted, since equal rows would hide a mix-up between them.
    repeats = [tensor.roll(shift, -1) for shift in range(min(-(-size // old), 16))]
    block = torch.cat(repeats, dim)
    return block.index_select(dim, torch.arange(size, device=tensor.device) % block.shape[dim])


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        target = function.forward if isinstance(function, torch.nn.Module) else function
        return list(inspect.signature(target).parameters.values())
    except ValueError:  # a builtin
        return []


def model_of(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], name: str | None = None
) -> Model:
    """A model whose example is these arguments, named as the function names them."""
    parameters = parameters_of(function)
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "input")
    names += [f"{rest}_{number}" for number in range(len(args) - len(names))]
    order = {p.name: position for position, p in enumerate(parameters)}
    keywords = sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order)))
    arguments = dict([*zip(names, args, strict=False), *keywords])
    name = name or getattr(function, "__name__", type(function).__name__)
    return Model(name, function, arguments, positional=len(args))


def with_token_dims(model: Model) -> Model:
    """The model with a dynamic batch and length, if it is a text model: one that embeds a matrix of integers."""
    modules = model.module.modules() if isinstance(model.module, torch.nn.Module) else ()
    tensors = model.tensors
    model, first = dataclasses.replace(model, dims_are_guessed=True), next(iter(tensors.values()), None)
    if first is None or first.dim() != 2 or first.dtype not in (torch.int32, torch.int64):
        return model
    if not any(isinstance(module, torch.nn.Embedding) for module in modules):
        return model
    dims = {name: {0: "batch", 1: "length"} for name, x in tensors.items() if x.shape[:2] == first.shape}
    return dataclasses.replace(model, dims=dims)


def random_tensor(shape: Sequence[int], dtype: torch.dtype, below: int = 2) -> torch.Tensor:
    """A random tensor. Integers lie in `0 .. below - 1`, and are distinct as far as they can be."""
    count = torch.Size(shape).numel()
    check_example_bytes(count * dtype.itemsize)
    if dtype.is_floating_point or dtype.is_complex:
        wide = dtype if dtype.is_complex else torch.float32
        return torch.randn(tuple(shape), dtype=wide).to(dtype)
    values = torch.randperm(min(max(count, below), max(count, 1 << 20)))[:count]
    return (values % below).reshape(tuple(shape)).to(dtype)
