"""A bundle as a function."""

from __future__ import annotations

import hashlib
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import torch

from tilewright.bundle.calls import call_as_original, call_step, refuse_if_outdated
from tilewright.bundle.format.archive import Contents, Weights, reading, write_archive
from tilewright.bundle.function import CPU, Function
from tilewright.bundle.kv_cache import count_given
from tilewright.bundle.loader import Placement, place
from tilewright.bundle.original import CARRIED, DELEGATED, Original
from tilewright.bundle.signature import InputError, Signature
from tilewright.support.files import replacing
from tilewright.support.forks import fork_safe_lock
from tilewright.support.pytrees import unflatten
from tilewright.support.targets import is_cpu


def load(path: str | os.PathLike[str] | IO[bytes], *, target: str | None = None) -> Bundle:
    """Open a bundle that `tilewright compile` or `Bundle.save` wrote, and call the result as you would the model.

    It runs on its inputs' device. `target`, such as "cpu:avx2", says which code to run there. `path` may also be
    a binary file object, whose weights are copied and not mapped.
    """
    with fork_safe_lock():
        if target is not None:
            from tilewright.options import Options

            Options(target=target)
        source = Path(path).expanduser() if isinstance(path, str | os.PathLike) else path
        if not (isinstance(source, Path) or hasattr(source, "read")):
            raise TypeError(f"load takes a path or a binary file, not {type(path).__name__}")
        with reading(source) as contents:
            bundle = Bundle(contents, target)
            if any(is_cpu(build["target"]) for build in contents.manifest["builds"]) and target is None:
                bundle.placement(CPU)
    return bundle


load.__module__ = "tilewright"  # a bundle's pickle names it, and only the public name lasts


class Bundle(torch.nn.Module):
    """A compiled model for inference. Any number of threads may call it at once. A copy has its own state."""

    def __init__(self, contents: Contents, target: str | None = None) -> None:
        super().__init__()
        self.contents, self._target, manifest = contents, target, contents.manifest
        self.signature = Signature.from_json(manifest["signature"])
        self.is_causal = manifest["interface"].startswith("causal")
        self.has_cache = manifest["interface"] != "plain"
        # It is the same for a copy, which therefore takes this bundle's KV caches.
        self.fingerprint = self.has_cache and hashlib.sha256(json.dumps(manifest).encode()).digest()
        self.placements: dict[torch.device, Placement] = {}
        # A KV cache is our own, and checking its many tensors would slow each token down.
        checked = count_given(self.signature) if self.has_cache else None
        self.functions: dict[str | None, Function] = {None: Function(None, self.signature, checked)}
        for name, own in manifest.get("functions", {}).items():
            signature = Signature.from_json(own) if own else self.signature
            self.functions[name] = Function(name, signature, None if own else checked)
        self._original = Original(contents)
        # It follows `to`, so that callers know where to put the inputs.
        self.register_buffer("_anchor", torch.empty(0, device=CPU), persistent=False)
        self.training = False
        if self._original.class_name:
            self.__class__ = _named(self._original.class_name)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.has_cache:
            return call_step(self, args, kwargs)
        if self._original.class_name:
            return call_as_original(self, args, kwargs)
        refuse_if_outdated(self, kwargs)
        return self.call(args, kwargs)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], function: str | None = None) -> Any:
        """The result of one of its functions, on exactly the arguments of that one's signature."""
        signature = self.functions[function].signature
        return unflatten(signature.result, self.run(signature.leaves(args, kwargs), function))

    def call_with(self, inputs: Mapping[str, Any]) -> Any:
        """Takes each input by its dotted name, however deep it lies in an argument."""
        if self.has_cache:
            return self(**inputs)
        names = [x.name for x in self.signature.inputs]
        if unknown := [name for name in inputs if name not in names]:
            raise InputError(f"{unknown[0]} is not an input; expected {self.signature}")
        return unflatten(self.signature.result, self.run([inputs.get(name) for name in names]))

    @property
    def input_types(self) -> dict[str, torch.dtype | None]:
        """The type of each input that `call_with` takes, in order. None stands for `int`."""
        if "encoder" not in self.functions:
            return {x.name: x.dtype for x in self.signature.inputs}
        types = {x.name: x.dtype for x in self.functions["encoder"].signature.inputs}
        return {name: types.get(name, torch.int64) for name in self.contents.manifest["arguments"]}

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_anchor").device

    @property
    def dtype(self) -> torch.dtype:
        """The type of a Hugging Face model's floats. Any other bundle says float32."""
        return getattr(torch, self.contents.manifest.get("pretrained", {}).get("dtype", "float32"))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """What the original model's `generate` returns for these arguments."""
        kwargs.pop("cache_implementation", None)  # the cache is always our own
        return self._original.generator(self).generate(*args, **kwargs)

    def can_generate(self) -> bool:
        return self.has_cache and bool(self._original.class_name)

    def __getattr__(self, name: str) -> Any:
        if name in CARRIED:
            return getattr(self._original, name)
        if name in DELEGATED:
            return getattr(self._original.skeleton(self), name)
        return super().__getattr__(name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the bundle. A file that is already there stays whole unless the new one is complete."""
        with replacing(Path(path).expanduser()) as file:
            self._write(file)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the bytes of its file. Given tensors, torch's pickler would share the state with the receiver."""
        self._write(file := io.BytesIO())
        return partial(load, target=self._target), (file,)

    def _write(self, file: IO[bytes]) -> None:
        weights = Weights(self.contents.weights)
        for placement in list(self.placements.values()):
            weights.update(placement.state())
        write_archive(replace(self.contents, weights=weights), file)

    def __repr__(self) -> str:
        manifest = self.contents.manifest
        targets = ", ".join(build["target"] for build in manifest["builds"])
        return f"<tilewright bundle {manifest['name']}({manifest['inputs']}) for {targets}>"

    def placement(self, device: torch.device) -> Placement:
        if device not in self.placements:
            with fork_safe_lock():
                self.placements.setdefault(device, place(self.contents, device, self._target))
        return self.placements[device]

    def run(self, leaves: Sequence[Any], function: str | None = None) -> list[Any]:
        """The leaves of a function's result, from the values of its signature's inputs."""
        return self.functions[function].run(leaves, self.placement)


@cache
def _named(name: str) -> type[Bundle]:
    """A class with the original's name, by which transformers' pipelines tell what a model does."""
    return type(name, (Bundle,), {})
