"""The index simplifier against Python's integers."""

import math

from ir_fuzzing import AXES, EMPTY, OPERATORS, SIGNED, SIZES, A, B, build, fuzz, random_formula

from tilewright.ir import index
from tilewright.ir.index import Axis, Binary, Div, Max, Min, Mod, Polynomial
from tilewright.ir.node import substitute

PLAIN = OPERATORS | {"min": min, "max": max}
SIGNS = {Div: "//", Mod: "%", Min: "min", Max: "max"}


def value(item, point):
    """Of a formula or an index, with no help from the simplifier."""
    if isinstance(item, tuple):
        return PLAIN[item[0]](value(item[1], point), value(item[2], point))
    if isinstance(item, Binary):
        return value((SIGNS[type(item)], item.left, item.right), point)
    if isinstance(item, Polynomial):
        return sum(factor * math.prod(value(atom, point) for atom in term) for term, factor in item.terms)
    return point.get(item, item)


def points(random, axes=AXES):
    for _ in range(12):
        point = {A: random.choice([1, 1, 2, 3, 5, 16]), B: random.randint(2, 6)}
        point |= {EMPTY: random.choice([0, 1, 7]), SIGNED: random.randint(-20, 20)}
        for axis in axes:
            last = value(axis.extent, point) - 1
            point[axis] = random.choice([0, last, random.randint(0, last)])
        yield point


@fuzz(1000)
def test_operators_and_what_is_proved(random):
    formula = random_formula(random, random.randint(1, 4))
    simple = build(formula)
    low, high = index.bounds(simple)
    least, most = index.extreme(simple, upper=False), index.extreme(simple, upper=True)
    size = random.choice(SIZES)
    for point in points(random):
        want = value(formula, point)
        assert value(simple, point) == index.evaluate(simple, point) == want
        assert low <= want <= high
        assert least is None or value(least, point) <= want
        assert most is None or value(most, point) >= want
        assert want >= 0 or not index.nonnegative(simple)
        assert want < 0 or not index.nonnegative(-1 - simple)
        assert 0 <= want < value(size, point) or not index.within(simple, size)


@fuzz(300)
def test_reshapes(random):
    sizes = [random.choice(SIZES) for _ in range(random.randint(1, 4))]
    axes = [Axis(f"d{dim}", size) for dim, size in enumerate(sizes)]
    position = index.offset(axes, index.contiguous_strides(sizes))
    random.shuffle(sizes)
    cut = random.randrange(len(sizes))
    shape = [*sizes[:cut], index.product(sizes[cut : cut + 2]), *sizes[cut + 2 :]]
    strides = [random.choice([0, *SIZES]) for _ in shape] if cut % 2 else index.contiguous_strides(shape)
    indices = index.unflatten(position, shape)
    address = index.offset(indices, strides)
    for point in points(random, axes):
        rest, want = value(position, point), 0
        for part, size, stride in reversed(list(zip(indices, shape, strides, strict=True))):
            rest, digit = divmod(rest, value(size, point))
            assert value(part, point) == digit
            want += digit * value(stride, point)
        assert value(address, point) == want


@fuzz(400)
def test_substitution(random):
    formula, axis = random_formula(random, 3), random.choice(AXES)
    replacement = ("%", random_formula(random, 2), axis.extent)
    result = substitute(build(formula), {axis: build(replacement)})
    for point in points(random):
        assert value(result, point) == value(formula, point | {axis: value(replacement, point)})


@fuzz(300)
def test_strides(random):
    formula, axis = random_formula(random, 3), random.choice(AXES)
    stride = index.stride_of(build(formula), axis)
    for point in points(random) if stride is not None else ():
        assert value(formula, point) == value(formula, point | {axis: 0}) + value(stride, point) * point[axis]
