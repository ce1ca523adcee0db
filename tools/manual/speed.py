"""The tables and sentences that give timings."""

from itertools import groupby

from manual.families import FAMILIES, OPERATORS, Family, family_of, summarise
from manual.markdown import joined, listed, paragraph, table
from manual.results import Results
from pantile.bench.results import Cost, Roofs, Row
from pantile.ir import dtypes
from pantile.ops._registry import entries
from pantile.tools.bench.selection import CUDNN, PYTORCH

GOAL = 80  # percent of the roof
_BACKWARD = " forward+backward"
_ABSENT = "The results file has no figures for this."
_PACKAGES = {
    "nvidia-cuda-nvrtc": "CUDA",
    "torch": "PyTorch",
    "jax": "JAX",
    "transformers": "transformers",
    "liger-kernel": "Liger",
    "flashinfer-python": "FlashInfer",
    "fla-core": "flash-linear-attention",
}


def card(results: Results) -> str:
    return next((gpu["name"] for gpu in results.report.machine.get("gpus", ())), "unnamed card")


def _call(operator: str, case: str) -> str:
    return f"`{operator}` " + case.replace(" bfloat16", "").replace(_BACKWARD, ", with backward")


def _number(x: float | None, form: str = ".2f") -> str:
    return "" if x is None else format(x, form)


def _micro(seconds: float | None, form: str = ".1f") -> str:
    return format(seconds * 1e6, form) if seconds else "failed"


def _rate(rate: float | None, bound: str) -> str:
    return "" if not rate else f"{rate / 1e12:.0f} TFLOP/s" if bound == "compute" else f"{rate / 1e9:.0f} GB/s"


def percent_of_roof(row: Row, roofs: Roofs) -> int | None:
    """A GEMM of 8-bit operands is held to twice the bfloat16 roof. Nothing is rounded up to the goal."""
    if (share := row.share(roofs)) is None:
        return None
    dtype = dtypes.BY_NAME.get(row.case.removesuffix(_BACKWARD).split()[-1])
    percent = share * (50 if row.bound == "compute" and dtype is not None and dtype.bytes == 1 else 100)
    return round(percent) if percent >= GOAL else min(round(percent), GOAL - 1)


def _own(results: Results, family: Family) -> list[Row]:
    rows = [row for row in results.rows("operators") if family_of(row.operator, row.group) == family]
    return sorted(rows, key=lambda row: list(OPERATORS).index(row.operator))


def _reaching(results: Results, family: Family) -> str:
    shares = [percent_of_roof(row, results.report.roofs) for row in _own(results, family)]
    return f"{sum(share is not None and share >= GOAL for share in shares)} of {len(shares)}"


def _untimed(results: Results, family: Family) -> str | None:
    known = {(row.operator, row.case) for row in results.report.rows}
    names = [
        entry.name
        for entry in entries()
        for each in entry.benchmarks
        if family_of(entry.name, each.group) == family and (entry.name, each.name) not in known
    ]
    counts = [f"`{name}` ({len(list(own))})" for name, own in groupby(names)]
    return f"There are benchmarks with no figures yet for {listed(counts)}." if counts else None


def cases(results: Results, family: Family) -> str:
    def cells(row: Row) -> list[str]:
        share = percent_of_roof(row, results.report.roofs)
        intensity = row.flops / row.bytes
        return [
            _call(row.operator, row.case),
            f"{intensity:.{int(intensity < 10)}f}",
            _micro(row.seconds),
            _rate(row.rate, row.bound),
            "" if share is None else f"{share}%" if share >= GOAL else f"**{share or '<1'}%**",
            row.fastest_peer or "",
            _number(row.ratio),
        ]

    headings = "Call", ">FLOPs a byte", ">µs", ">Rate", ">Of the roof", "Fastest baseline", ">Ratio"
    verdict = f"**{_reaching(results, family)} cases reach {GOAL}% of their roof** on an {card(results)}."
    return joined(
        paragraph(verdict, "Any others are in bold. [Performance](performance.md) has the method."),
        table(headings, map(cells, _own(results, family))),
        paragraph(results.notes.get(family.page), _untimed(results, family)),
    )


def families(results: Results) -> str:
    rows = [(f"[{each.title}]({each.page}.md)", _reaching(results, each)) for each in FAMILIES]
    return table(("Family", f">Cases at {GOAL}% of the roof or more"), rows)


def origin(results: Results) -> str:
    machine, roofs = results.report.machine, results.report.roofs
    packages = machine.get("packages", {})
    versions = [f"{title} {packages[name]}" for name, title in _PACKAGES.items() if packages.get(name)]
    software = listed([f"driver {machine.get('driver') or 'unknown'}", *versions])
    ceilings = "The roofs were not measured."
    if roofs.bandwidth and roofs.flops:
        ceilings = (
            f"The card's roofs are {_rate(roofs.bandwidth, 'memory')} for a copy and {_rate(roofs.flops, 'compute')} "
            f"for a bfloat16 GEMM. They meet at {roofs.flops / roofs.bandwidth:.0f} FLOPs a byte."
        )
    source = f"The timings are from an {card(results)} with {software}."
    if results.runs > 1:
        source += f" They were taken in {results.runs} runs, and the versions and roofs are those of the first."
    return joined(paragraph(source, results.notes.get("origin")), paragraph(ceilings))


