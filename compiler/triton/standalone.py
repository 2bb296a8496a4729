"""The kernels of a plan as Python source that needs only torch and triton."""

from __future__ import annotations

import importlib.resources
import textwrap
from collections.abc import Sequence

from tilewright.ir.index import Idx
from tilewright.passes.plan import Launch
from tilewright.runtime.sizes import python_source
from tilewright.triton.code import INDENT
from tilewright.triton.engine import TritonEngine
from tilewright.triton.module import Module, Parameter, source_file


def kernels_source(engine: TritonEngine, launches: Sequence[Launch]) -> tuple[str, list[str]]:
    """The text, and the name of the function that starts each launch.

    A function takes a tensor for each operand of each part, and then the sizes of each part.
    """
    launchers = [engine.launcher(launch) for launch in launches]
    # Nothing here checks sizes, so those that may be large get wide indices.
    chosen = {x: x.general if x.module.symbols else x.module for x in launchers}
    modules = list(chosen.values())
    describes = any(parameter.matrix for module in modules for parameter in module.parameters)
    imports = ["import torch", *["from triton.tools.tensor_descriptor import TensorDescriptor"] * describes]
    blocks = [source_file(modules, imports).rstrip(), *map(_starter, modules), _repairs()]
    return "\n\n\n".join(blocks) + "\n", [f"launch_{chosen[x].kernel}" for x in launchers]


def _starter(module: Module) -> str:
    tensors = [f"tensor{place}" for place in range(len(module.tensor_bytes))]
    for parameter in module.parameters:
        if parameter.tensor is not None:
            tensors[parameter.tensor] = parameter.name

    def size(index: Idx) -> str:
        return python_source(index, {symbol: symbol.name for symbol in module.symbols})

    def argument(parameter: Parameter) -> str:
        if parameter.tensor is None:
            return size(parameter.size)
        if matrix := parameter.matrix:
            view = f"[{size(matrix.rows)}, {matrix.columns}], [{matrix.stride}, 1], {list(matrix.block)}"
            base = tensors[parameter.tensor] + f".view(torch.{matrix.torch_name})" * matrix.is_fp8
            return f"TensorDescriptor({base}, {view})"
        return tensors[parameter.tensor]

    arguments = [*map(argument, module.parameters), ", ".join(f"{k}={v}" for k, v in module.options.items())]
    lines = [
        f"def launch_{module.kernel}({', '.join([*tensors, *(symbol.name for symbol in module.symbols)])}):",
        f"{INDENT}{module.kernel}[({size(module.tasks)},)](",
        *(f"{INDENT * 2}{text}," for text in arguments),
        f"{INDENT})",
    ]
    return "\n".join(lines)


def _repairs() -> str:
    text = importlib.resources.files("tilewright.triton").joinpath("repairs.py").read_text()
    body = text[text.index("import numpy") :].replace("\n\n\n", "\n\n")
    body += "\nlibdevice = Libdevice()\nvars(interpreter_builder).update(builder_repairs())"
    remark = "# Only for TRITON_INTERPRET=1, which has neither bfloat16 nor libdevice."
    return f"{remark}\nif triton.knobs.runtime.interpret:\n{textwrap.indent(body, INDENT)}"
