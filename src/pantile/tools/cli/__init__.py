"""The `pantile` command. It imports frameworks and operators only when a command runs, so that `--help` is quick."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

import pantile
from pantile.backends.codegen import ToolchainError
from pantile.backends.device import DeviceError
from pantile.ir.errors import LocatedError
from pantile.tools.cli import bench, cache, compile, demo, info, profile, report, tune, verify
from pantile.tools.cli.common import CommandError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (demo.demo, info.info, verify.verify, bench.bench, profile.profile, tune.tune, report.report):
    app.command()(command)
app.command("compile")(compile.compile_operator)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"pantile {pantile.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Pantile: a Python language for GPU kernels, and an LLM operator library written in it."""


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 on success, 1 when a check or a step failed, and 2 when the command line is wrong."""
    try:
        app(arguments, prog_name="pantile")
    except (CommandError, LocatedError, ToolchainError, DeviceError, OSError) as error:
        if os.environ.get("PANTILE_TRACEBACK"):
            raise
        typer.echo(f"error: {error}", err=True)
        sys.exit(error.status if isinstance(error, CommandError) else 1)
