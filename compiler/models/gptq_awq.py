"""A Hugging Face model that was quantised by GPTQ or AWQ, as a module whose matrices keep their codes and scales."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch

from tilewright.models.model import ModelError
from tilewright.models.skeleton import HALF_FORMATS, coded_matrix, fill, skeleton
from tilewright.passes.quant.formats import Scale, format_named
from tilewright.quant.rounding import Rounded
from tilewright.support.progress import counted

_SCALES = {torch.float16: Scale.F16, torch.bfloat16: Scale.BF16, torch.float32: Scale.F32}
_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}  # the first is the default
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight outputs, in their word

Tensors = Mapping[str, Callable[[], torch.Tensor]]


def is_packed(config: Any) -> bool:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method") in _LAYOUTS


def load_packed(location: str, kind: Any, config: Any, dtype: torch.dtype) -> Any:
    settings = vars(config).pop("quantization_config")
    method, bits, group = settings["quant_method"], settings.get("bits", 4), settings.get("group_size") or 0
    named = (settings.get(key) for key in ("checkpoint_format", "format", *["version"] * (method == "awq")))
    layout = str(next(filter(None, named), _LAYOUTS[method][0])).lower()
    if layout not in _LAYOUTS[method] or bits not in ((2, 3, 4, 8) if method == "gptq" else (4,)):
        raise ModelError(
            f"{location} is {method} with {bits} bits in the layout {layout!r}. What can be read is gptq with 2, 3, 4"
            " or 8 bits in the layout 'gptq' or 'gptq_v2', and awq with 4 bits in the layout 'gemm'"
        )
    module, tensors = skeleton(kind, config, dtype), _tensors(location)
    layers, weights = dict(module.named_modules()), dict[str, Any]()
    for name in counted("reading weight", tensors):
        path, _, part = name.rpartition(".")
        if part == "qweight":
            parts = {x: tensors.get(f"{path}.{x}") for x in ("qweight", "qzeros", "scales", "g_idx")}
            weights[f"{path}.weight"] = _layer(
                f"{path} in {location}", layers.get(path), parts, bits, layout, group
            )
        elif part not in ("qzeros", "scales", "g_idx"):
            weights[name] = _plain(f"{name} in {location}", layers.get(path), tensors[name])
    fill(module, weights, location)
    return module


def _tensors(location: str) -> Tensors:
    from huggingface_hub import snapshot_download

    folder = (
        location if Path(location).is_dir() else snapshot_download(location, allow_patterns="*.safetensors")
    )
    if not (paths := sorted(Path(folder).glob("*.safetensors"))):
        raise ModelError(f"{location} has no .safetensors file")
    files: list[Any] = [safetensors.safe_open(path, "pt") for path in paths]
    return {name: partial(file.get_tensor, name) for file in files for name in file.keys()}  # noqa: SIM118


def _plain(name: str, layer: Any, read: Callable[[], torch.Tensor]) -> Any:
    """A tensor that was not quantised. A matrix of 16 bits stays so."""
    tensor = read()
    if not (isinstance(layer, torch.nn.Linear | torch.nn.Embedding) and tensor.dim() == 2):
        return tensor
    format, (rows, depth) = HALF_FORMATS.get(tensor.dtype), tensor.shape
    return coded_matrix(name, format, (rows, depth), lambda: Rounded(read()), False) if format else tensor


def _layer(name: str, layer: Any, parts: Mapping[str, Any], bits: int, layout: str, group: int) -> Any:
    if layer is None or not all(parts[x] for x in ("qzeros", "scales")):
        raise ModelError(f"{name} is no layer of its model, or lacks its qzeros or scales")
    is_transposed = not isinstance(layer, torch.nn.Linear)  # as GPT-2's layers are
    rows, depth = layer.weight.T.shape if is_transposed else layer.weight.shape
    scales, order = parts["scales"](), torch.arange(depth)
    # A layer may have groups of its own size.
    size = min(group, depth) if group > 0 and -(-depth // group) == len(scales) else -(-depth // len(scales))
    if parts["g_idx"]:
        groups, order = parts["g_idx"]().sort(stable=True)
        size = int((groups == 0).sum())
        if len(groups) != depth or not size or (groups != torch.arange(depth) // size).any():
            raise ModelError(f"{name} has a g_idx whose groups are not of one size")
    wanted = {
        "qweight": (depth, rows // 8) if layout == "gemm" else (depth * bits // 32, rows),
        "qzeros": (-(-depth // size), rows * bits // 32),
        "scales": (-(-depth // size), rows),
    }
    for part, shape in wanted.items():
        found = parts[part]()
        if found.shape != shape or found.dtype not in (_SCALES if part == "scales" else [torch.int32]):
            raise ModelError(
                f"{name} has {part} as {found.dtype} {list(found.shape)}, but needs {list(shape)}"
            )
    if not torch.equal(order, torch.arange(depth)):
        # The inputs were grouped by their importance. In that order, each group's are neighbours.
        layer.register_buffer("input_order", order, persistent=False)
        layer.register_forward_pre_hook(lambda layer, args: args[0][..., layer.input_order])

    def read() -> Rounded:
        zeros = _unpacked(parts["qzeros"](), bits)
        if layout == "gemm":
            codes = _unpacked(parts["qweight"](), bits)
            codes, zeros = (x.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) for x in (codes, zeros))
            return Rounded(codes.T, parts["scales"]().T, zeros.T)
        zeros = zeros + 1 & (1 << bits) - 1 if layout == "gptq" else zeros  # it stores one less
        return Rounded(_unpacked(parts["qweight"]().T, bits)[:, order], parts["scales"]().T, zeros.T)

    format = replace(format_named(f"zp{bits}g{size}"), scale=_SCALES[scales.dtype])
    return coded_matrix(name, format, (rows, depth), read, is_transposed)


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The codes in each row of words, which are one stream of bits, lowest first."""
    width = 1 if 8 % bits else bits
    shifts = torch.arange(0, 8, width, dtype=torch.uint8)
    fields = words.contiguous().view(torch.uint8)[..., None] >> shifts & (1 << width) - 1
    pieces = fields.flatten(1).unflatten(1, (-1, bits // width))
    return (pieces << shifts[: bits // width]).sum(2, dtype=torch.uint8)
