"""`tilewright compile`."""

from __future__ import annotations

import dataclasses
import enum
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tilewright.cli.common import JsonFlag, Result, WrongUse, flag, guarded
from tilewright.cli.flags import Flags, ModelFile, compile_file, with_flags
from tilewright.cli.progress import stage
from tilewright.support.files import check_output, write_file
from tilewright.support.targets import is_cpu
from tilewright.support.units import scaled

if TYPE_CHECKING:
    from tilewright.bundle.build import Built


class Emit(enum.StrEnum):
    triton = "triton"
    llvm = "llvm"
    asm = "asm"
    ir = "ir"


_SUFFIXES = {Emit.triton: ".py", Emit.llvm: ".ll", Emit.asm: ".s", Emit.ir: ".tile"}


@guarded
@with_flags
def command(
    file: ModelFile,
    flags: Flags,
    output: Annotated[
        str | None, flag("Where to write. By default, NAME.tw here.", "OUT", "--output", "-o")
    ] = None,
    emit: Annotated[
        list[Emit] | None,
        flag("Write triton, llvm, asm or ir instead of a bundle. With several, OUT is a folder.", "KIND"),
    ] = None,
    strided: Annotated[
        list[str] | None, flag("With --emit triton: take this input's strides. Repeatable.", "INPUT")
    ] = None,
    as_json: JsonFlag = False,
) -> Result:
    """Compile a model, check the result, and write it as a bundle or as source.

    \b
    Examples:
      tilewright compile sentence-transformers/all-MiniLM-L6-v2 -o minilm.tw
      tilewright compile HuggingFaceTB/SmolLM2-135M-Instruct --weights int4g32 -o smol.tw
      tilewright compile net.py:Net --input 'x=f32[batch,3,224,224]' --tune search -o net.tw
      tilewright compile model.pt2 --target cpu --target cuda:90 -o model.tw
      tilewright compile attention.tile --target cuda:90 --emit triton -o attention.py
    """
    start = time.perf_counter()
    sources = _sources(emit or [], flags.target)
    if strided and set(emit or ()) != {Emit.triton}:
        raise WrongUse("--strided needs --emit triton, and no other kind of source")
    if sources and not flags.target:
        flags = dataclasses.replace(flags, target=[target for _, target in sources if target])
    if sources and flags.library is None:  # a library's kernel has no source
        flags = dataclasses.replace(flags, library=False)
    is_folder = bool(sources and output) and (len(sources) > 1 or _names_a_folder(output or ""))
    if output:
        check_output(Path(output) / "file" if is_folder else Path(output), file)
    built = compile_file(file, flags, all_ranges=not sources, strided=strided or ())
    with stage("Writing"):
        if sources:
            paths = _write_sources(built, sources, output, is_folder, file)
        else:
            paths = [Path(output or f"{built.model.name}.tw")]
            built.bundle.save(paths[0])
    return _summary(built, paths, time.perf_counter() - start)


def _names_a_folder(output: str) -> bool:
    return output.endswith(("/", os.sep)) or os.path.isdir(output)


def _sources(kinds: list[Emit], targets: list[str] | None) -> list[tuple[Emit, str | None]]:
    """Each kind of source, with each target that has it."""
    sources: list[tuple[Emit, str | None]] = []
    for kind in dict.fromkeys(kinds):
        default = "cuda" if kind is Emit.triton else "cpu"
        fitting = [x for x in dict.fromkeys(targets or [default]) if is_cpu(x) == (default == "cpu")]
        if kind is not Emit.ir and not fitting:
            wanted = "a CPU target" if default == "cpu" else "a GPU target, such as --target cuda:90"
            raise WrongUse(f"--emit {kind} needs {wanted}")
        sources += [(kind, None)] if kind is Emit.ir else [(kind, target) for target in fitting]
    return sources


def _write_sources(
    built: Built, sources: list[tuple[Emit, str | None]], output: str | None, is_folder: bool, file: str
) -> list[Path]:
    from tilewright.emit.source import emit_source

    files: dict[Path, Any] = {}
    for kind, target in sources:
        stem = "".join(x if x.isalnum() else "_" for x in "_".join(filter(None, (built.model.name, target))))
        path = Path(output) if output and not is_folder else Path(output or ".") / f"{stem}{_SUFFIXES[kind]}"
        files |= emit_source(built, kind, target, path)
    for path in files:
        check_output(path, file)
    for path, content in files.items():
        write_file(path, content)
    return list(files)


def _summary(built: Built, paths: list[Path], seconds: float) -> Result:
    manifest = built.bundle.contents.manifest
    targets = [
        {
            "target": build["target"],
            "kernels": build["graphs"][-1]["kernels"],
            "aten_calls": build["graphs"][-1]["calls"],
            "check": build["check"],
            "weights": build["formats"],
        }
        for build in manifest["builds"]
    ]
    data = {
        "name": manifest["name"],
        "output": str(paths[-1]),
        "files": {str(path): path.stat().st_size for path in paths},
        "inputs": manifest["inputs"],
        "targets": targets,
        "notes": built.notes,
        "seconds": seconds,
    }
    lines = [f"Wrote {path} ({scaled(size, 'B')})" for path, size in data["files"].items()]
    lines[-1] += f" in {seconds:.1f} s"
    lines.append(f"  takes {manifest['inputs'] or 'no inputs'}")
    for entry, check in zip(targets, built.checks, strict=True):
        lines.append(f"  {check.target}: kernels {entry['kernels']}, calls of ATen {entry['aten_calls']}")
        if check.error is not None:
            shapes = f" at {len(check.sizes)} shapes" * (len(check.sizes) > 1)
            lines.append(f"    checked against {check.against}{shapes}: relative error {check.error:.1e}")
        lines += [f"    {check.loss}"] * bool(check.loss)
        lines += [f"    not checked: {gap}" for gap in check.unchecked]
    return Result(data, *lines)
