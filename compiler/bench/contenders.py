"""A bundle to be timed, with inputs for it, and its peers if its model is at hand."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.bundle.bundle import Bundle
from tilewright.ir.index import hint
from tilewright.models.exported import first_line, quietly
from tilewright.models.model import Model
from tilewright.support.compare import errors_between
from tilewright.support.pytrees import map_tensors


@dataclass(frozen=True)
class Subject:
    bundle: Bundle
    model: Model | None = None

    def _example(self, device: torch.device) -> Any:
        assert self.model
        return map_tensors(self.model.example(), lambda x: x.to(device))

    def leaves(self, device: torch.device) -> list[Any]:
        """The graph's inputs: the model's example, or else random floats and integers that are valid indices."""
        signature = self.bundle.signature
        if self.model and not self.bundle.has_cache:
            return signature.leaves(*self._example(device))
        leaves: list[Any] = []
        for x in signature.inputs:
            shape = [hint(size) for size in x.shape]
            if x.dtype is None:
                leaves.append(shape[0])
            elif x.dtype.is_floating_point:
                leaves.append(torch.randn(shape, device=device).to(x.dtype))
            else:
                leaves.append(torch.full(shape, x.fill or "mask" in x.name, dtype=x.dtype, device=device))
        return leaves

    def ours(self, device: torch.device) -> Callable[[], Any]:
        if self.model:
            args, kwargs = self._example(device)
            return functools.partial(self.bundle, *args, **kwargs)
        return functools.partial(self.bundle.run, self.leaves(device))

    @property
    def has_peers(self) -> bool:
        return self.model is not None and self.model.program is None

    def eager(self, device: torch.device) -> Callable[[], Any]:
        assert self.model
        if isinstance(self.model.module, torch.nn.Module) and device.type != "cpu":
            self.model.module.to(device)
        args, kwargs = self._example(device)
        model = self.model

        def run() -> Any:
            with model.running():
                return model.module(*args, **kwargs)

        return run if model.is_quantised else functools.partial(model.module, *args, **kwargs)

    def inductor(self, device: torch.device) -> Callable[[], Any]:
        """A call through Inductor, with frozen weights if ours are. Raises if it fails or is wrong."""
        assert self.model
        options = {"freezing": self.bundle.contents.manifest["options"]["freeze"]}
        compiled = dataclasses.replace(self.model, module=torch.compile(self.model.module, dynamic=False))
        run = Subject(self.bundle, compiled).eager(device)
        try:
            with quietly(), torch._inductor.config.patch(options):
                got = run()
        except Exception as error:
            raise RuntimeError(f"Inductor failed: {first_line(error)}") from error
        tolerance = max(build["check"]["tolerance"] for build in self.bundle.contents.manifest["builds"])
        if (worst := max(errors_between(got, self.eager(device)()).values(), default=0)) > 100 * tolerance:
            raise RuntimeError(f"Inductor's result differs from eager's by {worst:.2g}")
        return run
