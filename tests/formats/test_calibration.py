"""Rounding that is fitted to sample inputs, and the loss that is reported against the original model."""

import copy
import json
import re

import numpy as np
import pytest
import torch
import transformers
from format_harness import Layers, with_rounded_weights
from support import relative_error
from torch import nn

import tilewright
from tilewright.cli import main
from tilewright.passes.quant.formats import format_named
from tilewright.quant import calibration
from tilewright.quant.fitted_rounding import fit
from tilewright.quant.rounding import round_to, values_of


def correlated(*shape, dim=-1):
    """Inputs that lie near a few directions, which are the same at each call."""
    directions = torch.randn(6, shape[dim], generator=torch.Generator().manual_seed(1))
    others = [size for place, size in enumerate(shape) if place != dim % len(shape)]
    return (torch.randn(*others, 6) @ directions).movedim(-1, dim).contiguous() + 0.1 * torch.randn(shape)


def loss_of(bundle):
    return bundle.contents.manifest["builds"][0]["check"]["loss"]


@pytest.mark.parametrize(
    "name", ["int4g32", "int3", "int4g32sym", "int4t", "nf4", "mxfp4", "nvfp4", "e3m1", "bfp4", "ternary"]
)
def test_feedback_cuts_a_layers_error_on_new_inputs(name):
    format, weight, x = format_named(name), torch.randn(1, 24, 150), correlated(600, 150)
    weight[0, 3] = 0
    fitted, nearest = (
        values_of(r, format, 2)[0] for r in (fit(weight, format, x.T @ x), round_to(weight, format, 2))
    )
    new = correlated(200, 150)
    ours, plain = (relative_error(new @ w.T, new @ weight[0].T) for w in (fitted, nearest))
    assert ours < 0.5 * plain and (name == "int4t" or not fitted[3].any())  # that has no code for 0


@pytest.mark.parametrize("name", ["int3g32", "int4g16sym", "nf4"])
def test_searched_scales_lose_no_more_in_any_row(name):
    format, weight = format_named(name), torch.randn(2, 10, 70)
    fitted, nearest = (
        (values_of(r, format, 2) - weight).square().sum(2)
        for r in (fit(weight, format, None), round_to(weight, format, 2))
    )
    assert (fitted <= nearest * (1 + 1e-6)).all() and fitted.sum() < 0.98 * nearest.sum()


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64))

    def forward(self, x):
        return x @ self.weight


CASES = {
    "linear": (lambda: nn.Linear(64, 64), (3, 40, 64), -1, {}),
    "transposed": (Transposed, (100, 64), -1, {}),
    "rotated": (lambda: nn.Linear(64, 48), (100, 64), -1, {"activations": "int8", "hadamard": True}),
    "image": (lambda: nn.Conv2d(32, 16, 3, stride=2, padding=1), (2, 32, 20, 20), 1, {}),
    "image in int8": (
        lambda: nn.Conv2d(32, 16, 3),
        (2, 32, 20, 20),
        1,
        {"weights": "int3", "activations": "int8"},
    ),
    "sound": (lambda: nn.Conv1d(32, 16, 3, dilation=2), (2, 32, 100), 1, {}),
    "auto": (lambda: nn.Linear(64, 64), (100, 64), -1, {"weights": "auto", "weight_bits": 3.5}),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_calibrated_bundle_is_nearer_to_the_original_and_says_so(case):
    make, shape, dim, options = CASES[case]
    model, options = make().eval(), {"weights": "int3g32", **options}
    before, (x, *samples) = model.weight.clone(), [correlated(*shape, dim=dim) for _ in range(6)]
    plain, fitted = (tilewright.compile(model, x, calibration=data, **options) for data in (None, samples))
    assert relative_error(fitted(x), model(x)) < 0.6 * relative_error(plain(x), model(x))
    assert loss_of(plain)["error"] == pytest.approx(relative_error(plain(x), model(x)))
    assert loss_of(fitted)["error"] == pytest.approx(relative_error(fitted(samples[0]), model(samples[0])))
    assert "kept out" in loss_of(fitted)["inputs"] and torch.equal(model.weight, before)


@torch.no_grad()
def test_outliers_move_into_the_weights_and_layers_with_one_operand_share_its_rounding():
    model, sizes = Layers(["int8sym"] * 3, 256, 32), torch.ones(256)
    sizes[::37] = 20
    for layer in model.layers:
        layer.weight /= sizes
    x, *samples = (torch.randn(200, 256) * sizes for _ in range(5))
    options = {"weights": "int8sym", "activations": "int8"}
    plain, fitted = (tilewright.compile(model, x, calibration=data, **options) for data in (None, samples))
    for ours, other, want in zip(fitted(x), plain(x), model(x), strict=True):
        assert relative_error(ours, want) < 0.8 * relative_error(other, want)
    texts = (text for name, text in fitted.contents.files.items() if name.endswith(".tile"))
    assert sum(len(re.findall(rb"def \w+: i8", text)) for text in texts) == 1


@torch.no_grad()
def test_explain_reports_the_loss_and_still_calls_the_model_once():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(64, 8), nn.BatchNorm1d(8)), torch.randn(9, 64)
    want = copy.deepcopy(model)(x.clone())
    report = tilewright.explain(model, x, weights="int4g32")
    assert model[2].num_batches_tracked == 1 and "against the original model" in str(report)
    got = with_rounded_weights(model, {"1.weight": "int4g32"})(x.double())
    assert report.loss.error == pytest.approx(relative_error(got, want), rel=1e-3)


