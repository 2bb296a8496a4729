"""Opens the files, folders and IDs that models come from."""

from __future__ import annotations

import errno
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.options import OptionError
from tilewright.support.text import read_text

if TYPE_CHECKING:
    from tilewright.models.model import Model

MAX_STEPS = 20_000  # of a .tile file

_EXPORT = "torch.export.save(torch.export.export(model, example_inputs), 'model.pt2')"
_INSTEAD = f"Compile the .py file that builds the model, or export the model: {_EXPORT}"
_REFUSED = {
    "weights": f"holds a state dict or a pickle, and no graph. {_INSTEAD}",
    "onnx": f"is an ONNX model, which Tilewright does not read. Start from the PyTorch model. {_INSTEAD}",
    "torchscript": f"is a TorchScript model, which Tilewright does not read. {_INSTEAD}",
    "bundle": "is a bundle already. Use `tilewright run`, `bench` or `explain` on it, or tilewright.load",
    "truncated": "is truncated or damaged: it starts as a zip archive, but does not end as one",
    "not gguf": "is damaged, or no GGUF file: it does not start with GGUF",
    "empty": "is empty",
    "unknown": "is not a .pt2, .py or .tile file, a GGUF file or a Hugging Face folder",
}
_BY_SUFFIX = {
    ".py": "python",
    ".tile": "tile",
    ".onnx": "onnx",
    ".gguf": "not gguf",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".pkl"), "weights"),
}
_BY_MEMBER = {
    "manifest.json": "bundle",
    "archive_format": "exported",
    "serialized_exported_program.json": "exported",
    "constants.pkl": "torchscript",
    "data.pkl": "weights",
}
_MODEL_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]*$")
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|#.*')
_STEP = re.compile(r"\b(?:def|call)\b(?!')")


def kind_of(location: str) -> tuple[str, Path, str | None]:
    """The kind of a location, its path, and the name after `file.py:`. It imports no torch, so is quick."""
    path, name = Path(location).expanduser(), None
    if not os.path.exists(path) and (found := re.fullmatch(r"(.*\.py):([^:/]+)", location, re.IGNORECASE)):
        path, name = Path(found[1]).expanduser(), found[2]
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise ValueError(f"{path} is a folder with no config.json, so it is not a Hugging Face model")
        return "pretrained", path, None
    if not path.exists():
        is_local = _FILE_SUFFIX.search(path.name) or (len(path.parts) > 1 and path.parent.is_dir())
        if _MODEL_ID.fullmatch(location) and not is_local:
            return "pretrained", path, None
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return _kind_of_file(path), path, name


def _kind_of_file(path: Path) -> str:
    if not path.is_file():
        return "unknown"
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        return "empty"
    if start.startswith(b"PK\3\4"):
        try:
            with zipfile.ZipFile(path) as archive:
                members = {name.rpartition("/")[2] for name in archive.namelist()}
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            return "truncated"
        return next((kind for member, kind in _BY_MEMBER.items() if member in members), "unknown")
    if start.startswith(b"GGUF"):
        return "gguf"
    if path.suffix.lower() in _BY_SUFFIX:
        return _BY_SUFFIX[path.suffix.lower()]
    if start[0] == 0x80 or start[8:10] == b'{"':  # a pickle, or safetensors
        return "weights"
    return "onnx" if start[0] == 8 else "tile" if start.startswith(b"tilewright ") else "unknown"


def check_kind(location: str) -> tuple[str, Path, str | None]:
    """The result of `kind_of`. Raises for what is no model, or has too many steps to be worth parsing."""
    kind, path, name = kind_of(location)
    if kind in _REFUSED:
        raise ValueError(f"{path} {_REFUSED[kind]}")
    steps = len(_STEP.findall(_STRING_OR_COMMENT.sub(" ", read_text(path)))) if kind == "tile" else 0
    if steps > MAX_STEPS:
        raise ValueError(f"{path}: it has {steps} steps; the limit is {MAX_STEPS}")
    return kind, path, name


def open_model(
    location: str | os.PathLike[str],
    inputs: Sequence[str] = (),
    sizes: Mapping[str, int] | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """The model at a location. `inputs` are such as "x=f32[batch,3]"; `sizes` are of its dynamic dimensions."""
    kind, path, name = check_kind(os.fspath(location))
    if kind in ("exported", "tile") and (inputs or dtype):
        raise OptionError(f"{path} states its own inputs and types, so --input and --dtype do not apply")

    import torch

    from tilewright.models.exported import open_exported
    from tilewright.models.hugging_face import open_pretrained
    from tilewright.models.input_specs import parse_dtype, parse_spec
    from tilewright.models.python_file import open_python

    for spec in inputs:
        parse_spec(spec)
    floats, sizes = parse_dtype(dtype) if dtype else None, sizes or {}
    if floats and not floats.is_floating_point:
        raise OptionError(f"a model can't be converted to {dtype}; for quantised weights, use --weights")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if kind in ("pretrained", "gguf"):
            return open_pretrained(str(path), inputs, sizes, floats or torch.float32, trust_remote_code)
        if kind == "exported":
            return open_exported(path).resized(sizes)
        if kind == "tile":
            from tilewright.models.tile_file import open_tile

            return open_tile(path, sizes)
        model = open_python(path, name, inputs, sizes)
        return model.converted(floats) if floats else model
