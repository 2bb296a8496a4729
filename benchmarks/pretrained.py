"""The pretrained models that benchmarks use, with inputs for them."""

from __future__ import annotations

import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PHOTOS = ("chelsea", "astronaut", "coffee", "rocket")  # of those that scikit-image ships
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(repository: str, kind: str = "AutoModel", **settings: Any) -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32, **settings).eval()


def kept_path(work: Path, source: str | Path, **options: str) -> Path:
    """The file of a model's bundle, which is kept until the compiler changes."""
    import tilewright
    from tilewright.support.cache import software_digest

    path = work / f"{'-'.join([Path(source).name, *options.values(), software_digest()[:8]])}.tw"
    if not path.exists():
        tilewright.compile(source, **options).save(path)
    return path


def kept_bundle(work: Path, source: str | Path, **options: str) -> Any:
    import tilewright

    return tilewright.load(kept_path(work, source, **options))


def real_sentences(count: int) -> list[str]:
    """Sentences of Python's documentation."""
    sentences = re.split(r"(?<=\w\.) (?=[A-Z])", " ".join(" ".join(topics.values()).split()))
    return [x for x in dict.fromkeys(sentences) if len(x) < 600][:count]


def real_texts(repository: str, batch: int, length: int, count: int) -> list[dict[str, torch.Tensor]]:
    """Batches of Python's documentation, cut to a length."""
    from transformers import AutoTokenizer

    tokenizer, words = AutoTokenizer.from_pretrained(repository), " ".join(topics.values()).split()
    texts = [" ".join(words[first : first + length]) for first in range(0, batch * count * length, length)]
    ids = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids
    return [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids.split(batch)]


def real_images(batch: int, count: int) -> list[dict[str, torch.Tensor]]:
    """Batches of random square crops of photographs, normalised to about -2 to 2."""
    import skimage.data

    photos = [torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1) / 64 - 2 for name in PHOTOS]

    def crop(photo: torch.Tensor) -> torch.Tensor:
        side = int(torch.randint(224, min(photo.shape[1:]), ()))
        top, left = (int(torch.randint(size - side, ())) for size in photo.shape[1:])
        square = photo[None, :, top : top + side, left : left + side]
        return torch.nn.functional.interpolate(square, 224, mode="bilinear", antialias=True)

    images = torch.cat([crop(photos[number % len(photos)]) for number in range(batch * count)])
    return [{"pixel_values": x} for x in images.contiguous().split(batch)]


def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    """Random tokens and their mask. Every sentence but the first ends in some padding."""
    lengths = length - torch.arange(batch) * length // (4 * batch)
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1000, 20000, (batch, length)) * mask, "attention_mask": mask}
