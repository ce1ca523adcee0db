"""Chooses what a schedule leaves out.

`work` reads the traced program once, `space` lists the candidates, `demand` gives what a block of each takes, `cost`
how long each takes over a call, and `search` picks the first of the `ranking` that the compiler confirms. A schedule
that names every tile, the warps and the stages needs none of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program
from pantile.ir.rewrite import slice_for
from pantile.ir.schedule import Chosen, Schedule
from pantile.targets import Target

if TYPE_CHECKING:
    from concurrent.futures import Future

    from pantile.language.definition import Traced

Trace = Callable[[Mapping[str, int]], "Traced"]
"""Gives the kernel's program for some tiles, and takes any that are missing to be small."""


class Trials(Protocol):
    """What the compiler finds of a candidate. It raises `CompileError` if it refuses one."""

    @property
    def thorough(self) -> bool:
        """Whether to look for a flaw in every choice, and not only where the model finds one likely."""

    def fits(self, schedule: Schedule) -> bool:
        """Whether the allocator finds room in shared memory."""

    def flaw(self, schedule: Schedule) -> tuple[float, str] | None:
        """How bad and what it is, if the vendor's compiler spills, or gives up an optimisation or the whole kernel."""


Elsewhere = Callable[..., "Future[Any] | None"]
"""Has another process call a function with some arguments, if it can. The result is None if that fails."""


class Pending(Exception):
    """Another process is ranking the candidates."""

    def __init__(self, job: Future[Any]) -> None:
        self.job = job


class Scheduler:
    """One serves all the calls that share a trace. This one has nothing to choose."""

    def __init__(self, only: Schedule) -> None:
        self._only = Chosen(only)

    def choose(self, sizes: Mapping[str, int], trials: Trials) -> Chosen:
        return self._only

    def guess(self, sizes: Mapping[str, int], thorough: bool, elsewhere: Elsewhere | None = None) -> Chosen:
        """What `choose` will give if the compiler finds nothing against it. With `elsewhere`, may raise `Pending`."""
        return self._only

    def known(self, sizes: Mapping[str, int], thorough: bool) -> Chosen | None:
        """What `choose` would give, if that takes no work."""
        return self._only


def scheduler(given: Schedule, trace: Trace, target: Target) -> Scheduler:
    program = trace(given.tile).program
    free = [name for name in open_tiles(program) if name not in given.tile]
    if program.level == "tile" and (free or not given.warps or not given.stages):
        from pantile.compiler.scheduler.search import Search
        from pantile.compiler.scheduler.shards import with_shards

        if sharded := with_shards(given, trace, free, target):
            return scheduler(sharded, trace, target)
        return Search(given, free, trace, target)
    dots = [op for op in program.body.walk() if op.name == "dot"]
    on_tensor_cores = bool(dots and given.emulate) or not all(map(is_exact, dots))
    loader = on_tensor_cores and target.has_tma if given.loader is None else given.loader
    completed = replace(
        given,
        tile={**dict.fromkeys(free, program.threads or 1), **given.tile},
        warps=given.warps or 4,
        stages=given.stages or 1,
        loader=loader,
        persistent=loader and is_gemm(program) if given.persistent is None else given.persistent,
        group=given.group or (8 if is_gemm(program) else 1),
    )
    return Scheduler(completed)


def open_tiles(program: Program) -> list[str]:
    """The entries of `Schedule.tile` that size the grid's tiles and the loops' steps."""
    stepped = [op.attrs["dim"] for op in program.body.walk() if op.name == "for" and op.attrs.get("dim")]
    return [name for name in dict.fromkeys([*(axis.dim for axis in program.grid), *stepped]) if name in program.tiles]


def is_gemm(program: Program) -> bool:
    """Whether it has one `dot`, or sums several side by side in one loop, none with another's result as a factor."""
    dots = [op for op in program.body.walk() if op.name == "dot"]
    places = [around for op, around in program.body.nested() if op.name == "dot"]
    if len(places) < 2:
        return bool(places)
    if len(set(places)) > 1 or not places[0] or not places[0][-1].attrs.get("pipelined"):
        return False
    (body,) = places[0][-1].blocks
    if not {op.result.shape for op in dots} <= {value.shape for value in body.params[1:]}:
        return False
    factors = slice_for(body, [value for op in body.ops if op.name == "dot" for value in op.operands[:2]])
    used = {value for op in (*factors, *dots) for value in op.operands[: 2 if op.name == "dot" else None]}
    return not any(op.name == "dot" for op in factors) and not used.intersection(body.params[1:])
