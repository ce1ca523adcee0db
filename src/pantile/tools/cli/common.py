"""What the commands share: options, errors, tables and progress bars."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite files that exist.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", help="An argument that is no tensor, such as causal=True.")
]
Operators = Annotated[list[str] | None, typer.Argument(help="Operators. All of them if none is named.")]
Jobs = Annotated[int | None, typer.Option("--jobs", "-j", min=1, help="Processes. One a core by default.")]


class CommandError(Exception):
    """Ends a command with a message and no traceback."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


@contextlib.contextmanager
def user_input() -> Iterator[None]:
    """Reports the library's refusal of what the user typed as a wrong command line."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise CommandError(str(error), 2) from error


def console(*, stderr: bool = False) -> Console:
    """Prints text as it is: shapes such as [2, 3] are not markup. A pipe gets room for whole tables."""
    out = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not out.is_terminal and "COLUMNS" not in os.environ:
        out.width = 160
    return out


def finite(data: Any) -> Any:
    """With None for NaN and the infinities, which JSON lacks and a wrong result's error may be."""
    if isinstance(data, dict):
        return {key: finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [*map(finite, data)]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def print_json(data: dict[str, Any]) -> None:
    typer.echo(json.dumps({"format": 1, **finite(data)}, indent=1))


class _Table(Table):
    """Where its columns are too narrow for a name or a number, it gives each row a paragraph instead."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        drawn = list(super().__rich_console__(console, options))
        shown = set("".join(piece.text for piece in drawn if isinstance(piece, Segment)).split())
        rows = [*zip(*(map(str, column.cells) for column in self.columns), strict=True)]
        headers = [str(column.header) for column in self.columns]
        if not rows or all(word in shown for row in (headers, *rows) for cell in row for word in cell.split()):
            yield from drawn
            return
        for row, look in zip(rows, self.rows, strict=True):
            fields = [f"{header}: {cell}" for header, cell in zip(headers, row, strict=True) if cell]
            yield Text("; ".join(fields), style=look.style or "", end="\n\n")


def table(*columns: str, rows: Iterable[Sequence[str | Text]] = ()) -> Table:
    """A column whose name starts with ">" holds numbers."""
    made = _Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        made.add_column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


def progress() -> Progress:
    """A bar on the error stream, which vanishes when it is done."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    out = console(stderr=True)
    return Progress(*columns, console=out, transient=True, refresh_per_second=2, disable=not out.is_terminal)


def claim(paths: Iterable[Path], force: bool) -> None:
    """Makes the folders for files about to be written, and refuses to replace one without `--force`."""
    paths = list(paths)
    for path in paths:
        if path.is_dir():
            raise CommandError(f"{path} is a folder", 2)
        if path.exists() and not force:
            raise CommandError(f"{path} exists: pass --force to overwrite it", 2)
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
