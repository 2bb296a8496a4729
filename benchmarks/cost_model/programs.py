"""Random programs for the corpus, and mutations of them that differ in a choice or two."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

ROWS = (1, 1, 1, 2, 3, 4, 7, 8, 12, 16, 20, 32, 32, 49, 64, 77, 100, 128, 128, 197, 256, 384, 500, 1024, 2048)
WIDTHS = (
    10,
    32,
    64,
    96,
    100,
    128,
    192,
    256,
    320,
    384,
    500,
    512,
    576,
    640,
    768,
    1000,
    1024,
    1536,
    2048,
    3072,
    4096,
)
CHANNELS = (3, 16, 24, 32, 48, 64, 64, 96, 128, 160, 256, 384, 512)
IMAGE_SIDES = (7, 8, 14, 16, 20, 28, 32, 56, 64, 112)
GRAPH_BYTES = (0, 0, 8 << 20, 128 << 20, 128 << 20, 512 << 20)
MOST_MULTIPLIES = 1.5e8
MOST_ELEMENTS = 3 << 20
MUTATED_SHARE = 0.3

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "square": lambda x: x * x + 1,
}


class Unsuitable(Exception):
    """The program would take too long to time, or too little to matter."""


@dataclass
class Genes:
    """The choices that make a program. One that is missing is drawn when it is first needed."""

    rng: random.Random
    chosen: dict[str, Any] = field(default_factory=dict)

    def __call__(self, name: str, options: Sequence[Any] = (False, True)) -> Any:
        return self.chosen.setdefault(name, self.rng.choice(options))

    def mutated(self) -> Genes:
        redrawn = self.rng.sample(sorted(self.chosen), 2)
        return Genes(self.rng, {name: value for name, value in self.chosen.items() if name not in redrawn})


class Program(nn.Module):
    """A function of some inputs, followed by some weights."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor] = (),
    ) -> None:
        super().__init__()
        self.function, self.inputs, self.weights = function, inputs, nn.ParameterList(weights)
        self.options: dict[str, Any] = {}
        self.graph_bytes = 0  # of the model that it is imagined to be a part of
        self.trains = False
        self._cotangent: torch.Tensor | None = (
            None  # random, since a norm's own result has almost no gradient
        )

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs, *self.weights)

    def run(self, forward: Callable[..., Any]) -> Any:
        """The result of some form of its forward pass. If it trains, the gradients follow."""
        with torch.set_grad_enabled(self.trains):
            result = forward(*self.inputs)
        if not self.trains:
            return result
        leaves = [x for x in (*self.inputs, *self.parameters()) if x.requires_grad]
        if self._cotangent is None:
            self._cotangent = torch.randn_like(result)
        return result, torch.autograd.grad(result, leaves, self._cotangent, materialize_grads=True)


def of_architecture(make: Callable[[], tuple[nn.Module, Sequence[torch.Tensor]]]) -> Program:
    model, inputs = make()
    program = Program(model, inputs)
    program.trains, program.options = model.training, {"freeze": True}
    return program


def _require(size: float, least: float, most: float) -> None:
    if not least <= size <= most:
        raise Unsuitable


def _dtype(genes: Genes) -> torch.dtype:
    return genes("dtype", [torch.float32] * 10 + [torch.bfloat16, torch.bfloat16, torch.float64])


def linear(genes: Genes) -> Program:
    rows, depth, columns = genes("rows", ROWS), genes("depth", WIDTHS), genes("columns", WIDTHS)
    _require(rows * depth * columns, 5e4, MOST_MULTIPLIES)
    _require(depth * columns, 0, 2 * MOST_ELEMENTS)
    activation, dtype = ACTIVATIONS[genes("activation", ["none", "none", *ACTIVATIONS])], _dtype(genes)
    form = genes("form", ("plain", "plain", "plain", "residual", "gated", "normalised"))

    def function(
        x: torch.Tensor, skip: torch.Tensor, weight: torch.Tensor, *rest: torch.Tensor
    ) -> torch.Tensor:
        bias, gate = rest
        y = activation(F.linear(F.rms_norm(x, (depth,)) if form == "normalised" else x, weight, bias))
        return y + skip if form == "residual" else y * F.linear(x, gate) if form == "gated" else y

    shapes = ((rows, depth), (rows, columns), (columns, depth), (columns,), (columns, depth))
    tensors = [torch.zeros(shape, dtype=dtype) for shape in shapes]
    if rows > 1 and genes("symbolic", (False, False, False, False, True)):
        for tensor in tensors[:2]:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return Program(function, tensors[:2], tensors[2:])


