"""Compiles a kernel for a GPU that is not there."""

from __future__ import annotations

import re
from typing import Any

from tilewright.triton.code import type_name
from tilewright.triton.emitter import Parameter
from tilewright.triton.launcher import LANGUAGE_LOCK, Launcher

_ALIGNMENT = 16


def compile_for(launcher: Launcher, target: str) -> Any:
    """Triton's compiled kernel for a target such as "cuda:90" or "hip:gfx942".

    It is the variant that a launch takes with aligned tensors, and with each symbol at its hint.
    """
    import triton
    from triton.compiler import ASTSource

    gpu = _gpu_target(target)
    parameters = launcher.module.parameters
    signature = {parameter.name: _signature(parameter) for parameter in parameters}
    aligned = [place for place, p in enumerate(parameters) if p.is_pointer or p.hint % _ALIGNMENT == 0]
    attributes = {(place,): [["tt.divisibility", _ALIGNMENT]] for place in aligned}
    with LANGUAGE_LOCK:
        source = ASTSource(launcher.kernel, signature, {}, attributes)
        return triton.compile(source, target=gpu, options=launcher.options(gpu.backend))


def _gpu_target(target: str) -> Any:
    from triton.backends.compiler import GPUTarget

    if found := re.fullmatch(r"cuda:([0-9]{2,3})", target):
        return GPUTarget("cuda", int(found[1]), 32)
    if found := re.fullmatch(r"hip:(gfx[0-9a-f]+)", target):
        return GPUTarget("hip", found[1], 64 if found[1].startswith("gfx9") else 32)
    raise ValueError(f'{target!r} is not a GPU target; they look like "cuda:90" and "hip:gfx942"')


def _signature(parameter: Parameter) -> str:
    name = type_name(parameter.dtype).removeprefix("tl.")
    for long, short in (("uint", "u"), ("int", "i"), ("bfloat", "bf"), ("float", "fp")):
        name = name.replace(long, short)
    return "*" * parameter.is_pointer + name
