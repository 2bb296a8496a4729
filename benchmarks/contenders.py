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
from workloads import Workload

from tilewright.jit.target import host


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


def inductor(entry: Entry, **options: bool) -> Callable[..., Any]:
    _require(shutil.which("g++") or shutil.which("clang++"), "there is no C++ compiler")
    _require(options.keys() != {"freezing"} or not entry.workload.trains, "nothing is frozen in training")
    if options.pop("freezing", False) and not entry.workload.trains:
        torch._inductor.config.freezing = True  # Dynamo reads it too, before options apply
    return torch.compile(entry.model, dynamic=False, options=options)


def tilewright(entry: Entry, **options: Any) -> Callable[..., Any]:
    _require(options.keys() != {"freeze"} or not entry.workload.trains, "nothing is frozen in training")
    return Compiled(entry.model, strict=True, budget=entry.budget, **options)


def onnx_runtime(entry: Entry) -> Callable[..., Any]:
    _require_packages("onnxruntime", "onnxscript")
    _require(not entry.workload.trains and entry.workload.dtype is torch.float32, "fp32 inference only")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    if not (path := entry.file(".onnx")).exists():
        torch.onnx.export(entry.model, entry.inputs, verbose=False).save(entry.file(".partial"))
        if entry.workload.is_int8:
            _quantise_onnx(entry, entry.file(".partial"))
        entry.file(".partial").rename(path)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return lambda *x: torch.from_numpy(
        session.run(None, {n: v.numpy() for n, v in zip(names, x, strict=False)})[0]
    )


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


def openvino(entry: Entry) -> Callable[..., Any]:
    _require_packages("openvino")
    _require(not importlib.util.find_spec("openvino_telemetry"), "uninstall openvino-telemetry first")
    _require(not entry.workload.trains, "inference only")
    import openvino as ov

    is_half = entry.workload.dtype is torch.bfloat16
    inputs = [x.float() if x.is_floating_point() else x for x in entry.inputs]
    if not (path := entry.file(".xml")).exists():
        with torch.no_grad():
            converted = ov.convert_model(torch.export.export(entry.model.float(), tuple(inputs)))
        converted.reshape({port: list(x.shape) for port, x in zip(converted.inputs, inputs, strict=True)})
        if entry.workload.is_int8:
            converted = _quantised_by_nncf(entry, converted)
        ov.save_model(converted, path, compress_to_fp16=False)
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if is_half else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = ov.Core().compile_model(path, "CPU", settings).create_infer_request()
    arrays = [x.numpy() for x in inputs]
    return lambda *_: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])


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
    "Inductor max-autotune": partial(inductor, freezing=True, max_autotune=True),
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
}
OURS: dict[str, Callable[[Entry], Callable[..., Any]]] = {
    "tilewright": tilewright,
    "tilewright freeze": partial(tilewright, freeze=True),
    "tilewright search": partial(tilewright, freeze=True, tune="search"),
    # It takes the winners of that search, apart from the library's kernels.
    "tilewright no library": partial(tilewright, freeze=True, library=False),
}
INT8 = "tilewright int8"
CONTENDERS = PEERS | OURS | {INT8: partial(tilewright, weights="int8sym", activations="int8")}
