"""The tables of `pantile bench --sweep`."""

import statistics
from collections import Counter

from manual.families import Line, is_slower, strongest, summarise
from manual.markdown import joined, listed, paragraph, table
from manual.results import Figures
from manual.speed import call, card, micro, number, origin
from pantile.bench.results import Row

_ABSENT = "There are no figures for random shapes yet."


def _cells(line: Line) -> list[object]:
    peers = line.strongest
    names = ", ".join(f"{name} ({count})" if len(peers) > 1 else name for name, count in peers.items())
    figures = line.mean, line.ratios[0], statistics.median(line.ratios), line.ratios[-1]
    return [line.work, names, len(line.rows), sum(map(is_slower, line.ratios)), *map(number, figures)]


def _lowest(line: Line) -> list[str]:
    row = line.rows[0]
    times = micro(row.seconds), strongest(row), micro(row.peers[row.fastest_peer])
    return [line.work, _call(row), *times, number(row.ratio)]


def _call(row: Row) -> str:
    return call(row.operator, row.case.removesuffix(f", seed {row.seed}"))


def _gaps(rows: list[Row], unreached: int) -> list[str]:
    """What the tables leave out."""
    failed = [_call(row) for row in rows if row.error and not row.skipped]
    alone = sum(row.skipped or not (row.ratio or row.error) for row in rows)
    absent = Counter((peer, why.startswith("disagrees")) for row in rows for peer, why in row.problems.items())
    wrong, idle = ([f"{peer} ({n})" for (peer, it), n in absent.items() if it == kind] for kind in (True, False))
    return [
        f"Peers that did not run some of their cases: {', '.join(idle)}." * bool(idle),
        f"Peers that gave another result in some, and do not count there: {', '.join(wrong)}." * bool(wrong),
        f"Pantile failed in {'; '.join(failed)}." * bool(failed),
        f"Cases left out since they did not fit or no peer counts: {alone}." * bool(alone),
        f"Cases that the run had no time for: {unreached}." * bool(unreached),
    ]


def sweep(figures: Figures) -> str:
    if not (results := figures.swept):
        return _ABSENT
    rows = results.rows("sweep")
    lines, seeds = summarise(rows), listed([*map(str, sorted({row.seed for row in rows}))])
    unaudited = "The graphs were not audited." * (not any(row.audits for row in rows))
    unreached = sum(", seed " in name for name in results.report.pending)
    spread = ">Cases", ">Slower", ">Geometric mean", ">Lowest", ">Median", ">Highest"
    return joined(
        table((f"On an {card(results)}", "Strongest peers (cases)", *spread), map(_cells, lines)),
        table(("Work", "Lowest case", ">µs", "Strongest peer", ">µs", ">Ratio"), map(_lowest, lines)),
        paragraph(
            f"The seed was {seeds}. [sweep.json](sweep.json) has every case.", unaudited, *_gaps(rows, unreached)
        ),
        origin(results),
    )


def spread(figures: Figures) -> str:
    """The README's sentence on the chart."""
    if not figures.swept:
        return _ABSENT
    ratios = [ratio for line in summarise(figures.swept.rows("sweep")) if line.is_fair for ratio in line.ratios]
    return paragraph(
        f"The chart above has {len(ratios)} calls at random shapes on an {card(figures.swept)}.",
        f"Pantile is slower than the strongest peer in {sum(map(is_slower, ratios))} of them,",
        f"and under 0.9 of its speed in {sum(ratio < 0.9 for ratio in ratios)}.",
    )
