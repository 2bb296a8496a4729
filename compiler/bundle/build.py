"""From a model to a checked bundle."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses import FakeTensorMode

from tilewright.bundle.bundle import Bundle
from tilewright.bundle.export import Traced, trace_model
from tilewright.bundle.options import bundle_options, cache_format
from tilewright.bundle.samples import split_samples, with_example_from
from tilewright.bundle.strides import with_stride_symbols
from tilewright.bundle.verify import Check, check_build
from tilewright.bundle.writer import BundleWriter
from tilewright.models import open_model
from tilewright.models.exported import exported_model
from tilewright.models.hugging_face import adapted, is_pretrained, with_example
from tilewright.models.model import Model, ModelError, model_of, with_token_dims
from tilewright.models.python_file import as_arguments
from tilewright.models.samples import samples_of
from tilewright.options import OptionError, Options
from tilewright.runtime.engine import device_target
from tilewright.support.collector import collecting_seldom
from tilewright.support.forks import fork_safe_lock
from tilewright.support.targets import FAMILIES

Stage = Callable[[str], AbstractContextManager[None]]


class BundleWarning(UserWarning):
    """Says that a bundle does less than was asked, or that a part of it could not be checked."""


@dataclass(frozen=True)
class Built:
    """A bundle, with what it was made from and how it was checked."""

    bundle: Bundle
    model: Model
    traced: Traced
    checks: list[Check]
    notes: list[str]


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    calibration: Any = None,
    kv_cache: str | None = None,
    **options: Any,
) -> Bundle:
    """Compile a model for inference and check it. Call the result as you would the model, or `.save(path)` it.

    `model` is a module, a function, an `ExportedProgram`, or a file or ID that `tilewright compile` takes.
    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. `dynamic` names the
    dimensions that may vary, as in `{"x": {0: "batch"}}`. `target` may be a list. `calibration` is
    a list of sample inputs, or a file of text or tensors, to which the rounding of weights is fitted.
    With True, scales are searched with no data, as they are by default for a Hugging Face model. False turns that off.
    `kv_cache` is the format of a causal model's cache.
    """
    target = options.pop("target", None)
    targets = [target] if isinstance(target, str) or not isinstance(target, Sequence | None) else target or ()
    bundle_options(options, targets, is_quantised=isinstance(model, str | os.PathLike))
    # Tracing changes torch's global state, and so does Dynamo. Tracing and the check also swap the model's weights.
    with fork_safe_lock(compile_lock):
        if threading.current_thread() is not threading.main_thread():
            _keep_fake_device_guard()
        opened = _as_model(model, example_inputs, dynamic)
        parsed = bundle_options(options, targets, opened.is_quantised)
        built = build(opened, parsed, targets, calibration=calibration, kv_cache=kv_cache)
    for note in (*built.notes, *(gap for check in built.checks for gap in check.unchecked)):
        warnings.warn(note, BundleWarning, stacklevel=2)
    return built.bundle


@cache
def _keep_fake_device_guard() -> None:
    """Has torch make its stand-in for a missing GPU on a thread that never ends.

    torch 2.11 frees it with the first thread that traced, and the next trace then crashes.
    """
    if not torch.backends.cuda.is_built() or torch.cuda.is_available():
        return
    is_made = threading.Event()

    def keep() -> None:
        try:
            with FakeTensorMode():
                pass
        finally:
            is_made.set()
        threading.Event().wait()

    threading.Thread(target=keep, name="tilewright-device-guard", daemon=True).start()
    is_made.wait()


def _as_model(model: Any, example_inputs: Any, dynamic: Mapping[str, Mapping[int, str]] | None) -> Model:
    if isinstance(model, Model | torch.export.ExportedProgram | str | os.PathLike):
        if dynamic is not None:
            raise OptionError("`dynamic` is for a module or a function; this model states its own dimensions")
        if isinstance(model, torch.export.ExportedProgram):
            return exported_model(model, "model")
        return model if isinstance(model, Model) else open_model(model)
    if not callable(model):
        raise TypeError(f"compile takes a module, a function or a file, not {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)
    if example_inputs is None and dynamic is None and is_pretrained(model):
        return adapted(with_example(model, type(model).__name__))
    found = model_of(model, *as_arguments(example_inputs))
    found = with_token_dims(found) if dynamic is None else found.with_dims(dynamic)
    return adapted(found) if is_pretrained(found.module) else found


@collecting_seldom()
def build(
    model: Model,
    options: Options,
    targets: Sequence[str] = (),
    stage: Stage = lambda _: contextlib.nullcontext(),
    overrides: AbstractContextManager[None] | None = None,
    all_ranges: bool = True,
    strided: Sequence[str] = (),
    calibration: Any = None,
    kv_cache: str | None = None,
) -> Built:
    """Traces, compiles and checks a model.

    `stage` is told of each step of the work. `overrides` holds while the passes run.
    Without `all_ranges`, code is scheduled only for the example's sizes, which is enough to look at it.
    Kernels take the strides of the inputs named in `strided` as arguments.
    """
    has_data = not isinstance(calibration, bool | None)
    if (has_data or calibration) and not options.weights:
        raise OptionError("`calibration` needs the option 'weights'")
    if model.is_quantised and (has_data or calibration or options.chooses_formats or options.hadamard):
        raise OptionError(
            f"{model.name} is quantised already, so calibration, 'auto' and 'hadamard' do not apply"
        )
    if calibration is None:
        calibration = is_pretrained(model.module) and not model.is_quantised
    samples = samples_of(model, calibration) if has_data else []
    with stage(f"Tracing {model.name}"):
        model, functions, notes = _trace(_with_cache(model, kv_cache, all_ranges), options.strict)
    if kv_cache and not model.step:
        raise ModelError(f"the cache can't be {kv_cache}, since {notes[0]}")
    traced = functions[None]
    traced = with_stride_symbols(traced, strided) if strided else traced
    device = next((x.device for x in model.tensors.values()), torch.device("cpu"))
    targets = list(dict.fromkeys(map(full_name, targets or [device_target(device)])))
    fitted, judged = split_samples(samples)
    traced = with_example_from(traced, model, fitted)
    functions[None], is_fitted = traced, has_data or calibration
    writer = BundleWriter(model, functions, options, all_ranges, fitted if is_fitted else None)
    if is_pretrained(model.module) and all_ranges:
        from tilewright.bundle.carried import carry

        notes += carry(model.module, writer.contents)
    with overrides or contextlib.nullcontext():
        for target in targets:
            with stage(f"Compiling for {target}"):
                writer.add_target(target)
    checks = []
    for entry in writer.contents.manifest["builds"]:
        with stage(f"Checking {entry['target']}"):
            checks.append(check_build(writer, model, entry, judged))
        entry["check"] = dataclasses.asdict(checks[-1])
    if options.weights and not any(x["formats"] for x in writer.contents.manifest["builds"]):
        notes.append("the model has no weight matrices that the format applies to, so nothing is quantised")
    return Built(Bundle(writer.contents), model, traced, checks, notes)


def full_name(target: str) -> str:
    """The target with its model. A bare "cuda" or "hip" is this machine's GPU, or else a default one."""
    if not (family := FAMILIES.get(target)):
        return target
    is_here = family.device == "cuda" and torch.cuda.is_available()
    return device_target(torch.device("cuda")) if is_here else family.default


