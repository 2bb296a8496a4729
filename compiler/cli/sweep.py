"""`tilewright sweep`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli.common import FAILURE, JsonFlag, Result, flag, guarded, table
from tilewright.cli.db import StorageOption
from tilewright.cli.progress import progress
from tilewright.support.units import duration

if TYPE_CHECKING:
    from tilewright.sweep.runner import Outcome
    from tilewright.sweep.spec import Point


@guarded
def command(
    spec: Annotated[
        Path, typer.Argument(metavar="SPEC.toml", help="The models or kernels, and their grids.")
    ],
    storage: StorageOption = None,
    ray: Annotated[str | None, flag("Spread the points over this Ray cluster.", "ADDRESS")] = None,
    as_json: JsonFlag = False,
) -> Result:
    """Tune models or kernels over grids of shapes, dtypes, formats, options and samplers.

    Each trial is stored as it ends. After Ctrl-C or a kill, the same command resumes.

    \b
    A sweep file:
      kernel = "linear"          # or model = "model.py", a .pt2 or .tile file, a Hugging Face folder or ID
      shapes = { m = [1, 32], n = 1536, k = 384 }
      dtypes = ["f32", "bf16"]
      formats = ["none", "int4g32"]
      samplers = ["ours", "tpe"]  # also "cmaes" and "random"
      options = { freeze = true }
      budget = 10                 # seconds for each point

    \b
    Examples:
      tilewright sweep spec.toml
      tilewright sweep spec.toml --storage postgresql://user@host/tuning --ray auto
    """
    from tilewright.sweep.spec import read_spec

    points = read_spec(spec)
    try:
        done = list(_run(points, storage, ray))
    except KeyboardInterrupt:
        raise RuntimeError(
            "interrupted; every finished trial is stored, and the same command resumes"
        ) from None
    order = {id(point): number for number, point in enumerate(points)}
    done.sort(key=lambda pair: (pair[1].hardware if ray else "", order[id(pair[0])]))
    data = [{"name": point.name, "settings": point.settings, **vars(outcome)} for point, outcome in done]
    failed = any(outcome.status == "failed" for _, outcome in done)
    return Result({"points": data}, _table(done), code=FAILURE if failed else 0)


def _run(points: Sequence[Point], storage: str | None, ray: str | None) -> Iterator[tuple[Point, Outcome]]:
    from tilewright.autotune.db.journal import Journal
    from tilewright.tuning.location import default_storage

    bars, varying, trials, total = progress(), _varying(points), 0, len(points)
    bar = bars.add_task("Sweeping", total=total)

    def on_record(_: object) -> None:
        nonlocal trials
        bars.update(bar, description=f"Sweeping: {(trials := trials + 1)} trials", refresh=True)

    def on_more(count: int) -> None:
        nonlocal total
        bars.update(bar, total=(total := total + count), refresh=True)

    with ExitStack() as stack:
        journal = stack.enter_context(closing(Journal(storage or default_storage(), on_record)))
        if ray:
            from tilewright.sweep.ray_runner import Cluster

            outcomes = stack.enter_context(closing(Cluster(ray))).sweep(points, journal, on_more)
        else:
            from tilewright.sweep.runner import sweep_here

            outcomes = sweep_here(points, journal)
        stack.enter_context(bars)
        for number, (point, outcome) in enumerate(stack.enter_context(closing(outcomes)), 1):
            line = f"[{number}/{total}] {_label(point, varying)}: {outcome.status}"
            bars.console.print(f"{line}: {outcome.message}" if outcome.message else line, soft_wrap=True)
            bars.update(bar, advance=1, refresh=True)
            yield point, outcome


def _varying(points: Sequence[Point]) -> set[str]:
    """The settings that tell points apart, and the sizes."""
    names = {name for point in points for name in point.settings}
    varying = {name for name in names if len({repr(point.settings.get(name)) for point in points}) > 1}
    return varying.union(*(point.shape for point in points))


def _label(point: Point, shown: set[str]) -> str:
    settings = (
        f"{name}={value}" for name, value in point.settings.items() if name in shown and value is not None
    )
    return " ".join((point.name, *settings))


def _table(done: Sequence[tuple[Point, Outcome]]) -> Any:
    varying = _varying([point for point, _ in done])
    is_mixed = len({outcome.hardware for _, outcome in done} - {""}) > 1

    def row(point: Point, x: Outcome) -> list[object]:
        label = _label(point, varying) + (f" on {x.hardware}" if is_mixed and x.hardware else "")
        if not (x.eager_seconds and x.predicted_seconds and x.seconds):
            return [label, x.status]
        times = map(duration, (x.eager_seconds, x.predicted_seconds, x.seconds))
        return [label, x.status, x.trials, *times, f"{x.eager_seconds / x.seconds:.2f}x", f"{x.error:.1e}"]

    headings = ["point", "status", ">trials", ">eager", ">predict", ">tuned", ">over eager", ">error"]
    return table(headings, [row(*pair) for pair in done])
