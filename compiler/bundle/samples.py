"""The uses that a bundle's compile makes of samples for calibration."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch

from tilewright.bundle.export import Traced, place_of
from tilewright.bundle.signature import InputError
from tilewright.models.exported import first_line
from tilewright.models.model import Model, ModelError
from tilewright.support.progress import counted

ENOUGH_TO_SPARE_ONE = 4

Judged = tuple[Model, str]  # the inputs on which the loss is measured, and their description


def split_samples(samples: Sequence[Model]) -> tuple[Sequence[Model], Judged | None]:
    """The samples to fit to, and the one to measure the loss on. That is the first, since the last may be short."""
    if len(samples) >= ENOUGH_TO_SPARE_ONE:
        return samples[1:], (samples[0], "a sample that was kept out of calibration")
    return samples, (samples[0], "a sample that it was calibrated on") if samples else None


def run_in_eager(samples: Sequence[Model], traced: Traced) -> None:
    """Runs the model on each sample. What it writes to its buffers, and the random generator, are then put back."""
    with contextlib.ExitStack() as restore:
        restore.enter_context(torch.random.fork_rng(devices=[]))
        for name, x in zip(traced.names, traced.constants, strict=True):
            if name in traced.state:
                restore.callback(x.copy_, x.clone())
        for sample in counted("calibrating on sample", samples):
            args, kwargs = sample.example()
            try:
                with sample.running():
                    sample.module(*args, **kwargs)
            except Exception as error:
                problem = (
                    f"{sample.name} fails on a sample for calibration{place_of(error)}: {first_line(error)}"
                )
                raise ModelError(problem) from error


def with_example_from(traced: Traced, model: Model, samples: Sequence[Model]) -> Traced:
    """Gives `weights="auto"` the first sample that the graph takes to measure on, in place of the example."""
    for sample in samples:
        with contextlib.suppress(InputError):
            leaves = traced.signature.leaves(
                *(_as_step(model.step, sample) if model.step else sample).example()
            )
            traced.signature.fit(traced.signature.shapes(leaves))
            return replace(traced, example=(*leaves, *traced.example[len(leaves) :]))
    return traced


def _as_step(step: Model, sample: Model) -> Model:
    if step.functions or (ids := sample.arguments["input_ids"]).dim() != 2:
        raise InputError("the sample is no causal model's matrix of tokens")
    batch, length = ids.shape
    step = step.resized({"batch": batch, "length": length, "total": length})
    positions = torch.arange(length, device=ids.device).repeat(batch, 1)
    return replace(step, arguments=step.arguments | {"input_ids": ids, "position_ids": positions})
