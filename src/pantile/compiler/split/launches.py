"""The launches that `Schedule.split` asks for, each a tile program with a schedule."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pantile.compiler.analysis.algebra import Doubtful
from pantile.compiler.analysis.splitting import MOST_IN_CLUSTER, Split, analyse
from pantile.compiler.split.slices import Tail
from pantile.compiler.split.stages import MANY, Fold, Rewrite, sharers
from pantile.compiler.split.windows import elements, whole
from pantile.ir import limits
from pantile.ir.errors import CompileError
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.targets import Target

_PER_THREAD = 64
_MOST_IN_ONE_BLOCK = {False: 8192, True: 512}  # elements to combine, from few parts and from many


class Launch(NamedTuple):
    """A tile program and its schedule, which splits nothing."""

    program: Program
    schedule: Schedule


def launches(traced: Program, schedule: Schedule, target: Target) -> Iterator[Launch]:
    """In order. Raises CompileError if the schedule's dimension cannot be split."""
    ((dim, count),) = schedule.split.items()
    cluster = {name: size for name, size in schedule.cluster.items() if (name, size) != (dim, 1)}
    plain = replace(schedule, split={}, cluster=cluster)
    if count == 1:
        yield Launch(traced, plain)
        return
    split = _analysed(traced, dim, count)
    if _is_clustered(split, schedule, target):
        yield Launch(Rewrite(split, count, None).run(), replace(plain, persistent=False))
        return
    folded = _to_fold(split, count)
    for stage in range(len(split.reductions) + 1):
        if stage - 1 in folded:
            program = Fold(analyse(traced, dim), count, stage, folded - {stage - 1}).run()
            yield Launch(program, _later_schedule(program, plain, count, target))
        program = Rewrite(analyse(traced, dim) if stage else split, count, stage, folded).run()
        yield Launch(program, _later_schedule(program, plain, count, target) if stage else plain)


def separate_launches(traced: Program, schedule: Schedule, target: Target) -> list[Launch]:
    """None for a cluster, which is launched with the kernel's own tensors and sizes."""
    ((dim, count),) = schedule.split.items()
    return (
        [] if _is_clustered(_analysed(traced, dim, count), schedule, target) else [*launches(traced, schedule, target)]
    )


def _analysed(traced: Program, dim: str, count: int) -> Split:
    if count > limits.PARTS:
        raise CompileError(
            f"Schedule: {count} parts of {dim!r} are more than the limit of {limits.PARTS}", traced.location
        )
    try:
        return analyse(traced, dim)
    except Doubtful as doubt:
        raise CompileError(f"Schedule: {dim!r} cannot be split: {doubt.reason}", doubt.location) from None


def _is_clustered(split: Split, schedule: Schedule, target: Target) -> bool:
    return max(schedule.split.values()) <= MOST_IN_CLUSTER and not schedule.cluster and split.summary(target).in_cluster


def _to_fold(split: Split, count: int) -> set[int]:
    """The stages whose partials get a launch that only combines them, since a later block would need too many."""
    tail, found = Tail(split), set()
    groups = tail.groups(partial(sharers, count)) if split.nests[-1].rules else []
    for stage, nest in enumerate(split.reductions):
        needs = [[(x, whole(x)) for x in nest.partials if tail.used[x]]]
        needs = [group.partials for group in groups] if groups and nest is split.nests[-1] else needs
        most = max(sum(elements(x, window) for x, window in each if x in nest.partials) for each in needs)
        if most > _MOST_IN_ONE_BLOCK[count > MANY]:
            found.add(stage)
    return found


def _later_schedule(program: Program, first: Schedule, count: int, target: Target) -> Schedule:
    ops = list(program.body.walk())
    if any(op.attrs.get("pipelined") for op in ops):
        return replace(first, cluster={})
    threads = 256 if count > MANY else 128
    largest = max((value.type.count for op in ops for value in op.results), default=1)
    is_large = largest > _PER_THREAD * threads or any(op.name == "dot" for op in ops)
    warps = first.warps if is_large else threads // target.warp_size
    return Schedule(tile=first.tile, warps=warps, stages=1, loader=False, persistent=False, group=1)
