"""Whole models of many kinds, from small configurations and with random weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 2000
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 256, "num_hidden_layers": 2, "intermediate_size": 1024}


class Architecture(NamedTuple):
    model: nn.Module
    inputs: tuple[torch.Tensor, ...]


def _with_inputs(model: nn.Module, *inputs: torch.Tensor, trains: bool = False) -> Architecture:
    return Architecture(model.train(trains), inputs)


class _FirstResult(nn.Module):
    def __init__(self, model: nn.Module, argument: str) -> None:
        super().__init__()
        self.model, self.argument = model, argument

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(**{self.argument: x})[0]


def _configured(
    kind: str, argument: str, x: torch.Tensor, trains: bool = False, **settings: Any
) -> Architecture:
    import transformers

    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):  # without statistics, a deep network's values die out
            module.momentum = 1
    with torch.no_grad():
        model.train()(**{argument: x})
    return _with_inputs(_FirstResult(model, argument), x, trains=trains)


def _vision(kind: str, side: int, batch: int = 1, **settings: Any) -> Architecture:
    return _configured(kind, "pixel_values", torch.randn(batch, 3, side, side), **settings)


def _text(kind: str, batch: int, length: int, **settings: Any) -> Architecture:
    return _configured(kind, "input_ids", torch.randint(5, VOCABULARY, (batch, length)), **TEXT | settings)


class _UNet(nn.Module):
    """A diffusion model's denoiser: residual blocks with group norms, attention, and transposed convolutions."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(4, width, 3, padding=1), nn.Conv2d(width, 4, 3, padding=1)
        self.down = nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.up = nn.ConvTranspose2d(2 * width, width, 4, 2, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(8, n), nn.SiLU(), nn.Conv2d(n, n, 3, padding=1))
            for n in (width, 2 * width, width)
        )
        self.qkv = nn.Conv2d(2 * width, 6 * width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        skip = x + self.blocks[0](x)
        x = self.down(skip)
        x = x + self.blocks[1](x)
        q, k, v = self.qkv(x).flatten(2).unflatten(1, (3, 4, -1)).mT.unbind(1)
        x = x + F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape)
        x = self.up(x) + skip
        return self.last(x + self.blocks[2](x))


class _Vocoder(nn.Module):
    """Turns a spectrogram into sound, by transposed and dilated convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(80, 128, 7, padding=3), nn.Conv1d(32, 1, 7, padding=3)
        self.ups = nn.ModuleList(nn.ConvTranspose1d(2 * n, n, 8, 4, 2) for n in (64, 32))
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Conv1d(n, n, 7, padding=3 * step, dilation=step) for step in (1, 3))
            for n in (64, 32)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for up, block in zip(self.ups, self.blocks, strict=True):
            x = up(F.leaky_relu(x, 0.1))
            for layer in block:
                x = x + layer(F.leaky_relu(x, 0.1))
        return self.last(x).tanh()


class _GraphNetwork(nn.Module):
    """Sums messages along a list of edges, with or without attention over each node's own."""

    def __init__(self, attends: bool, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.score = nn.Linear(width, 2) if attends else None

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        source, target = edges
        for layer in self.layers:
            x, weights = layer(x), torch.ones(len(source), 1)
            if self.score:
                scores = self.score(x)
                weights = F.leaky_relu(scores[source, :1] + scores[target, 1:], 0.2).exp()
            total = torch.ones(len(x), 1).index_add(0, target, weights)
            x = F.elu(torch.zeros_like(x).index_add(0, target, x[source] * weights) / total)
        return x


class _Recommender(nn.Module):
    """Bags of embeddings, their products in pairs, and a perceptron."""

    def __init__(self, tables: int = 8, width: int = 32) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(10_000, width, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, width), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear(width + tables * (tables + 1) // 2, 256), nn.ReLU(), nn.Linear(256, 1)
        )
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        x = self.bottom(dense)
        features = torch.stack([x, *(bag(own) for bag, own in zip(self.bags, ids, strict=True))], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], 1))


