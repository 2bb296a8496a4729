"""The work that contenders race on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from cost_model.architectures import ARCHITECTURES
from pretrained import MINILM, SMOLLM, load, real_images, real_texts, tokens

VIT, RESNET = "google/vit-base-patch16-224", "microsoft/resnet-50"
CLASSES = 4
SAMPLES = 17  # batches of real inputs. The first is raced, and peers calibrate on the others.


class FirstOutput(torch.nn.Module):
    """Wraps a model to take tensors by position and return one tensor, as exporters want."""

    def __init__(self, model: torch.nn.Module, names: list[str], settings: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.settings)[0]


@dataclass(frozen=True)
class Workload:
    name: str
    repository: str = ""  # one of the architectures otherwise
    kind: str = ""
    tokens: tuple[int, int] | None = None  # an image otherwise
    dtype: torch.dtype = torch.float32
    images: int = 1
    is_int8: bool = False

    def with_batch(self, least: int) -> Workload:
        return replace(
            self, images=least, tokens=self.tokens and (max(self.tokens[0], least), self.tokens[1])
        )

    @property
    def trains(self) -> bool:
        return self.kind == "AutoModelForSequenceClassification"

    @property
    def tolerance(self) -> float:
        return 1 if self.is_int8 else 1e-4 if self.dtype is torch.float32 else 5e-2

    def samples(self) -> list[dict[str, torch.Tensor]]:
        """Batches of real text or images, which are the same in every process."""
        torch.manual_seed(0)
        if self.tokens:
            return real_texts(self.repository, *self.tokens, SAMPLES)
        return real_images(self.images, SAMPLES)

    def build(self) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
        """The model and its inputs, which are the same in every process."""
        torch.manual_seed(0)
        if not self.repository:
            return ARCHITECTURES[self.name]()
        if self.is_int8:
            inputs = self.samples()[0]
        elif self.tokens:
            inputs = tokens(*self.tokens)
        else:
            inputs = {"pixel_values": torch.randn(self.images, 3, 224, 224).to(self.dtype)}
        settings = {"use_cache": False} if self.kind == "AutoModelForCausalLM" else {}
        if self.trains:
            inputs["labels"] = torch.randint(CLASSES, self.tokens[:1])
        model = load(self.repository, self.kind, **({"num_labels": CLASSES} if self.trains else {}))
        return FirstOutput(model.to(self.dtype), list(inputs), settings).eval(), tuple(inputs.values())

    def step(self, model: torch.nn.Module, forward: Callable[..., Any], inputs: tuple) -> Callable[[], Any]:
        """The call to time. A training step is forward, backward and torch's fused AdamW, with dropout off."""
        if not self.trains:
            return torch.no_grad()(lambda: forward(*inputs))
        parameters = list(model.parameters())
        optimiser = torch.optim.AdamW(parameters, lr=1e-6, fused=True)

        def train() -> tuple[torch.Tensor, torch.Tensor]:
            optimiser.zero_grad()
            loss = forward(*inputs)
            loss.backward()
            optimiser.step()
            return loss.detach(), parameters[1].grad

        return train


_FP32 = (
    Workload("MiniLM 1x32", MINILM, "AutoModel", (1, 32)),
    Workload("MiniLM 8x128", MINILM, "AutoModel", (8, 128)),
    Workload("BERT-base 1x128", "google-bert/bert-base-uncased", "AutoModel", (1, 128)),
    Workload("distilgpt2 1x128", "distilbert/distilgpt2", "AutoModelForCausalLM", (1, 128)),
    Workload("SmolLM2 1x128", SMOLLM, "AutoModelForCausalLM", (1, 128)),
    Workload("SmolLM2 1x1", SMOLLM, "AutoModelForCausalLM", (1, 1)),
    Workload("SmolLM2 1x1024", SMOLLM, "AutoModelForCausalLM", (1, 1024)),
    *(Workload(f"ViT-B {n}", VIT, "AutoModelForImageClassification", images=n) for n in (1, 8)),
    *(Workload(f"ResNet-50 {n}", RESNET, "AutoModelForImageClassification", images=n) for n in (1, 8, 32)),
)


_IN_INT8 = ("MiniLM 8x128", "BERT-base 1x128", "ViT-B 1", "ResNet-50 1")


def int8_workloads(only: str = "") -> list[Workload]:
    return _named(
        [replace(x, name=f"{x.name} int8", is_int8=True) for x in _FP32 if x.name in _IN_INT8], only
    )


def workloads(only: str = "") -> list[Workload]:
    """Those whose names contain any of the comma-separated texts. bf16 is raced where the CPU multiplies it."""
    from tilewright.jit.target import host

    has_bf16 = not {"+avx512bf16", "+amx-bf16", "+bf16"}.isdisjoint(host().features)
    halves = [replace(x, name=f"{x.name} bf16", dtype=torch.bfloat16) for x in _FP32 if has_bf16]
    training = Workload("MiniLM training 8x64", MINILM, "AutoModelForSequenceClassification", (8, 64))
    architectures = [Workload(name) for name in ARCHITECTURES if not name.endswith("training")]
    return _named([*_FP32, *architectures, *halves, training], only)


def _named(known: list[Workload], only: str) -> list[Workload]:
    return [x for x in known if any(f"{text} " in f"{x.name.lower()} " for text in only.lower().split(","))]
