"""Each format's decoding is still recognised after the passes, so its fast path is taken. Nothing is compiled."""

import dataclasses

import pytest
from format_harness import FORMATS

from tilewright.ir import tile
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply
from tilewright.ir.node import walk
from tilewright.ir.ops import DOT_OPS
from tilewright.ir.parser import parse
from tilewright.jit.target import named_targets
from tilewright.passes.analysis.work import loads_in
from tilewright.passes.lower import apply_schedule, space_of
from tilewright.passes.pipeline import optimise
from tilewright.passes.quant.formats import (
    E4M3,
    Float,
    Half,
    Integer,
    Scale,
    byte_table,
    format_named,
    planes_of,
)
from tilewright.passes.quant.match import match_dequantise
from tilewright.passes.quant.packing import DimRoles
from tilewright.passes.quantise import QuantSpec
from tilewright.passes.target.machine import GPU
from tilewright.triton.codegen.dot_layout import find_matmuls
from tilewright.triton.codegen.emitter import emit
from tilewright.triton.codegen.settings import Settings

CPU = dataclasses.replace(named_targets()["cpu:avx2"].machine(1), byte_dots=4)
LINEAR = """tilewright 1 program
input x: {dtype}[{rows}, 128]
input w: {dtype}[16, 128]
def y: {dtype}[{rows}, 16] for m < {rows}, n < 16 {{
  y[m, n] = {dtype}(sum(k < 128: {x} * {w}))
}}
return y
"""


def formats(*elements):
    """No step of a sum stays within a group of 7, so that format has no fast path."""
    names = [name for name in FORMATS if isinstance(format_named(name).element, elements)]
    return [name for name in names if name != "int5g7"]


def lowered(name, machine, activations=None, rows=None):
    """The tile program of a linear layer's product, under its default schedule."""
    dtype, read, rows = ("bf16", "f32({})", rows or 64) if machine is GPU else ("f32", "{}", rows or 1)
    text = LINEAR.format(dtype=dtype, rows=rows, x=read.format("x[m, k]"), w=read.format("w[n, k]"))
    program = parse(text.replace("f32(sum", "(sum"))
    spec = QuantSpec("w", format_named(name), DimRoles((), (0,), (1,)), activations)
    kernel = optimise(program, machine, quantised={program.inputs[1]: spec}).steps[-1].kernel
    return apply_schedule(kernel, space_of(kernel, machine).default, machine).programs[0]


def applied(nodes, *ops):
    return [node for node in nodes if isinstance(node, Apply) and node.op in ops]


def is_code_of(value, name):
    """An integer's lowest value may have moved to the offset, so only its width is compared."""
    found, element = match_dequantise(value).element, format_named(name).element
    return found == element or (type(found) is type(element) is Integer and found.bits == element.bits)


@pytest.mark.parametrize("name", [name for name in formats(object) if name not in formats(Half)])
def test_a_cpu_sums_codes_before_it_scales_them(name):
    steps = [step.args[0] for step in applied(tile.nodes(lowered(name, CPU).body), "fma")]
    unscaled = [x for x in steps if any("codes" in load.tensor.name for load in loads_in(x))]
    assert unscaled
    assert not any("scales" in load.tensor.name for load in loads_in(*unscaled))
    if (table := byte_table(format_named(name).element)) is None:
        assert any(is_code_of(x, name) for x in unscaled)
    else:
        assert bool(applied(walk(*unscaled), "shuffle_bytes")) == table.is_exact


@pytest.mark.parametrize("name", [*formats(Integer), "nf4", "mxfp4", "nvfp4", "e2m1g32", "e1m1"])
def test_a_cpus_integer_dot_takes_four_codes_with_one_shift_for_each_plane(name):
    dots = applied(tile.nodes(lowered(name, CPU, "int8").body), *DOT_OPS)
    shifts = {len(applied(walk(dot.args[0]), "shr")) for dot in dots if loads_in(dot.args[0])}
    assert shifts == {len(planes_of(format_named(name).element))}


@pytest.mark.parametrize("name", formats(Integer, Float))
def test_a_gpu_decodes_the_format_that_was_asked_for(name):
    program, element = lowered(name, GPU), format_named(name).element
    assert any(is_code_of(x, name) for x in applied(tile.nodes(program.body), "cast", "bitcast"))
    (matmul,) = find_matmuls(program, GPU.gpu).values()
    assert matmul.kind == ("mx" if name in ("mxfp4", "mxfp8", "mxfp8_e5m2") else "plain")
    is_exact_in_bf16 = isinstance(element, Integer) and element.bits < 8 and element.unit == 1
    if is_exact_in_bf16 and format_named(name).scale is Scale.BF16:
        source = "\n".join(emit(program, Settings(GPU.gpu), is_part=False, taken=()).lines)
        assert "tl.interleave" in source
        assert source.count(" << 16") == 0  # pairs of codes come out of their word together


@pytest.mark.parametrize("name", formats(Integer))
def test_a_gpu_multiplies_integer_codes_as_int8(name):
    (matmul,) = find_matmuls(lowered(name, GPU, "int8"), GPU.gpu).values()
    assert (matmul.left.dtype is DType.i8) == (not 0 < format_named(name).group < 32)


@pytest.mark.parametrize("name", ["e4m3", "e2m1g32", "e3m2", "int4g32"])
def test_a_gpu_multiplies_what_fits_as_e4m3(name):
    (matmul,) = find_matmuls(lowered(name, GPU, "fp8"), GPU.gpu).values()
    assert matmul.kind == "fp8"
    assert match_dequantise(matmul.left).element == E4M3
