"""The table from ATen overloads to their lowerings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

# A lowering takes the builder, then the op's arguments: a tensor is a Value, and a size an index.
Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}
# By name, since the libraries that define these ops may be imported after us.
FOREIGN_LOWERINGS: dict[str, Callable[..., Any]] = {}


def lowering_of(op: Any) -> Callable[..., Any] | None:
    return LOWERINGS.get(op) or FOREIGN_LOWERINGS.get(str(op))


def overloads(names: str) -> Iterator[torch._ops.OpOverload]:
    """The ops for words such as `add`, `max.dim` or `prims::iota`, leaving out those that this torch lacks.

    A bare name stands for all its overloads that write to no argument.
    """
    for word in names.split():
        namespace, _, rest = word.rpartition("::")
        name, _, chosen = rest.partition(".")
        packet: Any = getattr(getattr(torch.ops, namespace or "aten"), name, None)
        for overload in packet.overloads() if packet else ():
            op = getattr(packet, overload)
            if overload == chosen or not (chosen or op._schema.is_mutable):
                yield op


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, by their names in the op's schema."""
    return {**{formal.name: x for formal, x in zip(op._schema.arguments, args, strict=False)}, **kwargs}


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(overloads(names), lowering))
        return lowering

    return register
