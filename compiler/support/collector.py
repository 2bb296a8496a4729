"""Makes Python's garbage collector run less often while we compile."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

NEW_OBJECTS = (
    20_000  # between two collections. Python's own 700 make it walk all of torch's objects every second.
)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Leaves alone a threshold that is already higher, or that someone changes meanwhile."""
    usual = gc.get_threshold()
    raised = (NEW_OBJECTS, *usual[1:])
    if not 0 < usual[0] < NEW_OBJECTS:
        yield
        return
    gc.set_threshold(*raised)
    try:
        yield
    finally:
        if gc.get_threshold() == raised:
            gc.set_threshold(*usual)
