"""Takes a module's Python floats as constants under `dynamic=True`, until one is seen to change.

Dynamo makes each an input. AOTAutograd would trace the graph, find one that can't be, and have Dynamo start again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext, TracingContext
from torch.fx.experimental.symbolic_shapes import guard_scalar

_first_values: dict[tuple[int | None, str], float] = {}  # by frame and source


@contextlib.contextmanager
def fixed_module_floats(module: fx.GraphModule) -> Iterator[None]:
    """The context to trace in. Each such input's uses are replaced by its value, on which Dynamo then guards."""
    # AOTAutograd has Dynamo start again for any unused float that this set lacks. Dynamo never empties it.
    added = _fix(module) - TensorifyState.force_specializations
    TensorifyState.force_specializations |= added
    try:
        yield
    finally:
        TensorifyState.force_specializations -= added


def _fix(module: fx.GraphModule) -> set[str]:
    """Returns the names of the floats' symbols that the graph no longer uses."""
    compiling = CompileContext.current_compile_id()
    if torch._dynamo.config.assume_static_by_default or compiling is None:
        return set()
    varying = set()
    for node in module.graph.find_nodes(op="placeholder"):
        number = getattr(node.meta.get("example_value"), "item_memo", None)
        if not isinstance(number, torch.SymFloat):
            continue
        source, value = getattr(node, "_dynamo_source", None), number.node.hint
        key = (compiling.frame_id, repr(source))
        if compiling.frame_compile_id == 0:  # frames are numbered anew after a reset
            _first_values.pop(key, None)
        is_steady = _is_of_a_module(source) and _first_values.setdefault(key, value) == value
        if not is_steady or any(x.target != "item" for x in node.users):
            varying.add(number.node._expr)
            continue
        for item in list(node.users):
            item.replace_all_uses_with(guard_scalar(number))
            module.graph.erase_node(item)
    module.recompile()
    mode: Any = TracingContext.get().fake_mode
    return {x.name for x in mode.shape_env.var_to_range if not x.is_integer and x not in varying}


def _is_of_a_module(source: object) -> bool:
    if source is None:
        return False
    return "NNModule" in type(source).__name__ or _is_of_a_module(getattr(source, "base", None))