def _with_cache(model: Model, name: str | None, is_kept: bool) -> Model:
    """The model with a cache in a format. An encoder-decoder that is only looked at stays one graph."""
    if name is None:
        is_split = model.step and model.step.functions
        return dataclasses.replace(model, step=None) if is_split and not is_kept else model
    from tilewright.models.steps import cached_step

    format = cache_format(name)
    if not model.step or model.step.functions:
        raise OptionError(f"`kv_cache` is for a causal Hugging Face model, which {model.name} is not")
    return dataclasses.replace(model, step=cached_step(model, format))


def _trace(model: Model, strict: bool) -> tuple[Model, dict[str | None, Traced], list[str]]:
    """Traces the model's functions. What we added, a KV cache or dynamic sizes, is dropped if it can't be traced."""
    notes: list[str] = []
    if model.step:
        try:
            parts: dict[Any, Model] = {None: model.step} | model.step.functions
            functions = {name: trace_model(part, strict) for name, part in parts.items()}
            if all(functions[name].signature.symbols.keys() == x.sizes.keys() for name, x in parts.items()):
                return model, functions, notes
            reason = "tracing fixes one of its sizes"
        except ModelError as error:
            reason = str(error)
        notes.append(f"the bundle has no KV cache: {reason}")
        model = dataclasses.replace(model, step=None)
    try:
        traced = trace_model(model, strict)
    except ModelError:
        if not (model.dims_are_guessed and model.dims):
            raise
        traced = trace_model(dataclasses.replace(model, dims={}), strict)
    shapes = {x.name: x.shape for x in traced.signature.inputs}
    dims = ((name, shapes[x][dim]) for x, names in model.dims.items() for dim, name in names.items())
    fixed = {name: size for name, size in dims if isinstance(size, int)}
    notes += [
        f"{name} is fixed at {size}, since the model's code depends on it" for name, size in fixed.items()
    ]
    return model, {None: traced}, notes
