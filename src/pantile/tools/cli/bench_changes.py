"""A comparison of two runs, as tables."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from rich.text import Text

from pantile.tools.bench.comparison import Change, Comparison, Verdict
from pantile.tools.cli.common import console, size, table

_STYLES = {Verdict.WORSE: "bold red", Verdict.BETTER: "green", Verdict.UNCLEAR: "yellow", Verdict.NOISY: "yellow"}
_NAMED = 3  # so many of an operator's new or gone cases are named, and the rest are counted


def differences(machine: Mapping[str, tuple[Any, Any]]) -> list[str]:
    return [f"{name}: {old or 'none'} -> {new or 'none'}" for name, (old, new) in machine.items()]


def _value(value: float, kind: str) -> str:
    if kind == "memory":
        return size(value)
    return f"{value:.3f} s" if value >= 0.1 else f"{value * 1e3:.2f} ms" if value >= 1e-3 else f"{value * 1e6:.2f} µs"


def _percent(factor: float | None) -> str:
    return f"{factor - 1:+.1%}" if factor else "-"


def _name(change: Change) -> str:
    return f"{change.subject} {change.case}".strip()


def _show_moved(changes: list[Change]) -> None:
    rows = table("verdict", "of", "case", ">old", ">new", ">change", ">peers", ">noise")
    for each in changes:
        if each.verdict not in (Verdict.SAME, Verdict.FIXED) and each.old is not None and each.new is not None:
            values = _value(each.old, each.kind), _value(each.new, each.kind)
            shares = _percent(each.factor), _percent(each.peers), "-" if each.noise is None else f"{each.noise:.1%}"
            rows.add_row(Text(each.verdict, _STYLES.get(each.verdict, "")), each.subject, each.case, *values, *shares)
    if rows.row_count:
        console().print(rows)


def _show_others(changes: list[Change]) -> None:
    out, listed, lost = console(), defaultdict(list), defaultdict(list)
    for each in changes:
        if each.error:
            out.print(f"{each.verdict}: {_name(each)}: {each.error}", style="red", soft_wrap=True)
        elif each.verdict in (Verdict.FIXED, Verdict.NEW, Verdict.GONE):
            listed[f"{each.verdict}: {each.subject}"].append(each.case)
        for peer in each.lost:
            lost[peer].append(_name(each))
    for start, cases in listed.items():
        more = f"; and {len(cases) - _NAMED} more" if len(cases) > _NAMED else ""
        out.print(f"{start} {'; '.join(cases[:_NAMED])}{more}", soft_wrap=True)
    for peer, cases in lost.items():
        where = cases[0] if len(cases) == 1 else f"{len(cases)} cases"
        out.print(f"{peer} has no time now, in {where}", style="yellow", soft_wrap=True)


def show_comparison(comparison: Comparison, old: str) -> None:
    out, changes = console(), comparison.changes
    out.print(f"Against {old}", style="bold", soft_wrap=True)
    for line in (*(f"Differs: {each}" for each in differences(comparison.machine)), *comparison.notes):
        out.print(line, style="yellow", soft_wrap=True)
    if "card" in comparison.machine:
        out.print("The cards differ, so only a change beside the peers counts.", style="yellow")
    _show_moved(changes)
    _show_others(changes)
    pairs = [(each.factor, each.peers) for each in changes if each.kind == "case" and each.factor and each.peers]
    if len(pairs) > 1:
        ours, theirs = (_percent(statistics.geometric_mean(factors)) for factors in zip(*pairs, strict=True))
        out.print(f"Geometric means over {len(pairs)} cases: Pantile's time {ours}, the peers' {theirs}")
    counts = Counter(each.verdict for each in changes)
    out.print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()), style="bold")
