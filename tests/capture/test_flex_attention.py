"""`flex_attention` is lowered to plain ops, which fuse as any other attention does."""

import pytest
import torch
from against_eager import no_fallback
from support import Compiled, check, relative_error
from torch.nn.attention import flex_attention as flex

import tilewright
from tilewright.passes.debug import overrides

pytestmark = [no_fallback, pytest.mark.filterwarnings("ignore:flex_attention called without")]
LENGTH = 300


def mask_of(rule):
    return flex.create_block_mask(rule, None, None, LENGTH, LENGTH, device="cpu")


def operands(heads=2):
    query = torch.randn(1, LENGTH, 4, 16).transpose(1, 2)
    return query, torch.randn(1, heads, LENGTH, 16), torch.randn(1, heads, LENGTH, 8), torch.rand(4)


def windowed_alibi():
    documents = torch.arange(LENGTH) // 70
    mask = mask_of(lambda b, h, q, k: (q > k) & (q - k < 64) & (documents[q] == documents[k]))

    def function(q, k, v, slopes):
        def alibi(score, batch, head, row, column):
            return 20 * (score / 20).tanh() + slopes[head] * (column - row)

        return flex.flex_attention(q, k, v, score_mod=alibi, block_mask=mask, enable_gqa=True)

    return function


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_one_kernel_that_stores_no_scores(target):
    """The first row of each document sees nothing."""
    function, inputs = windowed_alibi(), operands()
    with overrides(disabled=["decide"]):  # so few scores may be stored
        compiled = check(function, *inputs, target=target)
    assert len(compiled.graphs[0][0].schedules) == 1 and compiled.largest_written < LENGTH**2
    assert compiled(*inputs).stride() == function(*inputs).stride()


def test_logsumexp():
    mask = mask_of(lambda b, h, q, k: q > k)

    def function(q, k, v, _):
        wanted = flex.AuxRequest(lse=True)
        return flex.flex_attention(q, k, v, block_mask=mask, scale=0.1, return_aux=wanted)[1].lse

    inputs = operands(4)
    torch.testing.assert_close(Compiled(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_gradients(monkeypatch, target):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # torch offers them only on a GPU
    function, inputs = windowed_alibi(), [x.requires_grad_() for x in operands()]
    compiled = torch.compile(function, backend="tilewright", options={"strict": True, "target": target})
    wide = [x.detach().double().requires_grad_() for x in inputs]
    got, want = (
        torch.autograd.grad(f(*x).square().sum(), x) for f, x in ((compiled, inputs), (function, wide))
    )
    assert max(map(relative_error, got, want)) < 1e-5


def test_in_a_bundle():
    function, inputs = windowed_alibi(), operands()
    torch.testing.assert_close(tilewright.compile(function, inputs, strict=True)(*inputs), function(*inputs))
