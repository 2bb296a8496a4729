"""What capture raises."""

from __future__ import annotations

from tilewright.ir.program import Origin


class UnsupportedOpError(NotImplementedError):
    """Under `strict`, an op would have run in ATen."""

    def __init__(self, origin: Origin, reason: str) -> None:
        place = f'\n  File "{origin.file}", line {origin.line}\n    {origin.code}' if origin.file else ""
        super().__init__(f"{origin.op} can't be compiled ({reason}), and strict=True rules out ATen{place}")
        self.origin = origin


class DeclinedError(Exception):
    """A lowering does not cover this call, which therefore runs in ATen. It never leaves capture."""


class ShapeMismatchError(RuntimeError):
    """Eager would refuse an op's operands. The graph is left to eager, which says so in its own words."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DeclinedError(reason)
