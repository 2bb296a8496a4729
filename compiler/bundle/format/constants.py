"""The Python objects that a graph's calls may use, as JSON. Only those listed here can enter a bundle."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from tilewright.runtime import control_flow

_FUNCTIONS = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module, names in (
        ("operator", operator, "add sub mul truediv floordiv mod pow neg pos abs lshift rshift getitem"),
        ("operator", operator, "eq ne lt le gt ge and_ or_ xor not_"),
        ("math", math, "ceil floor trunc sqrt"),
        ("torch", torch, "sym_not sym_min sym_max sym_int sym_float sym_ite sym_sum sym_sqrt _sym_sqrt"),
        ("control_flow", control_flow, "cond while_loop while_loop_stacked scan"),
    )
    for name in names.split()
}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


def encode_constant(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | complex):
        return {type(value).__name__: repr(value)}
    if isinstance(value, _ENUMS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": "inputs"}
    if isinstance(value, tuple):
        return {"tuple": list(map(encode_constant, value))}
    for name, function in _FUNCTIONS.items():
        if function is value:
            return {"function": name}
    name = getattr(value, "__name__", type(value).__name__)
    raise ValueError(
        f"the graph uses the Python object {name}, which can't be written to a file."
        ' It needs torch.compile(model, backend="tilewright")'
    )


def decode_constant(data: Any, device: torch.device) -> Any:
    match data:
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
        case {"torch": str(name)} if isinstance(vars(torch).get(name), _ENUMS):
            return vars(torch)[name]
        case {"device": "inputs"}:
            return device
        case {"tuple": list(items)}:
            return tuple(decode_constant(item, device) for item in items)
        case {"function": str(name)}:
            return _FUNCTIONS[name]
        case None | bool() | int() | str():
            return data
    raise ValueError(f"{data!r} is not a constant")
