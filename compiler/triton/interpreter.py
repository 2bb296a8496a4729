"""Runs generated source, the very text that a GPU gets, in Triton's interpreter.

Stand-ins fill the interpreter's gaps for the length of a run: bf16, libdevice, the functions that Triton
wraps for it only under `TRITON_INTERPRET`, and a check of every address.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import GridExecutor, TensorHandle, interpreter_builder, interpreter_semantic

from tilewright.ir.evaluator import OutOfBoundsError
from tilewright.triton.emitter import Parameter
from tilewright.triton.module import Module

_WORD = 4  # compare-and-swap takes the whole word around a narrower element


class Interpreter:
    def __init__(self, module: Module, filename: str) -> None:
        # Blank lines stay in their place, so that a traceback fits the file.
        functions = re.sub(r"^(import |from |@triton).*", "", module.source, flags=re.MULTILINE)
        scope: dict[str, Any] = {"tl": _Language(), "libdevice": _Libdevice(), "range": _Language.range}
        exec(compile(functions, filename, "exec"), scope)
        self.kernel = scope[module.kernel]
        self.parameters = module.parameters

    def run(self, tasks: int, values: Sequence[Any], memory: Sequence[torch.Tensor]) -> None:
        """Raises `OutOfBoundsError` at an access outside all of the flat tensors in `memory`."""

        @functools.cache
        def arguments() -> list[Any]:
            return [_argument(*pair) for pair in zip(self.parameters, values, strict=True)]

        def task() -> None:
            self.kernel(*arguments())

        with mock.patch.dict(vars(interpreter_builder), _repairs(memory)), np.errstate(all="ignore"):
            try:
                GridExecutor(task, [], (tasks,))()
            except InterpreterError as error:
                if isinstance(error.__cause__, OutOfBoundsError):
                    raise error.__cause__ from None
                raise


def _argument(parameter: Parameter, value: Any) -> Any:
    name = parameter.dtype.torch_name
    dtype = tl.int1 if name == "bool" else getattr(tl, name)
    if not parameter.is_pointer:
        return tl.full((), value, dtype)
    pointer = tl.pointer_type(dtype)
    return tl.tensor(TensorHandle(np.array([value.data_ptr()], np.uint64), pointer), pointer)


def _tile(data: Any, dtype: Any, shape: Sequence[int]) -> Any:
    handle = TensorHandle(np.ascontiguousarray(data).reshape(shape or (1,)), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype)


class _Language:
    """`triton.language`, with plain functions in place of its compiled ones."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tl, name)

    @staticmethod
    def range(stop: Any, **hints: Any) -> Iterator[Any]:
        """A compiled loop's counter is a tensor too, with a tensor's methods and division."""
        stop = interpreter_semantic.to_tensor(stop)
        return (tl.full((), step, stop.dtype) for step in range(stop.handle.data.item()))

    @staticmethod
    def reduce(tile: Any, axis: int | None, combine: Callable[[Any, Any], Any]) -> Any:
        data = tile.handle.data.reshape(-1) if axis is None else np.moveaxis(tile.handle.data, axis, 0)
        while len(data) > 1:
            data = combine(*(_tile(half, tile.dtype, half.shape) for half in np.split(data, 2))).handle.data
        return _tile(data, tile.dtype, data.shape[1:])

    def sum(self, tile: Any, axis: int | None = None) -> Any:
        return self.reduce(tile, axis, lambda a, b: a + b)

    def max(self, tile: Any, axis: int | None = None) -> Any:
        return self.reduce(tile, axis, tl.maximum)

    def min(self, tile: Any, axis: int | None = None) -> Any:
        return self.reduce(tile, axis, tl.minimum)


class _Libdevice:
    """Each function is torch's or numpy's of the same name."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def function(*args: Any) -> Any:
            tiles = [interpreter_semantic.to_tensor(arg) for arg in args]
            operands = [np.array(tile.handle.data) for tile in tiles]
            if name == "fmod":  # torch's fmod fails on huge quotients
                result = np.fmod(*operands)
            else:
                result = getattr(torch, "round" if name == "nearbyint" else name)(
                    *map(torch.from_numpy, operands)
                ).numpy()
            return _tile(result, tiles[0].dtype, result.shape if any(tile.shape for tile in tiles) else ())

        return function


def _widen(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _repairs(memory: Sequence[torch.Tensor]) -> dict[str, Callable[..., Any]]:
    """Replacements for methods of the interpreter's builder."""
    builder, original = interpreter_builder, type(interpreter_builder)
    spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in memory)
    starts = np.array([0, *(start for start, _ in spans)], np.uint64)
    ends = np.maximum.accumulate(np.array([0, *(end for _, end in spans)], np.uint64))

    def cast_impl(source: Any, target: Any) -> Any:
        if target.scalar != tl.bfloat16:
            return original.cast_impl(builder, _widen(source), target)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def create_dot(left: Any, right: Any, *rest: Any) -> Any:
        return original.create_dot(builder, _widen(left), _widen(right), *rest)

    def create_splat(target: Any, scalar: Any) -> Any:
        # The original gives the result of a comparison the type of its operands.
        return TensorHandle(np.full(target.shape, scalar.data.reshape(())), target.scalar)

    def checked(method: str, pointers_at: int, mask_at: int | None) -> Callable[..., Any]:
        def access(*args: Any, **kwargs: Any) -> Any:
            first = last = args[pointers_at].data
            if mask_at is None:
                last = first + np.uint64(_WORD - 1)
            else:
                first = last = first[np.broadcast_to(args[mask_at].data, first.shape).astype(bool)]
            if (first >= ends[np.searchsorted(starts, last, side="right") - 1]).any():
                raise OutOfBoundsError("a Triton kernel reaches outside its tensors")
            return getattr(original, method)(builder, *args, **kwargs)

        return access

    accesses = {
        "create_masked_load": (0, 1),
        "create_masked_store": (0, 2),
        "create_atomic_rmw": (1, 3),
        "create_atomic_cas": (0, None),
    }
    repairs = {method: checked(method, *places) for method, places in accesses.items()}
    return repairs | {"cast_impl": cast_impl, "create_dot": create_dot, "create_splat": create_splat}
