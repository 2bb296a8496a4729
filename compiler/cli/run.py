"""`tilewright run`."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli.answers import answer, meanings
from tilewright.cli.common import JsonFlag, Result, WrongUse, flag, guarded, table
from tilewright.cli.media import IMAGES, SOUNDS, media_inputs, prompt_inputs, read_lines, text_inputs
from tilewright.support.collector import collecting_seldom
from tilewright.support.files import check_writable
from tilewright.support.targets import family_of

if TYPE_CHECKING:
    from tilewright.bundle.bundle import Bundle

SUFFIXES = (".npy", ".npz", ".safetensors")


@guarded
def command(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="What `tilewright compile` wrote.")],
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUTS",
            help=".npz or .safetensors files of named tensors; .npy files in order or as NAME=FILE; an image; a sound.",
        ),
    ] = None,
    input: Annotated[list[str] | None, flag("One more of INPUTS.", "FILE", "--input", "-i")] = None,
    prompt: Annotated[str | None, flag("Generate an answer to this text.", "TEXT", "--prompt", "-p")] = None,
    text: Annotated[
        list[str] | None, flag("Lines of text to encode, a file of them, or - for stdin. Repeatable.", "TEXT")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens to generate.")] = 256,
    output: Annotated[
        Path | None, flag("A .npy, .npz or .safetensors file.", "OUT", "--output", "-o")
    ] = None,
    target: Annotated[
        str | None, flag("The code to run. By default, the best here.", "T", "--target", "-t")
    ] = None,
    as_json: JsonFlag = False,
) -> Result:
    """Run a bundle on a prompt, text, a sound, an image or tensors.

    \b
    Examples:
      tilewright run smol.tw --prompt "Why is the sky blue?"
      tilewright run whisper.tw speech.wav
      tilewright run minilm.tw --text sentences.txt -o states.npz
      tilewright run net.tw image.npy -o scores.npy
      tilewright run minilm.tw tokens.npz -o states.safetensors
      tilewright run minilm.tw input_ids=ids.npy attention_mask=mask.npy -o states.npz
    """
    named = [_named(item) for item in (*(files or ()), *(input or ()))]
    media = [path for _, path in named if path.suffix.lower() in (*SOUNDS, *IMAGES)]
    for path in (*(path for _, path in named if path not in media), *filter(None, [output])):
        if path.suffix.lower() not in SUFFIXES:
            others = "" if path is output else f", or be a sound or an image: {', '.join((*SOUNDS, *IMAGES))}"
            raise WrongUse(f"{path} must end in one of {', '.join(SUFFIXES)}{others}")
    if (prompt is not None) + bool(text) + len(media) + (len(named) > len(media)) > 1:
        raise WrongUse("give only one of --prompt, --text, a sound, an image, and files of tensors")
    if prompt is not None and (output or not prompt.strip()):
        raise WrongUse("--prompt prints its answer, and takes no --output" if output else "--prompt is empty")
    lines = read_lines(text) if text else []
    for path in (bundle, *(path for _, path in named)):
        path.stat()
    if output:
        check_writable(output)

    # One collection over all that torch and transformers make as they are imported takes a good part of a second.
    with collecting_seldom():
        loaded = _load(bundle, target)
        if prompt is not None:
            return answer(loaded, prompt_inputs(loaded, prompt), max_tokens, not as_json)
        if media and loaded.can_generate():
            if output:
                raise WrongUse("this bundle prints a text, and takes no --output")
            return answer(loaded, media_inputs(loaded, media[0]), max_tokens, not as_json)

    from tilewright.bundle.signature import type_name
    from tilewright.cli.tensor_files import read_inputs, tensors_in, write_tensors

    if lines or media:
        given, call = (
            text_inputs(loaded, lines) if lines else media_inputs(loaded, media[0]),
            lambda x: loaded(**x),
        )
    else:
        given, call = read_inputs(loaded, named), loaded.call_with
    given = {name: x.to(loaded.device) if hasattr(x, "to") else x for name, x in given.items()}
    start = time.perf_counter()
    results = tensors_in(call(given))
    seconds = time.perf_counter() - start
    readings = meanings(loaded, results) if lines or media else []
    if lines:  # it tells the tokens from the padding
        results["attention_mask"] = given["attention_mask"].cpu()
    if output:
        write_tensors(results, output)
    described = {name: {"dtype": type_name(x.dtype), "shape": list(x.shape)} for name, x in results.items()}
    rows = [(name, *described[name].values(), _first_values(x)) for name, x in results.items()]
    return Result(
        {"output": output and str(output), "results": described, "seconds": seconds, "meanings": readings},
        table(["result", "type", "shape", "values"], rows),
        *readings,
        *[f"Wrote {output}"] * bool(output),
    )


def _load(path: Path, target: str | None) -> Bundle:
    """The bundle, on a GPU if it has code for one that is here."""
    import torch

    from tilewright.bundle.bundle import load
    from tilewright.driver.engines import plan_for_threads

    plan_for_threads(None)
    loaded = load(path, target=target)
    wanted = [target] if target else [build["target"] for build in loaded.contents.manifest["builds"]]
    on_gpu = torch.cuda.is_available() and any(family_of(x).device == "cuda" for x in wanted)
    return loaded.cuda() if on_gpu else loaded


def _named(item: str) -> tuple[str | None, Path]:
    name, equals, path = item.partition("=")
    return (name, Path(path)) if equals and not os.path.exists(item) else (None, Path(item))


def _first_values(tensor: Any) -> str:
    shown = " ".join(f"{value:.4g}" for value in tensor.reshape(-1)[:4].tolist())
    return f"{shown} ..." if tensor.numel() > 4 else shown
