"""A weight as the stack of matrices that is rounded."""

from __future__ import annotations

import math

import torch

from tilewright.passes.quant.packing import ROTATED_BLOCK, DimRoles


def as_matrices(weight: torch.Tensor, arrangement: DimRoles) -> torch.Tensor:
    """The weight as a stack of matrices: `[stack, rows, depth]`."""
    return weight.detach().permute(arrangement.order).reshape(arrangement.shape_of(tuple(weight.shape)))


def as_weight(matrices: torch.Tensor, arrangement: DimRoles, like: torch.Tensor) -> torch.Tensor:
    """The inverse of `as_matrices`, with the type and the strides of `like`."""
    order = arrangement.order
    permuted = matrices.reshape([like.shape[dim] for dim in order])
    weight = permuted.permute([order.index(dim) for dim in range(len(order))])
    return torch.empty_like(like).copy_(weight)


def rotate(matrices: torch.Tensor) -> torch.Tensor:
    """Each block times the normalised Hadamard matrix, which is its own inverse."""
    hadamard = matrices.new_ones((1, 1), dtype=torch.float32)
    while len(hadamard) < ROTATED_BLOCK:
        hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]), hadamard)
    blocks = matrices.float().unflatten(-1, (-1, ROTATED_BLOCK))
    with torch.autocast(matrices.device.type, enabled=False):
        return (blocks @ (hadamard / math.sqrt(ROTATED_BLOCK))).flatten(-2)
