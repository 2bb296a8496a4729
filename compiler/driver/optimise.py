"""From a captured program to optimised kernels."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.driver.context import CompileContext
from tilewright.driver.deciding import decided
from tilewright.faults import describe_fault
from tilewright.ir.expr import Tensor
from tilewright.ir.printer import to_text
from tilewright.ir.program import Program
from tilewright.options import OptionError
from tilewright.passes.alternatives import Offer, parse_decision
from tilewright.passes.backends import backend_of
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.pipeline import PassInput, run_passes
from tilewright.passes.plugins import overridden, undumped
from tilewright.quant.select import choose_storage
from tilewright.support.cache import Cache
from tilewright.tuning.variants import Variant

log = logging.getLogger("tilewright")


def optimise_program(program: Program, context: CompileContext) -> KernelGraph:
    """The program's kernels, from the cache or else from the passes."""
    given, overrides = pass_input(program, context), overridden.get()
    # How schedules are chosen does not change the kernels that the rules propose.
    settings = dataclasses.replace(context.options, tune="predict", budget=1, cuda_graphs=False)
    facts = (settings, _precision_flags(), list(given.quantised.values()))
    frozen = sorted(tensor.name for tensor in given.frozen)
    key = (context.engine.identity, repr(facts), *frozen, to_text(program, origins=True))
    rules = Variant(given, overrides.decisions)
    with undumped():
        rules.graph = Cache().remember(("graph", *key), lambda: rules.graph)
        # Times depend on the batch, so decisions from them would let it change a row's bits.
        is_settled = "decide" in overrides.disabled or overrides.decisions or given.batch_invariant
        graph = rules.graph if is_settled else _decided_or_proposed(rules, context, key)
    for site, way in overrides.decisions.items():
        if way in rules.state.chooser.offers.get(site, Offer((), "")).ways:
            overrides.accepted.add(str(site))
    if overrides.dump:
        taken = (parse_decision(way) for decision in graph.decisions for way in decision.ways)
        run_passes(given, {**rules.decisions, **dict(taken)})
    return graph


def _decided_or_proposed(rules: Variant, context: CompileContext, key: Sequence[str]) -> KernelGraph:
    try:
        return decided(rules, context, key)
    except Exception as error:
        if context.options.strict or isinstance(error, Warning):  # a filter has made it an error
            raise
        fault = describe_fault(error, rules.given.program)
        log.warning("the rules' graph is used, since weighing its alternatives failed. %s", fault)
        log.debug("compiler fault", exc_info=error)
        return rules.graph


def pass_input(program: Program, context: CompileContext) -> PassInput:
    """The program, with what its options and its weights mean for the passes."""
    machine, options, static_inputs = context.engine.machine, context.options, context.static_inputs
    if options.batch_invariant and "ordered_sums" not in backend_of(machine).passes:
        raise OptionError("option 'batch_invariant' works only on CPU targets")
    candidates = (program.inputs[position] for position in static_inputs) if options.freeze else ()
    return PassInput(
        program,
        machine,
        frozen=frozenset(value for value in candidates if isinstance(value, Tensor)),
        allows_winograd=options.winograd,
        batch_invariant=options.batch_invariant,
        quantised=choose_storage(program, options, static_inputs, context.sample) if options.weights else {},
        allows_aten=options.library and not options.strict,
    )


def _precision_flags() -> str:
    backends: Any = torch.backends
    scopes = (
        backends,
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    return repr([*(scope.fp32_precision for scope in scopes), torch.are_deterministic_algorithms_enabled()])
