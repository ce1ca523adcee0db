"""The switch that sends CPU arrays to the simulator."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from pantile import targets
from pantile.ir.errors import Location
from pantile.ir.program import Arguments, Program
from pantile.targets import Target


class Simulation(NamedTuple):
    target: Target
    seed: int
    conflicts: defaultdict[str, Counter[Location | None]] | None = None  # gathers bank conflicts, by kernel and line
    queue: list[tuple[Program, Arguments]] | None = None  # takes the launches, which are then not run


active: ContextVar[Simulation | None] = ContextVar("pantile_simulation", default=None)


def simulate(target: str | Target = "sm_90a", *, seed: int = 0) -> AbstractContextManager[None]:
    """Inside this block, kernels called on CPU arrays run as they were lowered for a GPU, with its real schedule.

    The simulator raises on an access that is out of bounds or misaligned, a race or a deadlock. `seed` chooses the
    order in which warps run. It applies to the thread that enters it, and to the gradients of what ran inside.

    For a TPU target they run in Pallas's TPU interpret mode, which needs JAX and takes no seed.
    """
    if not isinstance(seed, int) or seed < 0:
        raise ValueError(f"simulate: seed must be an integer of at least 0, got {seed!r}")
    return entered(Simulation(targets.find(target), seed))


@contextmanager
def entered(simulation: Simulation | None) -> Iterator[None]:
    token = active.set(simulation)
    try:
        yield
    finally:
        active.reset(token)
