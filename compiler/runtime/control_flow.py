"""Runs branches and loops on their compiled bodies."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.runtime.engine import Run


def cond(test: Any, if_true: Run, if_false: Run, shared: list[Any]) -> list[Any]:
    return (if_true if test else if_false)(shared)


def while_loop(test: Run, step: Run, carried: list[Any], shared: list[Any]) -> list[Any]:
    state = carried
    while test([*state, *shared])[0]:
        state = step([*state, *shared])
    # Kernels take each result for a storage of its own.
    return [x.clone() if state is carried and isinstance(x, Tensor) else x for x in state]


def while_loop_stacked(test: Run, step: Run, carried: list[Any], shared: list[Any]) -> list[Any]:
    """The state after each step, which a backward pass needs. With no steps, it is the first state."""
    states = [carried]
    while test([*states[-1], *shared])[0]:
        states.append(step([*states[-1], *shared]))
    return [torch.stack(x) for x in zip(*states[1:] or states, strict=True)]


def scan(loop: Run, carried: list[Tensor], results: list[Any], operands: list[Any]) -> list[Any]:
    """The last state and the stacked results, each of which is given as a type and a shape, or None."""
    state = [x.clone(memory_format=torch.contiguous_format) for x in carried]
    stacked = [x and operands[0].new_empty(x[1], dtype=x[0]) for x in results]
    loop([len(operands[0]), *state, *(x for x in stacked if x is not None), *operands])
    return [*state, *stacked]
