"""A bundle's results as text: a generated answer, a transcript or labels."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tilewright.cli.common import Result

if TYPE_CHECKING:
    from tilewright.bundle.bundle import Bundle

SHOWN_LABELS = 3


def answer(bundle: Bundle, inputs: Mapping[str, Any], most: int, streams: bool) -> Result:
    """Generates from one input. With `streams`, the answer to a text is printed as it comes."""
    import transformers

    transformers.logging.set_verbosity_error()
    inputs, times = {name: x.to(bundle.device) for name, x in inputs.items()}, []
    settings: dict[str, Any] = {}
    is_text, generation = "input_ids" in inputs, bundle.generation_config
    prompt = inputs["input_ids"].shape[1] if bundle.is_causal else 0
    config = bundle.config.get_text_config(decoder=True)
    room = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if room and prompt >= room:
        raise ValueError(f"the prompt has {prompt} tokens, and the model has room for {room}")
    # Whisper starts with a few tokens of its own.
    settings["max_new_tokens"] = min(most, room - (prompt or 8)) if room else most
    if streams := streams and is_text and (generation.num_beams or 1) == 1:
        settings["streamer"] = transformers.TextStreamer(bundle.tokenizer, True, skip_special_tokens=True)
    if not is_text and "attention_mask" in inputs:  # a sound that is longer than the model's window
        settings["return_timestamps"] = True

    def note_time(_: Any, scores: Any) -> Any:
        times.append(time.perf_counter())
        return scores

    start = time.perf_counter()
    tokens = bundle.generate(
        **inputs, **settings, logits_processor=transformers.LogitsProcessorList([note_time])
    )
    text = bundle.tokenizer.decode(tokens[0, prompt:], skip_special_tokens=True).strip()
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    data = {
        "text": text,
        "tokens": len(times),
        "first_token_seconds": times[0] - start,
        "tokens_per_second": rate,
    }
    summary = f"\n{len(times)} tokens" + (f", {rate:.1f} tokens/s" if rate else "")
    return Result(data, *[text] * (not streams), summary)


def meanings(bundle: Bundle, results: Mapping[str, Any]) -> list[str]:
    """For each item of the batch, a classifier's likeliest labels or a CTC model's transcript."""
    logits, labels = results.get("logits"), bundle.config.id2label or {}
    if logits is not None and type(bundle).__name__.endswith("ForCTC"):
        return bundle.processor.batch_decode(logits.argmax(-1))
    if logits is None or logits.shape[1:] != (len(labels),) or len(labels) < 2:
        return []
    is_single = bundle.config.problem_type != "multi_label_classification"
    shares, numbers = (logits.softmax(1) if is_single else logits.sigmoid()).topk(
        min(SHOWN_LABELS, len(labels))
    )
    rows = zip(shares.tolist(), numbers.tolist(), strict=True)
    return ["; ".join(f"{labels[n]} {share:.0%}" for share, n in zip(*row, strict=True)) for row in rows]
