"""`weights="auto"`: gives out formats under a budget of size or of error, by each layer's measured sensitivity."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from tilewright.options import DEFAULT_WEIGHT_BITS, OptionError, Options
from tilewright.passes.quant.formats import Format, format_named
from tilewright.passes.quantise import QuantSpec
from tilewright.quant.matrices import as_matrices, as_weight
from tilewright.quant.packer import check_weight
from tilewright.quant.rounding import round_to, values_of
from tilewright.quant.sample import Sample, measured_for
from tilewright.quant.sensitivity import Calibration, Sensitivity

SAMPLED_ROWS = 64
ACTIVATION_SHARE = 0.25  # of the weights' error, which rounded activations may add
MAX_CHECKS = 4

# The formats that "auto" chooses from. Smaller groups are left out: one more bit in each code buys more.
_INTEGERS = [f"int{bits}{kind}" for bits in range(2, 9) for kind in ("", "g64sym", "g64")]
_CANDIDATES = [format_named(name) for name in (*_INTEGERS, "bf16")]


@dataclass(frozen=True)
class _Choice:
    format: Format | None  # None leaves the weight as it is
    bits: float
    error: float


Choices = dict[int, _Choice]


def allot(
    wanted: Mapping[int, QuantSpec], sample: Sample | None, options: Options
) -> dict[int, QuantSpec | None]:
    """How to store each weight within the budget, by the position of its input.

    Of what is `wanted`, this changes the format, and whether activations stay wide. The error of those that do not is
    estimated for the finest rounding, so they get that.
    """
    if sample is None or any(x is None for x in sample.inputs):
        raise OptionError("weights='auto' needs sample inputs that are plain tensors")
    key = (options.weight_bits, options.weight_error, options.activations)
    known = {position: measured_for(sample.inputs[position]) for position in wanted}
    if new := {position: storage for position, storage in wanted.items() if key not in known[position]}:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for position, outcome in _allot(new, sample, options).items():
                known[position][key] = outcome
    specs: dict[int, QuantSpec | None] = {}
    for position, spec in wanted.items():
        format, narrow = known[position][key]
        activations = spec.activations if narrow else None
        specs[position] = format and replace(spec, format=format, activations=activations, is_sensitive=True)
    return specs


def _allot(
    wanted: Mapping[int, QuantSpec], sample: Sample, options: Options
) -> dict[int, tuple[Format | None, bool]]:
    weights = {position: sample.inputs[position].detach() for position in wanted}
    for position, weight in weights.items():
        check_weight(wanted[position].name, weight, wanted[position].format)
    assert sample.graph
    calibration = Calibration(sample.graph, sample.inputs)
    found = calibration.sensitivities({position: storage.arrangement for position, storage in wanted.items()})
    ladders = {i: _ladder(as_matrices(weights[i], wanted[i].arrangement), found[i]) for i in wanted}

    def measure(choices: Choices) -> float:
        rounded = {i: _rounded(weights[i], wanted[i], x.format) for i, x in choices.items() if x.format}
        return calibration.error(rounded)

    if options.weight_error is None:
        count = sum(weight.numel() for weight in weights.values())
        choices = _within_size(ladders, options.weight_bits or DEFAULT_WEIGHT_BITS, count)
    else:
        limit = options.weight_error ** (1 if calibration.gives_logits else 2)
        choices = _within_error(ladders, limit, measure)

    room, narrow = ACTIVATION_SHARE * sum(choice.error for choice in choices.values()), set()
    for position in sorted(wanted, key=lambda i: found[i].activations / weights[i].numel()):
        if found[position].activations <= room:
            room -= found[position].activations
            narrow.add(position)
    return {position: (choice.format, position in narrow) for position, choice in choices.items()}


def _rounded(weight: torch.Tensor, storage: QuantSpec, format: Format) -> torch.Tensor:
    values = values_of(round_to(as_matrices(weight, storage.arrangement), format, 2), format, 2)
    return as_weight(values, storage.arrangement, weight)


def _ladder(matrices: torch.Tensor, sensitivity: Sensitivity) -> list[_Choice]:
    """The choices on the lower convex hull of size and error, smallest first."""
    rows, total = matrices.flatten(0, 1), float(sensitivity.rows.sum())
    if not math.isfinite(total):
        raise OptionError("weights='auto' met NaN or infinity in the model's results on the sample inputs")
    generator = torch.Generator().manual_seed(0)
    picks = torch.multinomial(sensitivity.rows + 1e-38, SAMPLED_ROWS, True, generator=generator)
    drawn = rows[picks].float().cpu()
    choices = [_Choice(None, 8 * rows.nbytes, 0)]
    for format in _CANDIDATES:
        noise = (values_of(round_to(drawn, format, 1), format, 1) - drawn).square().mean(0)
        error = total * float(noise @ sensitivity.depth)
        choices.append(_Choice(format, len(rows) * format.bits_in(rows.shape[1]), error))
    hull = [min(choices, key=lambda choice: (choice.bits, choice.error))]
    while better := [x for x in choices if x.bits > hull[-1].bits and x.error < hull[-1].error]:
        hull.append(max(better, key=lambda choice: _gain(hull[-1], choice)))
    return hull


def _gain(before: _Choice, after: _Choice) -> float:
    return (before.error - after.error) / (after.bits - before.bits)


def _upgrades(ladders: Mapping[int, list[_Choice]]) -> Iterator[tuple[int, _Choice, _Choice]]:
    """Every step up every ladder, from the one that removes most error for each bit."""
    steps = ([(i, a, b) for a, b in pairwise(rungs)] for i, rungs in ladders.items())
    return heapq.merge(*steps, key=lambda step: -_gain(*step[1:]))


def _within_size(ladders: Mapping[int, list[_Choice]], bits: float, count: int) -> Choices:
    choices = {position: rungs[0] for position, rungs in ladders.items()}
    room = bits * count - sum(choice.bits for choice in choices.values())
    if room < 0:
        least = bits - room / count
        raise OptionError(f"weight_bits can't be {bits}: these weights need at least {least:.2f}")
    for position, before, after in _upgrades(ladders):
        if choices[position] is before and after.bits - before.bits <= room:
            choices[position], room = after, room - (after.bits - before.bits)
    return choices


def _within_error(
    ladders: Mapping[int, list[_Choice]], limit: float, measure: Callable[[Choices], float]
) -> Choices:
    """Formats within an error budget. Each result is measured, and the aim lowered if it falls short."""
    choices = {position: rungs[0] for position, rungs in ladders.items()}
    upgrades, aim = _upgrades(ladders), limit
    estimate = sum(choice.error for choice in choices.values())
    for _ in range(MAX_CHECKS):
        while estimate > aim and (step := next(upgrades, None)):
            position, before, choices[position] = step
            estimate -= before.error - choices[position].error
        if (measured := measure(choices)) <= limit:
            return choices
        aim = 0.9 * estimate * limit / measured
    return dict.fromkeys(ladders, _Choice(None, math.inf, 0))
