"""Tilewright and its peers. Each turns a model into a function, and keeps what it compiles in a folder."""

from __future__ import annotations

import importlib.util
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from harness import Compiled
from runtimes import open_bundle, open_onnx, open_openvino
from workloads import Workload

from tilewright import compile as compile_bundle
from tilewright.jit.target import host
from tilewright.support.cache import software_digest


class Skipped(Exception):
    """The contender is not installed, or does not do this kind of work."""


@dataclass(frozen=True)
class Entry:
    workload: Workload
    model: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]
    folder: Path
    budget: float

    def calibration(self) -> list[list[Any]]:
        """The arrays of each sample but the one that is raced."""
        return [[x.numpy() for x in sample.values()] for sample in self.workload.samples()[1:]]

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.workload.name.replace(' ', '-')}{suffix}"


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Skipped(reason)


def _require_packages(*names: str) -> None:
    for name in names:
        _require(importlib.util.find_spec(name), f"{name} is not installed")


def inductor(entry: Entry, freezing: bool = False) -> Callable[..., Any]:
    _require(shutil.which("g++") or shutil.which("clang++"), "there is no C++ compiler")
    _require(not (freezing and entry.workload.trains), "nothing is frozen in training")
    torch._inductor.config.freezing = freezing  # Dynamo reads it too, before options apply
    return torch.compile(entry.model, dynamic=False)


def tilewright(entry: Entry, **options: Any) -> Callable[..., Any]:
    _require(not (options and entry.workload.trains), "nothing is frozen in training")
    return Compiled(entry.model, budget=entry.budget, **options)


def onnx_file(entry: Entry) -> Path:
    _require_packages("onnxruntime", "onnxscript")
    _require(not entry.workload.trains and entry.workload.dtype is torch.float32, "fp32 inference only")
    if not (path := entry.file(".onnx")).exists():
        torch.onnx.export(entry.model, entry.inputs, verbose=False).save(entry.file(".partial"))
        if entry.workload.is_int8:
            _quantise_onnx(entry, entry.file(".partial"))
        entry.file(".partial").rename(path)
    return path


def _quantise_onnx(entry: Entry, path: Path) -> None:
    """Quantises a file as ONNX Runtime's guide advises: convolutions with static scales, and else with dynamic ones."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load_model(path, format="protobuf")
    del model.graph.value_info[:]  # the quantiser transposes weights, and then trips over their old shapes
    settings = {"per_channel": True, "reduce_range": host().machine(1).byte_dots < 4}
    if sum(node.op_type == "Conv" for node in model.graph.node) < 2:
        return quantization.quantize_dynamic(model, path, **settings)
    names = [x.name for x in model.graph.input]
    batches = (dict(zip(names, x, strict=True)) for x in entry.calibration())
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(
        model, path, reader, activation_type=quantization.QuantType.QUInt8, **settings
    )


def openvino_file(entry: Entry) -> Path:
    _require_packages("openvino")
    _require(not importlib.util.find_spec("openvino_telemetry"), "uninstall openvino-telemetry first")
    _require(not entry.workload.trains, "inference only")
    import openvino as ov

    if not (path := entry.file(".xml")).exists():
        inputs = _in_float32(entry.inputs)
        try:
            with torch.no_grad():
                converted = ov.convert_model(torch.export.export(entry.model.float(), inputs))
        except ov.frontend.OpConversionFailure:  # its reader of ONNX knows more ops
            converted = ov.convert_model(onnx_file(entry))
        converted.reshape({port: list(x.shape) for port, x in zip(converted.inputs, inputs, strict=True)})
        if entry.workload.is_int8:
            converted = _quantised_by_nncf(entry, converted)
        ov.save_model(converted, path, compress_to_fp16=False)
    return path


def _in_float32(inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(x.float() if x.is_floating_point() else x for x in inputs)


def openvino(entry: Entry) -> Callable[..., Any]:
    run = open_openvino(openvino_file(entry), "bf16" if entry.workload.dtype is torch.bfloat16 else "f32")
    inputs = _in_float32(entry.inputs)
    return lambda *_: run(*inputs)


def bundle_file(entry: Entry, **options: str) -> Path:
    """A bundle for the workload's own shapes, as the peers' files are. In int8 it is calibrated as they are."""
    if not (path := entry.file(f"-{software_digest()[:8]}.tw")).exists():
        samples = [tuple(x.values()) for x in entry.workload.samples()[1:]] if options else None
        compile_bundle(entry.model, entry.inputs, dynamic={}, calibration=samples, **options).save(path)
    return path


def bundle(entry: Entry, **options: str) -> Callable[..., Any]:
    _require(not entry.workload.trains, "inference only")
    return open_bundle(bundle_file(entry, **options))


def _quantised_by_nncf(entry: Entry, model: Any) -> Any:
    _require_packages("nncf")
    import nncf

    has_attention = any(op.get_type_name() == "ScaledDotProductAttention" for op in model.get_ops())
    kind = nncf.ModelType.TRANSFORMER if has_attention else None
    return nncf.quantize(model, nncf.Dataset(entry.calibration()), model_type=kind)


PEERS: dict[str, Callable[[Entry], Callable[..., Any]]] = {
    "eager": lambda entry: entry.model,
    "Inductor": inductor,
    "Inductor freezing": partial(inductor, freezing=True),
    "ONNX Runtime": lambda entry: open_onnx(onnx_file(entry)),
    "OpenVINO": openvino,
}
OURS: dict[str, Callable[[Entry], Callable[..., Any]]] = {
    "tilewright": tilewright,
    "tilewright freeze": partial(tilewright, freeze=True),
    "tilewright bundle": bundle,
    "tilewright search": partial(tilewright, freeze=True, tune="search"),
}
INT8_RECIPE = {"weights": "int8sym", "activations": "int8"}
INT8: dict[str, Callable[[Entry], Callable[..., Any]]] = {
    "tilewright int8": partial(tilewright, **INT8_RECIPE),
    "tilewright calibrated": partial(bundle, **INT8_RECIPE),
}
CONTENDERS = PEERS | OURS | INT8
