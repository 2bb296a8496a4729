import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from format_harness import Layers, int8_rounded, rounded, with_rounded_weights
from support import Compiled, relative_error, with_byte_dots
from torch import nn

import tilewright
from tilewright.driver import planning
from tilewright.ir.parser import parse
from tilewright.ir.printer import to_text
from tilewright.ir.verifier import verify
from tilewright.jit.target import host
from tilewright.passes.debug import overrides
from tilewright.passes.lower import space_of

INTEGERS = (
    "int2g32",
    "int3g16sym",
    "int4",
    "int5g64",
    "int6g32sym",
    "int7g32",
    "int8g32",
    "ternary",
    "mxint8",
    "nvint4",
    "mxfp4",
    "nvfp4",
    "q4_k",
    "q6_k",
    "zp4g32",
)


def check(model, x, **options):
    compiled = Compiled(model, weights=model.formats, activations="int8", **options)
    for got, layer, format in zip(compiled(x), model.layers, model.formats.values(), strict=True):
        assert relative_error(got, int8_rounded(x) @ rounded(layer.weight, format).double().T) < 2e-6, format
    return compiled


def count_integer_dots(compiled):
    return sum("dot_" in to_text(part.program) for part in compiled.parts)


@pytest.mark.parametrize(("byte_dots", "batch"), [(2, 1), (2, 37), (4, 3), (0, 2)])
def test_integer_dots_are_exact_on_each_kind_of_cpu(monkeypatch, byte_dots, batch):
    with_byte_dots(monkeypatch, byte_dots)
    model, x = Layers(INTEGERS, 128, 20), torch.randn(batch, 128)
    # The largest codes on both sides, where 16-bit sums would overflow first.
    x[0, :64] = 3
    for layer in model.layers:
        layer.weight.data[0, 1:] = 1
    programs = [part.program for part in check(model, x).parts]
    op = {0: "fma", 2: "dot_byte_pairs", 4: "dot_(small_)?bytes"}[byte_dots]
    assert sum(bool(re.search(op, to_text(program))) for program in programs) == len(INTEGERS)
    verify(programs[-1])
    assert parse(to_text(programs[-1])) == programs[-1]


@pytest.mark.parametrize(
    ("byte_dots", "activation", "depth", "group", "largest"),
    [
        (2, nn.Identity, 256, 32, 63),
        (2, nn.ReLU, 256, 128, 127),
        (4, nn.Identity, 192, 96, 127),
        (4, nn.ReLU6, 128, 128, 127),
        (4, nn.Identity, 70, 32, 127),
    ],
)
def test_whole_bytes_with_no_groups_take_fewer_bits_or_longer_groups(
    monkeypatch, byte_dots, activation, depth, group, largest
):
    with_byte_dots(monkeypatch, byte_dots)
    monkeypatch.setattr("tilewright.quant.outliers.MOST_ERROR", 1)  # rows of ones nearly cancel some inputs
    layers, x = Layers(["int8sym", "int8"], depth, 20), torch.randn(9, depth)
    # The largest codes on both sides, with each sign.
    x[0], x[1] = 3, -3
    for layer in layers.layers:
        layer.weight.data[0, 1:], layer.weight.data[1, 1:] = 1, -1
    compiled = Compiled(nn.Sequential(activation(), layers), weights=layers.formats, activations="int8")
    operand = int8_rounded(activation()(x), group, largest)
    for got, layer, format in zip(compiled(x), layers.layers, layers.formats.values(), strict=True):
        assert relative_error(got, operand @ rounded(layer.weight, format).double().T) < 2e-6, format
    assert count_integer_dots(compiled) == 2 * (depth % 4 == 0)


