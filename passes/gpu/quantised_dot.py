"""Multiplies 8-bit codes as they are, on a GPU.

A quantised operand is `scale * code + offset`. Within one step of a loop the scale and the offset are fixed, so
tensor cores can take the codes, and the result is scaled afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, apply, cast, const
from tilewright.ir.node import rewriter
from tilewright.ir.tile import Assign, Body, Dot, Fold, For, If, Statement, Var, assigned_once, lanes_of
from tilewright.passes.analysis.casts import uncast, without_rounding
from tilewright.passes.quant.decode import code_from_float, float_from_code
from tilewright.passes.quant.formats import E4M3, Float, Integer
from tilewright.passes.quant.match import (
    ONE,
    Dequantise,
    as_microscaled,
    has_byte_codes,
    match_dequantise,
    with_zero_points,
)
from tilewright.passes.target.gpus import Gpu


def multiply_codes(body: Body, gpu: Gpu) -> Body:
    """The body with each dot of 8-bit activations and quantised weights computed on their codes."""
    result: list[Statement] = []
    # The tiler keeps a costly operand in a variable, as it does one that is quantised in this very kernel.
    kept = {var: value for var, value in assigned_once(body).items() if has_byte_codes(value)}
    for statement in body:
        match statement:
            case For() | If():
                result.append(replace(statement, body=multiply_codes(statement.body, gpu)))
            case Assign(var, Dot() as dot) if dot.dtype is DType.f32 and _has_two_sides(dot):
                left, right = map(rewriter(replace=kept), (dot.left, dot.right))
                on_codes = _on_codes(var, dot, left, right, gpu) or _on_codes(var, dot, right, left, gpu)
                result += on_codes or [statement]
            case _:
                result.append(statement)
    return tuple(result)


def _has_two_sides(dot: Dot) -> bool:
    left, right = (set(lanes_of(operand)) for operand in (dot.left, dot.right))
    return bool(left - right) and bool(right - left)


def _on_codes(var: Var, dot: Dot, activations: Expr, weights: Expr, gpu: Gpu) -> list[Statement]:
    """The statements that compute the dot on codes. There are none if the operands do not allow it."""
    x = match_dequantise(activations, dot.lanes)
    if x.offset is not None or not (x.is_int8 or x.element == E4M3):
        return []
    w = match_dequantise(with_zero_points(without_rounding(weights)), dot.lanes)
    half = uncast(weights)
    if x.is_int8 and (signed := _in_int8(w)):
        return list(_scaled(var, dot, replace(x, unscaled=cast(uncast(x.unscaled), DType.i32)), signed))
    is_mx = gpu.has_mx and as_microscaled(half)
    if not x.is_int8 and gpu.has_fp8 and not is_mx and (exact := _in_e4m3(w)):
        return list(_scaled(var, dot, x, replace(w, unscaled=exact)))
    if half.dtype.is_half:  # every 8-bit code is a 16-bit float
        x = replace(x, unscaled=cast(cast(x.unscaled, half.dtype), DType.f32))
        return list(_scaled(var, dot, x, Dequantise(weights)))
    return []


def _in_int8(weight: Dequantise) -> Dequantise | None:
    """The same weight in terms of an i8 that is widened to i32, if it is a small integer."""
    if weight.is_int8:
        return replace(weight, unscaled=cast(uncast(weight.unscaled), DType.i32))
    if not isinstance(element := weight.element, Integer):
        return None
    moved = 0 if element.low >= -128 and element.high <= 127 else element.low + 128
    signed = cast(cast(cast(weight.codes, DType.i32) + (element.low - moved), DType.i8), DType.i32)
    offsets = [x for x in (weight.offset, weight.scale * moved if moved else None) if x is not None]
    return Dequantise(signed, weight.scale, sum(offsets[1:], offsets[0]) if offsets else None)


def _in_e4m3(weight: Dequantise) -> Expr | None:
    """The unscaled weight as a decoded e4m3, if that holds it exactly."""
    match weight.element:
        case Float() if weight.element == E4M3:
            return weight.unscaled
        case Float(exponent, mantissa):
            fits = exponent < E4M3.exponent and mantissa <= E4M3.mantissa
        case Integer(_, low, high):
            fits = max(-low, high) <= 16
        case _:
            fits = False
    return float_from_code(code_from_float(weight.unscaled, E4M3), E4M3) if fits else None


def _scaled(var: Var, dot: Dot, x: Dequantise, w: Dequantise) -> Iterator[Statement]:
    """The statements that multiply the unscaled operands, and then apply their scales and the weight's offset."""
    zero, only_w_scale = const(0, x.unscaled.dtype), x.scale is ONE and w.offset is None
    if only_w_scale and w.scale is ONE and zero.dtype is DType.f32 and w.element != E4M3:
        yield Assign(var, Dot(dot.lanes, x.unscaled, w.unscaled, dot.start))
        return
    # Hopper adds up fp8 products with few bits, so those too start afresh at each step.
    product = Var(f"{var.name}_step", zero.dtype, var.lanes)
    yield Assign(product, Dot(dot.lanes, x.unscaled, w.unscaled, zero))
    if only_w_scale:
        yield Assign(var, apply("fma", cast(product, DType.f32), w.scale, dot.start))
        return
    total = cast(product, DType.f32) * w.scale
    if w.offset is not None:
        rows = tuple(lane for lane in lanes_of(x.unscaled) if lane not in dot.lanes)
        row_sum = Var(f"{var.name}_of_codes", zero.dtype, rows)
        yield Assign(row_sum, Fold("add", dot.lanes, x.unscaled, zero))
        total = apply("fma", cast(row_sum, DType.f32), w.offset, total)
    yield Assign(var, apply("fma", total, x.scale, dot.start))
