"""Weights that exist only as codes: those of a quantised checkpoint, and those that calibration has rounded."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.passes.quant.formats import Format
from tilewright.passes.quant.packing import DimRoles, Packing
from tilewright.quant.matrices import as_weight, rotate
from tilewright.quant.rounding import Rounded, values_of

_by_storage: WeakIdKeyDictionary = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Codes:
    """How a weight was rounded, and where to get the result."""

    format: Format
    arrangement: DimRoles
    read: Callable[[], Rounded]  # as `[stack, rows, depth]`
    rotated: bool = False
    balance: torch.Tensor | None = None  # what each column was divided by

    def suit(self, packing: Packing) -> bool:
        """Whether they can be packed as they are."""
        wanted = packing.layout.format, packing.arrangement, packing.layout.rotated, packing.layout.balanced
        return (self.format, self.arrangement, self.rotated, self.balance is not None) == wanted


def stand_in(codes: Codes, shape: Sequence[int], dtype: torch.dtype) -> torch.nn.Parameter:
    """A parameter that takes no memory, and packs to the codes. It reads as NaN, except under `Decoding`."""
    weight = torch.nn.Parameter(torch.full((), math.nan, dtype=dtype).expand(*shape), requires_grad=False)
    _by_storage[weight.untyped_storage()] = codes
    return weight


def codes_of(weight: Any) -> Codes | None:
    """The codes of a stand-in."""
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout is torch.strided
    return _by_storage.get(weight.untyped_storage()) if is_plain else None


def materialised(weight: Any) -> Any:
    """A stand-in's values. Anything else is returned as it is."""
    if (codes := codes_of(weight)) is None:
        return weight
    values = values_of(codes.read(), codes.format, 2).cpu()
    values = rotate(values) if codes.rotated else values
    like = torch.empty(weight.shape, dtype=weight.dtype)
    return as_weight(
        values if codes.balance is None else values * codes.balance.cpu(), codes.arrangement, like
    )


class Decoding(TorchFunctionMode):
    """Lets eager run on stand-ins. Each is decoded for one op, so a model is never in memory whole."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Tracing comes through here with every op, and has fakes in place of the stand-ins.
        if (
            getattr(func, "__name__", None) not in ("__get__", "__set__")
            and not torch.compiler.is_compiling()
        ):
            args, kwargs = tree_map(materialised, (args, kwargs))
        return func(*args, **(kwargs or {}))
