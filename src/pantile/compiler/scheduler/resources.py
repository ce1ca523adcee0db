"""The registers and the shared memory that a block of each candidate would take."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from pantile.compiler.scheduler.rates import RATES
from pantile.compiler.scheduler.sizes import Numbers
from pantile.compiler.scheduler.spread import Spread
from pantile.compiler.scheduler.transfers import LINE, Transfers
from pantile.compiler.scheduler.work import Access, Work
from pantile.ir.scheduled import WARPGROUP
from pantile.targets import Feature
from pantile.targets.occupancy import capacity

_BESIDE_MMA = 6  # registers for an asynchronous MMA's descriptors
_MOST_GIVEN = 240  # that setmaxnreg gives a consumer


class Threads(NamedTuple):
    """A block's threads with its producer's, and a consumer's most registers. A producer may be `giving` it its own."""

    total: Numbers
    most_registers: Numbers
    giving: Numbers


class Buffers(NamedTuple):
    """Bytes of shared memory. Results take `staging` on top if there is room.

    An epilogue needs room for its operands and a `panel` of its result, or it waits for memory.
    """

    needed: Numbers
    staging: Numbers
    panel: Numbers


def threads(work: Work, spread: Spread, loader: Numbers) -> Threads:
    target, consumers = spread.target, spread.threads
    in_groups = (consumers % WARPGROUP == 0) & (consumers > WARPGROUP)
    giving = loader & in_groups & (bool(work.dots) and target.has(Feature.SETMAXNREG))
    total = consumers + np.where(giving, WARPGROUP, loader * target.warp_size)
    spare = target.registers // total // 8 * 8 * total - (24 if len(work.dots) > 1 else 40) * WARPGROUP
    given = np.minimum(spare // consumers // 8 * 8, _MOST_GIVEN)
    quad = 4 * target.warp_size  # a warp's registers all come from one of four files
    own = np.minimum(target.registers // (-(-total // quad) * quad) // 8 * 8, capacity(target).thread_registers)
    return Threads(total, np.where(giving, given, own), giving)


def registers(work: Work, spread: Spread, transfers: Transfers) -> tuple[Numbers, Numbers]:
    """Those that a consumer needs, and how many more or fewer ptxas takes when it is free to choose."""
    held = reduce(np.maximum, (sum(words * spread.elements(x) for x, words in each) for each in work.held), 0.0)
    held = held + sum(spread.elements(x.shape) * transfers.held.get(x.tensor, 0) for x in work.accesses)
    fragments = reduce(np.maximum, (each.registers for each in spread.products.values()), 0.0)
    prefetched: Numbers = 0.0
    temporaries: Numbers = 0.0
    for region in work.regions:
        loads = [x for x in region.accesses if x.kind == "load" and region.pipelined]
        words = (spread.elements(x.shape) * x.bytes / 4 * np.logical_not(transfers.in_ring(x, region)) for x in loads)
        prefetched = np.maximum(prefetched, sum(words) * (spread.space.stages > 1))
        for shape, cost in region.vector.items():
            temporaries = np.maximum(temporaries, np.minimum(spread.elements(shape), 64) * min(cost, 49) ** 0.5)
    in_loops = any(dot.used for region in work.regions if region.loops for dot in region.dots)
    ample = RATES.ample * temporaries * transfers.asynchronous * in_loops
    ample = ample + sum(spread.elements(x.shape) for x in _epilogue_operands(work))
    temporaries = np.where(transfers.asynchronous, 0.1, 1) * temporaries  # ptxas is sparing where it has to be
    fixed = RATES.base + _BESIDE_MMA * transfers.asynchronous
    tiles = held + prefetched + RATES.temporaries * temporaries
    return fixed + tiles + fragments, ample if work.dots else (RATES.taken - 1) * tiles


def _epilogue_operands(work: Work) -> list[Access]:
    """Tiles like a loop's sums, such as a residual, that are loaded outside it."""
    sums = {(dot.m, dot.n) for region in work.regions if region.loops for dot in region.dots}
    return [x for x in work.regions[0].accesses if x.kind == "load" and x.shape in sums and not x.staged]


def overlapping_registers(work: Work, spread: Spread) -> Numbers:
    """What `Schedule(overlap=True)` adds: a loop carries its last dot's computed operand to the next step."""
    for dot in (region.dots[-1] for region in work.regions if region.loops and region.dots):
        if any(dot.computed):
            return spread.elements((dot.m if dot.computed[0] else dot.n, dot.k)) * dot.dtypes[0].bytes / 4
    return 0


def buffers(work: Work, spread: Spread, transfers: Transfers) -> Buffers:
    """Without scratch. Loops that follow each other share their rings' memory."""
    rings = staging = panel = np.zeros(len(spread.space))
    kept = reduce(np.maximum, (each.scratch for each in spread.products.values()), 0) + 256 * transfers.loader
    for region in work.regions:
        own: Numbers = 0.0
        for access in region.accesses:
            size = transfers.bytes(access)
            if region.pipelined:
                own = own + size * np.where(transfers.in_ring(access, region), spread.space.stages, access.staged)
            else:
                kept = kept + size * access.staged
            if access.kind != "load":
                size, row = size * transfers.by_tma(access), transfers.row_bytes(access)
                staging, panel = np.maximum(staging, size), np.maximum(panel, size / row * np.gcd(row, LINE))
        rings = np.maximum(rings, own)
    fetched = sum(transfers.bytes(x) * transfers.by_tma(x) for x in _epilogue_operands(work))
    return Buffers(rings + kept, staging, panel + fetched)
