"""Quantised weights: the speed of one large layer, and the quality and speed of a language model."""

from __future__ import annotations

import math
import re
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from harness import GENERATED_ONLY, Compiled, Row, checked_error, seconds_of, time_in_turns
from llama_cpp import with_importance_matrix
from pretrained import SMOLLM, load

import tilewright
from tilewright.backend import compile_module
from tilewright.bench.peaks import measure_peaks
from tilewright.options import parse_options
from tilewright.passes.plan.plan import Plan
from tilewright.passes.quant.formats import format_named
from tilewright.passes.quant.packing import Packing

ROWS, DEPTH = 14336, 4096
STREAMED_BYTES = 160 << 20  # several times any cache that a few cores have to themselves
INT8_TOLERANCE = 0.02  # activations are rounded to about 0.5% each
LENGTH = 512
TEXTS = ("execmodel", "types", "exceptions", "objects")
CALIBRATION_TEXTS = ("formatstrings",)
SPARED_HEAD = {"embed_tokens": None}


class _Copies(torch.nn.Module):
    """Copies of a layer. Each is packed on its own, so a call reads as many bytes as so many layers would."""

    def __init__(self, weight: torch.Tensor, count: int, share: bool) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(weight if share else weight.clone() for _ in range(count))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [x @ weight.T for weight in self.weights]


