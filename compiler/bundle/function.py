"""One of a bundle's entry points: it checks a call, and runs a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from tilewright.bundle.loader import Placement
from tilewright.bundle.signature import InputError, Signature
from tilewright.runtime.duals import tangents_of
from tilewright.runtime.wrapper_codegen import laid_out

CPU = torch.device("cpu")


class Function:
    """The main graphs, or those of a name. Only the first `checked` inputs are the caller's."""

    def __init__(self, name: str | None, signature: Signature, checked: int | None = None) -> None:
        self.name, self.signature = name, signature
        self._checked = replace(signature, inputs=signature.inputs[:checked])
        self._written = [number for number, x in enumerate(self._checked.inputs) if x.is_written]
        self._fit = lru_cache(maxsize=256)(self._checked.fit)

    def run(self, leaves: Sequence[Any], placement: Callable[[torch.device], Placement]) -> list[Any]:
        """The leaves of the result, from the values of the signature's inputs."""
        if tangents_of(leaves):
            raise InputError(
                "an input has a forward-mode tangent, which a bundle can't carry: use torch.compile"
            )
        with torch.set_grad_enabled(False):  # quicker to enter than `no_grad`
            device, sizes, inputs = self.admit(leaves)
            graph = placement(device).graph_for(sizes, self.name)
            if self._written:  # first, since a call that raises may have written too
                torch.autograd.graph.increment_version([inputs[number] for number in self._written])
            outputs = graph.run_for(sizes)(list(inputs))
            for number in self._written:
                if inputs[number] is not leaves[number] and leaves[number] is not None:
                    leaves[number].copy_(inputs[number])
        return outputs

    def admit(self, leaves: Sequence[Any]) -> tuple[torch.device, dict[str, int], list[Any]]:
        """Checks a call. Its inputs get the strides that kernels expect, and share no memory that these write."""
        checked, inputs = self._checked, list(leaves)
        given = leaves[: len(checked.inputs)]
        sizes, layouts = self._fit(checked.shapes(given))
        devices = {leaf.device for leaf in given if isinstance(leaf, torch.Tensor)} or {CPU}
        if len(devices) > 1:
            raise InputError(
                f"expected inputs on one device, but got {' and '.join(sorted(map(str, devices)))}"
            )
        (device,) = devices
        written = [leaves[n].untyped_storage().data_ptr() for n in self._written if leaves[n] is not None]
        for number, (x, leaf, layout) in enumerate(zip(checked.inputs, given, layouts, strict=True)):
            if x.dtype is None:
                continue
            if leaf is None:
                inputs[number] = torch.empty_strided(*layout, dtype=x.dtype, device=device).fill_(x.fill or 0)
                continue
            is_shared = written and written.count(leaf.untyped_storage().data_ptr()) > x.is_written
            inputs[number] = laid_out(leaf.clone() if is_shared or leaf.is_conj() else leaf, x.dtype, *layout)
        return device, sizes, inputs
