"""Trials as JSON Lines, a JSON array or CSV: one row for each, which holds all that is known of it."""

from __future__ import annotations

import csv
import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TextIO

from tilewright.autotune.db.schema import Entry, Platform, Run, Study, digest
from tilewright.autotune.trial import State, Trial

VERSION = 1
COLUMNS: dict[str, type] = {
    **{"version": int, "source": str, "hardware": str, "schedule": dict, "seconds": float},
    **{"kernel": str, "machine": dict, "cache": dict},
    **{"state": str, "won": bool, "note": str, "threads": int, "emitter": str, "sampler": str},
    **{"sizes": dict, "choices": dict, "library": bool, "signature": str, "family": str},
    **{"id": str, "created": float, "cost": float, "run": str, "run_budget": float, "format": str},
}
# What stands for a value that a row leaves out. A failed trial has no time, and an unfinished run no budget.
DEFAULTS = {"seconds": None, "run_budget": None, "id": "", "note": "", "format": ""}
SOURCES = ("triton_source", "cpu_source")
MAX_ROW = 1 << 26  # characters
CHUNK = 1 << 16
_LIMITS = {int: 2**31, float: 1e11}  # what a column, and a date, can hold
# A spreadsheet would take a cell that starts with one of these for a formula. The last is the escape.
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "'")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_OF_STUDY = [x.name for x in dataclasses.fields(Study) if x.name != "platform"]

Row = dict[str, Any]


class ExchangeError(ValueError):
    """An export can't be read."""


def to_row(entry: Entry, run: Run | None = None) -> Row:
    fields = {**vars(entry.study), **vars(entry.study.platform), **vars(entry.trial), **vars(entry)}
    fields.update(version=VERSION, run_budget=run.budget if run else None, state=entry.trial.state.value)
    if not math.isfinite(entry.trial.seconds):
        fields["seconds"] = None
    return {name: fields[name] for name in COLUMNS}


def from_row(row: Any) -> tuple[Entry, Run | None]:
    """The trial in a row, and its run if that finished. Unknown fields are ignored."""
    if not isinstance(row, dict):
        raise ExchangeError("it is not a record")
    if isinstance(row.get("version"), int) and row["version"] > VERSION:
        raise ExchangeError(f"version {row['version']} needs a newer Tilewright")
    x = {name: _checked(name, row.get(name)) for name in COLUMNS}
    lists = x["choices"].values()
    if not all(isinstance(values, list) for values in lists):
        raise ExchangeError("choices must be lists")
    numbers = itertools.chain(x["schedule"].values(), x["sizes"].values(), *lists)
    if not all(type(number) is int for number in numbers):
        raise ExchangeError("schedules, sizes and choices must hold integers")
    if x["seconds"] == 0 or (x["won"] and x["seconds"] is None):
        raise ExchangeError("a trial that was timed must have a positive time")
    platform = Platform(x["hardware"], x["threads"], x["emitter"])
    trial = Trial(x["schedule"], State(x["state"]), x["seconds"] or math.inf, x["won"], x["note"])
    study = Study(platform, **{name: x[name] for name in _OF_STUDY})
    # A row with no id gets one from its content.
    key = x["id"].strip() or digest(study.id, x["schedule"], x["state"], x["seconds"], x["created"])
    run = Run(x["run"], x["hardware"], x["emitter"], x["run_budget"], {}, x["created"])
    return Entry(study, trial, x["run"], x["cost"], x["created"], key), run if run.budget else None


def _checked(name: str, value: Any) -> Any:
    kind = COLUMNS[name]
    if value is None and name in DEFAULTS:
        return DEFAULTS[name]
    if value is None:
        raise ExchangeError(f"it has no {name}")
    if kind is float and type(value) is int:
        value = float(value)
    if kind is int and type(value) is float and value.is_integer():  # as pandas writes some columns
        value = int(value)
    is_of_kind = type(value) is kind
    if not is_of_kind or (kind in _LIMITS and not 0 <= value < _LIMITS[kind]):
        raise ExchangeError(f"{name} can't be {value!r:.60}")
    return value


def write_jsonl(rows: Iterable[Row], file: TextIO) -> None:
    for row in rows:
        file.write(json.dumps(row, separators=(",", ":")) + "\n")


def write_csv(rows: Iterable[Row], file: TextIO, columns: Iterable[str] = COLUMNS) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, str):
            return f"'{value}" if value.startswith(_FORMULA) else value
        return "" if value is None else json.dumps(value, separators=(",", ":"))

    writer = csv.DictWriter(file, list(columns))
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)


def read_rows(file: TextIO) -> Iterator[tuple[Entry, Run | None]]:
    """The rows of a file in any of the formats, whatever its name, one at a time. Open it with `newline=""`."""
    unit, number = "line", 0

    def lines(start: str) -> Iterator[str]:
        nonlocal number
        line = start if start.endswith(("\n", "\r")) else start + file.readline(MAX_ROW)
        while line:
            if len(line) >= MAX_ROW:
                raise ExchangeError(f"a row may have up to {MAX_ROW:,} characters")
            yield line
            line, number = file.readline(MAX_ROW), number + 1

    try:
        start, number = file.readline(CHUNK).removeprefix("\ufeff"), 1  # an array may be all on one line
        while start.isspace():
            start, number = file.readline(CHUNK), number + 1
        if start.lstrip().startswith("["):
            unit, number = "row", 1
            for row in _items(start.lstrip()[1:], file):
                yield from_row(row)
                number += 1
        elif start.lstrip().startswith("{") or not start:
            yield from (from_row(json.loads(line)) for line in lines(start) if line.strip())
        else:
            yield from map(from_row, _csv_rows(lines(start), max(",;\t", key=start.count)))
    except UnicodeError:
        raise ExchangeError("this is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise ExchangeError(f"{unit} {number}: not valid JSON ({error.msg})") from None
    except (ValueError, csv.Error, RecursionError, OverflowError) as error:
        raise ExchangeError(f"{unit} {number}: {error}") from None


def _items(text: str, file: TextIO) -> Iterator[Any]:
    """The items of a JSON array whose bracket has been read: first from `text`, and then from the file."""
    decoder, at = json.JSONDecoder(), 0
    while not text.startswith("]", at := _BETWEEN_ITEMS.match(text, at).end()):  # type: ignore[union-attr]
        try:
            item, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError:
            pending = len(text) - at
            if pending >= MAX_ROW or not (more := file.read(max(CHUNK, pending))):
                raise
            text, at = text[at:] + more, 0
        else:
            yield item
    if text[at + 1 :].strip() or any(line.strip() for line in file):
        raise ExchangeError("more text follows the array")


def _csv_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (cells for cells in reader if "".join(cells).strip())
    names = [name.strip().lower() for name in next(rows, [])]
    if missing := [name for name in COLUMNS if name not in names and name not in ("id", "format")]:
        raise ExchangeError(f"this is not an export: its header has no {missing[0]!r}")
    for cells in rows:
        if len(cells) < len(names):
            raise ExchangeError(f"it has {len(cells)} of {len(names)} cells")
        yield _parsed(dict(zip(names, cells, strict=False)))


def _parsed(cells: Mapping[str, str]) -> Row:
    row: Row = {}
    for name, kind in COLUMNS.items():
        text = cells.get(name, "").replace("\r\n", "\n")
        if kind is str:
            row[name] = text.removeprefix("'")
        elif text.strip():
            try:
                row[name] = json.loads(text.lower() if kind is bool else text)
            except json.JSONDecodeError:
                raise ExchangeError(f"{name} can't be {text!r:.60}") from None
    return row