def _layer_bytes(format: str | None) -> int:
    return ROWS * (format_named(format).bits_in(DEPTH) // 8 if format else 4 * DEPTH)


class _Layer:
    """Contenders on one weight. Each runs enough copies of it that they stream from memory."""

    def __init__(self) -> None:
        self.weight = torch.randn(ROWS, DEPTH) / math.sqrt(DEPTH)
        self.contenders: dict[str, tuple[Callable[[], Any], int]] = {}
        self._models: dict[str | None, _Copies] = {}

    def _model(self, format: str | None) -> _Copies:
        if format not in self._models:
            count = max(math.ceil(STREAMED_BYTES / _layer_bytes(format)), 2)
            self._models[format] = _Copies(self.weight, count, share=format is not None)
        return self._models[format]

    def add_eager(self, x: torch.Tensor) -> None:
        self.contenders["eager"] = partial(self._model(None), x), len(self._model(None).weights)

    def add_ours(
        self, name: str, x: torch.Tensor, format: str | None, activations: str | None = None
    ) -> None:
        model = self._model(format)
        run = partial(
            Compiled(model, freeze=True, weights=format, activations=activations, **GENERATED_ONLY).run, x
        )
        is_whole = format and "tensor_scale" in format_named(format).extras
        some = self.weight if is_whole else self.weight[:256]
        stored = tilewright.dequantize(tilewright.quantize(some, format))[:256] if format else some
        checked_error(name, run()[-1][:, :256], x @ stored.T, INT8_TOLERANCE if activations else 1e-5)
        self.contenders[name] = run, len(model.weights)

    def add_torch_int4(self, x: torch.Tensor, group: int) -> None:
        """Adds torch's int4 kernel on the same codes, in each type of activation that it takes."""
        quantized, aten = tilewright.quantize(self.weight, f"int4g{group}"), torch.ops.aten
        packed = aten._convert_weight_to_int4pack_for_cpu(quantized.unpacked_codes().int(), 1)
        scales = quantized.scales.float()
        pairs = torch.stack([scales, quantized.offsets + 8 * scales], -1).transpose(0, 1).contiguous()
        count = math.ceil(STREAMED_BYTES / _layer_bytes(f"int4g{group}"))
        for dtype in (torch.float32, torch.bfloat16):
            copies = [(x.to(dtype), packed.clone(), group, pairs.to(dtype).clone()) for _ in range(count)]

            def run(copies: list[tuple[Any, ...]] = copies) -> list[torch.Tensor]:
                return [aten._weight_int4pack_mm_for_cpu(*copy) for copy in copies]

            checked_error("torch's int4", run()[0], x @ tilewright.dequantize(quantized).T, INT8_TOLERANCE)
            self.contenders[f"torch int4, {dtype}"] = run, count

    def times(self) -> dict[str, Row]:
        """Each contender's time for one copy. The contenders are then dropped."""
        contenders, self.contenders = self.contenders, {}
        times = time_in_turns({name: run for name, (run, _) in contenders.items()})
        return {name: time | {"ms": time["ms"] / contenders[name][1]} for name, time in times.items()}


@torch.no_grad()
def gemv(settings: Namespace) -> Iterator[Row]:
    """One row times a 14336 x 4096 weight that streams from memory. The bound is its bytes over the bandwidth."""
    torch._dynamo.config.recompile_limit = 64
    layer, x = _Layer(), torch.randn(1, DEPTH)
    cases = [(f"int{bits}g128", "int8") for bits in range(2, 9)]
    cases += [
        *(
            (name, "int8")
            for name in ("int4g32", "q4_k", "q6_k", "iq4_nl", "nf4", "mxfp4", "nvfp4", "mxfp6", "e4m3")
        ),
        ("int4g128", None),
        ("int4g32", None),
        ("mxfp4", None),
        ("nf4", None),
        ("bf16", None),
    ]
    layer.add_eager(x)
    layer.add_torch_int4(x, 128)
    for format, activations in cases:
        layer.add_ours(f"{format} {activations}", x, format, activations)
    times = layer.times()
    bandwidth = measure_peaks().bandwidth(2 * STREAMED_BYTES)
    torch_int4 = min(time["ms"] for name, time in times.items() if name.startswith("torch int4"))
    for format, activations in cases:
        ours = times[f"{format} {activations}"]
        row = {"weights": format, "activations": activations or "fp32", "tilewright": ours}
        row["against eager"] = times["eager"]["ms"] / ours["ms"]
        row["against torch int4"] = torch_int4 / ours["ms"]
        row["GB/s"] = _layer_bytes(format) / ours["ms"] / 1e6
        yield row | {"time over bound": ours["ms"] / 1e3 / (_layer_bytes(format) / bandwidth)}


@torch.no_grad()
def batches(settings: Namespace) -> Iterator[Row]:
    """The same weight as int4g32, with int8 activations, against fp32."""
    layer = _Layer()
    for batch in (16, 256):
        x = torch.randn(batch, DEPTH)
        layer.add_eager(x)
        layer.add_ours("our fp32", x, None)
        layer.add_ours("tilewright", x, "int4g32", "int8")
        times = layer.times()
        ratios = {
            f"against {name}": times[name]["ms"] / times["tilewright"]["ms"] for name in ("eager", "our fp32")
        }
        yield {"batch": batch, **times, **ratios}


class _Judge:
    """Compares SmolLM2's predictions with those of fp32 eager, on 4 x 512 tokens."""

    def __init__(self) -> None:
        from transformers import AutoTokenizer

        self.model, self._tokenizer = (
            load(SMOLLM, "AutoModelForCausalLM"),
            AutoTokenizer.from_pretrained(SMOLLM),
        )
        self.texts = self.tokens(TEXTS)
        self.want = [self.model(ids, use_cache=False).logits[0].log_softmax(-1) for ids in self.texts]

    def tokens(self, names: tuple[str, ...]) -> list[torch.Tensor]:
        return [torch.tensor([self._tokenizer(topics[name]).input_ids[:LENGTH]]) for name in names]

    def scores(self, logits: Callable[[torch.Tensor], torch.Tensor]) -> Row:
        losses, divergences = [], []
        for ids, want in zip(self.texts, self.want, strict=True):
            got = logits(ids)[0].log_softmax(-1)
            losses.append(torch.nn.functional.nll_loss(got[:-1], ids[0, 1:]))
            divergences.append((want.exp() * (want - got)).sum(-1).mean())
        return {
            "perplexity": f"{torch.stack(losses).mean().exp():.3f}",
            "KL": f"{torch.stack(divergences).mean():.4f}",
        }

    def of_options(self, **options: Any) -> Row:
        torch._dynamo.reset()
        packings: list[Packing] = []

        def observe(plan: Plan, _: object) -> None:
            packings.extend(step for step in plan.prepare if isinstance(step, Packing))

        backend = partial(compile_module, options=parse_options(options | GENERATED_ONLY), observe=observe)
        run = torch.compile(
            lambda ids: self.model(ids, use_cache=False).logits, backend=backend, dynamic=False
        )
        run(self.tokens(CALIBRATION_TEXTS)[0])  # "auto" measures on the first inputs that it sees
        bits = 8 * sum(x.layout.bytes for x in packings) / sum(x.source.numel for x in packings)

        def padded(ids: torch.Tensor) -> torch.Tensor:
            """The logits of a text that is padded at its end, so that a shorter one needs no compile of its own."""
            return run(torch.nn.functional.pad(ids, (0, LENGTH - ids.shape[1])))[:, : ids.shape[1]]

        return {"bits": f"{bits:.2f}", **self.scores(padded)}


@torch.no_grad()
def quality(settings: Namespace) -> Iterator[Row]:
    """SmolLM2-135M-Instruct on 4 x 512 tokens of Python's documentation. Bits are per quantised weight."""
    judge = _Judge()
    yield {"weights": "fp32", **judge.scores(lambda ids: judge.model(ids, use_cache=False).logits)}
    formats = ("int8g64", "int6g64", "int5g64", "int4g32")
    cases: list[tuple[str, dict[str, Any]]] = [
        (name, {"weights": SPARED_HEAD | {"*": name}}) for name in formats
    ]
    cases += [
        (f"auto, {bits}", {"weights": SPARED_HEAD | {"*": "auto"}, "weight_bits": bits}) for bits in (7, 5)
    ]
    whole = {"weights": {"embed_tokens": "int8g32", "*": "int4g32"}}
    cases += [
        ("int4g32, embedding int8g32", whole),
        ("the same, int8 activations", whole | {"activations": "int8"}),
    ]
    for name, options in cases:
        if re.search(settings.only, name):
            yield {"weights": name, **judge.of_options(**options)}


@torch.no_grad()
def calibration(settings: Namespace) -> Iterator[Row]:
    """Bundles of SmolLM2, judged as in `quality`. They are calibrated on other topics of Python's documentation.

    llama.cpp's files are fitted to the same text, and judged by their dequantised weights.
    """
    judge, text = _Judge(), settings.work / "calibration.txt"
    # Some topics repeat parts of others.
    judged = {line for name in TEXTS for line in topics[name].splitlines() if line}
    lines = (line for name in sorted(topics) for line in topics[name].splitlines() if line not in judged)
    text.write_text("\n".join(lines), "utf-8")
    fitted = {"calibration": text, "activations": "int8"}
    cases = {
        "int4g32, no data": {"weights": "int4g32"},
        "int4g32": {"weights": "int4g32", "calibration": text},
        "auto, 5, int8 activations": {"weights": "auto", "weight_bits": 5, **fitted},
        "int8sym, int8 activations, no data": {"weights": "int8sym", "activations": "int8"},
        "int8sym, int8 activations": {"weights": "int8sym", **fitted},
    }
    for name, options in cases.items():
        if re.search(settings.only, name):
            seconds, bundle = seconds_of(partial(tilewright.compile, SMOLLM, **options))
            size = sum(x.nbytes for x in bundle.contents.weights.values())
            scores = judge.scores(lambda ids, bundle=bundle: bundle(ids).logits)
            yield {"weights": name, "MB": size / 1e6, **scores, "compile s": seconds}
    for kind in ("Q4_0", "Q4_1", "IQ4_NL") if shutil.which("llama-imatrix") else ():
        if re.search(settings.only, name := f"llama.cpp, {kind}"):
            path = with_importance_matrix(settings.work, kind, text)
            model = load(str(path.parent), "AutoModelForCausalLM", gguf_file=path.name)
            scores = judge.scores(lambda ids, model=model: model(ids, use_cache=False).logits)
            yield {"weights": name, "MB": path.stat().st_size / 1e6, **scores}
