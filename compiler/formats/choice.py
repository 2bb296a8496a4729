"""Turns the options into a storage for each weight of a graph."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from tilewright.ir.expr import Tensor
from tilewright.ir.program import Program
from tilewright.options import AUTO, Options
from tilewright.passes.formats import format_named
from tilewright.passes.quantise import Storage
from tilewright.passes.weights import Matrix, expose_weights, find_matrices


class FormatWarning(UserWarning):
    """The `weights` option had less effect than it asked for."""


@dataclass(frozen=True)
class Sample:
    """One real call of the graph that a program was made from."""

    graph: fx.GraphModule
    inputs: Sequence[Any]  # by position; None where a value is not known
    phase: str = "inference"  # or "forward" or "backward", in training
    decided: dict[str, Storage] = field(
        default_factory=dict
    )  # a backward graph must round as its forward did


def choose_storage(
    program: Program, options: Options, names: Mapping[int, str], sample: Sample | None
) -> dict[Tensor, Storage]:
    """`names` has the inputs that never change, by position."""
    positions = {x: i for i in names if isinstance(x := program.inputs[i], Tensor) and _is_candidate(x)}
    if sample and sample.phase == "backward":
        return {x: sample.decided[names[i]] for x, i in positions.items() if names[i] in sample.decided}
    matrices = find_matrices(expose_weights(program, positions), positions)
    values = {x: sample.inputs[positions[x]] if sample else None for x in matrices}
    spared = _spared(values)
    spellings = {x: _spellings(names[positions[x]], matrix) for x, matrix in matrices.items()}
    patterns = options.weights if isinstance(options.weights, Mapping) else {"*": options.weights}
    infers = not sample or sample.phase == "inference"

    storages, automatic = {}, {}
    for weight, matrix in matrices.items():
        applying = (p for p in patterns if not (p == "*" and weight in spared))
        wanted = next((patterns[p] for p in applying if _matches(p, spellings[weight])), None)
        if wanted is None:
            continue
        storages[weight] = storage = Storage(
            name=names[positions[weight]],
            format=format_named("bf16" if wanted == AUTO else wanted),
            arrangement=matrix.arrangement,
            activations=options.activations if infers else None,
            rotate=options.hadamard,
            frees_source=options.free_weights,
        )
        if wanted == AUTO:
            automatic[positions[weight]] = storage
    if automatic:
        from tilewright.formats.budget import allot

        by_position = {position: weight for weight, position in positions.items()}
        for position, allotted in allot(automatic, sample, options).items():
            weight = by_position[position]
            if allotted is None:
                del storages[weight]
            else:
                storages[weight] = allotted if infers else replace(allotted, activations=None)
    if sample:
        sample.decided.update({storage.name: storage for storage in storages.values()})
        _warn_of_no_effect(patterns, spellings.values(), sample, bool(matrices))
    return storages


def _is_candidate(tensor: Tensor) -> bool:
    is_fixed = all(isinstance(size, int) and size > 0 for size in tensor.shape)
    return tensor.dtype.is_float and len(tensor.shape) >= 2 and is_fixed


def _spared(values: Mapping[Tensor, Any]) -> set[Tensor]:
    """What only a pattern of its own quantises: buffers, and the few trainable weights of a frozen model."""
    known = {x: value for x, value in values.items() if value is not None}
    buffers = {x for x, value in known.items() if not isinstance(value, torch.nn.Parameter)}
    trainable = {x for x, value in known.items() if value.requires_grad}
    are_adapters = 2 * sum(known[x].numel() for x in trainable) < sum(
        value.numel() for x, value in known.items() if x not in buffers
    )
    return buffers | trainable if are_adapters else buffers


def _spellings(name: str, matrix: Matrix) -> list[list[str]]:
    """A tied weight is also known by each module that uses it."""
    attribute = name.rpartition(".")[2]
    others = (f"{module}.{attribute}" for module in matrix.modules if len(matrix.modules) > 1)
    return [spelling.split(".") for spelling in (name, *others)]


def _matches(pattern: str, spellings: list[list[str]]) -> bool:
    """Any run of a name's parts, since a name starts wherever compiling did, and a module stands for its weights."""
    runs = (
        ".".join(parts[first:stop])
        for parts in spellings
        for first in range(len(parts))
        for stop in range(first + 1, len(parts) + 1)
    )
    return any(fnmatch.fnmatchcase(run, pattern) for run in runs)


def _warn_of_no_effect(
    patterns: Iterable[str], spellings: Iterable[list[list[str]]], sample: Sample, has_matrices: bool
) -> None:
    everything = [spelling for of_weight in spellings for spelling in of_weight]
    if has_matrices:
        for pattern in patterns:
            if not _matches(pattern, everything):
                warnings.warn(
                    f"the pattern {pattern!r} matches no weight of this graph", FormatWarning, stacklevel=2
                )
    elif sample.phase == "forward" and any(
        isinstance(x, torch.nn.Parameter) and x.dim() > 1 for x in sample.inputs
    ):
        message = (
            "weights that need gradients are not quantised: use torch.no_grad(), or requires_grad_(False)"
        )
        warnings.warn(message, FormatWarning, stacklevel=2)
