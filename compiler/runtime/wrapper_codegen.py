"""Turns a plan into one straight-line Python function: allocate, launch, call, view.

The source holds only generated names and integers. Everything else reaches it through its globals.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tilewright.ir.arithmetic import torch_dtype
from tilewright.ir.expr import Tensor
from tilewright.ir.index import Idx, Index, Symbol, bounds
from tilewright.ir.program import Argument, Call, Opaque, View, values_in
from tilewright.passes.analysis.work import size_in_bytes
from tilewright.passes.plan.plan import ATTENTION, ATTENTION_ALIGNMENT, Launch, LibraryCall, Plan
from tilewright.runtime.arena import WORTH_HUGE_PAGES, empty_on_cpu, empty_result
from tilewright.runtime.engine import Engine, Pinned, Run, Runner
from tilewright.runtime.sizes import python_source, symbol_sources

Step = Call | list[Launch]
Loader = Callable[[Sequence[Launch], Sequence[str], Sequence[Symbol]], Runner]

_WORTH_FREEING = 8 << 20


def executable(
    plan: Plan,
    engine: Engine,
    constants: Sequence[Any] = (),
    owns_inputs: bool = False,
    watch: Callable[[int], None] | None = None,
) -> Run:
    """A function that runs a plan. It takes the inputs before the constants, in a list that it empties.

    With `owns_inputs`, that list has the last reference to them, as it has to a backward graph's saved tensors.
    With `watch`, the steps run one at a time, and it is given each one's position just before and just after.
    """
    return Writer(plan, engine, constants, engine.load, watch).function(owns_inputs)


def load_steps(
    steps: Sequence[Launch | Call],
    external: Sequence[str],
    symbols: Sequence[Symbol],
    engine: Engine,
    load: Loader | None = None,
) -> Runner:
    """Does what `Engine.load` does, for any steps. An external tensor that a call computes takes over its result."""
    load = load or engine.load
    launches = [step for step in steps if isinstance(step, Launch)]
    if engine.joins_launches and len(launches) == len(steps):
        return load(launches, external, symbols)
    results = [x for step in steps if isinstance(step, Call) for x in step.writes if x.name in external]
    places = [external.index(result.name) for result in results]
    plan = Plan((*map(Opaque, external), *symbols), (), tuple(steps), tuple(results), {}, {})
    function = Writer(plan, engine, (), load, None).function(owns_inputs=False)

    def run(tensors: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        for place, result in zip(places, function([*tensors, *sizes]), strict=True):
            tensors[place].set_(result.untyped_storage(), result.storage_offset(), (result.numel(),), (1,))

    return run


def view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if its address does not suit a GPU's fused attention."""
    return tensor.clone() if tensor.data_ptr() % ATTENTION_ALIGNMENT else tensor


