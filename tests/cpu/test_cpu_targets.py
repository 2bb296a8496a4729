import dataclasses
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from support import Compiled, check, relative_error

from tilewright.cpu import jit
from tilewright.cpu.emitter import emit, scratch_offsets
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.target import named_targets
from tilewright.cpu.threads import driver_source
from tilewright.ir.index import product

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
    lines = jit.assembly(sources[0], cpu).splitlines()
    assert sum(instruction in line and register in line for line in lines) >= 12
    for source in (*sources, driver_source(cpu)):
        assert jit.compile_object(source, cpu).code.startswith(magic)


def harness(parts, names):
    """C that reads each buffer from a file, runs every task of every part in order, and writes the buffers back."""
    lines = ["#include <stdint.h>", "#include <stdio.h>", "static _Alignas(64) char scratch[1 << 24];"]
    lines += [f"static float buffer{i}[{size}];" for i, size in enumerate(names.values())]
    lines += [f"void part{i}(int64_t *, int64_t *, int64_t, void *, int32_t *);" for i in range(len(parts))]
    lines += ["int main(void) {", "int32_t status = 0; FILE *file;"]
    lines.append(f"int64_t pointers[] = {{{', '.join(f'(int64_t)buffer{i}' for i in range(len(names)))}}};")
    for i in range(len(names)):
        lines.append(f'if ((file = fopen("{i}", "r"))) fread(buffer{i}, 1, sizeof buffer{i}, file);')
    for i, part in enumerate(parts):
        assert scratch_offsets(part.program)[-1] <= 1 << 24
        pairs = ", ".join(f"{list(names).index(x.memory.name)}, {4 * x.start}" for x in part.operands)
        tasks = product(axis.extent for axis in part.program.grid)
        lines.append(
            f"for (int t = 0; t < {tasks}; t++) part{i}((int64_t[]){{{pairs}}}, pointers, t, scratch, &status);"
        )
    for i in range(len(names)):
        lines.append(f'file = fopen("{i}", "w"); fwrite(buffer{i}, 1, sizeof buffer{i}, file); fclose(file);')
    return "\n".join([*lines, "return status; }"])


@pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])), reason="needs qemu"
)
def test_arm_code_runs_under_qemu(tmp_path):
    compiled, cpu = compiled_for("cpu:neon"), TARGETS["cpu:neon"]
    plan, parts, inputs = compiled.graphs[0][0], compiled.parts, block_inputs()
    names = {x.memory.name: x.memory.numel for part in parts for x in part.operands}
    for i, part in enumerate(parts):
        source = emit(dataclasses.replace(part.program, name=f"part{i}"), cpu)
        (tmp_path / f"part{i}.o").write_bytes(jit.compile_object(source, cpu).code)
    by_shape = {tuple(x.shape): x for x in inputs}
    for tensor in plan.inputs:
        by_shape[tensor.shape].numpy().tofile(tmp_path / str(list(names).index(tensor.name)))
    (tmp_path / "main.c").write_text(harness(parts, names))
    objects = [path.name for path in tmp_path.glob("*.o")]
    subprocess.run(
        ["aarch64-linux-gnu-gcc", "-w", "-static", "main.c", *objects, "-lm"], cwd=tmp_path, check=True
    )
    subprocess.run(["qemu-aarch64", "./a.out"], cwd=tmp_path, check=True, timeout=120)
    result = bytearray((tmp_path / str(list(names).index(plan.outputs[0].name))).read_bytes())
    want = block(*(x.double() for x in inputs))
    assert relative_error(torch.frombuffer(result, dtype=torch.float32).view(want.shape), want) < 2e-6
