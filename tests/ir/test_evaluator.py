import math

import pytest
import torch

from tilewright.ir.evaluator import OutOfBoundsError, run_kernel, run_program, run_tiles
from tilewright.ir.parser import parse
from tilewright.ir.verifier import verify

INF, NAN = math.inf, math.nan


def read(text):
    item = parse(f"tilewright 1 {text}")
    verify(item)
    return item


def compute(value, x, result="f32"):
    """`value` at each position i of the vector x."""
    source = {torch.float32: "f32", torch.int8: "i8", torch.uint64: "u64"}[x.dtype]
    header = f"program symbol n in [0, inf] hint 4 input x: {source}[n]"
    return run_program(read(f"{header} def y: {result}[n] for i < n {{ y[i] = {value} }} return y"), [x])[
        0
    ].tolist()


@pytest.mark.parametrize(
    ("value", "want"),
    [
        ("quot(x[i], -1)", [-128, 7, -7, -127]),
        ("quot(x[i], 2)", [-64, -3, 3, 63]),
        ("rem(x[i], -4)", [0, -3, 3, 3]),
        ("x[i] + 1", [-127, -6, 8, -128]),
        ("shl(1, x[i])", [0, 0, -128, 0]),
        ("shr(-100, x[i])", [-1, -1, -1, -1]),
        ("shr(x[i], 8)", [-1, -1, 0, 0]),
        ("cummax(i: -x[i])", [-128, 7, 7, 7]),
        ("sum(k < n, unused < 3: x[k])", [-3] * 4),
    ],
)
def test_integers(value, want):
    assert compute(value, torch.tensor([-128, -7, 7, 127], dtype=torch.int8), "i8") == want


def test_unsigned_words():
    x = torch.tensor([2**64 - 1, 3], dtype=torch.uint64)
    assert compute("max(quot(x[i], 2), 2)", x, "u64") == [2**63 - 1, 2]


def test_a_zero_divisor_raises():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compute("rem(1, x[i])", torch.tensor([1, 0], dtype=torch.int8), "i8")


@pytest.mark.parametrize("x", [[1, 3, 3, 0], [1, NAN, 5, NAN], [-INF, -INF], [INF, 2]], ids=str)
def test_reductions_on_special_values(x):
    x = torch.tensor(x, dtype=torch.float32)
    assert compute("argmax(k < n: x[k], i64(k))", x, "i64")[0] == x.argmax()
    assert compute("argmin(k < n: x[k], i64(k))", x, "i64")[0] == x.argmin()
    top = "max(k < n: x[k])"
    got = compute(f"log(expsum(k < n: x[k], 1.0)) + where(abs({top}) == inf, 0.0, {top})", x)[0]
    torch.testing.assert_close(torch.tensor(got), x.logsumexp(0), equal_nan=True)


def test_reductions_of_nothing():
    x = torch.tensor([-INF, 2.0])
    assert compute("expsum(: x[i], 3.0)", x) == [0, 3]
    assert compute("max(k < 0: x[i + 5])", x) == [-INF, -INF]
    assert compute("x[5]", torch.zeros(0)) == []


def test_a_guarded_load_reads_nothing_and_is_unspecified():
    first, second = compute("x[i - 1 when i >= 1]", torch.tensor([4.0, 5.0]))
    assert math.isnan(first) and second == 4
    with pytest.raises(OutOfBoundsError, match="x is indexed by i - 1 = -1, in a dimension of size 2"):
        compute("x[i - 1]", torch.tensor([4.0, 5.0]))


def test_calls_views_and_symbols():
    program = read("""program
    symbol n in [2, inf] hint 4  symbol step in [1, inf] hint 1  symbol k in [1, inf] hint 1
    input x: f32[n] strides [step]  input k  input twice: opaque
    call [values: f32[k], order: opaque] =
        "aten.topk.default"(view(x, [n - 1], [step], step), k, largest=false)
    call both: f32[2 * k] = "aten.cat.default"([values, values])
    call again: opaque = twice(order)
    def total: f32[] { total[] = sum(i < 2 * k: both[i]) }
    return again, total, n * step, [none, "text", 1.5]""")
    x = torch.tensor([9.0, 0, 1, 9, 5, 9, 2, 9, 4])[2::2]
    again, total, size, rest = run_program(program, [x, 2, lambda t: t * 2])
    assert (again.tolist(), total.item(), size, rest) == ([2, 4], 12, 8, [None, "text", 1.5])


def test_a_kernel_scatters_in_place():
    kernel = read("""kernel
    extern ids: i64[4]  extern base: f32[3]
    def counts: f32[3] from base for i < 4 { counts[indirect(ids[i], 3)] = f32(i) combine add when i <= 2 }
    def first: i64[] { first[] = ids[0] }""")
    tensors = {"ids": torch.tensor([2, 0, 0, 1]), "counts": torch.ones(3), "first": torch.tensor(0)}
    run_kernel(kernel, tensors, {})
    assert (tensors["counts"].tolist(), tensors["first"].item()) == ([4, 1, 1], 2)


def test_tiles_with_scratch_and_a_ragged_edge():
    program = read("""tiles reverse_blocks
    symbol n in [1, inf] hint 8
    parameter x: f32[n]  parameter n  scratch held: f32[3]
    grid b < (n + 2) // 3 {
      let count = min(3, n - 3 * b)
      lane i < count width 3 vector
      prefetch x[3 * b + 100]
      store i { held[i] = x[3 * b + i] }
      for p < count { store { x[3 * b + p] = held[count - 1 - p] } }
    }""")
    x = torch.arange(7.0)
    run_tiles(program, [x[1:]], [5])
    assert x.tolist() == [0, 3, 2, 1, 5, 4, 6]
    with pytest.raises(OutOfBoundsError):
        run_tiles(program, [x[3:]], [5])