def low_precision(genes: Genes) -> Program:
    rows = genes("rows", (1, 1, 1, 1, 2, 4, 8, 16, 32, 64, 128, 256))
    depth, columns = (
        genes(name, (256, 384, 576, 768, 1024, 1536, 2048, 4096)) for name in ("depth", "columns")
    )
    _require(rows * depth * columns, 0, MOST_MULTIPLIES)
    _require(depth * columns, 0, 2 * MOST_ELEMENTS)
    activation = ACTIVATIONS[genes("activation", ("none", "none", "silu"))]
    program = Program(
        lambda x, w: activation(F.linear(x, w)), [torch.zeros(rows, depth)], [torch.zeros(columns, depth)]
    )
    program.options = {
        "freeze": True,
        "weights": genes(
            "format", ("int4g32", "int4g32", "int4g32sym", "int4", "int8", "nf4", "mxfp4", "e4m3")
        ),
        "activations": genes("activations", (None, "int8")),
    }
    return program


def integer_layers(genes: Genes) -> Program:
    """Two layers with int8 activations, so that the first rounds its result for the second."""
    inner, outer = (genes(name, (64, 128, 256, 384, 576, 768, 1536)) for name in ("inner", "outer"))
    side, taps = genes("side", (1, 7, 14, 28, 56)), genes("taps", (0, 0, 1, 3))
    _require(side**2 * inner * outer * max(taps, 1) ** 2, 1e5, MOST_MULTIPLIES)
    activation = ACTIVATIONS[genes("activation", ("relu", "silu"))]
    if taps:
        x = torch.zeros(1, outer, side, side).contiguous(memory_format=torch.channels_last)
        layer, window = partial(F.conv2d, padding=taps // 2), (taps, taps)
    else:
        x, layer, window = torch.zeros(side**2, outer), F.linear, ()
    weights = [torch.zeros(inner, outer, *window), torch.zeros(outer, inner, *window)]
    program = Program(lambda x, a, b: layer(activation(layer(x, a)), b), [x], weights)
    formats = ("int8sym", "int8") if taps else ("int8sym", "int8sym", "q4_0", "q8_0", "q4_k", "nf4")
    program.options = {"freeze": True, "weights": genes("format", formats), "activations": "int8"}
    return program


def matmul(genes: Genes) -> Program:
    batch = genes("batch", (1, 1, 1, 1, 3, 8, 12, 32))
    rows, depth, columns = (genes(name, ROWS[3:] + WIDTHS) for name in ("rows", "depth", "columns"))
    _require(batch * rows * depth * columns, 1e5, MOST_MULTIPLIES)
    _require(batch * (rows * depth + depth * columns + rows * columns), 0, MOST_ELEMENTS)

    def operand(name: str, height: int, width: int) -> torch.Tensor:
        if genes(f"{name} transposed", (False, False, True)):
            return torch.zeros(batch, width, height, dtype=_dtype(genes)).mT
        return torch.zeros(batch, height, width, dtype=_dtype(genes))

    return Program(torch.matmul, [operand("left", rows, depth), operand("right", depth, columns)])


def _image(genes: Genes) -> torch.Tensor:
    shape = (genes("batch", (1, 1, 1, 2, 8)), genes("channels", CHANNELS), *[genes("side", IMAGE_SIDES)] * 2)
    _require(torch.Size(shape).numel(), 2000, MOST_ELEMENTS / 2)
    layout = genes("layout", (torch.channels_last, torch.channels_last, torch.contiguous_format))
    return torch.zeros(shape).contiguous(memory_format=layout)


def convolution(genes: Genes) -> Program:
    image, taps, stride = _image(genes), genes("taps", (1, 1, 3, 3, 3, 5, 7)), genes("stride", (1, 1, 1, 2))
    channels = image.shape[1]
    groups = channels if taps > 1 and genes("depthwise", (False, False, True)) else 1
    filters = channels if groups > 1 else genes("filters", CHANNELS[1:])
    _require(image.numel() * filters * taps**2 / groups / stride**2, 1e5, MOST_MULTIPLIES)
    activation = ACTIVATIONS[genes("activation", ("none", "relu", "relu", "silu"))]
    weights = [torch.zeros(filters, channels // groups, taps, taps), torch.zeros(filters)]
    return Program(
        lambda x, w, b: activation(F.conv2d(x, w, b, stride, taps // 2, 1, groups)), [image], weights
    )


def attention(genes: Genes) -> Program:
    batch, heads = genes("batch", (1, 1, 2, 4)), genes("heads", (2, 4, 6, 8, 12, 16))
    keys, width = (
        genes("keys", (16, 32, 50, 64, 128, 197, 256, 512, 1024, 2048)),
        genes("width", (32, 64, 64, 80, 128)),
    )
    queries = genes("queries", (None, None, None, 1, 1, 8, 40)) or keys
    _require(2 * batch * heads * queries * keys * width, 1e5, MOST_MULTIPLIES)
    _require(batch * heads * keys * width, 0, MOST_ELEMENTS / 2)
    masking, sharing = genes("mask", ("none", "causal", "tensor")), genes("sharing", (1, 1, 2))

    def operand(length: int, count: int) -> torch.Tensor:
        if genes("heads last"):
            return torch.zeros(batch, length, count, width, dtype=_dtype(genes)).transpose(1, 2)
        return torch.zeros(batch, count, length, width, dtype=_dtype(genes))

    def function(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        causal, given = masking == "causal" and queries == keys, mask if masking == "tensor" else None
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=causal, enable_gqa=sharing > 1)

    pair = [operand(keys, heads // sharing) for _ in range(2)]
    return Program(function, [operand(queries, heads), *pair, torch.ones(batch, 1, queries, keys).bool()])


def _matrix(genes: Genes) -> torch.Tensor:
    rows, columns = genes("rows", (*ROWS, 8192)), genes("columns", (*WIDTHS, 32000))
    _require(rows * columns, 8000, MOST_ELEMENTS)
    return torch.zeros(rows, columns, dtype=_dtype(genes))


def normalisation(genes: Genes) -> Program:
    x = _matrix(genes)
    functions = {
        "layer": lambda x, y, w: F.layer_norm(x, w.shape, w, w),
        "residual": lambda x, y, w: F.layer_norm(x + y, w.shape, w, w),
        "rms": lambda x, y, w: F.rms_norm(x, w.shape, w),
        "softmax": lambda x, y, w: x.softmax(-1),
        "log softmax": lambda x, y, w: x.log_softmax(-1),
        "columns": lambda x, y, w: (x - x.mean(0)) * w,
    }
    return Program(functions[genes("kind", list(functions))], [x, x.clone()], [x[0].clone()])


def reduction(genes: Genes) -> Program:
    activation = ACTIVATIONS[genes("activation", ["none", "none", *ACTIVATIONS])]
    fold = genes("fold", (torch.sum, torch.sum, torch.mean, torch.amax, torch.var))
    if genes("image", (False, False, True)):
        x, axes = _image(genes), genes("image axes", ((2, 3), (0, 2, 3), (1,)))
    else:
        x, axes = _matrix(genes), genes("axes", ((0,), (1,), (0, 1)))
    return Program(lambda x: fold(activation(x), axes), [x])


def pointwise(genes: Genes) -> Program:
    x = _matrix(genes)
    others = {
        "same": x.clone(),
        "row": x[0].clone(),
        "column": x[:, :1].clone(),
        "transposed": x.T.contiguous().T,
    }
    first, second = (ACTIVATIONS[genes(name, list(ACTIVATIONS))] for name in ("first", "second"))
    combine = genes("combine", (torch.add, torch.mul, torch.maximum))
    return Program(lambda x, y: second(combine(first(x), y)), [x, others[genes("other", list(others))]])


def movement(genes: Genes) -> Program:
    functions = {
        "max pool": lambda x: F.max_pool2d(x, 3, 2, 1),
        "average pool": lambda x: F.avg_pool2d(x, 2),
        "pad": lambda x: F.pad(x, (1, 1, 1, 1)),
        "permute": lambda x: x.permute(0, 3, 1, 2).contiguous(),
        "upsample": lambda x: F.interpolate(x, scale_factor=2),
        "gather": lambda x: x.flatten(0, 2)[torch.arange(500) * 7 % 11],
        "scan": lambda x: x.cumsum(1),
    }
    return Program(functions[genes("kind", list(functions))], [_image(genes)])


def convolution_1d(genes: Genes) -> Program:
    length, taps = genes("length", (100, 256, 400, 1000)), genes("taps", (3, 5, 9))
    channels, filters = genes("channels", CHANNELS), genes("filters", CHANNELS[1:])
    _require(length * taps * channels * filters, 1e6, MOST_MULTIPLIES / 3)
    dilation, weights = genes("dilation", (1, 2, 4)), [torch.zeros(filters, channels, taps)]
    return Program(
        lambda x, w: F.conv1d(x, w, dilation=dilation).relu(), [torch.zeros(1, channels, length)], weights
    )


def einsum(genes: Genes) -> Program:
    formula = genes(
        "formula", ("abk,kcd->acbd", "aik,bkj->abij", "bik,bjk->bij", "aij,ijb->ab", "bhk,hkn->bhn")
    )
    sizes = {letter: genes(letter, (6, 12, 24, 40, 64, 100, 160)) for letter in formula if letter.isalpha()}
    _require(torch.Size(sizes.values()).numel(), 1e6, MOST_MULTIPLIES / 3)
    operands = [torch.zeros([sizes[letter] for letter in term]) for term in formula.split("->")[0].split(",")]
    return Program(lambda a, b: torch.einsum(formula, a, b), operands)


def _ending(genes: Genes) -> Callable[[torch.Tensor], torch.Tensor]:
    """What follows an op on images: an activation, and perhaps a reduction."""
    activation = ACTIVATIONS[genes("activation", list(ACTIVATIONS))]
    ends = {
        "none": lambda x: x,
        "mean": lambda x: x.mean((2, 3)),
        "pool": lambda x: F.max_pool2d(x, 2),
        "norm": lambda x: F.group_norm(x, 1),
        "softmax": lambda x: x.softmax(1),
    }
    end = ends[genes("end", ["none", "none", *ends])]
    return lambda x: end(activation(x))


def _odd_image(genes: Genes, channels: int) -> torch.Tensor:
    sides = (genes(name, (9, 13, 14, 19, 28, 35, 48, 57, 64)) for name in ("height", "width"))
    shape = (genes("batch", (1, 1, 2, 3, 8)), channels, *sides)
    _require(torch.Size(shape).numel(), 10_000, MOST_ELEMENTS / 2)
    layout = genes("layout", (torch.channels_last, torch.contiguous_format, torch.contiguous_format))
    return torch.zeros(shape).contiguous(memory_format=layout)


def _layers(genes: Genes, image: torch.Tensor, layers: Sequence[nn.Module], scale: float = 1) -> Program:
    """Convolutions with activations between them. Each has `scale` positions for one of the image."""
    positions = scale * image[:, 0].numel()
    _require(positions * sum(x.weight.numel() for x in layers), 3e6, 2 * MOST_MULTIPLIES)
    model, ending = nn.Sequential(*(x for layer in layers for x in (layer, nn.ReLU())))[:-1], _ending(genes)
    program = Program(lambda x: ending(model(x)), [image])
    program.model = model
    return program


def grouped(genes: Genes) -> Program:
    groups, width = genes("groups", (2, 3, 4, 8, 13, 26, 32)), genes("group width", (2, 4, 8, 8, 12, 16, 24))
    channels, taps = groups * width, genes("taps", (1, 3, 3, 3, 5))
    layers = [
        nn.Conv2d(channels, channels, taps, 1, taps // 2, groups=groups)
        for _ in range(genes("count", (1, 2)))
    ]
    layers = [nn.Conv2d(channels, channels, 1)] * genes("mixed") + layers
    return _layers(genes, _odd_image(genes, channels), layers)


def transposed(genes: Genes) -> Program:
    channels, filters = (genes(name, (8, 16, 24, 32, 64, 128)) for name in ("channels", "filters"))
    taps, stride = genes("taps", (2, 3, 4, 5, (3, 5))), genes("stride", (1, 2, 2, 2, 3, (2, 3)))
    layer = nn.ConvTranspose2d(
        channels, filters, taps, stride, genes("padding", (0, 1)), groups=genes("groups", (1, 1, 4))
    )
    image = _odd_image(genes, channels)
    _require(image[:, 0].numel() * filters * torch.Size(layer.stride).numel(), 0, MOST_ELEMENTS)
    return _layers(genes, image, [layer])


def dilated(genes: Genes) -> Program:
    channels, filters = (genes(name, (5, 17, 24, 40, 64, 72, 130)) for name in ("channels", "filters"))
    dilation, stride = genes("dilation", (1, 2, 3, 6)), genes("stride", (1, 1, 2))
    layer = nn.Conv2d(channels, filters, 3, stride, dilation, dilation)
    return _layers(genes, _odd_image(genes, channels), [layer], stride**-2)


def stacked(genes: Genes) -> Program:
    """3 x 3 convolutions with frozen filters, which Winograd's method can take."""
    widths = [genes(name, (16, 32, 48, 64, 96, 128, 192, 256)) for name in ("first", "second", "third")]
    layers = [nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(widths)]
    program = _layers(genes, _odd_image(genes, widths[0]), layers, 0.5)
    program.options = {"freeze": True}
    return program


def gather(genes: Genes) -> Program:
    rows, width = genes("rows", (300, 1000, 5000, 20_000)), genes("width", (7, 16, 50, 64, 128, 300))
    count = genes("count", (1000, 4096, 10_000, 30_000))
    _require(max(rows, count) * width, 100_000, MOST_ELEMENTS)
    ids, others = torch.randint(rows, (2, count))
    functions = {
        "rows": lambda x, ids, others, w: x[ids] * w[0],
        "bags": lambda x, ids, others, w: F.embedding_bag(ids.view(-1, 8), x),
        "ragged bags": lambda x, ids, others, w: F.embedding_bag(
            ids, x, torch.arange(0, count, 13), mode="sum"
        ),
        "pairs": lambda x, ids, others, w: (x[ids] * x[others]).sum(1),
        "messages": lambda x, ids, others, w: torch.zeros_like(x).index_add(0, others, x[ids]),
        "projected": lambda x, ids, others, w: (x[ids[:1000]] @ w).relu(),
        "columns": lambda x, ids, others, w: x[:, ids[:width] % width].softmax(1),
    }
    inputs = [torch.zeros(rows, width), ids, others]
    return Program(functions[genes("kind", list(functions))], inputs, [torch.zeros(width, width)])


def scan(genes: Genes) -> Program:
    shape = [genes(name, (1, 3, 17, 64, 100, 333, 1024)) for name in ("outer", "middle", "inner")]
    dim = genes("dim", (0, 1, 2))
    _require(torch.Size(shape).numel() * (shape[dim] > 3), 100_000, MOST_ELEMENTS)
    functions = {
        "sum": lambda x: x.cumsum(dim),
        "shares": lambda x: x.softmax(dim).cumsum(dim),
        "product": lambda x: (1 + x / 100).cumprod(dim) * x,
        "backwards": lambda x: x.flip(dim).cumsum(dim).flip(dim) - x,
    }
    return Program(functions[genes("kind", list(functions))], [torch.zeros(shape)])


def biased_attention(genes: Genes) -> Program:
    """Attention written out, with something done to its scores."""
    heads, length = genes("heads", (2, 4, 6, 12)), genes("length", (49, 100, 197, 256, 400))
    width, reach = genes("width", (24, 32, 64)), genes("reach", (32, 256))
    _require(heads * length * length * width, 2e6, MOST_MULTIPLIES / 2)
    distances = (torch.arange(length)[:, None] - torch.arange(length)).clamp(-reach, reach - 1) + reach
    changes = {
        "table": lambda s, q, at, table: s + table[at, 0],
        "relative": lambda s, q, at, table: s + (q @ table.T).gather(2, at.expand(heads, -1, -1)) / width,
        "capped": lambda s, q, at, table: 30 * (s / 30).tanh(),
        "decayed": lambda s, q, at, table: s - F.softplus(at * table[0, 0] / reach),
        "mixed heads": lambda s, q, at, table: torch.einsum("hij,gh->gij", s, table[:heads, :heads]),
    }
    change = changes[genes("change", list(changes))]

    def function(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        return change(q @ k.mT / width, q, *rest).softmax(-1) @ v

    operands = [torch.zeros(heads, length, width) for _ in range(3)]
    return Program(function, [*operands, distances], [torch.zeros(2 * reach, width)])


def perceptron(genes: Genes) -> Program:
    """Products of odd sizes, with norms and reductions between and after them."""
    rows = genes("rows", (37, 129, 333, 1000, 3001))
    widths = [genes(name, (5, 19, 50, 77, 200, 301, 1001)) for name in ("first", "second", "third")]
    _require(rows * widths[1] * (widths[0] + widths[2]), 3e6, MOST_MULTIPLIES)
    steps = ACTIVATIONS | {"norm": lambda x: F.layer_norm(x, x.shape[1:]), "softmax": lambda x: x.softmax(1)}
    ends = steps | {"sum": lambda x: x.sum(0), "best": lambda x: x.amax(1), "loss": lambda x: x.logsumexp(1)}
    between, end = steps[genes("between", list(steps))], ends[genes("end", list(ends))]
    weights = [torch.zeros(b, a) for a, b in itertools.pairwise(widths)]
    return Program(
        lambda x, a, b: end(F.linear(between(F.linear(x, a)), b)), [torch.zeros(rows, widths[0])], weights
    )


def backward(genes: Genes) -> Program:
    family = genes("family", (grouped, transposed, dilated, perceptron, biased_attention, normalisation))
    program = family(Genes(genes.rng, {"dtype": torch.float32, "kind": "layer"}))
    program.trains = True
    program.inputs[0].requires_grad_()
    return program


# With how many programs each family has in the corpus.
FAMILIES: dict[Callable[[Genes], Program], int] = {
    linear: 110,
    low_precision: 40,
    matmul: 45,
    convolution: 60,
    attention: 45,
    normalisation: 22,
    reduction: 22,
    pointwise: 16,
    movement: 14,
    convolution_1d: 4,
    einsum: 4,
    grouped: 16,
    transposed: 16,
    dilated: 8,
    stacked: 16,
    gather: 16,
    scan: 8,
    biased_attention: 12,
    perceptron: 12,
    backward: 12,
    integer_layers: 40,
}


def generate(family: Callable[[Genes], Program], seed: int | str) -> Iterator[Program]:
    rng = random.Random(f"{family.__name__} {seed}")
    parents: list[Genes] = []
    while len(parents) < FAMILIES[family]:
        genes = rng.choice(parents).mutated() if parents and rng.random() < MUTATED_SHARE else Genes(rng)
        try:
            program = family(genes)
        except Unsuitable:
            continue
        program.options.setdefault("freeze", genes("freeze"))
        program.graph_bytes = genes("graph bytes", GRAPH_BYTES)
        parents.append(genes)
        yield program
