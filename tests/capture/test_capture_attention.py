"""Attention is captured as plain ops."""

import math

import pytest
import torch
import torch.nn.functional as F
from capture_harness import Evaluated, check


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def heads(count, length, size=4):
    return torch.randn(2, length, count, size).transpose(1, 2).requires_grad_()


def test_a_fully_masked_row_gives_zeros_and_finite_gradients():
    visible = torch.rand(5, 7) < 0.6
    visible[2] = False
    additive = torch.randn(5, 7).masked_fill(~visible, -math.inf)
    calls = [(heads(3, 5), heads(3, 7), heads(3, 7), mask) for mask in (visible, additive)]
    check(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask), *calls)


def test_causal_attention_with_shared_heads():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)

    check(function, (heads(6, 5), heads(2, 7), heads(2, 7)))


def test_autocast_chooses_the_result_type():
    def function(q):
        with torch.autocast("cpu", torch.bfloat16):
            return F.scaled_dot_product_attention(q, q, q)

    q = heads(2, 5).detach()
    got = torch.compile(function, backend=Evaluated())(q)
    rounded = q.bfloat16().float()
    torch.testing.assert_close(got, F.scaled_dot_product_attention(rounded, rounded, rounded).bfloat16())


def test_training_saves_no_score_matrix():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True), (q @ k.mT).tanh().softmax(-1) @ v

    forward, _ = check(function, [heads(2, 48) for _ in range(3)]).programs
    assert max(math.prod(saved.shape) for saved in forward.outputs) < 2 * 2 * 48 * 48


@pytest.mark.skipif(torch.__version__ < "2.12", reason="under any backend, the strides are not eager's")
def test_attention_inside_a_torch_module_is_decomposed():
    layer = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval()
    with torch.no_grad():
        check(
            lambda q, k: layer(q, k, k, need_weights=False)[0], (torch.randn(2, 5, 8), torch.randn(2, 3, 8))
        )
        check(lambda x: layer(x, x, x, need_weights=False)[0], (torch.randn(2, 5, 8),))


def test_an_encoder_layer_is_decomposed():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        check(lambda x: layer(x), (torch.randn(2, 5, 8),))


def test_the_dynamo_graph_is_left_as_it_was():
    def backend(module, inputs):
        before = module.code
        compiled = Evaluated()(module, inputs)
        assert module.code == before
        return compiled

    q = heads(2, 3).detach()
    got = torch.compile(lambda q: F.scaled_dot_product_attention(q, q, q), backend=backend)(q)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(q, q, q))
