"""A Hugging Face module that is built with no memory for its weights, and then given a checkpoint's."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from tilewright.models.model import ModelError
from tilewright.passes.quant.formats import Format, format_named
from tilewright.passes.quant.packing import DimRoles
from tilewright.quant.coded import Codes, codes_of, stand_in
from tilewright.quant.rounding import Rounded

HALF_FORMATS = {torch.float16: format_named("fp16"), torch.bfloat16: format_named("bf16")}


def skeleton(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """The module with parameters on the meta device. Its buffers are real, since no checkpoint has them all."""

    builder = threading.get_ident()  # the hook sees the modules of every thread

    def on_meta(_module: Any, _name: str, x: Any) -> Any:
        is_ours = x is not None and threading.get_ident() == builder
        return x if not is_ours or x.is_meta else torch.nn.Parameter(x.to("meta"), x.requires_grad)

    with register_module_parameter_registration_hook(on_meta):
        build = kind._from_config if hasattr(kind, "_from_config") else kind.from_config  # an Auto class's
        return build(config, dtype=dtype).eval()


def coded_matrix(
    name: str, format: Format, shape: tuple[int, int], read: Callable[[], Rounded], is_transposed: bool
) -> Callable[[torch.dtype], torch.Tensor]:
    """What makes the stand-in of a matrix. `shape` and `read` have a row for each output."""
    if not all(x is None or x.isfinite().all() for x in read()):
        raise ModelError(f"{name} is damaged: it holds NaN or infinite values")
    roles = DimRoles((), (1,), (0,)) if is_transposed else DimRoles((), (0,), (1,))
    codes = Codes(format, roles, lambda: Rounded._make(x if x is None else x[None] for x in read()))
    return lambda dtype: stand_in(codes, shape[::-1] if is_transposed else shape, dtype)


def fill(module: torch.nn.Module, weights: Mapping[str, Any], location: str) -> None:
    """Gives a skeleton its parameters and stored buffers: tensors, or the results of `coded_matrix`."""
    tied: dict[int, list[str]] = {}
    own = module.state_dict(keep_vars=True)
    for name, x in own.items():
        tied.setdefault(id(x), []).append(name)
    for names in tied.values():
        old, found = own[names[0]], next((weights[name] for name in names if name in weights), None)
        if found is None and old.is_meta:
            raise ModelError(f"{location} lacks the weight {names[0]}")
        if found is None:
            continue
        new = found.to(old.dtype) if torch.is_tensor(found) else found(old.dtype)
        if new.shape != old.shape:
            raise ModelError(
                f"{location} has {names[0]} as {list(new.shape)}, but its model needs {list(old.shape)}"
            )
        if isinstance(old, torch.nn.Parameter) and not codes_of(new):
            new = torch.nn.Parameter(new, requires_grad=False)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, new)
