"""Skips the tracing of a Dynamo graph that was lowered before, in this process or another.

Where AOTAutograd traces, its own cache keeps its wrappers and its guards. It gets our key, and we store its entries.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode

from tilewright.capture.aot import (
    AtenGraph,
    Boxed,
    GraphCompiler,
    Traced,
    trace,
    with_alias_guard,
    without_wrappers,
)
from tilewright.capture.graph_key import key_of
from tilewright.capture.sizes import example
from tilewright.capture.stored_graphs import from_stored_form, stored_form
from tilewright.support.cache import Cache

MOST_ENTRIES = 8  # under one key. They differ in their guards.

_compile_graph = ContextVar[GraphCompiler]("compile_graph")


class _Stored(NamedTuple):
    content: bytes  # an expanded graph, or else an entry of AOTAutograd's cache, which has its own guards
    is_expanded: bool
    guards: str | None = None


class _Entry(OutputCode):
    """A compiled graph. It is stored as its program, and compiled again when it is recalled."""

    def __init__(self, run: Boxed, stored: bytes) -> None:
        self.run, self.stored, self._boxed_call = run, stored, True

    def __call__(self, inputs: Any) -> Sequence[Any]:
        return self.run(inputs)

    def prepare_for_serialization(self) -> None:
        del self.run

    def post_compile(self, *_: Any, **__: Any) -> None:
        self.run = _compile_graph.get()(from_stored_form(self.stored))


def trace_or_recall(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: GraphCompiler,
    library_attention: Collection[str],
    settings: str,
) -> Traced:
    """Does what `trace` does, but takes lowered graphs from the cache. `settings` are those of their lowering."""
    key, cache = key_of(module, example_inputs), Cache()
    if key is None:
        return trace(module, example_inputs, compile_graph, library_attention)
    key, sizes = (
        (*key, repr(library_attention), settings),
        [x for x in example_inputs if isinstance(x, torch.SymInt)],
    )
    known: list[_Stored] = cache.lookup(key) or []
    if found := next((x for x in known if x.is_expanded and _now_holds(x.guards, sizes)), None):
        graph = from_stored_form(found.content)
        return without_wrappers(compile_graph(graph), graph, module, example_inputs)

    recalled: list[AtenGraph] = []
    made: list[tuple[bytes, bool]] = []

    def compile_recalled(graph: AtenGraph) -> Boxed:
        recalled.append(graph)
        return compile_graph(graph)

    def compile_new(graph: AtenGraph) -> Boxed:
        entry = _Entry(compile_graph(graph), stored_form(graph))
        made.append((entry.stored, graph.is_expanded))
        return entry.run if graph.is_expanded else entry

    float_guards = _guards_on_floats()
    with _as_aot_cache([x.content for x in known if not x.is_expanded], compile_recalled) as entries:
        traced = trace(module, example_inputs, compile_new, library_attention)
    new = [_Stored(x, False) for x in entries] + [
        _Stored(x, True, _guards_on(sizes)) for x, is_expanded in made if is_expanded
    ]
    if new and all(content for content, _ in made) and float_guards == _guards_on_floats():
        cache.store(key, [*new, *known][:MOST_ENTRIES])
    return (
        with_alias_guard(traced.run, recalled[0], module, example_inputs) if recalled and not made else traced
    )


def _guards_on(sizes: Sequence[Any]) -> str | None:
    """What tracing has assumed of some sizes, as Python source."""
    shapes = sizes[0].node.shape_env if sizes else None
    return shapes and shapes.produce_guards_expression(sizes, guards=shapes.get_pruned_guards(sizes))


def _now_holds(guards: str | None, sizes: Sequence[Any]) -> bool:
    """Whether the example's sizes pass some guards. If they do, the guards become Dynamo's."""
    if not guards:
        return True
    holds = partial(sizes[0].node.shape_env.evaluate_guards_expression, guards)
    return bool(holds(list(map(example, sizes))) and holds(sizes))


def _guards_on_floats() -> int:
    """Their number. An entry keeps only the guards on sizes."""
    context = TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    return (
        sum(any(not x.is_integer for x in guard.expr.free_symbols) for guard in shapes.guards)
        if shapes
        else 0
    )


@contextlib.contextmanager
def _as_aot_cache(entries: Sequence[bytes], compile_graph: GraphCompiler) -> Iterator[list[bytes]]:
    """Makes some entries the whole of AOTAutograd's cache. At its end, the list that it gives has the new ones."""
    settings = {"force_autograd_cache": True, "bundled_autograd_cache": True}
    settings |= {"force_non_lazy_backward_lowering": True, "enable_remote_autograd_cache": False}
    token, new, stock = _compile_graph.set(compile_graph), list[bytes](), autograd_cache.AOTAutogradCache
    with (
        tempfile.TemporaryDirectory() as folder,
        config.patch(settings),
        mock.patch.object(autograd_cache, "autograd_cache_key", lambda *_, **__: ("tilewright", [])),
        mock.patch.object(stock, "_get_tmp_dir_for_key", lambda _: folder),
        mock.patch.object(stock, "_write_to_local_cache", lambda _, content: new.append(content)),
    ):
        for number, content in enumerate(entries):
            Path(folder, str(number)).write_bytes(content)
        try:
            yield new
        finally:
            _compile_graph.reset(token)
