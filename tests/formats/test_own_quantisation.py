"""Quantisation that users write themselves, in plain PyTorch or with `tilewright.quantize`."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from format_harness import rounded
from support import Compiled, relative_error
from torch import nn

from tilewright.passes.debug import overrides
from tilewright.quant.api import dequantize, quantize

DEPTH, ROWS, GROUP = 256, 320, 64


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


class Packed(nn.Module):
    def __init__(self, decode, **buffers):
        super().__init__()
        self.decode = decode
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return x @ self.decode(self)


def gptq():
    def decode(p):
        codes = (p.qweight.unsqueeze(1) >> p.shifts.view(1, 8, 1) & 15).reshape(DEPTH, ROWS)
        zeros = (p.qzeros.unsqueeze(2) >> p.shifts & 15).reshape(-1, ROWS) + 1
        return (codes - zeros[p.g_idx]) * p.scales[p.g_idx]

    groups = DEPTH // GROUP
    buffers = {
        "qweight": words(DEPTH // 8, ROWS),
        "qzeros": words(groups, ROWS // 8),
        "scales": torch.rand(groups, ROWS),
    }
    return Packed(
        decode,
        shifts=torch.arange(0, 32, 4, dtype=torch.int32),
        g_idx=torch.randperm(DEPTH) // GROUP,
        **buffers,
    )


def awq():
    def unpack(packed):
        fields = (packed[:, :, None] >> torch.arange(0, 32, 4)).to(torch.int8).view(len(packed), -1)
        order = torch.arange(ROWS).view(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]].reshape(-1)
        return fields[:, order] & 15

    def decode(p):
        return (
            unpack(p.qweight) - unpack(p.qzeros).repeat_interleave(GROUP, 0)
        ) * p.scales.repeat_interleave(GROUP, 0)

    groups = DEPTH // GROUP
    return Packed(
        decode,
        qweight=words(DEPTH, ROWS // 8),
        qzeros=words(groups, ROWS // 8),
        scales=torch.rand(groups, ROWS),
    )


def table():
    def decode(p):
        codes = torch.stack([p.packed & 15, p.packed >> 4], -1).view(ROWS, -1, GROUP)
        return (p.table[codes.long()] * p.scales).view(ROWS, DEPTH).T

    packed = torch.randint(256, (ROWS, DEPTH // 2), dtype=torch.uint8)
    return Packed(decode, packed=packed, table=torch.randn(16), scales=torch.rand(ROWS, DEPTH // GROUP, 1))


@pytest.mark.parametrize("make", [gptq, awq, table])
@pytest.mark.parametrize(
    ("batch", "options"), [(1, {"freeze": True}), (20, {}), (2, {"target": "interpreter"})]
)
def test_a_users_own_decoding_fuses_into_the_contraction(make, batch, options):
    model, x = make(), torch.randn(batch, DEPTH)
    compiled = Compiled(model, **options)
    assert relative_error(compiled(x), x.double() @ model.decode(model).double()) < 2e-6
    prepared = [
        part for launches in compiled.graphs[0][0].prepare for launch in launches for part in launch.parts
    ]
    written = [t for part in (*compiled.parts, *prepared) for t in part.kernel.writes]
    assert max(t.numel * t.dtype.size for t in written) <= DEPTH * ROWS // 2


def test_scales_that_are_looked_up_within_a_group_can_be_prefetched():
    model, x = gptq(), torch.randn(1, DEPTH)
    with overrides(schedule={"grouped": 1, "prefetch": 1}):
        got = Compiled(model, freeze=True)(x)
    assert relative_error(got, x.double() @ model.decode(model).double()) < 2e-6


@pytest.mark.parametrize("name", ["int4g32", "int3g32sym", "int8", "mxfp4", "nvfp4", "nf4", "e4m3t", "bf16"])
def test_quantize_gives_the_same_inside_compiled_code(name):
    x = torch.randn(6, 70)
    want = quantize(x, name)
    got, values = Compiled(lambda x: ((q := quantize(x, name)), dequantize(q)))(x)
    assert torch.equal(got.codes, want.codes) and torch.equal(values, dequantize(want))


@pytest.mark.parametrize(("bits", "target"), [(8, "cpu"), (4, "cpu"), (2, "cpu"), (4, "interpreter")])
def test_a_quantised_cache_is_written_and_decoded_inside_attention(bits, target):
    format, length = f"int{bits}g32", 320
    keys, values = (
        quantize(torch.randn(1, 2, length, 64) + 5 * torch.randn(64), format, dim=2),
        quantize(torch.randn(1, 2, length, 64), format),
    )

    def step(q, v, position, keys, values):
        new = quantize(v, format)
        for part in ("codes", "scales", "offsets"):
            getattr(values, part).index_copy_(2, position, getattr(new, part))
        return F.scaled_dot_product_attention(q, dequantize(keys), dequantize(values))

    inputs = torch.randn(1, 2, 1, 64) / 4, torch.randn(1, 2, 1, 64), torch.tensor([7])
    own = dataclasses.replace(
        values, **{part: getattr(values, part).clone() for part in ("codes", "scales", "offsets")}
    )
    compiled = Compiled(step, target=target)
    assert relative_error(compiled(*inputs, keys, own), step(*inputs, keys, values)) < 1e-5
    assert torch.equal(own.codes, values.codes) and len(compiled.graphs) == 1
    floats = [t for part in compiled.parts for t in part.kernel.writes if t.dtype.size == 4]
    assert max(t.numel for t in floats) < length * 64


def test_gradients_pass_straight_through():
    weight, x = torch.randn(16, 64, requires_grad=True), torch.randn(8, 64, requires_grad=True)

    def loss(x, weight):
        return (x @ dequantize(quantize(weight, "mxfp4")).T).square().sum()

    stand_in = rounded(weight, "mxfp4").requires_grad_()
    want = torch.autograd.grad((x @ stand_in.T).square().sum(), (x, stand_in))
    for function in (
        loss,
        torch.compile(loss, backend="tilewright", fullgraph=True, options={"strict": True}),
    ):
        for got, expected in zip(torch.autograd.grad(function(x, weight), (x, weight)), want, strict=True):
            assert relative_error(got, expected) < 2e-6
