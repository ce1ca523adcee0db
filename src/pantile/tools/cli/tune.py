"""`pantile tune`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pantile.backends import device
from pantile.ir.dtypes import DType, bfloat16
from pantile.runtime import tuned
from pantile.runtime.kernel import default_target
from pantile.targets import Target
from pantile.tools.cli import machine
from pantile.tools.cli.common import CommandError, Jobs, Json, console, print_json, progress, table, user_input

if TYPE_CHECKING:
    from pantile.ops._registry import Entry
    from pantile.testing.timing import Clock
    from pantile.tools.calls import Call
    from pantile.tools.tune.builders import Builders
    from pantile.tools.tune.recording import Recorded
    from pantile.tools.tune.search import Tuned

_INTERRUPTED = 130


def tune(
    what: Annotated[
        list[str],
        typer.Argument(
            metavar="OPERATOR [SHAPE]... | FILE.py:NAME SHAPE... | FILE...",
            help="Operators, each with a shape for each input or else with its benchmarks' shapes; your own "
            "kernel with its shapes; or CSV and JSON files of shapes, or a model's config.json.",
        ),
    ],
    tokens: Annotated[
        str | None, typer.Option(help="Rows of a call, such as 1,16,4096, for a config.json or a file without m.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Of the inputs that have a choice. The file's, or else bfloat16, by default.")
    ] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Tune the gradient's kernels too.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Time the calls that are already tuned too.")] = False,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="An argument of FILE.py:NAME that is no tensor, such as eps=1e-6.")
    ] = None,
    jobs: Jobs = None,
    json: Json = False,
) -> None:
    """Find the fastest schedules for some shapes on this GPU, and store them for every later call."""
    from pantile.tools.tune import stale, values
    from pantile.tools.tune.builders import Builders
    from pantile.tools.tune.sheets import Cell

    with user_input():
        chosen = None if dtype is None else values.dtype(Cell(dtype, "--dtype"))
        if any(re.search(r"\.py(:\w+)?$", word) for word in what):
            wanted, notes = [_users_call(what, tokens, chosen, backward, settings or [])], list[str]()
        elif settings:
            raise ValueError("--set is for FILE.py:NAME: give an operator's options as columns in a file of shapes")
        else:
            wanted, notes = _gather(what, _counts(tokens), chosen, backward)
        work = _record(wanted, default_target())
    ignored = stale.find(site.choice for _, recorded in work for site in recorded.sites)
    for note in (*notes, *stale.notes(ignored)):
        typer.echo(f"note: {note}", err=True)
    report: dict[str, Any] = {"file": str(tuned.path()), "card": None, "not_timed": None, "interrupted": False}
    report["stale"] = [each._asdict() for each in ignored]
    calls: list[dict[str, Any]] = [{"call": job.brief, "status": "not timed", "kernels": []} for job, _ in work]
    failure = None
    try:
        with contextlib.closing(Builders(jobs)) as builders:
            _run(work, builders, again, report, calls)
    except KeyboardInterrupt:
        report["interrupted"] = True
    except tuned.TuningError as error:
        failure = error
    if json:
        print_json({**report, "calls": calls})
    elif failure is None or any(call["kernels"] for call in calls):
        _show(report, calls)
    if failure is not None:
        raise CommandError(str(failure)) from failure
    if report["interrupted"]:
        raise CommandError("interrupted: what was finished is stored, and the same command goes on", _INTERRUPTED)
    if failed := [call for call in calls if "error" in call]:
        raise CommandError("\n".join(f"{call['call']}: {call['error']}" for call in failed))


def _counts(tokens: str | None) -> list[int]:
    words = [] if tokens is None else re.split(r"[,\s]+", tokens.strip(", "))
    if not all(re.fullmatch("[1-9][0-9]*", word) for word in words):
        raise ValueError(f"--tokens takes whole numbers above 0 with commas between, such as 1,16,4096, got {tokens!r}")
    return [int(word) for word in words]


def _users_call(
    words: Sequence[str], tokens: str | None, dtype: DType | None, backward: bool, settings: Sequence[str]
) -> Call:
    from pantile.tools import parsing

    if not re.search(r"\.py:\w+$", words[0]) or tokens is not None:
        raise ValueError("your own kernel comes first and alone, with its shapes: pantile tune mine.py:NAME 512x4096")
    call = parsing.parse(words[0], words[1:], dtype.name if dtype else "bfloat16", settings, backward)
    for name in call.zeros:
        raise ValueError(f"{name} may hold indices or lengths, which shapes do not give: pass real ones to pt.tune")
    return call


def _gather(
    words: Sequence[str], tokens: list[int], dtype: DType | None, backward: bool
) -> tuple[list[Call], list[str]]:
    """The distinct calls that the command line asks for, and notes for the user."""
    from pantile.ops._registry import entries
    from pantile.tools.calls import Call
    from pantile.tools.tune import shapes

    operators = {entry.name for entry in entries()}
    files: list[Path] = []
    named: list[tuple[Entry, list[str]]] = []
    for word in words:
        if word not in operators and (Path(word).exists() or re.search(r"/|\.[A-Za-z]", word)):
            files.append(Path(word))
        elif named and re.match(r"[\d-]", word):
            named[-1][1].append(word)
        else:
            named.append((entries([word])[0], []))
    if tokens and not files:
        raise ValueError("--tokens is for a file: on the command line, the shapes give the rows")
    jobs, notes, problems = [], [], []
    for entry, texts in named:
        if texts:
            jobs.append(shapes.call_to_tune(entry, texts, dtype or bfloat16, backward))
        else:
            cases = [each.case for each in entry.benchmarks]
            jobs += [Call.of(entry, replace(x, dtype=dtype or x.dtype), backward and x.gradients) for x in cases]
    for file in files:
        try:
            listed, remarks = shapes.read(file, tokens, dtype, backward)
        except ValueError as error:
            problems.append(str(error))
            continue
        jobs += listed
        notes += remarks
    if problems:
        raise ValueError(shapes.listed(problems))
    distinct: dict[object, Call] = {}
    for job in jobs:
        distinct.setdefault((job.brief, repr(job.case.specs), job.case.fused), job)
    return list(distinct.values()), notes


def _record(jobs: Sequence[Call], target: Target) -> list[tuple[Call, Recorded]]:
    """Runs every call's host code, so that the operators refuse what they must before anything is timed."""
    from pantile.tools.tune import recording, shapes

    work, problems = [], []
    for job in jobs:
        try:
            work.append((job, recording.record(job.function, (), job.arguments, target, job.backward)))
        except (ValueError, TypeError) as error:
            problems.append(f"{job.where}{error}")
    if problems:
        raise ValueError(shapes.listed(list(dict.fromkeys(problems))))
    return work


