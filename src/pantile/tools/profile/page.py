"""The report: one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from pantile.tools.profile import chart, listing
from pantile.tools.profile.findings import Job, Kernel, Profile
from pantile.tools.profile.markup import Content, Markup, tag
from pantile.tools.profile.wording import (
    counted,
    duration,
    number,
    place,
    rate,
    remarks,
    scaled,
    setting,
    source_of_ceilings,
)

_MOST_LINES = 6  # at the top
_METHOD = (
    "FLOPs and bytes are counted from the traced program and the sizes. Bytes are the least that memory must move: "
    "each tensor once, or less of it where the programs ask for less. A kernel with MMAs shows only "
    "their FLOPs.",
    "Sectors and bank passes are simulated, for a few blocks of the real launch. A sector is 32 bytes of global "
    "memory, and a pass is one turn of shared memory's banks. Both are summed over each warp's instructions. TMA "
    "accesses and wgmma's reads are not counted.",
    "Instructions are those in the machine code, not those executed. A kernel's first line also has its prologue.",
)


def render(profile: Profile) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Profile of {profile.subject}"),
        tag("style", Markup(style)),
    )
    numbered = [(str(n), job) for n, kernel in enumerate(profile.kernels, 1) for job in kernel.launches]
    alone = profile.call and len(numbered) == 1 and numbered[0][1].count == 1
    marks = [("Σ", profile.call), *([] if alone else numbered)] if profile.call else numbered
    roofline = tag("h2", "Roofline"), chart.roofline(profile.ceilings, marks), tag("p.soft", _caption(profile))
    body = (
        _header(profile),
        tag("div.pair", tag("section", roofline), _headline(profile)),
        _launches(profile),
        [_kernel(n, kernel, profile) for n, kernel in enumerate(profile.kernels, 1)],
        tag("footer.soft", [tag("p", text) for text in _METHOD]),
    )
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", tag("main", body)), lang="en").text + "\n"


def _header(profile: Profile) -> Markup:
    untimed = [f"Nothing was timed, since {profile.untimed}. All that follows is compiled, counted or simulated."]
    notices = [*(untimed if profile.untimed else []), *profile.remarks]
    return tag(
        "header",
        tag("div.soft", "Pantile profile"),
        tag("h1", profile.subject),
        tag("div.soft", setting(profile)),
        tag("p.verdict", profile.verdict),
        [tag("p.notice", text) for text in notices],
    )


def _caption(profile: Profile) -> str:
    dotted = any(job.work.flops and not job.seconds for job in profile.jobs)
    lines = " A dotted line shows which would bind, and no speed." * dotted
    lines += " A launch with no arithmetic has no place here." * any(not job.work.flops for job in profile.jobs)
    return f"{source_of_ceilings(profile)} They meet at {number(profile.ceilings.ridge)} FLOPs a byte.{lines}"


def _facts(facts: Iterable[tuple[str, str, str]], alarming: Sequence[str] = ()) -> Markup:
    """Each is a name, a figure and a remark."""
    items = [
        tag("div", tag("dt", name), tag("dd" + ".warn" * (name in alarming), figure, tag("span.soft", remark)))
        for name, figure, remark in facts
    ]
    return tag("dl", items)


def _job_facts(job: Job, profile: Profile) -> Iterator[tuple[str, str, str]]:
    work, share = job.work, job.share(profile.ceilings)
    if job.seconds:
        yield "Time", duration(job.seconds), f"replays within {job.spread or 0:.1%}"
        yield "Rate", rate(job, profile.ceilings), f"{share:.0%} of the ceiling" if share else ""
    if job.ratio:
        yield "Ratio to peers", f"{job.ratio:.2f}", "best peer's time / ours"
    kind = f"in {work.product_dtype} MMAs" if work.product_flops else "with no MMA"
    yield "Arithmetic", scaled(work.flops, "FLOP"), kind
    yield "Memory", scaled(work.bytes, "B"), f"programs ask for {scaled(work.requested_bytes, 'B')}"
    yield "FLOPs a byte", number(work.intensity), f"on the side of {job.bound(profile.ceilings)}"


def _headline(profile: Profile) -> Markup:
    job, title = profile.call, (tag("span.key.whole", "Σ"), "The whole call")
    if job is None:
        n, kernel = next(each for each in enumerate(profile.kernels, 1) if each[1] is profile.heaviest)
        job, title = kernel.launches[0], (tag("span.key", str(n)), "The heaviest launch")
    peers = _peers(job) or tag("p.soft", "Peers need a GPU." if profile.untimed else "No peer was timed: see --peer.")
    facts = _facts(_job_facts(job, profile))
    return tag("section", tag("h2", title), facts, peers, _troubles(job), _slow_lines(profile))


def _slow_lines(profile: Profile) -> Content:
    kernels = sorted(enumerate(profile.kernels, 1), key=lambda each: -each[1].weight(profile.ceilings))
    found = [(n, line) for n, kernel in kernels for line in kernel.lines if remarks(line)]
    items = [
        tag("li", tag("a.name", place(line), href=f"#kernel-{n}"), " ", "; ".join(remarks(line)))
        for n, line in found[:_MOST_LINES]
    ]
    more = tag("li.soft", f"and {len(found) - len(items)} more below") if len(found) > len(items) else None
    none = "None has a compiler's note, a spill, a bank conflict or an uncoalesced access."
    return tag("h3", "Slow lines"), tag("ul", items, more) if items else tag("p.soft", none)


def _peers(job: Job) -> Markup | None:
    if not (job.seconds and job.peers):
        return None
    rows, longest = [], max(job.seconds, *job.peers.values())
    for name, seconds in [(None, job.seconds), *sorted(job.peers.items(), key=lambda peer: peer[1])]:
        bar = tag("svg.bar", tag("rect", width=f"{seconds / longest:.1%}", height=10, rx=2))
        cells = name or "Pantile", bar, duration(seconds), f"{seconds / job.seconds:.2f}" if name else ""
        rows.append(tag("tr" if name else "tr.ours", [tag("td", cell) for cell in cells]))
    return tag("table.peers", tag("tr", [tag("th", name) for name in ("Implementation", "", "Time", "Ratio")]), rows)


def _troubles(job: Job) -> list[Markup]:
    texts = [f"Not timed: {job.error}"] if job.error else []
    texts += [f"{peer}: {problem}" for peer, problem in job.problems.items()]
    texts += [f"The counts are not exact: {'; '.join(job.work.doubts)}."] if job.work.doubts else []
    return [tag("p.soft.warn", text) for text in texts]


def _launches(profile: Profile) -> Markup:
    timed, compared = profile.untimed is None, any(job.ratio for job in profile.jobs if job is not profile.call)
    names = ["Kernel and sizes", "Launches", "Programs", "FLOPs", "Bytes", "FLOPs a byte", "Ceiling"]
    names += ["Time", "Of ceiling"] * timed + ["Ratio"] * compared
    rows = [tag("tr", [tag("th", name) for name in names])]
    for n, kernel in enumerate(profile.kernels, 1):
        for job in kernel.launches:
            work, share = job.work, job.share(profile.ceilings)
            link = tag("span.key", str(n)), tag("a.name", kernel.name, href=f"#kernel-{n}"), " "
            cells: list[Content] = [[link, tag("span.soft", job.label)], f"{job.count:,}", f"{job.programs:,}"]
            cells += ["≈ " * bool(work.doubts) + scaled(*each) for each in ((work.flops, ""), (work.bytes, "B"))]
            cells += [number(work.intensity), job.bound(profile.ceilings)]
            cells += [duration(job.seconds) if job.seconds else "-", f"{share:.0%}" if share else "-"] * timed
            cells += [f"{job.ratio:.2f}" if job.ratio else "-"] * compared
            rows.append(tag("tr", [tag("td", cell, data_name=name) for name, cell in zip(names, cells, strict=True)]))
    return tag("section", tag("h2", "Launches"), tag("div.scroll", tag("table.launches", rows)))


def _kernel_facts(kernel: Kernel, profile: Profile) -> Iterator[tuple[str, str, str]]:
    used, held, programs = kernel.resources, kernel.occupancy, kernel.launches[0].programs or 0

    def room(resource: str) -> str:
        return f"room for {counted(held.allowed[resource], 'block')}" if resource in held.allowed else ""

    yield "Threads", f"{kernel.threads:,}", room("warp slots")
    yield "Registers a thread", str(used.registers), room("registers")
    yield "Shared memory", f"{number(used.shared_bytes / 1024)} KiB", room("shared memory")
    yield "Spills", f"{used.spill_bytes:,} B", f"{used.stack_bytes:,} B of stack"
    limit = f"{held.warps} of {held.most_warps} warps, limited by {' and '.join(held.limits)}"
    yield "Occupancy", f"{held.warps / held.most_warps:.0%}", limit
    resident = max(held.blocks, 1) * profile.multiprocessors
    waves = "< 0.01" if 100 * programs < resident else f"{programs / resident:,.2f}"
    yield "Waves", waves, f"{resident:,} {'persistent ' * kernel.persistent}blocks at once"


def _scope(kernel: Kernel) -> str:
    """What the figures beside the lines cover."""
    parts = []
    if blocks := kernel.simulated_blocks:
        sizes = kernel.launches[0].label or "its only size"
        parts.append(f"Sectors and passes are those of {counted(blocks, 'simulated block')} at {sizes}.")
    if placed := sum(len(line.instructions) for line in kernel.lines):
        astray = f", {kernel.unplaced:,} of them on no line" * bool(kernel.unplaced)
        parts.append(f"It has {counted(placed + kernel.unplaced, 'instruction')}{astray}.")
    return " ".join(parts)


def _kernel(n: int, kernel: Kernel, profile: Profile) -> Markup:
    job = kernel.launches[0]
    shown = profile.call is None and kernel is profile.heaviest  # at the top
    return tag(
        "section",
        tag("h2", tag("span.key", str(n)), tag("span.name", kernel.name)),
        tag("div.soft.name", kernel.schedule),
        tag("ul.soft", [tag("li", reason) for reason in kernel.reasons]) if kernel.reasons else None,
        tag("p.verdict", kernel.verdict) if len(profile.kernels) > 1 else None,
        _facts(_kernel_facts(kernel, profile), ["Spills"] * bool(kernel.resources.spill_bytes)),
        None if shown else [_peers(job), _troubles(job)],
        [tag("p.soft.warn", f"Not timed at {x.label}: {x.error}") for x in kernel.launches[1:] if x.error],
        [tag("p.notice", text) for text in (*kernel.resources.notices, *kernel.gaps)],
        tag("p.soft", _scope(kernel)),
        listing.listings(kernel.lines),
        id=f"kernel-{n}",
    )
