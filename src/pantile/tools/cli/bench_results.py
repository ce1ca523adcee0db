"""A run's results, as tables."""

from __future__ import annotations

from collections import defaultdict

from rich.text import Text

from pantile.bench.results import PASSED, Cost, Report, Roofs, Row, TrainingStep
from pantile.targets import TARGETS
from pantile.tools.cli.common import console, table


def _rate(rate: float, bound: str) -> str:
    return f"{rate / 1e12:.0f} TFLOP/s" if bound == "compute" else f"{rate / 1e9:.0f} GB/s"


def cells(row: Row, roofs: Roofs) -> list[str | Text]:
    if not (row.seconds and row.rate):
        return [Text("skipped", "yellow") if row.skipped else Text("failed", "bold red")]
    share = row.share(roofs)
    ours = [f"{row.seconds * 1e6:.1f}", _rate(row.rate, row.bound), f"{share:.0%}" if share else "-"]
    if not (row.fastest_peer and row.ratio):
        return [*ours, "-", "-", "-"]
    ratio = Text(f"{row.ratio:.2f}", "green" if row.ratio >= 1 else "yellow")
    return [*ours, row.fastest_peer, f"{row.peers[row.fastest_peer] * 1e6:.1f}", ratio]


def _heading(report: Report) -> str:
    facts, roofs, gpus = report.machine, report.roofs, report.machine.get("gpus", [])[:1]
    parts = [f"{gpu['name']}, driver {facts.get('driver') or 'unknown'}" for gpu in gpus]
    parts.append(f"PyTorch {facts.get('packages', {}).get('torch') or 'unknown'}")
    if roofs.bandwidth:
        parts.append(f"copy roof {_rate(roofs.bandwidth, 'memory')}")
    if roofs.flops:
        parts.append(f"GEMM roof {_rate(roofs.flops, 'compute')}")
        for target in (TARGETS[gpu["target"]] for gpu in gpus if gpu.get("target") in TARGETS):
            parts[-1] += f" ({roofs.flops / target.peak_flops:.0%} of the data sheet's)"
    return "; ".join(parts)


def show_report(report: Report) -> None:
    out = console()
    out.print(_heading(report), style="bold")
    if report.rows:
        found = [(row.operator, row.case, *cells(row, report.roofs)) for row in report.rows]
        out.print(table("operator", "case", ">µs", ">rate", ">of roof", "fastest peer", ">µs", ">ratio", rows=found))
    for group, mean in report.means().items():
        line = f"{group}: geometric mean {mean.geometric:.3f}, lowest {mean.lowest:.3f}, over {mean.cases} cases"
        out.print(line + (f" ({mean.missing} more have no ratio)" if mean.missing else ""), style="bold")
    _show_tuned(report)
    if host := report.host_time:
        times = f"{host.seconds * 1e6:.1f} µs, against {host.pytorch_seconds * 1e6:.1f} µs for F.rms_norm"
        out.print(f"Host time of a warm rms_norm: {times} ({host.seconds / host.pytorch_seconds:.2f} times)")
        for each in host.others:
            against = f", against {each.pytorch_seconds * 1e6:.1f} µs for PyTorch" if each.pytorch_seconds else ""
            out.print(f"Host time of {each.operator} {each.case}: {each.seconds * 1e6:.1f} µs{against}")
    if report.first_calls:
        rows = table("first call of", "case", ">empty cache, s", ">warm cache, s", ">import, s")
        for call in report.first_calls:
            seconds = call.empty_cache, call.warm_cache, call.importing
            rows.add_row(call.operator, call.case, *(f"{each:.3f}" for each in seconds))
        out.print(rows)
    for setting in dict.fromkeys(step.key[1:] for step in report.training):
        _show_training([step for step in report.training if step.key[1:] == setting])
    _show_problems(report)


def _show_tuned(report: Report) -> None:
    out, rows = console(), table("kernel", ">default, µs", ">tuned, µs", ">default of tuned", "tuned schedule")
    for row in report.rows:
        if row.seconds and row.tuned_seconds:
            times = (f"{seconds * 1e6:.1f}" for seconds in (row.seconds, row.tuned_seconds))
            schedule = "the default" if row.tuned_schedule in (None, row.schedule) else row.tuned_schedule
            rows.add_row(row.operator, *times, f"{row.of_tuned:.2f}", schedule)
    if rows.row_count:
        out.print(rows)
    for group, mean in report.means(lambda row: row.of_tuned).items():
        line = f"{group}, default of tuned: geometric mean {mean.geometric:.3f}, lowest {mean.lowest:.3f}"
        out.print(f"{line}, over {mean.cases} cases", style="bold")


def _cost_cells(cost: Cost | None, stock: Cost | None) -> list[str]:
    if cost is None:
        return ["-", "-"]
    seconds = f"{cost.seconds * 1e3:.1f}" + (f" ({stock.seconds / cost.seconds:.2f})" if stock else "")
    if not cost.peak_bytes:
        return [seconds, "-"]
    share = f" ({cost.peak_bytes / stock.peak_bytes:.2f})" if stock and stock.peak_bytes else ""
    return [seconds, f"{cost.peak_bytes / 2**30:.2f}{share}"]


def _show_training(steps: list[TrainingStep]) -> None:
    out, stock = console(), next((each for each in steps if each.contender == "stock"), None)
    rows = table("training", ">step, ms", ">peak, GiB", ">forward+backward, ms", ">peak, GiB", ">loss")
    for each in steps:
        whole = _cost_cells(each.step, stock.step if stock else None)
        passes = _cost_cells(each.forward_backward, stock.forward_backward if stock else None)
        rows.add_row(each.contender, *whole, *passes, "-" if each.loss is None else f"{each.loss:.4f}")
    out.print(rows)
    brackets = " In brackets: the speed-up over stock, and the share of its memory." if stock else ""
    out.print(f"{steps[0].layers} layers, {steps[0].tokens} tokens.{brackets}")
    for each in steps:
        if each.problem:
            out.print(f"{each.contender}: {each.problem}", style="yellow")


def _show_problems(report: Report) -> None:
    out, absent = console(), defaultdict(list)
    for row in report.rows:
        if row.skipped:
            absent[f"{row.error}"].append(f"{row.operator} {row.case}")
        for peer, problem in row.problems.items():
            absent[f"{peer}: {problem}"].append(f"{row.operator} {row.case}")
        for name, verdict in row.audits.items():
            if verdict != PASSED:
                absent[f"the audit of {name} {verdict}"].append(f"{row.operator} {row.case}")
    for problem, cases in absent.items():
        out.print(f"{problem}, in {cases[0] if len(cases) == 1 else f'{len(cases)} cases'}", style="yellow")
    failures = {f"{row.operator} {row.case}": row.error for row in report.rows if row.error and not row.skipped}
    failures |= {f"the training step of {each.contender}": each.error for each in report.training if each.error}
    failures |= {f"the {name} roof": problem for name, problem in report.roofs.problems.items()} | report.problems
    for what, problem in failures.items():
        out.print(f"FAILED {what}: {problem}", style="red", soft_wrap=True)
    if report.pending:
        left = f"{report.pending[0]}" + (f" and {len(report.pending) - 1} more" if report.pending[1:] else "")
        out.print(f"Not yet measured: {left}. Go on with --resume.", style="yellow", soft_wrap=True)
