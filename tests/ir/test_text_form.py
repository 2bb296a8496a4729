"""The printer and the parser, on examples."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, at_least, const, dense_tensor, load, reduce, where
from tilewright.ir.index import Axis, Symbol
from tilewright.ir.parser import ParseError, parse
from tilewright.ir.printer import to_text
from tilewright.ir.program import Definition, Kernel

FILES = Path(__file__).parent / "files"
SAMPLE = (FILES / "layer_norm.tile").read_text()
M, K = Axis("m", Symbol("s", 2, None, 8)), Axis("k", 384)
X = dense_tensor("x", DType.f32, [M.extent, 384])

PROGRAM = """\
tilewright 1 program
symbol n in [-inf, 9] hint 2
input x: f32[n, 2] strides [1, n]
input @"def": opaque
input n
origin "aten.sort" "a \\"b\\".py" 3 "x.sort()" "block.0"
call [v: f32[n], o: opaque] = "aten.sort.default"(view(x, [n], [1], n - 1), [-1, 2.5, none], @"in"=true)
call nothing: opaque = @"def"()
def y: f32[n, 2] strides [1, n] from x for i < n, i'2 < 2 {
  y[i // 2, i'2] = -0.0 - v[i] combine max when i >= i'2 + 1
}
def z: bf16[n] for i < n {
  z[i] = bf16(cumprod(i: bitcast_f32(~i32(i64(i))) * nan))
}
update x = y
return z, o, 2 * n, "text"
"""

TILES = """\
tilewright 1 tiles @"my kernel"
symbol n in [1, inf] hint 64
parameter x: f32[n]
parameter n
scratch held: f32[16]
grid b < (n + 15) // 16 {
  lane i < min(16, n - 16 * b) width 16 vector
  var acc: f32[i]
  acc = f32(-inf)
  for p < 4 unroll 2 {
    prefetch x[16 * p]
    lane k < 2 width 2
    acc = dot(k: x[k], x[i + k], acc)
    if p >= 1 {
      var top: f32[]
      top = fold_max(i: acc, f32(0.0))
    }
  }
  store i {
    held[i] = acc
    x[0] = acc combine add atomic when acc < 1e-08
  }
}
"""


def kernel(value):
    return Kernel((Definition(dense_tensor("y", value.dtype, X.shape), (M, K), (M, K), value),))


@pytest.mark.parametrize("text", [PROGRAM, TILES], ids=["program", "tiles"])
def test_text_survives_a_round_trip(text):
    assert to_text(parse(text), origins=True) == text


def test_origins_are_no_part_of_the_key():
    assert "origin" not in to_text(parse(PROGRAM))


def test_fragments():
    x = load(X, [M, K])
    assert to_text(reduce("sum", [K], (x + 0.1) * x)) == "sum(k < 384: (x[m, k] + 0.1) * x[m, k])"
    assert to_text(where(at_least(3, K), x, -math.inf)) == "where(k <= 3, x[m, k], -inf)"
    assert (to_text(3 - 2 * (K // 5)), to_text(7)) == ("3 - 2 * (k // 5)", "7")


@pytest.mark.parametrize("dtype", DType, ids=repr)
def test_constants_are_exact(dtype):
    numbers = [0, 1, dtype.lowest, dtype.highest]
    numbers += [-0.0, math.nan, 0.1, 1 / 3, 1e-45, 5e-324, 65504, 3.4028235e38] if dtype.is_float else []
    for number in numbers:
        item = kernel(const(number, dtype))
        assert parse(to_text(item)) == item


@pytest.mark.parametrize("uses", [1, 2], ids=["chain", "diamonds"])
def test_text_is_linear_in_the_nodes(uses):
    value = x = load(X, [M, K])
    for _ in range(1500):
        value = Apply("sub", (x if uses == 1 else value, value), DType.f32)
    text = to_text(kernel(value))
    assert len(text) < 40 * 1500
    assert parse(text) == kernel(value)


def test_text_is_the_same_in_every_process():
    code = "import sys; from tilewright.ir import parser, printer\n"
    code += "print(printer.to_text(parser.parse(sys.stdin.read())), end='')"
    text = (FILES / "convolution.tile").read_text()
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output(
            [sys.executable, "-c", code], input=text, text=True, env=environment
        )
        assert printed == to_text(parse(text))


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + SAMPLE,
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace(" ", "\t"),
        SAMPLE.encode("utf-16"),
        "\n# café\n\n" + SAMPLE.rstrip(),
    ],
    ids=["bom", "windows", "cr", "tabs", "utf-16", "comment first"],
)
def test_files_as_editors_save_them(saved):
    assert parse(saved) == parse(SAMPLE)


def test_an_error_shows_line_column_and_caret():
    with pytest.raises(ParseError) as caught:
        parse("tilewright 1 kernel\r\ndef y: f32[] {\r\n\ty[] = f32(1) + z[]\r\n}")
    assert (
        str(caught.value) == "line 3, column 17: z is not defined\n   y[] = f32(1) + z[]\n" + " " * 18 + "^"
    )


@pytest.mark.parametrize(
    ("old", "new", "problem", "line"),
    [
        ("tilewright 1", "tilewright 2 ???", "reads version 1 of the format", 1),
        ("tilewright 1", "PK", "a .tile file starts with", 1),
        ("bf16", "float", "float is not a type", 3),
        ("input bias", "input weight: i8[]\ninput bias", "weight is already defined", 5),
        ("* weight[n]", "* * weight[n]", "expected an expression, not '*'", 10),
        ("* weight[n]", "* weight[m, n]", "weight takes 1 indices, not 2", 10),
        ("* weight[n]", "* x[m, n]", "mul mixes the types f32 and bf16", 10),
        ("* weight[n]", "* n", "an index is not a value", 10),
        ("* weight[n]", "* f32(u8(300))", "300 is not a value of type u8", 10),
        ("bias[n]", "bias[n // 0]", "divisor of an index must be positive", 10),
        ("bias[n]", "bias[bias[0]]", "expected an index", 10),
        ("sqrt", "rsqrt", "there is no function rsqrt", 10),
        ("1e-5", "1e-5;", "unexpected character ';'", 10),
        ("}\nreturn y", "", "not the end of the file", 10),
    ],
)
def test_errors(old, new, problem, line):
    with pytest.raises(ParseError) as caught:
        parse(SAMPLE.replace(old, new))
    assert problem in caught.value.problem and caught.value.line == line


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("let a = " + "(" * 1_000_000, "nested more than 100 deep"),
        ("let a = " + "-" * 1_000_000, "nested more than 100 deep"),
        (" " * 20_000_000, "longer than"),
        ("let a = " + "9" * 100_000, "number is too large"),
        ("let a = 9 " + "let a = a * a " * 99, "index is too large"),
        ("symbol s in [0, 9] hint 1 let a = s + 1 " + "let a = a * a " * 99, "index is too large"),
        ("def y: f32[] for i < i { y[] = 0.0 }", "nested too deeply"),
    ],
    ids=["brackets", "signs", "size", "digits", "powers", "polynomials", "cycle"],
)
def test_absurd_input_is_refused(body, problem):
    with pytest.raises(ParseError, match=problem):
        parse(f"tilewright 1 kernel {body}")


def test_binary_input_is_refused():
    with pytest.raises(ParseError, match="not UTF-8"):
        parse(b"tilewright 1 \x80\x02")
