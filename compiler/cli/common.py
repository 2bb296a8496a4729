"""What every command shares: errors, exit codes, tables and `--json`."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.options import OptionError

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table

FAILURE, WRONG_USE = 1, 2
JSON_VERSION = 1
NO_VALUE = "-"  # what a flag whose value is optional has without one


def flag(help: str, metavar: str | None = None, *names: str) -> Any:
    """A command's option. Its default is not shown, so `help` names it where it matters."""
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


JsonFlag = Annotated[bool, flag("Print only JSON on stdout.", None, "--json")]


class WrongUse(OptionError):
    """The command line is at fault, and not a file or the machine."""


class Result:
    """What a command prints: `data` under `--json`, and otherwise `shown`. A dict gains its format's version."""

    def __init__(self, data: Any, *shown: RenderableType, code: int = 0) -> None:
        self.data = {"version": JSON_VERSION} | data if isinstance(data, dict) else data
        self.shown, self.code = shown, code


def guarded(command: Callable[..., Result | None]) -> Callable[..., None]:
    """Prints the command's result, or one message for its exception. Its `--json` parameter is `as_json`."""

    @functools.wraps(command)
    def run(**parameters: Any) -> None:
        as_json = parameters.get("as_json", False)
        try:
            with _stdout_to_stderr() if as_json else contextlib.nullcontext(), warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: warn(str(message))
                result = command(**parameters)
        except (typer.Exit, typer.BadParameter, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if os.environ.get("TILEWRIGHT_TRACEBACK"):
                raise
            typer.echo(f"error: {describe(error)}", err=True)
            if as_json:
                typer.echo(json.dumps({"error": describe(error)}))
            raise typer.Exit(WRONG_USE if isinstance(error, OptionError) else FAILURE) from None
        if result and as_json:
            typer.echo(json.dumps(_finite(result.data), indent=2))
        elif result:
            output = console()
            for item in result.shown:
                output.print(item, soft_wrap=isinstance(item, str))
        if result and result.code:
            raise typer.Exit(result.code)

    return run


def warn(message: str) -> None:
    typer.echo(f"warning: {message}", err=True)


def describe(error: BaseException) -> str:
    """An error as one message for the user."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    is_ours = type(error).__module__.startswith("tilewright")
    speaks_for_itself = is_ours or isinstance(error, ValueError | RuntimeError | OSError)
    return str(error) if speaks_for_itself and str(error) else f"{type(error).__name__}: {error}"


def _finite(data: Any) -> Any:
    """The data with None for NaN and infinity, which JSON lacks."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Sends stdout to stderr. A model's own code may print, also from C or from a child process."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def console(stderr: bool = False) -> Console:
    """A console that never reads text as markup, because shapes such as `[batch]` look like it."""
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else 160
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table. A column whose heading starts with `>` is aligned to the right."""
    from rich import box
    from rich.table import Table

    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, show_header=any(headings))
    for heading in headings:
        side: Any = "right" if heading.startswith(">") else "left"
        result.add_column(heading.removeprefix(">"), justify=side, overflow="fold")
    for row in rows:
        result.add_row(*map(str, row))
    return result
