"""The KV cache of a bundle that generates.

Its main graphs take tokens, their mask and positions, perhaps an encoder's mask, and then the tensors of the cache.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from tilewright.bundle.signature import InputError, Signature
from tilewright.ir.index import hint

if TYPE_CHECKING:
    from tilewright.bundle.bundle import Bundle

_FIRST_CAPACITY = 256


def count_given(signature: Signature) -> int:
    """The number of a step's inputs that come from its caller."""
    return sum(not x.name.startswith(("cache.", "cross.")) for x in signature.inputs)


class KVCache:
    """The keys and values of the tokens so far. A call adds to it in place."""

    is_compileable = False  # transformers asks

    def __init__(self, bundle: Bundle, batch: int, device: torch.device) -> None:
        self.length, self.batch, self.device, self.owner = 0, batch, device, bundle.fingerprint
        self.cross: list[torch.Tensor] = []  # the keys and values of an encoder's result
        inputs = [x for x in bundle.signature.inputs if x.name.startswith("cache.")]
        # A quantised cache also has tensors with a row for each group of tokens, and one group with all its rows.
        firsts: list[Any] = [getattr(x.shape[0], "name", x.shape[0]) for x in inputs]
        group = next((size for size in firsts if isinstance(size, int)), 1)
        self._tokens_in_row = [{"total": 1, "groups": group}.get(first, 0) for first in firsts] * (group > 1)
        self.tensors = [
            torch.zeros(
                group * (first == group), batch, *map(hint, x.shape[2:]), dtype=x.dtype, device=device
            )
            for x, first in zip(inputs, firsts, strict=True)
        ]
        builds = bundle.contents.manifest["builds"]
        graphs = (x for build in builds for x in (*build["graphs"], *build.get("functions", {}).values()))
        self._is_seen_by_aten = any(graph["calls"] for graph in graphs)

    @property
    def is_quantised(self) -> bool:
        return bool(self._tokens_in_row)

    def __getstate__(self) -> dict[str, Any]:
        """The state with tensors of its own: a cache that shared them would overwrite this one's next tokens."""
        return vars(self) | {"tensors": [x.clone() for x in self.filled(self.length)]}

    def get_seq_length(self) -> int:
        return self.length

    def _rows_for(self, length: int) -> list[int]:
        sizes = zip(self.tensors, self._tokens_in_row or [1] * len(self.tensors), strict=True)
        return [-(-length // tokens) if tokens else len(x) for x, tokens in sizes]

    def filled(self, length: int) -> list[torch.Tensor]:
        """The part of each tensor that so many tokens take."""
        return [x[:rows] for x, rows in zip(self.tensors, self._rows_for(length), strict=True)]

    def with_room_for(self, count: int) -> list[torch.Tensor]:
        """Kernels take only a tensor's address, so for them it need not be cut to size."""
        total = self.length + count
        if total > len(self.tensors[0]):
            with torch.inference_mode(False):
                rows = zip(self.tensors, self._rows_for(max(_FIRST_CAPACITY, total * 3 // 2)), strict=True)
                larger = [x.new_empty(count, *x.shape[1:]) for x, count in rows]
                for new, old in zip(larger, self.filled(self.length), strict=True):
                    new[: len(old)] = old
            self.tensors = larger
        return self.filled(total) if self._is_seen_by_aten else self.tensors

    def attend_to(self, hidden: torch.Tensor, bundle: Bundle) -> None:
        """Computes the keys and values of an encoder's result. Neighbours that are equal, as beams are, count once."""
        is_new = torch.ones(len(hidden), dtype=torch.bool, device=hidden.device)
        is_new[1:] = (hidden[1:] != hidden[:-1]).flatten(1).any(1)
        self._sources, self.source_length = is_new.cumsum(0) - 1, hidden.shape[1]
        cross = bundle.run([hidden[is_new]], "cross")
        self.cross = cross if is_new.all() else [x[self._sources] for x in cross]

    def reorder_cache(self, rows: torch.Tensor) -> None:
        """Keeps these rows of the batch, in this order."""
        picked = [x[:, rows] for x in self.filled(self.length)]
        if picked[0].shape[1] == self.batch:
            for x, new in zip(self.tensors, picked, strict=True):
                x[: len(new)] = new
        else:
            self.tensors, self.batch = [x.contiguous() for x in picked], picked[0].shape[1]
        if self.cross and not torch.equal(self._sources[rows], self._sources):
            self._sources, self.cross = self._sources[rows], [x[rows].contiguous() for x in self.cross]

    def crop(self, length: int) -> None:
        """Forgets all but so many tokens, or if that is not positive, so many of the last."""
        length = min(length, self.length) if length > 0 else max(self.length + length, 0)
        if self.is_quantised and 0 < length < self.length:
            raise InputError("a quantised KV cache can't take tokens back")
        self.length = length
