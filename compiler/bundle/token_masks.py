"""Makes transformers' processors that forbid some tokens find their mask once.

They search the whole vocabulary at each step, which takes as long as a small decoder does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import logits_process as theirs

# Whether each forbids its tokens, at a length of the sequence.
_IS_ACTIVE: dict[type, Callable[[Any, int], bool]] = {
    theirs.SuppressTokensLogitsProcessor: lambda x, length: True,
    theirs.SuppressTokensAtBeginLogitsProcessor: lambda x, length: length == x.begin_index,
    theirs.MinLengthLogitsProcessor: lambda x, length: length < x.min_length,
    theirs.MinNewTokensLengthLogitsProcessor: lambda x, length: (
        length < x.prompt_length_to_skip + x.min_new_tokens
    ),
}


class _Remembered(theirs.LogitsProcessor):
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._forbidden: torch.Tensor | None = None

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not _IS_ACTIVE[type(self._processor)](self._processor, input_ids.shape[-1]):
            return scores
        if self._forbidden is None:
            self._forbidden = self._processor(input_ids, torch.zeros_like(scores[:1]))[0].nonzero()[:, 0]
        return scores.index_fill(-1, self._forbidden, -math.inf)


def with_remembered_masks(processors: Any) -> Any:
    return theirs.LogitsProcessorList(_Remembered(x) if type(x) in _IS_ACTIVE else x for x in processors)
