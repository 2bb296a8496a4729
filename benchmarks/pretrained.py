"""The pretrained models that benchmarks use, with inputs for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(repository: str, kind: str = "AutoModel", **settings: Any) -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32, **settings).eval()


def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    """Every sentence but the first ends in some padding."""
    lengths = length - torch.arange(batch) * length // (4 * batch)
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1000, 20000, (batch, length)) * mask, "attention_mask": mask}


@dataclass(frozen=True)
class Case:
    name: str
    repository: str
    kind: str
    attention: tuple[str | None, ...] = ("eager", "sdpa")

    def inputs(self) -> tuple[str, dict[str, Any]]:
        """With their description."""
        if self.kind == "AutoModelForImageClassification":
            return "1 x 3 x 224 x 224", {"pixel_values": torch.randn(1, 3, 224, 224)}
        no_cache = {"use_cache": False} if self.kind == "AutoModelForCausalLM" else {}
        return "1 x 128", tokens(1, 128) | no_cache


CASES = (
    Case("MiniLM", MINILM, "AutoModel"),
    Case("distilgpt2", "distilbert/distilgpt2", "AutoModelForCausalLM"),
    Case("SmolLM2", SMOLLM, "AutoModelForCausalLM"),
    Case("ViT-B/16", "google/vit-base-patch16-224", "AutoModelForImageClassification"),
    Case("ResNet-50", "microsoft/resnet-50", "AutoModelForImageClassification", attention=(None,)),
)
