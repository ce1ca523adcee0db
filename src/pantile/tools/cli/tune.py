"""`pantile tune`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from pantile.tools.cli.common import CommandError, Jobs, Json, console, print_json, progress, table, user_input

if TYPE_CHECKING:
    from pantile.ir.dtypes import DType
    from pantile.ops._registry import Case, Entry
    from pantile.targets import Target
    from pantile.testing.timing import Clock
    from pantile.tools.tune.builders import Builders
    from pantile.tools.tune.calls import Recorded
    from pantile.tools.tune.search import Tuned

_INTERRUPTED = 130


class Job(NamedTuple):
    """One call to tune. `where` starts a message about it."""

    name: str
    function: Callable[..., Any]
    case: Case
    backward: bool
    where: str = ""

    @property
    def label(self) -> str:
        specs = self.case.specs.values()
        shapes = [("x".join(map(str, x.shape)) or "()") + "(permuted)" * (x.order is not None) for x in specs]
        options = [f"{name}={value}" for name, value in self.case.options.items()]
        return " ".join([self.name, *shapes, self.case.dtype.name, *options, *["backward"] * self.backward])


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
    from pantile.runtime import tuned
    from pantile.runtime.kernel import default_target
    from pantile.tools.tune.builders import Builders

    with user_input():
        if any(re.search(r"\.py(:\w+)?$", word) for word in what):
            wanted, notes = [_users_call(what, tokens, dtype, backward, settings or [])], list[str]()
        elif settings:
            raise ValueError("--set is for FILE.py:NAME: give an operator's options as columns in a file of shapes")
        else:
            wanted, notes = _gather(what, _counts(tokens), dtype, backward)
        work = _record(wanted, default_target())
    for note in notes:
        typer.echo(f"note: {note}", err=True)
    report: dict[str, Any] = {"file": str(tuned.path()), "card": None, "not_timed": None, "interrupted": False}
    calls: list[dict[str, Any]] = [{"call": job.label, "status": "not timed", "kernels": []} for job, _ in work]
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
    words: Sequence[str], tokens: str | None, dtype: str | None, backward: bool, settings: Sequence[str]
) -> Job:
    from pantile.ir.dtypes import bfloat16
    from pantile.ops._registry import Case, Input
    from pantile.tools.cli import calls
    from pantile.tools.tune import values
    from pantile.tools.tune.sheets import Cell

    if not re.search(r"\.py:\w+$", words[0]) or tokens is not None:
        raise ValueError("your own kernel comes first and alone, with its shapes: pantile tune mine.py:NAME 512x4096")
    chosen = bfloat16 if dtype is None else values.dtype(Cell(dtype, "--dtype"))
    call = calls.parse(words[0], words[1:], chosen.name, settings)
    for name, spec in call.inputs.items():
        if not spec.dtype.is_float and spec.dtype.bytes > 1:
            raise ValueError(f"{name} may hold indices or lengths, which shapes do not give: pass real ones to pt.tune")
    inputs = {name: Input(tuple(spec.shape), spec.dtype) for name, spec in call.inputs.items()}
    return Job(call.name, call.function, Case("", inputs, call.settings, chosen), backward)


def _gather(words: Sequence[str], tokens: list[int], dtype: str | None, backward: bool) -> tuple[list[Job], list[str]]:
    """The distinct calls that the command line asks for, and notes for the user."""
    from pantile.ir.dtypes import bfloat16
    from pantile.ops._registry import entries
    from pantile.tools.tune import shapes, values
    from pantile.tools.tune.sheets import Cell

    chosen = None if dtype is None else values.dtype(Cell(dtype, "--dtype"))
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
    jobs: list[Job] = []
    notes, problems = [], []
    for entry, texts in named:
        if texts:
            jobs.append(Job(entry.name, entry.function, _case(entry, texts, chosen or bfloat16), backward))
        else:
            cases = [each.case for each in entry.benchmarks]
            jobs += [
                Job(entry.name, entry.function, replace(x, dtype=chosen or x.dtype), backward and x.gradients)
                for x in cases
            ]
    for file in files:
        try:
            requests, remarks = shapes.read(file, tokens)
        except ValueError as error:
            problems.append(str(error))
            continue
        notes += remarks
        for each in requests:
            (entry,), texts = entries([each.operator]), ["x".join(map(str, shape)) for shape in each.shapes]
            try:
                case = replace(_case(entry, texts, chosen or each.dtype or bfloat16), options=each.options)
                jobs.append(Job(entry.name, entry.function, case, backward or bool(each.backward), f"{each.where}: "))
            except (ValueError, CommandError) as error:
                problems.append(f"{each.where}: {error}")
    if problems:
        raise ValueError(shapes.listed(problems))
    distinct: dict[object, Job] = {}
    for job in jobs:
        distinct.setdefault((job.label, repr(job.case.specs), job.case.fused), job)
    return list(distinct.values()), notes


def _case(entry: Entry, texts: Sequence[str], dtype: DType) -> Case:
    """A call with these shapes. An input is laid out and scaled as in the operator's benchmarks, where those agree."""
    from pantile.ops._registry import Case, Input
    from pantile.tools.cli import calls

    if not texts:
        raise ValueError(f"{entry.name} needs a shape for each input")
    fixed, inputs = calls.fixed_dtypes(entry), {}
    for name, given in calls.parse(entry.name, texts, dtype.name, ()).inputs.items():
        shape, own = given.shape, fixed.get(name) if given.dtype is dtype else given.dtype
        usual = [each.case.specs[name] for each in entry.benchmarks if name in each.case.inputs]
        if name in fixed and fixed[name].is_integer and any(spec.edit for spec in usual):
            raise ValueError(
                f"the work of {entry.name} depends on the values in {name}: give no shapes, which tunes its "
                "benchmarks, or pass real tensors to pt.tune"
            )
        orders = {spec.order for spec in usual if len(spec.shape) == len(shape)}
        like = usual[0] if usual else Input(shape)
        inputs[name] = Input(shape, own, like.mean, like.scale, orders.pop() if len(orders) == 1 else None)
    return Case("", inputs, dtype=dtype)


