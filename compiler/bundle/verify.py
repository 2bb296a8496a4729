"""Runs each build of a bundle against eager, or against the reference evaluator, before anyone relies on it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.bundle.bundle import Bundle
from tilewright.bundle.export import place_of
from tilewright.bundle.format.graph import read_graph
from tilewright.bundle.function import CPU
from tilewright.bundle.loader import Entry, Placement, planning_engine
from tilewright.bundle.samples import Judged
from tilewright.bundle.signature import InputError
from tilewright.bundle.writer import BundleWriter
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Tensor
from tilewright.ir.index import evaluate
from tilewright.ir.program import Call
from tilewright.models.exported import first_line
from tilewright.models.model import Model, ModelError
from tilewright.passes.analysis.loop_nest import loop_nest_of
from tilewright.passes.analysis.work import flops
from tilewright.passes.kernel.canonicalise import KernelCall
from tilewright.passes.schedule.precision import MATRIX_PRODUCT
from tilewright.passes.target.machine import Machine
from tilewright.quant.coded import codes_of
from tilewright.quant.outliers import RoundedOperands
from tilewright.report import Loss
from tilewright.report.loss import loss_between
from tilewright.runtime.engine import Engine, device_target
from tilewright.support.compare import EXACT, ROUNDED_ACTIVATIONS, TF32, TOLERANCES, errors_between
from tilewright.support.progress import doing
from tilewright.support.pytrees import map_tensors
from tilewright.support.targets import is_cpu

NOISE_FACTOR, ROUNDING_FACTOR = 10, 2
MOST_INTERPRETED_FLOPS = 1e8
_NOT_RUN = (
    "the machine code for {} was not run, since this CPU lacks its instructions."
    " Its kernels and weights were checked as code for this CPU"
)

Sizes = dict[str, int]


class CheckError(RuntimeError):
    """The compiled model does not give the reference's answer."""


@dataclass
class Check:
    target: str
    against: str
    tolerance: float
    error: float | None = None  # the largest; None if nothing could be run
    sizes: list[Sizes] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    loss: Loss | None = None  # where weights are quantised


@torch.no_grad()
def check_build(writer: BundleWriter, model: Model, build: Entry, judged: Judged | None = None) -> Check:
    """Checks a build, or raises `CheckError`. A size of 1 at which it is wrong is taken out of the signature."""
    target = build["target"]
    engine = planning_engine(target)
    devices = (engine.device, *(x.device for x in model.tensors.values()))
    gpu = next((planning_engine(device_target(x)).machine for x in devices if x.type == "cuda"), None)
    checker = _Checker(writer, model, build, gpu)
    if not engine.runs_here:
        placement = Placement(writer.contents, build, CPU, planning_engine("cpu"))
    else:
        placement = Placement(writer.contents, build, engine.device, None if is_cpu(target) else engine)
    with checker.replaced(writer.dequantised[target]), torch.random.fork_rng(devices=[]):
        checker.try_sizes(placement)
        if not engine.runs_here:
            gap = _NOT_RUN.format(target) if is_cpu(target) else _without_a_gpu(checker, placement, engine)
            checker.check.unchecked.append(gap)
        elif is_cpu(target):
            checker.try_each_plan()
    if build["formats"] or checker.rounds_cache:
        with torch.random.fork_rng(devices=[]):
            checker.check.loss = checker.loss(placement, judged)
    return checker.check


def _without_a_gpu(checker: _Checker, on_host: Placement, engine: Engine) -> str:
    from tilewright.triton.engine import TritonEngine

    assert isinstance(engine, TritonEngine)
    target = on_host.build["target"]
    launches = [
        x
        for graph in (*on_host.graphs, *on_host.functions.values())
        for x in graph.plan(graph.ranges.first, engine).launches
    ]
    for launch in launches:
        engine.compile(launch)
    done = "Its kernels and weights were checked as CPU code; the model is too large for Triton's interpreter"
    if sum(flops(part.kernel) for launch in launches for part in launch.parts) <= MOST_INTERPRETED_FLOPS:
        interpreter = TritonEngine(CPU, target, interpret=True)
        checker.compare(Placement(on_host.contents, on_host.build, CPU, interpreter), checker.check.sizes[0])
        done = "It was checked in Triton's interpreter"
    return f"the Triton code compiles for {target}, but was not run or timed on such a GPU, as none is here. {done}"


