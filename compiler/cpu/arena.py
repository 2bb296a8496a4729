"""Working memory for native calls. Each call in progress has an arena of its own, which later calls use again."""

from __future__ import annotations

import contextlib
import mmap

import torch

HUGE_PAGE = 2 << 20

_idle: list[torch.Tensor] = []


def allocate(size: int) -> torch.Tensor:
    """Bytes for long keeping. Large blocks ask for huge pages, which spare the TLB as weights stream past."""
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise torch.OutOfMemoryError(f"can't allocate {size} bytes of working memory: {error}") from None
    block = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -block.data_ptr() % HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size // HUGE_PAGE * HUGE_PAGE)
    return block[start : start + size]


def acquire(size: int) -> torch.Tensor:
    try:
        arena = _idle.pop()
    except IndexError:
        return allocate(size)
    return arena if arena.numel() >= size else allocate(size)


release = _idle.append
