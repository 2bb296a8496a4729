"""A bundle's inputs and results, in `.npy`, `.npz` and `.safetensors` files."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from tilewright.bundle.bundle import Bundle
from tilewright.bundle.format.archive import write_safetensors
from tilewright.bundle.signature import InputError, type_name
from tilewright.cli.common import WrongUse
from tilewright.support.files import write_file
from tilewright.support.pytrees import flatten
from tilewright.support.tensor_files import read_tensors


def read_inputs(bundle: Bundle, files: list[tuple[str | None, Path]]) -> dict[str, Any]:
    """The bundle's inputs by name. Those left take, in order, unnamed tensors and lone ones with an unknown name."""
    types = bundle.input_types
    given: dict[str, Any] = {}
    unnamed = []
    for label, path in files:
        tensors = read_tensors(path)
        if label and len(tensors) != 1:
            raise WrongUse(f"{path} holds {len(tensors)} tensors, so it can't be the one input {label}")
        for name, tensor in ((label or name, tensor) for name, tensor in tensors):
            if name in given:
                raise WrongUse(f"{name} is given twice")
            if name and (name in types or label or len(tensors) > 1):
                given[name] = tensor
            else:
                unnamed.append(tensor)
    left = [name for name in types if name not in given]
    if len(unnamed) > len(left):
        expected = bundle.contents.manifest["inputs"]
        raise ValueError(f"got {len(given) + len(unnamed)} tensors, but expected {expected}")
    given |= zip(left, unnamed, strict=False)
    return {name: converted(name, x, types[name]) if name in types else x for name, x in given.items()}


def converted(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> Any:
    """The tensor in an input's type, where None is Python's `int`. Only from float to float may a value be rounded."""
    if dtype is None:
        if tensor.numel() != 1:
            raise InputError(f"{name}: expected an int, but got the shape {list(tensor.shape)}")
        return converted(name, tensor, torch.int64).item()
    if tensor.dtype is dtype or (tensor.is_complex() and not dtype.is_complex):  # the call refuses the latter
        return tensor
    result = tensor.to(dtype)
    if all(x.is_floating_point or x.is_complex for x in (dtype, tensor.dtype)):
        return result
    # The way back hides a change of sign, and float64 hides the last bits of large integers.
    changed = (result.real.to(tensor.dtype) != tensor) | (result.real.double() != tensor.double())
    if changed.any():
        place = changed.nonzero()[0].tolist()
        value = tensor[tuple(place)].item()
        raise InputError(
            f"{name}: expected {type_name(dtype)}, which can't hold the value {value} at {place}"
        )
    return result


def tensors_in(result: Any) -> dict[str, torch.Tensor]:
    """The tensors in a result, by the names that they are saved under. A KV cache is left out."""
    if isinstance(result, Mapping):
        result = {name: value for name, value in result.items() if name != "past_key_values"}
    leaves = flatten(result, lambda x: isinstance(x, torch.Tensor | int | float))[1]
    return {
        name if name[:1].isalpha() else f"output_{name}".rstrip("_"): torch.as_tensor(x).cpu().contiguous()
        for name, x in leaves.items()
    }


def write_tensors(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(tensors) != 1:
        raise WrongUse(f"a .npy file holds one tensor, but the results are {', '.join(tensors)}; use .npz")

    def write_array(file: IO[bytes], tensor: torch.Tensor) -> None:
        np.save(file, (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy())

    def write(file: IO[bytes]) -> None:
        if suffix == ".safetensors":
            write_safetensors(tensors, file)
        elif suffix == ".npy":
            write_array(file, *tensors.values())
        else:
            with zipfile.ZipFile(file, "w") as archive:
                for name, tensor in tensors.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        write_array(member, tensor)

    write_file(path, write)