@torch.no_grad()
def test_scales_are_searched_on_request_with_no_data():
    model, x = nn.Linear(256, 64, bias=False), torch.eye(256)
    model.weight.normal_()
    plain, searched = (tilewright.compile(model, x, weights="int3g32", calibration=c) for c in (False, True))
    assert relative_error(searched(x), model(x)) < 0.95 * relative_error(plain(x), model(x))


@torch.no_grad()
def test_several_passes_and_targets_give_the_same_weights(monkeypatch):
    model, samples = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)), [correlated(50, 32)]
    once = tilewright.compile(model, samples[0], weights="int4g16", calibration=samples)
    monkeypatch.setattr(calibration, "PASS_BYTES", 1)
    with pytest.warns(UserWarning, match="was not run"):
        twice = tilewright.compile(
            model, samples[0], weights="int4g16", calibration=samples, target=["cpu", "cpu:apple"]
        )
    assert torch.equal(once(samples[0]), twice(samples[0]))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([torch.ones(2, 8)], {}, "needs the option 'weights'"),
        ([], {"weights": "int8"}, "has no samples"),
        ([{"y": torch.ones(2, 8)}], {"weights": "int8"}, "which are input"),
        (["some text"], {"weights": "int8"}, "not str"),
        ([torch.ones(2, 9)], {"weights": "int8"}, "fails on a sample for calibration"),
        ([torch.full((2, 8), torch.nan)], {"weights": "int8"}, "inputs of weight hold NaN"),
    ],
)
def test_bad_samples_get_an_error_that_names_the_cause(data, options, message):
    with pytest.raises(ValueError, match=message):
        tilewright.compile(nn.Linear(8, 8), torch.ones(2, 8), calibration=data, **options)


def test_the_command_takes_tensors_and_refuses_text_for_a_model_with_no_tokenizer(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Linear(64, 16)\n")
    (tmp_path / "a.txt").write_text("words")
    np.save("x.npy", correlated(200, 64).double().numpy())
    command = ["compile", "net.py:net", "--input", "input=f32[20,64]", "--weights", "int3g32", "-o", "net.tw"]
    errors = []
    for more in ([], ["--calibrate", "x.npy"]):
        assert main([*command, *more]) == 0
        assert "against the original model" in capsys.readouterr().out
        errors.append(loss_of(tilewright.load("net.tw"))["error"])
    assert errors[1] < 0.5 * errors[0]
    assert main([*command, "--calibrate", "a.txt"]) == 2
    assert "no Hugging Face model of text" in capsys.readouterr().err


@torch.no_grad()
def test_a_language_model_is_calibrated_on_text_and_reports_its_divergence(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 24, "initializer_range": 0.3}
    model, text = (
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval(),
        "A compiler turns a graph into loops.\n" * 15,
    )
    model.save_pretrained("tiny"), tokenizer.save_pretrained("tiny")
    (tmp_path / "text.txt").write_text(text.replace("\n", "\r\n"), "utf-16")
    assert (
        main(
            [
                "compile",
                "tiny",
                "--weights",
                "auto",
                "--weight-bits",
                "4",
                "--calibrate",
                "text.txt",
                "-o",
                "tiny.tw",
            ]
        )
        == 0
    )
    assert "top-1 agreement" in capsys.readouterr().out
    assert main(["explain", "tiny.tw", "--json"]) == 0
    loss, ids = json.loads(capsys.readouterr().out)["loss"], torch.tensor([tokenizer(text).input_ids[:24]])
    got, want = (x(ids).logits.log_softmax(-1)[0] for x in (tilewright.load("tiny.tw"), model))
    assert loss["kl"] == pytest.approx(
        float(nn.functional.kl_div(got, want, reduction="batchmean", log_target=True)), rel=1e-2
    )
    assert loss["agreement"] == pytest.approx(float((got.argmax(-1) == want.argmax(-1)).float().mean()))


class SharedOperand(nn.Module):
    """Calibration sees the products of one weight, and not those of the other's slice."""

    def __init__(self):
        super().__init__()
        self.whole, self.sliced = nn.Linear(128, 24), nn.Linear(128, 32)

    def forward(self, x):
        return self.whole(x), nn.functional.linear(x, self.sliced.weight[8:])


@pytest.mark.filterwarnings("ignore:the result.* with int8 activations")
def test_balancing_tames_an_outlier_for_all_layers_on_one_operand():
    model, sizes = SharedOperand().eval(), torch.ones(128).index_fill(0, torch.tensor([3, 40, 70, 100]), 200)
    for layer in (model.whole, model.sliced):
        layer.weight.data /= sizes
    x, *samples = (torch.randn(16, 128) * sizes for _ in range(9))
    options = {"weights": "int8sym", "activations": "int8"}
    plain = tilewright.compile(model, x, **options)
    with torch.inference_mode():
        balanced = tilewright.compile(model, x, calibration=samples, **options)
    for ours, unbalanced, want in zip(balanced(x), plain(x), model(x), strict=True):
        assert relative_error(ours, want) < 0.5 * relative_error(unbalanced, want)
