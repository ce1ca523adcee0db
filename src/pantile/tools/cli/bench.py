"""`pantile bench`."""

from __future__ import annotations

import math
import time
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pantile.bench.results import Report, Sitting
from pantile.tools.bench import machines
from pantile.tools.bench.comparison import LEAST_NOISE, compare
from pantile.tools.cli import machine
from pantile.tools.cli.bench_changes import differences, show_comparison
from pantile.tools.cli.bench_results import cells, show_report
from pantile.tools.cli.common import (
    CommandError,
    Force,
    Jobs,
    Json,
    Operators,
    claim,
    console,
    print_json,
    progress,
    table,
    user_input,
)
from pantile.tools.pool import cores

if TYPE_CHECKING:
    from pantile.tools.bench.kernels.case import Case
    from pantile.tools.bench.kernels.run import KernelRun
    from pantile.tools.bench.run import Run
    from pantile.tools.bench.selection import Choice

_REGRESSED, _OUT_OF_TIME = 3, 4  # exit statuses


def bench(
    operators: Operators = None,
    case: Annotated[
        list[str] | None, typer.Option("--case", "-k", help="Only cases with this text in their name, or this group.")
    ] = None,
    peer: Annotated[list[str] | None, typer.Option("--peer", "-p", help="Only this peer, or none.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only a case or two of each operator.")] = False,
    sweep: Annotated[bool, typer.Option("--sweep", help="Time seeded random shapes in place of the cases.")] = False,
    seed: Annotated[int | None, typer.Option(help="The seed of that sweep. 0 by default.")] = None,
    count: Annotated[int | None, typer.Option(help="How many shapes it draws for each group.")] = None,
    overlap: Annotated[
        bool | None, typer.Option(help="Time cases while others compile. By default only in a sweep.")
    ] = None,
    speed: Annotated[
        bool | None,
        typer.Option(help="Benchmark the cases against their peers. With a model, only if some are chosen."),
    ] = None,
    host: Annotated[bool, typer.Option("--host", help="Also time the host's share of eager calls.")] = False,
    first_call: Annotated[
        bool, typer.Option("--first-call", help="Also time each operator's first call, in new processes.")
    ] = False,
    training: Annotated[bool, typer.Option("--training", help="Time a training step at Llama-3-8B's sizes.")] = False,
    decoding: Annotated[bool, typer.Option("--decoding", help="Time that model's decoding and first token.")] = False,
    jax: Annotated[bool, typer.Option("--jax", help="Time large operators inside jax.jit, beside PyTorch.")] = False,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Time plain kernels with no schedule. Arguments name some, or groups.")
    ] = False,
    tune: Annotated[bool, typer.Option("--tune", help="Compare those kernels with the tuner's best too.")] = False,
    layers: Annotated[int, typer.Option(help="The layers of that model.")] = 4,
    tokens: Annotated[int, typer.Option(help="The tokens of that step.")] = 4096,
    contender: Annotated[
        list[str] | None,
        typer.Option(help="Only this one in that step: stock, Pantile, 'Pantile with logits', Liger or torch.compile."),
    ] = None,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases, and time nothing.")] = False,
    jobs: Jobs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A JSON file, saved after each case.")] = None,
    force: Force = False,
    json: Json = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Add what the output file lacks. With --force, time the chosen again.")
    ] = False,
    time_limit: Annotated[float | None, typer.Option(help="Start nothing after so many seconds.")] = None,
    compare: Annotated[Path | None, typer.Option(help="Flag changes from this results file.")] = None,
    noise: Annotated[float | None, typer.Option(help="The least change that counts, in percent. 3 by default.")] = None,
    load: Annotated[Path | None, typer.Option(help="Show or compare this results file, and time nothing.")] = None,
    audit: Annotated[bool, typer.Option(help="Check that each timed graph does its work.")] = True,
) -> None:
    """Check the operators' results on the GPU, then time them against the peers that are installed."""
    deadline = time.monotonic() + (time_limit or math.inf)
    from pantile.tools.bench.selection import select, select_drawn, select_for_jax

    for name, value in (("--time-limit", time_limit), ("--noise", noise), ("--count", count)):
        if value is not None and not 0 < value < math.inf:
            raise CommandError(f"{name} must be a number above 0, got {value:g}", 2)
    if (seed, count) != (None, None) and not sweep:
        raise CommandError("--seed and --count need --sweep", 2)
    if seed is not None and seed < 0:
        raise CommandError(f"--seed must not be negative, got {seed}", 2)
    if sweep and (quick or first_call or jax or speed is False):
        raise CommandError("--sweep takes none of --quick, --first-call, --jax and --no-speed", 2)
    if noise and not compare:
        raise CommandError("--noise needs --compare", 2)
    if resume and not output:
        raise CommandError("--resume needs --output, which names the file to go on from", 2)
    if tune and not kernels:
        raise CommandError("--tune needs --kernels. `pantile tune` tunes operators", 2)
    parts_asked = case, quick, host, first_call, training, decoding, jax, contender, sweep, overlap is not None
    chosen = *parts_asked, peer, kernels, list_cases, resume, time_limit
    old = _read(compare) if compare else None
    if load:
        if operators or output or any(chosen) or speed is not None or not audit:
            raise CommandError("--load times nothing, and takes only --compare, --noise and --json", 2)
        raise typer.Exit(_REGRESSED * _present(_read(load), old, str(compare), noise, json, stored=True))
    if "all_reduce" in (operators or ()):
        from pantile.tools.cli.collectives import bench_all_reduce

        if operators != ["all_reduce"] or any(chosen) or compare or not audit:
            raise CommandError("all_reduce is timed alone, and takes only --output, --force and --json", 2)
        raise typer.Exit(bench_all_reduce(output, force, json))
    if kernels and (any(parts_asked) or speed is not None):
        raise CommandError("--kernels are timed alone: choose among them by name or group, as in --kernels flash", 2)
    with user_input():
        plain, plain_peers = _select_kernels(operators or [], peer) if kernels else ([], None)
        filters = list(dict.fromkeys(operators or ())), case or (), peer or ()
        choices = (
            [] if kernels else select_drawn(seed or 0, count, *filters) if sweep else select(*filters, quick=quick)
        )
        if speed is None:
            speed = not jax and (bool(operators or case or quick or sweep) or not (training or decoding))
        if not (speed or host or first_call or training or decoding or jax):
            raise ValueError("--no-speed leaves nothing to measure: add --host, --first-call, --training or --decoding")
        in_jax = select_for_jax(list(dict.fromkeys(operators or ())), case or (), quick=quick) if jax else []
        if contender and not training:
            raise ValueError("--contender needs --training")
    if list_cases:
        listed = [
            (c.operator, c.benchmark.name, c.benchmark.group, c.peers)
            for c in (choices if speed or not jax else in_jax)
        ]
        _list(listed + [(*each.key, each.group, each.against) for each in plain], json)
        return
    earlier = _read(output, resuming=True) if resume and output and output.exists() else None
    if reason := machine.why_no_gpu() or (machine.why_no_jax_gpu() if jax else None):
        if compare:
            raise CommandError(f"nothing was compared, since {reason}. --load NEW.json compares two stored files.")
        console(stderr=json).print(f"Nothing was timed, since {reason}. `pantile verify` works without a GPU.")
        if json:
            print_json({"machine": machine.describe(), "skipped": reason, "rows": []})
        return
    from pantile.bench.training import CONTENDERS, Training
    from pantile.tools.bench.decoding import Decoding
    from pantile.tools.bench.kernels.run import KernelRun
    from pantile.tools.bench.run import Run

    with user_input():
        setting = Training(layers, tokens, tuple(contender or CONTENDERS)) if training else None
        serving = Decoding(layers) if decoding else None
    claim([output] if output else [], force or resume)
    first_calls = _typical(choices) if first_call else []
    workers = min(jobs or cores(), len(choices))
    parts: dict[str, Any] = {"training": setting, "decoding": serving, "jax": in_jax}
    parts["overlapped"] = sweep if overlap is None else overlap
    run: Run | KernelRun
    if kernels:
        run = KernelRun(plain, plain_peers, tune, jobs or cores(), audit, deadline)
    else:
        run = Run(choices if speed else [], host, first_calls, workers, audited=audit, deadline=deadline, **parts)
    if earlier:
        run = run if force else run.after(earlier)
        _reopen(earlier, machine.describe(), str(output), bool(run.names))
    report = measure(run, output, earlier)
    regressed = _present(report, old, str(compare), noise, json, stored=False)
    late = not set(report.pending).isdisjoint(run.names)
    raise typer.Exit(1 if report.failed else _REGRESSED if regressed else _OUT_OF_TIME if late else 0)


