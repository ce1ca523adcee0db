"""The cost model's constants, in cycles of a multiprocessor unless they say otherwise.

They are fitted to timings on Hopper. Other chips differ only by their peaks, sizes and features.
"""

from __future__ import annotations

from dataclasses import dataclass

from pantile.compiler.scheduler.sizes import Numbers

CLOCK = 1750.0
"""Cycles in a microsecond."""


@dataclass
class Rates:
    # What a multiprocessor gets through.
    async_mma: float = 0.84  # of the data sheet's peak
    warp_mma: float = 0.6
    issue: float = 3.2  # instructions of a warp, a cycle
    special: float = 16.0  # elements, a cycle
    shared: float = 150.0  # bytes, a cycle
    copy: float = 54.0  # bytes from L2, a cycle
    draw: float = 38.0  # bytes from memory, a cycle, when others are idle
    segment: float = 1.3  # for each piece of a line that an instruction touches
    atomic: float = 3.0  # for each sector
    dispatch: float = 130.0  # to start a block
    overhang: float = 4.0  # how much longer TMA takes over a row outside its tensor

    # What the chip does.
    memory: float = 1.2  # of the data sheet's peak
    page: float = 12.0  # bytes' worth of time that each contiguous run costs
    contention: float = 5.0  # between two atomics on one address
    reuse: float = 0.45  # of L2, which holds rows for a second pass
    launch: float = 1800.0
    second_launch: float = 3000.0
    cluster_sum: float = 1800.0

    # How long one warp waits.
    latency: float = 1100.0  # of a load
    instruction: float = 2.2
    shuffle: float = 25.0
    barrier: float = 80.0
    mma: float = 70.0
    step: float = 40.0  # of a ring
    start: float = 900.0  # of a producer

    # How far things overlap: the exponents of norms, and fractions of a step.
    units: float = 4.0
    waits: float = 3.0
    unordered: float = 0.5
    overlap: float = 0.85

    # Registers.
    base: float = 22.0
    held: float = 1.0
    temporaries: float = 0.25

    habit: float = 0.006
    """What each doubling away from the usual warps and vectors is charged, so that like calls share a compile."""


RATES = Rates()


def blend(exponent: float, *times: Numbers) -> Numbers:
    """The time of things that overlap imperfectly: between the longest and their sum."""
    return sum(time**exponent for time in times) ** (1 / exponent)
