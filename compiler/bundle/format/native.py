"""The quick way into a bundle: machine code, and plans that need no pass to run.

This form follows the compiler's own classes, so only the Tilewright that wrote it reads it. Any other
rebuilds from the stable form.
"""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

import tilewright.cpu
import tilewright.ir
import tilewright.passes
import tilewright.runtime
from tilewright.cpu.launch_table import LaunchTable
from tilewright.cpu.threads import Team, driver_source
from tilewright.ir.dtypes import DType
from tilewright.ir.index import Polynomial, Symbol
from tilewright.ir.program import Kernel, Origin
from tilewright.ir.tile import TileProgram
from tilewright.jit.link import Object, compile_object, link, torch_symbol
from tilewright.jit.target import CpuTarget
from tilewright.passes.plan.plan import Launch, Plan
from tilewright.support.digest import digest_of

if TYPE_CHECKING:
    from tilewright.cpu.engine import CpuEngine

_MAKERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "dtype": DType.__getitem__,
}


@cache
def source_digest() -> str:
    """A hash of all the source that the stored form depends on."""
    return digest_of(
        sys.modules[__name__], tilewright.ir, tilewright.passes, tilewright.cpu, tilewright.runtime
    )


class NativeWriter:
    """Collects one target's files. Its plans share their objects."""

    def __init__(self, engine: CpuEngine, folder: str) -> None:
        self.engine, self.folder = engine, folder
        self.files: dict[str, bytes] = {}
        self.objects: dict[Object, int] = {}
        self._add(compile_object(driver_source(engine.target), engine.target))

    def _add(self, compiled: Object) -> int:
        number = self.objects.setdefault(compiled, len(self.objects))
        self.files[f"{self.folder}/{number}.o"] = compiled.code
        return number

    def add_plans(self, plans: Sequence[Plan]) -> list[str]:
        """Stores the plans with their machine code, and returns the names of their files."""
        if self.engine.runs_here:  # it compiles in parallel
            self.engine.load_ahead(part.program for plan in plans for x in plan.launches for part in x.parts)
        names = {key: self._add_plan(plan) for key, plan in {id(x): x for x in plans}.items()}
        return [names[id(plan)] for plan in plans]

    def _add_plan(self, plan: Plan) -> str:
        def strip(item: Any) -> Any:
            """The item with only what the runtime reads. A program is named after its object."""
            if isinstance(item, TileProgram):
                return dataclasses.replace(item, name=str(self._add(self.engine.compile(item))), body=())
            if isinstance(item, Plan):
                return dataclasses.replace(item, reasons={}, schedules={}, decisions=())
            return None if isinstance(item, Kernel | Origin) else item

        text = _encode(plan, strip).encode()
        name = f"{self.folder}/plan-{hashlib.sha256(text).hexdigest()[:12]}.json"
        self.files[name] = text
        return name

    def entry(self) -> dict[str, Any]:
        """The manifest's record of this target's code."""
        return {
            "compiler": source_digest(),
            "cpu": dataclasses.asdict(self.engine.target),
            "folder": self.folder,
            "objects": [[compiled.exports, compiled.imports] for compiled in self.objects],
        }


def why_unusable(entry: Mapping[str, Any]) -> str | None:
    """The reason why a manifest entry's machine code can't run here, or None."""
    if entry.get("compiler") != source_digest():
        return "another release of Tilewright built it"
    if not CpuTarget(**entry["cpu"]).runs_here:
        return "this CPU lacks instructions that it was built for"
    if not all(torch_symbol(name) for _, imports in entry["objects"] for name in imports):
        return "this torch lacks functions that it calls"
    return None


class NativeEngine:
    """The part of an engine that runs stored plans. An object is linked when it is first needed."""

    joins_launches = True
    checks_spills = False
    device = torch.device("cpu")

    def __init__(self, entry: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        self._files = files
        self._objects = [
            Object(files[f"{entry['folder']}/{number}.o"], tuple(exports), tuple(imports))
            for number, (exports, imports) in enumerate(entry["objects"])
        ]
        self._team = Team(self._objects[0])
        self._libraries: dict[int, Any] = {}

    def plan(self, name: str) -> Plan:
        return _decode(self._files[name])

    def load(
        self, launches: Sequence[Launch], external: Sequence[str], symbols: Sequence[Symbol]
    ) -> LaunchTable:
        return LaunchTable(launches, external, symbols, self._address_of, self._team)

    def _address_of(self, program: TileProgram) -> int:
        number = int(program.name)
        if number not in self._libraries:
            self._libraries[number] = link(self._objects[number])
        return self._libraries[number][self._objects[number].exports[0]]


def _encode(root: Any, strip: Callable[[Any], Any]) -> str:
    """A table in which each row is a plain value, or a maker and the numbers of earlier rows."""
    rows: list[Any] = []
    makers: dict[str, int] = {}
    by_content: dict[str, int] = {}
    by_identity: dict[int, tuple[Any, int]] = {}

    def row_of(item: Any) -> Any:
        if item is None or isinstance(item, bool | int | float | str):
            return item
        parts: Any = item
        if isinstance(item, DType):
            maker, parts = "dtype", [item.name]
        elif isinstance(item, Mapping):
            maker, parts = "dict", [part for pair in item.items() for part in pair]
        elif dataclasses.is_dataclass(item):
            maker = f"{type(item).__module__}:{type(item).__name__}"
            parts = [getattr(item, field.name) for field in dataclasses.fields(item)]
        else:
            maker = type(item).__name__
            assert maker in _MAKERS, f"a plan can't hold a {maker}"
        return [makers.setdefault(maker, len(makers)), *map(number_of, parts)]

    def number_of(item: Any) -> int:
        if id(item) not in by_identity:
            row = row_of(strip(item))
            if (number := by_content.setdefault(repr(row), len(rows))) == len(rows):
                rows.append(row)
            by_identity[id(item)] = item, number
        return by_identity[id(item)][1]

    number_of(root)
    return json.dumps({"makers": list(makers), "rows": rows}, separators=(",", ":"))


def _decode(text: bytes) -> Any:
    data = json.loads(text)
    makers = [_MAKERS.get(name) or _record_class(name) for name in data["makers"]]
    values: list[Any] = []
    for row in data["rows"]:
        value = makers[row[0]](*map(values.__getitem__, row[1:])) if type(row) is list else row
        # The runtime writes these numbers into the Python source of its sizes.
        if type(value) is Polynomial and any(type(factor) is not int for _, factor in value.terms):
            raise ValueError("a factor of a size is not an integer")
        values.append(value)
    return values[-1]


def _record_class(name: str) -> Any:
    module, _, attribute = name.partition(":")
    is_ours = module.startswith(("tilewright.ir.", "tilewright.passes."))
    found = getattr(importlib.import_module(module), attribute, None) if is_ours else None
    if not (isinstance(found, type) and dataclasses.is_dataclass(found) and found.__module__ == module):
        raise ValueError(f"{name} is not a record of a plan")
    return found
