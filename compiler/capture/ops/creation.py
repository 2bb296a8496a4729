"""Ops that fill a tensor, or that copy elements to positions that depend on no data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.capture.builder import Builder, Target, scalar
from tilewright.capture.errors import require
from tilewright.capture.ops.table import lowers
from tilewright.capture.values import Point, Shape, Value, point, replaced, wrap_dim
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Expr, at_least, cast, in_range, index_value, where
from tilewright.ir.index import Idx, Index

_MAX_SELECTED_PIECES = 4  # a longer `cat` writes each piece, so that no element tests them all


def checked(number: Any, dtype: DType) -> Expr:
    """A scalar that eager refuses to wrap or overflow; such a call is left to raise there."""
    value = scalar(number, dtype)
    if isinstance(number, int | float) and dtype is not DType.bool and abs(number) < float("inf"):
        lowest = -dtype.highest if dtype.is_integer and not dtype.is_signed else dtype.lowest
        require(lowest <= number <= dtype.highest and abs(dtype.convert(number)) < float("inf"), "overflow")
    return value


def _filled(number: Any, b: Builder, *_: Any, **options: Any) -> Value:
    require(not options.get("pin_memory"), "pinned memory")
    return b.define(b.out, lambda _: checked(number, b.out.dtype))


lowers("empty empty_strided empty_permuted empty_like new_empty new_empty_strided")(partial(_filled, 0))
lowers("zeros zeros_like new_zeros zero _efficientzerotensor")(partial(_filled, 0))
lowers("ones ones_like new_ones")(partial(_filled, 1))


@lowers("full full_like new_full fill scalar_tensor")
def full(b: Builder, *args: Any, **options: Any) -> Value:
    return _filled(args[-1], b, **options)


@lowers("arange")
def arange(b: Builder, *limits: Any, **_: Any) -> Value:
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else 1
    if b.out.dtype.is_float and not all(isinstance(x, int | Index) for x in (start, step)):
        first, stride = scalar(start, DType.f64), scalar(step, DType.f64)
        return b.define(b.out, lambda at: first + stride * cast(index_value(at[0]), DType.f64))
    require(all(isinstance(x, int | Index) for x in (start, step)), "fractional steps of an integer type")
    return b.define(b.out, lambda at: index_value(start + at[0] * step))


@lowers("prims::iota")
def iota(b: Builder, length: Idx, *, start: Idx, step: Idx, **_: Any) -> Value:
    return b.define(b.out, lambda at: index_value(start + at[0] * step))


@lowers("clone _to_copy lift_fresh_copy prims::convert_element_type prims::clone")
def clone(b: Builder, x: Any, *_: Any, **options: Any) -> Value:
    require(not options.get("pin_memory"), "pinned memory")
    return b.copy(b.out, x) if isinstance(x, Value) else _filled(x, b)  # `vmap` converts Python numbers


@lowers("copy.default")
def copy(b: Builder, x: Value, src: Any, non_blocking: bool = False) -> Value:
    if not isinstance(src, Value):
        return _filled(src, b)
    return b.copy(b.out, src.reshape(src.shape[max(src.rank - x.rank, 0) :]).expand(b.out.shape))


@lowers("flip prims::rev")
def flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    flipped = {wrap_dim(dim, x.rank) for dim in dims}
    return b.define(
        b.out, lambda at: x.at([x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)])
    )


@lowers("repeat")
def repeat(b: Builder, x: Value, repeats: Sequence[Idx]) -> Value:
    extra = len(repeats) - x.rank
    return b.define(b.out, lambda at: x.at([i % size for i, size in zip(at[extra:], x.shape, strict=True)]))


@lowers("cat.default")
def cat(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    out = b.out
    dim %= len(out.shape)
    pieces: list[tuple[Value, Idx]] = []
    end: Idx = 0
    for piece in tensors:
        if 0 not in piece.shape:
            pieces.append((piece, end))
            end += piece.shape[dim]
    if not pieces:
        return _filled(0, b)

    def selected(at: Point) -> Expr:
        result = None
        for piece, start in pieces:
            position = at[dim] - start
            element = piece.at(replaced(at, dim, position), in_range(position, 0, piece.shape[dim]))
            element = cast(element, out.dtype)
            result = element if result is None else where(at_least(position, 0), element, result)
        assert result is not None
        return result

    if len(pieces) <= _MAX_SELECTED_PIECES:
        return b.define(out, selected)
    written = None
    for piece, start in pieces:
        at = point(piece.shape)
        written = b.scatter(out, written, at, replaced(at, dim, at[dim] + start), piece.at(at))
    assert written is not None
    return written


def padded(b: Builder, target: Target, x: Value, before: Sequence[Idx], shape: Shape, fill: Expr) -> Value:
    """`x` moved along its last dimensions by `before`, with `fill` around it."""
    shifts = (0,) * (x.rank - len(before)) + tuple(before)

    def element(at: Point) -> Expr:
        source = [index - shift for index, shift in zip(at, shifts, strict=True)]
        guard = inside(source, x.shape)
        return where(guard, x.at(source, guard), fill)

    return b.define(target, element, shape)


def inside(indices: Sequence[Idx], shape: Sequence[Idx]) -> Expr:
    guard: Expr = TRUE
    for index, size in zip(indices, shape, strict=True):
        guard &= in_range(index, 0, size)
    return guard


@lowers("constant_pad_nd")
def constant_pad(b: Builder, x: Value, pad: Sequence[Idx], value: Any = 0) -> Value:
    return padded(b, b.out, x, pad[::2][::-1], b.out.shape, checked(value, x.dtype))
