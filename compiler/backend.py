"""The `torch.compile` backend."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._guards import tracing
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tilewright.capture.aot import AtenGraph, Boxed, Traced, trace
from tilewright.capture.errors import UnsupportedOpError
from tilewright.capture.floats import fixed_module_floats
from tilewright.capture.graph_cache import trace_or_recall
from tilewright.capture.sizes import example
from tilewright.capture.tangents import keeping_tangents
from tilewright.driver.compile import compile_program, plan_program
from tilewright.driver.context import CompileContext, Observer
from tilewright.driver.engines import cannot_run, engine_for
from tilewright.driver.recovery import recovering, recovering_backward
from tilewright.faults import FallbackWarning, describe_fault
from tilewright.ir.program import Call, Origin
from tilewright.options import OptionError, Options, parse_options
from tilewright.passes.quant.formats import FormatError
from tilewright.passes.quantise import QuantSpec
from tilewright.quant.sample import Sample
from tilewright.runtime.duals import tangents_of
from tilewright.runtime.engine import Engine
from tilewright.support.collector import collecting_seldom
from tilewright.support.forks import fork_safe_lock
from tilewright.tuning.tuner import Tuner

log = logging.getLogger("tilewright")

# Our backward kernels for attention have not been timed against the library's on these.
UNTIMED_DEVICES = ("cuda",)

# What the user asked for is refused, a filter has made a warning an error, or Dynamo wants to trace again.
_NO_FAULTS = (UnsupportedOpError, OptionError, FormatError, Warning, RestartAnalysis, SkipFrame)

fork_safe_lock(compile_lock)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The entry point that `torch.compile(backend="tilewright")` calls with each Dynamo graph."""
    return compile_module(module, example_inputs, parse_options(options, mode))


@collecting_seldom()
def compile_module(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    observe: Observer | None = None,
    tuner: Tuner | None = None,
) -> Callable[..., Any]:
    """Compiles a Dynamo graph. `observe` and `tuner` go into the `CompileContext` of each of its ATen graphs."""
    if torch.__version__ < "2.13":
        # Dynamo would not notice that a parameter's strides have changed, and our kernels rely on them.
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
        # It would also refuse a call while another thread is tracing.
        torch._dynamo.config.error_on_nested_fx_trace = False
    if options.freeze and any(isinstance(x, torch.nn.Parameter) and x.is_inference() for x in example_inputs):
        log.info("not freezing weights made in inference_mode: writes to them can't be seen")
        options = dataclasses.replace(options, freeze=False)
    library_attention = UNTIMED_DEVICES if options.library and not options.strict else ()
    values, decided = list(example_inputs), dict[str, QuantSpec]()
    graphs: list[AtenGraph] = []

    def compile_graph(graph: AtenGraph) -> Boxed:
        if graph.phase == "backward":
            return _when_called(graph, compile_now, options)
        graphs.append(graph)
        return compile_now(graph)

    @collecting_seldom()
    def compile_now(graph: AtenGraph) -> Boxed:
        measured = graph.module if options.measures_sample else None
        sample = Sample(measured, graph.values(values), graph.phase, decided)
        context_for = partial(
            CompileContext, static_inputs=graph.static_inputs, sample=sample, tuner=tuner, observe=observe
        )
        if graph.phase == "inference":
            return _compile_graph(graph, options, context_for)
        compiled = _compile_graph(graph, dataclasses.replace(options, freeze=False), context_for)
        return _guarded_backward(compiled, graph, options) if graph.phase == "backward" else compiled

    try:
        # A sample is measured on the ATen graph, which the cache does not keep.
        recall = partial(trace_or_recall, settings=repr((options.strict, _searched_sizes(values, options))))
        capture = trace if options.measures_sample else recall
        with fixed_module_floats(module):
            traced = capture(module, example_inputs, compile_graph, library_attention)
        if graphs and not any(map(_computes, graphs)):
            return module.forward
        return _guarded(traced, module, example_inputs, options)
    except GuardOnDataDependentSymNode as error:
        reason = "it needs the value of a tensor while it is traced"
        if options.strict:
            raise UnsupportedOpError(Origin("this graph"), reason) from error
        warnings.warn(f"This graph runs in eager: {reason}", FallbackWarning, stacklevel=2)
        return module.forward
    except Exception as error:
        if options.strict or isinstance(error, _NO_FAULTS):
            raise
        _warn_of(describe_fault(error, None), error)
        return module.forward
    finally:
        values.clear()  # a backward graph is compiled later, and must not keep the inputs alive
        graphs.clear()


