"""Work that no call waits for. One thread does it, a job at a time, and starts none once the program is ending."""

from __future__ import annotations

import contextvars
import os
import sys
import threading
from collections.abc import Callable
from functools import partial

from tilewright.support.collector import collecting_seldom
from tilewright.support.forks import fork_safe_lock

# Each torch op gives up the GIL. By default it would then wait 5 ms to get it back from a job.
SWITCH_SECONDS = 1e-4

is_enabled = True  # if not, a job is done as it is submitted. The tests turn it off.

_lock = fork_safe_lock()
_jobs: dict[object, Callable[[], None]] = {}  # the first is running
_thread: threading.Thread | None = None


def submit(key: object, job: Callable[[], None]) -> None:
    """Queues a job, which must not raise, unless one with this key is queued or running."""
    global _thread
    if not is_enabled:
        return job()
    with _lock:
        _jobs.setdefault(key, partial(contextvars.copy_context().run, job))
        if _thread is None and threading.main_thread().is_alive():
            _thread = threading.Thread(target=_work, name="tilewright-compile", daemon=False)
            _thread.start()


def wait() -> None:
    """Returns when every job has been done."""
    while thread := _thread:
        thread.join()


def is_background() -> bool:
    """Whether a job is asking."""
    return threading.current_thread() is _thread


def _work() -> None:
    global _thread
    while True:
        with _lock:
            if not (_jobs and threading.main_thread().is_alive()):
                _thread = None
                return
            key, job = next(iter(_jobs.items()))
        with fork_safe_lock(), collecting_seldom():
            interval = sys.getswitchinterval()
            sys.setswitchinterval(min(interval, SWITCH_SECONDS))
            job()
            sys.setswitchinterval(interval)
        with _lock:
            del _jobs[key]


def _forget() -> None:
    global _thread
    _thread = None
    _jobs.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
