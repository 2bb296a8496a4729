"""Predicts the registers, the spills and the shared memory of a tile program, without compiling it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.costmodel.forest import Forest
from tilewright.costmodel.gpu.time import AT_RISK, Usage, is_direct
from tilewright.ir import tile
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import TRUE, Apply, Expr, Indirect, Load, Scan
from tilewright.ir.index import Div, Idx, Mod, bounds, hint, stride_of, terms
from tilewright.ir.node import free_axes, walk
from tilewright.ir.ops import OPS
from tilewright.ir.program import Kernel
from tilewright.ir.tile import Assign, Dot, Fold, For, Lane, Store, lanes_of
from tilewright.passes.analysis.casts import narrowed
from tilewright.passes.analysis.work import loads_in
from tilewright.passes.gpu.implicit_gemm import gemv_as_gemm
from tilewright.passes.gpu.lower import tile_for_gpu
from tilewright.passes.gpu.mma import (
    SHARED_MARGIN,
    accumulators,
    as_plain_load,
    mmas_of,
    shared_bytes,
    sharing,
)
from tilewright.passes.quant.match import is_e4m3, is_small_float
from tilewright.passes.schedule.space import Schedule, tile_points, tile_shapes
from tilewright.passes.target.gpus import GPUS, Gpu
from tilewright.passes.target.machine import Machine

Features = dict[str, float]

# A schedule counts as spilling from this risk. Passing over a good one costs less than taking a bad one.
SPILL_RISK = 0.3
RISK_OF_FULL_REGISTERS = 0.25  # adds to the learnt probability, which has few spills to learn from
SHARED_FLOOR = 1024  # bytes, added before a ratio is taken: many kernels use none
_KINDS = ("mma", "wgmma", "tcgen05", "mfma")


def register_limit(gpu: Gpu, schedule: Schedule) -> int:
    """The most registers that one thread can have."""
    warps = max(schedule["warps"], 4 * schedule.get("waves_per_eu", 0))
    return min(gpu.registers_per_thread, gpu.registers_per_core // (warps * gpu.warp_size))


def buffer_bytes(kernel: Kernel, schedule: Schedule, gpu: Gpu) -> int:
    """`shared_bytes` without its margins. On NVIDIA it is exact where operands go straight to shared memory."""
    rows = (max(p.blocks(schedule)[: 1 if as_plain_load(p.right) else 2]) for p in mmas_of(kernel))
    if gpu.has_warp_groups and (schedule["warps"] < 4 or max(rows, default=0) < 64):
        gpu = GPUS["cuda:89"]  # Triton falls back on the older instruction, which takes one buffer fewer
    return shared_bytes(kernel, schedule, gpu) - SHARED_MARGIN


def rough_usage(kernel: Kernel, schedule: Schedule, machine: Machine) -> Usage:
    """Resources estimated from the blocks alone, which is quick enough for hundreds of schedules."""
    gpu, threads = machine.gpu, schedule["warps"] * machine.gpu.warp_size
    if products := mmas_of(kernel):
        blocks = (product.blocks(schedule) for product in products)
        operands = max((rows + columns) * depth for rows, columns, depth in blocks)
        decoded = sum(tile_points(p.right.free, schedule) for p in products if not is_direct(p.right))
        wanted = 32 + (1.2 * accumulators(kernel, schedule) + operands / 4 + decoded / 2) / threads
    else:
        wanted = 16 + 2 * max(tile_points(shape, schedule) for shape in tile_shapes(kernel)) / threads
    limit, shared = register_limit(gpu, schedule), buffer_bytes(kernel, schedule, gpu)
    return Usage(min(wanted, limit), 4 * max(wanted - limit, 0), shared)


def resource_features(kernel: Kernel, schedule: Schedule, machine: Machine) -> Features:
    """The features of the schedule's first tile program. Amounts are for one thread."""
    gpu, program = machine.gpu, tile_for_gpu(kernel, schedule, machine)[0][0]
    rough, limit = rough_usage(gemv_as_gemm(kernel), schedule, machine), register_limit(gpu, schedule)
    tally = _Tally(schedule["warps"] * gpu.warp_size)
    tally.block(program.body, in_loop=False)
    found: Features = {**tally.peaks, **tally.totals}
    is_by_groups = gpu.has_warp_groups and found.get("dot rows", 0) >= 64 and schedule["warps"] >= 4
    is_scalar = found.get("dot bytes") == 4 and not machine.tf32
    addresses = found.get("loop addresses", 0) * (not schedule.get("tma"))
    in_loop = found.get("loop results", 0) + found.get("loop computed operands", 0) / 2 + 2 * addresses
    in_loop += found.get("loop loaded", 0) * (not found.get("dots") or gpu.is_amd)
    in_loop += found.get("dot fragments", 0) * (4 if is_scalar else 0 if is_by_groups else 1)
    demand = 16 + max(in_loop, found.get("results", 0) + found.get("loaded", 0) + found.get("addresses", 0))
    is_indirect = gpu.is_amd or is_scalar or found.get("loop computed operands")
    is_known = bool(found.get("dots")) and not is_indirect
    knobs = {knob: schedule.get(knob, 0) for knob in ("warps", "stages", "tma", "mfma", "waves_per_eu")}
    return found | knobs | {
        "demand": demand,
        "demand over limit": demand / limit,
        "rough demand": rough.demand,
        "rough over limit": rough.demand / limit,
        "tile over limit": max(found.get("tile", 0), found.get("loop tile", 0)) / limit,
        "limit": limit,
        "shared bound": shared_bytes(gemv_as_gemm(kernel), schedule, gpu),
        "shared known": rough.shared * is_known,
        "architecture": _KINDS.index(gpu.tensor_cores or "mma"),
        "by groups": is_by_groups,
        "scalar dot": is_scalar,
    }  # fmt: skip


