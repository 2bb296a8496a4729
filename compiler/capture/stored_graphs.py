"""A lowered ATen graph as bytes."""

from __future__ import annotations

import io
import logging
import pickle
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tilewright.capture.aot import AtenGraph
from tilewright.support.torch_ops import torch_op

log = logging.getLogger("tilewright")


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, torch._ops.OpOverload):
            return torch_op, (str(item),)
        if isinstance(item, fx.GraphModule):
            make, (state, *others) = item.__reduce__()
            # What is left out describes the trace, with its fake tensors.
            return make, ({**state, "meta": {}, "shape_env": None}, *others)
        return NotImplemented


def _dumps(item: Any) -> bytes:
    with unset_fake_temporarily():
        _Pickler(file := io.BytesIO()).dump(item)
    return file.getvalue()


def _loads(content: bytes) -> Any:
    with unset_fake_temporarily():
        return pickle.loads(content)


def stored_form(graph: AtenGraph) -> bytes:
    """The graph's bytes, or none if it could not be lowered or pickled."""
    if graph.captured is None:
        return b""
    try:
        # The module is slow to load, and only a fallback to eager needs it.
        return _dumps(replace(graph, load_module=partial(_loads, _dumps(graph.module))))
    except Exception as error:  # pickling can raise anything
        log.info("not cached: %r", error)
        return b""


def from_stored_form(content: bytes) -> AtenGraph:
    graph = _loads(content)
    for op, reason in graph.captured.declined:
        log.info("%s runs in ATen: %s", op, reason)
    return graph
