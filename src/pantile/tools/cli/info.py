"""`pantile info`."""

from __future__ import annotations

from rich.table import Table

from pantile.runtime import cache
from pantile.tools.cli import machine
from pantile.tools.cli.common import Json, console, print_json, size


def info(json: Json = False) -> None:
    """Show this machine's GPUs, compilers and packages, and the operators."""
    from pantile.ops._registry import entries

    facts, operators = machine.describe(), [entry.name for entry in entries()]
    if json:
        print_json({**facts, "cache": str(cache.directory()), "operators": operators})
        return
    rows = Table.grid(padding=(0, 2))
    rows.add_column(style="bold")
    rows.add_column(overflow="fold")
    rows.add_row("Pantile", f"{facts['pantile']}, on Python {facts['python']}, {facts['platform']}")
    for index, gpu in enumerate(facts["gpus"]):
        target = f"target {gpu['target']}" if gpu["target"] else f"{gpu['architecture']}, which has no target"
        parts = gpu["name"], size(gpu["memory_bytes"]), f"{gpu['multiprocessors']} multiprocessors", target
        rows.add_row(f"GPU {index}", ", ".join(parts))
    if facts["gpus"]:
        rows.add_row("Driver", facts["driver"] or "unknown")
    else:
        rows.add_row("GPU", "none: kernels run in the interpreter and the simulator")
    compilers = {name: target["toolchain"] or target["problem"] for name, target in facts["targets"].items()}
    for compiler in dict.fromkeys(compilers.values()):
        rows.add_row("Targets", f"{', '.join(name for name in compilers if compilers[name] == compiler)}: {compiler}")
    rows.add_row("Packages", ", ".join(f"{name} {version}" for name, version in facts["packages"].items() if version))
    rows.add_row("Cache", f"{cache.directory()} ({size(cache.size())})")
    rows.add_row("Operators", ", ".join(operators))
    console().print(rows)
