"""Makes up the contents of a kernel's tensors, and compares what two runs leave in them."""

from __future__ import annotations

import enum
import math

import torch

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Apply, Const, Expr, Indirect, Tensor
from tilewright.ir.index import hint
from tilewright.ir.program import Kernel
from tilewright.passes.canonical import tensors_of
from tilewright.passes.measures import loads_in
from tilewright.passes.structure import structure_of
from tilewright.runtime.engine import torch_dtype

PERIOD = 65521  # random values repeat after this many: a prime, so that no two rows are alike
TOLERANCES = {DType.f64: 1e-10, DType.f32: 1e-4, DType.f16: 2**-9, DType.bf16: 2**-6}

Contents = dict[Tensor, torch.Tensor]


class Fill(enum.Enum):
    """From the one that shows most faults to the one that most kernels accept."""

    VARIED = enum.auto()  # floats of both signs; integers are valid indices, or else positive
    POSITIVE = enum.auto()  # the same with positive floats, for roots and logarithms
    ONES = enum.auto()  # integers are 1, as a mask's are
    ZEROS = enum.auto()  # integers are 0, the only index that is always valid


def can_fault(kernel: Kernel) -> bool:
    """Whether some contents would be an error: a bad index, or a zero divisor."""
    divisions = (n for n in kernel.nodes if isinstance(n, Apply) and n.op in ("quot", "rem"))
    return any(isinstance(node, Indirect) for node in kernel.nodes) or any(
        node.dtype.is_integer and not isinstance(node.args[1], Const) for node in divisions
    )


def make_inputs(kernel: Kernel, fill: Fill, device: torch.device) -> Contents:
    """Outputs are filled too, since a kernel may read them or write only a part. Symbols take their hints."""
    generator = torch.Generator().manual_seed(0)
    contents = {}
    for tensor in tensors_of(kernel):
        size = max(hint(tensor.numel), 1)
        pattern = _pattern(kernel, tensor, fill, min(size, PERIOD), generator)
        repeats = math.ceil(size / len(pattern))
        contents[tensor] = pattern.to(device, torch_dtype(tensor.dtype)).repeat(repeats)[:size]
    return contents


def _pattern(
    kernel: Kernel, tensor: Tensor, fill: Fill, size: int, generator: torch.Generator
) -> torch.Tensor:
    uniform = torch.rand(size, generator=generator, dtype=torch.float64, device="cpu")
    if tensor.dtype.is_float:
        return 2 * uniform - 1 if fill is Fill.VARIED else (uniform + 1) / 4
    if tensor.dtype is DType.bool:
        return uniform < 0.9  # mostly true, so that no tile is skipped
    if fill in (Fill.ONES, Fill.ZEROS):
        return torch.full_like(uniform, fill is Fill.ONES)
    most = int(tensor.dtype.highest)
    indexed = [
        hint(node.size)
        for node in kernel.nodes
        if isinstance(node, Indirect) and any(load.tensor is tensor for load in loads_in(node.value))
    ]
    if indexed:
        # Distinct as far as they can be, since the order of colliding writes is not defined.
        count = max(min(*indexed, most, 1 << 20), 1)
        return torch.randperm(count, generator=generator, device="cpu")
    # It may be a position that a mask is made from. A late one leaves most of the work to do.
    structure = structure_of(kernel)
    longest = min(max((hint(axis.extent) for axis in (*structure.axes, *structure.reduced)), default=1), most)
    return ((uniform + 1) * longest / 2).floor().clamp(min=1)


def tolerance_of(kernel: Kernel) -> float:
    """Another order of summation can flip a rounding, so the kernel's narrowest type decides."""
    return max(TOLERANCES.get(node.dtype, 0) for node in kernel.nodes if isinstance(node, Expr | Tensor))


def matches(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> bool:
    """Element by element, against the largest: a norm would hide one wrong value among millions."""
    if torch.equal(got, want):
        return True
    if not want.is_floating_point():
        return False
    scale = want.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)
