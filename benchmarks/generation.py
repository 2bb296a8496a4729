"""Bundles inside applications: chat, transcription, translation and sentence embeddings."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contenders import INT8_RECIPE
from harness import Row, checked_error, speed_columns, time_in_turns
from llama_cpp import TOKENS, bare_loop
from pretrained import MINILM, SMOLLM, kept_bundle, kept_path, load, real_sentences, tokens
from workloads import FirstOutput

WHISPER, T5 = "openai/whisper-tiny", "google/flan-t5-small"
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")  # of Debian's pocketsphinx-testdata
INT4 = {"weights": "int4g32", "activations": "int8"}
_TOKENIZER_ALONE = """import sys, torch, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
print(flush=True)"""


def _seconds_to_first_byte(*command: object) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def chat(settings: Namespace) -> Iterator[Row]:
    """SmolLM2-135M at int4g32: `generate` for 64 tokens against a bare loop, and the start of `tilewright run`.

    The start is the time to the first word, less that of a process which imports torch and loads the tokenizer.
    """
    bundle, folder = kept_bundle(settings.work, SMOLLM, **INT4), settings.work / "tokenizer"
    fixed = {"do_sample": False, "max_new_tokens": TOKENS, "eos_token_id": None}
    contenders = {
        "tilewright": lambda: bundle.generate(torch.tensor([[33]]), **fixed)[0].tolist(),
        "the bare loop": partial(bare_loop, bundle, [33]),
    }
    assert contenders["tilewright"]() == contenders["the bare loop"]()
    row = speed_columns(time_in_turns(contenders))
    bundle.tokenizer.save_pretrained(folder)
    command = (
        "-m",
        "tilewright",
        "run",
        kept_path(settings.work, SMOLLM, **INT4),
        "--prompt",
        "Why is the sky blue?",
    )
    pairs = [
        (_seconds_to_first_byte(*command), _seconds_to_first_byte("-c", _TOKENIZER_ALONE, folder))
        for _ in range(5)
    ]
    yield row | {
        "first word s": statistics.median(x for x, _ in pairs),
        "start s": statistics.median(x - y for x, y in pairs),
    }


def _ctranslate2(source: str, precision: str, settings: Namespace) -> Any:
    import ctranslate2

    if not (folder := settings.work / f"{Path(source).name}-ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(source).convert(folder)
    kind = ctranslate2.models.Whisper if source == WHISPER else ctranslate2.Translator
    return kind(str(folder), compute_type=precision, intra_threads=settings.threads)


def _transcription(bundle: Any, peer: Any) -> tuple[Callable[[Any], list[str]], Callable[[], list[str]]]:
    import ctranslate2
    import soundfile

    sounds = [soundfile.read(path, dtype="float32")[0] for path in sorted(SPEECH.glob("*.wav"))[:3]]
    features = [bundle.processor(x, sampling_rate=16000, return_tensors="pt").input_features for x in sounds]
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    decode = partial(bundle.tokenizer.decode, skip_special_tokens=True)

    def theirs() -> list[str]:
        views = (ctranslate2.StorageView.from_array(x.numpy()) for x in features)
        return [decode(peer.generate(x, [start], beam_size=1)[0].sequences_ids[0]) for x in views]

    return lambda model: [decode(model.generate(x, language="en")[0]) for x in features], theirs


def _translation(bundle: Any, peer: Any) -> tuple[Callable[[Any], list[str]], Callable[[], list[str]]]:
    tokenizer, count = bundle.tokenizer, 32
    prompts = [tokenizer(f"translate English to German: {x}").input_ids for x in real_sentences(4)]
    fixed = {"max_new_tokens": count, "min_new_tokens": count}

    def theirs() -> list[str]:
        limits = {"beam_size": 1, "max_decoding_length": count, "min_decoding_length": count}
        results = (peer.translate_batch([tokenizer.convert_ids_to_tokens(x)], **limits)[0] for x in prompts)
        return [tokenizer.decode(tokenizer.convert_tokens_to_ids(x.hypotheses[0])) for x in results]

    return lambda model: [
        tokenizer.decode(model.generate(torch.tensor([x]), **fixed)[0, 1:]) for x in prompts
    ], theirs


def encoder_decoders(settings: Namespace) -> Iterator[Row]:
    """Greedy `generate`, an input at a time: three recordings of 3 to 7 s, and four sentences to 32 tokens each.

    "same" counts the texts that are those of eager in fp32, for us and for CTranslate2.
    """
    models = (
        (WHISPER, "AutoModelForSpeechSeq2Seq", _transcription),
        (T5, "AutoModelForSeq2SeqLM", _translation),
    )
    for source, kind, job in models:
        for precision, options in {"float32": {}, "int8": INT8_RECIPE}.items():
            if settings.only not in (name := f"{Path(source).name}, {precision}"):
                continue
            bundle = kept_bundle(settings.work, source, **options)
            run, theirs = job(bundle, _ctranslate2(source, precision, settings))
            contenders, want = (
                {"tilewright": partial(run, bundle), "CTranslate2": theirs},
                run(load(source, kind)),
            )
            same = (sum(map(str.__eq__, x(), want)) for x in contenders.values())
            yield {
                "model": name,
                "same": " and ".join(map(str, same)) + f" of {len(want)}",
                **speed_columns(time_in_turns(contenders)),
            }


class _Peer(torch.nn.Module):
    """A runtime's session in the place of a sentence transformer's model, as optimum's classes put it."""

    def __init__(self, config: Any, run: Callable[[list[Any]], Any]) -> None:
        super().__init__()
        self.config, self.run = config, run

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> Any:
        arrays = [input_ids.numpy(), attention_mask.numpy()]
        return {"last_hidden_state": torch.from_numpy(self.run(arrays)[0])}


def sentences(settings: Namespace) -> Iterator[Row]:
    """`SentenceTransformer.encode` on 1,000 sentences, with each runtime in the place of MiniLM, in fp32.

    Its `backend` option needs an older transformers, so the peers are put in by hand, from `torch.export`.
    """
    import onnxruntime
    import openvino
    from sentence_transformers import SentenceTransformer

    example, dynamic = tokens(2, 16), dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    model = FirstOutput(load(MINILM), list(example), {}).eval()
    exported = torch.export.export(model, tuple(example.values()), dynamic_shapes=[(dynamic, dynamic)])
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    torch.onnx.export(exported, verbose=False).save(path := settings.work / "MiniLM-dynamic.onnx")
    session = onnxruntime.InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]
    hints = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": settings.threads}
    request = (
        openvino.Core().compile_model(openvino.convert_model(exported), "CPU", hints).create_infer_request()
    )
    bundle, texts = kept_bundle(settings.work, MINILM), real_sentences(1000)
    models = {
        "tilewright": bundle,
        "ONNX Runtime": _Peer(bundle.config, lambda x: session.run(None, dict(zip(names, x, strict=True)))),
        "OpenVINO": _Peer(bundle.config, partial(request.infer, share_inputs=True)),
    }
    application = SentenceTransformer(MINILM)
    want = application.encode(texts, convert_to_tensor=True)

    def encode(model: torch.nn.Module) -> torch.Tensor:
        application[0].model = model
        return application.encode(texts, convert_to_tensor=True)

    for name, model in models.items():
        checked_error(name, encode(model), want)
    yield speed_columns(time_in_turns({name: partial(encode, model) for name, model in models.items()}))
