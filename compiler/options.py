"""The options of the backend."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.passes.errors import did_you_mean
from tilewright.support.targets import CPU_TARGETS, is_target

TUNE = ("predict", "search")
ACTIVATIONS = (None, "int8", "fp8")
AUTO = "auto"
DEFAULT_WEIGHT_BITS = 6

MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"tune": "search", "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"tune": "search"},
}


class OptionError(ValueError):
    """An option is unknown, has a wrong value, or can't apply here."""


@dataclass(frozen=True)
class Options:
    """The options of a compile, checked as they are made. docs/usage.md describes each."""

    freeze: bool = False
    tune: str = "predict"
    budget: float = 45
    library: bool = True
    strict: bool = False
    target: str | None = None
    cuda_graphs: bool = False
    weights: str | Mapping[str, str | None] | None = None
    activations: str | None = None
    hadamard: bool = False
    weight_bits: float | None = None
    weight_error: float | None = None
    free_weights: bool = False
    batch_invariant: bool = False
    winograd: bool = True

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(self) if isinstance(field.default, bool)):
            self._require(name, isinstance(getattr(self, name), bool), "False, True")
        self._require("tune", self.tune in TUNE, ", ".join(map(repr, TUNE)))
        self._require("budget", _is_positive(self.budget), "a positive number of seconds")
        named = ", ".join(map(repr, (None, *CPU_TARGETS, "interpreter")))
        known = self.target is None or is_target(self.target)
        self._require("target", known, f"{named}, or a GPU such as 'cuda:90' or 'hip:gfx942'")
        self._check_formats()

    @property
    def weight_patterns(self) -> Mapping[str, str | None]:
        return self.weights if isinstance(self.weights, Mapping) else {"*": self.weights}

    @property
    def chooses_formats(self) -> bool:
        return AUTO in self.weight_patterns.values()

    @property
    def measures_sample(self) -> bool:
        """Whether the graph is run on its first inputs, to choose formats or how finely to round activations."""
        if self.chooses_formats or self.activations != "int8":
            return self.chooses_formats
        from tilewright.passes.quant.activations import has_coarse_scales
        from tilewright.passes.quant.formats import format_named

        return any(has_coarse_scales(format_named(name)) for name in self.weight_patterns.values() if name)

    @property
    def for_bodies(self) -> Options:
        """The options of a branch or a loop's step, whose weights keep their format and which is never replayed."""
        kept = ("freeze", "tune", "budget", "library", "strict", "target", "batch_invariant", "winograd")
        return Options(**{name: getattr(self, name) for name in kept})

    def _check_formats(self) -> None:
        for pattern, name in self.weight_patterns.items():
            self._require("weights", isinstance(pattern, str), "a format, or formats by pattern")
            if name is not None and name != AUTO:
                from tilewright.passes.quant.formats import FormatError, format_named

                try:
                    format_named(name)
                except FormatError as error:
                    where = f" for {pattern!r}" if isinstance(self.weights, Mapping) else ""
                    raise OptionError(f"option 'weights'{where}: {error}") from None
        self._require("activations", self.activations in ACTIVATIONS, ", ".join(map(repr, ACTIVATIONS)))
        budgets = [name for name in ("weight_bits", "weight_error") if getattr(self, name) is not None]
        for name in budgets:
            self._require(name, _is_positive(getattr(self, name)), "a positive number")
        if len(budgets) > 1:
            raise OptionError("give one of the options 'weight_bits' and 'weight_error', not both")
        needs = {
            **dict.fromkeys(budgets, ("weights='auto'", self.chooses_formats)),
            **dict.fromkeys(("activations", "free_weights"), ("the option 'weights'", bool(self.weights))),
            "hadamard": ("the option 'activations'", bool(self.activations)),
        }
        for name, (needed, is_given) in needs.items():
            if getattr(self, name) and not is_given:
                raise OptionError(f"option {name!r} needs {needed}")

    def _require(self, name: str, holds: object, valid: str) -> None:
        if not holds:
            raise OptionError(f"option {name!r} can't be {getattr(self, name)!r}; valid values: {valid}")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def parse_options(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    """The options that a user's dict and a `torch.compile` mode ask for. A weight format turns on `freeze`."""
    if mode is not None and mode not in MODES:
        raise OptionError(f"unknown mode {mode!r}; valid modes: {', '.join(MODES)}")
    names = [field.name for field in dataclasses.fields(Options)]
    for name in options or {}:
        if name not in names:
            guess = did_you_mean(name, names)
            raise OptionError(f"unknown option {name!r}{guess}; valid options: {', '.join(names)}")
    parsed = Options(**{**MODES[mode or "default"], **(options or {})})
    return dataclasses.replace(parsed, freeze=True) if parsed.weights else parsed
