"""Lowers the tile IR to Pallas, for TPUs. JAX is imported only when a kernel is run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pantile.backends.pallas.emitter import Pallas, lower
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.tpu.subset import OutsideSubset, check_level

if TYPE_CHECKING:
    from pantile.runtime.recorder import Plan

__all__ = ["OutsideSubset", "Pallas", "complete", "lower", "run"]

_TILE = 128  # the side of a matrix unit, and the lanes of a vector


def complete(schedule: Schedule, trace: Callable[[Mapping[str, int]], Program]) -> Schedule:
    """Fills in the tiles and the stages, which are all that a TPU takes from a schedule."""
    program = trace(schedule.tile)
    check_level(program)
    names = [axis.dim for axis in program.grid if axis.tile > 1]
    names += [op.attrs["dim"] for op in program.body.walk() if op.name == "for" and op.attrs.get("dim")]
    return replace(schedule, tile={**dict.fromkeys(names, _TILE), **schedule.tile}, stages=min(schedule.stages or 2, 2))


def run(plan: Plan, arguments: Sequence[Any], *, interpret: bool = False) -> tuple[Any, ...]:
    """The results of a plan that was recorded for a TPU, on JAX arrays or tracers.

    With `interpret`, its kernels run in Pallas's TPU interpret mode, and a race raises.
    """
    from pantile.backends.pallas.execution import Memories

    return Memories(arguments).carry_out(plan, interpret)