def _record(jobs: Sequence[Job], target: Target) -> list[tuple[Job, Recorded]]:
    """Runs every call's host code, so that the operators refuse what they must before anything is timed."""
    from pantile.runtime.spec import TensorSpec
    from pantile.testing.data import dense_strides
    from pantile.tools.tune import calls, shapes

    work, problems = [], []
    for job in jobs:
        case, specs = job.case, {}
        for name, x in case.specs.items():
            row = sum(case.specs[part].shape[-1] for part in case.fused) if name in case.fused else None
            strides = dense_strides(x.shape, x.order) if row is None else dense_strides((*x.shape[:-1], row))
            specs[name] = TensorSpec(x.shape, x.dtype or case.dtype, strides)
        try:
            work.append((job, calls.record(job.function, (), {**specs, **case.options}, target, job.backward)))
        except (ValueError, TypeError) as error:
            problems.append(f"{job.where}{error}")
    if problems:
        raise ValueError(shapes.listed(list(dict.fromkeys(problems))))
    return work


def _gpu() -> tuple[str, str, Callable[[], Clock]] | None:
    """The first GPU's name, PyTorch's name for it, and what makes its clock. PyTorch is not imported yet."""
    from pantile.backends import device

    def clock() -> Clock:
        from pantile.testing.timing import CudaClock

        return CudaClock()

    return next(((gpu.name, "cuda", clock) for gpu in device.devices()), None)


def _run(
    work: Sequence[tuple[Job, Recorded]],
    builders: Builders,
    again: bool,
    report: dict[str, Any],
    calls: list[dict[str, Any]],
) -> None:
    """Fills in the report as it goes, so that an interruption leaves it true."""
    from pantile.runtime import tuned
    from pantile.testing.data import import_torch, make_inputs
    from pantile.tools.cli import machine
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
            bar.update(task, completed=number, description=job.label)
            stored = [site for site in recorded.sites if search.entry_for(site.choice)]
            stored = [site for site in stored if not again or repr(site.choice.key) in done]
            fields = search.prepare(recorded, [site for site in recorded.sites if site not in stored], builders)
            if not fields:
                call["status"] = "already tuned" if stored else "has no other schedules"
                continue
            if clock is None:  # importing PyTorch takes seconds, and by now the compilers have work to do
                if reason := machine.why_no_gpu():
                    report["not_timed"] = reason
                    return
                clock = make_clock()
            try:
                tensors = list(make_inputs(job.case, device).values())
                for result in search.search(recorded, fields, builders, tensors, clock, report["card"]):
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
    rows = table("call", "kernel", ">timed", ">default µs", ">tuned µs", "changes")
    for call in calls:
        for row in _rows(call):
            rows.add_row(*row)
    out.print(rows)
    for call in calls:
        for kernel in call["kernels"]:
            if wrong := [each for each in kernel["rejected"] if each["why"] == "gives another result"]:
                out.print(
                    f"{call['call']}: {len(wrong)} schedules of {kernel['kernel']} gave another result", style="yellow"
                )
    out.print(f"Schedules for {report['card']} are in {report['file']}", soft_wrap=True)
