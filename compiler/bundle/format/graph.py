"""The stable form of a fused graph: its kernels as `.tile` text, and JSON for what they run on.

Every later release must read what this one writes. docs/bundles.md describes it.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewright.bundle.format.constants import decode_constant, encode_constant
from tilewright.bundle.format.indices import decode_index, decode_symbols, encode_index, encode_symbols
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Tensor
from tilewright.ir.index import Idx, Index, Symbol
from tilewright.ir.node import walk
from tilewright.ir.parser import parse
from tilewright.ir.printer import to_text
from tilewright.ir.program import Argument, Call, Kernel, Opaque, Origin, View
from tilewright.passes.alternatives import Decision
from tilewright.passes.kernel.canonicalise import KernelCall, Operand, tensors_of
from tilewright.passes.kernel.graph import KernelGraph
from tilewright.passes.schedule.size_buckets import Key, for_range
from tilewright.passes.schedule.space import Schedule
from tilewright.support.torch_ops import torch_op


def write_graph(
    graph: KernelGraph,
    schedules: Mapping[Kernel, Schedule],
    others: Mapping[Key, Sequence[Schedule]],
    folder: str,
) -> dict[str, bytes]:
    """The files of a graph that has nothing left to prepare. `others` has each call's schedule in further ranges."""
    writer = _Writer()
    data: dict[str, Any] = {
        "inputs": writer.argument(graph.inputs),
        "steps": [writer.call(x) if isinstance(x, Call) else writer.kernel_call(x) for x in graph.steps],
        "outputs": writer.argument(graph.outputs),
        "visible": {name: writer.number(tensor) for name, tensor in graph.visible.items()},
        "reasons": graph.reasons,
        "decisions": list(map(dataclasses.asdict, graph.decisions)),
        "schedules": [dict(schedules.get(kernel, {})) for kernel in writer.kernels],
        "ranges": [[key, list(map(dict, chosen))] for key, chosen in others.items()],
        "origins": [dataclasses.astuple(origin) for origin in writer.origins],
        "tensors": [[x.name, x.dtype.name, _sizes(x.shape), _sizes(x.strides)] for x in writer.tensors],
        "symbols": encode_symbols(x for x in walk(*graph.inputs) if isinstance(x, Symbol)),
    }
    files = {f"{folder}/{number}.tile": to_text(kernel) for kernel, number in writer.kernels.items()}
    files[f"{folder}/graph.json"] = json.dumps(data)
    return {name: text.encode() for name, text in files.items()}


def _sizes(indices: Sequence[Idx]) -> list[Any]:
    return list(map(encode_index, indices))


class _Writer:
    """Turns steps into JSON. Tensors, kernels and origins are listed once, and referred to by number."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, int] = {}
        self.kernels: dict[Kernel, int] = {}
        self.origins: dict[Origin, int] = {}

    def number(self, item: Tensor | Kernel | Origin) -> int:
        table: Any = {Tensor: self.tensors, Kernel: self.kernels, Origin: self.origins}[type(item)]
        return table.setdefault(item, len(table))

    def kernel_call(self, step: KernelCall) -> dict[str, Any]:
        return {
            "kernel": self.number(step.kernel),
            "operands": {own.name: [self.number(x.memory), x.start] for own, x in step.operands.items()},
            "sizes": {own.name: size.name for own, size in step.sizes.items()},
            "box": step.box and list(map(_sizes, step.box)),
            "origins": list(map(self.number, step.origins)),
        }

    def call(self, step: Call) -> dict[str, Any]:
        return {
            "call": self.argument(step.target),
            "args": self.argument(step.args),
            "kwargs": {key: self.argument(value) for key, value in step.kwargs},
            "result": self.argument(step.result),
            "origins": list(map(self.number, step.origins)),
        }

    def argument(self, item: Argument) -> Any:
        match item:
            case tuple():
                return list(map(self.argument, item))
            case Tensor():
                return {"tensor": self.number(item)}
            case View(tensor, shape, strides, offset):
                return {"view": [self.number(tensor), _sizes(shape), _sizes(strides), encode_index(offset)]}
            case Opaque(name):
                return {"opaque": name}
            case Index():
                return {"index": encode_index(item)}
        return encode_constant(item)


def read_graph(
    files: Mapping[str, bytes], folder: str, most_operands: int, key: Key | None = None
) -> tuple[KernelGraph, dict[Kernel, Schedule]]:
    """The graph for a range of sizes, by default its example's, with any schedules that were stored for that."""
    data = json.loads(files[f"{folder}/graph.json"])
    kernels: list[Any] = [parse(files[f"{folder}/{number}.tile"]) for number in range(len(data["schedules"]))]
    reader = _Reader(data, kernels)
    graph = KernelGraph(
        inputs=reader.argument(data["inputs"]),
        prepare=(),
        steps=tuple(reader.call(x) if "call" in x else reader.kernel_call(x) for x in data["steps"]),
        outputs=reader.argument(data["outputs"]),
        visible={name: reader.tensors[number] for name, number in data["visible"].items()},
        reasons=data["reasons"],
        most_operands=most_operands,
        decisions=tuple(Decision(**x | {"ways": tuple(x["ways"])}) for x in data.get("decisions", ())),
    )
    if key is None:
        return graph, dict(zip(kernels, data["schedules"], strict=True))
    graph, stored = for_range(graph, key), {tuple(x): schedules for x, schedules in data.get("ranges", ())}
    return graph, dict(zip((x.kernel for x in graph.instances), stored.get(key, ()), strict=False))


class _Reader:
    def __init__(self, data: Mapping[str, Any], kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels
        self.symbols = decode_symbols(data["symbols"])
        self.origins = [Origin(*fields) for fields in data["origins"]]
        self.tensors = [
            Tensor(name, DType[dtype], self.sizes(shape), self.sizes(strides))
            for name, dtype, shape, strides in data["tensors"]
        ]

    def sizes(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(decode_index(item, self.symbols) for item in items)

    def kernel_call(self, step: Mapping[str, Any]) -> KernelCall:
        kernel = self.kernels[step["kernel"]]
        operands = {
            name: Operand(self.tensors[x], int(start)) for name, (x, start) in step["operands"].items()
        }
        return KernelCall(
            kernel=kernel,
            operands={own: operands[own.name] for own in tensors_of(kernel)},
            sizes={x: self.symbols[step["sizes"][x.name]] for x in kernel.nodes if isinstance(x, Symbol)},
            origins=tuple(self.origins[number] for number in step["origins"]),
            box=step["box"] and tuple(map(self.sizes, step["box"])),
        )

    def call(self, step: Mapping[str, Any]) -> Call:
        target = self.argument(step["call"])
        if isinstance(target, str) and not torch_op(target):
            raise ValueError(f"the op {target} is not known; import the library that defines it")
        kwargs = tuple((key, self.argument(value)) for key, value in step["kwargs"].items())
        origins = tuple(self.origins[number] for number in step["origins"])
        return Call(target, self.argument(step["args"]), kwargs, self.argument(step["result"]), origins)

    def argument(self, data: Any) -> Any:
        match data:
            case list():
                return tuple(map(self.argument, data))
            case {"tensor": number}:
                return self.tensors[number]
            case {"view": [number, shape, strides, offset]}:
                start = decode_index(offset, self.symbols)
                return View(self.tensors[number], self.sizes(shape), self.sizes(strides), start)
            case {"opaque": name}:
                return Opaque(name)
            case {"index": index}:
                return decode_index(index, self.symbols)
        return decode_constant(data, torch.device("cpu"))
