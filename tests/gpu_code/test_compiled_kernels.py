"""What Triton makes of our source, for GPUs that are not there. benchmarks/gpu/audit.py does whole models."""

import ast
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from support import Compiled
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.capture.lower import lower
from tilewright.costmodel.gpu import model as gpu_model
from tilewright.driver.compile import plan_program
from tilewright.driver.context import CompileContext
from tilewright.options import parse_options
from tilewright.passes.debug import overrides
from tilewright.passes.gpu.mma import shared_bytes
from tilewright.passes.lower import space_of
from tilewright.triton import launcher
from tilewright.triton.compile import resources
from tilewright.triton.engine import TritonEngine

pytest.importorskip("triton")


def planned(model, *inputs, target, **options):
    compiled = Compiled(model, target=target, **options)
    compiled(*inputs)
    ((plan, engine),) = compiled.graphs
    return plan.launches[-1], engine


def code_of(launch, engine):
    compiled = engine.compile(launch)
    used, part = resources(compiled), launch.parts[0]
    assert used.spills == 0 and used.shared <= shared_bytes(part.kernel, part.schedule, engine.machine.gpu)
    return compiled.asm.get("ptx") or compiled.asm["amdgcn"]


def linear(dtype=torch.bfloat16):
    return torch.nn.Linear(512, 320, dtype=dtype)


@pytest.mark.parametrize(
    ("target", "options", "signs"),
    [
        ("cuda:80", {}, [r"mma\.sync.*bf16", r"cp\.async\.cg.*0x10"]),
        ("cuda:90", {}, [r"wgmma.*bf16", r"cp\.async\.bulk\.tensor"]),
        ("cuda:100", {}, [r"tcgen05\.mma", r"cp\.async\.bulk\.tensor"]),
        ("hip:gfx942", {}, [r"v_mfma_f32_\w+_bf16", "buffer_load_dwordx4"]),
        ("cuda:86", {"weights": "int4g32"}, [r"mma\.sync.*bf16", r"fma\.rn\.bf16"]),
        ("cuda:80", {"weights": "int4g32", "activations": "int8"}, [r"mma\.sync.*s8\.s8"]),
        ("cuda:90", {"weights": "e4m3", "activations": "fp8"}, [r"wgmma.*e4m3\.e4m3"]),
        ("cuda:100", {"weights": "mxfp4", "activations": "fp8"}, [r"tcgen05\.mma.*block_scale"]),
    ],
    ids=str,
)
def test_a_linear_layer_uses_what_the_hardware_has(target, options, signs):
    with overrides(schedule={"block_m": 128, "block_n": 128, "warps": 8, "stages": 2, "split": 1}):
        launch, engine = planned(linear(), torch.randn(128, 512).bfloat16(), target=target, **options)
    code = code_of(launch, engine)
    assert [sign for sign in signs if not re.search(sign, code)] == []


def test_tf32_only_where_torch_allows_it():
    def precisions():
        torch._dynamo.reset()
        layers = (linear(torch.float32), (20, 512)), (torch.nn.Conv2d(16, 16, 3), (1, 16, 9, 9))
        plans = (planned(layer, torch.randn(shape), target="cuda:90") for layer, shape in layers)
        return [re.search(r'input_precision="(\w+)"', engine.source(launch))[1] for launch, engine in plans]

    assert precisions() == ["ieee", "tf32"]
    torch.set_float32_matmul_precision("high")
    try:
        assert precisions() == ["tf32", "tf32"]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert precisions() == ["tf32", "ieee"]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_causal_attention_has_a_main_loop_with_no_mask_and_no_branch():
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    with overrides(schedule={"block_m": 64, "block_k1": 64, "warps": 4, "split": 1}):
        launch, engine = planned(
            attention, *torch.randn(3, 1, 2, 512, 64).bfloat16().unbind(), target="cuda:80"
        )
    loop = re.search(r"for \w+ in range\(m_block\):\n((?: {8}.*\n)+)", engine.source(launch))[1]
    assert (loop.count("tl.dot("), loop.count("tl.load("), loop.count("tl.exp2(")) == (2, 2, 2)
    assert not re.search(r"mask|\bif\b|>=|libdevice|input_precision", loop)
    assert "cp.async" in code_of(launch, engine)


def test_names_come_from_the_model():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up_proj = torch.nn.RMSNorm(512), linear(torch.float32)

        def forward(self, hidden):
            return self.up_proj(self.norm(hidden))

    compiled = Compiled(Block(), target="cuda:80")
    compiled(torch.randn(20, 512))
    ((plan, engine),) = compiled.graphs
    first, second, *_ = map(engine.source, plan.launches)
    assert "def norm(out_ptr, hidden_ptr, norm_weight_ptr):" in first
    assert "# Fuses aten.addmm\n# From up_proj\n" in second
    assert all(name in second for name in ("def up_proj(", "norm_out_ptr", "up_proj_weight_ptr"))


@pytest.mark.gpu
def test_a_bad_index_stops_the_device():
    """In a process of its own, because the device is of no use afterwards."""
    code = (
        "import torch\n"
        "pick = torch.compile(lambda x, i: x[i] * 2, backend='tilewright', options={'strict': True})\n"
        "print(pick(torch.ones(4, device='cuda'), torch.tensor([1, 7], device='cuda')))"
    )
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert finished.returncode and "index out of range" in finished.stdout + finished.stderr


