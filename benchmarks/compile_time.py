"""How long a user waits for a compile. Each figure is from a new process that has already loaded its model."""

from __future__ import annotations

import compileall
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import Row, seconds_of
from pretrained import MINILM, SMOLLM
from processes import in_fresh_process
from workloads import Workload, workloads

import tilewright.autotune
import tilewright.costmodel
import tilewright.passes
from tilewright.bundle.export import export_model
from tilewright.models import open_model

FIRST_CALLS = "minilm 8x128,smollm2 1x128,resnet-50 1,minilm training"


def _write_bytecode() -> None:
    """An installed package has it."""
    for package in (tilewright, tilewright.ir, tilewright.passes, tilewright.costmodel, tilewright.autotune):
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)


def _first_call(workload: Workload, backend: str, dynamic: bool) -> float:
    model, inputs = workload.build()
    for x in inputs if dynamic else ():
        for dim in range(x.dim() if workload.tokens else 1):
            torch._dynamo.maybe_mark_dynamic(x, dim)
    frozen = {"tilewright": {"freeze": True}, "inductor": {"freezing": True}}
    options = None if workload.trains else frozen.get(backend)
    return seconds_of(
        lambda: workload.step(model, torch.compile(model, backend=backend, options=options), inputs)()
    )[0]


def first_call(settings: Namespace) -> Iterator[Row]:
    """Seconds for the first call with empty caches, and ours again in a second process.

    "share" is our time beyond `aot_eager`'s over Inductor's. "again" is then a multiple of Dynamo's time alone.
    """
    _write_bytecode()
    for workload in (x for x in workloads(settings.only or FIRST_CALLS) if x.dtype is torch.float32):
        for dynamic in (False, True):
            subject = workload.with_batch(2) if dynamic else workload  # Dynamo fixes a size of 1
            timed = partial(in_fresh_process, _first_call, subject)
            dynamo, tracing, inductor = (timed(x, dynamic) for x in ("eager", "aot_eager", "inductor"))
            with tempfile.TemporaryDirectory() as folder:
                ours, again = (timed("tilewright", dynamic, TILEWRIGHT_CACHE_DIR=folder) for _ in range(2))
            yield {
                "workload": workload.name + ", dynamic" * dynamic,
                "Dynamo": dynamo,
                "aot_eager": tracing,
                "Inductor": inductor,
                "tilewright": ours,
                "share": f"{(ours - tracing) / (inductor - tracing):.0%}",
                "again": f"{again / dynamo:.2f}x",
            }


@torch.no_grad()
def _export(name: str) -> float:
    model = open_model(name)
    return seconds_of(partial(export_model, model.step or model))[0]


def _bundle(name: str, options: dict[str, Any]) -> float:
    model = open_model(name)
    return seconds_of(lambda: tilewright.compile(model, **options))[0]


def bundles(settings: Namespace) -> Iterator[Row]:
    """Seconds to compile and check a bundle, and for one `torch.export` of the same model with the same dynamic sizes.

    A decoder has its KV cache in both. Our time includes the rounding of weights.
    """
    _write_bytecode()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 256}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(
            folder
        )
        for title, name, options in (
            ("SmolLM2, int4g32", SMOLLM, {"weights": "int4g32", "activations": "int8"}),
            ("a Llama of one layer and width 64", folder, {}),
            ("MiniLM", MINILM, {}),
            ("whisper-tiny", "openai/whisper-tiny", {}),
        ):
            export, ours = in_fresh_process(_export, name), in_fresh_process(_bundle, name, options)
            yield {
                "model": title,
                "torch.export": export,
                "tilewright": ours,
                "ratio": f"{ours / export:.1f}x",
            }
