"""`pantile report`: what the owner of a GPU can send to the project. Nothing is sent from here."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from pantile.runtime.versioned import Format
from pantile.tools.cli import bench, machine, verify
from pantile.tools.cli.bench_results import show_report
from pantile.tools.cli.common import CommandError, Force, Jobs, Operators, claim, console, user_input
from pantile.tools.pool import cores

FORMAT = Format("GPU report", 1, ("machine", "verify", "bench"))

_OUR_WORDS = frozenset(
    {"operator", "kind", "case", "status", "level", "group", "bound", "name", "target", "architecture", "fastest_peer"}
)
"""Keys whose values come from Pantile or name the card. Every other text is cleaned."""

_PATH = re.compile(r"""(?<![\w/)\]])(?:~\w*|\.\.?)?/[^\s'"`:,;()\[\]<>]+""")
_CODE = re.compile(r"[\w-]+\.(py|cu|hip|so[.\d]*)")


def report(
    operators: Operators = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("pantile-report.json"),
    quick: Annotated[bool, typer.Option("--quick", help="Run a sample of the checks.")] = False,
    jobs: Jobs = None,
    force: Force = False,
) -> None:
    """Verify and briefly time the operators on this GPU, and write one file that you can send to the project."""
    from pantile.ops._registry import entries

    with user_input():
        names = [entry.name for entry in entries(dict.fromkeys(operators or ()))]
    claim([output], force)
    reason, facts = machine.why_no_gpu(), machine.describe()
    data: dict[str, Any] = {"format": FORMAT.version, "complete": False, "problem": reason, "machine": facts}
    data |= {"verify": None, "bench": None}
    _save(data, output)
    if reason:
        raise CommandError(f"nothing was checked, since {reason}. {output} describes the machine.")

    workers = max(jobs or cores(), 2)  # with 1 they would run in this process, which a faulty kernel can end
    level = "quick" if quick else "full"
    try:
        results = verify.run_checks(names, "gpu", facts["gpus"][0]["target"], level, workers)
        data["verify"] = {"level": level, **verify.to_json(results)}
        _save(data, output)
        verify.show_checks(results, "on the GPU")
        failed = {result.operator for result in results if result.status == "failed"}
        data["bench"], slipped = _time([name for name in names if name not in failed], workers)
        data["complete"] = True
    except Exception as error:
        data["problem"] = f"{type(error).__name__}: {error}"
        raise CommandError(f"{data['problem']}\n{output} holds what was found before that.") from error
    finally:
        _save(data, output)
    console().print(f"Wrote {output}. It names no user, host or folder, and it has not been sent anywhere.")
    raise typer.Exit(int(bool(failed) or slipped))


def _time(names: list[str], workers: int) -> tuple[dict[str, Any] | None, bool]:
    """The short table, with one peer for each case, and whether any of it failed."""
    from pantile.tools.bench.run import Run
    from pantile.tools.bench.selection import select

    choices = [replace(c, peers=c.peers[:1]) for c in select(quick=True) if c.operator in names]
    if not choices:
        return None, False
    timings = bench.measure(Run(choices, jobs=workers))
    show_report(timings)
    return {key: value for key, value in timings.to_json().items() if key != "machine"}, timings.failed


def _save(data: dict[str, Any], path: Path) -> None:
    FORMAT.write(path, _cleaned(data, _private()))


def _private() -> tuple[list[str], re.Pattern[str]]:
    """Folders that may have spaces in their names, longest first, and the names of the user and the host."""
    folders = [os.path.expanduser("~"), os.getcwd(), tempfile.gettempdir(), *sys.path]
    folders += [part for value in os.environ.values() for part in value.split(os.pathsep)]
    names = {platform.node(), platform.node().partition(".")[0], os.path.basename(os.path.expanduser("~"))}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    words = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)"
    awkward = {folder for folder in folders if os.path.isabs(folder) and folder != "/" and not _PATH.fullmatch(folder)}
    return sorted(awkward, key=len, reverse=True), re.compile(rf"(?i)(?<![a-z0-9])({words})(?![a-z0-9])")


def _cleaned(data: Any, private: tuple[list[str], re.Pattern[str]]) -> Any:
    """Of a path, only the name of a source file or a library is kept."""
    if isinstance(data, dict):
        return {key: value if key in _OUR_WORDS else _cleaned(value, private) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_cleaned(item, private) for item in data]
    if not isinstance(data, str):
        return data
    folders, names = private
    for folder in folders:
        data = data.replace(folder, "/folder")
    data = _PATH.sub(lambda path: last if _CODE.fullmatch(last := os.path.basename(path[0])) else "<path>", data)
    return names.sub("<name>", data)
