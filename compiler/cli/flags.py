"""The flags that `compile`, `bench` and `explain` share, and the compile that they ask for."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import itertools
import re
import sys
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.bundle.options import bundle_options, cache_format
from tilewright.cli.common import NO_VALUE, WrongUse, flag, warn
from tilewright.cli.progress import stage
from tilewright.options import Options

if TYPE_CHECKING:
    from tilewright.bench.contenders import Subject
    from tilewright.bench.profile import Profile
    from tilewright.bundle.build import Built

ModelFile = Annotated[
    str,
    typer.Argument(
        metavar="FILE", help="A .pt2, .py, .gguf or .tile file, file.py:name, or a Hugging Face folder or ID."
    ),
]
ModelOrBundle = Annotated[str, typer.Argument(metavar="FILE", help="Whatever `compile` takes, or a bundle.")]
_FOR_BUNDLES = ("target", "threads")  # the flags that apply to what is compiled already


@dataclass(frozen=True)
class Flags:
    """The flags that commands share. A field that `Options` also has is that option; None leaves its default."""

    target: Annotated[
        list[str] | None,
        flag(
            "cpu (default), cpu:avx2, cuda:90, hip:gfx942, interpreter, ... Repeatable.",
            "T",
            "--target",
            "-t",
        ),
    ] = None
    input: Annotated[
        list[str] | None,
        flag("An input, as 'x=f32[batch,3,224,224]'. A named size is dynamic. Repeatable.", "SPEC"),
    ] = None
    size: Annotated[
        list[str] | None, flag("The usual value of a dynamic size, as batch=8. Repeatable.", "NAME=N")
    ] = None
    dtype: Annotated[str | None, flag("Convert a .py or Hugging Face model to f32, bf16 or f16.", "TYPE")] = (
        None
    )
    trust_remote_code: Annotated[
        bool, flag("Run the Python code in a model's repository.", None, "--trust-remote-code")
    ] = False
    weights: Annotated[
        list[str] | None,
        flag(
            "int4g32, mxfp4, auto, ...; or PATTERN=FORMAT for some weights, with 'none' for no format.",
            "FORMAT",
        ),
    ] = None
    activations: Annotated[
        str | None, flag("Round the other operand of such weights: int8 or fp8.", "TYPE")
    ] = None
    calibrate: Annotated[
        Path | None, flag("Fit the rounding of weights to sample text or tensors.", "FILE")
    ] = None
    kv_cache: Annotated[
        str | None, flag("The format of a causal model's cache, as int8 or int4g32.", "FORMAT")
    ] = None
    hadamard: Annotated[bool | None, flag("Rotate activations before they are rounded.")] = None
    weight_bits: Annotated[float | None, flag("For auto: the mean bits of a weight.", "N")] = None
    weight_error: Annotated[float | None, flag("For auto: the relative error of the result.", "E")] = None
    free_weights: Annotated[
        bool | None, flag("A bundle never holds the originals, so this changes nothing.")
    ] = None
    freeze: Annotated[bool | None, flag("Fold and pack the weights. On by default.")] = None
    tune: Annotated[str | None, flag("predict (default), or search on real timings.", "HOW")] = None
    budget: Annotated[float | None, flag("The limit for one graph's search. 45 by default.", "SECONDS")] = (
        None
    )
    mode: Annotated[str | None, flag("A mode of torch.compile, such as max-autotune.", "NAME")] = None
    library: Annotated[
        bool | None, flag("Allow the library's GEMM, convolution or attention. On by default.")
    ] = None
    strict: Annotated[bool | None, flag("Make an op with no lowering an error.")] = None
    batch_invariant: Annotated[bool | None, flag("Keep a row's bits the same in any batch.")] = None
    winograd: Annotated[bool | None, flag("Allow Winograd's method for convolutions. On by default.")] = None
    cuda_graphs: Annotated[bool | None, flag("Replay launches as a CUDA graph.")] = None
    threads: Annotated[
        int | None, typer.Option(min=1, max=4096, metavar="N", help="CPU threads to plan for and use.")
    ] = None
    plugin: Annotated[
        list[str] | None,
        flag("A module or .py file that registers passes or formats. Repeatable.", "MODULE"),
    ] = None
    dump_ir: Annotated[
        str | None, flag("Write the IR after each pass to a folder, or without one to stderr.", "[FOLDER]")
    ] = None
    disable_pass: Annotated[list[str] | None, flag("Skip a pass. Repeatable.", "NAME")] = None
    schedule: Annotated[
        list[str] | None, flag("Set knobs wherever they are legal, as block_m=32,unroll=2.", "KNOB=N")
    ] = None
    decide: Annotated[
        list[str] | None,
        flag(
            "Take these alternatives, and the rules' others, as winograd:convolution=f4.", "KIND:TENSOR=WAY"
        ),
    ] = None


def with_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a command so that typer sees a parameter for each field, and the command gets them as `flags`."""
    hints = typing.get_type_hints(Flags, include_extras=True)
    own = inspect.signature(command, eval_str=True).parameters
    parameters = [parameter for name, parameter in own.items() if name != "flags"] + [
        inspect.Parameter(x.name, inspect.Parameter.KEYWORD_ONLY, default=x.default, annotation=hints[x.name])
        for x in dataclasses.fields(Flags)
    ]

    @functools.wraps(command)
    def run(**given: Any) -> Any:
        flags = Flags(**{name: given.pop(name) for name in hints})
        return command(flags=flags, **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def compile_file(file: str, flags: Flags, all_ranges: bool, strided: Sequence[str] = ()) -> Built:
    """What can be refused without torch is refused first, since importing it takes seconds."""
    from tilewright.models import check_kind, open_model

    sizes = _numbers("--size", "batch=8", flags.size)
    knobs = _numbers("--schedule", "block_m=32", flags.schedule)
    for plugin in flags.plugin or ():
        _import(plugin)
    settings, targets = _settings(flags), flags.target or []
    if not (file.lower().count(".py") and flags.weights):  # such a file may register its own format
        bundle_options(settings, targets, is_quantised=not file.lower().count(".py"))
    if flags.calibrate and not flags.weights:
        raise WrongUse("--calibrate needs --weights")
    if flags.kv_cache and not file.lower().count(".py"):
        cache_format(flags.kv_cache)
    check_kind(file)
    with stage(f"Opening {file}"):
        from tilewright.bundle.build import build
        from tilewright.driver.engines import plan_for_threads
        from tilewright.passes.debug import OverrideError, overrides

        plan_for_threads(flags.threads)
        model = open_model(file, flags.input or (), sizes, flags.dtype, flags.trust_remote_code)
    disabled = [name for names in flags.disable_pass or () for name in names.split(",")]
    decisions = [text for texts in flags.decide or () for text in texts.split(",") if text.strip()]
    steered = functools.partial(overrides, _dumper(flags.dump_ir), disabled)
    try:
        with steered():  # it refuses an unknown pass
            options = bundle_options(settings, targets, model.is_quantised)
        built = build(
            model,
            options,
            targets,
            stage,
            steered(knobs, decisions),
            all_ranges,
            strided,
            flags.calibrate,
            flags.kv_cache,
        )
    except OverrideError as error:
        raise WrongUse(str(error)) from None
    for note in built.notes:
        warn(note)
    return built


def subject_of(file: str, flags: Flags) -> tuple[Subject, Profile]:
    """A bundle that is compiled now or was before, and the profile of the one build of it to look at."""
    from tilewright.models import kind_of

    if len(flags.target or ()) > 1:
        raise WrongUse("this command looks at one target at a time")
    if kind_of(file)[0] != "bundle":
        built = compile_file(file, flags, all_ranges=False)
        bundle, model, targets = built.bundle, built.model, None
    elif given := [name for name, value in vars(flags).items() if value and name not in _FOR_BUNDLES]:
        raise WrongUse(f"{file} is compiled already, so --{given[0].replace('_', '-')} does not apply")
    else:
        from tilewright.bundle.bundle import load
        from tilewright.driver.engines import plan_for_threads

        plan_for_threads(flags.threads)
        bundle, model, targets = load(file), None, flags.target

    from tilewright.bench.contenders import Subject
    from tilewright.bench.profile import Profile

    builds = {build["target"]: build for build in bundle.contents.manifest["builds"]}
    if (target := (targets or list(builds))[0]) not in builds:
        raise WrongUse(f"{file} has no code for {target}, only for {', '.join(builds)}")
    return Subject(bundle, model), Profile(bundle, builds[target])


def _settings(flags: Flags) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(Options)} - {"target"} | {"mode"}
    settings = {name: value for name, value in vars(flags).items() if name in names and value is not None}
    if flags.weights:
        pairs = [item.rpartition("=")[::2] for item in flags.weights]
        # The first pattern that matches applies, so the format for all others goes last.
        pairs.sort(key=lambda pair: not pair[0])
        formats = {pattern or "*": None if name == "none" else name for pattern, name in pairs}
        settings["weights"] = formats["*"] if list(formats) == ["*"] else formats
    return settings


def _numbers(option: str, example: str, items: Sequence[str] | None) -> dict[str, int]:
    numbers = {}
    for item in (part for text in items or () for part in text.split(",")):
        if not (found := re.fullmatch(r"\s*(\w+)\s*=\s*(-?[0-9]{1,12})\s*", item)):
            raise WrongUse(f"{option} takes a name and an integer, as in {example}, not {item!r}")
        numbers[found[1]] = int(found[2])
    return numbers


def _import(plugin: str) -> None:
    if plugin.lower().endswith(".py"):
        from tilewright.models.python_file import run_file

        run_file(Path(plugin))
    else:
        importlib.import_module(plugin)


def _dumper(place: str | None) -> Callable[[str, str], None] | None:
    numbers = itertools.count()

    def dump(name: str, text: str) -> None:
        if place == NO_VALUE:
            print(f"# after {name}\n{text}", file=sys.stderr)
        elif place:
            Path(place).mkdir(parents=True, exist_ok=True)
            stem = re.sub(r"\W", "_", name)
            (Path(place) / f"{next(numbers):03}-{stem}.tile").write_text(text, encoding="utf-8")

    return dump if place else None
