"""What the fuzzers share. For a long run with fresh seeds, set TILEWRIGHT_FUZZ to a number of examples."""

import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tilewright.ir.index import Axis, Symbol, maximum, minimum

_EXAMPLES = int(os.environ.get("TILEWRIGHT_FUZZ", 0))


def fuzz(examples):
    """Calls a test with a `random.Random`."""
    chosen = settings(
        max_examples=_EXAMPLES or examples,
        derandomize=not _EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: chosen(given(st.randoms(use_true_random=True))(test))


A, B = Symbol("a", 1, None, 8), Symbol("b", 2, 6, 4)
EMPTY, SIGNED = Symbol("e", 0, None, 3), Symbol("s", None, None, 0)
SIZES = [1, 2, 3, 4, 6, 8, 12, A, B, A * B, 2 * A, 4 * B, A + 1, B - 1, (A + 1) // 2, A * A, minimum(A, 4)]
AXES = [Axis(name, extent) for name, extent in zip("ijklmn", (4, 3, A, B, 2 * A, EMPTY + 1), strict=True)]

OPERATORS = {
    "+": lambda x, y: x + y,
    "-": lambda x, y: x - y,
    "*": lambda x, y: x * y,
    "//": lambda x, y: x // y,
    "%": lambda x, y: x % y,
    "min": minimum,
    "max": maximum,
}


def random_formula(random, depth, leaves=(*AXES, A, B, EMPTY, SIGNED)):
    """A tree of (operator, left, right), with indices as leaves."""
    if depth == 0 or random.random() < 0.15:
        return random.choice(leaves) if random.random() < 0.8 else random.randint(-9, 9)
    operator = random.choice([*OPERATORS, "+", "+", "*", "//", "%"])
    left, right = (random_formula(random, depth - 1, leaves) for _ in range(2))
    if operator in ("//", "%"):
        right = random.choice(SIZES) if random.random() < 0.9 else ("max", right, 1)
    elif operator == "*" and random.random() < 0.8:
        right = random.choice(SIZES)
    return (operator, left, right)


def build(formula):
    if not isinstance(formula, tuple):
        return formula
    return OPERATORS[formula[0]](build(formula[1]), build(formula[2]))
