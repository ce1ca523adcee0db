"""`pantile verify`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from pantile import targets
from pantile.backends import device
from pantile.tools.cli import machine
from pantile.tools.cli.common import (
    CommandError,
    Jobs,
    Json,
    Operators,
    console,
    finite,
    print_json,
    progress,
    table,
    user_input,
)
from pantile.tools.pool import cores

if TYPE_CHECKING:
    from pantile.tools.verify.harness import Result


class Mode(StrEnum):
    gpu = "gpu"
    simulator = "simulator"
    interpreter = "interpreter"


class Framework(StrEnum):
    torch = "torch"
    jax = "jax"


def verify(
    operators: Operators = None,
    on: Annotated[Mode | None, typer.Option(help="By default the GPU if there is one, else the simulator.")] = None,
    target: Annotated[str | None, typer.Option(help="Check this target: simulated, unless it is the GPU's.")] = None,
    framework: Annotated[Framework, typer.Option(help="Whose arrays and gradients to check.")] = Framework.torch,
    quick: Annotated[bool, typer.Option("--quick", help="Run a sample of the checks.")] = False,
    jobs: Jobs = None,
    json: Json = False,
) -> None:
    """Check the operators' outputs and gradients against float64, on ordinary and on awkward inputs."""
    from pantile.ops._registry import entries
    from pantile.tools.verify import jax_bridge

    with user_input():
        names = [entry.name for entry in entries(dict.fromkeys(operators or ()))]
        simulated = targets.find(target or "sm_90a").name
    if target and on is Mode.interpreter:
        raise CommandError("--target cannot go with --on interpreter, which has no target", 2)
    mode, jax = on or Mode.gpu, framework is Framework.jax
    if mode is Mode.gpu and (reason := (machine.why_no_jax_gpu() if jax else machine.why_no_gpu()) or _why_not(target)):
        if on:
            raise CommandError(f"cannot verify on a GPU: {reason}")
        console(stderr=True).print(f"Using the simulator, since {reason}.")
        mode = Mode.simulator
    if jax and mode is not Mode.gpu and (reason := jax_bridge.why_unusable(gpu=False)):
        raise CommandError(f"cannot verify through JAX: {reason}")
    level = "quick" if quick else "full"
    results = run_checks(names, mode.value, simulated, level, jobs or cores(), framework.value)
    if json:
        where = {"mode": mode.value, "target": simulated if mode is Mode.simulator else None, "level": level}
        print_json({**where, "framework": framework.value, "machine": machine.describe(), **to_json(results)})
    else:
        simulator = "Pallas's interpret mode for" if simulated in targets.TPUS else "the simulator of"
        place = f"in {simulator} {simulated}" if mode is Mode.simulator else _PLACES[mode]
        show_checks(results, f"through JAX {place}" if jax else place)
    raise typer.Exit(int(any(result.status == "failed" for result in results)))


_PLACES = {Mode.gpu: "on the GPU", Mode.interpreter: "in the interpreter"}


def _why_not(target: str | None) -> str | None:
    """Why the GPU cannot stand for the target that was asked for."""
    own = device.devices()[0].target.name if target else None
    return None if own == target else f"the GPU's target is {own}"


def run_checks(
    names: Sequence[str], mode: str, target: str, level: str, jobs: int, framework: str = "torch", isolated: bool = True
) -> list[Result]:
    """Runs the checks behind a progress bar, and prints each failure as soon as it is known."""
    from pantile.tools.verify import harness

    results = []
    which: dict[str, Any] = {"mode": mode, "level": level, "framework": framework, "thorough": level == "full"}
    with progress() as bar:
        task = bar.add_task("starting", total=len(harness.plan(names, **which)))
        for result in harness.verify(names, target=target, jobs=jobs, isolated=isolated, **which):
            results.append(result)
            label = f"{result.operator}, {result.kind}, {result.case}"
            bar.update(task, advance=1, description=label)
            if result.status == "failed":
                bar.console.print(f"FAILED {label}: {result.message}", style="red", soft_wrap=True)
    return sorted(results, key=lambda result: names.index(result.operator))


def to_json(results: Sequence[Result]) -> dict[str, Any]:
    counts = {status: sum(r.status == status for r in results) for status in ("passed", "failed", "skipped")}
    return {**counts, "results": finite([*map(asdict, results)])}


def show_checks(results: Sequence[Result], where: str) -> None:
    rows = table("operator", ">passed", ">failed", ">skipped", ">worst error / bound", ">seconds")
    for name in dict.fromkeys(result.operator for result in results):
        own = [result for result in results if result.operator == name]
        count = Counter(result.status for result in own)
        shares = [c.error / c.bound for result in own for c in result.comparisons if c.bound]
        failed = Text(str(count["failed"]), "bold red" if count["failed"] else "")
        worst, seconds = f"{max(shares):.2f}" if shares else "-", f"{sum(result.seconds for result in own):.1f}"
        rows.add_row(name, str(count["passed"]), failed, str(count["skipped"]), worst, seconds)
    out, total = console(), Counter(result.status for result in results)
    out.print(rows)
    for note, times in Counter(r.message for r in results if r.message and r.status != "failed").items():
        out.print(f"{times} {'check' if times == 1 else 'checks'}: {note}", style="yellow")
    summary = f"Checks {where}: {total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped"
    out.print(summary, style="bold red" if total["failed"] else "bold green")
