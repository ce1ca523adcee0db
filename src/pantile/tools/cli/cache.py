"""`pantile cache`."""

from __future__ import annotations

from datetime import datetime

import typer

from pantile.runtime import cache
from pantile.tools.cli.common import Json, console, print_json, size, table, user_input
from pantile.tools.cli.warm import warm

app = typer.Typer()
app.command()(warm)


@app.callback(invoke_without_command=True)
def summary(context: typer.Context, json: Json = False) -> None:
    """Show, list, fill or clear the disk cache of compiled kernels.

    PANTILE_CACHE_DIR moves it, and PANTILE_CACHE_SIZE limits it.
    """
    if context.invoked_subcommand:
        context.obj = json
        return
    with user_input():
        folder, count, used, limit = cache.directory(), len(cache.entries()), cache.size(), cache.limit()
    if json:
        print_json({"directory": str(folder), "kernels": count, "bytes": used, "limit_bytes": limit})
    else:
        typer.echo(f"{folder}: {count} kernels, {size(used)} of at most {size(limit)}")


@app.command("list")
def list_kernels(context: typer.Context, json: Json = False) -> None:
    """List the cached kernels, the most recently used first."""
    found = cache.entries()
    if json or context.obj:
        print_json({"directory": str(cache.directory()), "entries": [entry._asdict() for entry in found]})
    elif not found:
        typer.echo(f"{cache.directory()} holds no kernels")
    else:
        rows = table("kernel", "target", ">size", "used", "key")
        for entry in found:
            used = f"{datetime.fromtimestamp(entry.modified):%Y-%m-%d %H:%M}"
            rows.add_row(entry.name or "(unreadable)", entry.target or "", size(entry.bytes), used, entry.key[:12])
        console().print(rows)


@app.command()
def clear(context: typer.Context, json: Json = False) -> None:
    """Remove every cached kernel. Other files in the folder stay."""
    count = cache.clear()
    if json or context.obj:
        print_json({"directory": str(cache.directory()), "removed": count})
    else:
        typer.echo(f"removed {count} kernels from {cache.directory()}")
