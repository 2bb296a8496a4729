"""Turns the options into a storage for each weight of a graph."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tilewright.ir.expr import Tensor
from tilewright.ir.program import Program
from tilewright.options import AUTO, Options
from tilewright.passes.quant.activations import has_coarse_scales
from tilewright.passes.quant.formats import format_named
from tilewright.passes.quant.weights import expose_weights, find_matrices, read_in_aten
from tilewright.passes.quantise import QuantSpec
from tilewright.quant.coded import codes_of
from tilewright.quant.sample import Sample


class FormatWarning(UserWarning):
    """The `weights` option had less effect than it asked for."""


def choose_storage(
    program: Program, options: Options, names: Mapping[int, str], sample: Sample | None
) -> dict[Tensor, QuantSpec]:
    """The format and the options of each weight to quantise. `names` has the inputs that never change, by position."""
    positions = {x: i for i in names if isinstance(x := program.inputs[i], Tensor) and _is_candidate(x)}
    if sample and sample.phase == "backward":
        return {x: sample.decided[names[i]] for x, i in positions.items() if names[i] in sample.decided}
    matrices = find_matrices(expose_weights(program, positions), positions)
    calls = {x: call for x, call in read_in_aten(program).items() if x in positions}
    spared = _spared({x: sample.inputs[positions[x]] for x in (*matrices, *calls)} if sample else {})
    spellings = {
        x: _spellings(names[i], matrices[x].modules if x in matrices else ()) for x, i in positions.items()
    }
    patterns = options.weight_patterns
    activations = options.activations if not sample or sample.phase == "inference" else None

    def wanted(weight: Tensor) -> str | None:
        applying = (p for p in patterns if not (p == "*" and weight in spared))
        return next((patterns[p] for p in applying if _matches(p, spellings[weight])), None)

    formats = {weight: name for weight in matrices if (name := wanted(weight))}
    given = {x: codes for x in matrices if sample and (codes := codes_of(sample.inputs[positions[x]]))}
    # A checkpoint's weights keep their codes, unless another format was asked for.
    chosen = {x: codes.format for x, codes in given.items() if codes.arrangement == matrices[x].arrangement}
    chosen |= {weight: format_named("bf16" if name == AUTO else name) for weight, name in formats.items()}
    storages = {
        weight: QuantSpec(
            name=names[positions[weight]],
            format=format,
            arrangement=matrices[weight].arrangement,
            activations=activations,
            rotate=options.hadamard,
            frees_source=options.free_weights,
            balance=bool(sample and sample.is_calibrated) and not options.batch_invariant,
        )
        for weight, format in chosen.items()
    }
    coarse = [
        x for x, spec in storages.items() if spec.activations == "int8" and has_coarse_scales(spec.format)
    ]
    if coarse and sample:
        from tilewright.quant.outliers import layers_with_outliers

        found = layers_with_outliers(sample, [positions[x] for x in coarse])
        storages |= {x: replace(storages[x], is_sensitive=True) for x in coarse if positions[x] in found}
    if automatic := [weight for weight, name in formats.items() if name == AUTO]:
        from tilewright.quant.mixed_precision import allot

        allotted = allot({positions[x]: storages.pop(x) for x in automatic}, sample, options)
        storages |= {x: storage for x in automatic if (storage := allotted[positions[x]])}

    if left := [x for x in calls if wanted(x) or (sample and codes_of(sample.inputs[positions[x]]))]:
        origins = calls[left[0]].origins
        reason = f"{origins[0].op} reads them in ATen" if origins else "a branch or a loop reads them"
        first = names[positions[left[0]]]
        _warn(f"{len(left)} weights, such as {first}, are not quantised: {reason}")
    for pattern in patterns if matrices else ():
        if not any(_matches(pattern, of_weight) for of_weight in spellings.values()):
            _warn(f"the pattern {pattern!r} matches no weight of this graph")
    if sample:
        sample.decided.update({storage.name: storage for storage in storages.values()})
        has_weights = any(isinstance(x, torch.nn.Parameter) and x.dim() > 1 for x in sample.inputs)
        if sample.phase == "forward" and has_weights and not storages and not calls:
            _warn(
                "weights that need gradients are not quantised: use torch.no_grad(), or requires_grad_(False)"
            )
    return storages


def _warn(message: str) -> None:
    warnings.warn(message, FormatWarning, stacklevel=2)


def _is_candidate(tensor: Tensor) -> bool:
    is_fixed = all(isinstance(size, int) and size > 0 for size in tensor.shape)
    return tensor.dtype.is_float and len(tensor.shape) >= 2 and is_fixed


def _spared(values: Mapping[Tensor, Any]) -> set[Tensor]:
    """What only a pattern of its own quantises: buffers, and the few trainable weights of a frozen model."""
    known = {x: value for x, value in values.items() if value is not None}
    buffers = {x for x, value in known.items() if not isinstance(value, torch.nn.Parameter)}
    trainable = {x for x, value in known.items() if value.requires_grad}
    parameter_count = sum(value.numel() for x, value in known.items() if x not in buffers)
    are_adapters = 2 * sum(known[x].numel() for x in trainable) < parameter_count
    return buffers | trainable if are_adapters else buffers


def _spellings(name: str, modules: Sequence[str]) -> list[list[str]]:
    """The names of a weight, each split at its dots. A tied weight is also known by each module that uses it."""
    attribute = name.rpartition(".")[2]
    others = (f"{module}.{attribute}" for module in modules if len(modules) > 1)
    return [spelling.split(".") for spelling in (name, *others)]


def _matches(pattern: str, spellings: list[list[str]]) -> bool:
    """Whether the pattern matches any consecutive parts of a name.

    A name starts wherever compiling did, and a module stands for its weights.
    """
    runs = (
        ".".join(parts[first:stop])
        for parts in spellings
        for first in range(len(parts))
        for stop in range(first + 1, len(parts) + 1)
    )
    return any(fnmatch.fnmatchcase(run, pattern) for run in runs)
