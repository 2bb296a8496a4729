"""Branches, loops, scans and recurrent layers: their bodies compile, through both emitters and in bundles."""

import pytest
import torch
from against_eager import check as check_with_gradients
from against_eager import no_fallback
from support import Compiled, check, relative_error
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.map import map as map_slices
from torch._higher_order_ops.scan import scan
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright
from tilewright.capture.lower import lower
from tilewright.driver.compile import compile_program
from tilewright.driver.context import CompileContext
from tilewright.driver.engines import engine_for
from tilewright.ir.evaluator import run_program
from tilewright.ir.parser import parse
from tilewright.ir.printer import to_text
from tilewright.ir.program import Call
from tilewright.ir.verifier import verify

pytestmark = no_fallback
TARGETS = pytest.mark.parametrize("target", ["cpu", "interpreter"])


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda y: (y @ w).cos(), lambda y: y * w[0], (x.tanh(),)).exp()


def loop(x, w):
    def step(i, y):
        return i + 1, (y @ w).tanh().t().contiguous().t() * torch.cond(i > 0, torch.sin, torch.cos, (y,))

    return torch.while_loop(lambda i, y: i < 3, step, (torch.tensor(0), x.t().contiguous().t()))[1] + 1


def no_steps(x, w):
    (y,) = torch.while_loop(lambda y: y.sum() > 1e9, lambda y: (y * 2,), (x,))
    return y * w[0]


def coupled(x, w):
    def step(h, row):
        h = (w @ h + row).tanh()
        return h, h.sum()

    return scan(step, x[0].clone(), x)


def rotation(x, w):
    def step(state, row):
        real, imaginary = state
        return (real * row.cos() - imaginary * row.sin(), real * row.sin() + imaginary * row.cos()), real + 1

    return scan(step, (w[0].clone(), w[1].clone()), x)


def swap(x, w):
    return scan(
        lambda pair, row: ((pair[1].flip(0), pair[0] + row), pair[0] * 2), (w[0].clone(), w[1].clone()), x
    )


def counted(x, w):
    """Its counter is a Python integer."""
    _, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, (y @ w).sin()), (0, x))
    return y + 1


def average(x, w):
    def step(h, row):
        h = w[0].sigmoid() * h + (w @ row).tanh()
        return h, (h * row).sum()

    return scan(step, w[1].clone(), x)


def decay(x, w):
    return scan(lambda h, pair: (h * pair[0].sigmoid() + pair[1], h.sin()), w[0].clone(), (x, x @ w))


def cascade(x, w):
    """Along the last dimension and backwards, with a state that feeds another."""

    def step(state, column):
        first, second = state
        return (torch.maximum(first * 0.9, column), (second + first).sin()), first * second

    return scan(step, (x[:, 0].clone(), x[:, 1].clone()), x, dim=1, reverse=True)


def each_row(x, w):
    return map_slices(lambda row, w: (w * row).softmax(0)[1], x, w)


IN_KERNELS = [average, decay, cascade]
FLOWS = [branch, loop, no_steps, counted, coupled, rotation, swap, each_row, *IN_KERNELS]


def operands(rows=5):
    return torch.randn(rows, 19), torch.randn(19, 19) / 4


def calls_of(compiled):
    return [x for plan, _ in compiled.graphs for x in plan.steps if isinstance(x, Call)]


@TARGETS
@pytest.mark.parametrize("function", FLOWS)
def test_bodies_compile(function, target):
    compiled = check(function, *operands(), target=target)
    assert not any(isinstance(x.target, str) for x in calls_of(compiled))
    assert (len(compiled.graphs) == 1 and not calls_of(compiled)) == (function in IN_KERNELS)


@pytest.mark.parametrize("function", [branch, coupled, decay])
def test_gradients(function):
    check_with_gradients(function, tuple(x.requires_grad_() for x in operands()), fullgraph=True)


