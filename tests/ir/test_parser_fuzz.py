"""Random kernels survive a round trip, and damaged files get a clear error."""

import contextlib
import math
import re
from pathlib import Path

from ir_fuzzing import AXES, build, fuzz, random_formula
from test_text_form import PROGRAM, TILES

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Apply, Indirect, Load, Reduce, at_least, const, dense_tensor, index_value
from tilewright.ir.index import Axis
from tilewright.ir.ops import FOLDS, OPS
from tilewright.ir.parser import ParseError, parse
from tilewright.ir.printer import to_text
from tilewright.ir.program import Definition, Kernel, Program
from tilewright.ir.verifier import VerificationError, verify

NAMES = ["x", "i", "a", "t0", "t1", "sum", "f32", "let", "inf", "x'2", "", "a b", '"\\\n', "é#", "@", "view"]
TYPES = [DType.f32, DType.f64, DType.bf16, DType.i64, DType.u8, DType.bool]
SAMPLES = [PROGRAM, TILES, *(path.read_text() for path in sorted(Path(__file__).parent.glob("files/*.tile")))]
TOKENS = [re.findall(r'"(?:\\.|[^"])*"|#.*\n|[\w.]+|[<>=/]+|\s+|.', sample) for sample in SAMPLES]


class Values:
    """Makes well-typed values that share subexpressions, with no folding."""

    def __init__(self, random):
        self.random, self.made = random, {dtype: [] for dtype in TYPES}
        self.axes = [*AXES, *(Axis(random.choice(NAMES), size) for size in (5, 7))]

    def index(self, depth):
        leaves = [*self.axes, Indirect(self.value(DType.i64, depth - 1), 9)] if depth > 0 else self.axes
        return build(random_formula(self.random, self.random.randint(0, 3), leaves))

    def value(self, dtype, depth):
        if not self.made[dtype] or self.random.random() < 0.8:
            self.made[dtype].append(self.fresh(dtype, depth))
            return self.made[dtype][-1]
        return self.random.choice(self.made[dtype])

    def fresh(self, dtype, depth):
        random = self.random
        kind = random.choice(
            ["constant", "load", *(["load", "op", "op", "op", "reduce", "index"] * (depth > 0))]
        )
        if kind == "load":
            guard = self.value(DType.bool, depth - 1) if depth > 0 else TRUE
            return Load(dense_tensor(random.choice(NAMES), dtype, [9]), (self.index(depth),), guard)
        if kind == "index" and dtype in (DType.i64, DType.bool):
            return index_value(self.index(depth)) if dtype is DType.i64 else at_least(self.index(depth), 0)
        if kind == "reduce" and not dtype.is_half:
            name = random.choice([name for name, op in FOLDS.items() if dtype in OPS[op].accepts])
            return Reduce(name, tuple(random.sample(self.axes, 2)), (self.value(dtype, depth - 1),))
        if kind == "op":
            fitting = [n for n, op in OPS.items() if dtype in op.accepts and op.cost < 50 and n != "bitcast"]
            name = random.choice([n for n in fitting if dtype is DType.bool or not OPS[n].compares])
            types = [DType.f32 if OPS[name].compares else dtype] * OPS[name].arity
            special = {"where": [DType.bool, dtype, dtype], "cast": [random.choice(TYPES)]}
            types = (special | {"after": [dtype, random.choice(TYPES)]}).get(name, types)
            return Apply(name, tuple(self.value(each, depth - 1) for each in types), dtype)
        numbers = [-0.0, math.nan, -math.inf, random.gauss(0, 1e-3)] if dtype.is_float else [-1, 0, 2**63]
        return const(random.choice(numbers), dtype)

    def definition(self, number):
        value = self.value(self.random.choice(TYPES), 4)
        tensor = dense_tensor(self.random.choice(NAMES), value.dtype, [10 + number])
        return Definition(tensor, tuple(self.axes), (self.index(1),), value)


@fuzz(100)
def test_round_trip(random):
    values = Values(random)
    steps = tuple(map(values.definition, range(3)))
    for item in (Kernel(steps), Program(steps[0].reads, steps, (steps[-1].tensor,))):
        assert parse(to_text(item)) == item


@fuzz(1000)
def test_damaged_files(random):
    tokens = list(random.choice(TOKENS))
    words = [place for place, token in enumerate(tokens) if token.strip()][2:]
    for place in random.sample(words, random.choice([1, 1, 2])):
        # A word in place of a word mostly gets past the grammar, to the checks behind it.
        similar = [token for token in tokens if token[:1].isalnum() == tokens[place][:1].isalnum()]
        tokens[place] = random.choice([*similar, *similar, *random.choice(TOKENS), "-1", "0", "[]", '"s"'])
    with contextlib.suppress(ParseError, VerificationError):
        item = parse("".join(tokens))
        verify(item)
        assert to_text(parse(to_text(item))) == to_text(item)
