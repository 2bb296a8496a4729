"""The options of the backend."""

from __future__ import annotations

import dataclasses
import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

TUNE = ("predict", "search")
CPU_TARGETS = ("cpu", "cpu:avx2", "cpu:avx512", "cpu:neon", "cpu:apple")
_GPU_TARGET = re.compile(r"cuda(:\d{2,3})?|hip(:gfx[0-9a-f]{3,4})?")

MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"tune": "search", "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"tune": "search"},
}


class OptionError(ValueError):
    pass


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    tune: str = "predict"
    budget: float = 45
    library: bool = True
    strict: bool = False
    target: str | None = None
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        for name in ("freeze", "library", "strict", "cuda_graphs"):
            self._require(name, isinstance(getattr(self, name), bool), "False, True")
        self._require("tune", self.tune in TUNE, ", ".join(map(repr, TUNE)))
        is_number = isinstance(self.budget, int | float) and not isinstance(self.budget, bool)
        self._require("budget", is_number and 0 < self.budget < math.inf, "a positive number of seconds")
        named = (None, *CPU_TARGETS, "interpreter")
        known = self.target in named or (isinstance(self.target, str) and _GPU_TARGET.fullmatch(self.target))
        self._require(
            "target", known, f"{', '.join(map(repr, named))}, or a GPU such as 'cuda:90' or 'hip:gfx942'"
        )

    def _require(self, name: str, holds: object, valid: str) -> None:
        if not holds:
            raise OptionError(f"option {name!r} can't be {getattr(self, name)!r}; valid values: {valid}")


def parse_options(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    if mode is not None and mode not in MODES:
        raise OptionError(f"unknown mode {mode!r}; valid modes: {', '.join(MODES)}")
    names = [field.name for field in dataclasses.fields(Options)]
    for name in options or {}:
        if name not in names:
            guess = "".join(
                f" (did you mean {near!r}?)" for near in difflib.get_close_matches(str(name), names, 1)
            )
            raise OptionError(f"unknown option {name!r}{guess}; valid options: {', '.join(names)}")
    return Options(**{**MODES[mode or "default"], **(options or {})})
