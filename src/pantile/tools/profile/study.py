"""From launches to a profile."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pantile.runtime.compiled import Compiled, build, machine_code
from pantile.targets import Target
from pantile.targets.occupancy import occupancy
from pantile.tools.calls import Call
from pantile.tools.profile import by_line, wording, work
from pantile.tools.profile.findings import Ceilings, Job, Kernel, Profile, Work
from pantile.tools.profile.launches import Launch

if TYPE_CHECKING:
    from pantile.tools.profile.timing import Stopwatch

Formulas = Callable[[Launch], Mapping[str, Callable[..., Any]]]


def study(
    profile: Profile,
    launches: Sequence[Launch],
    target: Target,
    stopwatch: Stopwatch | None,
    subject: Call | None = None,
    formulas: Formulas = lambda launch: {},
) -> Iterator[str]:
    """Fills in the profile, and yields a description of each step as it starts."""
    others = Counter(str(x.kernel.target or "the interpreter") for x in launches if not x.is_for(target))
    for name, count in others.items():
        profile.remarks.append(f"Left out, as not for {target}: {wording.counted(count, 'call')} for {name}.")
    groups: dict[Compiled, list[Launch]] = {}
    for launch in launches:
        if launch.is_for(target):
            groups.setdefault(launch.kernel, []).append(launch)
    if not groups:
        return
    yield "compiling"
    build(groups)
    if stopwatch:
        yield "measuring the ceilings"
        _measure_ceilings(profile, stopwatch)
    for compiled, group in groups.items():
        yield compiled.name
        jobs = [_job(launch) for launch in group]
        for launch, job in zip(group, jobs, strict=True):
            if stopwatch:
                stopwatch.launch(launch, job, formulas(launch))
        order = sorted(range(len(jobs)), key=lambda i: -jobs[i].weight(profile.ceilings))
        profile.kernels.append(kernel := _kernel(compiled, [jobs[i] for i in order], target))
        by_line.fill(kernel, group[order[0]], target)
        kernel.verdict = wording.verdict(kernel.launches[0], kernel, profile)
    heaviest = profile.heaviest
    if subject is None:
        who = heaviest.name + (", the heaviest kernel" if len(groups) > 1 else "")
        profile.verdict = wording.verdict(heaviest.launches[0], heaviest, profile, who)
    else:
        profile.call = Job(subject.label, _whole(subject, profile.jobs))
        if stopwatch and any(launch.prints for launch in launches):
            profile.call.error = "a kernel that prints cannot be timed"
        elif stopwatch:
            yield "timing the baselines"
            stopwatch.call(subject, profile.call)
        profile.verdict = wording.verdict(profile.call, heaviest, profile, subject.name)
        if subject.zeros and any(launch.steering for launch in launches):
            names = ", ".join(subject.zeros)
            profile.remarks.append(f"Shapes give no values, so {names} held zeros. A script can pass real indices.")
    if dtypes := {str(job.work.product_dtype) for job in profile.jobs if job.work.has_other_mma}:
        names = " and ".join(sorted(dtypes))
        profile.remarks.append(f"The ceiling is that of 16-bit MMAs. Those in {names} have another.")


def _measure_ceilings(profile: Profile, stopwatch: Stopwatch) -> None:
    from pantile.tools.bench import roofs

    found = roofs.measure_roofs(stopwatch.clock, stopwatch.device)
    if found.bandwidth and found.flops:
        profile.ceilings = Ceilings(found.bandwidth, found.flops, measured=True)
    profile.remarks += [f"The ceiling of {name} could not be measured: {why}" for name, why in found.problems.items()]


def _job(launch: Launch) -> Job:
    sizes = launch.step.sizes
    label = ", ".join(f"{dim}={size}" for dim, size in sizes.items() if dim.isidentifier() or dim.startswith("..."))
    programs = launch.kernel.program.blocks(sizes) * math.prod(launch.kernel.schedule.split.values())
    return Job(label.replace("...", "batch"), work.count(launch), programs, launch.count)


def _kernel(compiled: Compiled, jobs: list[Job], target: Target) -> Kernel:
    launch, used = machine_code(compiled).launch, compiled.resources
    held = occupancy(target, launch.threads, used.registers, used.shared_bytes)
    schedule = repr(compiled.schedule).removeprefix("Schedule(").removesuffix(")")
    schedule = schedule if compiled.program.threads is None else "thread level"
    return Kernel(
        compiled.name, schedule, launch.threads, launch.persistent, used, held, jobs, reasons=compiled.reasons
    )


def _whole(subject: Call, jobs: Sequence[Job]) -> Work:
    """The launches' work, or the least that the job needs where its benchmark says so."""
    names = ("product_flops", "other_flops", "bytes", "requested_bytes")
    mma, others, least, requested = (sum(job.count * getattr(job.work, name) for job in jobs) for name in names)
    dtype = max((job.work for job in jobs), key=lambda each: each.product_flops).product_dtype
    if not (known := subject.benchmark).bytes:
        return Work(mma, others, least, requested, dtype, [doubt for job in jobs for doubt in job.work.doubts])
    return Work(known.flops if mma else 0, others, known.bytes, requested, dtype)
