import copy
import dataclasses
import re
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from support import Compiled, check, relative_error

from tilewright.cpu.codegen.emitter import emit, scratch_offsets
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.threads import driver_source
from tilewright.ir.arithmetic import torch_dtype
from tilewright.ir.index import product
from tilewright.ir.printer import to_text
from tilewright.jit import link
from tilewright.jit.target import CpuTarget, named_targets
from tilewright.passes.debug import overrides
from tilewright.quant.api import dequantize, quantize
from tilewright.quant.packer import pack

TARGETS = named_targets()


def block(x, weight, bias):
    """A matmul with tails on every axis, attention, a norm, and each of our own functions."""
    hidden = F.gelu(F.linear(x, weight, bias))
    attended = F.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True)
    return F.layer_norm(attended, (77,)).tanh().log_softmax(-1)


def block_inputs():
    return torch.randn(2, 150, 301), torch.randn(77, 301) / 17, torch.randn(77)


def compiled_for(target):
    compiled = Compiled(block, target=target)
    compiled(*block_inputs())
    return compiled


@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target.runs_here])
def test_each_target_that_this_cpu_can_run(target):
    check(block, *block_inputs(), target=target)


def test_the_tiles_of_avx512_give_the_right_answer_on_any_cpu(monkeypatch):
    original = CpuEngine.__init__

    def with_wide_tiles(engine, target, threads):
        original(engine, target, threads)
        engine.machine = dataclasses.replace(engine.machine, vector_bytes=64, registers=32)
        engine.identity += " wide"

    monkeypatch.setattr(CpuEngine, "__init__", with_wide_tiles)
    assert check(block, *block_inputs()).graphs[0][1].machine.vector_bytes == 64
    # LLVM once made a plain load of the upper half of this one's masked load.
    check(lambda x: F.pad(x, (0, 2, 0, 1), value=1.0), torch.randn(8, 7))


@pytest.mark.parametrize(
    ("target", "instruction", "register", "magic"),
    [
        ("cpu:avx2", "vfmadd231ps", "%ymm", b"\x7fELF"),
        ("cpu:avx512", "vfmadd231ps", "%zmm", b"\x7fELF"),
        ("cpu:neon", "fmla", ".4s", b"\x7fELF"),
        ("cpu:apple", "fmla", ".4s", b"\xcf\xfa\xed\xfe"),
    ],
)
def test_cross_compiles_to_vector_code(target, instruction, register, magic):
    cpu = TARGETS[target]
    sources = [emit(part.program, cpu) for part in compiled_for(target).parts]
    lines = link.assembly(sources[0], cpu).splitlines()
    assert sum(instruction in line and register in line for line in lines) >= 12
    for source in (*sources, driver_source(cpu)):
        assert link.compile_object(source, cpu).code.startswith(magic)


C_TYPES = {1: "int8_t", 2: "int16_t", 4: "int32_t", 8: "int64_t"}


def harness(parts, memory):
    """C that reads each buffer from a file, runs every task of every part in order, and writes the buffers back."""
    names = list(memory)
    lines = ["#include <stdint.h>", "#include <stdio.h>", "static _Alignas(64) char scratch[1 << 24];"]
    lines += [f"static {C_TYPES[x.dtype.size]} buffer{i}[{x.numel}];" for i, x in enumerate(memory.values())]
    lines += [f"void part{i}(int64_t *, int64_t *, int64_t, void *, int32_t *);" for i in range(len(parts))]
    lines += ["int main(void) {", "int32_t status = 0; FILE *file;"]
    lines.append(f"int64_t pointers[] = {{{', '.join(f'(int64_t)buffer{i}' for i in range(len(names)))}}};")
    for i in range(len(names)):
        lines.append(f'if ((file = fopen("{i}", "r"))) fread(buffer{i}, 1, sizeof buffer{i}, file);')
    for i, part in enumerate(parts):
        assert scratch_offsets(part.program)[-1] <= 1 << 24
        pairs = ", ".join(
            f"{names.index(x.memory.name)}, {x.memory.dtype.size * x.start}" for x in part.operands
        )
        tasks = product(axis.extent for axis in part.program.grid)
        lines.append(
            f"for (int t = 0; t < {tasks}; t++) part{i}((int64_t[]){{{pairs}}}, pointers, t, scratch, &status);"
        )
    for i in range(len(names)):
        lines.append(f'file = fopen("{i}", "w"); fwrite(buffer{i}, 1, sizeof buffer{i}, file); fclose(file);')
    return "\n".join([*lines, "return status; }"])


