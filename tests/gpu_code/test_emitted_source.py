"""What `--emit triton` writes: every config is right, and Triton compiles it."""

import copy
import os
import re
import runpy
import subprocess
import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest
import torch
import torch.nn.functional as F
from support import relative_error, widened
from torch.utils._pytree import tree_leaves

from tilewright.bundle import build
from tilewright.bundle.options import bundle_options
from tilewright.emit.source import emit_source
from tilewright.options import OptionError
from tilewright.passes.debug import overrides
from tilewright.support.files import write_file
from tilewright.triton.compile import hazards

triton = pytest.importorskip("triton")


def half(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def update(cache, rows, x):
    cache.mul_(2)
    return x.new_zeros(9, 40).index_add(0, rows, x)


def exactly_int4():
    """A layer that loses nothing to the format: each group spans 0 to 15 times a scale of its own."""
    layer = torch.nn.Linear(256, 32, bias=False, dtype=torch.bfloat16)
    codes = torch.rand(32, 8, 32, generator=torch.Generator().manual_seed(0)).argsort() % 16
    layer.weight.data.copy_(((codes - 8) * 0.5 ** (torch.arange(256).view(32, 8, 1) % 3)).flatten(1))
    return layer


@dataclass
class Case:
    function: object
    calls: object  # gives the arguments of each call; the first are the example
    dynamic: dict | None = None
    options: dict = field(default_factory=dict)
    knobs: dict = field(default_factory=dict)
    strided: tuple = ()
    shows: tuple = ()
    tolerance: float = 1e-5


CASES = {
    "matmul": Case(
        lambda a, b: (a @ b).relu(),
        lambda: [(half(128, 128), half(128, 64))],
        knobs={"block_m": 64, "block_n": 64, "block_k": 64, "tma": 1},
        shows=("TensorDescriptor(", 'triton.cdiv(128, meta["BLOCK_M"])'),
        tolerance=4e-3,
    ),
    "two_matmuls_of_any_rows": Case(
        lambda x, a, b: (x @ a, x @ b),
        lambda: [(torch.randn(rows, 40), torch.randn(40, 48), torch.randn(40, 24)) for rows in (33, 1)],
        {"x": {0: "rows"}},
        knobs={"warps": 4, "stages": 3},
        shows=("triton.heuristics", 'triton.cdiv(rows, meta["BLOCK_M"])'),
    ),
    "split_matmul": Case(
        lambda a, b: a @ b,
        lambda: [(torch.randn(16, 200), torch.randn(200, 16))],
        knobs={"split": 2, "block_k": 32},
        shows=("_merge",),
    ),
    "attention": Case(
        causal,
        lambda: [tuple(half(1, 1, 96, 16) for _ in range(3))],
        knobs={"block_m": 32, "block_k1": 16},
        tolerance=8e-3,
    ),
    "attention_of_any_length": Case(
        causal,
        lambda: [tuple(torch.randn(1, 1, length, 16) for _ in range(3)) for length in (40, 7)],
        {name: {2: "length"} for name in "qkv"},
    ),
    "named_like_the_host_code": Case(
        torch.nn.Sequential(OrderedDict(run=torch.nn.LayerNorm(48))), lambda: [(torch.randn(20, 48),)]
    ),
    "norm_of_any_size": Case(
        lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
        lambda: [(torch.randn(6, 100),), (torch.randn(3, 300),)],
        {"x": {0: "rows", 1: "width"}},
    ),
    "convolution": Case(
        lambda x, w: F.conv2d(x, w, padding=1),
        lambda: [(torch.randn(1, 16, 6, 7), torch.randn(24, 16, 2, 2))],
    ),
    "convolution_of_any_batch": Case(
        lambda x, w: F.conv2d(x, w, stride=2),
        lambda: [(torch.randn(batch, 16, 6, 6), torch.randn(16, 16, 2, 2)) for batch in (4, 1)],
        {"x": {0: "batch"}},
    ),
    "int4_of_any_rows": Case(
        exactly_int4(),
        lambda: [(half(rows, 256),) for rows in (20, 1)],
        {"input": {0: "rows"}},
        options={"weights": "int4g32"},
        tolerance=6e-3,
    ),
    "writes_in_place": Case(
        update,
        lambda: [(torch.randn(7, 30), torch.randint(9, (20,)), torch.randn(20, 40))],
        shows=("restore_value", "tl.atomic_add"),
    ),
    "any_strides": Case(
        lambda a, b: a @ b + a.mul_(2).sum(),
        lambda: [
            (torch.randn(20, 24), torch.randn(24, 18)),
            (torch.randn(24, 41).t()[1::2], torch.randn(18).expand(24, 18)),
        ],
        strided=("a", "b"),
        shows=("a_stride1",),
    ),
}


@pytest.fixture
def emit(tmp_path, monkeypatch):
    # The check runs the plan's own blocks, which other tests cover.
    monkeypatch.setattr(build, "check_build", lambda *_: dataclass(type("Unchecked", (), {}))())

    def emit(name, case, example):
        model = build._as_model(case.function, copy.deepcopy(example), case.dynamic)
        options = bundle_options({"library": False, **case.options}, [])
        with overrides(None, (), case.knobs):
            built = build.build(model, options, ["cuda:90"], strided=case.strided)
        for path, content in emit_source(built, "triton", "cuda:90", tmp_path / f"{name}.py").items():
            write_file(path, content)
        return tmp_path / f"{name}.py"

    return emit


def kernels_of(scope):
    return [x for x in scope.values() if isinstance(x, triton.runtime.Autotuner)]


@pytest.mark.slow
def test_every_config_gives_eagers_answer(emit, tmp_path):
    calls = {name: case.calls() for name, case in CASES.items()}
    for name, case in CASES.items():
        path = emit(name, case, calls[name][0])
        torch.save(calls[name], path.with_suffix(".calls"))
        source = path.read_text()
        assert [text for text in (*case.shows, ": tl.constexpr") if text not in source] == [], name
        assert not re.search(r" or 1\)|\b1 \* |interpreter_builder|import tilewright", source), name
    command = [
        sys.executable,
        "-W",
        "error::UserWarning:__main__",
        Path(__file__).with_name("run_emitted.py"),
        tmp_path,
    ]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    for name, case in CASES.items():
        results = torch.load(tmp_path / f"{name}.results")
        assert "config 1" in results, name
        for number, arguments in enumerate(calls[name]):
            wide = tuple(map(widened, arguments))
            function = case.function
            function = copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
            want = tree_leaves((function(*wide), wide))
            for trial, own in results.items():
                errors = list(map(relative_error, tree_leaves(own[number]), want))
                assert all(error <= case.tolerance for error in errors), (name, trial, number, errors)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_module_gives_eagers_answer_on_a_gpu(emit, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    case = CASES[name]
    calls, function = case.calls(), case.function
    forward = runpy.run_path(emit(name, case, calls[0]))["forward"]
    function = copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    for arguments in calls:
        wide, moved = tuple(map(widened, arguments)), [x.cuda() for x in arguments]
        got, want = tree_leaves((forward(*moved), moved)), tree_leaves((function(*wide), wide))
        assert max(relative_error(x.cpu(), y) for x, y in zip(got, want, strict=True)) <= case.tolerance


@pytest.fixture
def compiled(monkeypatch):
    """Triton compiles each launch for an H100 and starts nothing. The list gets the compiled kernels."""
    found, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32),
        get_benchmarker=lambda: lambda call, quantiles: call() or [0.0],
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *args, **named: found.append(run(*args, **named | {"warmup": True}))
    )
    return found


