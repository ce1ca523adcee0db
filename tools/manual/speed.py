"""The tables and sentences that give timings."""

from collections.abc import Callable
from itertools import groupby

from manual.families import FAMILIES, OPERATORS, Family, family_of, strongest, summarise
from manual.markdown import joined, listed, paragraph, table
from manual.results import Figures, Results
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
    "flash-attn-3": "FlashAttention-3",
    "flash-attn-4": "FlashAttention-4",
    "vllm": "vLLM",
    "deep-gemm": "DeepGEMM",
    "flash-mla": "FlashMLA",
    "humming-kernels": "Humming",
    "quack-kernels": "QuACK",
    "flash-qla": "FlashQLA",
}


def card(results: Results) -> str:
    return next((gpu["name"] for gpu in results.report.machine.get("gpus", ())), "unnamed card")


def place(results: Results) -> str:
    """The card, and the release if the kernels were an earlier one's."""
    return card(results) + (f" with release {results.notes['release']}" if "release" in results.notes else "")


def call(operator: str, case: str) -> str:
    return f"`{operator}` " + case.replace(" bfloat16", "").replace(_BACKWARD, ", with backward")


def number(x: float | None, form: str = ".2f") -> str:
    return "" if x is None else format(x, form)


def micro(seconds: float | None, form: str = ".1f") -> str:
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


def _reaching(sources: list[Results], family: Family) -> str:
    shares = [percent_of_roof(row, each.report.roofs) for each in sources for row in _own(each, family)]
    return f"{sum(share is not None and share >= GOAL for share in shares)} of {len(shares)}"


def _untimed(figures: Figures, family: Family) -> str | None:
    known = {row.key for each in figures.sources for row in each.report.rows}
    names = [
        entry.name
        for entry in entries()
        for each in entry.benchmarks
        if family_of(entry.name, each.group) == family and (entry.name, each.name) not in known
    ]
    counts = [f"`{name}` ({len(list(own))})" for name, own in groupby(names)]
    return f"There are benchmarks with no figures yet for {listed(counts)}." if counts else None


def _cases(results: Results, family: Family) -> str:
    def cells(row: Row) -> list[str]:
        share = percent_of_roof(row, results.report.roofs)
        intensity = row.flops / row.bytes
        return [
            call(row.operator, row.case),
            f"{intensity:.{int(intensity < 10)}f}",
            micro(row.seconds),
            _rate(row.rate, row.bound),
            "" if share is None else f"{share}%" if share >= GOAL else f"**{share or '<1'}%**",
            strongest(row),
            number(row.ratio),
        ]

    headings = f"On an {place(results)}", ">FLOPs a byte", ">µs", ">Rate", ">Of the roof", "Strongest peer", ">Ratio"
    rows = _own(results, family)
    return joined(table(headings, map(cells, rows)), paragraph(results.notes.get(family.page))) if rows else ""


def cases(figures: Figures, family: Family) -> str:
    if not any(_own(results, family) for results in figures.sources):
        return paragraph(_untimed(figures, family))
    verdict = f"**{_reaching(figures.sources, family)} cases reach {GOAL}% of their roof.** Any others are in bold."
    drawn = figures.swept and any(family_of(row.operator) == family for row in figures.swept.rows("sweep"))
    more = ", and the ratios at [random shapes](performance.md#random-shapes)." if drawn else "."
    return joined(
        paragraph(verdict, f"[Performance](performance.md) has the method{more}"),
        *(_cases(results, family) for results in figures.sources),
        paragraph(_untimed(figures, family)),
    )


def families(figures: Figures) -> str:
    rows = [(f"[{each.title}]({each.page}.md)", _reaching(figures.sources, each)) for each in FAMILIES]
    rows = [(name, "none timed" if count == "0 of 0" else count) for name, count in rows]
    return table(("Family", f">Cases at {GOAL}% of the roof or more"), rows)


