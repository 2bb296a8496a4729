"""Tells graphs whose meaning is all in their text from those that call a user's code."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import fx

# Functions from these modules are the same wherever torch's version is.
_MODULES = ("torch", "torch.functional", "torch.nn.functional", "_operator", "builtins", "math")
_PACKAGES = ("torch._C", "torch.amp", "tilewright.capture")
# These higher-order ops do nothing but what their subgraphs say.
_HIGHER_ORDER_OPS = (
    *("tag_activation_checkpoint", "autograd_function_apply", "flex_attention"),
    *("cond", "while_loop", "scan", "associative_scan", "map_impl"),
    *("wrap_with_set_grad_enabled", "wrap_with_autocast"),
)


def graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [x for x in module.modules() if isinstance(x, fx.GraphModule)]


def has_only_known_calls(module: fx.GraphModule) -> bool:
    """Whether it and its subgraphs call only torch's own functions, and hold nothing but subgraphs."""
    return all(
        "_checkpoint_context_fn" not in part.meta and all(_is_known(node, part) for node in part.graph.nodes)
        for part in graphs_in(module)
    )


def sets_a_mode(node: fx.Node) -> bool:
    """Whether it may change how later calls behave, as entering autocast does."""
    if node.op != "call_function" or isinstance(
        node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket
    ):
        return False
    is_for_effect = not node.all_input_nodes and node.meta.get("example_value") is None
    return is_for_effect and node.target is not torch._C._log_api_usage_once


def _is_known(node: fx.Node, module: fx.GraphModule) -> bool:
    target: Any = node.target
    if node.op == "get_attr":
        return isinstance(getattr(module, target, None), fx.GraphModule)
    if node.op != "call_function":
        return node.op != "call_module"
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith("aten.")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() in _HIGHER_ORDER_OPS
    origin = getattr(target, "__module__", None) or ""
    is_torchs = origin in _MODULES or origin.startswith(_PACKAGES)
    return is_torchs and isinstance(target, types.FunctionType | types.BuiltinFunctionType)
