"""Hugging Face models, with example inputs for text, vision and speech. Code in a repository is never run."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.models.exported import first_line
from tilewright.models.gptq_awq import is_packed, load_packed
from tilewright.models.input_specs import described_model
from tilewright.models.model import Model, ModelError, model_of, parameters_of, random_tensor
from tilewright.quant.coded import Decoding, codes_of

TEXT_LENGTH, DECODER_LENGTH, SAMPLES, IMAGE_SIDE = 128, 16, 16000, 224
_FILLS = {"attention_mask": 1, "token_type_ids": 0}

Shape = tuple[int | str, ...]


def open_pretrained(
    location: str,
    inputs: Sequence[str],
    sizes: Mapping[str, int],
    dtype: torch.dtype,
    trust_remote_code: bool,
) -> Model:
    module = _load(location, dtype, trust_remote_code)
    path = Path(location).resolve()
    name = path.stem if path.is_file() else path.name
    model = (
        described_model(module, name, inputs, sizes) if inputs else with_example(module, name).resized(sizes)
    )
    if any(map(codes_of, module.parameters())):
        model = dataclasses.replace(model, running=Decoding, is_quantised=True)
    return adapted(model)


def _load(location: str, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    try:
        import transformers
    except ImportError:
        raise ModelError(f"{location} needs transformers: pip install 'tilewright[models]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if Path(location).is_file():
        from tilewright.models.gguf_file import load_gguf

        return load_gguf(Path(location), dtype)
    try:
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=trust_remote_code)
        named = (config.architectures or [""])[0]
        kind = getattr(transformers, named, transformers.AutoModel)
        if trust_remote_code and (remote := [x for x in getattr(config, "auto_map", ()) if "AutoModel" in x]):
            kind = getattr(transformers, max(remote, key=len))
        if is_packed(config):
            return load_packed(location, kind, config, dtype)
        module, loaded = kind.from_pretrained(
            location, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    except ModelError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{location} needs Python code from its repository. If you trust that code, pass --trust-remote-code"
            ) from error
        is_folder = Path(location).is_dir()
        what = "readable model folder" if is_folder else "file, a folder or a reachable model ID"
        reason = "config.json is not JSON" if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise ModelError(f"{location} is not a {what}: {reason}") from error
    if named not in ("", found := type(module).__name__) and kind is transformers.AutoModel:
        warnings.warn(
            f"{location} names the unknown class {named!r}, so it is loaded as {found}", stacklevel=2
        )
    if missing := sorted(loaded["missing_keys"]):
        shown = ", ".join(missing[:4]) + ", ..." * (len(missing) > 4)
        warnings.warn(f"{location} lacks weights of {found}, which are not trained: {shown}", stacklevel=2)
    return module.eval()


def with_example(module: Any, name: str) -> Model:
    config, accepted = module.config, {p.name for p in parameters_of(module)}
    text = config.get_text_config()
    length = min(TEXT_LENGTH, (getattr(text, "max_position_embeddings", None) or 1 << 30) // 2)
    sizes = {"batch": 1, "length": length, "decoder_length": DECODER_LENGTH, "samples": SAMPLES}
    shapes = {key: shape for key, shape in _shapes(module).items() if key in accepted}
    if not shapes:
        raise ModelError(
            f"no example inputs are known for {type(module).__name__}; describe them with --input"
        )
    tensors = {}
    for key, shape in shapes.items():
        numbers = [sizes[size] if isinstance(size, str) else size for size in shape]
        if key == "attention_mask":  # with some padding
            tensors[key] = (torch.arange(length) < length - length // 8).long()[None]
        elif key.endswith("_ids"):
            below = text.type_vocab_size if key == "token_type_ids" else text.vocab_size
            tensors[key] = random_tensor(numbers, torch.int64, below)
        else:
            tensors[key] = random_tensor(numbers, module.dtype)
    return _with_dims_of_shapes(model_of(module, (), tensors, name))


def _shapes(module: Any) -> dict[str, Shape]:
    config, main = module.config, module.main_input_name
    shapes: dict[str, Shape] = {}
    if main == "input_ids":
        shapes["input_ids"] = shapes["attention_mask"] = ("batch", "length")
        if getattr(config, "type_vocab_size", 0):
            shapes["token_type_ids"] = ("batch", "length")
    # A model that generates text runs without an image. One that compares the two needs both.
    if main == "pixel_values" or (main == "input_ids" and not module.can_generate()):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        side = getattr(vision, "image_size", None) or IMAGE_SIDE
        sides = tuple(side) if isinstance(side, list | tuple) else (side, side)
        shapes["pixel_values"] = ("batch", getattr(vision, "num_channels", 3), *sides)
    bins = getattr(config, "num_mel_bins", None)  # of a spectrogram
    if main == "input_values":
        shapes[main] = ("batch", config.max_length, bins) if bins else ("batch", "samples")
    if main == "input_features" and bins and hasattr(config, "max_source_positions"):
        shapes[main] = ("batch", bins, 2 * config.max_source_positions)
    if shapes and getattr(config, "is_encoder_decoder", False):
        shapes["decoder_input_ids"] = ("batch", "decoder_length")
    return shapes


def is_pretrained(module: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def adapted(model: Model) -> Model:
    """The model with optional masks. One that generates gets our KV cache, and any other keeps none."""
    from tilewright.models.steps import cached_step

    module: Any = model.module
    fills = {name: fill for name, fill in _FILLS.items() if name in model.tensors}
    model = dataclasses.replace(model, fills=fills)
    if "use_cache" not in {p.name for p in parameters_of(module)}:
        return model
    wants_cache = bool(model.arguments.get("use_cache", True)) and module.can_generate()
    model = dataclasses.replace(model, arguments=model.arguments | {"use_cache": False})
    names = model.arguments.keys() - {"attention_mask", "use_cache"}
    if names == {module.main_input_name, "decoder_input_ids"} and wants_cache:
        # Only a text's mask has a place for each of the encoder's results.
        if module.main_input_name != "input_ids" and "attention_mask" in model.arguments:
            return model
        if model.dims_are_guessed:
            model = _with_dims_of_shapes(model)
        wanted = _with_dims_of_shapes(model).dims
        wants_cache = len(model.sizes) == len({x for dims in wanted.values() for x in dims.values()})
        wants_cache &= all(model.dims.get(name, {}).keys() == dims.keys() for name, dims in wanted.items())
        wants_cache &= bool(wanted["decoder_input_ids"])
    else:
        wants_cache &= names == {"input_ids"} and len(model.sizes) == 2
    return dataclasses.replace(model, step=cached_step(model)) if wants_cache else model


def _with_dims_of_shapes(model: Model) -> Model:
    """The model with the dynamic dimensions that such inputs usually have."""
    shapes = _shapes(model.module)
    dims = {
        x: {dim: size for dim, size in enumerate(shapes.get(x, ())) if isinstance(size, str)}
        for x in model.tensors
    }
    return dataclasses.replace(model, dims=dims, dims_are_guessed=True)
