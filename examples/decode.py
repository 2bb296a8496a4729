"""Chat with a causal model's bundle, one token at a time, on its KV cache.

The first run compiles the model, which takes a few minutes. Later ones only load the bundle.
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

import tilewright


def generate(model, prompt: torch.Tensor, most: int, end: int | None):
    """Yields the likeliest token, again and again."""
    tokens, cache = prompt, None
    for _ in range(most):
        result = model(input_ids=tokens, past_key_values=cache)
        tokens, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
        if tokens.item() == end:
            return
        yield tokens.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bundle", type=Path, help="by default build/MODEL-WEIGHTS.tw")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--tokens", type=int, default=64)
    settings = parser.parse_args()

    path = settings.bundle or Path("build", f"{Path(settings.model).name}-{settings.weights}.tw")
    if not path.exists():
        print(f"Compiling {path} ...", flush=True)
        tilewright.compile(settings.model, weights=settings.weights).save(path)
    model = tilewright.load(path)

    tokenizer, text = AutoTokenizer.from_pretrained(settings.model), settings.prompt
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt").input_ids

    start = time.perf_counter()
    answer = list(generate(model, prompt, settings.tokens, tokenizer.eos_token_id))
    print(tokenizer.decode(answer))
    print(
        f"\n{len(answer)} tokens in {time.perf_counter() - start:.2f} s, with the prompt's {prompt.shape[1]}"
    )


if __name__ == "__main__":
    main()