class _Tally:
    """Counts what a program holds. `peaks` has the most in any one loop, and the amount outside all loops."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.peaks: dict[str, float] = {}
        self.totals: Counter[str] = Counter()

    def each(self, lanes: Iterable[Lane]) -> float:
        return max(math.prod(lane.width for lane in lanes) / self.threads, 1)

    def peak(self, name: str, amount: float) -> None:
        self.peaks[name] = max(self.peaks.get(name, 0), amount)

    def block(self, body: Sequence[tile.Statement], in_loop: bool) -> None:
        amounts: dict[str, float] = defaultdict(float)
        own = [inner for s in body for inner in (s.body if isinstance(s, tile.If) else [s])]
        for statement in own:
            match statement:
                case For(axis, inner):
                    self.totals["loops"] += 1
                    self.peak("steps", hint(axis.extent) if bounds(axis.extent)[0] > 0 else 100)
                    self.block(inner, in_loop=True)
                case Assign(var, Dot() | Fold() as fold):
                    is_matrix = isinstance(fold, Dot) and self.dot(fold, amounts)
                    amounts["results"] += self.each(var.lanes if is_matrix else (*var.lanes, *fold.lanes))
                    self.totals["folds"] += not is_matrix
                case Store(lanes, writes):
                    for write in writes:
                        amounts["stored"] += self.each(lanes)
                        amounts["addresses"] += self.each(lanes) / _vector(write.offset, write.tensor.dtype)
        roots = (x for statement in own for x in tile.operands(statement))
        for node in walk(*roots, enter=lambda node: not is_small_float(node)):
            # The code of a small float takes few instructions.
            for part in loads_in(node) if is_small_float(node) else [node]:
                self.node(part, amounts)
        for name, amount in amounts.items():
            self.peak(f"loop {name}" if in_loop else name, amount)

    def node(self, node: Any, amounts: dict[str, float]) -> None:
        each = self.each(lanes_of(node))
        if isinstance(node, Load):
            each, vector = max(each / sharing(node), 1), _vector(node.offset, node.dtype)
            is_masked = node.guard is not TRUE or any(lane.extent != lane.width for lane in lanes_of(node))
            amounts["loaded"] += each * max(node.dtype.size, 2 if vector > 1 else 4) / 4
            amounts["addresses"] += each / vector
            amounts["masks"] += each / vector * is_masked
            amounts["loads"] += 1
        elif isinstance(node, Apply) and len(lanes_of(node)) < 3:
            amounts["operations"] += each
            amounts["functions"] += each * (OPS[node.op].cost > 1)
            amounts["wide"] += each * (node.dtype.size == 8)
        elif isinstance(node, Div | Mod | Indirect | Scan):
            amounts[type(node).__name__.lower()] += each
        if isinstance(node, Expr):
            amounts["tile"] = max(amounts["tile"], each)

    def dot(self, dot: Dot, amounts: dict[str, float]) -> bool:
        sides = [[x for x in lanes_of(operand) if x not in dot.lanes] for operand in (dot.left, dot.right)]
        if any(len(side) != 1 for side in sides) or sides[0] == sides[1]:
            return False
        (rows, columns), depth = (side[0].width for side in sides), math.prod(x.width for x in dot.lanes)
        size = 1 if is_e4m3(dot.left) and is_e4m3(dot.right) else narrowed(dot.right).dtype.size
        self.totals["dots"] += 1
        for name, amount in {"rows": rows, "columns": columns, "depth": depth, "bytes": size}.items():
            self.peak(f"dot {name}", amount)
        self.peak("dot fragments", math.sqrt(rows * columns * 32 / self.threads) * depth * size / 128)
        for operand in (dot.left, dot.right):
            load = as_plain_load(operand)
            amounts["computed operands"] += 0 if load or is_e4m3(operand) else self.each(lanes_of(operand))
            amounts["transposed operands"] += bool(load and stride_of(load.offset, dot.lanes[0]) != 1)
        return True


def _vector(offset: Idx, dtype: DType) -> int:
    """The elements that one instruction takes: those of 16 bytes, if they lie together and are aligned."""
    along = next((lane for lane in lanes_of(offset) if stride_of(offset, lane) in (1, None)), None)
    if along is None:
        return 1
    others = (factor for term, factor in terms(offset) if along not in free_axes(*term))
    return math.gcd(16 // dtype.size, along.width, hint(along.extent), *others)


def columns_of(rows: Sequence[Features]) -> dict[str, np.ndarray]:
    names = {name for row in rows for name in row}
    return {name: np.array([row.get(name, 0) for row in rows], dtype=np.float32) for name in names}


def predict_usage(forests: Mapping[str, Forest], rows: Sequence[Features]) -> list[Usage]:
    """The resources for each row of features. The forests correct its estimates, each by a factor."""
    columns = dict.fromkeys(forests["registers"].names, np.zeros(len(rows), np.float32)) | columns_of(rows)
    demand = columns["demand"] * np.exp(forests["registers"].predict(columns))
    shared = (columns["shared bound"] * np.exp(forests["shared"].predict(columns)) - SHARED_FLOOR).clip(min=0)
    shared = np.where(columns["shared known"], columns["shared known"], shared)
    risk = forests["spills"].predict(columns) + RISK_OF_FULL_REGISTERS * demand / columns["limit"]
    spills = np.where(risk >= SPILL_RISK, np.maximum(4 * (demand - columns["limit"]), AT_RISK), 0)
    registers = np.minimum(demand, columns["limit"])
    return [Usage(*map(float, row)) for row in zip(registers, spills, shared, strict=True)]
