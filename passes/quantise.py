"""Gives weights a storage format.

The other passes see each such weight as a plain stack of matrices, so they fuse and lay out as they always do.
Afterwards, each load of one is replaced by the expression that decodes it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Expr, Load, Tensor, cast, dense_tensor, load
from tilewright.ir.index import Axis, by_name, contiguous_strides, offset, unflatten
from tilewright.ir.node import rewriter, substitute
from tilewright.ir.program import Definition, Kernel, Program
from tilewright.passes.alternatives import Chooser
from tilewright.passes.analysis.loop_nest import loop_nest_of
from tilewright.passes.analysis.signs import is_nonnegative, nonnegative_tensors
from tilewright.passes.analysis.work import loads_in
from tilewright.passes.backends import backend_of
from tilewright.passes.kernel.canonicalise import KernelCall, Operand
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.quant.activations import (
    byte_table_on,
    channel_axis,
    has_coarse_scales,
    integer_element,
    round_operand,
    rounding_for,
)
from tilewright.passes.quant.decode import decode
from tilewright.passes.quant.formats import Format
from tilewright.passes.quant.match import has_int8_codes
from tilewright.passes.quant.packing import ROTATED_BLOCK, BitLayout, DimRoles, Packing
from tilewright.passes.quant.weights import expose_weights, product_in
from tilewright.passes.target.machine import Machine, MachineKind


@dataclass(frozen=True)
class QuantSpec:
    """What is wanted for a weight. Activations and rotation apply only where its uses allow them."""

    name: str
    format: Format
    arrangement: DimRoles
    activations: str | None = None
    rotate: bool = False
    frees_source: bool = False
    is_sensitive: bool = False  # int8 activations must keep 8 bits and short groups, unless they are balanced
    balance: bool = False  # calibration can move the outliers of activations into the weight


def weights_as_matrices(
    program: Program,
    storages: Mapping[Tensor, QuantSpec],
    machine: Machine,
    chooser: Chooser,
    is_ordered: bool,
) -> tuple[Program, dict[str, Packing]]:
    """The program with a new input that stands for each weight, and each one's packing by that input's name.

    `is_ordered` says that sums will take their terms one at a time, which leaves no use for integer dots.
    """
    exposed = expose_weights(program, storages)
    users: dict[Tensor, list[Definition]] = {weight: [] for weight in storages}
    for step in exposed.definitions:
        for weight in storages.keys() & step.reads:
            users[weight].append(step)
    packings = {weight: _packing(weight, storages, users[weight], machine) for weight in storages}
    matrices = {w: dense_tensor(f"{w.name}.matrices", w.dtype, x.layout.shape) for w, x in packings.items()}
    unsigned, rounded, balances = nonnegative_tensors(exposed), set[Tensor](), dict[Expr, Packing]()

    def as_matrices(node: Load) -> Expr:
        roles, shape = packings[node.tensor].arrangement, node.tensor.shape
        indices = [
            offset([node.indices[dim] for dim in dims], contiguous_strides([shape[dim] for dim in dims]))
            for dims in (roles.stack, roles.rows, roles.depth)
        ]
        return load(matrices[node.tensor], indices, node.guard)

    def with_activations(step: Definition) -> list[Definition]:
        product = product_in(step, packings)
        if not product or not (packing := packings[product.weight.tensor]).activations:
            return [step]
        if not (depth := channel_axis(product, packing.arrangement)):
            return [step]
        layout, proposal = packing.layout, "float" if is_ordered else "int8"
        is_optional = packing.activations == "int8" and not (layout.rotated or layout.balanced)
        if is_optional and chooser.choose("arithmetic", step.tensor.name, proposal) == "float":
            return [step]
        rounded.add(packing.source)
        is_sensitive = storages[packing.source].is_sensitive
        rounding = rounding_for(packing, machine, is_nonnegative(product.other, unsigned), is_sensitive)
        if layout.balanced:
            # Layers with one operand take one balance, so that it is rounded once.
            axes = {x: Axis(f"i{n}", x.extent) for n, x in enumerate(by_name(product.other.free))}
            first = balances.setdefault(substitute(product.other, axes), packing)
            packings[packing.source] = dataclasses.replace(packing, balance_of=first.name)
            product = dataclasses.replace(
                product, other=product.other * load(first.parts["balance"], [depth])
            )
        return round_operand(step, product, depth, rounding)

    program = exposed.rewritten(
        lambda step: [x.map_loads(packings, as_matrices) for x in with_activations(step)]
    )
    added = (*matrices.values(), *(x.parts["balance"] for x in balances.values()))
    program = dataclasses.replace(program, inputs=(*program.inputs, *added))
    packings |= {w: dataclasses.replace(x, activations=None) for w, x in packings.items() if w not in rounded}
    return program, {matrices[weight].name: packing for weight, packing in packings.items()}


def decode_weights(graph: KernelGraph, packings: Mapping[str, Packing], machine: Machine) -> KernelGraph:
    """The graph with each input of `weights_as_matrices` replaced by packed parts, which its kernels decode."""
    gone = {*packings, *(part.name for packing in packings.values() for part in packing.results)}
    return dataclasses.replace(
        graph,
        inputs=tuple(x for x in graph.inputs if x.name not in gone),
        prepare=(*packings.values(), *graph.prepare),
        steps=tuple(_decoding(x, packings, machine) if isinstance(x, KernelCall) else x for x in graph.steps),
        visible={name: owner for name, owner in graph.visible.items() if name not in gone},
    )


def _packing(
    weight: Tensor, storages: Mapping[Tensor, QuantSpec], users: list[Definition], machine: Machine
) -> Packing:
    storage = storages[weight]
    format, arrangement = storage.format, storage.arrangement
    products = [product_in(user, [weight]) for user in users]

    def have_channels(roles: DimRoles) -> list[bool]:
        return [product is not None and channel_axis(product, roles) is not None for product in products]

    # Rounding to int8 would only lose accuracy where the weight is no integer.
    activations = (
        storage.activations if storage.activations != "int8" or integer_element(format, machine) else None
    )
    is_filter = len(arrangement.depth) > 1
    if is_filter and activations == "int8" and format.group <= 0:
        # With no groups the order changes no value, and integer dots need a filter's channels innermost.
        channels, *taps = arrangement.depth
        turned = dataclasses.replace(arrangement, depth=(*taps, channels))
        arrangement = turned if any(have_channels(turned)) else arrangement
    if not any(have_channels(arrangement)) or (is_filter and arrangement is storage.arrangement):
        activations = None
    shape = arrangement.shape_of(weight.shape)
    is_linear = activations is not None and not is_filter and all(have_channels(arrangement))
    # Of two weights that meet, one is an operand like any other, and must be stored as it is.
    is_linear &= not any(
        x.tensor in storages for product in products if product for x in loads_in(product.other)
    )
    rotated = storage.rotate and is_linear and shape[2] % ROTATED_BLOCK == 0
    layout = backend_of(machine).weight_layout(format, shape, machine, rotated)
    if storage.balance and is_linear and not rotated and activations == "int8" and len(users) == 1:
        layout = dataclasses.replace(layout, balanced=has_coarse_scales(format))
    return Packing(storage.name, weight, arrangement, layout, activations, storage.frees_source)


def _decoding(call: KernelCall, packings: Mapping[str, Packing], machine: Machine) -> KernelCall:
    operands: dict[Tensor, Operand] = {}
    packed = []
    for parameter, operand in call.operands.items():
        if packing := packings.get(operand.memory.name):
            parts = packing.layout.tensors(parameter.name).values()
            operands |= dict(zip(parts, map(Operand, packing.results), strict=True))
            packed.append((parameter, operand.start, packing.layout))
        else:
            operands[parameter] = operand
    if not packed:
        return call
    kernel = _decoded_kernel(call.kernel, tuple(packed), machine.kind)
    return dataclasses.replace(call, kernel=kernel, operands=operands)


@lru_cache(maxsize=256)
def _decoded_kernel(
    kernel: Kernel, packed: tuple[tuple[Tensor, int, BitLayout], ...], kind: MachineKind
) -> Kernel:
    places = {parameter: (start, layout) for parameter, start, layout in packed}
    replacements: dict[Expr, Expr] = {}
    contractions = loop_nest_of(kernel).contractions
    on_integers = {x for c in contractions if has_int8_codes(c.left) for x in loads_in(c.right)}
    for node in kernel.loads:
        if node.tensor in places:
            start, layout = places[node.tensor]
            position, guard = (substitute(x, replacements) for x in (node.offset, node.guard))
            at = unflatten(position + start, layout.shape)
            table = byte_table_on(layout.format, kind)
            table = table if table and (table.is_exact or node in on_integers) else None
            value = decode(layout, layout.tensors(node.tensor.name), at, guard, table)
            replacements[node] = cast(value, node.dtype)
            # Tensor cores need a 16-bit weight. On a CPU, rounding it on the way to fp32 would only cost time.
            if node.dtype.is_half and not kind.rounds_weights:
                replacements[Apply("cast", (node,), DType.f32)] = value
    return kernel.map(rewriter(replace=replacements))
