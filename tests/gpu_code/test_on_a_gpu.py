"""What people do with the product, from end to end on a real GPU."""

import copy
import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from against_eager import compiled, no_fallback
from support import relative_error
from torch import nn

import tilewright
from tilewright.cli import main

pytestmark = [pytest.mark.gpu, no_fallback]

DEVICE = "cuda"
MODEL = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.filters, self.layer = torch.nn.Conv2d(16, 32, 3, padding=1), torch.nn.Linear(32, 64)

    def forward(self, x):
        return self.layer(self.filters(x).relu().mean((2, 3))).softmax(-1)


def get_inputs():
    return [torch.randn(8, 16, 12, 12)]
"""
SWEEP = f"""\
version = 1
trials = 4
options = {{ target = "{DEVICE}" }}

[[tune]]
kernel = "linear"
shapes = {{ m = 64, n = 256, k = 128 }}
"""


def perceptron():
    return nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))


def exact(model, x):
    return copy.deepcopy(model).to(x.device, torch.float64)(x.double())


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 500}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL)

    def run(command):
        capfd.readouterr()
        code, (out, error) = main(command.split()), capfd.readouterr()
        assert code == 0, error
        return out

    return run


def test_the_command_compiles_a_float32_network_and_runs_it(run):
    run(f"compile model.py --target {DEVICE}")
    torch.manual_seed(0)
    model, x = runpy.run_path("model.py")["Model"](), torch.randn(8, 16, 12, 12)
    np.save("x.npy", x.numpy())
    run("run model.tw x.npy -o y.npy")
    assert relative_error(torch.from_numpy(np.load("y.npy")), exact(model, x)) < 1e-3


def test_doctor_names_the_gpu(run):
    assert torch.cuda.get_device_name() in run("doctor")


def test_bench_times_a_model(run):
    assert json.loads(run(f"bench model.py --target {DEVICE} --no-inductor --json"))["kernels"]


def test_a_sweep_stores_a_winner(run):
    Path("sweep.toml").write_text(SWEEP)
    run("sweep sweep.toml")
    assert torch.cuda.get_device_name() in run("db export --best")


@pytest.mark.parametrize("options", [{}, {"library": False, "cuda_graphs": True}, {"weights": "int8"}])
def test_a_bundle_takes_any_batch_from_any_thread(options, tmp_path):
    model = perceptron().eval()
    dynamic = {"input": {0: "batch"}}
    built = tilewright.compile(model, torch.randn(8, 256), dynamic=dynamic, target=DEVICE, **options)
    built.save(tmp_path / "model.tw")
    loaded = tilewright.load(tmp_path / "model.tw")
    inputs = [torch.randn(rows, 256, device=DEVICE) for rows in (1, 8, 300) * 4]
    with ThreadPoolExecutor(3) as threads:
        for x, got in zip(inputs, threads.map(loaded, inputs), strict=True):
            assert relative_error(got, exact(model, x)) < (1e-2 if "weights" in options else 1e-5)


def test_a_model_that_is_on_the_gpu_becomes_a_bundle():
    model, x = perceptron().eval().to(DEVICE), torch.randn(8, 256, device=DEVICE)
    assert relative_error(tilewright.compile(model, x)(x), exact(model, x)) < 1e-5


def test_a_search_gives_eagers_answer():
    model, x = perceptron().to(DEVICE), torch.randn(512, 256, device=DEVICE)
    with torch.no_grad():
        got = compiled(model, tune="search", budget=20, cuda_graphs=True, strict=True)(x)
    assert relative_error(got, exact(model, x)) < 1e-5


@pytest.mark.parametrize("cache", ["static", None])
def test_generate_gives_eagers_tokens(cache):
    model, prompt = llama().to(DEVICE), torch.randint(3, 500, (2, 9), device=DEVICE)
    settings = {
        "max_new_tokens": 12,
        "min_new_tokens": 12,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    want = model.generate(prompt, **settings)
    model.forward = compiled(model.forward, cuda_graphs=True)
    assert torch.equal(model.generate(prompt, **settings), want)


@pytest.mark.parametrize("options", [{}, {"library": False, "cuda_graphs": True}])
def test_training_under_autocast_is_as_exact_as_eager(options):
    model, tokens = llama().to(DEVICE).train(), torch.randint(500, (4, 96), device=DEVICE)

    def gradients(function, narrows):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=narrows):
            loss = function(tokens, labels=tokens, use_cache=False).loss
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])

    want, ours = gradients(model, False), compiled(model, **options)
    for _ in range(3):
        assert relative_error(gradients(ours, True), want) <= 2 * relative_error(gradients(model, True), want)
