"""Independent references for quantised layers."""

import copy

import torch
import torch.nn.functional as F

from tilewright.quant.api import dequantize, quantize

FORMATS = (
    *(f"int{bits}g32" for bits in range(1, 9)),
    *("int1sym", "int3g16sym", "int4", "int4t", "int5g7", "int8sym", "ternary", "nf4", "bf16", "fp16"),
    *("e1m1", "e2m0", "e2m1g32", "e3m1", "e3m2", "e3m3", "e3m4", "e4m3", "e5m2t", "e7m0"),
    *("mxfp4", "mxfp6", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "mxint8", "nvfp4", "nvint4", "bfp5g16"),
    *("q4_0", "q5_1", "q4_k", "q6_k", "iq4_nl", "zp3g32", "zp8"),
)


def rounded(weight, format, dim=-1):
    return dequantize(quantize(weight.detach(), format, dim))


def with_rounded_weights(model, formats):
    """A float64 copy. `formats` is by parameter name, and groups run along all dimensions but the first."""
    reference = copy.deepcopy(model)
    for name, format in formats.items():
        weight = reference.get_parameter(name)
        weight.data = rounded(weight.flatten(1), format).view_as(weight)
    return reference.double()


def int8_rounded(x, group=32, largest=127):
    groups = F.pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) * (1 / largest)
    return ((groups / scales).round().double() * scales).flatten(-2)[..., : x.shape[-1]]


class Layers(torch.nn.Module):
    """Independent linear layers on one input, so that one compile serves many formats."""

    def __init__(self, formats, depth, rows):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(depth, rows, bias=False) for _ in formats)
        self.formats = {f"layers.{number}.weight": format for number, format in enumerate(formats)}

    def forward(self, x):
        return [layer(x) for layer in self.layers]
