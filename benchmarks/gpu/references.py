"""Careful Triton kernels, written by hand, that the audit holds our main loops against.

Sizes are constants that the tiles divide, so none of these pays for a mask that it does not need.
The tiles are frequent winners in public timings: see docs/gpu.md.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def matmul(
    out_ptr, x_ptr, w_ptr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`x @ w.T`, with blocks taken eight rows at a time so that they share operands in L2."""
    task, columns = tl.program_id(0), N // BLOCK_N
    block_m, block_n = tl.swizzle2d(task // columns, task % columns, M // BLOCK_M, columns, 8)
    m = block_m * BLOCK_M + tl.arange(0, BLOCK_M)
    n = block_n * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + m[:, None] * K + k[None, :]
    w_ptrs = w_ptr + n[None, :] * K + k[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(K // BLOCK_K):
        total = tl.dot(tl.load(x_ptrs), tl.load(w_ptrs), total)
        x_ptrs += BLOCK_K
        w_ptrs += BLOCK_K
    tl.store(out_ptr + m[:, None] * N + n[None, :], total.to(out_ptr.dtype.element_ty))


@triton.jit
def _attend(
    q, k_ptrs, v_ptrs, m, top, normaliser, total, start, stop,
    SCALE: tl.constexpr, D: tl.constexpr, BLOCK_N: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    for first in range(start, stop, BLOCK_N):
        scores = tl.dot(q, tl.load(k_ptrs + first * D))
        if MASKED:
            visible = m[:, None] >= first + tl.arange(0, BLOCK_N)[None, :]
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_top[:, None])
        rescale = tl.exp2(top - new_top)
        normaliser = normaliser * rescale + tl.sum(weights, 1)
        v = tl.load(v_ptrs + first * D)
        total = tl.dot(weights.to(v.dtype), v, total * rescale[:, None])
        top = new_top
    return top, normaliser, total


@triton.jit
def causal_attention(
    out_ptr, q_ptr, k_ptr, v_ptr,
    LENGTH: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """FlashAttention-2: base-2 exponentials with the scale folded in, and a mask only on the diagonal."""
    SCALE: tl.constexpr = LOG2_E * D**-0.5
    task = tl.program_id(0)
    head, first_row = task // (LENGTH // BLOCK_M) * LENGTH * D, task % (LENGTH // BLOCK_M) * BLOCK_M
    m, n, d = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, D)
    q = tl.load(q_ptr + head + m[:, None] * D + d[None, :])
    k_ptrs = k_ptr + head + n[None, :] * D + d[:, None]
    v_ptrs = v_ptr + head + n[:, None] * D + d[None, :]
    top = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    normaliser = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, D), tl.float32)
    top, normaliser, total = _attend(
        q, k_ptrs, v_ptrs, m, top, normaliser, total, 0, first_row, SCALE, D, BLOCK_N, False
    )
    top, normaliser, total = _attend(
        q, k_ptrs, v_ptrs, m, top, normaliser, total, first_row, first_row + BLOCK_M, SCALE, D, BLOCK_N, True
    )
    result = total / normaliser[:, None]
    tl.store(out_ptr + head + m[:, None] * D + d[None, :], result.to(out_ptr.dtype.element_ty))


@triton.jit
def _spread(values, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr):
    return tl.reshape(
        tl.broadcast_to(values[:, :, None], (BLOCK_N, BLOCK_K // GROUP, GROUP)), (BLOCK_N, BLOCK_K)
    )


@triton.jit
def int4_matmul(
    out_ptr, x_ptr, words_ptr, scale_ptr, offset_ptr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`x @ (codes * scale + offset).T` in bfloat16. A word holds eight codes along K, and is loaded once.

    The weights are the left operand, which tensor cores take from registers. Neighbouring codes lie 16 bits
    apart, and a code in the low bits of 0x4300 is the bfloat16 `128 + code`, so no integer is converted.
    """
    task = tl.program_id(0)
    m = task % (M // BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = task // (M // BLOCK_M) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_ptrs = x_ptr + m[None, :] * K + tl.arange(0, BLOCK_K)[:, None]
    words_ptrs = words_ptr + n[:, None] * (K // 8) + tl.arange(0, BLOCK_K // 8)[None, :]
    groups = n[:, None] * (K // GROUP) + tl.arange(0, BLOCK_K // GROUP)[None, :]
    shifts = 4 * tl.arange(0, 4)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for first in range(0, K, BLOCK_K):
        pairs = (tl.load(words_ptrs)[:, :, None] >> shifts[None, None, :]) & 0x000F000F | 0x43004300
        halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
        codes = tl.reshape(halves, (BLOCK_N, BLOCK_K)).to(tl.bfloat16, bitcast=True) - 128.0
        scale = _spread(tl.load(scale_ptr + groups + first // GROUP), BLOCK_N, BLOCK_K, GROUP)
        offset = _spread(tl.load(offset_ptr + groups + first // GROUP), BLOCK_N, BLOCK_K, GROUP)
        total = tl.dot(tl.fma(codes, scale, offset), tl.load(x_ptrs), total)
        x_ptrs += BLOCK_K
        words_ptrs += BLOCK_K // 8
    tl.store(out_ptr + m[None, :] * N + n[:, None], total.to(tl.bfloat16))


@triton.jit
def rms_norm(out_ptr, x_ptr, weight_ptr, N: tl.constexpr, EPS: tl.constexpr):
    """Llama's: the statistics in float32, and the weight applied after rounding. A task holds one row."""
    n = tl.arange(0, N)
    x = tl.load(x_ptr + tl.program_id(0) * N + n).to(tl.float32)
    normalised = x * tl.rsqrt(tl.sum(x * x, 0) / N + EPS)
    weight = tl.load(weight_ptr + n)
    tl.store(out_ptr + tl.program_id(0) * N + n, weight * normalised.to(weight.dtype))
