"""A whole model as one Python module that needs only torch and triton.

Text from the model enters it only as the `repr` of a string, or reduced to an identifier.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import json
import keyword
import math
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.bundle.format.constants import encode_constant
from tilewright.bundle.signature import Signature
from tilewright.bundle.strides import LARGEST_STRIDE, takes_strides
from tilewright.ir.expr import Tensor
from tilewright.ir.index import Idx, Symbol
from tilewright.options import OptionError
from tilewright.passes.plan.plan import ATTENTION_ALIGNMENT, Launch, Plan
from tilewright.runtime.sizes import python_source
from tilewright.runtime.wrapper_codegen import Writer, aligned, laid_out, view
from tilewright.support.pytrees import Structure
from tilewright.triton.engine import TritonEngine
from tilewright.triton.standalone import kernels_source

_RESERVED = re.compile(
    r"[sv]\d+|launch_.*|torch|math|operator|min|max|isinstance|float|complex|inputs|sizes|device|results"
    r"|run|view|laid_out|expect|constants|empty_strided"
)
_IMPORTS = {name: f"import {name}" for name in ("functools", "json", "math", "operator", "runpy", "warnings")}
_IMPORTS["Path"] = "from pathlib import Path"


def standalone_module(
    plan: Plan,
    engine: TritonEngine,
    signature: Signature,
    constants: Sequence[Any],
    weights: str,
    repairs: str,
) -> str:
    """The module's text. `constants` are the entries of a manifest; `weights` and `repairs` name files beside it."""
    kernels, starters = kernels_source(engine, plan)
    has_weights = bool(weight_names(constants))
    lines = ["@functools.cache", "def constants(device):"]
    lines += [f"    weight = read_weights(Path(__file__).with_name({weights!r}), device)"] * has_weights
    lines += ["    return [", *(f"        {_constant(x)}," for x in constants), "    ]"]
    helpers: Any = (view, laid_out, expect, *[read_weights] * has_weights)
    blocks = [
        f"from torch import empty_strided\n{kernels.rstrip()}",
        *map(_without_annotations, helpers),
        "\n".join(lines),
        ast.unparse(ast.parse(_HostWriter(plan, engine, starters).text())),
        _forward(signature, plan),
        "if triton.knobs.runtime.interpret:  # only TRITON_INTERPRET=1 needs this file\n"
        f"    runpy.run_path(str(Path(__file__).with_name({repairs!r})))['repair_interpreter'](globals())",
    ]
    body = "\n\n\n".join(blocks)
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    imports = "\n".join(line for name, line in _IMPORTS.items() if name in used)
    target = engine.machine.gpu_target
    summary = f"Written by Tilewright for {target}. Call `forward` with tensors on the GPU."
    return f'"""{summary}"""\n\n{imports}\n\n{body}\n'


def weight_names(constants: Sequence[Any]) -> list[str]:
    return [x["weight"] for x in constants if isinstance(x, dict) and "weight" in x]


def expect(name: str, x: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: Any = None) -> Any:
    if not isinstance(x, torch.Tensor) or x.dtype != dtype or x.shape != shape:
        found = f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__
        raise ValueError(f"{name}: expected {dtype}{list(shape)}, but got {found}")
    if strides is None:  # the kernels take them as arguments
        return laid_out(x, dtype, shape, x.stride())
    dense = laid_out(x, dtype, shape, strides)
    dense = dense.clone() if dense.data_ptr() % 16 else dense
    if dense is not x:
        wanted = f"the kernels need the strides {strides} and 16-byte alignment"
        warnings.warn(f"{name} is copied: {wanted}. With --strided {name} they take any", stacklevel=4)
    return dense


def read_weights(path: Path, device: torch.device) -> Any:
    memory = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    start = 8 + int(memory[:8].view(torch.int64))
    header = json.loads(bytes(memory[8:start].tolist()))

    @functools.cache
    def flat(name: str) -> torch.Tensor:
        first, end = header[name]["data_offsets"]
        return memory[start + first : start + end].to(device, copy=True)

    return lambda name, dtype, shape, strides: flat(name).view(dtype).as_strided(shape, strides)


def _without_annotations(function: Callable[..., Any]) -> str:
    tree = ast.parse(inspect.getsource(function))
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return ast.unparse(tree)


def _constant(data: Any) -> str:
    match data:
        case {"weight": name, "dtype": dtype, "shape": shape, "strides": strides}:
            return f"weight({name!r}, torch.{dtype}, {shape}, {strides})"
        case {"float": text}:
            return text if math.isfinite(float(text)) else f"float({text!r})"
        case {"complex": text}:
            return f"complex({text!r})"
        case {"torch": name}:
            return f"torch.{name}"
        case {"device": _}:
            return "device"
        case {"tuple": items}:
            return f"({''.join(f'{_constant(item)}, ' for item in items)})"
        case {"function": name}:
            return name
        case {"body": _}:
            raise OptionError("Triton source can't hold the model's branches or loops; a bundle can")
    return repr(data)


def _claim_identifier(name: str, taken: set[str]) -> str:
    word = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    if _RESERVED.fullmatch(word) or keyword.iskeyword(word):
        word = f"_{word}"
    while not word or word in taken:
        word += "_"
    taken.add(word)
    return word


