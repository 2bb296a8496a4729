"""Whole programs through `torch.compile`: torch's features, errors, dynamic shapes, training and faults."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_close, check, check_built, compiled, no_fallback, record_plans, run_scripts
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import tilewright
from tilewright.faults import CompilerFault, FallbackWarning
from tilewright.ir.index import hint
from tilewright.ir.parser import parse
from tilewright.ir.program import Call, Program

pytestmark = no_fallback


@pytest.fixture
def plans(monkeypatch):
    return record_plans(monkeypatch)


def fused_ops(plans):
    parts = (part for plan in plans for launch in plan.launches for part in launch.parts)
    return {origin.op.split(".")[1] for part in parts for origin in part.origins}


def aten_calls(plans):
    steps = (step for plan in plans for step in plan.steps)
    return {step.target for step in steps if isinstance(step, Call) and isinstance(step.target, str)}


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def assert_close_in_bfloat16(results, expected):
    for got, want in zip(results, expected, strict=True):
        assert got.dtype == want.dtype
        assert (got - want).float().norm() / want.float().norm() < torch.finfo(torch.bfloat16).eps


# What stays in torch


def test_graph_breaks():
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        y = y.add_(1).tanh() * x
        return y.cos() if y.sum() > 0 else y.exp()

    check(function, (torch.rand(4, 9),), (-torch.rand(4, 9),), (leaf(4, 9),))
    report = tilewright.explain(function, torch.rand(4, 9))
    assert (report.graphs, report.fallbacks) == (3, ())


@pytest.mark.parametrize("noise", [torch.ones_like, torch.rand_like])
def test_activation_checkpointing(plans, noise):
    def function(x, w):
        return checkpoint(lambda x: (x @ w * noise(x)).tanh() @ w, x, use_reentrant=False).sin()

    check(function, (leaf(6, 8), leaf(8, 8)), fullgraph=True, strict=True)
    assert all("tanh" in fused_ops([plan]) for plan in plans)
    assert len(plans) == 2


@torch.library.custom_op("tilewright_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: 3 * ctx.saved_tensors[0] ** 2 * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("tilewright_tests::add_into", mutates_args=("total",))
def add_into(total: torch.Tensor, x: torch.Tensor) -> None:
    total.numpy()[...] += x.numpy()


def test_a_custom_op(plans):
    check(lambda x: cube(x.t().sin()).cos(), (torch.randn(5, 7),), (leaf(5, 7),), fullgraph=True)
    assert {"sin", "cos"} <= fused_ops(plans)
    assert aten_calls(plans) == {"tilewright_tests.cube.default"}


def test_a_custom_op_that_mutates():
    def function(total, x):
        before, scratch = total * 2, x.cos()
        add_into(total[1:], x[1:].sin())
        add_into(scratch, total)
        return before + total, scratch + 1

    check(function, (torch.randn(5, 7), torch.randn(5, 7)), fullgraph=True)


def test_a_tensor_subclass(plans):
    def function(x, w):
        return (x @ w).relu().sum(0)

    x, w = TwoTensor(torch.randn(5, 8), torch.randn(5, 8)), torch.randn(8, 3)
    got, want = compiled(function, fullgraph=True, strict=True)(x, w), function(x, w)
    assert type(got) is TwoTensor
    assert_close(got.a, want.a)
    assert_close(got.b, want.b)
    assert "mm" in fused_ops(plans)


BETWEEN_KERNELS = {
    "complex": lambda x: (torch.complex(x, x.flip(0)).conj() * (1 + 2j)).imag,
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x) * x[:, :5]),
    "sort": lambda x: x.t().sort(descending=True).values + x.t().argsort(),
    "topk": lambda x: x.gather(1, x.topk(3).indices),
    "solve": lambda x: torch.linalg.solve(x @ x.t() + torch.eye(6), x),
}


@pytest.mark.parametrize("name", BETWEEN_KERNELS)
def test_aten_between_kernels(plans, name):
    middle = BETWEEN_KERNELS[name]
    check(lambda x: middle(x.tanh()).sin(), (torch.randn(6, 8),), (leaf(6, 8),), fullgraph=True)
    assert {"tanh", "sin"} <= fused_ops(plans)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_shapes_that_depend_on_data(plans, fullgraph):
    def function(x):
        kept = x[x.tanh() > 0.5]
        count = (x > 0).sum().item()
        return kept.exp(), kept.sum() + x.sin(), x.nonzero() * 2, x.new_ones(count) + count

    check(function, (torch.randn(40),), (torch.zeros(40),), (torch.ones(40),), fullgraph=fullgraph)
    assert {"tanh", "sin"} <= fused_ops(plans)


@pytest.mark.parametrize("gradients", [False, True])
def test_autocast(gradients):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16), nn.LayerNorm(16))
    x, run = torch.randn(24, 32), compiled(model, strict=True)

    def results(function):
        with torch.set_grad_enabled(gradients), torch.autocast("cpu", torch.bfloat16):
            y = function(x)
        return [y, *(torch.autograd.grad(y, model[0].weight, x[:, :16].to(y)) if gradients else ())]

    assert_close_in_bfloat16(results(run), results(model))


RANDOM = {
    "two equal draws": lambda x: x + torch.rand_like(x) - torch.rand_like(x),
    "normal": lambda x: x * torch.randn(x.shape) + torch.empty_like(x).normal_(1, 2),
    "integers": lambda x: x[torch.randperm(20)] + torch.randint(9, x.shape),
    "bernoulli": lambda x: x * torch.bernoulli(x.detach().sigmoid()),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_ops_draw_what_eager_draws_even_under_strict(name):
    check(RANDOM[name], (torch.randn(20, 30),), (leaf(20, 30),), strict=True)


def test_dropout_in_training_obeys_the_seed_and_masks_the_gradient():
    run, x = compiled(lambda x: F.dropout(x, 0.25), strict=True), torch.ones(20_000, requires_grad=True)
    torch.manual_seed(3)
    first, second = run(x), run(x)
    torch.manual_seed(3)
    assert torch.equal(run(x), first)
    assert not torch.equal(second, first)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.015)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_strict_still_refuses_an_op_with_no_lowering():
    with pytest.raises(BackendCompilerFailed, match=r"aten\.sort.* can't be compiled"):
        compiled(lambda x: torch.rand_like(x).sort(), strict=True)(torch.ones(5))


DISTRIBUTED = """
import copy, os, sys, warnings, torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
import tilewright
from tilewright.faults import FallbackWarning