def origin(results: Results) -> str:
    machine, roofs = results.report.machine, results.report.roofs
    machines = [*(sitting.machine for sitting in reversed(results.report.resumed)), machine]
    packages = {name: version for each in machines for name, version in each.get("packages", {}).items() if version}
    unused = ("jax",) if results.is_sweep else ()
    versions = [f"{title} {packages[x]}" for x, title in _PACKAGES.items() if packages.get(x) and x not in unused]
    software = listed([f"driver {machine.get('driver') or 'unknown'}", *versions])
    ceilings = "The roofs were not measured."
    if roofs.bandwidth and roofs.flops:
        ceilings = (
            f"The card's roofs are {_rate(roofs.bandwidth, 'memory')} for a copy and {_rate(roofs.flops, 'compute')} "
            f"for a bfloat16 GEMM. They meet at {roofs.flops / roofs.bandwidth:.0f} FLOPs a byte."
        )
    source = f"The timings are from an {card(results)} with {software}."
    if results.runs > 1:
        source += f" They were taken in {results.runs} runs, and each version and roof is the first that they recorded."
    return joined(paragraph(source, results.notes.get("origin")), paragraph(ceilings))


def summary(figures: Figures) -> str:
    def lines(results: Results) -> str:
        rows = [
            (
                f"[{x.work}]({x.family.page}.md#speed)",
                *(", ".join(x.strongest), len(x.rows), number(x.mean), number(x.ratios[0])),
            )
            for x in sorted(summarise(results.rows("operators")), key=lambda line: FAMILIES.index(line.family))
        ]
        return table((f"On an {place(results)}", "Strongest peers", ">Cases", ">Geometric mean", ">Lowest"), rows)

    return joined(*map(lines, figures.sources))


def headline(results: Results) -> str:
    """The README's: whole models, which the chart lacks."""
    rows = []
    if paged := [row for row in results.rows("decoding") if row.operator == "PagedDecoder" and row.ratio]:
        batches = "; ".join(row.case.split(", ")[-1].split()[0] for row in paged)
        ratios = "; ".join(number(row.ratio) for row in paged)
        rows.append((f"Decoding a Llama at batch {batches}", "transformers under torch.compile", ratios))
    steps = {each.contender: each.step.seconds for each in results.report.training if each.step}
    peers = {"torch.compile": "torch.compile", "Liger": "Liger", "stock": "eager transformers"}
    if "Pantile" in steps and (found := [name for name in peers if name in steps]):
        ratios = "; ".join(number(steps[name] / steps["Pantile"]) for name in found)
        rows.append(("A Llama's training step", "; ".join(peers[name] for name in found), ratios))
    return table((f"On an {place(results)}", "Against", ">Ratio"), rows)


def _with_note(results: Results, part: str, *blocks: str) -> str:
    if not any(blocks):
        return ""
    return joined(f"On an {place(results)}:", *blocks, paragraph(results.notes.get(part)))


def from_each(make: Callable[[Results], str], figures: Figures) -> str:
    """A part of the manual, from the files that have figures for it."""
    return joined(*map(make, figures.sources)) or _ABSENT


def decoding(results: Results) -> str:
    rows = [
        (
            f"`{row.operator}`",
            row.case,
            micro(row.seconds, ".0f"),
            _rate(row.rate, row.bound),
            micro(min(row.peers.values(), default=None), ".0f"),
            number(row.ratio),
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
        return ""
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
    for name, own in groupby(results.rows("JAX"), lambda x: call(x.operator, x.case.removesuffix(f", {x.group}"))):
        first, *others = own
        ratios = {row.fastest_peer: row.ratio for row in (first, *others)}
        rows.append((name, micro(first.seconds, ".0f"), number(ratios.get(PYTORCH)), number(ratios.get(CUDNN))))
    return _with_note(results, "jax", table(("Call", ">µs", f">{PYTORCH}", f">{CUDNN}"), rows))


def host(results: Results) -> str:
    warm = results.report.host_time
    sentence = warm and (
        f"A warm eager `rms_norm` takes {micro(warm.seconds)} µs on the host, "
        f"against {micro(warm.pytorch_seconds)} µs for `F.rms_norm`."
    )
    rows = [
        (call(each.operator, each.case), number(each.empty_cache), number(each.warm_cache))
        for each in results.report.first_calls
    ]
    first_calls = table(("First call, in seconds", ">Empty cache", ">Warm disk cache"), rows)
    rows = [
        (
            call(each.operator, each.case),
            micro(each.seconds),
            micro(each.pytorch_seconds) if each.pytorch_seconds else "",
        )
        for each in (warm.others if warm else ())
    ]
    others = table(("Host time, in µs", ">Pantile", ">PyTorch"), rows)
    return _with_note(results, "host", paragraph(sentence), others, first_calls)
