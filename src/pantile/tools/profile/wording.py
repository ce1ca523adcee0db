"""Figures in words, and the one sentence on what binds."""

from __future__ import annotations

import os
from collections.abc import Iterator

from pantile.tools.profile.findings import Ceilings, Job, Kernel, Line, Profile

AT_THE_ROOF = 0.8
WASTEFUL = 1.25  # times the sectors or the passes that are needed
_SHORT = 4e-6  # seconds, in which a launch's own start and end show
_L2 = 5  # L2 is not expected to be more than this many times as fast as memory
_PLAIN_ARITHMETIC = 16  # matrix instructions are about this many times as fast


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def scaled(value: float, unit: str) -> str:
    power = next(power for power in range(5, -1, -1) if value >= 999.5 * 1000 ** (power - 1) or not power)
    return f"{number(value / 1000**power)} {' kMGTP'[power].strip()}{unit}"


def duration(seconds: float) -> str:
    return f"{number(seconds * 1e6)} µs" if seconds < 1e-3 else f"{number(seconds * 1e3)} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def place(line: Line) -> str:
    return f"{os.path.basename(line.file)}:{line.number}"


def rate(job: Job, ceilings: Ceilings) -> str:
    assert job.seconds
    if job.bound(ceilings) == "products":
        return scaled(job.work.product_flops / job.seconds, "FLOP/s")
    return scaled(job.work.bytes / job.seconds, "B/s")


def setting(profile: Profile) -> str:
    """The target, the card if it was used, and the versions."""
    facts = profile.machine
    parts = [f"{profile.target} with {profile.multiprocessors} multiprocessors"]
    if profile.untimed is None:
        parts += [f"{gpu['name']}, driver {facts['driver'] or 'unknown'}" for gpu in facts["gpus"][:1]]
        parts.append(f"PyTorch {facts['packages']['torch']}")
    return "; ".join([*parts, f"Pantile {facts['pantile']}"])


def source_of_ceilings(profile: Profile) -> str:
    bandwidth, flops = scaled(profile.ceilings.bandwidth, "B/s"), scaled(profile.ceilings.flops, "FLOP/s")
    if profile.ceilings.measured:
        return f"The ceilings were measured in this run: {bandwidth} for a copy, and {flops} for a bfloat16 GEMM."
    return f"The ceilings, {bandwidth} and {flops}, are a data sheet's for {profile.target}, and not measured here."


def remarks(line: Line) -> list[str]:
    """What is slow about a line."""
    costs, found = line.costs, [*line.conversions, *line.notes]
    if costs.sectors >= WASTEFUL * costs.needed_sectors > 0:
        found.append(f"uncoalesced: it touches {costs.sectors / costs.needed_sectors:.3g} times the sectors it needs")
    if costs.passes >= WASTEFUL * costs.needed_passes > 0:
        found.append(f"bank conflicts: it takes {costs.passes / costs.needed_passes:.3g} times the passes it needs")
    return found + [f"{counted(line.spills, 'instruction')} on local memory"] * bool(line.spills)


def _suspects(kernel: Kernel, profile: Profile) -> Iterator[str]:
    """What may keep the heaviest launch from its ceiling, the gravest first."""
    job, lines, resources = kernel.launches[0], kernel.lines, kernel.resources
    programs, work, room = job.programs or 1, job.work, profile.multiprocessors
    if job.seconds and job.seconds < _SHORT:
        yield f"its size, since the launch itself is much of {duration(job.seconds)}"
    if 2 * programs <= room:
        yield f"its grid, which has {counted(programs, 'program')} for {room} multiprocessors"
    yield from (f"{place(line)}, where {note}" for line in lines for note in line.notes if "matrix instr" in note)
    if resources.spill_bytes:
        yield f"its {resources.spill_bytes:,} bytes of spills"
    if resources.notices:
        yield "ptxas's notice that it gave up an optimisation"
    worst = max(lines, key=lambda line: line.costs.sectors - line.costs.needed_sectors)
    waste = 32 * (worst.costs.sectors - worst.costs.needed_sectors) / max(kernel.simulated_blocks, 1)
    if waste > (WASTEFUL - 1) * work.requested_bytes / programs:
        times = worst.costs.sectors / worst.costs.needed_sectors
        yield f"{place(worst)}, which touches {times:.3g} times the sectors it needs"
    worst = max(lines, key=lambda line: line.costs.passes - line.costs.needed_passes)
    if sum(line.costs.passes for line in lines) >= WASTEFUL * sum(line.costs.needed_passes for line in lines) > 0:
        times = worst.costs.passes / worst.costs.needed_passes
        yield f"{place(worst)}, whose bank conflicts take {times:.3g} times the passes it needs"
    yield from (f"{place(line)}, where {note}" for line in lines for note in (*line.notes, *line.conversions))
    if not work.product_flops and work.intensity * _PLAIN_ARITHMETIC > profile.ceilings.ridge:
        yield f"its arithmetic, {number(work.intensity)} FLOPs a byte with no matrix instruction"
    reuse = work.product_flops / max(work.requested_bytes, 1)
    if job.bound(profile.ceilings) == "products" and reuse * _L2 < profile.ceilings.ridge:
        yield f"its tiles, which do only {number(reuse)} FLOPs for each byte that they load or store"
    if job.bound(profile.ceilings) == "memory" and work.requested_bytes > 2 * work.bytes:
        yield f"its loads and stores, which ask for {work.requested_bytes / work.bytes:.3g} times the bytes it needs"
    if job.seconds and (filled := programs / room / -(-programs // room)) < AT_THE_ROOF:
        yield f"its {programs:,} programs, which keep {room} multiprocessors {filled:.0%} busy"
    held = kernel.occupancy
    if not work.product_flops and 4 * held.warps <= held.most_warps:
        yield f"its occupancy, which {' and '.join(held.limits)} hold to {counted(held.warps, 'warp')}"


def verdict(job: Job, kernel: Kernel, profile: Profile, who: str = "it") -> str:
    """One sentence. `kernel` is the job's own, or the heaviest of a call's."""
    ceilings, share = profile.ceilings, job.share(profile.ceilings)
    bound = "MMA throughput" if job.bound(ceilings) == "products" else "memory bandwidth"
    suspect = next(_suspects(kernel, profile), None)
    if suspect and job is profile.call and len(profile.kernels) > 1 and suspect.startswith("its "):
        suspect = f"{kernel.name}'s{suspect.removeprefix('its')}"
    if share is None:
        opening = f"At {number(job.work.intensity)} FLOPs a byte" if job.work.flops else "With no arithmetic"
        sentence = f"{opening}, {bound} would bind {who}"
        if job.seconds:
            sentence += f": it reaches {rate(job, ceilings)}, against a ceiling that is not measured"
        return sentence + (f"; look first at {suspect}." if suspect else ", and no slow path shows.")
    reached = f"{rate(job, ceilings)}, {share:.0%} of the measured ceiling"
    if share >= AT_THE_ROOF:
        return f"{bound.capitalize()} binds {who}: it reaches {reached}."
    advice = f"look first at {suspect}" if suspect else "no slow path shows, so try other schedules or the timeline"
    return f"Neither ceiling binds {who}: it reaches {reached} of {bound}; {advice}."
