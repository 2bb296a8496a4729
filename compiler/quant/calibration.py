"""Rounds weights to suit what they are multiplied with, when the model runs on sample inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.passes.quant.formats import FormatError
from tilewright.passes.quant.packing import Packing
from tilewright.quant.coded import Codes, stand_in
from tilewright.quant.fitted_rounding import fit
from tilewright.quant.matrices import as_matrices, rotate
from tilewright.quant.packer import check_weight
from tilewright.support.progress import counted

aten = torch.ops.aten

MOST_DEPTH = 1 << 14  # inputs of a layer whose Hessian is kept
PASS_BYTES = 2 << 30  # of Hessians in one run over the samples

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)

Weights = Mapping[Packing, torch.Tensor]
Balances = dict[tuple[str | None, int], torch.Tensor]  # by their owner and their length


@torch.inference_mode(False)  # in which a dispatch mode sees whole layers, and no products
@torch.no_grad()
def calibrated(
    weights: Weights, run_samples: Callable[[], object], balances: Balances
) -> dict[Packing, torch.Tensor]:
    """For each weight, a stand-in that packs to its fitted codes. `run_samples` runs the model in eager.

    A balance that `balances` lacks is added to it.
    """
    for packing, weight in weights.items():
        check_weight(packing.name, weight, packing.layout.format)
    results = {}
    for some in _passes(weights):
        with _Hessians(some) as recorder:
            run_samples()
        for packing in counted("rounding weight", some):
            hessian = recorder.sums.pop(packing, None)
            if hessian is not None and not hessian.isfinite().all():
                raise FormatError(
                    f"the inputs of {packing.name} hold NaN or infinity on the calibration data"
                )
            results[packing] = _fitted(packing, some[packing], hessian, balances)
    return results


def _fitted(
    packing: Packing, weight: torch.Tensor, hessian: torch.Tensor | None, balances: Balances
) -> torch.Tensor:
    layout, matrices, balance = packing.layout, as_matrices(weight, packing.arrangement), None
    if layout.rotated:
        matrices, hessian = rotate(matrices), None if hessian is None else rotate(rotate(hessian).T)
    if layout.balanced:
        depth = layout.shape[2]
        own = matrices.new_ones(depth).float() if hessian is None else _balance(hessian.diagonal())
        balance = balances.setdefault((packing.balance_of, depth), own)
        matrices, hessian = matrices / balance, None if hessian is None else hessian * balance.outer(balance)
    rounded = fit(matrices, layout.format, hessian)
    codes = Codes(layout.format, packing.arrangement, lambda: rounded, layout.rotated, balance)
    return stand_in(codes, weight.shape, weight.dtype)


def _balance(squares: torch.Tensor) -> torch.Tensor:
    """What to multiply each input by, so that a large one shares its size with its weights, as in SmoothQuant."""
    typical = squares.median().clamp(min=1e-6 * float(squares.max()) + 1e-30)
    return (squares / typical).clamp(min=1) ** -0.25


def _passes(weights: Weights) -> Iterator[Weights]:
    some, size = dict[Packing, torch.Tensor](), 0
    for packing, weight in weights.items():
        own = 4 * min(packing.layout.shape[2], MOST_DEPTH) ** 2
        if size + own > PASS_BYTES and some:
            yield some
            some, size = {}, 0
        some[packing], size = weight, size + own
    if some:
        yield some


class _Hessians(TorchDispatchMode):
    """Sums `outer(x, x)` over the vectors that each weight's rows are multiplied with."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.sums: dict[Packing, torch.Tensor] = {}
        matrices = (x for x in weights if x.layout.shape[0] == 1 and x.layout.shape[2] <= MOST_DEPTH)
        self._watched = {weights[x].data_ptr(): (x, weights[x]) for x in matrices}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            left, right = args[-2:]
            self._product(right, left)
            self._product(left.mT, right.mT)
        elif func is aten.convolution.default:
            self._convolution(*args)
        return func(*args, **(kwargs or {}))

    def _product(self, operand: torch.Tensor, vectors: torch.Tensor) -> None:
        if found := self._watched.get(operand.data_ptr()):
            packing, weight = found
            summed = [(weight.shape[dim], weight.stride(dim)) for dim in packing.arrangement.depth]
            if summed == [(operand.shape[-2], operand.stride(-2))]:
                self._add(packing, vectors)

    def _convolution(self, x: torch.Tensor, operand: torch.Tensor, _bias: Any, *settings: Any) -> None:
        stride, padding, dilation, is_transposed, _, groups = settings
        found, missing = self._watched.get(operand.data_ptr()), 4 - operand.dim()
        if not found or is_transposed or groups != 1 or missing < 0 or found[1].shape != operand.shape:
            return

        def of_image(values: Any, neutral: int) -> Any:
            return (*[neutral] * missing, *list(values) * ((2 - missing) // len(values)))

        window = (
            of_image(operand.shape[2:], 1),
            of_image(dilation, 1),
            of_image(padding, 0),
            of_image(stride, 1),
        )
        for image in (x.unsqueeze(2) if missing else x).split(1):
            if (patches := F.unfold(image.float(), *window).mT).shape[-1] == found[0].layout.shape[2]:
                order = [dim - 1 for dim in found[0].arrangement.depth]
                places = torch.arange(patches.shape[-1]).view(operand.shape[1:])
                order += [dim for dim in range(places.dim()) if dim not in order]
                self._add(found[0], patches[..., places.permute(order).flatten()])

    def _add(self, packing: Packing, vectors: torch.Tensor) -> None:
        rows = vectors.flatten(0, -2).float()
        if packing not in self.sums:
            self.sums[packing] = rows.new_zeros(rows.shape[1], rows.shape[1])
        self.sums[packing].addmm_(rows.T, rows)
