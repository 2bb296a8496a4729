"""Plain matmul and attention as kernels, so that schedules from elsewhere rank as our own do."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Reduce, cast, const, dense_tensor, load
from tilewright.ir.index import Axis, contiguous_strides, offset, product
from tilewright.ir.program import Definition, Kernel
from tilewright.passes.decoding import float_from_code
from tilewright.passes.formats import E4M3

# What an operand is stored as. A u8 holds the code of an 8-bit float.
OPERAND_TYPES = {
    **dict.fromkeys(["fp16", "f16", "float16", "half"], DType.f16),
    **dict.fromkeys(["bf16", "bfloat16"], DType.bf16),
    **dict.fromkeys(["fp32", "f32", "float32", "float", "tf32"], DType.f32),
    **dict.fromkeys(["int8", "i8"], DType.i8),
    **dict.fromkeys(
        ["fp8", "e4m3", "fp8_e4m3", "fp8e4nv", "float8_e4m3fn", "float8_e5m2", "fp8e5"], DType.u8
    ),
}


def _element(name: str, dtype: DType, axes: Sequence[Axis]) -> Expr:
    extents = [axis.extent for axis in axes]
    stored = load(dense_tensor(name, dtype, [product(extents)]), [offset(axes, contiguous_strides(extents))])
    if dtype is DType.u8:
        return float_from_code(cast(stored, DType.u32), E4M3)
    return cast(stored, DType.i32 if dtype is DType.i8 else DType.f32)


def _storing(value: Expr, dtype: DType, axes: tuple[Axis, ...]) -> Kernel:
    extents = [axis.extent for axis in axes]
    result = {DType.u8: DType.f16, DType.i8: DType.i32}.get(dtype, dtype)
    out = dense_tensor("out", result, [product(extents)])
    return Kernel((Definition(out, axes, (offset(axes, contiguous_strides(extents)),), cast(value, result)),))


@lru_cache(maxsize=256)
def matmul_kernel(rows: int, columns: int, depth: int, dtype: DType, depth_innermost: bool) -> Kernel:
    """Its axes are m, n and k. `depth_innermost` is about the second operand."""
    m, n, k = Axis("m", rows), Axis("n", columns), Axis("k", depth)
    terms = _element("a", dtype, (m, k)) * _element("b", dtype, (n, k) if depth_innermost else (k, n))
    return _storing(Reduce("sum", (k,), (terms,)), dtype, (m, n))


@lru_cache(maxsize=256)
def attention_kernel(heads: int, length: int, size: int, dtype: DType) -> Kernel:
    """Its axes are b, the queries m, the keys n, and d and e along a head."""
    b, m, n, d, e = Axis("b", heads), Axis("m", length), Axis("n", length), Axis("d", size), Axis("e", size)
    scores = (
        Reduce("sum", (d,), (_element("q", dtype, (b, m, d)) * _element("k", dtype, (b, n, d)),)) * size**-0.5
    )
    weighted, total = (
        Reduce("expsum", (n,), (scores, x)) for x in (_element("v", dtype, (b, n, e)), const(1, DType.f32))
    )
    return _storing(weighted / total, dtype, (b, m, e))
