"""Sample inputs of a model, for calibration: from Python objects, a text, or a file of tensors."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from tilewright.models.exported import first_line
from tilewright.models.model import Model, ModelError
from tilewright.models.python_file import as_arguments
from tilewright.options import OptionError
from tilewright.support.pytrees import flatten
from tilewright.support.tensor_files import TENSOR_SUFFIXES, read_tensors
from tilewright.support.text import read_text

SAMPLE_TOKENS, MOST_SAMPLES = 512, 32  # of a text
_MOST_CHARACTERS = 16 * SAMPLE_TOKENS * MOST_SAMPLES


def samples_of(model: Model, given: Any) -> list[Model]:
    """The model with each sample as its example. `given` is a path, one set of inputs, or an iterable of them."""
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        given = (_from_tensors if path.suffix.lower() in TENSOR_SUFFIXES else _from_text)(model, path)
    is_single = isinstance(given, torch.Tensor | tuple | Mapping) or not isinstance(given, Iterable)
    if not (samples := [_with_inputs(model, x) for x in ([given] if is_single else given)]):
        raise OptionError("`calibration` has no samples")
    return samples


def _with_inputs(model: Model, inputs: Any) -> Model:
    args, kwargs = as_arguments(inputs)
    given, names = dict(zip(model.arguments, args, strict=False)) | dict(kwargs), ", ".join(model.arguments)
    first = next(iter(flatten(given, torch.is_tensor)[1].values()), None)
    if first is None or len(args) > len(model.arguments) or given.keys() - model.arguments.keys():
        raise OptionError(
            f"a sample for calibration must hold tensors for the model's inputs, which are {names}"
        )

    def argument(name: str, example: Any) -> Any:
        if name in given or not flatten(example, torch.is_tensor)[1]:
            return given.get(name, example)
        if name not in model.fills:
            raise OptionError(f"a sample for calibration lacks the input {name}")
        return example.new_full(first.shape, model.fills[name])

    return dataclasses.replace(
        model, arguments={x: argument(x, value) for x, value in model.arguments.items()}
    )


def _from_tensors(model: Model, path: Path) -> list[dict[str, torch.Tensor]]:
    """Tensors with no name go to the inputs in order. Their first dimension is cut into batches like the example's."""
    examples, found = model.tensors, read_tensors(path)
    names = [
        name if name in examples or (name and len(found) > 1) else other
        for (name, _), other in zip(found, examples, strict=False)
    ]
    if not found or len(found) > len(examples) or not examples.keys() >= set(names):
        raise OptionError(f"{path} must hold tensors for the model's inputs, which are {', '.join(examples)}")
    tensors = {name: x.to(examples[name]) for name, (_, x) in zip(names, found, strict=True)}
    if (
        len(lengths := {x.shape[:1] for x in tensors.values()}) > 1
        or lengths == {()}
        or not examples[names[0]].dim()
    ):
        return [tensors]
    batches = zip(*(x.split(len(examples[names[0]])) for x in tensors.values()), strict=True)
    return [dict(zip(names, batch, strict=True)) for batch in batches]


def _from_text(model: Model, path: Path) -> list[dict[str, torch.Tensor]]:
    text, module = read_text(path)[:_MOST_CHARACTERS], model.module
    if "input_ids" not in model.arguments or not (location := getattr(module, "name_or_path", None)):
        raise OptionError(
            f"{model.name} is no Hugging Face model of text, so calibrate it on a .npy, .npz or .safetensors file"
        )
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"{location} has no readable tokenizer: {first_line(error)}") from error
    positions = getattr(module.config.get_text_config(), "max_position_embeddings", None) or SAMPLE_TOKENS  # type: ignore[attr-defined]
    length = min(SAMPLE_TOKENS, positions, tokenizer.model_max_length)
    lines = "\n".join(text.splitlines())
    pieces = tokenizer([lines], truncation=True, max_length=length, return_overflowing_tokens=True).input_ids
    names = [name for name in model.arguments if name.endswith("input_ids")]
    device = model.arguments["input_ids"].device
    return [dict.fromkeys(names, torch.tensor([ids], device=device)) for ids in pieces[:MOST_SAMPLES]]
