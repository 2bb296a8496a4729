"""Tilewright: a tile-level compiler and autotuner for PyTorch programs.

Use it as `torch.compile(model, backend="tilewright")`, which needs no import.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.explaining import explain
    from tilewright.runtime.frozen import refresh

__all__ = ["explain", "refresh"]

# Importing torch takes seconds, so each name is loaded when it is first used.
_MODULES = {"explain": "tilewright.explaining", "refresh": "tilewright.runtime.frozen"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