def summary(results: Results) -> str:
    rows = [
        (f"[{x.work}]({x.family.page}.md#speed)", x.against, x.cases, _number(x.mean), _number(x.lowest))
        for x in summarise(results.rows("operators"))
    ]
    return table(("Work", "Against", ">Cases", ">Geometric mean", ">Lowest"), rows)


def headline(results: Results) -> str:
    """The README's: whole models, which the chart lacks."""
    rows = []
    if paged := [row for row in results.rows("decoding") if row.operator == "PagedDecoder" and row.ratio]:
        batches = "; ".join(row.case.split(", ")[-1].split()[0] for row in paged)
        ratios = "; ".join(_number(row.ratio) for row in paged)
        rows.append((f"Decoding a Llama at batch {batches}", "transformers under torch.compile", ratios))
    steps = {each.contender: each.step.seconds for each in results.report.training if each.step}
    peers = {"stock": "stock transformers", "torch.compile": "torch.compile", "Liger": "Liger"}
    if "Pantile" in steps and (found := [name for name in peers if name in steps]):
        ratios = "; ".join(_number(steps[name] / steps["Pantile"]) for name in found)
        rows.append(("A Llama's training step", "; ".join(peers[name] for name in found), ratios))
    return table((f"On an {card(results)}", "Against", ">Ratio"), rows) or _ABSENT


def _with_note(results: Results, part: str, *blocks: str) -> str:
    return joined(*blocks, paragraph(results.notes.get(part))) or _ABSENT


def decoding(results: Results) -> str:
    rows = [
        (
            f"`{row.operator}`",
            row.case,
            _micro(row.seconds, ".0f"),
            _rate(row.rate, row.bound),
            _micro(min(row.peers.values(), default=None), ".0f"),
            _number(row.ratio),
        )
        for row in sorted(results.rows("decoding"), key=lambda row: row.operator)
    ]
    headings = "Decoding", "Batch x prompt", ">µs a step", ">Rate", ">transformers, compiled, µs", ">Ratio"
    return _with_note(results, "decoding", table(headings, rows))


def _costs(cost: Cost | None, stock: Cost | None) -> list[str]:
    if cost is None:
        return ["", ""]
    time = f"{cost.seconds * 1e3:.1f}"
    peak = f"{cost.peak_bytes / 2**30:.1f}" if cost.peak_bytes else ""
    if stock is None or stock is cost:
        return [time, peak]
    share = f" ({cost.peak_bytes / stock.peak_bytes:.2f})" if cost.peak_bytes and stock.peak_bytes else ""
    return [f"{time} ({stock.seconds / cost.seconds:.2f})", peak + share]


def training(results: Results) -> str:
    if not (steps := results.report.training):
        return _ABSENT
    stock = next((each for each in steps if each.contender == "stock"), None)
    rows = [
        (
            each.contender,
            *_costs(each.step, stock and stock.step),
            *_costs(each.forward_backward, stock and stock.forward_backward),
        )
        for each in steps
    ]
    headings = f"{steps[0].layers} layers, {steps[0].tokens:,} tokens", ">Step, ms", ">Peak, GiB"
    return _with_note(results, "training", table((*headings, ">Forward and backward, ms", ">Peak, GiB"), rows))


def jax(results: Results) -> str:
    rows = []
    for call, own in groupby(results.rows("JAX"), lambda x: _call(x.operator, x.case.removesuffix(f", {x.group}"))):
        first, *others = own
        ratios = {row.fastest_peer: row.ratio for row in (first, *others)}
        rows.append((call, _micro(first.seconds, ".0f"), _number(ratios.get(PYTORCH)), _number(ratios.get(CUDNN))))
    return _with_note(results, "jax", table(("Call", ">µs", f">{PYTORCH}", f">{CUDNN}"), rows))


def host(results: Results) -> str:
    warm = results.report.host_time
    sentence = warm and (
        f"A warm eager `rms_norm` takes {_micro(warm.seconds)} µs on the host, "
        f"against {_micro(warm.pytorch_seconds)} µs for `F.rms_norm`."
    )
    rows = [
        (_call(each.operator, each.case), _number(each.empty_cache), _number(each.warm_cache))
        for each in results.report.first_calls
    ]
    first_calls = table(("First call, in seconds", ">Empty cache", ">Warm disk cache"), rows)
    return _with_note(results, "host", paragraph(sentence), first_calls)
