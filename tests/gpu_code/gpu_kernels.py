"""One small program for each kind of kernel, at sizes that no tile divides."""

import math

import torch
import torch.nn.functional as F
from torch.nn.functional import scaled_dot_product_attention as attend

BF16 = torch.bfloat16


def normal(*shapes, dtype=BF16):
    return lambda: [torch.randn(shape).to(dtype) for shape in shapes]


def written_out(q, k, v, hidden):
    positions = torch.arange(k.size(-2), device=q.device)
    scores = q @ k.transpose(-2, -1) * 0.125
    return scores.masked_fill(positions > positions[:, None], hidden).softmax(-1) @ v


def windowed(q, k, v):
    distance = torch.arange(q.size(-2), device=q.device)[:, None] - torch.arange(k.size(-2), device=q.device)
    return attend(q, k, v, (distance >= 0) & (distance < 200))


def with_mask(q, k, v, mask):
    return attend(q, k, v, mask)


def masked(dtype):
    def inputs():
        seen = (torch.arange(333) >= 70) & (torch.arange(333) < 200 + torch.arange(37)[:, None])
        hidden = torch.zeros(seen.shape, dtype=BF16).masked_fill(~seen, torch.finfo(BF16).min)
        return [*normal((1, 37, 32), (1, 333, 32), (1, 333, 32))(), seen if dtype is torch.bool else hidden]

    return inputs


def decode(q, keys, values, position):
    return attend(
        q, keys, values, torch.arange(keys.size(2), device=q.device) <= position[:, None], enable_gqa=True
    )


def gradients(q, k, v):
    _, pull = torch.func.vjp(lambda *qkv: written_out(*qkv, -math.inf), q, k, v)
    return pull(q)


def rotary(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat((-second, first), -1) * angles.sin()


def unpacked(x, words, scales):
    codes = (words[:, :, None] >> 4 * torch.arange(8, device=x.device, dtype=torch.int32)) & 15
    return F.linear(x, (codes.flatten(1) - 8).to(x.dtype) * scales.repeat_interleave(32, 1))


def packed(rows):
    words = torch.randint(-(2**31), 2**31, (70, 20), dtype=torch.int32)
    return lambda: [*normal((rows, 160))(), words, *normal((70, 5))()]


QKV = normal(*[(1, 1, 339, 40)] * 3)
KERNELS = {
    "pointwise": (lambda x, y: F.silu(x) * y + 1, normal((37, 91), (91,))),
    "transpose": (lambda x, y: x.t() + y, normal((77, 91), (91, 77))),
    "rotary": (rotary, normal((11, 9, 24), (11, 1, 24))),
    "embedding": (F.embedding, lambda: [torch.randint(9, (13,)), torch.randn(9, 50)]),
    "scatter": (
        lambda x, i, y: x.index_add(0, i, y),
        lambda: [torch.randn(5, 33), torch.randint(5, (19,)), torch.randn(19, 33)],
    ),
    "layer norm": (lambda x, w: F.layer_norm(x, (333,), w), normal((7, 333), (333,))),
    "long rms norm": (lambda x: F.rms_norm(x, (9001,), eps=1e-5), normal((2, 9001))),
    "long softmax": (lambda x: x.softmax(-1), normal((2, 9001), dtype=torch.float32)),
    "column sums": (lambda x: x.sum(0), normal((1301, 70), dtype=torch.float32)),
    "argmax": (lambda x: x.argmax(), normal((20011,), dtype=torch.float32)),
    "scans": (lambda x: (x.cumsum(1), x.cummax(0).values), normal((5, 2100), dtype=torch.float32)),
    "pooling": (lambda x: F.max_pool2d(x, 3, 2, 1), normal((1, 5, 13, 11))),
    "matmul": (lambda x, w, b: F.gelu(F.linear(x, w, b)), normal((150, 200), (135, 200), (135,))),
    "matmul, odd rows in memory": (torch.matmul, normal((2, 35, 77), (77, 51), dtype=torch.float16)),
    "float32 matmul": (torch.matmul, normal((70, 100), (100, 45), dtype=torch.float32)),
    "float64 matmul": (torch.matmul, normal((9, 100), (100, 13), dtype=torch.float64)),
    "long matmul": (F.linear, normal((5, 9000), (19, 9000))),
    "gated": (
        lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x, b),
        normal((70, 136), (90, 136), (90, 136)),
    ),
    "projections": (
        lambda x, *ws: [F.linear(x, w) for w in ws],
        normal((70, 136), *[(72, 136)] * 2, (24, 136)),
    ),
    "matrix-vector": (F.linear, normal((1, 1100), (21, 1100))),
    "packed matmul": (unpacked, packed(19)),
    "packed matrix-vector": (unpacked, packed(1)),
    "convolution": (
        lambda x, w: F.conv2d(x, w, stride=2, padding=1).relu(),
        normal((2, 7, 13, 11), (19, 7, 3, 3)),
    ),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=5), normal((1, 5, 9, 11), (5, 1, 3, 3))),
    "transposed convolution": (
        lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1),
        normal((1, 9, 5, 7), (9, 17, 4, 4)),
    ),
    "attention": (attend, QKV),
    "causal attention": (lambda *qkv: attend(*qkv, is_causal=True), QKV),
    "float32 attention": (
        lambda *qkv: attend(*qkv, is_causal=True),
        normal(*[(1, 171, 24)] * 3, dtype=torch.float32),
    ),
    "sliding window": (windowed, QKV),
    "written-out attention": (lambda *qkv: written_out(*qkv, -math.inf), QKV),
    "finite mask": (lambda *qkv: written_out(*qkv, torch.finfo(BF16).min), QKV),
    "boolean mask tensor": (with_mask, masked(torch.bool)),
    "additive mask tensor": (with_mask, masked(BF16)),
    "grouped queries": (
        lambda *qkv: attend(*qkv, is_causal=True, enable_gqa=True),
        normal((1, 6, 21, 32), *[(1, 2, 21, 32)] * 2),
    ),
    "decoding": (decode, lambda: [*normal((1, 6, 1, 32), *[(1, 2, 1100, 32)] * 2)(), torch.tensor([300])]),
    "attention's gradients": (gradients, normal(*[(1, 339, 16)] * 3)),
}