def run_under_qemu(compiled, inputs, folder):
    """The first output. Inputs are told apart by their shapes."""
    (plan, engine), parts = compiled.graphs[0], compiled.parts
    memory = {x.memory.name: x.memory for part in parts for x in part.operands}
    for i, part in enumerate(parts):
        source = emit(dataclasses.replace(part.program, name=f"part{i}"), engine.target)
        (folder / f"part{i}.o").write_bytes(link.compile_object(source, engine.target).code)
    by_shape = {tuple(x.shape): x.detach() for x in inputs}
    contents = {tensor.name: by_shape[tensor.shape] for tensor in plan.inputs}
    for packing in plan.prepare:
        packed = pack(packing, contents[packing.source.name], engine.allocate_weight)
        contents |= {tensor.name: value for tensor, value in zip(packing.results, packed, strict=True)}
    for number, name in enumerate(memory):
        if name in contents:
            contents[name].view(torch.uint8).numpy().tofile(folder / str(number))
    (folder / "main.c").write_text(harness(parts, memory))
    objects = [path.name for path in folder.glob("*.o")]
    subprocess.run(
        ["aarch64-linux-gnu-gcc", "-w", "-static", "main.c", *objects, "-lm"], cwd=folder, check=True
    )
    subprocess.run(["qemu-aarch64", "-cpu", "max", "./a.out"], cwd=folder, check=True, timeout=120)
    output = plan.outputs[0]
    result = bytearray((folder / str(list(memory).index(output.name))).read_bytes())
    return torch.frombuffer(result, dtype=torch_dtype(output.dtype)).view(output.shape)


needs_qemu = pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])), reason="needs qemu"
)


@needs_qemu
def test_arm_code_runs_under_qemu(tmp_path):
    inputs = block_inputs()
    want = block(*(x.double() for x in inputs))
    assert relative_error(run_under_qemu(compiled_for("cpu:neon"), inputs, tmp_path), want) < 2e-6


@pytest.fixture
def extend(monkeypatch):
    """Gives a named target more features, as a newer CPU of its family has."""

    def with_features(name, *features):
        target = dataclasses.replace(TARGETS[name], features=(*TARGETS[name].features, *features))
        monkeypatch.setitem(named_targets(), name, target)

    return with_features


def assembly_of(compiled):
    engine = compiled.graphs[0][1]
    return link.assembly(emit(compiled.parts[-1].program, engine.target), engine.target)


def quantised_layer(target, format):
    layer, x = torch.nn.Linear(96, 40, bias=False), torch.randn(5, 96)
    compiled = Compiled(layer, target=target, weights=format, activations="int8")
    compiled(x)
    return compiled, (x, layer.weight)


def bf16_product(target):
    inputs = torch.randn(30, 66).bfloat16(), torch.randn(45, 66).bfloat16()
    compiled = Compiled(F.linear, target=target)
    compiled(*inputs)
    return compiled, inputs


@pytest.mark.parametrize(
    ("target", "features", "instruction"),
    [
        ("cpu:avx2", (), "vpmaddubsw"),
        ("cpu:avx2", ("+avxvnni",), "vpdpbusd"),
        ("cpu:avx512", (), "vpmaddubsw.*zmm"),
        ("cpu:avx512", ("+avx512vnni",), "vpdpbusd.*zmm"),
        ("cpu:apple", (), "sdot"),
    ],
)
def test_int8_activations_use_the_targets_integer_dot(extend, target, features, instruction):
    extend(target, *features)
    assert len(re.findall(instruction, assembly_of(quantised_layer(target, "int4g32")[0]))) >= 16


@pytest.mark.parametrize(
    ("target", "instruction"), [("cpu:avx2", "vpshufb.*ymm"), ("cpu:avx512", "vpshufb.*zmm")]
)
def test_small_tables_decode_by_shuffling_bytes(target, instruction):
    assert len(re.findall(instruction, assembly_of(quantised_layer(target, "nf4")[0]))) >= 8


def test_bf16_contractions_use_the_targets_bf16_dot(extend):
    extend("cpu:avx512", "+avx512bf16")
    assert len(re.findall("vdpbf16ps.*zmm", assembly_of(bf16_product("cpu:avx512")[0]))) >= 8


