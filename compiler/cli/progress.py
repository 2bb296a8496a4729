"""Shows long work on stderr, on a terminal and in a pipe."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tilewright.cli.common import console
from tilewright.support.progress import progress_log

if TYPE_CHECKING:
    from rich.progress import Progress

TERMINAL_SECONDS, PIPE_SECONDS = 0.25, 5.0  # between two updates


class _Latest(logging.Handler):
    record: logging.LogRecord | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.record = record


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    """Shows one step of long work, and how far it is: by a spinner on a terminal, and else by lines."""
    from rich.text import Text

    errors, start = console(stderr=True), time.perf_counter()
    if not errors.is_terminal:
        errors.print(f"{description} ...", soft_wrap=True)
        with _reporting(lambda text: errors.print(f"  {text}", soft_wrap=True), PIPE_SECONDS):
            yield
        return
    with (
        errors.status(Text(description), refresh_per_second=4) as status,
        _reporting(lambda text: status.update(Text(f"{description}, {text}")), TERMINAL_SECONDS),
    ):
        yield
    errors.print(f"{description}: {time.perf_counter() - start:.1f} s", style="dim")


@contextlib.contextmanager
def _reporting(show: Callable[[str], None], seconds: float) -> Iterator[None]:
    """Shows the time taken and the latest progress at intervals, from a thread of its own."""
    latest, has_ended, start = _Latest(), threading.Event(), time.perf_counter()

    def report() -> None:
        while not has_ended.wait(seconds):
            detail = f": {latest.record.getMessage()}" if latest.record else ""
            show(f"{time.perf_counter() - start:.0f} s{detail}")

    reporter, before = (
        threading.Thread(target=report, daemon=True),
        (progress_log.level, progress_log.propagate),
    )
    progress_log.addHandler(latest)
    progress_log.setLevel(logging.DEBUG)
    progress_log.propagate = False
    reporter.start()
    try:
        yield
    finally:
        has_ended.set()
        reporter.join()
        progress_log.removeHandler(latest)
        progress_log.setLevel(before[0])
        progress_log.propagate = before[1]


def progress() -> Progress:
    """Bars on stderr. They are drawn only at `update(..., refresh=True)`, so never during a timing."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    return Progress(*columns, TimeElapsedColumn(), console=console(stderr=True), auto_refresh=False)