@pytest.mark.parametrize(
    "name", ["matmul", "two_matmuls_of_any_rows", "attention", "any_strides", "writes_in_place"]
)
def test_triton_compiles_the_file(emit, compiled, name):
    calls = CASES[name].calls()
    scope = runpy.run_path(str(emit(name, CASES[name], calls[0])))
    for kernel in kernels_of(scope):
        del kernel.configs[:-1]
    scope["forward"](*calls[-1])
    assert len(compiled) >= len(kernels_of(scope)) and all(x.asm["cubin"] for x in compiled)
    assert [place for x in compiled for place in hazards(x)] == []


def test_a_block_that_the_source_is_wrong_for_is_refused(emit, compiled):
    (example,) = CASES["matmul"].calls()
    scope = runpy.run_path(str(emit("matmul", CASES["matmul"], example)))
    (kernel,) = kernels_of(scope)
    del kernel.configs[1:]
    kernel.configs[0].kwargs["BLOCK_M"] = 256  # there are 128 rows, and no mask
    with pytest.raises(triton.compiler.errors.CompileTimeAssertionFailure):
        scope["forward"](*example)


def test_a_decoded_weight_is_pipelined_only_with_a_sound_ptxas(emit, compiled, monkeypatch):
    case = Case(torch.nn.Linear(576, 1536, dtype=torch.bfloat16), None, options={"weights": "int8"})
    path = str(emit("int8", case, (half(128, 576),)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    scope = runpy.run_path(path)
    del kernels_of(scope)[0].configs[1:]
    scope["forward"](half(128, 576))
    assert compiled and [place for x in compiled for place in hazards(x)] == []
    for version, is_pipelined in {"12.8": False, "13.2": False, "13.3": True}.items():
        ptxas = SimpleNamespace(version=version)
        monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas", lambda _, ptxas=ptxas: ptxas)
        stages = {x.num_stages for kernel in kernels_of(runpy.run_path(path)) for x in kernel.configs}
        assert (stages != {1}) == is_pipelined


def test_an_input_with_other_strides_is_copied_with_a_warning(emit, compiled):
    scope = runpy.run_path(str(emit("doubled", Case(lambda x: x * 2, None), (torch.randn(4, 4),))))
    del kernels_of(scope)[0].configs[1:]
    with pytest.warns(UserWarning, match="x is copied.*--strided x"):
        scope["forward"](torch.randn(4, 4).t())


@pytest.mark.parametrize(
    ("name", "message"), [("y", r"an input tensor \(x\)"), ("x", "a view of it is a result")]
)
def test_strides_that_can_not_be_taken_are_refused(emit, name, message):
    with pytest.raises(OptionError, match=message):
        emit("viewed", Case(lambda x: (x[1:], x + 1), None, strided=(name,)), (torch.randn(4, 4),))


def test_kernels_share_one_llvm_module(tmp_path):
    model = build._as_model(lambda x: (x * 2).sort().values.softmax(-1), (torch.randn(5, 37),), None)
    built = build.build(model, bundle_options({}, []), ["cpu"], all_ranges=False)
    ((text,), (assembly,)) = (emit_source(built, kind, "cpu", tmp_path).values() for kind in ("llvm", "asm"))
    llvm.parse_assembly(text).verify()
    names = re.findall(r"^define void @(\w+)", text, re.MULTILINE)
    assert len(names) == 2 and all(f"{name}:" in assembly for name in names)
