"""Whole tile programs: loops, masks, dots, faults and wide indices."""

import pytest
import torch
from support import compile_for

from tilewright.ir.errors import IndexRangeError
from tilewright.ir.evaluator import OutOfBoundsError


def matmul(dtype="f32", total="f32", rows=16, swapped=False):
    operands = ["x[K * m + k]", "w[K * n + k]"]
    if dtype != total:
        operands = [f"{total}({operand})" for operand in operands]
    return f"""
    symbol M in [0, 1000] hint 64
    symbol K in [0, 1000] hint 64
    parameter x: {dtype}[M * K] parameter w: {dtype}[40 * K] parameter y: {total}[40 * M]
    parameter M parameter K
    grid a < (M + {rows - 1}) // {rows}, b < 2 {{
      lane i < min({rows}, M - {rows} * a) width {rows}
      lane j < min(32, 40 - 32 * b) width 32
      let m = {rows} * a + i
      let n = 32 * b + j
      var acc: {total}[i, j]
      acc = 0
      for p < (K + 31) // 32 {{
        lane r < min(32, K - 32 * p) width 32
        let k = 32 * p + r
        acc = dot(r: {", ".join(reversed(operands) if swapped else operands)}, acc)
      }}
      store i, j {{ y[40 * m + n] = acc }}
    }}"""


ATTENTION = """
parameter q: f32[480] parameter k: f32[888] parameter v: f32[888] parameter out: f32[480]
grid b < 2 {
  lane m < min(16, 20 - 16 * b) width 16
  lane d < 24 width 32
  lane e < 24 width 32
  var top: f32[m] var sum: f32[m] var acc: f32[e, m]
  top = -inf  sum = 0.0  acc = 0.0
  for p < 3 {
    if 16 * p <= 16 * b + 15 {
      lane n < min(16, 37 - 16 * p) width 16
      var score: f32[m, n] var before: f32[m] var weight: f32[m, n]
      score = dot(d: k[24 * (16 * p + n) + d], q[24 * (16 * b + m) + d], 0.0)
      score = where(16 * p + n <= 16 * b + m, score * 0.25, -inf)
      before = top
      top = fold_max(n: score, top)
      weight = exp(score - top)
      sum = fold_add(n: weight, sum * exp(before - top))
      acc = dot(n: v[24 * (16 * p + n) + e], weight, acc * exp(before - top))
    }
  }
  store m, e { out[24 * (16 * b + m) + e] = acc / sum }
}"""

GATHER = """
symbol rows in [0, inf] hint 4
parameter table: f32[3 * rows] parameter ids: i64[5] parameter y: f32[15] parameter rows
grid {
  lane i < 5 width 8
  lane j < 3 width 4
  store i, j { y[3 * i + j] = table[3 * indirect(ids[i] - 1, rows) + j] }
}"""


@pytest.mark.parametrize(("rows", "depth"), [(1, 1), (19, 45), (32, 64), (5, 0), (0, 7)])
@pytest.mark.parametrize("form", [{}, {"swapped": True}, {"rows": 4}, {"rows": 1}], ids=str)
def test_matmul_at_any_size(harness, form, rows, depth):
    x, w = torch.randn(rows, depth), torch.randn(40, depth)
    launcher = harness.check(matmul(**form), [x, w, torch.ones(rows, 40)], [rows, depth])
    torch.testing.assert_close(harness.last[2], x @ w.t())
    assert ("tl.dot" in launcher.source) == ("rows" not in form)


@pytest.mark.parametrize(
    ("dtype", "total", "name", "instruction"),
    [
        (torch.bfloat16, torch.float32, "bf16", "f32.bf16.bf16"),
        (torch.float16, torch.float32, "f16", "f32.f16.f16"),
        (torch.int8, torch.int32, "i8", "s32.s8.s8"),
    ],
)
def test_narrow_operands_reach_the_tensor_cores(harness, dtype, total, name, instruction):
    x, w = (torch.randint(-9, 9, shape).to(dtype) for shape in ((70, 45), (40, 45)))
    source = matmul(name, "i32" if name == "i8" else "f32", rows=64)
    launcher = harness.check(source, [x, w, torch.ones(70, 40, dtype=total)], [70, 45], exact=True)
    ptx = compile_for(launcher, "cuda:90").asm["ptx"]
    assert "wgmma" in ptx and instruction in ptx