def _select_kernels(names: list[str], peers: list[str] | None) -> tuple[list[Case], list[str] | None]:
    from pantile.tools.bench.kernels import cases

    chosen = cases(*names)
    known = [*dict.fromkeys(peer for case in chosen for peer in case.against), "none"]
    for peer in peers or ():
        if peer.lower() not in known:
            raise ValueError(f"--peer must be one of {', '.join(known)}, got {peer!r}")
    return chosen, [peer.lower() for peer in peers] if peers else None


def _read(path: Path, resuming: bool = False) -> Report:
    with user_input():
        report = Report.load(path, others=resuming)
    if not (resuming or report.rows or report.host_time or report.first_calls or report.training or report.failed):
        raise CommandError(f"{path} holds no measurements", 2)
    return report


def _reopen(report: Report, facts: dict[str, Any], name: str, adds: bool) -> None:
    """Refuses another kind of card. If this run adds anything, its machine is recorded."""
    changed = machines.differences(report.machine, facts)
    if cards := changed.get("card"):
        raise CommandError(
            f"--resume needs the same kind of card: {name} is from {cards[0]}, and this is {cards[1]}", 2
        )
    if adds:
        for line in differences(changed):
            console(stderr=True).print(f"Since {name} was begun, {line}", style="yellow", soft_wrap=True)
        report.resumed.append(Sitting(facts))


