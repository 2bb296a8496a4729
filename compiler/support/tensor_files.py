"""Reads tensors from `.npy`, `.npz` and `.safetensors` files. No pickle is ever read."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

TENSOR_SUFFIXES = (".npy", ".npz", ".safetensors")


def read_tensors(path: Path) -> list[tuple[str | None, torch.Tensor]]:
    """The tensors in a file, each with its name if the file gives it one."""
    try:
        if path.suffix.lower() == ".safetensors":
            return list(safetensors.torch.load_file(path).items())
        loaded = np.load(path, allow_pickle=False)
        arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        tensors = {name: torch.from_numpy(x.astype(x.dtype.newbyteorder("="))) for name, x in arrays.items()}
        return [(None if re.fullmatch(r"arr_\d+", name) else name, x) for name, x in tensors.items()]
    except OSError:
        raise
    except Exception as error:
        reason = "it holds something else, or Python objects" if "pickle" in str(error) else str(error)
        raise ValueError(f"{path} is not a whole {path.suffix.lower()} file of numbers: {reason}") from error
