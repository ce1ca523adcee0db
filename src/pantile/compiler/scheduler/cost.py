"""The cost model: how long each candidate takes over a call.

A wave of blocks takes about as long as the slowest of the units that they share, and of the chain of waits and
instructions that one of them goes through.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from pantile.compiler.scheduler.demand import Demand
from pantile.compiler.scheduler.rates import CLOCK, FITTED_ON, RATES, blend
from pantile.compiler.scheduler.sizes import Numbers, count
from pantile.compiler.scheduler.transfers import SECTOR
from pantile.compiler.scheduler.trips import Trips, trips
from pantile.compiler.scheduler.work import Access, Region, Work
from pantile.ir.core import Op
from pantile.ir.program import MOST_SPREAD, GridAxis, Stride
from pantile.ir.schedule import Schedule
from pantile.targets import Feature

_CLUSTERED = 0.88  # of the multiprocessors: a cluster lies in one group of them, which leaves some over
_PAGE = 8192  # bytes, past which a longer run gains nothing
_MEMBERS = 64
"""Lists are taken to have so many like their largest. Their real length must not change what is compiled."""


class Split(NamedTuple):
    """The `loops` over `dim` shared among `parts` blocks, which meet so many times to combine `partials` bytes each.

    `parts` and `in_cluster` may have a row for each of several ways.
    """

    dim: str | None = None
    loops: tuple[Op, ...] = ()
    parts: Numbers = 1
    partials: Numbers = 0
    in_cluster: Numbers = False
    meetings: int = 0
    scans: bool = False  # whether the loops read their running totals, which takes a first pass


class Setting(NamedTuple):
    """`paired` blocks are so many `sharers`, neighbours along the grid's `axis`, and share their common loads."""

    counts: list[Numbers]
    blocks: Numbers
    persistent: Numbers
    paired: Numbers
    axis: int | None
    sharers: int = 2


class Estimate(NamedTuple):
    """`limits` has the microseconds that each resource would take on its own."""

    microseconds: Numbers
    limits: dict[str, Numbers]


