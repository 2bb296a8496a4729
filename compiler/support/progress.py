"""Says what a long compile is doing, on the logger `tilewright.progress`. The command shows it."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

progress_log = logging.getLogger("tilewright.progress")


def doing(text: str) -> None:
    progress_log.debug("%s", text)


def counted(text: str, items: Collection[T]) -> Iterator[T]:
    """The items, each announced with its number."""
    count = len(items)
    for number, item in enumerate(items, 1):
        progress_log.debug("%s %d of %d", text, number, count)
        yield item
