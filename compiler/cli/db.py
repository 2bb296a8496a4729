"""`tilewright db`."""

from __future__ import annotations

import enum
import io
import itertools
import math
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli.common import JsonFlag, Result, WrongUse, flag, guarded, table, warn
from tilewright.cli.progress import stage
from tilewright.support.files import write_file
from tilewright.support.units import duration

if TYPE_CHECKING:
    from tilewright.autotune.db.database import Database
    from tilewright.autotune.db.schema import Entry, Run, Study

DAY = 24 * 3600
BATCH = 500  # trials that an import holds in memory
PROGRESS_EVERY = 10_000  # trials
MOST_COPIED = 300  # trials that an import copies for optuna-dashboard unasked; Optuna stores tens a second

StorageOption = Annotated[
    str | None,
    flag("A SQLite file, sqlite:///FILE or postgresql://...  [default: tuning.db in the cache]", "FILE|URL"),
]
HardwareOption = Annotated[str, flag("Only hardware whose name has this text.", "TEXT")]

command = typer.Typer(
    no_args_is_help=True,
    help="""List, export, import and prune the tuning database.

    \b
    Examples:
      tilewright db list
      tilewright db export trials.jsonl
      tilewright db import trials.jsonl --storage postgresql://user@host/tuning
      tilewright db prune --older-than 90
    """,
)


class Format(enum.StrEnum):
    jsonl = "jsonl"
    csv = "csv"


def open_database(storage: str | None, write: bool = False) -> closing[Database]:
    """Opens a database. The default one may be yet to be made, but one that is named for reading must exist."""
    from tilewright.autotune.db.database import Database
    from tilewright.tuning.location import default_storage

    database = Database(storage or default_storage(), write)
    if storage and database.storage.is_missing:
        raise ValueError(f"there is no database at {database.storage.name}")
    if not write:
        database.storage.check()
    return closing(database)


def _by_study(database: Database, hardware: str) -> list[list[Entry]]:
    studies: dict[str, list[Entry]] = {}
    for entry in database.entries():
        if hardware.lower() in entry.study.platform.hardware.lower():
            studies.setdefault(entry.study.id, []).append(entry)
    return list(studies.values())


def _best(entries: list[Entry]) -> Entry | None:
    return min((x for x in entries if x.trial.won), key=lambda x: x.trial.seconds, default=None)


@command.command("list")
@guarded
def list_studies(
    storage: StorageOption = None, hardware: HardwareOption = "", as_json: JsonFlag = False
) -> Result:
    """Show each study: one sampler's trials of one kernel on one kind of hardware.

    \b
    Examples:
      tilewright db list
      tilewright db list --hardware EPYC --json
    """
    from tilewright.tuning.fingerprint import is_current

    def summary(entries: list[Entry]) -> dict[str, Any]:
        study, best = entries[0].study, _best(entries)
        first = next((x for x in entries if x.trial.won), None)
        return {
            **{"id": study.id, "title": study.title, **vars(study.platform), "sampler": study.sampler},
            "format": study.format,
            "dtypes": sorted(set(re.findall(r"^(?:extern|def) \w+: (\w+)\[", study.kernel, re.MULTILINE))),
            "current": is_current(study.platform.emitter),
            "trials": len(entries),
            "failed": sum(math.isinf(entry.trial.seconds) for entry in entries),
            "first_seconds": first and first.trial.seconds,
            "seconds": best and best.trial.seconds,
            "schedule": best and best.trial.schedule,
        }

    def row(x: dict[str, Any]) -> list[object]:
        times = [duration(x[name]) if x[name] else "" for name in ("first_seconds", "seconds")]
        age = "current" if x["current"] else "older"
        where = [x["hardware"], x["threads"], age]
        return [x["title"], " ".join(x["dtypes"]), *where, x["sampler"], x["trials"], x["failed"], *times]

    with open_database(storage) as database:
        name, studies = database.storage.name, list(map(summary, _by_study(database, hardware)))
    headings = ["kernel", "dtypes", "hardware", ">threads", "emitter", "sampler"]
    headings += [">trials", ">failed", ">first", ">best"]
    trials = sum(x["trials"] for x in studies)
    return Result(
        {"storage": name, "trials": trials, "studies": studies},
        *([table(headings, map(row, studies))] if studies else []),
        f"{trials} trials in {len(studies)} studies, in {name}",
    )


