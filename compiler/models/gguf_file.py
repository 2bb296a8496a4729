"""A GGUF file as a Hugging Face module whose matrices keep their codes and scales."""

from __future__ import annotations

import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from transformers import modeling_gguf_pytorch_utils as conversion

from tilewright.models.exported import first_line
from tilewright.models.gguf_blocks import BLOCKS, read_blocks
from tilewright.models.model import ModelError
from tilewright.models.skeleton import HALF_FORMATS, coded_matrix, fill, skeleton
from tilewright.passes.quant.formats import format_named
from tilewright.quant.rounding import Rounded
from tilewright.support.progress import counted

_HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}
_TYPES = ("F32", *_HALVES, *BLOCKS)


def load_gguf(path: Path, dtype: torch.dtype) -> Any:
    reader = _reader(path)
    try:
        config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        is_seq2seq = getattr(config, "is_encoder_decoder", False)
        default = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
        module = skeleton(getattr(transformers, (config.architectures or [""])[0], default), config, dtype)
        architecture = reader.get_field("general.architecture").contents()
        processor = conversion.TENSOR_PROCESSORS.get(architecture, conversion.TensorProcessor)(
            config.to_dict()
        )
        # It takes seconds to search each submodule again, which only some models need.
        childless = SimpleNamespace(config=config, state_dict=module.state_dict, named_children=tuple)
        names = conversion.get_gguf_hf_weights_map(childless, processor)
        if any(x.name not in names for x in reader.tensors):
            names = conversion.get_gguf_hf_weights_map(module, processor)
    except Exception as error:
        raise ModelError(f"transformers can't build the model in {path}: {first_line(error)}") from error
    weights: dict[str, Any] = {}
    for tensor in counted("reading weight", reader.tensors):
        weights |= _as_codes(tensor, processor, names, path) or _as_floats(tensor, processor, names, path)
    fill(module, weights, str(path))
    module.name_or_path = str(path)
    return module


def _reader(path: Path) -> Any:
    try:
        import gguf
    except ImportError:
        raise ModelError(f"{path} needs the gguf package: pip install 'tilewright[models]'") from None
    try:
        reader = gguf.GGUFReader(path, "c")
    except Exception as error:
        raise ModelError(f"{path} is truncated or damaged: {first_line(error)}") from error
    if (parts := reader.get_field("split.count")) and parts.contents() > 1:
        raise ModelError(
            f"{path} is one of {parts.contents()} parts. Join them with `llama-gguf-split --merge`"
        )
    if reader.byte_order != "I":
        raise ModelError(f"{path} has the other byte order")
    for tensor in reader.tensors:
        if (kind := tensor.tensor_type.name) not in _TYPES:
            raise ModelError(
                f"{path} has {tensor.name} as {kind}. The types that can be read are {', '.join(_TYPES)}"
            )
    return reader


def _as_codes(tensor: Any, processor: Any, names: dict[str, str], path: Path) -> dict[str, Any]:
    """A matrix under its name in the module, if all that transformers does to it is move its rows or transpose it."""
    kind = tensor.tensor_type.name
    if len(tensor.shape) != 2 or kind == "F32":
        return {}
    depth, rows = map(int, tensor.shape)
    numbers = np.broadcast_to(np.arange(rows, dtype=np.int32)[:, None], (rows, depth))
    settings = {"tensor_key_mapping": names, "parsed_parameters": {"tensors": {}}}
    moved, name, _ = processor.process(weights=numbers, name=tensor.name, **settings)
    is_transposed = moved.ndim == 2 and moved[0, 0] != moved[0, -1]
    order = torch.tensor(moved[0] if is_transposed else moved[..., 0])
    if name not in names or not torch.equal(order.sort().values, torch.arange(rows, dtype=order.dtype)):
        return {}
    data = torch.from_numpy(tensor.data).view(torch.uint8)

    def read() -> Rounded:
        return Rounded(data[order].view(_HALVES[kind])) if kind in _HALVES else read_blocks(kind, data[order])

    format = HALF_FORMATS[_HALVES[kind]] if kind in _HALVES else format_named(kind)
    return {names[name]: coded_matrix(f"{tensor.name} in {path}", format, (rows, depth), read, is_transposed)}


def _as_floats(tensor: Any, processor: Any, names: dict[str, str], path: Path) -> dict[str, Any]:
    import gguf

    found: dict[str, Any] = {}
    settings = {"tensor_key_mapping": names, "parsed_parameters": {"tensors": found}}
    floats = gguf.dequantize(tensor.data, tensor.tensor_type)
    values, name, _ = processor.process(weights=floats, name=tensor.name, **settings)
    if name in names:
        found[names[name]] = torch.tensor(values)
    if not found:
        warnings.warn(f"{path} has {tensor.name}, which transformers' model has no use for", stacklevel=2)
    elif tensor.tensor_type.name in BLOCKS:
        warnings.warn(f"{path} has matrices that are no linear layers, so they are dequantised", stacklevel=2)
    return found