def _may_use_tf32(step: KernelCall | Call, gpu: Machine) -> bool:
    """Whether a step holds a float32 convolution or matmul whose own flag in torch allows TF32."""
    ops = [origin.op for origin in step.origins]
    convolves, multiplies = any("convolution" in op for op in ops), any(map(MATRIX_PRODUCT.match, ops))
    if isinstance(step, KernelCall) and not convolves:
        multiplies = multiplies or bool(loop_nest_of(step.kernel).contractions)
    reads = (step if isinstance(step, Call) else step.kernel).reads
    is_allowed = (convolves and gpu.cudnn_tf32) or (multiplies and gpu.cublas_tf32)
    return is_allowed and any(x.dtype is DType.f32 for x in reads)


class _Checker:
    """Compares one build with its reference. `gpu` is the one that either of them runs on, if any."""

    def __init__(self, writer: BundleWriter, model: Model, build: Entry, gpu: Machine | None) -> None:
        self.writer, self.model, self.build = writer, model, build
        traced = writer.traced
        self.weights = {name: x for name, x in zip(traced.names, traced.constants, strict=True) if name}
        tensors = (*traced.program.inputs, *(x for step in traced.program.steps for x in step.writes))
        dtypes = {x.dtype for x in tensors if isinstance(x, Tensor)}
        tolerance = max((TOLERANCES.get(dtype, EXACT).model for dtype in dtypes), default=0)
        if gpu:
            graph = read_graph(writer.contents.files, build["graphs"][-1]["ir"], gpu.most_operands)[0]
            tolerance = max(tolerance, TF32.model * any(_may_use_tf32(x, gpu) for x in graph.steps))
        against = "the reference evaluator" if model.program else "eager"
        against += " on the dequantised weights" * bool(build["formats"])
        rounded = (ROUNDED_ACTIVATIONS.get(row["activations"], 0) for row in build["formats"])
        self.rounds_to_int8 = any(row["activations"] == "int8" for row in build["formats"])
        # A difference in the last bit can change a code in the cache.
        self.rounds_cache = bool(model.step and getattr(model.step.module, "format", None))
        against += ", with its cache rounded alike" * self.rounds_cache
        tolerance = max(tolerance, ROUNDED_ACTIVATIONS["int8"] * self.rounds_cache)
        self.check = Check(build["target"], against, max([tolerance, *rounded]))
        self._references: dict[str, tuple[Model, Any]] = {}

    def try_sizes(self, placement: Placement) -> None:
        """Compares at the example's sizes, at other ones, and at 1, which tracing did not cover."""
        signature = self.writer.traced.signature
        symbols = signature.symbols
        example = {x: symbols[x].hint for x in symbols if self.model.remake or x in self.model.sizes}
        self.compare(placement, example)

        def is_allowed(sizes: Sizes) -> bool:
            return not signature.objection({x: sizes.get(name, x.hint) for name, x in symbols.items()})

        other = dict(example)
        for number, (name, size) in enumerate(example.items()):
            candidates = (3 + 4 * number, size // 2 + 1, size // 2, size + 1, 2 * size)
            allowed = (n for n in candidates if n not in (1, size) and is_allowed(other | {name: n}))
            other[name] = next(allowed, size)
        trials = [other, *(other | {name: 1} for name in example), dict.fromkeys(example, 1)]
        for sizes in filter(is_allowed, trials):
            if sizes in self.check.sizes:
                continue
            try:
                self.compare(placement, sizes)
            except (InputError, ModelError):  # the bundle or the model refuses them
                continue
            except (RuntimeError, IndexError):
                if self.model.program or sizes is other:
                    raise
                self._refuse([name for name, size in sizes.items() if size == 1])

    def _refuse(self, ones: list[str]) -> None:
        self.writer.contents.manifest["signature"]["conditions"].append([[["+", x, -1], "!="] for x in ones])
        self.check.unchecked.append(
            f"the bundle refuses {' and '.join(f'{name} = 1' for name in ones)}, where the graph does not give"
            " the model's answer. Compile it with that size fixed"
        )

    def try_each_plan(self) -> None:
        """Compares with each stored plan. Any plan is right at any size, so small inputs serve for all."""
        graphs, functions, sizes = self.build["graphs"], self.build["functions"], self.check.sizes[:2][-1]

        def distinct(graph: Entry) -> list[Any]:
            return list({plan[1]: plan for plan in graph["plans"]}.values())

        def with_plan(graph: Entry, number: int) -> Entry:
            return {**graph, "plans": distinct(graph)[: number + 1][-1:]}

        for number in range(max(len(distinct(x)) for x in (*graphs, *functions.values())) if sizes else 0):
            only = {
                "graphs": [with_plan(x, number) for x in graphs],
                "functions": {name: with_plan(x, number) for name, x in functions.items()},
            }
            self.compare(Placement(self.writer.contents, {**self.build, **only}, CPU), sizes)

    def compare(self, placement: Placement, sizes: Sizes) -> None:
        doing(", ".join(f"{name} = {size}" for name, size in sizes.items()) or "the example")
        model, want = self._reference(sizes)
        errors, check = errors_between(self._ours(placement, model), want), self.check
        if max(errors.values(), default=0) > check.tolerance and self.rounds_to_int8:
            errors = self._beyond_rounding(errors, model, want)
        if max(errors.values(), default=0) > check.tolerance:
            errors = self._beyond_noise(errors, model, want)
        if wrong := [path for path, error in errors.items() if not error <= check.tolerance]:
            place = "".join(f", with {name} = {size}" for name, size in sizes.items())
            raise CheckError(
                f"the code for {check.target} is wrong, so nothing was written: {wrong[0]} has a relative error of"
                f" {errors[wrong[0]]:.2g} against {check.against}{place}; the limit is {check.tolerance:g}"
            )
        if errors:
            check.error = max(*errors.values(), check.error or 0.0)
        if sizes not in check.sizes:
            check.sizes.append(sizes)

    def loss(self, placement: Placement, judged: Judged | None) -> Loss:
        """Against the model with its own weights: on a sample if the bundle takes it, and else on the example."""
        model, inputs = judged or (self.model, "the example inputs")
        try:
            return loss_between(self._ours(placement, model), self._eager(model), inputs)
        except InputError:
            if not judged:
                raise
            return self.loss(placement, None)

    def _ours(self, placement: Placement, model: Model) -> Any:
        bundle = Bundle(self.writer.contents)
        bundle.placements[placement.device] = placement
        state = map(placement.weight, self.writer.contents.manifest["state"])
        return self._call(
            _in_steps(bundle, model) if bundle.has_cache else bundle, model, state, placement.device
        )

    def _reference(self, sizes: Sizes) -> tuple[Model, Any]:
        if repr(sizes) not in self._references:
            model = self.model.resized(sizes if self.model.remake else self._dims_at(sizes))
            try:
                self._references[repr(sizes)] = model, self._expected(model)
            except Exception as error:
                problem = f"{model.name} fails in {self.check.against}{place_of(error)}: {first_line(error)}"
                raise ModelError(problem) from error
        return self._references[repr(sizes)]

    def _dims_at(self, sizes: Sizes) -> Sizes:
        """The dynamic sizes of the model's example. Tracing may have found that one follows from another."""
        if self.model.step:
            return sizes
        signature = self.writer.traced.signature
        values = {symbol: sizes.get(name, symbol.hint) for name, symbol in signature.symbols.items()}
        dims = ((x, self.model.dims.get(x.name, {})) for x in signature.inputs)
        return {name: evaluate(x.shape[dim], values) for x, names in dims for dim, name in names.items()}

    def _expected(self, model: Model, seed: int = 0) -> Any:
        """What the model gives in eager, as a step on a rounded cache if the bundle has one."""
        if not (self.rounds_cache and model.step):
            return self._eager(model, seed)
        bundle, step = Bundle(self.writer.contents), model.step.module

        def run(leaves: Any, function: str | None = None) -> list[Any]:
            ids, mask, positions, *cache = leaves
            pairs = zip(cache, bundle.signature.inputs[3:], strict=True)
            cut = [
                x[: mask.shape[1]] if own.shape[0] is bundle.signature.symbols["total"] else x
                for x, own in pairs
            ]
            return [step(ids, mask, positions, cut)]

        bundle.run = run  # type: ignore[method-assign]
        return self._eager(dataclasses.replace(model, module=_in_steps(bundle, model)), seed)

    def _eager(self, model: Model, seed: int = 0) -> Any:
        with model.running():
            return self._call(model.module, model, map(self.weights.get, self.writer.traced.state), seed=seed)

    def _call(
        self,
        function: Callable[..., Any],
        model: Model,
        state: Iterable[Any],
        device: torch.device | None = None,
        seed: int = 0,
    ) -> Any:
        """All that a call leaves behind: its result, and the inputs and the state that it writes."""
        traced = self.writer.traced
        args, kwargs = map_tensors(model.example(), lambda x: x.to(device))
        torch.manual_seed(seed)
        with contextlib.ExitStack() as restore:
            for tensor in state:
                restore.callback(tensor.copy_, tensor.clone())
            result = function(*args, **kwargs)
            if model.step:
                logits, mask = result["logits"].cpu(), model.arguments.get("attention_mask")
                is_causal = mask is not None and not model.step.functions
                is_real = mask.cpu().bool() if is_causal else torch.ones(logits.shape[:2], dtype=torch.bool)  # type: ignore[union-attr]
                last = result.get("last", logits)[:, -1].cpu()[is_real[:, -1]]
                # One row alone would be noisier than the whole, where activations are rounded.
                return {"logits": logits[is_real], "logits_to_keep=1": torch.cat([logits[is_real], last])}
            given = zip(traced.signature.inputs, traced.signature.leaves(args, kwargs), strict=True)
            written = {f"the input {x.name}": leaf for x, leaf in given if x.is_written}
            left = {"the result": result, **written}
            return map_tensors(left, torch.clone if traced.state else lambda x: x)

    def _beyond_noise(self, errors: dict[str, float], model: Model, want: Any) -> dict[str, float]:
        """Leaves out the errors that the reference itself has after another seed and a change in the last bit."""

        def nudged(x: torch.Tensor) -> torch.Tensor:
            if not x.is_floating_point():
                return x
            return x * (1 + torch.finfo(x.dtype).eps * torch.randint_like(x, -1, 2))

        with self.replaced({name: nudged(x) for name, x in self.weights.items() if not codes_of(x)}):
            shaken = dataclasses.replace(model, arguments=map_tensors(model.arguments, nudged))
            noise = errors_between(self._expected(shaken, seed=1), want)
        reason = "which is random or ill-conditioned there: it moves by {:.2g} with another seed"
        reason += " and the inputs' last bits"
        return self._beyond(errors, noise, NOISE_FACTOR, reason)

    def _beyond_rounding(self, errors: dict[str, float], model: Model, want: Any) -> dict[str, float]:
        """Leaves out the errors that the reference itself has with int8 activations."""
        with torch.inference_mode(False), torch.no_grad(), RoundedOperands():
            noise = errors_between(self._expected(model), want)
        reason = "which itself moves by {:.2g} with int8 activations. Calibration may cut that"
        return self._beyond(errors, noise, ROUNDING_FACTOR, reason)

    def _beyond(
        self, errors: dict[str, float], noise: dict[str, float], factor: int, reason: str
    ) -> dict[str, float]:
        """The errors that some noise does not explain. The others are noted, with the reason."""
        kept = {}
        for path, error in errors.items():
            if not self.check.tolerance < error <= factor * noise[path] < float("inf"):
                kept[path] = error
            elif not any(note.startswith(f"{path} differs") for note in self.check.unchecked):
                self.check.unchecked.append(
                    f"{path} differs by {error:.2g} from {self.check.against}, {reason.format(noise[path])}"
                )
        return kept

    @contextlib.contextmanager
    def replaced(self, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Makes the model compute with other weights inside the block."""
        with contextlib.ExitStack() as restore:
            for name, value in values.items():
                restore.callback(setattr, self.weights[name], "data", self.weights[name].data)
                self.weights[name].data = value
            yield


def _in_steps(bundle: Bundle, model: Model) -> Callable[..., Any]:
    """A function that gives a bundle a prompt, one token and two more, and joins their logits."""
    name = "input_ids" if bundle.is_causal else "decoder_input_ids"

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs: dict[str, Any] = dict(zip(model.arguments, args, strict=False)) | kwargs | {"use_cache": True}
        ids, mask = inputs[name], inputs.get("attention_mask") if bundle.is_causal else None
        length, cache, logits = ids.shape[1], None, []
        ends = [length - 3, length - 2, length] if length > 4 else [length]
        for start, end in zip([0, *ends], ends, strict=False):
            own = {name: ids[:, start:end]} | ({} if mask is None else {"attention_mask": mask[:, :end]})
            part, cache, *_ = bundle(**inputs | own, past_key_values=cache).to_tuple()
            logits.append(part)
        last = {"last": bundle(**inputs, logits_to_keep=1).logits} if "last" in bundle.functions else {}
        return {"logits": torch.cat(logits, 1), **last}

    return run
