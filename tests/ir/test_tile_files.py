"""The IR can say what real kernels need: each file gives torch's answer in the evaluator."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tilewright.ir.errors import IndexRangeError
from tilewright.ir.evaluator import run_kernel, run_program, run_tiles
from tilewright.ir.index import Symbol
from tilewright.ir.parser import parse
from tilewright.ir.printer import to_text
from tilewright.ir.verifier import verify

FILES = Path(__file__).parent / "files"


def read(name):
    torch.manual_seed(0)
    item = parse((FILES / f"{name}.tile").read_bytes())
    verify(item)
    assert parse(to_text(item)) == item
    return item


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 9), (7, 3)])
def test_attention(queries, keys):
    kernel = read("attention")
    q, k, v = torch.randn(2, queries, 8) * 30, torch.randn(2, keys, 8), torch.randn(2, keys, 8)
    out = torch.empty_like(q)
    sizes = {"queries": queries, "keys": keys}
    symbols = {node: sizes[node.name] for node in kernel.nodes if isinstance(node, Symbol)}
    run_kernel(kernel, {"q": q, "k": k, "v": v, "out": out}, symbols)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25))


def test_layer_norm():
    program = read("layer_norm")
    x, weight, bias = torch.randn(7, 24).bfloat16(), torch.randn(24), torch.randn(24)
    (y,) = run_program(program, [x, weight, bias])
    torch.testing.assert_close(y, F.layer_norm(x.float(), [24], weight, bias))


def test_convolution():
    program = read("convolution")
    x, w = torch.randn(2, 3, 9, 8), torch.randn(4, 3, 3, 3)
    (y,) = run_program(program, [x, w])
    torch.testing.assert_close(y, F.conv2d(x, w, stride=2, padding=1))
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("positions", [[], [15], [3, 0, 9]])
def test_cache_update(positions):
    program = read("cache_update")
    cache, fresh = torch.randn(2, 16, 4).half(), torch.randn(2, len(positions), 4).half()
    positions = torch.tensor(positions, dtype=torch.int64)
    want = cache.index_copy(1, positions, fresh)
    assert run_program(program, [cache, positions, fresh])[0] is cache
    assert torch.equal(cache, want)


@pytest.mark.parametrize("position", [-1, 16])
def test_cache_update_out_of_range(position):
    inputs = [torch.zeros(2, 16, 4).half(), torch.tensor([position]), torch.ones(2, 1, 4).half()]
    with pytest.raises(IndexRangeError):
        run_program(read("cache_update"), inputs)
    assert not inputs[0].any()


def test_int4_matmul():
    program = read("int4_matmul")
    x, codes, scale = torch.randn(5, 64), torch.randint(16, (6, 64)).byte(), torch.rand(6, 2).half()
    (y,) = run_program(program, [x, codes[:, ::2] | codes[:, 1::2] << 4, scale])
    weight = (codes.double() - 8) * scale.double().repeat_interleave(32, 1)
    torch.testing.assert_close(y, (x.double() @ weight.t()).float())


def test_the_examples_of_the_manual_run():
    manual = (Path(__file__).parents[2] / "docs" / "ir.md").read_text(encoding="utf-8")
    program, tiles = map(parse, manual.split("```")[1::2])
    verify(program)
    verify(tiles)
    torch.manual_seed(0)
    x, wide, sums = torch.randn(3, 24), torch.randn(19, 100), torch.zeros(19)
    want = x.softmax(1)
    assert run_program(program, [x, torch.tensor([0, 1, 1, 2, 2])])[2] == 6
    torch.testing.assert_close(x, want)
    run_tiles(tiles, [wide, sums], [19])
    torch.testing.assert_close(sums, wide.sum(1))