def _present(report: Report, old: Report | None, name: str, noise: float | None, json: bool, stored: bool) -> bool:
    """Shows the results and their comparison with the old ones. Returns whether there is a regression."""
    least = noise / 100 if noise else LEAST_NOISE
    comparison = compare(old, report, least, None if stored else _still_known(old)) if old else None
    if json:
        print_json(report.to_json() | ({"comparison": comparison.to_json()} if comparison else {}))
    else:
        if not (stored and comparison):
            show_report(report)
        if comparison:
            show_comparison(comparison, name)
    return bool(comparison and comparison.regressed)


def _still_known(old: Report) -> set[tuple[str, str]]:
    """The old rows that some run could measure today."""
    from pantile.tools.bench import in_jax
    from pantile.tools.bench.decoding import WAYS
    from pantile.tools.bench.kernels import cases
    from pantile.tools.bench.selection import select

    known = {choice.key for choice in select()} | {case.key for case in cases()}
    return {
        row.key
        for row in old.rows
        if row.operator in (*WAYS, "all_reduce")
        or row.seed is not None
        or (row.operator, in_jax.plain_name(row)) in known
    }


def _typical(choices: list[Choice]) -> list[Choice]:
    """One case of each operator."""
    return [
        max(own, key=lambda choice: (not choice.benchmark.backward, choice.benchmark.quick))
        for _, own in groupby(choices, key=lambda choice: choice.operator)
    ]


def _list(cases: list[tuple[str, str, str, tuple[str, ...]]], json: bool) -> None:
    if json:
        print_json({"cases": [dict(zip(("operator", "case", "group", "peers"), each, strict=True)) for each in cases]})
        return
    rows = [(operator, name, group, ", ".join(peers)) for operator, name, group, peers in cases]
    console().print(table("operator", "case", "group", "peers", rows=rows))


def measure(run: Run | KernelRun, output: Path | None = None, earlier: Report | None = None) -> Report:
    """Carries out a run behind a progress bar. A log has no bar, so it gets a line for each case instead."""
    from pantile.testing import timing
    from pantile.tools.bench.kernels.run import KernelRun

    report = earlier or Report(machine.describe())
    logged = {row.key: row for row in report.rows}

    def catch_up() -> None:
        if output:
            report.save(output)
        for row in report.rows if bar.disable else []:
            if logged.get(row.key) is not row:
                logged[row.key] = row
                outcome = row.error or " ".join(map(str, cells(row, report.roofs)))
                outcome += f", {row.of_tuned:.2f} of tuned" if row.of_tuned else ""
                bar.console.print(f"{row.operator} {row.case}: {outcome}", soft_wrap=True)

    with progress() as bar:
        task = bar.add_task("compiling" if run.jobs > 1 else "starting", total=run.count)
        steps = run.steps(report) if isinstance(run, KernelRun) else run.steps(report, timing.CudaClock())
        for done, step in enumerate(steps):
            bar.update(task, completed=done, description=step)
            catch_up()
        catch_up()
    return report
