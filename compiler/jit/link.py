"""Compiles LLVM IR to relocatable objects, and links those into this process."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import llvmlite.binding as llvm
import torch

from tilewright.jit import machine_code
from tilewright.jit.machine_code import Processor
from tilewright.jit.target import CpuTarget, host
from tilewright.support.forks import fork_safe_lock
from tilewright.support.progress import counted

_NUMBERS = itertools.count()

fork_safe_lock(machine_code.LOCK)
fork_safe_lock(llvm.ffi.lib._lock._lock)  # any thread takes it when it collects one of llvmlite's objects


@dataclass(frozen=True)
class Object:
    """Machine code with no address baked in."""

    code: bytes
    exports: tuple[str, ...]
    imports: tuple[str, ...] = ()  # from torch's library, as in the first release's bundles


@cache
def _torch_library() -> ctypes.CDLL | None:
    """torch's native library. A look-up in it also searches what it depends on, such as its OpenMP runtime."""
    path = next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"), None)
    return ctypes.CDLL(str(path)) if path else None


@cache
def torch_symbol(name: str) -> int | None:
    """The address of a function that torch or one of its libraries exports."""
    function = getattr(_torch_library(), name, None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


def _processor(target: CpuTarget) -> Processor:
    return target.triple, target.cpu, ",".join(target.features)


def _as_object(source: str, code: bytes) -> Object:
    exports = re.findall(r"^define void @(\w+)", source, re.MULTILINE)
    return Object(code, tuple(exports))


def compile_object(source: str, target: CpuTarget) -> Object:
    return _as_object(source, machine_code.object_code(source, _processor(target)))


def compile_objects(sources: Iterable[str], target: CpuTarget, helpers: int) -> list[Object]:
    """Compiles in this process and some others at once, while `sources` is still being written."""
    idle: SimpleQueue[subprocess.Popen[bytes] | None] = SimpleQueue()

    def compile_one(source: str) -> Object:
        helper = idle.get()
        try:
            code = _ask(helper, source, target) if helper else None
            return _as_object(source, code) if code else compile_object(source, target)
        finally:
            idle.put(helper)

    idle.put(None)
    with contextlib.ExitStack() as stack:
        # A frozen application's executable is not Python.
        for _ in range(0 if getattr(sys, "frozen", False) else helpers):
            with contextlib.suppress(OSError, TypeError):
                idle.put(helper := _start_helper())
                stack.callback(_stop, helper)
        pool = stack.enter_context(ThreadPoolExecutor(idle.qsize()))
        return [x.result() for x in counted("machine code", [pool.submit(compile_one, x) for x in sources])]


def _start_helper() -> subprocess.Popen[bytes]:
    environment = os.environ | {"PYTHONPATH": str(Path(llvm.__file__).parents[2])}
    command, pipe = [sys.executable, "-P", "-S", machine_code.__file__], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)


def _stop(helper: subprocess.Popen[bytes]) -> None:
    helper.kill()
    helper.communicate()


def _ask(helper: Any, source: str, target: CpuTarget) -> bytes | None:
    """The object code that a helper process makes of a source. It is None if the helper has died."""
    try:
        helper.stdin.write(json.dumps([source, _processor(target)]).encode() + b"\n")
        helper.stdin.flush()
    except OSError:
        return None
    reply = helper.stdout.readline()
    return bytes.fromhex(reply.decode()) if reply.endswith(b"\n") else None


def assembly(source: str, target: CpuTarget) -> str:
    return machine_code.assembly_text(source, _processor(target))


@cache
def _linker() -> Any:
    machine_code.target_machine(_processor(host()))
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(compiled: Object) -> Any:
    """Loads an object. Index the result by name for an address. The code stays mapped while the result lives."""
    builder = llvm.JITLibraryBuilder().add_object_img(compiled.code).add_current_process()
    for name in compiled.imports:
        builder.import_symbol(name, torch_symbol(name))
    for name in compiled.exports:
        builder.export_symbol(name)
    with machine_code.LOCK:
        return builder.link(_linker(), f"tilewright{next(_NUMBERS)}")
