"""A user's own Triton kernel inside a compiled graph."""

import pytest
import torch
from support import Compiled

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def add_scaled(out_ptr, x_ptr, count, SCALE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(out_ptr + at, mask=at < count) + SCALE * tl.load(x_ptr + at, mask=at < count)
    tl.store(out_ptr + at, total, mask=at < count)


def model(x, total):
    y, out = x.sin(), x * 2
    add_scaled[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](out, y, y.numel(), SCALE=3, BLOCK=64)
    add_scaled[(triton.cdiv(y.numel(), 64),)](total, out, y.numel(), SCALE=1, BLOCK=64)
    return out + y


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_gives_eagers_answer_between_our_kernels(device, monkeypatch, dynamic):
    def on_cpu(self, *args, grid, warmup, **named):
        given = dict(zip(self.arg_names, args, strict=False)) | named
        assert (grid(given) if callable(grid) else grid)[0] == -(-given["count"] // 64)
        given["out_ptr"].add_(given["x_ptr"], alpha=given["SCALE"])

    if device == "cpu":  # all but the launch itself is as on a GPU
        monkeypatch.setattr(triton.JITFunction, "run", on_cpu)
    compiled = Compiled(model, dynamic=dynamic, strict=False)
    for count in (100, 333)[: 1 + dynamic]:
        x, totals = torch.randn(count, device=device), torch.ones(2, count, device=device)
        got, want = totals[0].clone(), totals[1].clone()
        torch.testing.assert_close((compiled(x, got), got), (model(x, want), want))
    assert len(compiled.graphs) == 1 and len(compiled.launches) >= 2
