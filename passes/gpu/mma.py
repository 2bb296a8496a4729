"""The contractions of a kernel that become `tl.dot`, and what they hold in registers and in shared memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Const, Expr, Load, Reduce
from tilewright.ir.index import Axis, Div, hint, nonnegative
from tilewright.ir.node import walk
from tilewright.ir.program import Kernel
from tilewright.passes.analysis.casts import narrowed
from tilewright.passes.analysis.contraction import contraction_of
from tilewright.passes.analysis.loop_nest import loop_nest_of
from tilewright.passes.analysis.work import loads_in, reductions_in
from tilewright.passes.quant.match import as_microscaled, has_byte_codes, is_decoded, is_e4m3
from tilewright.passes.schedule.space import Schedule, block_key, tile_points
from tilewright.passes.target.gpus import Gpu

# What `tl.dot` multiplies, the type that it adds that up in, and the least width of the reduced axis.
DOT_TYPES = {
    DType.f32: (DType.f32, 16),
    DType.f16: (DType.f32, 16),
    DType.bf16: (DType.f32, 16),
    DType.i8: (DType.i32, 32),
}
LEAST_SIDE, LONGEST_SIDE = 16, 256
SHARED_MARGIN = 2 << 10  # bytes, for barriers and reductions


def as_plain_load(operand: Expr) -> Load | None:
    """The load that an operand is, with zeros where it is guarded. It can go straight to shared memory."""
    match narrowed(operand):
        case Load() as load:
            return load
        case Apply("where", (guard, Load() as load, Const(0))) if load.guard is guard:
            return load
    return None


@dataclass(frozen=True)
class Mma:
    """A contraction as a matrix product on tensor cores. Any other axes of its operands go one position at a time."""

    left: Expr
    right: Expr
    row: Axis
    column: Axis
    depth: Axis
    dtype: DType  # of the operands, as the hardware takes them
    stage: int  # which of the kernel's outermost loops it is in
    is_nested: bool  # it feeds another reduction
    depths: tuple[int, int]  # the least block along the reduced axis, and the greatest

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.row, self.column, self.depth

    def blocks(self, schedule: Schedule) -> tuple[int, int, int]:
        row, column, depth = (schedule[block_key(axis)] for axis in self.axes)
        return row, column, depth


@lru_cache(maxsize=1 << 10)
def mmas_of(kernel: Kernel) -> tuple[Mma, ...]:
    """The matrix products of a kernel."""
    found: dict[Reduce, Mma] = {}
    for stage, group in enumerate(loop_nest_of(kernel).groups):
        for reduction in reductions_in(*group):
            if reduction not in found and (product := _product(reduction, stage, reduction not in group)):
                found[reduction] = product
    return tuple(found.values())


def _product(reduction: Reduce, stage: int, is_nested: bool) -> Mma | None:
    found = contraction_of(reduction)
    if not found or not found.rows:
        return None
    types = {narrowed(x).dtype for x in (found.left, found.right)}
    if len(types) > 1 and (reduction.leader or reductions_in(found.left, found.right)):
        types.discard(DType.f32)  # a softmax's weights are rounded to the type of its values
    dtype = types.pop() if len(types) == 1 else reduction.dtype
    if dtype not in DOT_TYPES:
        return None
    sides = (found.rows, found.columns, found.reduced)
    row, column, depth = (max(side, key=lambda axis: (hint(axis.extent), axis.name)) for side in sides)
    operands = found.left, found.right
    depths = DOT_TYPES[dtype][1], LONGEST_SIDE
    if dtype is DType.f32 and any(has_byte_codes(x) and is_decoded(w) for x, w in (operands, operands[::-1])):
        # Two quantised operands meet as codes, in steps that stay within the groups that share a scale.
        groups = [sharing(x) for x in loads_in(*operands) if x.dtype is not DType.u32 and sharing(x) >= 32]
        dtype, depths = DType.bf16, (32, max(min((x & -x for x in groups), default=LONGEST_SIDE), 32))
        if any(as_microscaled(narrowed(x)) for x in operands):  # `tl.dot_scaled` takes the scales too
            depths = 64, LONGEST_SIDE
    return Mma(found.left, found.right, row, column, depth, dtype, stage, is_nested, depths)


def load_bytes(load: Load, schedule: Schedule) -> float:
    """The bytes of one tile of a load. Positions that share an element, as codes share a word, load it once."""
    return max(tile_points(load.free, schedule) / sharing(load), 1) * load.dtype.size


@lru_cache(maxsize=1 << 12)
def sharing(load: Load) -> int:
    """The number of neighbouring positions that read the same element of a load."""
    (offset,) = load.indices
    outside = set(walk(offset, enter=lambda node: not isinstance(node, Div)))
    divisors = defaultdict(list)
    for node in outside:
        if isinstance(node, Div) and isinstance(node.left, Axis) and isinstance(node.right, int):
            divisors[node.left].append(node.right)
    # An axis that is divided several times moves on to another element at its least divisor.
    return max((min(own) for axis, own in divisors.items() if axis not in outside), default=1)


def looped_axes(kernel: Kernel, schedule: Schedule) -> set[Axis]:
    """The axes that one task loops over under a schedule."""
    loop_nest = loop_nest_of(kernel)
    reduced = {axis for reduction in kernel.reductions for axis in reduction.axes}
    looped = {a for a in reduced | loop_nest.inner if not nonnegative(schedule[block_key(a)] - a.extent)}
    return looped.union(loop_nest.groups[0][0].axes) if schedule.get("split", 1) > 1 else looped


def shared_bytes(kernel: Kernel, schedule: Schedule, gpu: Gpu) -> int:
    """What Triton allocates for products, rounded up. Tests check it against the records of compiled kernels."""
    looped, stages = looped_axes(kernel, schedule), schedule["stages"]
    # Warp-group products read a buffer while the others fill. Older ones have it in registers by then.
    buffers = stages if gpu.has_warp_groups else max(stages - 1, 1)
    # On AMD, an operand that a loop does not change has left for registers before the loop starts.
    fixed = 0 if gpu.is_amd and looped else 1
    tiles: dict[int, dict[Expr, float]] = {}
    for product in mmas_of(kernel):
        held = tiles.setdefault(product.stage, {})
        for operand in (product.left, product.right):
            if as_plain_load(operand) is None and not (gpu.has_fp8 and is_e4m3(operand)):
                held[operand] = tile_points(operand.free, schedule) * product.dtype.size
            for load in loads_in(operand):
                held[load] = load_bytes(load, schedule) * (fixed if looped.isdisjoint(load.free) else buffers)
    loops = max((sum(held.values()) for held in tiles.values()), default=0)
    operands = (x for product in mmas_of(kernel) for x in loads_in(product.left, product.right))
    loops = max(loops, *(load_bytes(x, schedule) for x in operands), 0)
    results = max((tile_points(frozenset((p.row, p.column)), schedule) for p in mmas_of(kernel)), default=0)
    return int(max(loops, min(4 * results, 32 << 10))) + SHARED_MARGIN


def accumulators(kernel: Kernel, schedule: Schedule) -> int:
    """The elements of all products' results that are held at one time."""
    products = mmas_of(kernel)

    def held(stage: int) -> int:
        live = (p for p in products if p.stage == stage or (p.stage < stage and not p.is_nested))
        return sum(tile_points(frozenset((p.row, p.column)), schedule) for p in live)

    return max((held(product.stage) for product in products), default=0)