@pytest.mark.parametrize("function", [coupled, average])
def test_one_compile_serves_every_length(function):
    compiled, (_, w) = Compiled(function, dynamic=True), operands()
    counts = []
    for length in (70, 131):
        x = torch.randn(length, 19)
        for got, want in zip(compiled(x, w), function(x.double(), w.double()), strict=True):
            assert relative_error(got, want) < 1e-5
        counts.append(len(compiled.graphs))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.bool])
@TARGETS
def test_a_state_keeps_its_type(dtype, target):
    def function(x):
        return scan(lambda h, row: (h * row + row, h.clone()), x[0].clone(), x)

    x = (3 * torch.rand(6, 21)).to(torch.int8 if dtype is torch.bool else dtype).to(dtype)
    torch.testing.assert_close(Compiled(function, target=target)(x), function(x), rtol=0, atol=0)


def affine(a, b, next_a, next_b):
    return a * next_a, b * next_a + next_b


def complex_product(a, b, next_a, next_b):
    return a * next_a - b * next_b, a * next_b + b * next_a


@TARGETS
@pytest.mark.parametrize("combine", [affine, complex_product])
def test_associative_scan(combine, target):
    """Only a GPU's tensors reach this op through `associative_scan`."""

    def function(a, b):
        return associative_scan_op(combine, [a, b], ())

    a, b = torch.rand(2, 9, 3, 7)
    captured = lower(make_fx(function, tracing_mode="fake")(a, b), strict=False)
    assert any(isinstance(x, Call) for x in captured.program.steps) == (combine is complex_product)
    context = CompileContext(engine_for(a.device, target))
    got = compile_program(captured.program, context, captured.constants)([a, b])
    torch.testing.assert_close(got, list(function(a, b)))


def test_a_recurrence_as_text():
    program = parse("""tilewright 1 program
input x: f32[4]
def y: f32[4] for t < 4 { y[t] = recurrence(t: 0.5 * previous_f32(t) + x[t]) }
return y
""")
    verify(program)
    assert to_text(parse(to_text(program))) == to_text(program)
    assert run_program(program, [torch.tensor([8.0, 0, 2, 1])])[0].tolist() == [8, 4, 4, 3]


class WithWeights(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(operands()[1])

    def forward(self, x):
        return self.function(x, self.w)


@pytest.mark.parametrize("function", [branch, loop, counted, coupled, average])
@torch.no_grad()
def test_bundles_hold_bodies(function, tmp_path):
    model = WithWeights(function)
    tilewright.compile(model, torch.randn(5, 19), dynamic={"x": {0: "rows"}}).save(tmp_path / "model.tw")
    bundle = tilewright.load(tmp_path / "model.tw")
    for x in (torch.rand(5, 19), -torch.rand(12, 19), torch.rand(1, 19)):
        torch.testing.assert_close(bundle(x), model(x))


@torch.no_grad()
def test_a_body_freezes_its_weights_and_sees_them_change():
    model, x = WithWeights(branch), torch.rand(5, 19)
    compiled = Compiled(model, freeze=True)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))
        model.w.mul_(0.5)
    assert any(plan.prepare for plan, _ in compiled.graphs[1:])


@torch.no_grad()
def test_explain_shows_the_kernels_of_bodies():
    report = tilewright.explain(coupled, *operands())
    assert not report.fallbacks and any("tanh" in str(kernel.ops) for kernel in report.kernels)


@torch.no_grad()
def test_a_search_covers_bodies():
    x, w = torch.randn(6, 1100), torch.randn(1100, 1100) / 33
    check(coupled, x, w, tune="search", budget=3, tolerance=1e-5)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@torch.no_grad()
def test_a_recurrent_bundle_takes_any_length(kind):
    model = kind(3, 20, 2, bidirectional=True, batch_first=True).eval()
    bundle = tilewright.compile(model, torch.randn(2, 4, 3), dynamic={"input": {0: "batch", 1: "length"}})
    for x in (torch.randn(1, 1, 3), torch.randn(3, 50, 3)):
        torch.testing.assert_close(bundle(x), model(x))
