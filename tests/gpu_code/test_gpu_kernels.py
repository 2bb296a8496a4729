"""Each kind of kernel against eager, from the model down to Triton. The interpreter checks every address."""

import ast
import math

import pytest
import torch
import torch.nn.functional as F
from gpu_kernels import KERNELS
from support import Compiled, relative_error, with_byte_dots
from torch.utils._pytree import tree_leaves

from tilewright.ir.verifier import verify
from tilewright.passes.debug import overrides
from tilewright.passes.target.machine import gpu_machine
from tilewright.triton import engine


def check(function, inputs, device, **options):
    """At least as near to float64 as eager is, give or take a rounding."""
    wide = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    compiled = Compiled(function, target="interpreter" if device == "cpu" else None, **options)
    results = compiled(*(x.to(device) for x in inputs))
    for got, eager, want in zip(*map(tree_leaves, (results, function(*inputs), wide)), strict=True):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        rounding = torch.finfo(got.dtype).eps if got.is_floating_point() else 0
        assert relative_error(got.cpu(), want) <= relative_error(eager, want) + rounding * (
            4 if got.itemsize > 2 else 0.5
        )
    return compiled


@pytest.mark.parametrize("kind", KERNELS)
def test_kernel_matches_eager(device, kind):
    function, inputs = KERNELS[kind]
    ((plan, engine),) = check(function, inputs(), device).graphs
    for launch in plan.launches:
        for part in launch.parts:
            verify(part.program)
        assert "ieee" not in engine.source(launch) or kind.startswith("float32")
        assert unread_names(engine.source(launch)) == set()


def unread_names(source):
    """Functions, parameters and variables that nothing reads, other than the kernel and the counters of loops."""
    tree = ast.parse(source)
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]

    def read(root):
        return {x.id for x in ast.walk(root) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)}

    unread = {function.name for function in functions[:-1]} - read(tree)
    for function in functions:
        targets = (node.targets[0] for node in ast.walk(function) if isinstance(node, ast.Assign))
        written = {x.id for x in targets if isinstance(x, ast.Name)} | {x.arg for x in function.args.args}
        unread |= written - read(function) - {"task"}
    return unread


@pytest.mark.parametrize(
    ("kind", "knobs"),
    [
        ("matmul", {"block_m": 16, "block_n": 64, "block_k": 64, "group": 4}),
        ("matmul", {"block_m": 64, "block_n": 64, "block_k": 32, "split": 4}),
        ("causal attention", {"block_m": 128, "block_k1": 32}),
        ("causal attention", {"block_m": 64, "block_k1": 32, "split": 2}),
        ("sliding window", {"block_m": 64, "block_k1": 32}),
        ("finite mask", {"block_m": 128, "block_k1": 32}),
        ("boolean mask tensor", {"block_k1": 32, "split": 1}),
        ("additive mask tensor", {"block_k1": 32, "split": 2}),
        ("decoding", {"block_k1": 32, "split": 4}),
        ("layer norm", {"block_m": 4, "block_n": 128}),
    ],
    ids=str,
)
def test_other_schedules_match_eager(device, kind, knobs):
    function, inputs = KERNELS[kind]
    with overrides(schedule=knobs):
        compiled = check(function, inputs(), device)
    assert knobs.items() <= compiled.parts[0].schedule.items()


def test_symbolic_sizes_get_narrow_indices_and_one_graph(device):
    function, options = KERNELS["causal attention"][0], {"target": "interpreter"} if device == "cpu" else {}
    compiled = Compiled(function, dynamic=True, **options)
    for length in (200, 131):
        qkv = torch.randn(3, 1, 2, length, 32).bfloat16()
        for x in (inputs := [x.to(device, copy=True) for x in qkv]):
            torch._dynamo.mark_static(x, 3)
        assert relative_error(compiled(*inputs).cpu(), function(*qkv.double())) < 2**-8
    ((plan, engine),) = compiled.graphs
    launcher = engine.launcher(plan.launches[0])
    assert "int64" not in launcher.source and "int64" in launcher.general.source


def test_float32_results_keep_float32_weights(device):
    inputs = KERNELS["grouped queries"][1]()[1:] * 2
    check(lambda q, k, v, _: F.scaled_dot_product_attention(q.float(), k.float(), v.float()), inputs, device)


