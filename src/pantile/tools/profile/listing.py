"""A kernel's Python in the report, with what each line cost beside it."""

from __future__ import annotations

import itertools
import keyword
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pantile.tools.profile import wording
from pantile.tools.profile.findings import Line
from pantile.tools.profile.markup import Content, Markup, tag

_TOKEN = re.compile(
    r"""(?P<comment>#.*)|(?P<string>\"{3}[\s\S]*?\"{3}|'{3}[\s\S]*?'{3}|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
    rf"|(?P<keyword>\b(?:{'|'.join(keyword.kwlist)})\b)|\w+|[\s\S]"
)
_HEADINGS = (("Sectors", "touched / needed"), ("Bank passes", "taken / needed"), ("Instructions", "click to see"))


def listings(lines: Sequence[Line]) -> Iterator[Markup]:
    for file, group in itertools.groupby(lines, key=lambda line: line.file):
        own = list(group)
        headings = [tag("span.figure", tag("b", name), tag("div", detail)) for name, detail in _HEADINGS]
        rows = [tag("div.row.head", tag("span.file", os.path.basename(file), title=file), headings)]
        for before, line, code in zip([None, *own], own, _coloured([line.text for line in own])):
            if before and line.number != before.number + 1:
                rows.append(tag("div.gap", "⋮"))
            rows.append(_row(line, code))
        yield tag("div.listing", rows)


def _coloured(texts: Sequence[str]) -> list[list[Content]]:
    rows: list[list[Content]] = [[]]
    for token in _TOKEN.finditer("\n".join(texts)):
        for number, part in enumerate(token[0].split("\n")):
            rows += [[]] if number else []
            rows[-1].append(tag(f"span.{token.lastgroup}", part) if token.lastgroup else part)
    return rows


def _ratio(taken: int, needed: int, unit: str) -> Markup:
    if not needed:
        return tag("span.figure")
    kind = "span.figure" + ".warn" * (taken >= wording.WASTEFUL * needed)
    return tag(kind, f"{taken:,} / {needed:,}", tag("span.unit", f" {unit}"))


def _row(line: Line, code: Content) -> Markup:
    costs, remarks, count = line.costs, wording.remarks(line), len(line.instructions)
    by_tma = line.copy_engine and not costs.sectors
    cells = (
        tag("span.number", str(line.number)),
        tag("code", code),
        tag("span.figure.soft", "TMA") if by_tma else _ratio(costs.sectors, costs.needed_sectors, "sectors"),
        _ratio(costs.passes, costs.needed_passes, "passes"),
        tag("span.figure.count", [f"{count:,}", tag("span.unit", " instruction" + "s" * (count > 1))] if count else ""),
        [tag("span.remark", remark) for remark in remarks],
    )
    kind = ".row" + ".slow" * bool(remarks)
    if not count:
        return tag(f"div{kind}", cells)
    mix = ", ".join(f"{times} {opcode}" for opcode, times in Counter(line.opcodes).most_common())
    machine = tag("div.machine", tag("div.soft", mix), tag("pre", "\n".join(line.instructions)))
    return tag("details", tag(f"summary{kind}", cells), machine)