warnings.simplefilter("error", FallbackWarning)
rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 300))
twin, batches = copy.deepcopy(model), torch.randn(3, 2, 8, 16)
# The last layer fills a bucket, so Dynamo splits the graph between the layers.
shared = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
run = torch.compile(shared, backend="tilewright", options={"strict": True})
for batch in batches:
    run(batch[rank]).square().mean().backward()
    twin(batch).square().mean().backward()
    for got, want in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(got.grad, want.grad)
    for owner in (model, twin):
        torch.optim.SGD(owner.parameters(), lr=0.1).step()
        owner.zero_grad()

def summed(x):
    y = x.sin()
    total = y.clone()
    dist.all_reduce(total)
    return (all_reduce(y, "sum", dist.group.WORLD) + total).cos() + y

pair = batches[0]
got = torch.compile(summed, backend="tilewright", fullgraph=True)(pair[rank])
torch.testing.assert_close(got, (2 * pair.sin().sum(0)).cos() + pair[rank].sin())
assert len(tilewright.explain(summed, pair[rank]).kernels) >= 2
dist.destroy_process_group()
"""


def test_ddp_and_collectives_with_two_processes(tmp_path):
    run_scripts(DISTRIBUTED, *[(rank, tmp_path / "store") for rank in range(2)])


# Errors

INDEXING = {
    "index": lambda x, at: x[at] + 1,
    "index_select": lambda x, at: x.index_select(0, at).sum(),
    "gather": lambda x, at: x.gather(0, at[:, None]).exp(),
    "embedding into a product": lambda x, at: F.embedding(at, x) @ x.t(),
    "cross_entropy": lambda x, at: F.cross_entropy(x.t()[:3], at),
    "index_add": lambda x, at: x.index_add(0, at, x[:3]),
    "scatter": lambda x, at: x.scatter(0, at[:, None], 2.0),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises(name):
    calls = [(torch.randn(6, 20), torch.tensor([1, at, 0])) for at in (5, 6, -7, 1 << 32, -(1 << 62), 2)]
    check(INDEXING[name], *calls, raises=True, strict=True)


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_bad_scatter_leaves_its_target_unwritten(accumulate):
    run = compiled(lambda x, at, rows: x.index_put_((at,), rows, accumulate), strict=True)
    memory, rows = torch.zeros(12, 20), torch.ones(3, 20)
    with pytest.raises(IndexError):
        run(memory[3:9], torch.tensor([6, 7, -7]), rows)
    assert not memory.any()
    with pytest.raises(IndexError):
        run(memory[3:9], torch.tensor([2, 6, 4]), rows)
    # As in eager, the rows whose indices are good may have been written.
    assert set(memory.any(1).nonzero().flatten().tolist()) <= {5, 7}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(divide, dtype):
    a = torch.arange(1, 38).to(dtype)
    calls = [(a.flip(0), a.where(a != zero_at, 0)) for zero_at in (0, 1, 37, 0)]
    check(lambda a, b: divide(a, b).sum(), *calls, raises=True, strict=True)


MISMATCHED = {
    "slice_scatter": lambda x, y: x.slice_scatter(y, 0, 0, 3),
    "select_scatter": lambda x, y: x[:3].select_scatter(y[:, 0], 1, 0),
    "index_put": lambda x, y: x.index_put((torch.arange(3),), y),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MISMATCHED)
def test_a_shape_mismatch_raises_eagers_error(name, dynamic):
    function, x, bad = MISMATCHED[name], torch.randn(6, 5), torch.randn(2, 5)
    with pytest.raises(RuntimeError) as expected:
        function(x, bad)
    run, good = compiled(function, dynamic=dynamic), torch.randn(3, 5)
    assert_close(run(x, good), function(x, good))
    with pytest.raises(expected.type) as raised:
        run(x, bad)
    assert (raised.type, str(raised.value)) == (expected.type, str(expected.value))


# Aliases

OVERLAPS = {
    "same": lambda x: (x, x),
    "shifted": lambda x: (x[1:], x[:-1]),
    "transposed": lambda x: (x, x.t()),
    "interleaved": lambda x: (x[::2], x[1::2]),
    "detached": lambda x: (x, x.detach()),
}


def update_then_read(a, b):
    before = b.sin()
    a.mul_(2).add_(before)
    return before + b, b.sum(0)


@pytest.mark.parametrize("name", OVERLAPS)
def test_inputs_that_overlap_while_one_is_mutated(name):
    check_built(lambda: (update_then_read, [OVERLAPS[name](torch.randn(20, 20)) for _ in range(2)]))


@pytest.mark.parametrize("gradients", [False, True])
def test_inputs_that_overlap_only_in_a_later_call(gradients):
    def function(weight, a, b):
        return update_then_read(a, b)[0] * weight

    def build():
        memory, weight = torch.randn(21, 20), torch.randn(20, requires_grad=gradients)
        apart = [torch.randn(20, 20) for _ in range(4)]
        return function, [(weight, *pair) for pair in (apart[:2], (memory[1:], memory[:-1]), apart[2:])]

    with pytest.warns(FallbackWarning, match="shares storage") as caught:
        check_built(build)
    assert sum(warning.category is FallbackWarning for warning in caught) == 1


def spectrum_before_update(x):
    pairs = torch.view_as_complex(x)
    before = pairs * 1j
    x.mul_(2)
    return before, pairs.abs(), pairs


def update_through_complex(x):
    before = x + 1
    torch.view_as_complex(x).mul_(1j)
    return before, x.sin()


def real_view_of_complex_view(x):
    old = torch.view_as_real(torch.view_as_complex(x)).flip(0)
    x.add_(1)
    return old * x


def bits_before_update(x):
    bits = x.view(torch.int16)
    before = bits.flip(0) + 1
    x.neg_()
    return before, bits + 1


@pytest.mark.parametrize(
    "function",
    [spectrum_before_update, update_through_complex, real_view_of_complex_view, bits_before_update],
)
def test_an_alias_that_only_torch_can_read(function):
    check(function, (torch.randn(19, 2),), fullgraph=True)


# Dynamic shapes


def encoder_layer():
    return nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo hands over no graph")
@pytest.mark.parametrize(("how", "graphs"), [("dynamic", 1), ("mark_dynamic", 1), ("automatic", 2)])
def test_one_graph_serves_every_batch_and_length(plans, how, graphs):
    model = encoder_layer().eval().requires_grad_(False)
    run = compiled(model, dynamic=how == "dynamic" or None, strict=True)
    for batch, length in [(3, 17), (5, 9), (2, 2), (2, 64), (7, 7), (4, 131)]:
        x = torch.randn(batch, length, 32)
        if how == "mark_dynamic":
            torch._dynamo.mark_dynamic(x, [0, 1])
        assert_close(run(x), model(x))
    assert len(plans) == graphs


# Training


def test_gradients_of_a_transformer_layer(plans):
    check(encoder_layer(), (leaf(2, 11, 32),), strict=True)
    assert len(plans) == 2


@pytest.mark.parametrize("need_weights", [False, True])
def test_gradients_of_masked_multi_head_attention(need_weights):
    class Masked(nn.MultiheadAttention):
        def forward(self, x, memory, padding):
            return super().forward(x, memory, memory, padding, need_weights)

    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    check(Masked(16, 2), (leaf(5, 2, 16), leaf(9, 2, 16), padding), strict=True)


def test_multi_head_attention_trains_under_autocast():
    model, x = nn.MultiheadAttention(16, 2), leaf(9, 2, 16)

    def results(attend):
        with torch.autocast("cpu", torch.bfloat16):
            y = attend(x, x, x, need_weights=False)[0]
        return y, *torch.autograd.grad(y.sum(), x)

    assert_close_in_bfloat16(results(compiled(model, strict=True)), results(model))


def test_gradients_with_dynamic_shapes(plans):
    check(encoder_layer(), (leaf(3, 11, 32),), (leaf(2, 19, 32),), dynamic=True, strict=True)
    assert len(plans) == 2


def test_gradients_and_statistics_of_a_conv_net():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)),
    )
    check(model, (leaf(4, 3, 12, 12),), (leaf(4, 3, 12, 12),))


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_adamw_step(plans, foreach):
    model = nn.Linear(20, 9)
    twin = copy.deepcopy(model)
    ours, eagers = (torch.optim.AdamW(m.parameters(), lr=0.01, foreach=foreach) for m in (model, twin))
    step = compiled(ours.step)
    for _ in range(4):
        for got, want in zip(model.parameters(), twin.parameters(), strict=True):
            got.grad = torch.randn_like(got)
            want.grad = got.grad.clone()
        step()
        eagers.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], eagers.state_dict()["state"])
    assert len(plans) == 1
    assert plans[0].launches
    assert not aten_calls(plans)


ATTENTION = {
    "sdpa": F.scaled_dot_product_attention,
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "by hand": lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_stores_no_scores_in_training(plans, name):
    tokens, attend = 1024, ATTENTION[name]
    check(lambda q, k, v: attend(q, k, v), [leaf(1, 2, tokens, 64) for _ in range(3)], strict=True)
    assert len(plans) == 2
    for plan in plans:
        operands = (x for launch in plan.launches for part in launch.parts for x in part.operands)
        assert max(hint(operand.memory.numel) for operand in operands) < tokens * tokens


# Faults in the compiler


def doomed(x):
    return (x.sin() * 3).sum(1)


@pytest.fixture(params=["driver.planning.apply_schedule", "cpu.engine.emit"])
def broken_pass(request, monkeypatch, tmp_path):
    def fail(*_):
        raise ZeroDivisionError("a planted bug")

    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("tilewright.cpu.engine._libraries", {})
    monkeypatch.setattr(f"tilewright.{request.param}", fail)


def assert_describes_the_fault(message):
    assert "ZeroDivisionError: a planted bug" in message
    assert re.search(r"the kernel for \w+ \(.*aten\.sum", message)
    assert re.search(rf"test_programs\.py\D+{doomed.__code__.co_firstlineno + 1}\b", message)
    saved = parse(Path(re.search(r"saved as (.+\.tile)", message)[1]).read_text())
    assert isinstance(saved, Program)
    assert [tensor.shape for tensor in saved.inputs] == [(4, 9)]


@pytest.mark.usefixtures("broken_pass")
def test_a_fault_warns_and_runs_in_eager():
    x = torch.randn(4, 9)
    with pytest.warns(FallbackWarning) as caught:
        assert_close(compiled(doomed)(x), doomed(x))
    assert_describes_the_fault(str(caught.pop(FallbackWarning).message))


@pytest.mark.usefixtures("broken_pass")
def test_after_a_fault_mutations_and_gradients_are_still_eagers():
    def function(x, count):
        count.add_(1)
        return F.scaled_dot_product_attention(x, x, x) * count

    with pytest.warns(FallbackWarning):
        check(function, (leaf(1, 2, 5, 8), torch.ones(8)), (torch.randn(1, 2, 5, 8), torch.ones(8)))


@pytest.mark.usefixtures("broken_pass")
def test_a_fault_raises_under_strict():
    with pytest.raises(BackendCompilerFailed) as raised:
        compiled(doomed, strict=True)(torch.randn(4, 9))
    assert isinstance(raised.value.inner_exception, CompilerFault)
    assert_describes_the_fault(str(raised.value.inner_exception))


def test_attention_that_needs_gradients_is_left_to_the_vendor_on_an_untimed_device(monkeypatch):
    monkeypatch.setattr("tilewright.backend.UNTIMED_DEVICES", ("cpu",))
    plans, x = record_plans(monkeypatch), torch.randn(1, 2, 8, 16, requires_grad=True)
    for library in (True, False):
        torch._dynamo.reset()
        check(lambda x: F.scaled_dot_product_attention(x, x, x).sin(), (x,), library=library)
    calls = [
        any("_scaled_dot_product" in str(getattr(step, "target", "")) for step in plan.steps)
        for plan in plans
    ]
    assert calls == [True, True, False, False]
