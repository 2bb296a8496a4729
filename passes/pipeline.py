"""The passes over a whole program, from what was captured to canonical kernels in running order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from tilewright.ir.expr import Tensor
from tilewright.ir.printer import to_text
from tilewright.ir.program import Call, Kernel, Program
from tilewright.ir.verifier import VerificationError, verify
from tilewright.passes.alternatives import Chooser, Decisions
from tilewright.passes.analysis.access import written_box
from tilewright.passes.backends import BACKENDS, backend_of
from tilewright.passes.errors import error_context
from tilewright.passes.fusion.fuse import fuse
from tilewright.passes.gpu.implicit_gemm import to_implicit_gemm
from tilewright.passes.graph.aten_ops import with_aten_ops
from tilewright.passes.graph.float32_scans import with_float32_scans
from tilewright.passes.graph.ordered_sums import with_ordered_sums
from tilewright.passes.graph.simplify import simplify
from tilewright.passes.graph.slice_pushdown import push_down_slices
from tilewright.passes.graph.winograd import winograd
from tilewright.passes.kernel.axes import merge_axes, merge_axes_as_chosen
from tilewright.passes.kernel.canonicalise import KernelCall, canonicalise
from tilewright.passes.kernel.freeze import Freezer, static_tensors
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.kernel.inplace import isolate_scatters, share_memory, with_saved_pieces
from tilewright.passes.kernel.layout import Layouts
from tilewright.passes.plugins import dump, overridden, registered, run_registered
from tilewright.passes.quant.packing import Packing
from tilewright.passes.quantise import QuantSpec, decode_weights, weights_as_matrices
from tilewright.passes.target.machine import Machine

verifies = False  # whether each pass's result is verified. The tests turn it on.


@dataclass
class PassInput:
    """A program, with all that the passes must know to optimise it."""

    program: Program
    machine: Machine
    frozen: frozenset[Tensor] = frozenset()  # inputs that never change
    allows_winograd: bool = True
    batch_invariant: bool = False
    quantised: Mapping[Tensor, QuantSpec] = field(default_factory=dict)
    allows_aten: bool = False  # whether an op that has a lowering may be decided to run in ATen


@dataclass
class PassState(PassInput):
    """What every pass takes and changes: the program, from `fuse` on its kernels, and at last their graph."""

    chooser: Chooser = field(default_factory=Chooser)
    # The rest is filled in by the pass that is named.
    packings: dict[str, Packing] = field(default_factory=dict)  # quantise
    static: frozenset[Tensor] = frozenset()  # isolate_scatters: what depends on frozen inputs alone
    steps: list[Kernel | Call] = field(default_factory=list)  # fuse
    reasons: dict[Tensor, str] = field(default_factory=dict)  # fuse: why each tensor is in memory
    owners: dict[Tensor, Tensor] = field(default_factory=dict)  # share_memory
    prepare: list[Kernel] = field(default_factory=list)  # layout: the kernels that run once
    unflattened: list[Kernel | Call] = field(default_factory=list)  # layout: the steps as they were
    layouts: Layouts | None = None  # layout
    graph: KernelGraph | None = None  # canonicalise

    @property
    def ir(self) -> Sequence[Program | Kernel]:
        """The IR as it now stands."""
        if self.graph:
            return list(dict.fromkeys(call.kernel for call in self.graph.instances))
        return [x for x in (*self.prepare, *self.steps) if isinstance(x, Kernel)] or [self.program]


Run = Callable[[PassState], None]


@dataclass(frozen=True)
class Pass:
    """A row of the pipeline."""

    name: str
    run: Run
    disabled: Run | None = lambda state: None  # what runs in its place; None if it can't be disabled
    when: Callable[[PassState], object] = lambda state: True

    def applies(self, state: PassState) -> bool:
        is_shared = not any(self.name in backend.passes for backend in BACKENDS.values())
        return (is_shared or self.name in backend_of(state.machine).passes) and bool(self.when(state))


def on_program(rewrite: Callable[[Program], Program]) -> Run:
    """A pass that rewrites the program. Its row comes before `isolate_scatters`."""

    def run(state: PassState) -> None:
        state.program = rewrite(state.program)

    return run


def on_kernels(rewrite: Callable[[Kernel], Kernel]) -> Run:
    """A pass that rewrites each kernel. Its row comes between `share_memory` and `canonicalise`."""

    def run(state: PassState) -> None:
        state.prepare, state.steps = _rewritten(state.prepare, rewrite), _rewritten(state.steps, rewrite)

    return run


def _rewritten(steps: Sequence[Kernel | Call], rewrite: Callable[[Kernel], Kernel]) -> list[Any]:
    def rewritten(kernel: Kernel) -> Kernel:
        with error_context(kernel.writes[0].name, kernel.origins):
            return rewrite(kernel)

    return [rewritten(step) if isinstance(step, Kernel) else step for step in steps]


def _aten_ops(state: PassState) -> None:
    state.program = with_aten_ops(state.program, state.chooser, state.quantised)


def _quantise(state: PassState) -> None:
    state.program, state.packings = weights_as_matrices(
        state.program, state.quantised, state.machine, state.chooser, state.batch_invariant
    )


def _winograd(state: PassState) -> None:
    if state.allows_winograd and state.frozen and not state.batch_invariant:
        state.program = winograd(state.program, state.frozen, state.chooser)


def _isolate_scatters(state: PassState) -> None:
    state.program = isolate_scatters(run_registered("program", state.program))
    state.static = static_tensors(state.program, state.frozen)


def _fuse(state: PassState) -> None:
    state.steps, state.reasons = fuse(state.program, state.machine, state.static, state.chooser)


def _fuse_nothing(state: PassState) -> None:
    steps = [step for step in state.program.steps if isinstance(step, Call) or step.tensor.numel != 0]
    state.steps = [step if isinstance(step, Call) else Kernel((step,)) for step in steps]
    state.reasons = {tensor: "fusion is disabled" for step in steps for tensor in step.writes}


def _share_memory(state: PassState) -> None:
    steps = with_saved_pieces(state.program, state.steps, state.reasons)
    state.steps, state.owners = share_memory(state.program, steps)


def _lay_out(state: PassState) -> None:
    """Flattens every tensor, and moves the kernels on frozen tensors alone to `prepare`."""
    steps, state.steps = state.steps, []
    state.layouts = Layouts(state.owners, state.static, state.chooser)
    flat = _rewritten(steps, state.layouts.flatten)
    for before, after in zip(steps, flat, strict=True):
        if isinstance(after, Kernel) and state.static.issuperset(before.writes):
            state.prepare.append(after)
        else:
            state.steps.append(after)
            state.unflattened.append(before)


def _lay_out_as_eager(state: PassState) -> None:
    state.owners = {tensor: tensor for step in state.steps for tensor in step.writes} | state.owners
    _lay_out(state)


def _merge_axes(state: PassState) -> None:
    static = {tensor.name for tensor in state.static}
    state.steps = _rewritten(
        state.steps, lambda kernel: merge_axes_as_chosen(kernel, static, state.machine, state.chooser)
    )


def _freeze(state: PassState) -> None:
    freezer = Freezer(state.static, state.machine, state.chooser)
    state.steps = _rewritten(_rewritten(state.steps, freezer.freeze), freezer.looking_up_panels)
    state.prepare = _rewritten(state.prepare + freezer.prepare, merge_axes)


def _canonicalise(state: PassState) -> None:
    extended = cache(partial(run_registered, "kernel"))

    def as_call(kernel: Kernel, unflattened: Any) -> KernelCall:
        with error_context(kernel.writes[0].name, kernel.origins):
            call = canonicalise(kernel)
            return replace(call, kernel=extended(call.kernel), box=written_box(unflattened))

    steps = zip(state.steps, state.unflattened, strict=True)
    state.graph = KernelGraph(
        inputs=state.program.inputs,
        prepare=tuple(map(canonicalise, state.prepare)),
        steps=tuple(step if isinstance(step, Call) else as_call(step, before) for step, before in steps),
        outputs=state.program.outputs,
        most_operands=state.machine.most_operands,
        visible={tensor.name: state.owners[tensor] for tensor in state.program.visible},
        reasons={state.owners.get(tensor, tensor).name: reason for tensor, reason in state.reasons.items()},
    )


def _decode(state: PassState) -> None:
    assert state.graph
    state.graph = decode_weights(state.graph, state.packings, state.machine)


PASSES = (
    Pass("aten_ops", _aten_ops, disabled=None, when=lambda state: state.allows_aten),
    Pass("quantise", _quantise, disabled=None, when=lambda state: state.quantised),
    Pass("ordered_sums", on_program(with_ordered_sums), disabled=None, when=lambda x: x.batch_invariant),
    Pass("float32_scans", on_program(with_float32_scans), disabled=None),
    Pass("simplify", on_program(simplify)),
    Pass("narrow", on_program(push_down_slices)),
    Pass("winograd", _winograd),
    Pass("isolate_scatters", _isolate_scatters, disabled=None),
    Pass("fuse", _fuse, disabled=_fuse_nothing),
    Pass("share_memory", _share_memory, disabled=None),
    Pass("layout", _lay_out, disabled=_lay_out_as_eager),
    Pass("merge_axes", _merge_axes),
    Pass("freeze", _freeze),
    Pass("merge_sides", on_kernels(to_implicit_gemm), disabled=None),
    Pass("canonicalise", _canonicalise, disabled=None),
    Pass("decode", _decode, disabled=None, when=lambda state: state.quantised),
)


def pass_names() -> list[str]:
    """The names of the passes that can be disabled. The driver runs "decide", and `make_plan` "join_launches"."""
    return [*(x.name for x in PASSES if x.disabled), "decide", "join_launches", *registered("pass")]


def _run(passes: Sequence[Pass], state: PassState) -> PassState:
    dump("capture", state.program)
    for step in (x for x in passes if x.applies(state)):
        if step.disabled and step.name in overridden.get().disabled:
            step.disabled(state)
        else:
            step.run(state)
            dump(step.name, *state.ir)
        try:
            for item in state.ir if verifies else ():
                verify(item)
        except VerificationError as error:
            raise VerificationError(f"after the pass {step.name!r}: {error}") from None
    return state


def run_passes(given: PassInput, decisions: Decisions) -> PassState:
    """The state after every pass."""
    return _run(PASSES, PassState(**vars(given), chooser=Chooser(decisions)))


def optimise(program: Program, machine: Machine, *settings: Any, **named: Any) -> KernelGraph:
    """The program's kernels after every pass. The settings are the further fields of `PassState`."""
    graph = _run(PASSES, PassState(program, machine, *settings, **named)).graph
    assert graph
    return graph


def text_after(name: str, program: Program, machine: Machine, **settings: Any) -> str:
    """The IR as text, once the pipeline has run up to and including the pass of that name."""
    count = [step.name for step in PASSES].index(name) + 1
    return "\n".join(map(to_text, _run(PASSES[:count], PassState(program, machine, **settings)).ir))
