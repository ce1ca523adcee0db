"""Small charges on unusual candidates. They settle near ties as timings do, and let like calls share a compile."""

from __future__ import annotations

import numpy as np

from pantile.compiler.scheduler.rates import RATES
from pantile.compiler.scheduler.sizes import Numbers, count
from pantile.compiler.scheduler.spread import Spread
from pantile.compiler.scheduler.transfers import LINE, Transfers
from pantile.compiler.scheduler.work import Access, Work
from pantile.ir.scheduled import WARPGROUP

_FEW_SUMS = 48  # in a thread


def habit(work: Work, spread: Spread, transfers: Transfers) -> Numbers:
    """A factor on each candidate's time."""
    space, has_dots = spread.space, bool(work.dots)
    largest = max(work.shapes, key=lambda shape: float(np.mean(count(shape, space.tiles))))
    elements = np.log2(np.maximum(spread.elements(largest), 1) / (96 if has_dots else 16))
    warps = np.log2(spread.threads / (256 if has_dots else 128))
    odd = sum(space.tiles[name] & (space.tiles[name] - 1) > 0 for name in work.free)
    factor = 1 + RATES.habit * (np.abs(elements) + np.abs(warps)) + RATES.odd * odd
    looped = [x for region in work.regions if region.pipelined for x in region.accesses if x.kind == "load"]
    if has_dots:
        return factor + RATES.massed * (warps >= 1) + _with_dots(work, spread, transfers, looped, odd)
    exchanges = any(region.exchanges for region in work.regions)
    factor = factor + RATES.meeting * exchanges * (warps > 0) + RATES.wide * np.maximum(warps - 1, 0)
    factor = factor + RATES.scant * _is_scant(work, spread)
    factor = factor + RATES.rim * sum(1 / spread.size(side) for side in {x for y in work.accesses for x in y.patch})
    if looped:
        ahead = sum(spread.elements(x.shape) * x.bytes for x in looped) / (1 + work.rereads)
        is_wide = ahead >= 64
        has_ring = any(x.vector > 1 and x.even for x in looped) and not (work.rereads and any(x.hinted for x in looped))
        writes = not work.rereads and any(x.kind == "store" and x.origin.loops for x in work.accesses)
        usual = np.where(has_ring & np.logical_not(writes & (ahead >= RATES.ample_step)), 4, 1)
        stages = RATES.shallow * np.abs(np.log2(space.stages / usual)) + RATES.needless * is_wide * (space.stages > 1)
        return factor + stages + RATES.looped_bulk * np.maximum(elements, 0) ** 3
    rows = {(x.kind, x.tensor): x for x in work.accesses if x.shape[-1:] == largest[-1:] or len(x.shape) > 1}
    accesses = sum(spread.elements(x.shape) / transfers.vector(x) for x in rows.values())  # taps share their loads
    serial = RATES.serial * np.maximum(np.log2(np.maximum(accesses, 1) / 6), 0) * (not exchanges)
    return factor + serial + RATES.bulk * np.maximum(elements, 0) ** 3


def _with_dots(work: Work, spread: Spread, transfers: Transfers, looped: list[Access], odd: Numbers) -> Numbers:
    products = spread.products.values()
    operands = [transfers.run_bytes(x) for x in looped if x.staged]
    depths = [spread.size(dot.k) * dot.dtypes[0].bytes for dot in work.dots if dot.k.tiles]
    sums = sum(spread.elements((dot.m, dot.n)) for dot in work.dots)
    is_plain = not any(dot.exact or dot.used or any(dot.computed) for dot in work.dots)
    is_thin = transfers.asynchronous & (spread.threads > WARPGROUP) & (sums <= _FEW_SUMS) & is_plain
    crowded = sum(each.asynchronous & (each.across > 1) for each in products)
    charges = (
        (RATES.narrow, sum(each < LINE for each in (*depths, *operands))),
        (RATES.crowded, crowded),
        (RATES.thin, is_thin),
        (RATES.awkward, is_thin * (crowded + odd)),
        (RATES.swapped, sum(each.swapped for each in products)),
        (RATES.synchronous, spread.target.has_async_mma & ~transfers.asynchronous),
        (RATES.unpipelined, (spread.space.stages == 1) & bool(operands)),
    )
    return sum(rate * (times > 0) for rate, times in charges)


def _is_scant(work: Work, spread: Spread) -> Numbers:
    """Whether a thread has too few elements to fill a vector, in every load that could use one."""
    loads = [x for x in work.accesses if x.kind == "load" and x.vector > 1]
    return np.all([spread.elements(x.shape) < x.vector for x in loads], axis=0) & bool(loads)
