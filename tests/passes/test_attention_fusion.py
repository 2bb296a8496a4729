import math

import pytest
import torch
import torch.nn.functional as F
from support import Compiled, check

from tilewright.ir.expr import Indirect
from tilewright.ir.tile import If, statements
from tilewright.passes.debug import overrides

LENGTH = 300


def distance(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def softmax_by_hand(scores):
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True)


def normalised_last(q, k, v, _):
    scores = q @ k.mT / 6
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights @ v) / weights.sum(-1, keepdim=True)


def through_logsumexp(q, k, v, _):
    scores = q @ k.mT / 6
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v


def by_einsum(q, k, v, _):
    return torch.einsum("bhkd,bhqk->bhqd", v, torch.einsum("bhkd,bhqd->bhqk", k, q * 0.2).softmax(-1))


def by_broadcasting(q, k, v, _):
    weights = (q[..., None, :] * k[..., None, :, :]).sum(-1).div(6).softmax(-1)
    return (weights[..., None] * v[..., None, :, :]).sum(-2)


def alibi(q, k, v, _):
    slopes = 2.0 ** -torch.arange(1, q.shape[1] + 1)
    return (q @ k.mT / 6 - slopes[:, None, None] * distance(q, k).abs()).softmax(-1) @ v


def relative_bias(q, k, v, _):
    table = v[0, :, 0]
    return (q @ k.mT / 6 + table[:, distance(q, k).clamp(-16, 16) + 16]).softmax(-1) @ v


def lowest_mask(q, k, v, mask):
    return (q @ k.mT / 6 + (~mask).to(q.dtype) * torch.finfo(q.dtype).min).softmax(-1) @ v


def with_a_sink(q, k, v, _):
    scores, sink = q @ k.mT / 6, v[..., :1, :1]
    peak = torch.maximum(scores.amax(-1, keepdim=True), sink)
    weights = (scores - peak).exp()
    return weights * (weights.sum(-1, keepdim=True) + (sink - peak).exp()).reciprocal() @ v


SPELLINGS = {
    "sink": with_a_sink,
    "scaled values": lambda q, k, v, _: (q @ k.mT / 6).softmax(-1) * q[..., :1] @ (v * k[..., :1]),
    "sdpa": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask),
    "sdpa causal": lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "sdpa grouped": lambda q, k, v, _: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True),
    "by hand": lambda q, k, v, _: softmax_by_hand(q / 6 @ k.mT) @ v,
    "normalised last": normalised_last,
    "logsumexp": through_logsumexp,
    "einsum": by_einsum,
    "broadcasting": by_broadcasting,
    "transposed": lambda q, k, v, _: (v.mT @ (k @ q.mT / 6).softmax(-2)).mT,
    "boolean mask": lambda q, k, v, mask: (q @ k.mT / 6).masked_fill(~mask, -math.inf).softmax(-1) @ v,
    "lowest mask": lowest_mask,
    "window": lambda q, k, v, _: (
        torch.where(distance(q, k).abs() < 20, q @ k.mT / 6, -math.inf).softmax(-1) @ v
    ),
    "alibi": alibi,
    "relative bias": relative_bias,
    "soft cap": lambda q, k, v, _: (30 * torch.tanh(q @ k.mT / 180)).softmax(-1) @ v,
    "cross": lambda q, k, v, _: (q[:, :, :37] @ k.mT / 6).softmax(-1) @ v,
}


def operands(length=LENGTH, size=40):
    return *(torch.randn(1, 2, length, size) for _ in range(3)), torch.rand(length, length) < 0.7


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_one_kernel_that_stores_no_scores(name):
    compiled = check(SPELLINGS[name], *operands())
    assert len(compiled.launches) == 1
    assert compiled.largest_written <= 2 * LENGTH * 40
    (part,) = compiled.parts
    assert sum(getattr(node, "kind", None) == "expsum" for node in part.kernel.nodes) == 2  # in one pass


@pytest.mark.parametrize(
    "name", ["sdpa", "sdpa causal", "normalised last", "lowest mask", "soft cap", "alibi"]
)
def test_triton_derives_the_same_kernel(name):
    assert len(check(SPELLINGS[name], *operands(length=90), target="interpreter").launches) == 1


@pytest.mark.parametrize("size", [72, 80, 128])
def test_head_sizes(size):
    assert len(check(SPELLINGS["sdpa"], *operands(size=size)).launches) == 1


