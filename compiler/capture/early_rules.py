"""Replaces the decompositions that torch applies before autograd, which no table of decompositions can reach."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch._C import DispatchKey

from tilewright.capture import recurrent, resizing

# A rule that returns NotImplemented leaves the op to torch's own.
_RULES: dict[Any, Callable[..., Any]] = {**resizing.RULES, **recurrent.RULES}
_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


@contextlib.contextmanager
def early_rules() -> Iterator[None]:
    """The context to trace in."""
    stock = {op: op.py_kernels for op in _RULES}
    try:
        for op, kernels in stock.items():
            rule = partial(_first_of, _RULES[op], kernels[DispatchKey.Autograd])
            op.py_kernels = kernels | dict.fromkeys(_KEYS, rule)
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in stock.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()


def _first_of(rule: Callable[..., Any], stock: Callable[..., Any], *args: Any) -> Any:
    result = rule(*args)
    return stock(*args) if result is NotImplemented else result
