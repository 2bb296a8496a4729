"""Text, sounds and images as a bundle's inputs, by way of the tokenizer or processor that it carries."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.cli.common import WrongUse

if TYPE_CHECKING:
    from tilewright.bundle.bundle import Bundle

SOUNDS = (".wav", ".flac", ".ogg", ".opus", ".mp3")
IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
MOST_LINES = 4096  # they are one batch
MOST_SECONDS = 3600


def read_lines(items: Sequence[str]) -> list[str]:
    """The lines that are not blank. An item is a file if there is one of its name, and else text."""
    from tilewright.ir.source import decode
    from tilewright.support.text import read_text

    def text_of(item: str) -> str:
        if item == "-":
            return decode(sys.stdin.buffer.read(), "utf-8")
        is_file = os.path.isfile(item) or (item.lower().endswith(".txt") and " " not in item)
        return read_text(Path(item)) if is_file else item

    lines = [line.strip() for item in items for line in text_of(item).splitlines() if line.strip()]
    if not 0 < len(lines) <= MOST_LINES:
        raise WrongUse(f"--text has {len(lines)} lines, and takes 1 to {MOST_LINES}")
    return lines


def _require_input(bundle: Bundle, names: Sequence[str], what: str) -> None:
    if bundle.config and bundle.input_types.keys().isdisjoint(names):
        raise WrongUse(f"this bundle takes no {what}, but {bundle.contents.manifest['inputs']}")


def prompt_inputs(bundle: Bundle, prompt: str) -> dict[str, Any]:
    """The prompt's tokens, in the chat template if the model has one."""
    _require_input(bundle, ["input_ids"], "text")
    if not bundle.can_generate():
        raise WrongUse("this bundle does not generate text. --text gives its results")
    tokenizer = bundle.tokenizer
    if has_template := bool(tokenizer.chat_template):
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    settings = {"add_special_tokens": not has_template, "return_token_type_ids": False}
    return dict(tokenizer(prompt, return_tensors="pt", **settings))


def text_inputs(bundle: Bundle, lines: list[str]) -> dict[str, Any]:
    """The lines as one padded batch."""
    _require_input(bundle, ["input_ids"], "text")
    if "encoder" in bundle.functions:
        raise WrongUse("this bundle is an encoder-decoder. --prompt gives its answer")
    tokenizer = bundle.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(lines, padding=True, truncation=True, return_attention_mask=True, return_tensors="pt")
    if cut := sum(len(ids) > batch.input_ids.shape[1] for ids in tokenizer(lines, verbose=False).input_ids):
        warnings.warn(f"{cut} lines are cut to the model's {batch.input_ids.shape[1]} tokens", stacklevel=2)
    return _taken(bundle, batch)


def _taken(bundle: Bundle, inputs: Any) -> dict[str, Any]:
    kept = {name: x for name, x in inputs.items() if name in bundle.input_types or name == "attention_mask"}
    return {name: x.to(bundle.dtype) if x.is_floating_point() else x for name, x in kept.items()}


def media_inputs(bundle: Bundle, path: Path) -> dict[str, Any]:
    return _taken(bundle, (_sound if path.suffix.lower() in SOUNDS else _image)(bundle, path))


def _image(bundle: Bundle, path: Path) -> Any:
    _require_input(bundle, ["pixel_values"], "image")
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is no readable image: {error}") from error
    return bundle.processor(images=image, return_tensors="pt")


def _sound(bundle: Bundle, path: Path) -> Any:
    _require_input(bundle, ["input_features", "input_values"], "sound")
    import soundfile

    try:
        if (seconds := soundfile.info(path).duration) > MOST_SECONDS:
            raise ValueError(f"{path} lasts {seconds:.0f} s; the limit is {MOST_SECONDS} s")
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} is no readable sound: {error.error_string}") from error
    if not len(channels):
        raise ValueError(f"{path} holds no sound")
    extractor, samples = getattr(bundle.processor, "feature_extractor", bundle.processor), channels.mean(1)
    if rate != extractor.sampling_rate:
        from scipy.signal import resample_poly

        samples = resample_poly(samples, extractor.sampling_rate, rate)
    # An extractor that pads to a window would also cut to it.
    is_long = len(samples) > getattr(extractor, "n_samples", len(samples))
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long else {}
    return extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt", **whole)