def test_one_graph_serves_every_length():
    compiled = Compiled(SPELLINGS["sdpa causal"], dynamic=True)
    for length in (300, 5, 131, 517):
        inputs = operands(length)
        torch.testing.assert_close(compiled(*inputs), SPELLINGS["sdpa causal"](*inputs))
    assert len(compiled.launches) == 1


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("name", ["sdpa", "boolean mask", "lowest mask"])
def test_masked_tiles_are_never_read_and_empty_rows_match_eager(name, target):
    q, k, v, _ = operands(length=1024, size=16)
    q, mask = q[:, :, :32], (torch.arange(1024) < 100).repeat(32, 1)
    compiled = Compiled(SPELLINGS[name], target=target)
    poisoned = v.clone()
    poisoned[:, :, 512:] = math.nan
    with overrides(disabled=["decide"], schedule={"block_k1": 64}):
        torch.testing.assert_close(compiled(q, k, poisoned, mask), SPELLINGS[name](q, k, v, mask))
    mask[3] = False
    torch.testing.assert_close(compiled(q, k, v, mask), SPELLINGS[name](q, k, v, mask), equal_nan=True)


def test_causal_tiles_are_skipped_by_index():
    with overrides(schedule={"block_k1": 64}):
        (part,) = check(SPELLINGS["sdpa causal"], *operands()).parts
    assert any(isinstance(statement, If) for statement in statements(part.program.body))


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_one_query_splits_a_long_cache(target, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    q, k, v = torch.randn(1, 2, 1, 32), torch.randn(1, 1, 4096, 32), torch.randn(1, 1, 4096, 32)
    compiled = check(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), q, k, v, target=target)
    assert compiled.parts[0].schedule["split"] > 1


def by_index(cache, position, keys):
    cache.index_copy_(2, position, keys)


def by_slice(cache, _, keys):
    cache[:, :, 7:9] = keys


def by_layer(cache, position, keys):
    cache[1].index_copy_(1, position, keys[0])


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("update", [by_index, by_slice, by_layer])
def test_a_cache_update_writes_only_its_rows(update, target):
    cache, position, keys = torch.randn(2, 3, 500, 8), torch.tensor([7, 8]), torch.randn(2, 3, 2, 8)
    expected = cache.clone()
    update(expected, position, keys)
    compiled = Compiled(update, target=target)
    compiled(cache, position, keys)
    assert torch.equal(cache, expected)
    (part,) = compiled.parts
    assert math.prod(axis.extent for axis in part.kernel.axes) <= keys.numel()


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax, torch.logsumexp])
def test_a_long_softmax_finds_its_maximum_and_sum_in_one_loop(function):
    (part, *_) = check(lambda x: function(x, -1), torch.randn(40, 20_000) * 5).parts
    assert "expsum" in {getattr(node, "kind", None) for node in part.kernel.nodes}


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_logsumexp_keeps_infinities(target):
    rows = torch.tensor([[-math.inf] * 3, [1, math.inf, 2], [0, -math.inf, 1], [1, math.nan, 2]]).repeat(
        1, 3000
    )
    torch.testing.assert_close(
        Compiled(torch.logsumexp, target=target)(rows, 1), rows.logsumexp(1), equal_nan=True
    )


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_cross_entropy_never_stores_the_logits(target):
    x, weight, labels = torch.randn(192, 48), torch.randn(3000, 48) / 7, torch.randint(3000, (192,))
    compiled = check(lambda x, w, y: F.cross_entropy(F.linear(x, w), y), x, weight, labels, target=target)
    assert compiled.largest_written < 3000


@pytest.mark.parametrize("name", ["sdpa", "boolean mask", "lowest mask"])
def test_a_tile_counts_if_only_its_last_element_is_seen(name):
    q, k, v, mask = operands(length=256, size=16)
    mask[:, 64:] = False
    mask[-1, -1], k[:, :, -1] = True, 3 * q[:, :, -1]
    with overrides(disabled=["decide"], schedule={"block_k1": 64}):
        check(SPELLINGS[name], q, k, v, mask)


def test_scores_that_are_gathered_come_from_a_stored_product():
    def gathering(q, k, places):
        return (q @ k.mT).gather(-1, places).tanh()

    q, k, *_ = operands()
    with overrides(disabled=["decide"]):
        launches = [
            len(check(gathering, q / 6, k, torch.randint(LENGTH, (1, 2, LENGTH, count))).launches)
            for count in (LENGTH // 2, 1)
        ]
    assert launches == [2, 1]


def test_a_frozen_bias_is_gathered_once():
    class Windows(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(30, 4))
            self.places = torch.nn.Buffer(torch.randint(30, (49, 49)))

        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, self.table[self.places].permute(2, 0, 1))

    model, x = Windows(), torch.randn(3, 4, 49, 16)
    compiled = Compiled(model, freeze=True)
    torch.testing.assert_close(compiled(x), model(x))
    assert not any(isinstance(node, Indirect) for part in compiled.parts for node in part.kernel.nodes)