def _graph(attends: bool, trains: bool = False) -> Architecture:
    inputs = torch.randn(4000, 64), torch.randint(4000, (2, 32_000))
    return _with_inputs(_GraphNetwork(attends), *inputs, trains=trains)


def _small_convolutions() -> Architecture:
    stages = zip((3, 32, 32, 64), (32, 32, 64, 128), (1, 1, 1, 2), strict=True)
    layers = [
        (nn.Conv2d(a, b, 3, step, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b, step in stages
    ]
    model = nn.Sequential(*layers[0], *layers[1], nn.MaxPool2d(2), *layers[2], *layers[3], nn.Flatten())
    return _with_inputs(model.append(nn.Linear(8192, 10)), torch.randn(16, 3, 32, 32), trains=True)


def _plain_convolutions() -> Architecture:
    widths = (3, 64, 64, 128, 128, 256, 256)
    layers = [
        (nn.Conv2d(widths[n], widths[n + 1], 3, padding=1), nn.ReLU(), *[nn.MaxPool2d(2)] * (n % 2))
        for n in range(6)
    ]
    return _with_inputs(nn.Sequential(*(x for layer in layers for x in layer)), torch.randn(1, 3, 96, 96))


_STAGES = {"depths": [1, 1, 1, 1]}
_NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_DECODER = {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 256}
_SPEECH = {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 1024}


def is_held_out(number: int) -> bool:
    """Whether the yardstick's case with this number is one that nothing was trained or tuned on."""
    return number % 3 == 2


ARCHITECTURES: dict[str, Callable[[], Architecture]] = {
    "ResNet": partial(
        _vision, "resnet", 160, layer_type="basic", hidden_sizes=[64, 128, 256, 512], **_STAGES
    ),
    "RegNet": partial(_vision, "regnet", 160, hidden_sizes=[48, 104, 208, 440], groups_width=8, **_STAGES),
    "VGG": _plain_convolutions,
    "ConvNeXt": partial(_vision, "convnext", 128, **_STAGES),
    "PoolFormer": partial(_vision, "poolformer", 128, **_STAGES),
    "MobileNet": partial(_vision, "mobilenet_v1", 128, depth_multiplier=0.5),
    "Swin": partial(_vision, "swin", 112, image_size=112, depths=[2, 1], num_heads=[3, 6]),
    "ViT": partial(_vision, "vit", 224, num_attention_heads=4, **TEXT),
    "SegFormer": partial(_vision, "segformer", 128, **_STAGES),
    "DeBERTa": partial(_text, "deberta-v2", 2, 256, num_attention_heads=4, **_RELATIVE),
    "ConvBERT": partial(_text, "convbert", 2, 128, num_attention_heads=4, embedding_size=256),
    "MPNet": partial(_text, "mpnet", 2, 200, num_attention_heads=4),
    "Gemma 2": partial(_text, "gemma2", 1, 256, head_dim=64, sliding_window=64, **_DECODER),
    "Mamba": partial(_text, "mamba", 4, 8, num_hidden_layers=1, use_cache=False),
    "BLOOM": partial(_text, "bloom", 1, 300, n_head=4, use_cache=False),
    "wav2vec 2.0": lambda: _configured(
        "wav2vec2", "input_values", torch.randn(1, 16_000), conv_dim=[128] * 7, **_SPEECH
    ),
    "U-Net": lambda: _with_inputs(_UNet(), torch.randn(1, 4, 48, 48)),
    "vocoder": lambda: _with_inputs(_Vocoder(), torch.randn(1, 80, 200)),
    "graph convolutions": partial(_graph, attends=False),
    "convolutions, training": _small_convolutions,
    "recommender": lambda: _with_inputs(
        _Recommender(), torch.randn(512, 13), torch.randint(10_000, (8, 512, 10))
    ),
    "BERT, training": partial(
        _text, "bert", 4, 64, trains=True, num_hidden_layers=1, num_attention_heads=4, **_NO_DROPOUT
    ),
    "graph attention, training": partial(_graph, attends=True, trains=True),
    "U-Net, training": lambda: _with_inputs(_UNet(32), torch.randn(4, 4, 24, 24), trains=True),
}