class Call:
    """What a call's sizes make of a kernel's loops and tensors, whatever the schedule."""

    def __init__(self, work: Work, sizes: Mapping[str, int]) -> None:
        self.sizes, probe = sizes, work.probe
        self.trips: dict[Op, Trips] = {}
        for loop in (region.loops[-1] for region in work.regions if region.loops):
            origin = work.origins[loop.operands[0]]
            self.trips[loop] = trips(loop, origin.axes, len(origin.loads), probe, sizes)
        self.uneven = any(each.uneven for each in self.trips.values())
        self.slope = next((each.slope for each in self.trips.values() if each.slope is not None), None)
        self.members = _MEMBERS if probe.has_lists else 1
        self.bytes = {
            name: self.members**x.listed
            * x.dtype.bytes
            * math.prod(sizes[d] for d, step in zip(x.dims, x.strides) if step is not Stride.ZERO)
            for name, x in probe.tensors.items()
        }

    def count(self, axis: GridAxis, tile: Numbers) -> Numbers:
        return np.maximum(-(-self.sizes[axis.dim] // tile) + (self.sizes[axis.extra] if axis.extra else 0), 1)


def pairing_axis(work: Work) -> int | None:
    """The grid axis along which two blocks of a GEMM can share the loads of its right operand."""
    grid = work.probe.grid
    tiled = len(grid) > 1 and all(axis.tile > 1 for axis in grid[-2:]) and not grid[-2].extra
    shared = (
        x
        for region in work.regions
        if region.pipelined
        for x in region.accesses
        if x.staged and x.boxed and not x.gathered
    )
    is_gemm = not any(dot.chained for region in work.regions if region.loops for dot in region.dots)
    return len(grid) - 2 if tiled and is_gemm and any(len(grid) - 2 not in x.origin.axes for x in shared) else None


def setting(demand: Demand, call: Call, given: Schedule, split: Split) -> Setting:
    """Clusters and persistence follow from the size of the grid."""
    work, chips, sides = demand.work, demand.target.multiprocessors, demand.sides
    counts = [call.count(axis, side) for axis, side in zip(work.probe.grid, sides, strict=True)]
    blocks = math.prod(counts, start=np.ones(len(demand.space))) * split.parts * call.members
    axis = pairing_axis(work)
    paired: Numbers = False
    if given.cluster:
        axis = next((i for i, each in enumerate(work.probe.grid) if given.cluster.get(each.dim, 1) > 1), None)
        paired = demand.loader & (axis is not None)
    elif axis is not None and work.free and demand.target.has(Feature.CLUSTERS):
        in_waves = (sides[axis] >= 128) & ((counts[axis] % 2 == 0) | (counts[axis] > 16))
        worthwhile = np.where(blocks > chips, in_waves, (counts[axis] == 2) & (sides[axis] >= 64))
        dots = (dot for region in work.regions if region.loops for dot in region.dots)
        waits = any(
            dot.used or dot.exact or dot.dtypes[0].bytes == 1 for dot in dots
        )  # each for the other, more than it gains
        paired = demand.loader & worthwhile & (not waits) & np.logical_not(split.in_cluster)
    persistent = given.persistent
    if persistent is None:
        # A program that cannot be made longer may take less than starting a block does.
        is_fixed = not call.trips and not set(work.grid_tiles) & set(work.free)
        is_brief = is_fixed & (sum(demand.moved) < RATES.brief)
        several = blocks > chips * demand.resident * np.where(demand.loader, 1, 4)
        # Resident blocks hide each other's starts, and long programs are better dealt out as others end.
        steps = reduce(np.maximum, (steps_of(loop, demand, call, split) for loop in call.trips), 1)
        is_hidden = (demand.resident > 1) & (steps * demand.resident >= RATES.long)
        persistent = (
            ((demand.loader & ~is_hidden) | is_brief)
            & several
            & np.logical_not(split.in_cluster | call.uneven | (call.members > 1))
        )
    return Setting(
        counts, blocks, np.broadcast_to(persistent, blocks.shape), np.broadcast_to(paired, blocks.shape), axis
    )


def estimate(demand: Demand, call: Call, split: Split, how: Setting) -> Estimate:
    work, target, resident = demand.work, demand.target, np.maximum(demand.resident, 1)
    blocks, persistent, present = how.blocks, how.persistent, target.multiprocessors
    in_clusters = np.maximum(present * _CLUSTERED // split.parts * split.parts, 1)
    chips = np.where(split.in_cluster & (split.parts > 2), in_clusters, present)
    steps = {loop: steps_of(loop, demand, call, split) for loop in call.trips}
    runs = {region: math.prod((steps[loop] for loop in region.loops), start=1.0) for region in work.regions}
    if split.scans:
        runs = {x: each * (1 + RATES.totals * (split.parts > 1) * _is_split(x, split)) for x, each in runs.items()}
    busy = dict.fromkeys(("tensor cores", "instruction issue", "special functions", "shared memory"), 0.0)
    chain, ahead = 0.0, persistent & demand.loader
    for region, step in demand.steps.items():
        for name, cycles in zip(busy, (step.tensor, step.issue, step.special, step.shared), strict=True):
            busy[name] = busy[name] + runs[region] * cycles
        hidden = ahead & all(x.staged for x in region.accesses if x.kind == "load") & (not region.loops)
        chain = chain + runs[region] * (step.chain + step.wait * np.where(hidden, 0.5, 1))
        if region.loops:
            entry = step.fill * ~ahead + RATES.ends * step.chain * any(dot.used for dot in region.dots)
            entry = entry + RATES.prologue * (demand.space.stages - 1) * ~demand.loader * region.pipelined
            chain = chain + entry * runs[region] / np.maximum(steps[region.loops[-1]], 1)
        else:
            chain = chain + RATES.cramped * demand.cramped
    chain = chain + RATES.start * (demand.loader & ~persistent)
    busy["starting blocks"] = RATES.dispatch * ~persistent
    busy["loads from L2"], served, memory, contended = _traffic(demand, call, runs, how, split)
    meetings = split.meetings * (split.parts > 1)
    launches = meetings * np.logical_not(split.in_cluster)
    summing = (meetings > 0) * split.partials * np.where(split.in_cluster, RATES.exchanged, 2 / RATES.copy)
    chain = chain + summing + RATES.cluster_sum * split.in_cluster * meetings
    busy["loads from L2"] = busy["loads from L2"] + summing

    bandwidth = RATES.memory * target.peak_bandwidth / 1e6 / CLOCK
    waits: Numbers = (
        RATES.waits if work.dots else np.where(demand.space.stages > 2, RATES.ahead_waits, RATES.plain_waits)
    )
    units = blend(RATES.units, *busy.values())
    pairs = np.where(persistent & (call.slope is not None), 2, 1)  # balanced programs run two by two

    def wave(running: Numbers) -> Numbers:
        each = np.ceil(running / chips)
        even = np.maximum(running, 1) / np.maximum(each, 1) / chips  # memory is slower if some ask for less than others
        drawn = memory / blocks * np.maximum(running / bandwidth / even**RATES.uneven, each / RATES.draw)
        drawn = drawn * (1 + RATES.flood * np.log2(np.maximum(each, 1)) * (split.parts > 1))
        drawn = blend(8, drawn, served * running / chips / RATES.l2)
        return blend(waits, chain * (running > 0), blend(RATES.units, each * units, drawn)) * pairs

    full, rest = np.divmod(np.ceil(blocks / pairs), chips * resident)
    whole, last = wave(chips * resident), wave(rest)
    # Blocks that start whenever there is room drift apart, and so fill the gaps of a last wave.
    drift = np.where(persistent | (full == 0), 0.0, np.minimum(full / 16 + (resident > 1) / 4, 0.75))
    cycles = full * whole + last * (1 - drift) + drift * whole * rest / (chips * resident)
    if not work.dots:
        cut = (_inside(call.sizes[name], demand.space.tiles[name]) for name in work.free if name in call.sizes)
        cycles = cycles * (1 + RATES.ragged * (1 - math.prod(cut)))
        spare = demand.space.stages / reduce(np.maximum, steps.values(), 1)
        cycles = cycles * (1 + RATES.unused * np.log2(np.maximum(spare, 1)))
    share = np.ceil(blocks / chips)
    cycles = cycles * (1 + RATES.piled * (share > MOST_SPREAD) * (share < resident))
    cycles = cycles + RATES.tail * wave(1) * (full > 0)  # the last blocks finish alone
    if call.slope is not None or call.uneven:  # the longest program may start last
        longest: Numbers = np.where(full > 0, whole, last)
        cycles = cycles + np.where(pairs > 1, 0.0, 0.5 * longest)
    flushed = sum(call.bytes.get(name, 0) for name in demand.private) / 32 * RATES.atomic  # in each block
    cycles = cycles + flushed * resident + RATES.contention * chips * resident * bool(demand.private)
    cycles = cycles + RATES.early * (2 * share > resident) * (1 + launches)
    cycles = np.maximum(cycles, contended) + RATES.launch + RATES.start * ahead + RATES.cold * demand.code
    combining = RATES.second_launch + RATES.combined * blocks * split.partials / bandwidth + RATES.part * split.parts
    cycles = cycles + combining * launches

    waves = full + (rest > 0)
    limits = {name: each * share / CLOCK for name, each in busy.items()}
    limits |= {
        "memory": memory / bandwidth / CLOCK,
        "L2's bandwidth": served * blocks / chips / RATES.l2 / CLOCK,
        "latency": waves * chain * pairs / CLOCK,
        "atomics": contended / CLOCK,
    }
    return Estimate(cycles / CLOCK, limits)


def steps_of(loop: Op, demand: Demand, call: Call, split: Split) -> Numbers:
    """In one block."""
    probe, name, found, sides = demand.work.probe, loop.attrs.get("dim"), call.trips[loop], demand.sides
    parts = split.parts if loop in split.loops else 1
    if name is None:
        return np.ceil(found.mean / parts)
    length: Numbers = found.mean * probe.tiles[name]
    slanted = found.slope is not None
    for axis in demand.work.origins[loop.operands[0]].axes:  # a window, or a diagonal, is as much longer as the tile
        length = length + (sides[axis] - probe.grid[axis].tile) * (0.5 if slanted else 1) * (not found.uneven)
    length = np.clip(length, 1, max(call.sizes.get(name, 1 << 60), 1))
    steps = length / demand.space.tiles[name] / parts
    return np.maximum(steps + 0.5, 1) if slanted else np.ceil(steps)


def _traffic(
    demand: Demand, call: Call, runs: Mapping[Region, Numbers], how: Setting, split: Split
) -> tuple[Numbers, ...]:
    """A block's cycles of copying and bytes from L2; the call's bytes of memory, and its cycles of rival atomics."""
    work, tiles, target = demand.work, demand.space.tiles, demand.target
    inside = {name: _inside(call.sizes[name], tiles[name]) for name in tiles if name in call.sizes}
    blocks, room = how.blocks, target.l2_bytes * RATES.reuse
    copies = served = contended = memory = 0.0
    passes: dict[tuple[str, bool], dict[tuple[Op, ...], tuple[Numbers, Numbers]]] = {}
    seen: set[object] = set()
    accesses = ((region, access) for region in work.regions for access in region.accesses)
    for (region, access), cycles in zip(accesses, demand.moved, strict=True):
        live = math.prod((inside.get(name, 1) for size in access.shape for name in size.tiles), start=1.0)
        by_tma = demand.loader & access.boxed & (access.kind == "load")
        filled = math.prod((inside.get(name, 1) for name in _zero_filled(work, access)), start=1.0)
        padded = np.where(by_tma, live / filled * (filled + (1 - filled) * RATES.overhang), live + (1 - live) * 0.3)
        shared = how.paired & (access.staged and how.axis not in access.origin.axes)
        fetched = (_halo(access, tiles) if (region, *access[:3]) in seen else 1) / (1 + shared)
        seen.add((region, *access[:3]))
        copies = copies + runs[region] * cycles * padded * fetched
        asked = runs[region] * count(access.shape, tiles) * access.bytes * live
        sharers = math.prod((each for axis, each in enumerate(how.counts) if axis not in access.origin.axes), start=1.0)
        served = served + asked * fetched * (RATES.merged + (1 - RATES.merged) / sharers)
        waste = _waste(access, demand)
        found = passes.setdefault((access.tensor, access.kind == "load"), {})
        before = found.get(region.loops[:1], (0.0, 1.0))
        found[region.loops[:1]] = before[0] + asked, np.maximum(before[1], waste)
        if split.scans and access.kind == "load" and _is_split(region, split):
            found[split.loops * 2] = asked / (1 + RATES.totals) * (split.parts > 1), waste
        if access.kind == "atomic" and not access.gathered and access.tensor not in demand.private:
            rivals = asked * blocks / max(call.bytes[access.tensor], 1)
            contended = np.maximum(contended, RATES.contention * rivals)
        elif access.kind == "atomic" and access.tensor not in demand.private:  # L2 holds the columns that are in use
            name = access.run.tiles[-1] if access.run and access.run.tiles else ""
            share = np.minimum(tiles[name] / max(call.sizes[name], 1), 1) if name in inside else 1
            memory = (
                memory + asked * blocks * np.clip(call.bytes[access.tensor] * share / room - 0.25, 0, 1) * RATES.evicted
            )
    again = sum(max(each.values(), key=_first)[0] for each in passes.values() if len(each) > 1)
    in_launches = (split.parts > 1) & np.logical_not(split.in_cluster)
    together = np.where(in_launches, blocks, np.minimum(blocks, demand.resident * target.multiprocessors))
    missed = np.clip((again * together / room - 1) * RATES.thrash, 0, 1)
    for (tensor, _), each in passes.items():
        for number, (asked, waste) in enumerate(each.values()):
            memory = memory + np.minimum(asked * blocks, call.bytes[tensor]) * waste * (missed if number else 1)
    doubt = 1 if target.name == FITTED_ON else RATES.doubt
    return copies * doubt, served * doubt, memory, contended


def _zero_filled(work: Work, access: Access) -> list[str]:
    """The tiles along which TMA fills a load's padding. It skips that of a dot's operand, except along k."""
    is_loose = access.staged and not any(dot.exact for dot in work.dots)
    return [name for size in access.shape for name in size.tiles if not is_loose or any(size == x.k for x in work.dots)]


def _waste(access: Access, demand: Demand) -> Numbers:
    """Memory is slower for short runs, and more so where a loop goes along them, so that no block asks for the next."""
    run = np.maximum(demand.transfers.run_bytes(access), 8)
    is_stepped = access.run is not None and any(
        loop.attrs.get("dim") in access.run.tiles for loop in access.origin.loops
    )
    alone = is_stepped * RATES.stream * np.log2(np.maximum(_PAGE / run, 1))
    straddled = SECTOR * (access.run is not None and access.vector == 1)  # by a run that is not aligned
    return 1 + (RATES.page * (2 if access.kind != "load" else 1) + straddled) / run + alone


def _halo(access: Access, tiles: Mapping[str, Numbers]) -> Numbers:
    """Of a load like an earlier one, the share that L1 lacks. If all its axes are tiles it is taken to be shifted."""
    if access.kind != "load" or access.gathered or access.staged or not all(size.tiles for size in access.shape):
        return 1
    return sum(1 / size.at(tiles) for size in access.shape) / len(access.shape) if access.shape else 1


def _is_split(region: Region, split: Split) -> bool:
    return not set(region.loops).isdisjoint(split.loops)


def _first(entry: tuple[Numbers, Numbers]) -> float:
    return float(np.mean(entry[0]))


def _inside(size: int, tile: Numbers) -> Numbers:
    """The share of its tiles that a dimension fills."""
    return max(size, 1) / (-(-max(size, 1) // tile) * tile)
