"""Opens the files that ahead-of-time compilers write. Each runtime is imported only when it is used.

`python runtimes.py FILE INPUTS` prints the peak MiB of opening a file and calling it, beyond that of importing torch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from processes import peak_mib

CALLS = 3  # an allocator's pool may grow after the first


def open_onnx(path: Path) -> Callable[..., Any]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return lambda *x: torch.from_numpy(
        session.run(None, {n: v.numpy() for n, v in zip(names, x, strict=False)})[0]
    )


def open_openvino(path: Path, precision: str = "f32") -> Callable[..., Any]:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda *x: torch.from_numpy(
        request.infer([v.numpy() for v in x], share_inputs=True, share_outputs=True)[0]
    )


def open_bundle(path: Path) -> Callable[..., Any]:
    import tilewright

    return tilewright.load(path)


def _serve(path: Path, inputs: tuple[torch.Tensor, ...]) -> None:
    model = {".onnx": open_onnx, ".xml": open_openvino, ".tw": open_bundle}[path.suffix](path)
    for _ in range(CALLS):
        model(*inputs)


if __name__ == "__main__":
    file, inputs = Path(sys.argv[1]), torch.load(sys.argv[2])
    print(peak_mib(lambda: _serve(file, inputs)))