def test_different_products_in_one_launch_reuse_their_shared_memory():
    def products(x, y, z, weight):
        return x @ weight, y.T @ weight, z @ weight.T

    inputs = (torch.randn(shape).bfloat16() for shape in ((256, 512), (512, 384), (128, 256), (512, 256)))
    with overrides(schedule={"block_m": 128, "block_n": 128, "block_k": 64, "stages": 3, "split": 1}):
        launch, engine = planned(products, *inputs, target="cuda:90")
    assert len({part.program for part in launch.parts}) == 3
    assert "cp.async.bulk.tensor" in code_of(launch, engine)
    assert engine.compile(launch).metadata.num_stages == 3


@pytest.mark.parametrize(("refused", "taken"), [(None, 32), (32, 16)])
def test_planning_passes_over_a_schedule_that_spills_or_does_not_compile(
    refused, taken, monkeypatch, tmp_path
):
    def compile_module(module, *rest):
        if f"tl.full(({refused}, 128)" in module.source:
            raise RuntimeError("failed to translate module to LLVM IR")
        return real(module, *rest)

    real = launcher.compile_module
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launcher, "compile_module", compile_module)

    def attempts(kernel, machine, forests):
        default = space_of(kernel, machine).default | {"block_k": 32, "warps": 2, "stages": 2, "split": 1}
        return (default | {"block_m": rows, "block_n": 128} for rows in (128, 32, 16))

    monkeypatch.setattr(gpu_model, "attempts", attempts)
    graph = make_fx(lambda x, y: (x @ y,))(*torch.randn(2, 256, 256).bfloat16())
    engine, options = TritonEngine(torch.device("cpu"), "cuda:80"), parse_options({"library": False})
    engine.checks_spills = True
    plan = plan_program(lower(graph, strict=True).program, CompileContext(engine, options)).first
    (launch,) = plan.launches
    assert launch.parts[0].schedule["block_m"] == taken and code_of(launch, engine)


def test_mx_weights_compile_for_amd_with_one_row_and_a_short_step():
    layer = torch.nn.Linear(576, 128, bias=False, dtype=torch.bfloat16)
    with overrides(schedule={"block_n": 64, "block_k": 64, "split": 1}):
        launch, engine = planned(layer, torch.randn(1, 576).bfloat16(), target="hip:gfx942", weights="mxfp4")
    assert "dot_scaled" not in engine.source(launch) and "v_mfma" in engine.compile(launch).asm["amdgcn"]


def test_kernels_that_compile_side_by_side_are_parsed_one_at_a_time(monkeypatch):
    """In Python 3.11, two threads in `ast.parse` can raise a SystemError."""
    compiled = Compiled(lambda x: (x.sum(0) + x).amax(1, keepdim=True) * x.T, target="cuda:80")
    compiled(torch.randn(300, 300))
    ((plan, engine),), parse, inside, most = compiled.graphs, ast.parse, [], []

    def slow_parse(*arguments, **named):
        inside.append(None)
        time.sleep(0.02)
        most.append(len(inside))
        inside.pop()
        return parse(*arguments, **named)

    monkeypatch.setattr(ast, "parse", slow_parse)
    engine.compile_all(plan.launches)
    assert len(plan.launches) > 1 and set(most) == {1}


def test_many_products_fit_the_parameters_of_their_launches():
    with overrides(schedule={"tma": 1, "block_m": 64, "block_n": 64, "block_k": 64, "split": 1}):
        compiled = Compiled(lambda x, weights: [x @ w for w in weights], target="cuda:90")
        compiled(torch.randn(64, 128).bfloat16(), [torch.randn(128, 64).bfloat16() for _ in range(90)])
    ((plan, engine),) = compiled.graphs
    assert 1 < len(plan.launches) < 20
    parameters = engine.launcher(plan.launches[0]).module.parameters
    assert sum(bool(p.matrix) for p in parameters) == 2 * len(plan.launches[0].parts)
    assert engine.compile(plan.launches[0]).asm["cubin"]


@pytest.mark.parametrize(
    ("target", "rows", "count"), [("cuda:90", 64, 2), ("cuda:100", 64, 1), ("cuda:100", 512, 2)]
)
def test_blackwell_gets_no_descriptor_of_a_small_matrix_with_gaps(target, rows, count):
    x, weight = torch.randn(rows, 192).bfloat16()[:, :128], torch.randn(128, 64).bfloat16()
    with overrides(schedule={"tma": 1, "block_m": 64, "block_n": 64, "block_k": 64, "split": 1}):
        launch, engine = planned(torch.mm, x, weight, target=target)
    assert sum(bool(p.matrix) for p in engine.launcher(launch).module.parameters) == count


def test_a_scan_that_was_traced_on_a_cpu_runs_in_the_users_type():
    def source(function):
        compiled = Compiled(function, target="cuda:90")
        compiled(torch.randn(4, 50))
        ((plan, engine),) = compiled.graphs
        return engine.source(plan.launches[0])

    assert "float64" not in source(lambda x: x.cumsum(1))
    assert "float64" in source(lambda x: x.double().cumsum(1).float())
