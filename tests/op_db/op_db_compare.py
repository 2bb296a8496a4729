"""Checks one entry of `op_db` against eager."""

import random
import warnings

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tilewright.capture.aot import trace
from tilewright.capture.errors import UnsupportedOpError
from tilewright.ir.evaluator import run_program
from tilewright.ir.verifier import verify

TOLERANCES = {  # (rtol, atol); any other type must match exactly
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
    torch.complex128: (1e-7, 1e-7),
    torch.complex64: (1e-4, 1e-5),
}
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


class Backend:
    def __init__(self, strict, evaluator):
        self.strict, self.evaluator = strict, evaluator
        self.graphs = 0

    def __call__(self, module, inputs):
        self.graphs += 1
        if self.evaluator:
            return trace(module, inputs, self.evaluated).run
        return torch._dynamo.lookup_backend("tilewright")(module, inputs, options={"strict": self.strict})

    def evaluated(self, graph):
        captured = graph.lower(self.strict)
        verify(captured.program)
        return lambda args: run_program(captured.program, [*args, *captured.constants])


def describe(error):
    error = getattr(error, "inner_exception", error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def copied(x):
    """With the same strides and offset, in storage of its own."""
    if x.layout is not torch.strided or x.is_conj() or x.is_neg():
        return x.detach().clone().requires_grad_(x.requires_grad)
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


class Case:
    """One sample, as a function of its tensors."""

    def __init__(self, op, sample):
        leaves, spec = tree_flatten(
            (sample.input, sample.args, sample.kwargs), lambda x: type(x) is torch.Size
        )
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.tensors = [leaves[i] for i in places]
        self.function = lambda first, args, kwargs: call(first, *args, **kwargs)
        call = op.op

        def arguments(tensors):
            given = dict(zip(places, tensors, strict=True))
            return tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], spec)

        self.arguments = arguments

    def run(self, function, prepare=copied):
        """The results and the arguments afterwards, and the gradients."""
        tensors = list(map(prepare, self.tensors))
        torch.manual_seed(0)
        results = tree_leaves(function(*self.arguments(tensors)))
        roots = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
        sources = [x for x in tensors if x.requires_grad]
        gradients = []
        if roots and sources:
            generator = torch.Generator().manual_seed(1)
            seeds = [torch.randn(x.shape, generator=generator).to(x) for x in roots]
            gradients = torch.autograd.grad(roots, sources, seeds, materialize_grads=True)
        return [*results, *tensors], list(gradients)

    def run_exactly(self):
        """Eager's answer in float64."""

        def widened(x):
            wide = x.detach().double() if x.is_floating_point() else x.detach().clone()
            return wide.requires_grad_(x.requires_grad)

        return tree_leaves(self.run(self.function, widened))


def layout(x):
    strided = x.layout is torch.strided and x.numel()
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] if strided else []


def is_as_accurate(got, want, exact):
    """Whether the result is about as near to the float64 answer as eager's, which rounds in other places."""
    finite = want.isfinite() & exact.isfinite()
    if not torch.allclose(got[~finite], want[~finite], equal_nan=True):
        return False
    ours, eagers = ((x.double() - exact)[finite].norm() for x in (got, want))
    return bool(ours <= 2 * eagers + torch.finfo(want.dtype).eps * exact[finite].norm())


def compare(case, got, want, values):
    laid_out = len(want[0])  # autograd promises no layout for gradients
    got, want = [*got[0], *got[1]], [*want[0], *want[1]]
    assert len(got) == len(want), f"{len(got)} results, but eager has {len(want)}"
    for position, (ours, eagers) in enumerate(zip(got, want, strict=True)):
        if not isinstance(eagers, torch.Tensor):
            assert ours == eagers or (ours != ours and eagers != eagers), f"{ours}, but eager has {eagers}"
            continue
        facts = [(x.dtype, tuple(x.shape), layout(x) if position < laid_out else []) for x in (ours, eagers)]
        assert facts[0] == facts[1], f"result {position} is {facts[0]}, but eager's is {facts[1]}"
        rtol, atol = TOLERANCES.get(eagers.dtype, (0, 0))
        try:
            if values:
                torch.testing.assert_close(ours, eagers, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError:
            if not (
                eagers.is_floating_point() and is_as_accurate(ours, eagers, case.run_exactly()[position])
            ):
                raise


def run_compiled(case, backend, dynamic):
    torch._dynamo.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome = case.run(
            torch.compile(case.function, backend=backend, fullgraph=backend.strict, dynamic=dynamic)
        )
    faults = [str(warning.message) for warning in caught if "compiler fault" in str(warning.message)]
    assert not faults, faults[0]
    return outcome


def check_sample(op, case, dynamic, evaluator):
    """Why the sample is not native, or None. Raises if it is wrong."""
    try:
        want = case.run(case.function)
    except Exception as error:
        try:
            run_compiled(case, Backend(False, evaluator), dynamic)
        except AssertionError:
            if not isinstance(error, AssertionError):
                raise
            return None
        except Exception:
            return None
        raise AssertionError(f"only eager raised {describe(error)}") from None
    backend = Backend(True, evaluator)
    try:
        got = run_compiled(case, backend, dynamic)
        reason = None if backend.graphs else "Dynamo hands over no graph"
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, UnsupportedOpError):
            reason = f"`{cause.origin.op}` runs in ATen"
        elif backend.graphs and not isinstance(cause, torch._dynamo.exc.Unsupported):
            raise
        else:
            reason = "Dynamo breaks the graph"
        got = run_compiled(case, Backend(False, evaluator), dynamic)
    compare(case, got, want, values=op.name not in UNINITIALISED and not draws_dropout(op, case))
    return reason


def draws_dropout(op, case):
    """Dropout keeps eager's distribution, but not its stream of numbers."""
    _, args, kwargs = case.arguments(case.tensors)
    rate = kwargs.get("dropout_p", kwargs.get("p", 0.5) if op.name == "nn.functional.dropout" else 0)
    if op.name == "nn.functional.multi_head_attention_forward":
        rate = args[9]
    return 0 < rate < 1 and kwargs.get("training", True)


def check_op(
    op,
    dtype,
    samples=None,
    seed=0,
    dynamic=False,
    gradients=False,
    evaluator=False,
    device="cpu",
    before_sample=lambda: None,
):
    """A status, and the reason for it."""
    # Each run is seeded here, and the database's own seeding would hide an op from Dynamo.
    common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    torch.manual_seed(seed)
    differentiable = gradients and op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    groups = [list(op.sample_inputs(device, dtype, requires_grad=differentiable))]
    # On a GPU, a bad input may end in an assertion that fails all later work of the process.
    if op.error_inputs_func and dtype is torch.float32 and device == "cpu":
        # Dynamo turns `out=` into a copy before any backend sees it.
        inputs = (error.sample_input for error in op.error_inputs("cpu"))
        groups.append([sample for sample in inputs if "out" not in sample.kwargs])
    reason = None if groups[0] else "it has no samples"
    for kind, group in zip(("sample", "error input"), groups, strict=False):
        numbers = random.Random(seed).sample(range(len(group)), min(samples or len(group), len(group)))
        for number in sorted(numbers):
            before_sample()
            try:
                found = check_sample(op, Case(op, group[number]), dynamic, evaluator)
                reason = found if found and kind == "sample" else reason
            except Exception as error:
                return "failing", f"{kind} {number}: {describe(error)}"
    return ("fallback", reason) if reason else ("native", "")