@pytest.mark.parametrize("byte_dots", [2, 4])
def test_a_layer_with_outliers_keeps_8_bits_in_groups_of_32(monkeypatch, byte_dots):
    with_byte_dots(monkeypatch, byte_dots)
    model, sizes = Layers(["int8sym"], 256, 20), torch.ones(256)
    sizes[::37] = 20
    model.layers[0].weight.data /= sizes
    check(model, torch.randn(9, 256) * sizes)


@pytest.mark.parametrize("byte_dots", [2, 4])
def test_unsigned_activations_are_exact_with_each_format(monkeypatch, byte_dots):
    with_byte_dots(monkeypatch, byte_dots)
    layers, x = Layers([*INTEGERS, "iq4_nl", "int1sym"], 64, 9), torch.randn(5, 64)
    x[0] = 3
    results = Compiled(nn.Sequential(nn.ReLU(), layers), weights=layers.formats, activations="int8")(x)
    for got, layer, format in zip(results, layers.layers, layers.formats.values(), strict=True):
        want = int8_rounded(x.relu()) @ rounded(layer.weight, format).double().T
        assert relative_error(got, want) < 2e-6, format


@pytest.mark.parametrize(
    ("make", "shape", "target"),
    [
        (lambda: nn.Conv2d(64, 20, 3, padding=1), (2, 64, 5, 6), "cpu"),
        (lambda: nn.Conv2d(24, 9, (3, 2), stride=2, dilation=(1, 2)), (1, 24, 9, 9), "cpu"),
        (lambda: nn.Conv1d(40, 16, 5, padding=2), (3, 40, 11), "cpu"),
        (lambda: nn.Conv3d(32, 8, 2), (1, 32, 3, 4, 4), "cpu"),
        (lambda: nn.Conv2d(32, 16, 3, padding=1), (1, 32, 5, 5), "interpreter"),
    ],
)
@pytest.mark.parametrize("format", ["int8sym", "int5"])
def test_a_convolution_rounds_each_pixel_once(make, shape, target, format):
    layer, x = make(), torch.randn(shape)
    compiled = Compiled(nn.Sequential(nn.ReLU(), layer), weights=format, activations="int8", target=target)
    group = 64 if format == "int8sym" and shape[1] == 64 else 32
    image = int8_rounded(x.relu().movedim(1, -1), group).movedim(-1, 1)
    assert relative_error(compiled(x), with_rounded_weights(layer, {"weight": format})(image)) < 2e-6
    assert target != "cpu" or count_integer_dots(compiled) == bool(host().machine(1).byte_dots)


@pytest.mark.parametrize(
    ("layer", "format"),
    [
        (nn.Conv2d(3, 8, 3), "int8sym"),
        (nn.Conv2d(32, 32, 3, groups=32), "int8sym"),
        (nn.Conv2d(32, 8, 3), "int4g32"),
    ],
)
def test_other_convolutions_keep_wide_activations(layer, format):
    x = torch.randn(1, layer.in_channels, 6, 6)
    got = Compiled(layer, weights=format, activations="int8")(x)
    assert relative_error(got, with_rounded_weights(layer, {"weight": format})(x.double())) < 2e-6


def test_a_table_that_is_no_bytes_is_rounded_to_them_only_for_integer_dots():
    model, x = Layers(["nf4"], 128, 40), torch.randn(7, 128)
    want = x.double() @ rounded(model.layers[0].weight, "nf4").double().T
    compiled = Compiled(model, weights="nf4", activations="int8")
    assert relative_error(compiled(x)[0], want) < 0.015
    assert "shuffle_bytes" in to_text(compiled.parts[-1].program)


def test_a_layer_keeps_floats_if_that_is_decided_or_sums_are_ordered():
    model, x = nn.Linear(256, 256, bias=False), torch.randn(64, 256)
    want, options = x.double() @ rounded(model.weight, "int4g32").double().T, {"weights": "int4g32"}
    with overrides(decisions=["arithmetic:mm=float"]):
        assert relative_error(Compiled(model, activations="int8", **options)(x), want) < 2e-6
    assert (
        relative_error(Compiled(model, activations="int8", batch_invariant=True, **options)(x), want) < 2e-6
    )


