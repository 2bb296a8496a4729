"""Takes a module's Python floats as constants under `dynamic=True`, until one is seen to change.

Dynamo makes each an input. AOTAutograd would trace the graph, find one that can't be, and have Dynamo start again.
"""

from __future__ import annotations

import torch
from torch import fx
from torch._guards import CompileContext
from torch.fx.experimental.symbolic_shapes import guard_scalar

_first_values: dict[tuple[int | None, str], float] = {}  # by frame and source


def fix_module_floats(module: fx.GraphModule) -> None:
    """Replaces each such input's uses by its value, on which Dynamo then guards."""
    compiling = CompileContext.current_compile_id()
    if torch._dynamo.config.assume_static_by_default or compiling is None:
        return
    for node in module.graph.find_nodes(op="placeholder"):
        number = getattr(node.meta.get("example_value"), "item_memo", None)
        source = getattr(node, "_dynamo_source", None)
        if not (isinstance(number, torch.SymFloat) and source and _is_of_a_module(source)):
            continue
        key, value = (compiling.frame_id, repr(source)), number.node.hint
        if compiling.frame_compile_id == 0:  # frames are numbered anew after a reset
            _first_values.pop(key, None)
        if _first_values.setdefault(key, value) == value and all(x.target == "item" for x in node.users):
            for item in list(node.users):
                item.replace_all_uses_with(guard_scalar(number))
                module.graph.erase_node(item)
    module.recompile()


def _is_of_a_module(source: object) -> bool:
    return source is not None and (
        "NNModule" in type(source).__name__ or _is_of_a_module(getattr(source, "base", None))
    )
