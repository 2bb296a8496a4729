"""`tilewright train`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli.common import JsonFlag, Result, WrongUse, flag, guarded
from tilewright.cli.db import StorageOption, open_database
from tilewright.cli.progress import stage

if TYPE_CHECKING:
    from tilewright.costmodel.records import Record

# The database's trials count this much more than the corpus's, since they are of your own kernels and machines.
LOCAL_WEIGHT = 4


@guarded
def command(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[RECORDS]...",
            show_default=False,
            help="More files of records, or folders of them; or one folder of GPU timings in CSV.",
        ),
    ] = None,
    out: Annotated[
        Path | None, flag("[default: the file in the cache that predictions use]", "FILE", "--out", "-o")
    ] = None,
    storage: StorageOption = None,
    corpus: Annotated[bool, typer.Option(help="Include the records that ship in the package.")] = True,
    database: Annotated[bool, typer.Option(help="Include the trials in the tuning database.")] = True,
    as_json: JsonFlag = False,
) -> Result:
    """Train the cost model on its corpus and your own timings. tune="predict" then uses the result.

    \b
    Examples:
      tilewright train
      tilewright train gpu-data/
      tilewright train trials.jsonl more-records/ --no-corpus --no-database -o model.npz
    """
    from tilewright.costmodel.gpu import model as gpu_model
    from tilewright.costmodel.gpu import train as gpu_training
    from tilewright.costmodel.training import examples_of, read_corpus, train
    from tilewright.support.cache import cache_folder

    if out and out.is_dir():
        raise WrongUse(f"{out} is a folder; -o takes the name of a file")
    if paths and any(map(gpu_training.holds_gpu_data, paths)):
        if len(paths) > 1:
            raise WrongUse(
                "a folder of GPU timings trains a model of its own, so it must be the only argument"
            )
        out = out or cache_folder() / gpu_model.SHIPPED.name
        with stage("Training the GPU's model"):
            report = gpu_training.train(paths[0], out)
        return Result({"model": str(out), "report": report}, report, f"Wrote {out}.")

    out = out or cache_folder() / "cost-model.npz"
    with stage("Reading records"):
        local = examples_of(_trials(storage), LOCAL_WEIGHT) if database else []
        given = [record for path in paths or () for record in _records(path)]
        examples = local + examples_of(given + (read_corpus() if corpus else []))
    with stage("Training"):
        train(examples).save(out)
    records, from_database = (sum(len(example.seconds) for example in part) for part in (examples, local))
    size = out.stat().st_size
    return Result(
        {"model": str(out), "bytes": size, "records": records, "from_database": from_database},
        f"Trained on {records:,} records, {from_database:,} of them from the database.",
        f"Wrote {out} ({size // 1000} kB).",
    )


def _records(path: Path) -> list[Record]:
    from tilewright.costmodel.records import SUFFIXES, RecordError, read_records, record_files
    from tilewright.costmodel.training import kernel_of

    files = record_files(path) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} has no files of records ({', '.join(SUFFIXES)})")
    records = []
    for file in files:
        for number, record in enumerate(read_records(file), 1):
            try:
                kernel_of(record.kernel)
            except ValueError as error:
                raise RecordError(f"{file}: the kernel of record {number} is not valid: {error}") from None
            records.append(record)
    return records


def _trials(storage: str | None) -> list[Record]:
    from tilewright.autotune.db.export import to_row
    from tilewright.costmodel.records import DECISIONS, Record

    with open_database(storage) as database:
        return [
            Record.from_json(to_row(entry)) for entry in database.entries() if entry.study.family != DECISIONS
        ]
