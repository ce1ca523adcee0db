"""`pantile profile`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pantile import targets
from pantile.backends.codegen import lines
from pantile.runtime.kernel import default_target
from pantile.targets import Target
from pantile.tools.cli import machine
from pantile.tools.cli.common import (
    CommandError,
    Force,
    Json,
    Settings,
    claim,
    console,
    print_json,
    progress,
    size,
    table,
    user_input,
)
from pantile.tools.pool import environment
from pantile.tools.profile.markup import visible

if TYPE_CHECKING:
    from pantile.tools.cli.profiled import CommandLine
    from pantile.tools.profile.findings import Profile

DEVICE = "cuda"
_MOST_ROWS = 12  # of each kind in the terminal; the report has all
_MOST_SCHEDULES = 3


class Tool(StrEnum):
    torch = "torch"
    ncu = "ncu"
    nsys = "nsys"
    rocprof = "rocprof"


def profile(
    what: Annotated[str, typer.Argument(help="An operator, a script, or FILE.py:NAME for a kernel or function.")],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SHAPES | -- ARGS]", help="Each input's shape as for `compile`, or a script's arguments."
        ),
    ] = None,
    target: Annotated[str | None, typer.Option(help="By default this machine's GPU, or else sm_90a.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Of the inputs that have a choice. bfloat16 by default.")] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Profile the gradient's kernels too.")] = False,
    settings: Settings = None,
    case: Annotated[
        str | None, typer.Option("--case", "-k", help="In place of shapes: one of `pantile bench --list`'s cases.")
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option("--peer", "-p", help="A PyTorch function in your file, or one of an operator's peers, or none."),
    ] = None,
    kernel: Annotated[list[str] | None, typer.Option(help="Only a script's kernels of this name.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The report, or the tool's file. By default NAME-profile.html."),
    ] = None,
    timeline: Annotated[Path | None, typer.Option(help="A file for a timeline from inside the kernels.")] = None,
    tool: Annotated[
        Tool | None, typer.Option("--with", help="Run under this profiler, in place of the report.")
    ] = None,
    tool_option: Annotated[list[str] | None, typer.Option(help="One more word for that profiler's command.")] = None,
    inside: Annotated[Tool | None, typer.Option(hidden=True)] = None,  # this process was started by that tool
    force: Force = False,
    json: Json = False,
) -> None:
    """Find out what limits an operator's or a script's kernels, by line of Python, and write an HTML report."""
    from pantile.tools.cli.profiled import CommandLine

    with user_input():
        if tool and (timeline or peer or kernel):
            raise ValueError("--with cannot go with --timeline, --peer or --kernel")
        if tool_option and tool in (None, Tool.torch):
            raise ValueError("--tool-option needs --with ncu, nsys or rocprof")
        request = CommandLine(what, words or [], dtype, backward, settings or [], case, peer or [], kernel or [])
        chosen, untimed = _choose(target)
    with contextlib.redirect_stdout(sys.stderr) if json else contextlib.nullcontext():  # for what users' code prints
        if inside:
            from pantile.tools.profile import vendors

            vendors.run_under(inside, request.job(DEVICE))
            return
        if tool:
            result = _with_tool(tool, request, chosen, untimed, output, tool_option or [], force)
        else:
            report = output or Path(f"{request.stem}-profile.html")
            found, extras = _report(request, chosen, untimed, report, timeline, force)
    if tool:
        print_json(result) if json else _show_tool(result)
        return
    if json:
        print_json({**found.to_json(), "report": str(report), **extras})
    else:
        _show(found, report, extras.get("timeline"))
    raise typer.Exit(int(found.failed))


def _choose(name: str | None) -> tuple[Target, str | None]:
    """The target, and why nothing can be timed for it."""
    own, reason = default_target(), machine.why_no_gpu()
    if name in (None, own.name):
        return own, reason
    if name not in targets.TARGETS:
        raise ValueError(f"--target must be one of {', '.join(targets.TARGETS)}, got {name!r}")
    return targets.TARGETS[name], reason or f"this machine's GPU is {own}"


def _claim(paths: Sequence[Path], request: CommandLine, force: bool) -> None:
    real = [os.path.realpath(path) for path in paths]
    if request.file and os.path.realpath(request.file) in real:
        raise CommandError(f"{request.file} is what is being profiled, so it cannot be an output", 2)
    if len(set(real)) < len(real):
        raise CommandError("--output and --timeline name the same file", 2)
    claim(paths, force)


def _report(
    request: CommandLine, target: Target, untimed: str | None, report: Path, trace: Path | None, force: bool
) -> tuple[Profile, dict[str, Any]]:
    from pantile.tools.profile import page, study, tracing
    from pantile.tools.profile.findings import Ceilings, Profile

    _claim([report, *filter(None, [trace])], request, force)
    launches = request.launches(target, None if untimed else DEVICE)
    sheet = Ceilings(target.peak_bandwidth, target.peak_flops, measured=False)
    found = Profile(request.label, target.name, target.multiprocessors, sheet, untimed, machine.describe())
    stopwatch = None
    if not untimed:
        from pantile.testing import timing
        from pantile.tools.profile.timing import Stopwatch

        stopwatch = Stopwatch(timing.CudaClock(), DEVICE)
    with progress() as bar:
        task = bar.add_task("starting", total=len({launch.kernel for launch in launches}) + (3 if stopwatch else 1))
        for done, step in enumerate(study.study(found, launches, target, stopwatch, request.subject, request.formulas)):
            bar.update(task, completed=done, description=step)
    if not found.kernels:
        raise CommandError(" ".join([f"{request.what} launched no kernel for {target}.", *found.remarks]))
    report.write_text(page.render(found), encoding="utf-8")
    if trace is None:
        return found, {}
    launches = [launch for launch in launches if launch.is_for(target)]
    recorded = tracing.simulated(launches) if untimed else tracing.on_gpu(launches, DEVICE)
    recorded.save(trace)
    facts = {"file": str(trace), "unit": recorded.unit, "shares": recorded.shares(), "summary": recorded.summary()}
    return found, {"timeline": facts}


def _say(*texts: str, style: str | None = None) -> None:
    for text in texts:
        console().print(visible(text), style=style, soft_wrap=True)


def _show(found: Profile, report: Path, timeline: dict[str, Any] | None) -> None:
    from pantile.tools.profile import wording

    _say(found.subject, style="bold")
    untimed = [f"Nothing was timed, since {found.untimed}."] if found.untimed else []
    _say(wording.setting(found), " ".join([*untimed, wording.source_of_ceilings(found)]), *found.remarks)
    columns = ["kernel", "sizes", ">registers", ">shared", ">spills", ">occupancy", ">FLOPs", ">bytes"]
    launches = [(kernel, job) for kernel in found.kernels for job in kernel.launches]
    columns += [">time", ">of ceiling"] * (not untimed) + [">ratio"] * any(job.ratio for _, job in launches)
    rows = table(*columns)
    for kernel, job in launches[:_MOST_ROWS]:
        used, held, share = kernel.resources, kernel.occupancy, job.share(found.ceilings)
        cells = [visible(kernel.name), job.label, str(used.registers), size(used.shared_bytes), size(used.spill_bytes)]
        cells += [f"{held.warps / held.most_warps:.0%}", wording.scaled(job.work.flops, "")]
        cells += [wording.scaled(job.work.bytes, "B"), wording.duration(job.seconds) if job.seconds else "-"]
        cells += [f"{share:.0%}" if share else "-", f"{job.ratio:.2f}" if job.ratio else "-"]
        rows.add_row(*cells[: len(rows.columns)])
    console().print(rows)
    kernels = sorted(found.kernels, key=lambda each: -each.weight(found.ceilings))
    for kernel in [kernel for kernel in kernels if kernel.reasons][:_MOST_SCHEDULES]:
        _say(f"{kernel.name}'s schedule: {kernel.schedule}", *(f"  {reason}" for reason in kernel.reasons))
    source = [line for kernel in kernels for line in kernel.lines]
    notes = [f"{wording.place(line)}: {remark}" for line in source for remark in wording.remarks(line)]
    notes += [
        f"{kernel.name}: {text}" for kernel in found.kernels for text in (*kernel.resources.notices, *kernel.gaps)
    ]
    notes += [f"{kernel.name} was not timed: {job.error}" for kernel, job in launches if job.error]
    notes += [f"{peer}: {problem}" for job in found.jobs for peer, problem in job.problems.items()]
    notes = list(dict.fromkeys(notes))
    _say(*notes[:_MOST_ROWS], style="yellow")
    if max(len(launches), len(notes)) > _MOST_ROWS:
        _say("The report has more.")
    if (call := found.call) and call.error:
        _say(f"The call failed: {call.error}", style="red")
    elif call and call.seconds:
        peers = "".join(f"; {name} {wording.duration(seconds)}" for name, seconds in call.peers.items())
        ratio = f". Ratio {call.ratio:.2f}" if call.ratio else ""
        _say(f"The call takes {wording.duration(call.seconds)}{peers}{ratio}.")
    _say(found.verdict, style="bold")
    if timeline:
        _say(timeline["summary"])
    _say(f"wrote {report}" + (f" and {timeline['file']}" if timeline else ""))


def _with_tool(
    name: str,
    request: CommandLine,
    target: Target,
    untimed: str | None,
    output: Path | None,
    extra: list[str],
    force: bool,
) -> dict[str, Any]:
    from pantile.tools.profile import launches, vendors

    tool = vendors.TOOLS[name]
    path = output or Path(f"{request.stem}-{name}{tool.suffix}")
    path = path if path.name.endswith(tool.suffix) else path.with_name(path.name + tool.suffix)
    if (program := vendors.find(tool)) is None:
        raise CommandError(f"{tool.program} was not found: it comes with {tool.suite}")
    if tool.dialect and (untimed or target.dialect != tool.dialect):
        vendor = "NVIDIA" if tool.dialect == "cuda" else "AMD"
        raise CommandError(f"{tool.program} needs an {vendor} GPU, and {untimed or f'this one is {target}'}")
    if tool.suffix or not path.is_dir():
        _claim([path], request, force)
    elif not force:
        raise CommandError(f"{path} exists: pass --force to write into it", 2)
    result: dict[str, Any] = {"tool": name, "file": str(path)}
    with environment({lines.VARIABLE: "1"}):  # kernels that are first built inside have line information
        if name == "torch":
            with launches.planned_for(target) if untimed else contextlib.nullcontext():
                rows = vendors.run_in_torch(request.job("cpu" if untimed else DEVICE), path, on_gpu=not untimed)
            times = {row.key: None if untimed else row.device_time_total / row.count / 1e6 for row in rows}
            kernels = [{"name": row.key, "launches": row.count, "seconds": times[row.key]} for row in rows]
            return {**result, "untimed": untimed, "kernels": kernels}
        child = [sys.executable, "-m", "pantile", "profile", "--inside", name, *request.command_line()]
        command = [program, *vendors.options(name, path, extra), *child]
        before = _changed(path)
        stdout = 2 if sys.stdout is sys.stderr else None  # to the error stream while ours goes there
        status = subprocess.run(command, stdout=stdout, check=False).returncode
    if status or _changed(path) == before:
        raise CommandError(f"{tool.program} " + (f"ended with status {status}" if status else f"did not write {path}"))
    return {**result, "command": command}


def _changed(path: Path) -> list[int]:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file.stat().st_mtime_ns for file in files if file.is_file()]


def _show_tool(result: dict[str, Any]) -> None:
    from pantile.tools.profile.wording import duration

    if "kernels" in result:
        rows = table("kernel", ">launches", ">mean time")
        for each in result["kernels"]:
            rows.add_row(each["name"], str(each["launches"]), duration(each["seconds"]) if each["seconds"] else "-")
        console().print(rows if result["kernels"] else "No kernel of Pantile's was launched.")
    if result.get("untimed"):
        _say(f"The kernels ran on the CPU, since {result['untimed']}. The trace says nothing of their speed.")
    _say(f"wrote {result['file']}")
