"""All that the tracing of a Dynamo graph depends on, as a key of the cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from tilewright.capture.aot import are_plain, input_paths
from tilewright.capture.known_calls import graphs_in, has_only_known_calls
from tilewright.capture.sizes import SYMBOLIC, example
from tilewright.passes.schedule.size_buckets import range_number


def key_of(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[str, ...] | None:
    """The key, or None if tracing may run code or meet objects that a key can't describe."""
    graphs = graphs_in(module)
    if (
        not are_plain(inputs)
        or not has_only_known_calls(module)
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
    ):
        return None
    storages: dict[int, int] = {}
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    aliasing = [storages.setdefault(x.untyped_storage()._cdata, place) for place, x in enumerate(tensors)]
    offsets = [x.storage_offset() for x in tensors]
    kinds = [(type(x).__name__, x.requires_grad, x.is_leaf, x.is_inference()) for x in tensors]
    facts = repr((aliasing, offsets, kinds, list(_ranges(inputs)), _modes()))
    nodes = (_describe(node) for x in graphs for node in x.graph.nodes)
    return ("traced", *(x.code for x in graphs), *input_paths(module), facts, *nodes)


def _modes() -> list[Any]:
    backends: Any = torch.backends
    return [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        [torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)],
        [torch.is_autocast_enabled(x) for x in ("cpu", "cuda")],
        backends.mha.get_fastpath_enabled(),
        (backends.mkldnn.enabled, backends.cudnn.enabled),
        torch.nn.attention._cur_sdpa_kernel_backends(),
        torch._functorch.config.get_hash(),
        torch.fx.experimental._config.backed_size_oblivious,
    ]


def _ranges(inputs: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """The bounds of each size, and the range that the program's choices will suit."""
    for size in (x for x in inputs if isinstance(x, torch.SymInt)):
        yield size.node.shape_env.bound_sympy(size.node.expr), range_number(example(size))


def _describe(node: fx.Node) -> str:
    """What its text leaves out: its result's layout, whether it is a static input, and where it comes from."""
    meta = node.meta
    results = tree_leaves(meta.get("example_value")) if node.op == "placeholder" else ()
    layouts = [(x.dtype, x.device, x.shape, x.stride()) for x in results if isinstance(x, torch.Tensor)]
    sizes = [x for x in results if isinstance(x, SYMBOLIC)]
    is_static = meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    modules = [path for path, _ in meta.get("nn_module_stack", {}).values()]
    return f"{layouts} {sizes} {is_static} {modules[-1:]} {meta.get('stack_trace')}"
