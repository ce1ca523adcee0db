"""The cost model's constants, in cycles of a multiprocessor unless they say otherwise.

They are fitted to timings on Hopper. Other chips differ by their peaks, sizes and features, and by `doubt`.
"""

from __future__ import annotations

from dataclasses import dataclass

from pantile.compiler.scheduler.sizes import Numbers

FITTED_ON = "sm_90a"
CLOCK = 1750.0
"""Cycles in a microsecond."""


@dataclass
class Rates:
    # What a multiprocessor gets through.
    async_mma: float = 1.22  # of the data sheet's peak
    warp_mma: float = 0.757
    issue: float = 4.04  # instructions of a warp, a cycle
    beside_mma: float = 2.36  # the same, in a kernel with dots
    special: float = 24.0  # elements, a cycle
    shared: float = 242.0  # bytes, a cycle
    copy: float = 82.6  # bytes from L2, a cycle
    draw: float = 57.1  # bytes from memory, a cycle, when others are idle
    segment: float = 1.15  # for each piece of a line that an instruction touches
    atomic: float = 3.0  # for each sector
    conflicts: float = 16.0  # bytes' worth of shared memory for each operand of a dot on FMAs
    drain: float = 0.16  # of idle tensor cores, for each element whose pieces go through shared memory
    dispatch: float = 205.0  # to start a block
    brief: float = 90.0  # a program that copies for less is better run by a persistent block
    long: float = 26.0  # steps of the resident blocks together, past which persistence does not pay
    overhang: float = 4.0  # how much longer TMA takes over a row outside its tensor

    # What the chip does.
    memory: float = 1.28  # of the data sheet's peak
    l2: float = 74.3  # bytes, a cycle, for each multiprocessor
    merged: float = 0.381  # what is left of that traffic when many blocks ask for a line at once
    doubt: float = 3.0  # L2 is taken to be so much slower on other chips, since large tiles are the safer mistake
    uneven: float = 0.136
    page: float = 8.01  # bytes' worth of time that each contiguous run costs
    stream: float = 0.0146  # for each halving of the runs that a loop goes along
    contention: float = 15.0  # between two atomics on one address
    reuse: float = 0.441  # of L2, which holds rows for a second pass
    thrash: float = 0.6  # how quickly they are lost past that
    evicted: float = 0.9  # traffic of an atomic that misses L2, in its own bytes
    launch: float = 1780.0
    second_launch: float = 1870.0
    cluster_sum: float = 2800.0
    exchanged: float = 0.0744  # for each byte of partials in a cluster
    combined: float = 1.71  # traffic of partials in a workspace, in their own bytes
    part: float = 8.16  # for each of them, in the launch that combines them

    # How long one warp waits.
    latency: float = 800.0  # of a load
    nearby: float = 676.0  # of one that a cache has
    instruction: float = 1.06
    cold: float = 2.23  # more, the first time that it is run
    cramped: float = 0.131  # for each byte of a result that has no room to leave by TMA
    prologue: float = 114.0  # for each stage that the consumers fill themselves
    window: float = 15.0  # for an atomic in shared memory
    shuffle: float = 25.0
    barrier: float = 24.5
    mma: float = 63.5
    chunk: float = 120.0  # of an emulated dot
    step: float = 28.4  # of a ring
    start: float = 1430.0  # of a producer

    # Instructions of a thread.
    program: float = 15.8
    turn: float = 26.6  # of a loop
    access: float = 3.46
    across: float = 1.94  # for each warp in a reduction
    sorting: float = 3.0  # passes that one of a sort across warps is worth
    converted: float = 3.47  # for each element that changes layout
    pieces: float = 3.6  # to read a float32 and split it
    mended: float = 0.7  # to check a chunk's sum of pieces, and add it
    cached: float = 2220.0  # a longer step misses the instruction cache
    straight: float = 0.3  # of that cost, outside loops

    # How far things overlap: the exponents of norms, and fractions of a step.
    units: float = 2.81
    waits: float = 2.48
    plain_waits: float = 2.51  # in a kernel with no dots
    unordered: float = 0.934
    together: float = 0.425
    three: float = 0.859
    early: float = 871.0  # what the next launch gains when there is room for it to start before this one ends
    ends: float = 0.688  # the first and last steps of a loop with arithmetic between its dots overlap nothing
    totals: float = 0.5  # the first pass of a split scan
    tail: float = 0.063
    hidden: float = 0.8  # of the splitting of an emulated dot's later chunks
    overlap: float = 0.892

    # Registers.
    base: float = 20.0
    taken: float = 0.72  # of those that its tiles would need at once, in a kernel with no dots
    mending: float = 24.0  # of an emulated dot's FMAs
    temporaries: float = 0.196
    ample: float = 0.045

    bulk: float = 0.00801
    """What the cube of each doubling past 16 elements in a thread is charged, since ptxas makes worse code of it."""
    looped_bulk: float = 0.00278  # the same in a loop, which repays large tiles
    wide: float = 0.0234  # for each doubling past eight warps
    swapped: float = 0.0196  # for a dot whose operands change sides
    massed: float = 0.0835  # for four warpgroups
    meeting: float = 0.00497  # for more than four warps that exchange sums
    odd: float = 0.0302  # for a tile that is no power of two
    crowded: float = 0.0204  # for warpgroups that share rows
    narrow: float = 0.0264  # for operands whose rows are less than a line
    unpipelined: float = 0.1  # for a loop of dots with one stage
    split: float = 0.042
    ragged: float = 0.207  # for the share of the tiles that lies outside the tensors, in a kernel with no dots
    needless: float = 0.0197  # for stages, where one step of a thread has enough bytes in flight
    scant: float = 0.0394  # for loads that are narrower than they could be
    habit: float = 0.006
    """What each doubling away from the usual warps and vectors is charged, so that like calls share a compile."""


RATES = Rates()


def blend(exponent: float, *times: Numbers) -> Numbers:
    """The time of things that overlap imperfectly: between the longest and their sum."""
    return sum(time**exponent for time in times) ** (1 / exponent)