def _gpu() -> tuple[str, str, Callable[[], Clock]] | None:
    """The first GPU's name, PyTorch's name for it, and what makes its clock. PyTorch is not imported yet."""

    def clock() -> Clock:
        from pantile.testing.timing import CudaClock

        return CudaClock()

    return next(((gpu.name, "cuda", clock) for gpu in device.devices()), None)


def _run(
    work: Sequence[tuple[Call, Recorded]],
    builders: Builders,
    again: bool,
    report: dict[str, Any],
    calls: list[dict[str, Any]],
) -> None:
    """Fills in the report as it goes, so that an interruption leaves it true."""
    from pantile.testing.data import import_torch, make_inputs
    from pantile.tools.tune import search, store

    done: set[str] = set()
    gpu, clock = _gpu(), None
    if gpu is None:
        report["not_timed"] = machine.why_no_gpu()
        return
    store.check(tuned.path())
    report["card"], device, make_clock = gpu
    with progress() as bar:
        task = bar.add_task("", total=len(work))
        for number, ((job, recorded), call) in enumerate(zip(work, calls, strict=True)):
            bar.update(task, completed=number, description=job.brief)
            stored = [site for site in recorded.sites if search.entry_for(site.choice)]
            stored = [site for site in stored if not again or repr(site.choice.key) in done]
            searches = search.prepare(recorded, [site for site in recorded.sites if site not in stored], builders)
            if not searches:
                call["status"] = "already tuned" if stored else "has no other schedules"
                continue
            if clock is None:  # importing PyTorch takes seconds, and by now the compilers have work to do
                if reason := machine.why_no_gpu():
                    report["not_timed"] = reason
                    return
                clock = make_clock()
            try:
                tensors = list(make_inputs(job.case, device).values())
                for result in search.search(recorded, searches, builders, tensors, clock, report["card"]):
                    call["kernels"].append(_facts(result))
                call["status"] = "tuned"
                done.update(repr(site.choice.key) for site in recorded.sites)
            except import_torch().OutOfMemoryError:
                call["status"], call["error"] = "failed", "its tensors and their copies do not fit in the GPU's memory"
            tensors = []


def _facts(result: Tuned) -> dict[str, Any]:
    return {
        "kernel": result.kernel,
        "sizes": result.sizes,
        "schedule": result.schedule._given(),
        "microseconds": round(result.seconds * 1e6, 2),
        "default": result.default._given(),
        "default_microseconds": round(result.default_seconds * 1e6, 2),
        "timed": result.timed,
        "rejected": [{"schedule": each._given(), "why": why} for each, why in result.rejected.items()],
    }


def _rows(call: dict[str, Any]) -> Iterator[list[str]]:
    if not call["kernels"]:
        yield [call["call"], "", "", "", "", call["status"]]
    for number, kernel in enumerate(call["kernels"]):
        changes = {name: kernel["schedule"].get(name) for name in {**kernel["default"], **kernel["schedule"]}}
        changed = [f"{name}={value}" for name, value in changes.items() if value != kernel["default"].get(name)]
        times = [f"{kernel[name]:.1f}" for name in ("default_microseconds", "microseconds")]
        tried = f"{kernel['timed']} of {kernel['timed'] + len(kernel['rejected'])}"
        yield ["" if number else call["call"], kernel["kernel"], tried, *times, ", ".join(changed) or "none"]


def _show(report: dict[str, Any], calls: Sequence[dict[str, Any]]) -> None:
    out = console()
    if report["not_timed"]:
        out.print(f"Nothing was timed: {report['not_timed']}. These are the calls to tune:", soft_wrap=True)
        for call in calls:
            out.print(f"  {call['call']}", soft_wrap=True)
        return
    rows = [row for call in calls for row in _rows(call)]
    out.print(table("call", "kernel", ">timed", ">default µs", ">tuned µs", "changes", rows=rows))
    for call in calls:
        for kernel in call["kernels"]:
            if wrong := [each for each in kernel["rejected"] if each["why"] == "gives another result"]:
                out.print(
                    f"{call['call']}: {len(wrong)} schedules of {kernel['kernel']} gave another result", style="yellow"
                )
    out.print(f"Schedules for {report['card']} are in {report['file']}", soft_wrap=True)
