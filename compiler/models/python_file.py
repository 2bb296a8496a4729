"""Models in `.py` files. Opening one runs it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import linecache
import sys
import tokenize
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.models.input_specs import described_model
from tilewright.models.model import Model, ModelError, model_of, parameters_of, with_token_dims
from tilewright.models.neighbours import Neighbours
from tilewright.options import OptionError
from tilewright.support.text import MAX_TEXT_BYTES, read_text


def open_python(path: Path, name: str | None, inputs: Sequence[str], sizes: Mapping[str, int]) -> Model:
    neighbours = Neighbours(path)
    with neighbours.first():
        return dataclasses.replace(_model_in(path, name, inputs, sizes), running=neighbours.first)


def _model_in(path: Path, name: str | None, inputs: Sequence[str], sizes: Mapping[str, int]) -> Model:
    names = vars(_executed(path))
    if name and name not in names:
        raise ModelError(f"{path} does not define {name}")
    name = name or "Model"
    if name not in names:
        raise ModelError(
            f"{path} does not define Model. Define Model, get_inputs() and get_init_inputs(), or name the model"
            f" and its inputs: {path}:NAME --input 'x=f32[batch,3,224,224]'"
        )
    if not inputs and "get_inputs" not in names:
        raise OptionError(
            f"{path} has no get_inputs(); describe each input: --input 'x=f32[batch,3,224,224]'"
        )
    with _blaming(path):
        torch.manual_seed(0)
        function = _instantiate(names[name], names)
        torch.manual_seed(0)
        example = () if inputs else names["get_inputs"]()
    if not callable(function):
        raise ModelError(f"{name} in {path} is a {type(function).__name__}, not a module or a function")
    if inputs:
        return described_model(function, path.stem, inputs, sizes)
    return with_token_dims(model_of(function, *as_arguments(example), path.stem)).resized(sizes)


def as_arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments, from one tensor, a sequence or a mapping."""
    if isinstance(example, Mapping):
        return (), dict(example)
    if torch.is_tensor(example):
        return (example,), {}
    if isinstance(example, tuple | list):
        return tuple(example), {}
    raise ModelError(f"example inputs are a tensor, a tuple, a list or a dict, not {type(example).__name__}")


def _instantiate(item: Any, names: Mapping[str, Any]) -> Any:
    """The model that an item stands for. A class is constructed, and a function of no arguments is called."""
    if isinstance(item, type):
        args, kwargs = as_arguments(names.get("get_init_inputs", tuple)() or ())
        item = item(*args, **kwargs)
    elif isinstance(item, types.FunctionType) and all(p.default is not p.empty for p in parameters_of(item)):
        item = item()
    return item.eval() if isinstance(item, torch.nn.Module) else item


def run_file(path: Path) -> types.ModuleType:
    """Runs a file as a module that imports the files beside it, with torch's seed at 0."""
    with Neighbours(path).first():
        return _executed(path)


def _executed(path: Path) -> types.ModuleType:
    encoding = "utf-8"
    with contextlib.suppress(SyntaxError), path.open("rb") as source:  # a `# coding:` line may name another
        encoding = tokenize.detect_encoding(lambda: source.readline(MAX_TEXT_BYTES))[0]
    text, file = read_text(path, encoding), str(path.resolve())
    module = types.ModuleType(f"model_{hashlib.sha256(file.encode(errors='replace')).hexdigest()[:8]}")
    module.__file__ = file
    sys.modules[module.__name__] = module
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    with _blaming(path):
        torch.manual_seed(0)
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    file = str(path.resolve())
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, SyntaxError) and error.filename == file:
            shown = f"\n  {error.text.rstrip()}\n  {' ' * ((error.offset or 1) - 1)}^" if error.text else ""
            raise ModelError(f"{path}, line {error.lineno}: {error.msg}{shown}") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f"{path}, line {frames[-1].lineno}" if frames else str(path)
        raise ModelError(f"{place}: {type(error).__name__}: {error}") from error