def test_a_nan_and_large_scores_reach_the_result_as_in_eager(device, stand_in):
    stand_in("hip:gfx942")
    function, inputs = KERNELS["causal attention"]
    q, k, v = inputs()
    q[0, 0, 200, 3] = math.nan
    compiled = Compiled(function, **({"target": "interpreter"} if device == "cpu" else {}))
    got, want = (
        compiled(*(x.to(device) for x in (q * 64, k * 64, v))),
        function(q.double() * 64, k.double() * 64, v.double()),
    )
    assert got.isnan().any(-1).flatten().nonzero().tolist() == [[200]]
    torch.testing.assert_close(got[:, :, 201:].cpu().double(), want[:, :, 201:], atol=0.02, rtol=0.01)


@pytest.fixture
def stand_in(monkeypatch):
    """Makes the interpreter run the source of another GPU."""
    return lambda target: monkeypatch.setattr(engine, "GPU", gpu_machine(target))


def linear(columns=70, depth=200, dtype=torch.bfloat16):
    return torch.nn.Linear(depth, columns, dtype=dtype).requires_grad_(False)


@pytest.mark.parametrize(
    ("weights", "activations", "rows", "target", "sign"),
    [
        ("int4g32", None, 19, "cuda:90", "tl.interleave"),
        ("int4g32", None, 1, "cuda:80", "tl.dot"),
        ("int4g32", None, 19, "hip:gfx942", "tl.dot"),
        ("int3g64sym", None, 19, "cuda:90", "tl.interleave"),
        ("int8", None, 19, "cuda:90", "tl.dot"),
        ("nf4", None, 19, "cuda:90", "tl.dot"),
        ("nvfp4", None, 19, "cuda:90", "tl.dot"),
        ("mxfp4", None, 19, "cuda:100", "tl.dot_scaled"),
        ("mxfp8", None, 1, "cuda:90", "tl.dot_scaled"),
        ("int4g32", "int8", 19, "cuda:80", "out_dtype=tl.int32"),
        ("int8sym", "int8", 19, "cuda:90", "out_dtype=tl.int32"),
        ("int8", "int8", 19, "hip:gfx942", "out_dtype=tl.int32"),
        ("e4m3", "fp8", 19, "cuda:89", "tl.float8e4nv"),
        ("int4g64", "fp8", 19, "cuda:90", "tl.float8e4nv"),
        ("e4m3", "fp8", 19, "cuda:80", "tl.bfloat16"),
        ("mxfp4", "fp8", 19, "cuda:100", '"e4m3"'),
    ],
)
def test_narrow_formats_give_what_the_cpu_does(
    device, stand_in, monkeypatch, weights, activations, rows, target, sign
):
    """The CPU decodes the same codes in float32, with none of the GPU's tricks."""
    stand_in(target)
    layer, x = linear(), torch.randn(rows, 200).bfloat16()
    oracle = "cpu" if device == "cpu" else "interpreter"  # a GPU's machine may lack llvmlite
    if oracle == "cpu":
        with_byte_dots(monkeypatch, 4)  # so that it rounds activations as a GPU does
    want = Compiled(layer, weights=weights, activations=activations, target=oracle)(x)
    options = {"target": "interpreter"} if device == "cpu" else {}
    compiled = Compiled(layer.to(device), weights=weights, activations=activations, **options)
    assert relative_error(compiled(x.to(device)).cpu(), want) < 2**-8
    if device == "cpu":
        ((plan, engine),) = compiled.graphs
        assert sign in engine.source(plan.launches[-1])


def test_activations_in_groups_of_96_meet_as_integers(stand_in):
    stand_in("cuda:90")
    layer, x = linear(depth=192), torch.randn(19, 192).bfloat16()
    compiled = Compiled(layer, weights="int8sym", activations="int8", target="interpreter")
    assert relative_error(compiled(x), layer(x)) < 0.02
    ((plan, engine),) = compiled.graphs
    assert "out_dtype=tl.int32" in engine.source(plan.launches[-1])


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("op", [torch.index_add, torch.index_copy])
def test_a_deterministic_scatter_takes_its_indices_in_order(device, deterministic, op):
    inputs = torch.randn(3, 20), torch.tensor([2, 0, 2, 2, 1, 0] * 3), torch.randn(18, 20)
    compiled = Compiled(
        lambda x, index, rows: op(x, 0, index, rows),
        target="interpreter" if device == "cpu" else None,
        strict=device == "cpu",  # on a GPU, ATen adds floats
    )
    got = compiled(*(x.to(device) for x in inputs))
    assert torch.equal(got, op(inputs[0].to(device), 0, *(x.to(device) for x in inputs[1:])))
    ((plan, engine),) = compiled.graphs
    assert not any("atomic" in engine.source(launch) for launch in plan.launches)