@pytest.mark.parametrize("seed", range(4))
def test_any_schedule_of_a_quantised_contraction(monkeypatch, tmp_path, seed):
    rng = random.Random(seed)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        planning, "predicted_schedule", lambda kernel, machine, *_: space_of(kernel, machine).sample(rng)
    )
    depth = rng.choice((96, 100, 160))
    model, x = (
        Layers(rng.sample(INTEGERS, 3), depth, rng.randint(2, 50)),
        torch.randn(rng.randint(1, 20), depth),
    )
    check(model, x, dynamic=seed % 2 == 1)
    for got, layer, format in zip(
        Compiled(model, weights=model.formats)(x), model.layers, model.formats.values(), strict=True
    ):
        assert relative_error(got, x.double() @ rounded(layer.weight, format).double().T) < 2e-6, format


def test_the_interpreter_and_a_size_that_no_group_divides():
    for target in ("cpu", "interpreter"):
        check(Layers(["int4g32", "int7sym"], 70, 20), torch.randn(5, 70), target=target)


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_fp8_activations(target):
    model, x = nn.Linear(64, 20, bias=False), torch.randn(5, 64) * torch.logspace(-4, 0, 64)
    scales = x.abs().amax(1, keepdim=True) * (1 / 448)
    want = ((x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scales) @ rounded(
        model.weight, "e4m3"
    ).double().T
    assert relative_error(Compiled(model, weights="e4m3", activations="fp8", target=target)(x), want) < 2e-6


def test_zeros_stay_zero_and_a_nan_reaches_only_its_row():
    model, x = nn.Linear(64, 8, bias=False), torch.randn(4, 64)
    x[0], x[1, 5], x[2, 40] = 0, math.nan, math.inf
    got = Compiled(model, weights="int4", activations="int8")(x)
    assert not got[0].any() and not got[1:3].isfinite().any() and got[3].isfinite().all()


def test_a_hadamard_rotation_tames_outliers():
    model, x = nn.Linear(128, 64, bias=False), torch.randn(16, 128)
    x[:, ::32] *= 100
    options = {"weights": "int8g32", "activations": "int8"}
    plain, rotated = (
        relative_error(Compiled(model, hadamard=h, **options)(x), model(x)) for h in (False, True)
    )
    assert rotated < plain * 0.75


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(320, 960),
            nn.Linear(320, 320),
            nn.Linear(320, 640),
            nn.Linear(640, 320),
        )

    def forward(self, x):
        q, k, v = self.qkv(F.rms_norm(x, (320,))).unflatten(-1, (3, 5, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return self.down(F.gelu(self.up(F.rms_norm(x, (320,)))))


def test_producers_store_the_codes_and_attention_stays_fused():
    model, x = Block(), torch.randn(1, 400, 320)
    compiled = Compiled(model, weights="int8g32", activations="int8")
    assert relative_error(compiled(x), model(x)) < 0.02
    unquantised = Compiled(model, freeze=True)
    unquantised(x)
    assert len(compiled.launches) <= len(unquantised.launches) and compiled.largest_written <= 400 * 960


def test_weights_that_are_no_integers_keep_wide_activations():
    model = Layers(["e4m3", "int4"], 64, 8)
    with torch.no_grad():
        report = tilewright.explain(model, torch.randn(2, 64), weights=model.formats, activations="int8")
    assert {layer.format: layer.activations for layer in report.weights} == {"e4m3": None, "int4": "int8"}


def test_a_weight_that_is_also_the_other_operand_is_not_rotated():
    class Gram(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(self.weight, self.weight) + x

    model, x = Gram(64, 24), torch.zeros(24, 24)
    compiled = Compiled(model, weights="int8sym", activations="int8", hadamard=True)
    assert relative_error(compiled(x), model(x)) < 0.02