def _searched_sizes(inputs: Sequence[Any], options: Options) -> list[int]:
    """The sizes that a program must have as its hints. A search runs it on these inputs."""
    return [example(x) for x in inputs if isinstance(x, torch.SymInt) and options.tune == "search"]


def _when_called(graph: AtenGraph, compile_now: Callable[[AtenGraph], Boxed], options: Options) -> Boxed:
    """A backward graph, lowered now for the cache and compiled at its first call, which may never come."""
    with contextlib.suppress(Exception):  # compiling it will meet the error again, and report it
        graph.lower(options.strict)
    waiting, compiled, lock = [graph], list[Boxed](), fork_safe_lock()

    def run(inputs: list[Any]) -> Sequence[Any]:
        if not compiled:
            with lock:
                compiled.extend(map(compile_now, waiting))
                waiting.clear()
        return compiled[0](inputs)

    return run


def _computes(graph: AtenGraph) -> bool:
    """Whether it has more than views and ATen's ops. If not, our wrappers and AOTAutograd's would only cost time."""
    program = graph.captured and graph.captured.program
    return not program or not all(isinstance(x, Call) and isinstance(x.target, str) for x in program.steps)


def _guarded(
    traced: Traced, module: fx.GraphModule, examples: Sequence[Any], options: Options
) -> Callable[..., Any]:
    """The compiled graph, made to keep forward-mode tangents and to survive a fault at run time."""
    if any(isinstance(x, list) for x in examples):  # compiled autograd's, which the call empties
        return traced.run
    compile_variant = partial(torch.compile, backend=partial(compile_module, options=options), dynamic=False)
    compiled = keeping_tangents(traced, module, compile_variant)
    if _may_recover(options) and traced.written is not None:
        return recovering(compiled, module.forward, traced.written)
    return compiled


def _guarded_backward(compiled: Boxed, graph: AtenGraph, options: Options) -> Boxed:
    if _may_recover(options) and not graph.mutates:
        compiled = recovering_backward(compiled, lambda *inputs: graph.module(*inputs))
    return lambda inputs: graph.run_in_eager(inputs) if tangents_of(inputs) else compiled(inputs)


def _may_recover(options: Options) -> bool:
    """Whether a fault may be answered by eager, which can't compute with weights that were freed."""
    return not (options.strict or options.free_weights)


def _compile_graph(
    graph: AtenGraph, options: Options, context_for: Callable[[Engine, Options], CompileContext]
) -> Boxed:
    """The compiled graph, or the graph in eager after a fault or where the target can't run."""
    program = None
    try:
        captured = graph.lower(options.strict)
        program, engine = captured.program, engine_for(captured.device, options.target)
        if engine is None:
            _warn_once_about(captured.device.type)
            return graph.run_in_eager
        context = context_for(engine, options)
        if not engine.runs_here and not context.observe:
            raise cannot_run(captured.device, options.target)
        # Tuning runs real tensors, whatever mode the graph was traced in.
        with unset_fake_temporarily(), tracing(None):
            if engine.runs_here:
                return compile_program(program, context, captured.constants)
            plan_program(program, context)
            return graph.run_in_eager
    except _NO_FAULTS:
        raise
    except Exception as error:
        fault = describe_fault(error, program)
        if options.strict:
            raise fault from error
        _warn_of(fault, error)
        return graph.run_in_eager


def _warn_of(fault: Exception, cause: Exception) -> None:
    log.debug("compiler fault", exc_info=cause)
    message = f"This graph fell back to eager after a compiler fault. {fault}"
    warnings.warn(message, FallbackWarning, stacklevel=3)


@cache
def _warn_once_about(device_type: str) -> None:
    message = f"Tilewright generates no code for {device_type} tensors, so they run in eager"
    warnings.warn(message, FallbackWarning, stacklevel=2)
