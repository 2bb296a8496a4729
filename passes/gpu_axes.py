"""Merges a kernel's axes into the few that a GPU's tiles can have."""

from __future__ import annotations

from tilewright.ir.program import Kernel


def merge_sides(kernel: Kernel) -> Kernel:
    return kernel
