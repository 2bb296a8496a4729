"""What low precision costs, against the original model."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.report import Loss
from tilewright.support.compare import relative_error
from tilewright.support.pytrees import flatten


def loss_between(got: Any, want: Any, inputs: str) -> Loss:
    """The largest relative error of a float result, and for one named `logits` how the predictions differ."""
    ours, leaves = (flatten(x, lambda _: True)[1] for x in (got, want))
    theirs = {path: x for path, x in leaves.items() if torch.is_tensor(x) and x.is_floating_point()}
    error = max((relative_error(ours[path], x) for path, x in theirs.items()), default=0.0)
    path = next((x for x in theirs if x.rpartition(".")[2] == "logits" and theirs[x].shape[-1:] > (1,)), None)
    if path is None:
        return Loss(inputs, error)
    rounded, original = (x[path].cpu().float().log_softmax(-1) for x in (ours, theirs))
    terms = torch.where(original.isfinite(), original.exp() * (original - rounded), 0)
    agreement = (rounded.argmax(-1) == original.argmax(-1)).float().mean()
    return Loss(inputs, error, float(terms.sum(-1).mean()), float(agreement))
