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
    async_mma: float = 1.1  # of the data sheet's peak
    warp_mma: float = 0.864
    issue: float = 3.08  # instructions of a warp, a cycle
    beside_mma: float = 2.57  # the same, in a kernel with dots
    special: float = 22.0  # elements, a cycle
    shared: float = 190.0  # bytes, a cycle
    copy: float = 72.9  # bytes from L2, a cycle
    draw: float = 56.0  # bytes from memory, a cycle, when others are idle
    segment: float = 1.3  # for each piece of a line that an instruction touches
    atomic: float = 3.0  # for each sector
    conflicts: float = 16.0  # bytes' worth of shared memory for each operand of a dot on FMAs
    drain: float = 0.16  # of idle tensor cores, for each element whose pieces go through shared memory
    dispatch: float = 320.0  # to start a block
    brief: float = 90.0  # a program that copies for less is better run by a persistent block
    long: float = 26.0  # steps of the resident blocks together, past which persistence does not pay
    overhang: float = 4.0  # how much longer TMA takes over a row outside its tensor

    # What the chip does.
    memory: float = 1.28  # of the data sheet's peak
    l2: float = 69.1  # bytes, a cycle, for each multiprocessor
    merged: float = 0.515  # what is left of that traffic when many blocks ask for a line at once
    doubt: float = 3.0  # L2 is taken to be so much slower on other chips, since large tiles are the safer mistake
    flood: float = 0.0121  # of memory's time, for each doubling of the parts that a multiprocessor runs at once
    uneven: float = 0.144
    piled: float = 0.1  # for less than a wave of blocks that are too many to be spread evenly
    page: float = 8.0  # bytes' worth of time that each contiguous run costs
    stream: float = 0.0124  # for each halving of the runs that a loop goes along
    contention: float = 9.14  # between two atomics on one address
    reuse: float = 0.35  # of L2, which holds rows for a second pass
    thrash: float = 1.5  # how quickly they are lost past that
    evicted: float = 0.9  # traffic of an atomic that misses L2, in its own bytes
    launch: float = 1850.0
    second_launch: float = 2050.0
    cluster_sum: float = 3020.0
    exchanged: float = 0.0845  # for each byte of partials in a cluster
    combined: float = 2.0  # traffic of partials in a workspace, in their own bytes
    part: float = 12.0  # for each of them, in the launch that combines them

    # How long one warp waits.
    latency: float = 800.0  # of a load
    nearby: float = 958.0  # of a load into registers, where a producer makes the others
    instruction: float = 1.83
    cold: float = 1.74  # more, the first time that it is run
    cramped: float = 0.1  # for each byte of a result that has no room to leave by TMA
    prologue: float = 150.0  # for each stage that the consumers fill themselves
    window: float = 15.0  # for an atomic in shared memory
    shuffle: float = 25.0
    barrier: float = 55.0
    mma: float = 64.4
    chunk: float = 120.0  # of an emulated dot
    step: float = 29.8  # of a ring
    start: float = 1720.0  # of a producer

    # Instructions of a thread.
    program: float = 11.5
    turn: float = 28.1  # of a loop
    access: float = 1.82
    dimension: float = 2.0  # of each tensor that a kernel with no dots reaches
    single: float = 3.0  # more for an access of one element, which has a mask and an address of its own
    across: float = 3.34  # for each warp in a reduction
    sorting: float = 4.01  # passes that one of a sort across warps is worth
    converted: float = 3.12  # for each element that changes layout
    pieces: float = 7.39  # to read a float32 and split it
    mended: float = 0.7  # to check a chunk's sum of pieces, and add it
    cached: float = 1570.0  # a longer step misses the instruction cache
    straight: float = 0.281  # of that cost, outside loops

    # How far things overlap: the exponents of norms, and fractions of a step.
    units: float = 3.6
    waits: float = 2.26
    plain_waits: float = 2.44  # in a kernel with no dots
    ahead_waits: float = 2.73  # with a ring of several stages, which keeps memory busy while a step waits
    unordered: float = 0.697
    together: float = 0.388  # of warpgroups' independence, if they share a reduction
    three: float = 0.982
    early: float = 1980.0  # what the next launch gains when there is room for it to start before this one ends
    ends: float = 0.892  # the first and last steps of a loop with arithmetic between its dots overlap nothing
    totals: float = 0.5  # the first pass of a split scan
    tail: float = 0.0672
    hidden: float = 0.8  # of the splitting of an emulated dot's later chunks
    lone: float = 0.8  # of a step of chained dots, in a block of one warpgroup, with overlap or without
    overlap: float = 0.844

    # Registers.
    base: float = 20.0
    taken: float = 0.72  # of those that its tiles would need at once, in a kernel with no dots
    mending: float = 24.0  # of an emulated dot's FMAs
    doubtful: float = 1.06  # of those that it may have, up to which a compile should settle whether it spills
    temporaries: float = 0.196
    ample: float = 0.045

    bulk: float = 0.00715
    """What the cube of each doubling past 16 elements in a thread is charged, since ptxas makes worse code of it."""
    looped_bulk: float = 0.00225  # the same in a loop, which repays large tiles
    wide: float = 0.0271  # for each doubling past eight warps
    swapped: float = 0.0325  # for a dot whose operands change sides
    serial: float = 0.082  # for each doubling past six loads and stores of a thread, which ptxas may not start together
    shallow: float = 0.0287  # for each halving of four stages, in a loop with no dots
    unused: float = 0.06  # for each doubling of the stages past such a loop's steps
    synchronous: float = 0.0574  # for a warp's MMA on a chip that has an asynchronous one
    massed: float = 0.08  # for four warpgroups
    meeting: float = 0.005  # for more than four warps that exchange sums
    odd: float = 0.03  # for a tile that is no power of two
    crowded: float = 0.0202  # for warpgroups that share rows
    thin: float = 0.05  # for several that only multiply, where one could hold all the sums
    awkward: float = 0.015  # more, if they share rows or a side is no power of two
    narrow: float = 0.025  # for operands whose rows are less than a line
    unpipelined: float = 0.1  # for a loop of dots with one stage
    split: float = 0.02
    ragged: float = 0.16  # for the share of the tiles that lies outside the tensors, in a kernel with no dots
    needless: float = 0.0113  # for stages, where one step of a thread has enough bytes in flight
    ample_step: float = 96.0  # bytes of a thread, from which stages usually lose in a loop that also writes
    scant: float = 0.04  # for loads that are narrower than they could be
    rim: float = 0.45  # over each side of a patch of gathered elements, whose neighbours other blocks also load
    habit: float = 0.006
    """What each doubling away from the usual warps and vectors is charged, so that like calls share a compile."""


RATES = Rates()


def blend(exponent: Numbers, *times: Numbers) -> Numbers:
    """The time of things that overlap imperfectly: between the longest and their sum."""
    return sum(time**exponent for time in times) ** (1 / exponent)
