"""The source file of one launch: its helpers, its parts, and the kernel that picks a part by program id."""

from __future__ import annotations

import dataclasses
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.ir.dtypes import DType
from tilewright.ir.index import Idx, product
from tilewright.ir.tile import TileProgram
from tilewright.triton.code import INDENT, Names
from tilewright.triton.emitter import TASK, Function, Parameter, emit
from tilewright.triton.expressions import STATUS
from tilewright.triton.helpers import HELPERS

# CUDA takes 32,764 bytes of parameters, and Triton adds a few of its own.
MAX_PARAMETERS = 4000

_WIDTH = 110
_STATUS = Parameter(STATUS, DType.i32, is_pointer=True)


@dataclass(frozen=True)
class Module:
    """The kernel's parameters are those of each part in `order`, then the starts, then the status word."""

    source: str
    kernel: str
    parameters: tuple[Parameter, ...]
    order: tuple[int, ...]  # the programs, as their tasks follow each other
    passed_starts: tuple[int, ...]  # the places in `order` whose first task is known only at run time
    can_fault: bool


@dataclass(frozen=True)
class _Part:
    name: str
    function: Function
    arguments: tuple[Parameter, ...]
    start: str


def task_count(program: TileProgram) -> Idx:
    return product(axis.extent for axis in program.grid)


def emit_module(name: str, programs: Sequence[TileProgram], comment: str, *, tf32: bool) -> Module:
    names = Names([*HELPERS, TASK, STATUS])
    kernel = names.claim(name)
    if len(programs) > 1:
        return _emit_parts(kernel, programs, comment, names, tf32)
    function = emit(programs[0], is_part=False, tf32=tf32, taken=names.taken)
    parameters = function.parameters + (_STATUS,) * function.can_fault
    source = _file(comment, [function], [_definition(kernel, parameters, function.lines)])
    return Module(source, kernel, parameters, (0,), (), function.can_fault)


def _emit_parts(
    kernel: str, programs: Sequence[TileProgram], comment: str, names: Names, tf32: bool
) -> Module:
    groups: dict[TileProgram, list[int]] = {}
    for number, program in enumerate(programs):
        groups.setdefault(dataclasses.replace(program, name=""), []).append(number)
    order = tuple(itertools.chain.from_iterable(groups.values()))
    labels = [names.claim(f"{programs[numbers[0]].name}_part") for numbers in groups.values()]
    functions = [emit(program, is_part=True, tf32=tf32, taken=names.taken) for program in groups]

    parts: list[_Part] = []
    starts: dict[int, Parameter] = {}
    start: Idx = 0
    for label, function, numbers in zip(labels, functions, groups.values(), strict=True):
        for number in numbers:
            arguments = [
                dataclasses.replace(p, name=names.claim(f"{p.name}_{number}")) for p in function.parameters
            ]
            first = str(start) if isinstance(start, int) else names.claim(f"start_{number}")
            if not isinstance(start, int):
                starts[len(parts)] = Parameter(first, DType.i32, is_pointer=False, hint=1)
            parts.append(_Part(label, function, tuple(arguments), first))
            start += task_count(programs[number])

    can_fault = any(function.can_fault for function in functions)
    parameters = (*(p for part in parts for p in part.arguments), *starts.values(), *(_STATUS,) * can_fault)
    if len(parameters) > MAX_PARAMETERS:
        raise ValueError(f"{kernel} has {len(parameters)} parameters; one launch takes {MAX_PARAMETERS}")
    definitions = [
        _definition(label, (*function.parameters, TASK, *(STATUS,) * function.can_fault), function.lines)
        for label, function in zip(labels, functions, strict=True)
    ]
    body = [f"{TASK} = tl.program_id(0)", *_dispatch(parts, names)]
    definitions.append(_definition(kernel, parameters, [INDENT + line for line in body]))
    return Module(_file(comment, functions, definitions), kernel, parameters, order, tuple(starts), can_fault)


def _dispatch(parts: Sequence[_Part], names: Names) -> Iterator[str]:
    """A binary search for the task's part. Triton inlines every call, so equal parts share a single one."""
    changes = [place for place in range(1, len(parts)) if parts[place].name != parts[place - 1].name]
    if changes:
        middle = changes[len(changes) // 2]
        yield from _branch(parts[middle], _dispatch(parts[:middle], names), _dispatch(parts[middle:], names))
        return
    part = parts[0]
    arguments = _arguments(part)
    if len(parts) > 1:
        arguments = [names.claim(p.name) for p in part.function.parameters] + [names.claim("part_task")]
        yield from _select(parts, ", ".join(arguments))
    yield f"{part.name}({', '.join(arguments + [STATUS] * part.function.can_fault)})"


def _select(parts: Sequence[_Part], targets: str) -> Iterator[str]:
    if len(parts) == 1:
        yield f"{targets} = {', '.join(_arguments(parts[0]))}"
    else:
        middle = len(parts) // 2
        yield from _branch(parts[middle], _select(parts[:middle], targets), _select(parts[middle:], targets))


def _arguments(part: _Part) -> list[str]:
    return [*(p.name for p in part.arguments), TASK if part.start == "0" else f"{TASK} - {part.start}"]


def _branch(part: _Part, before: Iterator[str], after: Iterator[str]) -> Iterator[str]:
    yield f"if {TASK} < {part.start}:"
    yield from (INDENT + line for line in before)
    yield "else:"
    yield from (INDENT + line for line in after)


def _definition(name: str, parameters: Sequence[Parameter | str], lines: Sequence[str]) -> str:
    listed = ", ".join(map(str, parameters))
    if len(f"def {name}({listed}):") > _WIDTH:
        wrapped = textwrap.wrap(listed.replace(": ", ":"), _WIDTH - 20, break_long_words=False)
        listed = "".join(f"\n{INDENT}{line.replace(':', ': ')}" for line in wrapped) + "\n"
    return "\n".join([f"def {name}({listed}):", *lines])


def _file(comment: str, functions: Sequence[Function], definitions: Sequence[str]) -> str:
    used = frozenset().union(*(function.helpers for function in functions))
    helpers = [text.strip() for name, text in HELPERS.items() if name in used]
    imports = ["import triton", "import triton.language as tl"]
    if any("libdevice." in text for text in definitions):
        imports.append("from triton.language.extra import libdevice")
    # The comment stays clear of the first two lines, where Python looks for the name of an encoding.
    remarks = "".join(f"# {_printable(line)}".rstrip() + "\n" for line in comment.splitlines())
    blocks = [f"@triton.jit\n{text}" for text in (*helpers, *definitions)]
    return "\n\n\n".join(["\n".join(imports), *blocks[:-1], remarks + blocks[-1]]) + "\n"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