class _HostWriter(Writer):
    """The runtime's function, with source text where that has objects."""

    def __init__(self, plan: Plan, engine: TritonEngine, starters: Sequence[str]) -> None:
        on_gpu = copy.copy(engine)
        on_gpu.device = torch.device("cuda")
        super().__init__(plan, on_gpu, (), engine.load, None)
        self.starters = iter(starters)
        self.identifiers: set[str] = set()

    def text(self) -> str:
        return self._source(owns_inputs=False).replace("def run(inputs):", "def run(inputs, device):", 1)

    def _global(self, value: Any) -> str:
        if value is aligned:
            return f"(lambda x: x.clone() if x.data_ptr() % {ATTENTION_ALIGNMENT} else x)"
        if isinstance(value, torch._ops.OpOverload):
            return f"torch.ops.{value}"
        return _constant(encode_constant(value))

    def _declare(self, name: str) -> str:
        self.variables[name] = _claim_identifier(name, self.identifiers)
        return self.variables[name]

    def _launch(self, launches: list[Launch], position: int, later: set[str], loops: bool) -> None:
        (launch,) = launches
        arguments = []
        for operand in (operand for part in launch.parts for operand in part.operands):
            name = operand.memory.name
            variable = self.variables.get(name) or self._allocate(self.owners.get(name, operand.memory))
            rest = self._sizes([operand.memory.span - operand.start])  # all of it, for `restore_value`
            sliced = f"view({variable}, {rest}, (1,), {operand.start})"
            arguments.append(sliced if operand.start else variable)
        arguments += (self.symbols[size] for part in launch.parts for size in part.sizes)
        self.lines.append(f"{next(self.starters)}({', '.join(arguments)})")


def _forward(signature: Signature, plan: Plan) -> str:
    """Checks the inputs, runs the graph, and builds the result. A record becomes a dict."""
    taken: set[str] = set()
    names = [_claim_identifier(x.name, taken) for x in signature.inputs]
    pairs = list(zip(signature.inputs, names, strict=True))
    symbols = {symbol: f"s{number}" for number, symbol in enumerate(signature.symbols.values())}

    def sizes(indices: Sequence[Idx]) -> str:
        return f"({', '.join(python_source(index, symbols) for index in indices)}{',' * (len(indices) == 1)})"

    sources: dict[Symbol, str] = {}
    for x, name in sorted(pairs, key=lambda pair: pair[0].fill is not None):
        for dim, size in enumerate(x.shape):
            if isinstance(size, Symbol):
                sources.setdefault(size, f"{name}.shape[{dim}]" if x.dtype else name)
    lines = [f"{symbols[symbol]} = {source}" for symbol, source in sources.items()]
    tests = [
        f"{symbols[x]} {sign} {end}"
        for x in symbols
        for sign, end in ((">=", x.low), ("<=", x.high))
        if end is not None
    ]
    tests += [
        " or ".join(f"{python_source(i, symbols)} {sign} 0" for i, sign in c) for c in signature.conditions
    ]
    for test in tests:
        wanted = re.sub(r"s(\d+)", lambda found: list(symbols)[int(found[1])].name, test)
        lines += [f"if not ({test}):", f"    raise ValueError({f'expected {wanted}'!r})"]
    devices = (f"{name}.device" for x, name in pairs if x.dtype and x.fill is None)
    lines.append("device = " + next(devices, "torch.device('cuda')"))
    for x, name in pairs:
        if x.fill is not None:
            default = f"torch.full({sizes(x.shape)}, {x.fill}, dtype={x.dtype}, device=device)"
            lines += [f"if {name} is None:", f"    {name} = {default}"]
    checked = []
    for (x, name), declared in zip(pairs, plan.inputs, strict=False):
        is_strided = isinstance(declared, Tensor) and takes_strides(declared)
        layout = sizes(x.shape) if is_strided else f"{sizes(x.shape)}, {sizes(x.strides)}"
        checked.append(f"expect({x.name!r}, {name}, {x.dtype}, {layout})" if x.dtype else name)
        if is_strided:
            lines += [
                f"if isinstance({name}, torch.Tensor) and max({name}.stride(), default=0) > {LARGEST_STRIDE}:",
                f"    raise ValueError({f'{x.name}: a stride must be below 2**31'!r})",
            ]
    lines += [
        "inputs = [",
        *(f"    {text}," for text in checked),
        "]",
        "with torch.cuda.device(device if device.type == 'cuda' else -1):",
        "    results = run(inputs + constants(device), device)",
    ]
    for number, (x, name) in enumerate(pairs):
        lines += [f"if inputs[{number}] is not {name}:", f"    {name}.copy_(inputs[{number}])"] * x.is_written
    last_required = max((number for number, (x, _) in enumerate(pairs) if x.fill is None), default=-1)
    parameters = ", ".join(name + "=None" * (number > last_required) for number, name in enumerate(names))
    header = f"@torch.no_grad()\ndef forward({parameters}):"
    return "\n    ".join([header, *lines, f"return {_result(signature.result)}"])


def _result(structure: Structure) -> str:
    if "leaf" in structure:
        return f"results[{structure['leaf']}]"
    if "value" in structure:
        return repr(structure["value"])
    if structure["kind"] in ("dict", "record"):
        return "{" + ", ".join(f"{key!r}: {_result(part)}" for key, part in structure["items"]) + "}"
    items = "".join(f"{_result(part)}, " for _, part in structure["items"])
    return f"[{items}]" if structure["kind"] == "list" else f"({items})"