def test_causal_attention(harness):
    q, k, v = torch.randn(20, 24), torch.randn(37, 24), torch.randn(37, 24)
    launcher = harness.check(ATTENTION, [q, k, v, torch.zeros(20, 24)])
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25)
    torch.testing.assert_close(harness.last[3], want)
    assert "tl.trans" not in launcher.source
    assert compile_for(launcher, "cuda:90").asm["cubin"]
    assert "v_mfma" in compile_for(launcher, "hip:gfx942").asm["amdgcn"]


def test_padding_of_a_dot_is_zero_even_where_an_operand_is_not(harness):
    source = """
    parameter x: f32[48] parameter y: f32[256]
    grid {
      lane i < 16 width 16  lane j < 16 width 16  lane k < 3 width 16
      var acc: f32[i, j]
      acc = dot(k: 1.0 / x[3 * i + k], log(x[3 * j + k]), f32(j))
      acc = dot(k: x[i], x[3 * j + k], acc)
      store i, j { y[16 * i + j] = acc }
    }"""
    harness.check(source, [torch.rand(48) + 1, torch.zeros(256)])
    assert harness.last[1].isfinite().all()


def test_dots_that_disagree_on_the_order_of_lanes(harness):
    source = """
    parameter x: f32[512] parameter y: f32[256]
    grid {
      lane i < 16 width 16  lane j < 15 width 16  lane k < 14 width 16
      var a: f32[i, j]  var b: f32[j, k]  var c: f32[i, k]
      a = dot(k: x[16 * i + k], x[17 * j + k], 0.0)
      b = dot(i: a, x[18 * i + k], 0.0)
      c = dot(j: b, a, 1.0)
      store i, k { y[16 * i + k] = c }
    }"""
    launcher = harness.check(source, [torch.randint(-2, 3, (512,)).float(), torch.zeros(256)], exact=True)
    assert compile_for(launcher, "cuda:90").asm["cubin"]


def test_folds_over_lanes_that_the_value_lacks(harness):
    source = """
    parameter x: f32[3] parameter y: f32[8]
    grid {
      lane i < 3 width 4  lane j < 5 width 8  lane k < 2 width 2  lane none_ < 0 width 1
      var rows: f32[i, k]  var all: f32[]
      rows = fold_add(j: x[i], 1.0)
      all = fold_mul(i, j, k: 2.0, f32(1.0))
      all = fold_add(none_: 5.0, all)
      store i, k { y[2 * i + k] = rows }
      store { y[7] = all }
    }"""
    harness.check(source, [torch.tensor([1.0, 2.0, 3.0]), torch.zeros(8)])
    assert harness.last[1].tolist() == [6, 6, 11, 11, 16, 16, 0, 2**30]


def test_indices_round_down(harness):
    source = """
    symbol n in [1, inf] hint 3
    parameter y: i64[64] parameter n
    grid {
      lane i < 16 width 16
      store i {
        y[i] = i64((i - 7) // n)
        y[16 + i] = i64((i - 7) % n)
        y[32 + i] = i64(max((5 - i) // 4, -2))
        y[63 - i] = i64(3000000000 * i - 7 * n * i * i)
      }
    }"""
    launcher = harness.check(source, [torch.zeros(64, dtype=torch.int64)], [3], exact=True)
    assert harness.last[0][:32].tolist() == [(i - 7) // 3 for i in range(16)] + [
        (i - 7) % 3 for i in range(16)
    ]
    assert compile_for(launcher, "cuda:90").asm["cubin"]


def test_indices_are_wide_only_where_they_may_need_it(harness):
    template = "parameter y: bool[8] grid a < 4 {{ lane i < 2 width 2 store i {{ y[2 * a + i] = {} }} }}"
    narrow = harness.check(template.format("1000 * a >= i + 5"), [torch.zeros(8, dtype=torch.bool)])
    assert "int64" not in narrow.source
    harness.check(template.format("700000000 * a + 700000000 * i >= 1"), [torch.zeros(8, dtype=torch.bool)])
    assert harness.last[0].tolist() == [False] + [True] * 7