@needs_qemu
@pytest.mark.parametrize(
    ("format", "features", "instruction"),
    [
        ("int3g32", (), r"\bsdot"),
        ("int8g32sym", (), r"\bsdot"),
        ("int8g32sym", ("+i8mm",), "usdot"),
        ("mxfp4", (), "tbl"),
    ],
)
def test_arms_integer_dot_runs_under_qemu(extend, tmp_path, format, features, instruction):
    extend("cpu:neon", "+dotprod", *features)
    compiled, (x, weight) = quantised_layer("cpu:neon", format)
    assert re.search(instruction, assembly_of(compiled))
    groups = x.view(5, 3, 32)
    scales = groups.abs().amax(-1, keepdim=True) * (1 / 127)
    want = ((groups / scales).round() * scales).view(5, 96).double() @ dequantize(
        quantize(weight, format)
    ).double().T
    assert relative_error(run_under_qemu(compiled, (x, weight), tmp_path), want) < 2e-6


@needs_qemu
def test_arms_bf16_dot_runs_under_qemu(extend, tmp_path):
    extend("cpu:neon", "+bf16")
    compiled, inputs = bf16_product("cpu:neon")
    assert "bfdot" in assembly_of(compiled)
    want = F.linear(*(x.double() for x in inputs))
    assert relative_error(run_under_qemu(compiled, inputs, tmp_path), want) < 2**-8


def test_the_tiles_of_bf16_dots_give_the_right_answer_on_any_cpu(monkeypatch):
    machine = CpuTarget.machine
    monkeypatch.setattr(
        CpuTarget, "machine", lambda *args: dataclasses.replace(machine(*args), bf16_dots=True, amx=False)
    )
    convolution, linear = torch.nn.Conv2d(8, 24, 3).bfloat16(), torch.nn.Linear(64, 40).bfloat16()
    for layer, shape, freeze in (
        (convolution, (1, 8, 9, 9), True),
        (linear, (30, 64), True),
        (linear, (30, 64), False),
    ):
        x, compiled = torch.randn(shape).bfloat16(), Compiled(layer, freeze=freeze)
        x = x.contiguous(memory_format=torch.channels_last) if layer is convolution else x
        assert relative_error(compiled(x), copy.deepcopy(layer).double()(x.double())) < 2**-8
        assert any("dot_bf16" in to_text(part.program) for part in compiled.parts)
    x = torch.randn(30, 64).bfloat16()
    with overrides(schedule={"block_k": 2, "grouped": 1}):  # a block of one pair
        assert relative_error(Compiled(linear)(x), copy.deepcopy(linear).double()(x.double())) < 2**-8


@pytest.mark.parametrize("freeze", [False, True])
def test_a_cpu_with_amx_leaves_large_bf16_products_to_the_library(monkeypatch, freeze):
    machine = CpuTarget.machine
    monkeypatch.setattr(CpuTarget, "machine", lambda *args: dataclasses.replace(machine(*args), amx=True))
    for dtype, rows, calls in ((torch.bfloat16, 40, 1), (torch.bfloat16, 2, 0), (torch.float32, 40, 0)):
        layer, x = torch.nn.Linear(64, 96).to(dtype), torch.randn(rows, 64).to(dtype)
        compiled = Compiled(layer, dynamic=False, freeze=freeze, library=True)
        assert relative_error(compiled(x), copy.deepcopy(layer).double()(x.double())) < 2**-8
        ((plan, _),) = compiled.graphs
        assert len(plan.steps) - len(plan.launches) == calls
        assert not (calls and plan.launches)  # nothing repacks the weight


@pytest.mark.parametrize(
    ("triple", "cpu", "here", "runs"),
    [
        (TARGETS["cpu:apple"].triple, "apple-m1", "arm64-apple-darwin24.1.0", True),
        ("aarch64-apple-darwin23.6.0", "apple-m2", "arm64-apple-darwin24.1.0", True),
        ("arm64-apple-darwin24.1.0", "apple-m4", "arm64-apple-darwin24.1.0", False),
        (TARGETS["cpu:apple"].triple, "apple-m1", "aarch64-unknown-linux-gnu", False),
        (TARGETS["cpu:apple"].triple, "apple-m1", "x86_64-apple-darwin24.1.0", False),
        ("aarch64-conda-linux-gnu", "generic", "aarch64-unknown-linux-gnu", True),
    ],
)
def test_code_runs_on_its_architecture_and_family_of_os(monkeypatch, triple, cpu, here, runs):
    apple = TARGETS["cpu:apple"]
    monkeypatch.setattr(
        "tilewright.jit.target.host", lambda: dataclasses.replace(apple, triple=here, cpu="apple-m2")
    )
    assert dataclasses.replace(apple, triple=triple, cpu=cpu).runs_here == runs
