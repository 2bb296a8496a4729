"""Plain matmul and attention as kernels, so that schedules from elsewhere rank as our own do."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Reduce, cast, const, flat_tensor, load
from tilewright.ir.index import Axis, position_in
from tilewright.ir.program import Definition, Kernel
from tilewright.passes.quant.decode import float_from_code
from tilewright.passes.quant.formats import E4M3
from tilewright.passes.schedule.space import Schedule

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
# The knob that each key of a Triton config stands for.
CONFIG_KNOBS = {**{f"block_{x}": f"block_{x}" for x in "mnk"}, "num_warps": "warps", "num_stages": "stages"}
# Those that a file of timings must have. Attention has no `block_k`.
TIMING_COLUMNS = {"group", "run", "gpu", "kernel", "dtype", "time_ms", *CONFIG_KNOBS} - {"block_k"}


def _element(name: str, dtype: DType, axes: Sequence[Axis]) -> Expr:
    stored = load(flat_tensor(name, dtype, axes), [position_in(axes)])
    if dtype is DType.u8:
        return float_from_code(cast(stored, DType.u32), E4M3)
    return cast(stored, DType.i32 if dtype is DType.i8 else DType.f32)


def _storing(value: Expr, dtype: DType, axes: tuple[Axis, ...]) -> Kernel:
    result = {DType.u8: DType.f16, DType.i8: DType.i32}.get(dtype, dtype)
    out = flat_tensor("out", result, axes)
    return Kernel((Definition(out, axes, (position_in(axes),), cast(value, result)),))


@lru_cache(maxsize=256)
def matmul_kernel(rows: int, columns: int, depth: int, dtype: DType, depth_innermost: bool) -> Kernel:
    """A matmul over the axes m, n and k. `depth_innermost` says that the second operand is stored along k."""
    m, n, k = Axis("m", rows), Axis("n", columns), Axis("k", depth)
    terms = _element("a", dtype, (m, k)) * _element("b", dtype, (n, k) if depth_innermost else (k, n))
    return _storing(Reduce("sum", (k,), (terms,)), dtype, (m, n))


@lru_cache(maxsize=256)
def attention_kernel(heads: int, length: int, size: int, dtype: DType) -> Kernel:
    """Attention over the axes b, the queries m, the keys n, and d and e along a head."""
    b, m, n, d, e = Axis("b", heads), Axis("m", length), Axis("n", length), Axis("d", size), Axis("e", size)
    terms = _element("q", dtype, (b, m, d)) * _element("k", dtype, (b, n, d))
    scores = Reduce("sum", (d,), (terms,)) * size**-0.5
    weighted = Reduce("expsum", (n,), (scores, _element("v", dtype, (b, n, e))))
    total = Reduce("expsum", (n,), (scores, const(1, DType.f32)))
    return _storing(weighted / total, dtype, (b, m, e))


def matmul_schedule(config: Mapping[str, Any]) -> Schedule:
    """The schedule that a Triton config stands for."""
    if not isinstance(config, Mapping) or not config.keys() >= CONFIG_KNOBS.keys():
        raise ValueError(f"a config is a dict of {', '.join(CONFIG_KNOBS)}; this is not: {config!r}")
    schedule = {
        knob: positive(name, config[name] or int(knob == "stages")) for name, knob in CONFIG_KNOBS.items()
    }
    return schedule | {"split": positive("split_k", config.get("split_k") or 1)}


def positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return operator.index(value)


def problem_of(row: Mapping[str, str]) -> tuple[Kernel, Schedule]:
    """The kernel and schedule of a CSV row. A mask on attention is left out, since it scales all times alike."""
    dtype = OPERAND_TYPES[row["dtype"]]
    numbers = {name: int(text) for name, text in row.items() if text.isdecimal()}
    if row["kernel"].startswith("matmul"):
        sizes = (numbers[name] for name in "mnk")
        return matmul_kernel(*sizes, dtype, row.get("layout") == "nk"), matmul_schedule(numbers)
    size = numbers["head_dim"]
    whole = 1 << (size - 1).bit_length()
    blocks = {"block_b": 1, "block_d": whole, "block_e": whole}
    schedule = {**matmul_schedule(numbers | {"block_k": whole}), **blocks}
    return attention_kernel(numbers["batch"] * numbers["heads"], numbers["seq_len"], size, dtype), schedule