def laid_out(
    tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    """What an op really returns need not have the strides that tracing predicted and that kernels rely on."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise RuntimeError(
            f"an op returned {tensor.dtype}{list(tensor.shape)}, but was traced as {dtype}{list(shape)}"
        )
    if tensor._is_zerotensor() or tensor.is_neg():
        tensor = tensor.clone()
    if tensor.stride() == strides or all(
        n < 2 or a == b for n, a, b in zip(shape, tensor.stride(), strides, strict=True)
    ):
        return tensor
    result = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[once] = tensor[once]
    return result


class Writer:
    """Writes the Python function that runs a plan."""

    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        constants: Sequence[Any],
        load: Loader,
        watch: Callable[[int], None] | None,
    ) -> None:
        self.plan, self.engine, self.constants, self.load, self.watch = plan, engine, constants, load, watch
        self.joins = engine.joins_launches and not watch
        self.owners = {owner.name: owner for owner in plan.visible.values()}
        self.globals: dict[str, Any] = {
            "empty_strided": torch.empty_strided,
            "view": view,
            "laid_out": laid_out,
        }
        self.lines: list[str] = []
        self.variables: dict[str, str] = {}  # by the name of a buffer or an opaque value
        self.pinned: dict[str, list[str]] = {}  # by the variable of a `Pinned`, the names of its values
        self.symbols: dict[Symbol, str] = {}
        self.numbers = itertools.count()

    def function(self, owns_inputs: bool) -> Callable[[list[Any]], list[Any]]:
        exec(compile(self._source(owns_inputs), "<tilewright plan>", "exec"), self.globals)
        return self.globals["run"]

    def _source(self, owns_inputs: bool) -> str:
        plan = self.plan
        steps = _segments(plan, self.joins, owns_inputs)
        touched = [self._touched(step) for step in steps]
        last_use = {name: position for position, names in enumerate(touched) for name in names}
        last_use |= dict.fromkeys(self._names(plan.outputs), len(steps))
        self._take_inputs()
        if plan.prepare:
            from tilewright.runtime.frozen_weights import Preparation

            preparation = Preparation(plan.prepare, self.engine, needed=last_use.keys())
            sources = self._tuple(self.variables[name] for name in preparation.sources)
            self.lines.append(f"prepared = {self._global(preparation)}({sources})")
            self._pin("prepared", preparation.results)
        last_use |= {name: len(steps) for names in self.pinned.values() for name in names}
        if plan.loops:
            last_use |= dict.fromkeys(self.variables, len(steps))
        loops_natively = plan.loops and self.joins and len(steps) == 1 and isinstance(steps[0], list)
        start = len(self.lines)
        for position, (step, names) in enumerate(zip(steps, touched, strict=True)):
            if isinstance(step, Call):
                self._call(step, position)
            else:
                later = {name for name in names if last_use[name] > position}
                self._launch(step, position, later, loops_natively)
            finished = [name for name in names if last_use[name] == position and name in self.variables]
            unused = [self.variables.pop(name) for name in finished]
            if unused and position + 1 < len(steps):
                self.lines.append(f"del {', '.join(unused)}")
        if plan.loops and not loops_natively:
            body = [f"sizes = {self._tuple(self.symbols.values())}", *self.lines[start:]]
            self.lines[start:] = ["for s0 in range(s0):", *(f"    {line}" for line in body)]
        self.lines.append(f"return {self._argument(plan.outputs)}")
        return "\n    ".join(["def run(inputs):", *self.lines])

    def _names(self, argument: Argument) -> list[str]:
        """The names of the memory that an argument refers to."""
        return [self.plan.visible.get(value.name, value).name for value in values_in(argument)]

    def _touched(self, step: Step) -> list[str]:
        if isinstance(step, Call):
            return list(dict.fromkeys(self._names((*step.operands, step.result))))
        return list(_buffers(step))

    def _global(self, value: Any) -> str:
        name = f"g{len(self.globals)}"
        self.globals[name] = value
        return name

    def _declare(self, name: str) -> str:
        self.variables[name] = f"v{next(self.numbers)}"
        return self.variables[name]

    def _pin(self, variable: str, names: list[str]) -> None:
        self.pinned[variable] = names
        self.variables |= {name: f"{variable}[{position}]" for position, name in enumerate(names)}

    def _tuple(self, items: Iterable[str]) -> str:
        return f"({''.join(f'{item}, ' for item in items)})"

    def _sizes(self, indices: Iterable[Idx]) -> str:
        return self._tuple(python_source(index, self.symbols) for index in indices)

    def _take_inputs(self) -> None:
        inputs = self.plan.inputs
        names = [f"v{next(self.numbers)}" if isinstance(x, Symbol) else self._declare(x.name) for x in inputs]
        given = len(inputs) - len(self.constants)
        self.lines += [f"{self._tuple(names[:given])} = inputs", "inputs.clear()"]
        if isinstance(self.constants, Pinned):
            self._pin(self._global(self.constants), [x.name for x in inputs[given:]])
        elif self.constants:
            self.lines.append(f"{self._tuple(names[given:])} = {self._global(tuple(self.constants))}")
        for symbol, source in symbol_sources(inputs[:given], names[:given]).items():
            self.symbols[symbol] = f"s{len(self.symbols)}"
            self.lines.append(f"{self.symbols[symbol]} = {source}")
        self.lines.append(f"sizes = {self._tuple(self.symbols.values())}")

    def _allocate(self, tensor: Tensor) -> str:
        variable, dtype = self._declare(tensor.name), self._global(torch_dtype(tensor.dtype))
        layout = f"{self._sizes(tensor.shape)}, {self._sizes(tensor.strides)}"
        if self.engine.joins_launches:
            empty = self._global(empty_result if _may_be_large(tensor) else empty_on_cpu)
            self.lines.append(f"{variable} = {empty}({layout}, {dtype})")
        else:
            device = self._global(self.engine.device)
            self.lines.append(f"{variable} = empty_strided({layout}, dtype={dtype}, device={device})")
        return variable

    def _watched(self, line: str, position: int) -> None:
        mark = [f"{self._global(self.watch)}({position})"] if self.watch else []
        self.lines += [*mark, line, *mark]

    def _launch(self, launches: list[Launch], position: int, later: set[str], loops: bool) -> None:
        external = []
        for name, memory in _buffers(launches).items():
            if name not in self.variables and (name in later or not self.engine.joins_launches):
                self._allocate(self.owners.get(name, memory))
            if name in self.variables:
                external.append(name)
        used = set(external) if self.engine.joins_launches else set()
        whole = {variable: names for variable, names in self.pinned.items() if not used.isdisjoint(names)}
        pinned = dict.fromkeys(name for names in whole.values() for name in names)
        external = [name for name in external if name not in pinned]
        runner = self._global(self.load(launches, [*external, *pinned], list(self.symbols)))
        arguments = [self._tuple(self.variables[name] for name in external), "sizes", *whole]
        self._watched(f"{runner}{'.loop' * loops}({', '.join(arguments)})", position)

    def _call(self, call: Call, position: int) -> None:
        if isinstance(call.target, str):
            target = self._global(functools.reduce(getattr, call.target.split("."), torch.ops))
        else:
            target = self._argument(call.target)
        arguments = [self._argument(argument) for argument in call.args]
        if isinstance(call, LibraryCall) and call.target == ATTENTION:
            pairs = zip(call.args, arguments, strict=True)
            arguments = [f"{self._global(aligned)}({x})" if isinstance(arg, View) else x for arg, x in pairs]
        if keywords := [f"{self._global(key)}: {self._argument(value)}" for key, value in call.kwargs]:
            arguments.append(f"**{{{', '.join(keywords)}}}")
        results = call.result if isinstance(call.result, tuple) else (call.result,)
        names = [self._declare(result.name) for result in results]
        unpacked = self._tuple(names) if isinstance(call.result, tuple) else names[0]
        self._watched(f"{unpacked} = {target}({', '.join(arguments)})", position)
        for name, result in zip(names, results, strict=True):
            if isinstance(result, Tensor):
                dtype = self._global(torch_dtype(result.dtype))
                layout = f"{dtype}, {self._sizes(result.shape)}, {self._sizes(result.strides)}"
                self.lines.append(f"{name} = laid_out({name}, {layout})")
                # A library's result has the dimensions of its op, and torch may expect others.
                if isinstance(call, LibraryCall) and (owner := self.owners.get(result.name)):
                    layout = f"{self._sizes(owner.shape)}, {self._sizes(owner.strides)}"
                    self.lines.append(f"{name} = view({name}, {layout}, 0).detach()")

    def _argument(self, argument: Argument) -> str:
        if isinstance(argument, tuple):
            return f"[{', '.join(map(self._argument, argument))}]"
        if isinstance(argument, View):
            shape, strides = self._sizes(argument.shape), self._sizes(argument.strides)
            offset = python_source(argument.offset, self.symbols)
            return f"view({self._argument(argument.tensor)}, {shape}, {strides}, {offset})"
        if isinstance(argument, Tensor):
            # No kernel writes a tensor with no elements.
            owner = self.plan.visible.get(argument.name, argument)
            return self.variables.get(owner.name) or self._allocate(owner)
        if isinstance(argument, Opaque):
            return self.variables[argument.name]
        if isinstance(argument, Index):
            return python_source(argument, self.symbols)
        return self._global(argument)


def _may_be_large(tensor: Tensor) -> bool:
    return bounds(tensor.numel)[1] * tensor.dtype.size >= WORTH_HUGE_PAGES


def _segments(plan: Plan, join: bool, owns_inputs: bool) -> list[Step]:
    """The plan's steps, with launches grouped into native calls.

    A native call can free nothing midway, so it ends once it holds many inputs that are finished with.
    """
    inputs = {value.name for value in plan.inputs if isinstance(value, Tensor) and owns_inputs}
    last_reader = {name: launch for launch in plan.launches for name in _buffers([launch]) if name in inputs}
    steps: list[Step] = []
    finished = 0
    for step in plan.steps:
        if isinstance(step, Call):
            steps.append(step)
            continue
        if join and steps and isinstance(steps[-1], list) and finished < _WORTH_FREEING:
            steps[-1].append(step)
        else:
            steps.append([step])
            finished = 0
        last_read = (x for name, x in _buffers([step]).items() if last_reader.get(name) is step)
        finished += sum(map(size_in_bytes, last_read))
    return steps


def _buffers(launches: Sequence[Launch]) -> dict[str, Tensor]:
    operands = (operand for launch in launches for part in launch.parts for operand in part.operands)
    return {operand.memory.name: operand.memory for operand in operands}
