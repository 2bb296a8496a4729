"""Gathers consecutive narrow values into a 32-bit word, which is what a CPU's packed dot products take."""

from __future__ import annotations

import operator
from functools import reduce

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Apply, Const, Expr, Load, Tensor, apply, bitcast, cast, dense_tensor
from tilewright.ir.index import Axis, hint, stride_of
from tilewright.ir.node import substitute
from tilewright.passes.quant.match import side_by_side


class WordPacker:
    """Makes the words of one tile program. `views` collects the tensors that are also read a word at a time."""

    def __init__(self) -> None:
        self.views: dict[Tensor, Tensor] = {}

    def gather(self, value: Expr, part: Axis) -> Expr:
        """An i32 that holds the value at each position of `part`, the first in its lowest bits."""
        places = [{part: position} for position in range(hint(part.extent))]
        if (word := self._loaded(value, part) or side_by_side(value, places)) is None:
            bits = 32 // len(places)
            if value.dtype.is_half:
                value = bitcast(value, DType.u16)
            unsigned = cast(cast(value, DType[f"u{bits}"]), DType.u32)
            pieces = (apply("shl", substitute(unsigned, place), i * bits) for i, place in enumerate(places))
            word = reduce(operator.or_, pieces)
        return cast(word, DType.i32)

    def _loaded(self, value: Expr, part: Axis) -> Expr | None:
        match value:
            case Apply("shr", (whole, Const(1)), DType.i8) if word := self._loaded(whole, part):
                return apply("shr", word, 1) & 0x7F7F7F7F | word & ~0x7F7F7F7F
            case Apply("and", (whole, Const(127)), DType.i8) if word := self._loaded(whole, part):
                return word & 0x7F7F7F7F
        if not (isinstance(value, Load) and value.guard is TRUE and value.dtype.size * part.extent == 4):
            return None
        tensor, (position,) = value.tensor, value.indices
        if stride_of(position, part) != 1 or (position - part) % part.extent != 0:
            return None
        view = dense_tensor(f"{tensor.name}_words", DType.i32, [tensor.numel // part.extent])
        self.views[view] = tensor
        return Load(view, ((position - part) // part.extent,), TRUE)