def test_offsets_past_two_billion_elements(interpreter):
    source = """parameter x: u8[4000000000] parameter y: u8[4]
    grid { lane i < 4 width 4 store i { y[i] = x[1000000000 * i + 5] } }"""
    x, y = torch.empty(3_000_000_006, dtype=torch.uint8), torch.zeros(4, dtype=torch.uint8)
    x[5::1_000_000_000] = torch.tensor([1, 2, 3, 4])  # the other pages are never touched
    interpreter.launcher(source)([x.data_ptr(), y.data_ptr()], ())
    assert y.tolist() == [1, 2, 3, 4]


def test_a_store_computes_every_value_first(harness):
    source = """parameter x: f32[4] parameter y: f32[4]
    grid {
      lane i < 4 width 4
      for p < 3 unroll 2 {
        store i { x[i] = y[i]  y[i] = x[i] * 2.0 }
        store i { y[3 - i] = x[i] combine add }
      }
    }"""
    launcher = harness.check(source, [torch.randn(4), torch.randn(4)])
    assert "bar.sync" in compile_for(launcher, "cuda:90").asm["ptx"]


def test_variables_are_carried_through_loops_and_branches(harness):
    source = """parameter x: i32[6] parameter y: i32[6]
    grid {
      var a: i32[]  var b: i32[]  var c: i32[]
      a = 1  b = 1
      store { y[0] = a + b }
      for p < 6 {
        c = a + b
        if x[p] > 0 { a = b  for q < p { b = b + c } }
        store { y[p] = a + b combine add }
      }
      store { x[0] = a + b  x[1] = 7 combine mul atomic  x[2] = 7 combine add atomic }
    }"""
    tensors = [torch.tensor([1, 0, 1, 1, 0, 1], dtype=torch.int32), torch.zeros(6, dtype=torch.int32)]
    assert compile_for(harness.check(source, tensors, exact=True), "cuda:90").asm["cubin"]


def test_only_what_is_safe_leaves_a_loop(interpreter):
    template = """symbol n in [{}, 9] hint 4
    parameter x: f32[n] parameter y: f32[n] parameter n
    grid {{ for p < n {{ store {{ y[p] = exp(x[0]) }} }} }}"""
    always = interpreter.check(template.format(1), [torch.randn(3), torch.zeros(3)], [3]).source
    assert always.index("libdevice.exp") < always.index("for p")
    interpreter.check(template.format(0), [torch.zeros(0), torch.zeros(0)], [0])


def test_gather_checks_only_valid_lanes(harness):
    tensors = [torch.randn(4, 3), torch.tensor([1, 4, 2, 2, 3]), torch.zeros(5, 3)]
    launcher = harness.check(GATHER, tensors, [4], exact=True)
    assert compile_for(launcher, "hip:gfx942").asm["hsaco"]


@pytest.mark.parametrize(("rows", "bad"), [(4, 0), (4, 5), (4, 2**32 + 1), (0, 1)])
def test_a_bad_index_is_reported_and_never_read(interpreter, rows, bad):
    tensors = [torch.randn(rows, 3), torch.tensor([1, 1, bad, 1, 1]), torch.zeros(5, 3)]
    with pytest.raises(IndexRangeError):
        interpreter.launch(interpreter.launcher(GATHER), [(tensors, [rows])])


@pytest.mark.parametrize("value", ["quot(7, x[i])", "rem(x[i], 0)", "after(x[i], quot(x[0], x[1]))"])
def test_a_zero_divisor_is_reported(interpreter, value):
    launcher = interpreter.launcher(
        f"parameter x: i32[3] grid {{ lane i < 3 width 4 store i {{ x[i] = {value} }} }}"
    )
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        interpreter.launch(launcher, [([torch.tensor([1, 0, 2], dtype=torch.int32)], [])])


@pytest.mark.parametrize(
    "write",
    [
        "x[i] = x[i + 1]",
        "x[i - 1] = 0.0",
        "x[i + 1] = 1.0 combine add atomic",
        "x[i + 1] = 1.0 combine mul atomic",
    ],
)
def test_the_interpreter_catches_an_access_out_of_bounds(interpreter, write):
    launcher = interpreter.launcher(
        f"parameter x: f32[4] grid {{ lane i < 4 width 4 store i {{ {write} }} }}"
    )
    memory = torch.zeros(12)
    with pytest.raises(OutOfBoundsError):
        launcher([memory[4:].data_ptr()], ())
