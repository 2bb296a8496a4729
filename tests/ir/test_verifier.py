import dataclasses

import pytest

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Apply, Const, Load, Reduce, dense_tensor, load
from tilewright.ir.index import Axis
from tilewright.ir.parser import parse
from tilewright.ir.program import Definition, Kernel, Origin, Program
from tilewright.ir.verifier import VerificationError, verify

X, Y = dense_tensor("x", DType.f32, [4]), dense_tensor("y", DType.f32, [4])
AXIS = Axis("i", 4)
ELEMENT = load(X, [AXIS])
HALF = Apply("cast", (ELEMENT,), DType.bf16)

PROGRAM = "program symbol n in [1, 9] hint 2 input x: f32[4] "
TILES = "tiles t symbol n in [1, 9] hint 2 parameter x: f32[4] "
TILES += "grid { lane i < 4 width 4 var a: f32[i] var s: f32[] "


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (Apply("add", (ELEMENT,), DType.f32), "add takes 2 operands, not 1"),
        (Apply("add", (ELEMENT, TRUE), DType.f32), "add mixes the types f32 and bool"),
        (Apply("exp", (HALF,), DType.bf16), "exp does not accept bf16"),
        (Apply("lt", (ELEMENT, ELEMENT), DType.f32), "lt gives bool, not f32"),
        (Apply("bitcast", (HALF,), DType.f32), "the bits of bf16 can't be read as f32"),
        (Apply("gelu", (ELEMENT,), DType.f32), "gelu is not an op"),
        (Const(0.1, DType.f32), "0.1 is not a value of type f32"),
        (Load(X, (AXIS, 0), TRUE), "x takes 1 indices, not 2"),
        (Reduce("argmax", (AXIS,), (ELEMENT,)), "argmax takes 2 operands, not 1"),
        (HALF, "y holds f32, not bf16"),
        (load(X, [Axis("k", 4)]), "the axis k is not bound"),
        (load(Y, [AXIS]), "y is used before it is defined"),
    ],
)
def test_an_error_shows_its_step(value, problem):
    step = Definition(Y, (AXIS,), (AXIS,), value, origins=(Origin("aten.relu", "model.py", 12),))
    with pytest.raises(VerificationError) as caught:
        verify(Program((X,), (step,), (Y,)))
    assert str(caught.value).startswith(f"{problem}, in step 0:\n")
    assert '"model.py" 12' in str(caught.value) and "y[i] = " in str(caught.value)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (PROGRAM + "def x: f32[4] for i < 4 { x[i] = 0.0 } return", "x is defined twice"),
        (PROGRAM + "def y: f32[n] for i < n { y[i] = 0.0 } return", "the symbol n has no value"),
        (
            PROGRAM + "def y: f32[4] for i < 4 { y[i] = cumsum(i: x[i]) + 1.0 } return",
            "a scan must be the whole",
        ),
        (PROGRAM + "def y: f32[5] from x { y[0] = 0.0 } return", "the base x has another type or shape"),
        (PROGRAM + "def y: f32[] { y[] = 0.0 } update x = y return", "y has another type, shape or strides"),
        (PROGRAM + "extern z: opaque return z", "z is used before it is defined, in the outputs"),
        (
            "kernel def y: f32[2] for i < 2 { y[i] = 0.0 } def z: f32[2] for i < 2 { z[i] = y[1 - i] }",
            "y is read too early",
        ),
        ("kernel def y: f32[] { y[] = 0.0 } def z: f32[2] for i < 2 { z[i] = 0.0 }", "lacks the axis i"),
        (TILES + "a = a + 1.0 }", "a is used before it is assigned"),
        (TILES + "for p < 2 { a = 0.0 } store i { x[i] = a } }", "a is used before it is assigned"),
        (TILES + "s = fold_add(i: x[i], 0.0) * 2.0 }", "a fold or a dot must be the whole value"),
        (TILES + "s = x[i] }", "the axis i is not bound"),
        (TILES + "if x[i] > 0.0 { s = 0.0 } }", "the axis i is not bound"),
        (TILES + "for p < n { s = 0.0 } }", "the symbol n has no value"),
        (TILES + "s = sum(k < 4: x[k]) }", "a tile program has folds"),
        (TILES + "s = i32(1) }", "s holds f32, not i32"),
    ],
)
def test_rules_beyond_types(text, problem):
    item = parse(f"tilewright 1 {text}")
    with pytest.raises(VerificationError, match=problem):
        verify(item)


def test_a_long_chain_does_not_recurse():
    value = ELEMENT
    for _ in range(10_000):
        value = Apply("sin", (value,), DType.f32)
    step = Definition(Y, (AXIS,), (AXIS,), value)
    verify(Kernel((step,)))
    with pytest.raises(VerificationError, match="the axis i is not bound"):
        verify(Kernel((dataclasses.replace(step, axes=()),)))
