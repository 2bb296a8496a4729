"""Runs a small graph on real or made-up inputs, to check and time it against another form of itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tilewright.autotune.trial import Rejected, State
from tilewright.ir.arithmetic import torch_dtype
from tilewright.ir.expr import Tensor
from tilewright.ir.index import Symbol, evaluate, hint
from tilewright.ir.program import Kernel
from tilewright.measure.inputs import Fill, made_up
from tilewright.measure.timing import kernel_seconds, now, time_in_turns
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.kernel.inplace import copy_of
from tilewright.passes.plan.plan import Launch, Plan
from tilewright.runtime.engine import Engine, Run
from tilewright.runtime.wrapper_codegen import executable
from tilewright.support.compare import errors_between

PROFILED_CALLS = 3
MOST_ERROR = 1e-3  # or a few roundings of a narrow type. Made-up values can be ill-conditioned.


class GraphWorkload:
    """Inputs that a graph accepts, and its results for them. The graph must write none of its inputs."""

    def __init__(
        self,
        graph: KernelGraph,
        run: Run,
        real: Mapping[str, Any],
        device: torch.device,
        sizes: Mapping[Symbol, int] | None = None,
    ) -> None:
        """Runs the graph once. Its symbols have their hints, unless `sizes` are given."""
        self._size = partial(evaluate, values=sizes) if sizes else hint
        self._device, self._generator = device, torch.Generator().manual_seed(0)
        for fill in Fill:
            self.inputs = [self._input(graph, x, real.get(x.name), fill) for x in graph.inputs]
            try:
                self._expected = run(list(self.inputs))
            except (IndexError, RuntimeError):  # a bad index or divisor, in a kernel or in ATen
                continue
            if not any(x.isnan().any() for x in self._expected):
                break
        else:
            raise Rejected("found no valid inputs")
        types = {x.dtype for x in (*self.inputs, *self._expected) if isinstance(x, torch.Tensor)}
        self._most_error = max([MOST_ERROR, *(4 * torch.finfo(x).eps for x in types if x.is_floating_point)])

    def _input(self, graph: KernelGraph, declared: Any, real: Any, fill: Fill) -> Any:
        if isinstance(declared, Symbol):
            return self._size(declared)
        assert isinstance(declared, Tensor)
        shape, strides = tuple(map(self._size, declared.shape)), tuple(map(self._size, declared.strides))
        wanted = (shape, strides, torch_dtype(declared.dtype), self._device)
        if isinstance(real, torch.Tensor) and (real.shape, real.stride(), real.dtype, real.device) == wanted:
            return real
        calls = ((x.kernel, own, y) for x in graph.instances for own, y in x.operands.items())
        uses = ((kernel, own) for kernel, own, operand in calls if operand.memory.name == declared.name)
        kernel, own = next(uses, (Kernel((copy_of(declared, declared, ()),)), declared))
        values = made_up(kernel, own, fill, self._size(declared.span), self._generator)
        return values.to(self._device).as_strided(shape, strides)

    def check(self, run: Run) -> None:
        """Raises unless another form of the graph gives the same results."""
        error = max(errors_between(run(list(self.inputs)), self._expected).values(), default=0)
        if not error <= self._most_error:
            raise Rejected(f"its results differ by {error:.2g}", State.WRONG)

    def sample(self, run: Run) -> float:
        return kernel_seconds(partial(run, list(self.inputs)), self._device)

    def profile(self, graph: KernelGraph, plan: Plan, engine: Engine) -> dict[Kernel, float]:
        """The seconds of each kernel in all its runs. The plan must have a launch for each program."""
        marks: list[float] = []
        run = executable(plan, engine, watch=lambda _: marks.append(now()))
        for _ in range(PROFILED_CALLS):
            run(list(self.inputs))
        seconds = np.diff(marks)[::2].reshape(PROFILED_CALLS, -1).min(axis=0)
        kernels = {x.name: x.kernel for x in graph.calls}
        totals: dict[Kernel, float] = defaultdict(float)
        for step, own in zip(plan.steps, seconds, strict=True):
            for name in step.parts[0].writes if isinstance(step, Launch) else ():
                if name in kernels:
                    totals[kernels[name]] += own
        return dict(totals)

    def time(self, runs: Sequence[Run]) -> list[float]:
        """The seconds of each, timed in turns. The first is the incumbent. Raises `Busy` if disturbed."""
        self.sample(runs[0])  # wakes the threads
        return time_in_turns([partial(self.sample, run) for run in runs])
