"""Quantised language models against llama.cpp, whose programs must be on PATH."""

from __future__ import annotations

import json
import shutil
import subprocess
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Row, seconds_of
from lanes import use_caches
from pretrained import SMOLLM, kept_bundle, load

from tilewright.bench.race import sample_in_turns

PROMPT = "1, 2, 3, 4, 5, 6,"  # even four bits leave no doubt how it goes on
TOKENS, CHECKED_TOKENS, LONG = 64, 16, 512
KINDS = ("Q4_0", "Q4_K_M", "Q8_0")


def write_gguf(path: Path, model: Any, tokenizer: Any) -> None:
    """Writes a GGUF file. Every matrix is in F16, and the tied embedding is stored once."""
    import gguf

    config, partial_path = model.config, path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial_path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType["F16" if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial_path.rename(path)


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def gguf_file(work: Path, kind: str, *settings: object, tag: str = "") -> Path:
    """SmolLM2 as `llama-quantize` makes it."""
    from transformers import AutoTokenizer

    if not (floats := work / "SmolLM2-F16.gguf").exists():
        write_gguf(floats, load(SMOLLM, "AutoModelForCausalLM"), AutoTokenizer.from_pretrained(SMOLLM))
    if not (path := work / f"SmolLM2-{kind}{tag}.gguf").exists():
        _output("llama-quantize", *settings, floats, path.with_suffix(".partial"), kind)
        path.with_suffix(".partial").rename(path)
    return path


def with_importance_matrix(work: Path, kind: str, text: Path) -> Path:
    """A file whose rounding is fitted to as many tokens of a text as our calibration takes."""
    if not (matrix := work / "importance.gguf").exists():
        _output(
            "llama-imatrix", "-m", gguf_file(work, "F16"), "-f", text, "-c", 512, "--chunks", 32, "-o", matrix
        )
    return gguf_file(work, kind, "--imatrix", matrix, tag="-fitted")


def _llama_seconds(path: Path, threads: int, prompt: int, tokens: int) -> float:
    """The seconds that llama.cpp takes for a prompt or for new tokens, without loading or warm-up."""
    report = _output(
        "llama-bench", "-m", path, "-p", prompt, "-n", tokens, "-r", 1, "-t", threads, "-o", "json"
    )
    return json.loads(report)[0]["avg_ns"] / 1e9


def bare_loop(bundle: Callable[..., Any], prompt: list[int], count: int = TOKENS) -> list[int]:
    """So many steps of greedy decoding. The prompt too goes in a token at a time."""
    tokens, cache = list(prompt), None
    for position in range(count):
        result = bundle(input_ids=torch.tensor([[tokens[position]]]), past_key_values=cache)
        cache = result.past_key_values
        if position + 1 == len(tokens):
            tokens.append(int(result.logits.numpy().argmax()))
    return tokens


def decode(settings: Namespace) -> Iterator[Row]:
    """SmolLM2-135M from one GGUF file: a prompt of 512 tokens, and 64 tokens from an empty cache.

    Both sides round activations to int8, and compute only the last logits of the prompt.
    """
    if not shutil.which("llama-bench"):
        yield {"file": "skipped, since llama.cpp is not on PATH"}
        return
    use_caches(settings.work, "decode")
    for kind in (x for x in KINDS if settings.only in x):
        path = gguf_file(settings.work, kind)
        bundle = kept_bundle(settings.work, path, activations="int8")
        start = bundle.tokenizer(PROMPT).input_ids
        ours = bundle.tokenizer.decode(bare_loop(bundle, start)[: len(start) + CHECKED_TOKENS])
        if ours not in (theirs := _output("llama-simple", "-m", path, "-n", CHECKED_TOKENS, PROMPT)):
            raise AssertionError(f"we go on with {ours!r}, and llama.cpp with {theirs!r}")
        row: Row = {"file": f"{kind}, {path.stat().st_size / 1e6:.0f} MB"}
        jobs = {
            "prompt": (partial(bundle, torch.randint(40000, (1, LONG)), logits_to_keep=1), LONG, 0),
            "decoding": (partial(bare_loop, bundle, start), 0, TOKENS),
        }
        for name, (run, *counts) in jobs.items():
            samplers = {
                "ours": lambda run=run: seconds_of(run)[0],
                "theirs": partial(_llama_seconds, path, settings.threads, *counts),
            }
            seconds = {side: x.seconds for side, x in sample_in_turns(samplers).items()}
            row[f"{name}, tokens/s"] = sum(counts) / seconds["ours"]
            row[f"{name}, against llama.cpp"] = seconds["theirs"] / seconds["ours"]
        yield row