@command.command("export")
@guarded
def export(
    file: Annotated[Path | None, typer.Argument(help="Where to write.  [default: stdout]")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The same as FILE.")] = None,
    form: Annotated[
        Format | None, typer.Option("--format", help="[default: by the suffix, or jsonl]")
    ] = None,
    best: Annotated[bool, typer.Option("--best", help="Only the winner of each study.")] = False,
    sources: Annotated[
        bool, typer.Option("--sources", help="Only the winners, each with its Triton and its CPU source.")
    ] = False,
    hardware: HardwareOption = "",
    storage: StorageOption = None,
    as_json: JsonFlag = False,
) -> Result | None:
    """Write the trials as JSON Lines or CSV.

    \b
    Examples:
      tilewright db export trials.jsonl
      tilewright db export kernels.csv --sources
    """
    from tilewright.autotune.db import export

    path = None if str(file or output) == "-" else file or output
    with open_database(storage) as database:
        if path and path.exists() and path.resolve() == Path(database.storage.name).resolve():
            raise WrongUse(f"{path} is the database itself")
        studies, runs = _by_study(database, hardware), {run.id: run for run in database.runs()}
    entries = [*filter(None, map(_best, studies))] if best or sources else [x for own in studies for x in own]
    rows = [export.to_row(entry, runs.get(entry.run)) for entry in entries]
    if sources:
        from tilewright.sweep.export_sources import paired_sources

        with stage(f"Generating the source of {len(rows)} kernels"):
            rows = [row | paired_sources(entry) for row, entry in zip(rows, entries, strict=True)]
    if as_json and not path:
        return Result(rows)
    text = io.StringIO(newline="")
    if form is Format.csv or (not form and path and path.suffix.lower() == ".csv"):
        export.write_csv(rows, text, [*export.COLUMNS, *(export.SOURCES if sources else ())])
    else:
        export.write_jsonl(rows, text)
    if not path:
        sys.stdout.write(text.getvalue())
        return None
    write_file(path, text.getvalue())
    return Result({"file": str(path), "trials": len(rows)}, f"wrote {len(rows)} trials to {path}")


@command.command("import")
@guarded
def import_files(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Exports, as JSON Lines, JSON or CSV.")
    ],
    dashboard: Annotated[
        bool | None,
        flag(f"Copy them for optuna-dashboard, which is slow.  [default: up to {MOST_COPIED} trials]"),
    ] = None,
    storage: StorageOption = None,
    as_json: JsonFlag = False,
) -> Result:
    """Add exported trials. Those that are there already are skipped, and after an error nothing is added.

    \b
    Examples:
      tilewright db import trials.jsonl
      tilewright db import a.csv b.csv --storage postgresql://user@host/tuning
    """
    count, copied = 0, {}

    def batches() -> Iterator[tuple[list[Entry], list[Run]]]:
        nonlocal count
        rows = itertools.chain.from_iterable(map(_read, files))
        while batch := list(itertools.islice(rows, BATCH)):
            entries, runs = [entry for entry, _ in batch], {run.id: run for _, run in batch if run}
            count += len(entries)
            if dashboard or count <= MOST_COPIED:
                copied.update({entry.study.id: entry for entry in entries})
            yield entries, list(runs.values())
            if count % PROGRESS_EVERY == 0:
                typer.echo(f"Importing: {count:,} trials so far ...", err=True)

    rest = batches()
    first = list(itertools.islice(rest, 1))  # so that a wrong file makes no database
    with open_database(storage, write=True) as database:
        added = database.add_batches(itertools.chain(first, rest))
        if dashboard is None and count > MOST_COPIED:
            warn("so many trials are not copied for optuna-dashboard; to copy them, add --dashboard")
        elif dashboard is not False:
            from tilewright.autotune.db.optuna_mirror import Dashboard

            with stage("Copying the trials for optuna-dashboard"), closing(Dashboard(database)) as copy:
                copy.show(copied.values())
    return Result(
        {"added": added, "skipped": count - added},
        f"added {added} trials; {count - added} were there already",
    )


def _read(path: Path) -> Iterator[tuple[Entry, Run | None]]:
    from tilewright.autotune.db.export import ExchangeError, read_rows
    from tilewright.support.text import open_text

    with open_text(path) as file:
        try:
            yield from read_rows(file)
        except ExchangeError as error:
            raise ExchangeError(f"{path}: {error}") from None


@command.command("prune")
@guarded
def prune(
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Those with no trial in so many days.")
    ] = None,
    hardware: HardwareOption = "",
    stale: Annotated[
        bool,
        typer.Option(
            "--stale",
            help="Those from another release that hold no winner in use.  [default with no filter]",
        ),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
    storage: StorageOption = None,
    as_json: JsonFlag = False,
) -> Result:
    """Remove the studies that meet all the filters.

    \b
    Examples:
      tilewright db prune --dry-run
      tilewright db prune --older-than 90 --hardware EPYC
    """
    stale = stale or (older_than is None and not hardware)
    newest = math.inf if older_than is None else time.time() - older_than * DAY

    def goes(on: str, created: float) -> bool:
        return hardware.lower() in on.lower() and created < newest

    with open_database(storage) as database:
        studies = _stale(_by_study(database, "")) if stale else _by_study(database, "")
        doomed = [own for own in studies if goes(own[0].study.platform.hardware, own[-1].created)]
        runs = [] if stale else [run.id for run in database.runs() if goes(run.hardware, run.created)]
        if not dry_run and (doomed or runs):
            _remove(database, [own[0].study for own in doomed], runs)
    trials = sum(map(len, doomed))
    return Result(
        {"dry_run": dry_run, "studies": len(doomed), "trials": trials},
        f"{'would remove' if dry_run else 'removed'} {trials} trials in {len(doomed)} studies",
    )


def _stale(studies: list[list[Entry]]) -> list[list[Entry]]:
    """The studies of other releases, except those with a winner that this release has not measured against."""
    from tilewright.autotune.warm_start import supersedes
    from tilewright.tuning.fingerprint import is_current

    def subject(study: Study) -> tuple[object, ...]:
        return study.signature, study.platform.hardware, study.platform.threads, *sorted(study.sizes.items())

    older = []
    successors: dict[object, list[Entry]] = defaultdict(list)
    for own in studies:
        if is_current(own[0].study.platform.emitter):
            successors[subject(own[0].study)] += [x for x in own if x.trial.won]
        else:
            older.append(own)
    return [
        own for own in older if all(supersedes(successors[subject(x.study)], x) for x in own if x.trial.won)
    ]


def _remove(database: Database, studies: list[Study], runs: list[str]) -> None:
    from tilewright.autotune.db.optuna_mirror import Dashboard

    database.remove([study.id for study in studies], runs)
    with closing(Dashboard(database)) as dashboard:
        dashboard.remove(studies)
    database.storage.compact()
