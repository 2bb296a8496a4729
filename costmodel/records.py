"""Timings of schedules, and the compressed JSON Lines files that hold them."""

from __future__ import annotations

import dataclasses
import gzip
import io
import json
import lzma
import math
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.ir.program import Kernel
from tilewright.passes.analysis.work import bytes_moved
from tilewright.passes.kernel.canonicalise import KernelCall
from tilewright.passes.schedule.space import Schedule
from tilewright.passes.target.machine import Machine

VERSION = 1
DECISIONS = "decisions"  # in the tuning database, the family of the studies of subprograms
SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.xz")
_CODECS: dict[str, Any] = {".gz": gzip, ".xz": lzma}


class RecordError(ValueError):
    """A file does not hold records that this release can read."""


@dataclass(frozen=True)
class CacheState:
    """What a kernel meets in its model: between two uses of a weight, all the graph's data passes by."""

    weights: tuple[str, ...] = ()  # the kernel's tensors that the graph does not compute
    graph_bytes: int = 0


HOT = CacheState()


def cache_states(calls: Sequence[KernelCall], fresh: Iterable[str] = ()) -> dict[Kernel, CacheState]:
    """The cache state of each distinct kernel among the calls of one graph. `fresh` inputs were just computed."""
    computed = {*fresh, *(x.operands[tensor].memory.name for x in calls for tensor in x.kernel.writes)}
    examples = {call.kernel: call for call in calls}
    sizes = {kernel: bytes_moved(kernel) for kernel in examples}
    graph_bytes = sum(sizes[call.kernel] for call in calls)
    return {
        kernel: CacheState(
            tuple(t.name for t in kernel.reads if example.operands[t].memory.name not in computed),
            graph_bytes,
        )
        for kernel, example in examples.items()
    }


@dataclass(frozen=True)
class Record:
    """The measured time of one schedule of one kernel."""

    kernel: str  # as `to_text` prints it, with symbols at their hints
    schedule: Schedule
    machine: Machine  # has the thread count
    hardware: str  # the device's name, for people and to tell apart machines with equal features
    seconds: float  # infinite for a schedule that failed
    cache: CacheState = HOT
    source: str = ""  # the model or the family of programs that the kernel comes from
    emitter: str = ""  # of the code that was timed, if known; times under two emitters are not compared

    def to_json(self) -> dict[str, Any]:
        seconds = self.seconds if math.isfinite(self.seconds) else None
        return {"version": VERSION, **dataclasses.asdict(self), "seconds": seconds}

    @staticmethod
    def from_json(fields: Any) -> Record:
        """The record with these fields. Fields that this release does not know are ignored."""
        try:
            if not isinstance(fields["version"], int | float):
                raise RecordError(f"version must be a number, not {fields['version']!r}")
            if fields["version"] > VERSION:
                raise RecordError(f"version {fields['version']} needs a newer Tilewright")
            known = {field.name for field in dataclasses.fields(Machine)}
            cache = fields.get("cache", {})
            record = Record(
                kernel=str(fields["kernel"]),
                schedule={key: int(value) for key, value in fields["schedule"].items()},
                machine=Machine(**{key: value for key, value in fields["machine"].items() if key in known}),
                hardware=str(fields["hardware"]),
                seconds=math.inf if fields["seconds"] is None else float(fields["seconds"]),
                cache=CacheState(tuple(cache.get("weights", ())), int(cache.get("graph_bytes", 0))),
                source=str(fields.get("source", "")),
                emitter=str(fields.get("emitter", "")),
            )
        except KeyError as error:
            raise RecordError(f"the record has no field {error}") from None
        except (TypeError, AttributeError, OverflowError) as error:
            raise RecordError(f"not a record: {error}") from None
        if not record.seconds > 0:
            raise RecordError(f"seconds must be positive, not {record.seconds}")
        for name in ("threads", "vector_bytes", "registers", "l1_bytes", "l2_bytes"):
            if not isinstance(size := getattr(record.machine, name), int) or size < 1:
                raise RecordError(f"the machine's {name} must be a positive integer, not {size!r}")
        return record


def record_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.name.endswith(SUFFIXES))


def read_records(path: Path) -> Iterator[Record]:
    """The records in one file, which is compressed or not as its name says."""
    codec, number = _CODECS.get(path.suffix, io), 0
    with codec.open(path, "rt", encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(file, 1):  # noqa: B007
                if line.strip() and not _is_of_decisions(fields := json.loads(line)):
                    yield Record.from_json(fields)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON ({error.msg}); each line must hold one record"
            raise RecordError(f"{path}, line {number}: {cause}") from None
        except (ValueError, EOFError, lzma.LZMAError, gzip.BadGzipFile, zlib.error) as error:
            raise RecordError(f"{path}, line {max(number, 1)}: {error}") from None


def _is_of_decisions(fields: Any) -> bool:
    """Whether a row of a database's export is the time of a subprogram, which no kernel's model can learn from."""
    return isinstance(fields, dict) and fields.get("family") == DECISIONS


def write_records(path: Path, records: Iterable[Record]) -> None:
    lines = (json.dumps(record.to_json(), separators=(",", ":")) + "\n" for record in records)
    content = "".join(lines).encode()
    replace_file(path, _CODECS[path.suffix].compress(content) if path.suffix in _CODECS else content)


def replace_file(path: Path, content: bytes) -> None:
    """Writes a file atomically: a reader sees the old content or the new, even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with (Path(folder) / "partial").open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
