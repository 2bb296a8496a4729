"""Compiles LLVM IR to relocatable objects, and links those into this process."""

from __future__ import annotations

import ctypes
import itertools
import re
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

from tilewright.cpu.target import CpuTarget, host

_LOCK = threading.Lock()
_NUMBERS = itertools.count()


@dataclass(frozen=True)
class Object:
    """Machine code with no address baked in."""

    code: bytes
    exports: tuple[str, ...]
    imports: tuple[str, ...]  # from torch's library; anything else comes from the C library


@cache
def _torch_library() -> ctypes.CDLL | None:
    """Looking a symbol up in it also searches what it depends on, such as its OpenMP runtime."""
    path = next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"), None)
    return ctypes.CDLL(str(path)) if path else None


@cache
def torch_symbol(name: str) -> int | None:
    function = getattr(_torch_library(), name, None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


@cache
def _target_machine(target: CpuTarget) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(target.features), opt=2, reloc="pic", codemodel="small"
    )


def _optimised(source: str, target: CpuTarget) -> Any:
    machine = _target_machine(target)
    module = llvm.parse_assembly(source)
    module.data_layout = str(machine.target_data)
    module.verify()
    # Vectors and unrolling are explicit, so the cheapest pipeline that hoists invariants is enough.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def compile_object(source: str, target: CpuTarget) -> Object:
    with _LOCK:
        code = _target_machine(target).emit_object(_optimised(source, target))
    exports = re.findall(r"^define void @(\w+)", source, re.MULTILINE)
    return Object(code, tuple(exports), tuple(dict.fromkeys(re.findall(r"@(Sleef_\w+)", source))))


def assembly(source: str, target: CpuTarget) -> str:
    with _LOCK:
        return str(_target_machine(target).emit_assembly(_optimised(source, target)))


@cache
def _linker() -> Any:
    _target_machine(host())
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(compiled: Object) -> Any:
    """Index the result by name for an address. The code stays mapped for as long as the result is alive."""
    builder = llvm.JITLibraryBuilder().add_object_img(compiled.code).add_current_process()
    for name in compiled.imports:
        builder.import_symbol(name, torch_symbol(name))
    for name in compiled.exports:
        builder.export_symbol(name)
    with _LOCK:
        return builder.link(_linker(), f"tilewright{next(_NUMBERS)}")
