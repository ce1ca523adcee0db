"""How each candidate would move a kernel's tiles: by a producer or by its own threads, and in which pieces."""

from __future__ import annotations

from functools import reduce

import numpy as np

from pantile.compiler.scheduler.rates import RATES
from pantile.compiler.scheduler.sizes import Numbers, count
from pantile.compiler.scheduler.spread import Spread
from pantile.compiler.scheduler.work import Access, Region, Work
from pantile.compiler.tile.atomics import MOST_HELD
from pantile.ir.schedule import Schedule

LINE, SECTOR = 128, 32


class Transfers:
    """`loader` says which candidates have a producer, and `asynchronous` which have an asynchronous MMA.

    `held` says of each privatized tensor which keep it in registers.
    """

    def __init__(self, work: Work, spread: Spread, given: Schedule) -> None:
        self._spread, self._private, products = spread, given.privatize, spread.products.values()
        self.asynchronous = reduce(np.logical_or, (x.asynchronous for x in products), np.zeros(len(spread.space), bool))
        on_tensor_cores = reduce(np.logical_or, (x.on_tensor_cores for x in products), self.asynchronous)
        loads = [x for x in work.accesses if x.kind == "load" and len(x.shape) > 1]
        looped = [x for x in loads if x.origin.loops]
        suits = any(x.boxed for x in looped) if looped else any(x.boxed and x.staged for x in loads)
        wanted: Numbers = on_tensor_cores & (suits and all(x.boxed for x in looped if x.gathered))
        wanted = wanted if given.loader is None else given.loader
        self.loader = np.broadcast_to(wanted & spread.target.has_tma, len(spread.space))

        self.held: dict[str, Numbers] = dict.fromkeys(given.privatize, True)
        for x in (x for x in work.accesses if x.tensor in self.held):
            self.held[x.tensor] &= x.fixed & (count(x.shape, spread.space.tiles) <= MOST_HELD * spread.threads)

    def bytes(self, access: Access) -> Numbers:
        return count(access.shape, self._spread.space.tiles) * access.bytes

    def row_bytes(self, access: Access) -> Numbers:
        return (self._spread.size(access.run) if access.run else 1) * access.bytes

    def run_bytes(self, access: Access) -> Numbers:
        """Those that are contiguous in memory. Whole rows follow each other there."""
        return self.bytes(access) if access.whole_rows and not access.gathered else self.row_bytes(access)

    def vector(self, access: Access) -> Numbers:
        return np.minimum(np.minimum(self._spread.vector, access.vector), self._spread.elements(access.shape))

    def by_tma(self, access: Access) -> Numbers:
        return access.boxed & (self.loader if access.kind == "load" else self.asynchronous)

    def in_ring(self, access: Access, region: Region) -> Numbers:
        if access.kind != "load" or not region.pipelined or not access.shape:
            return False
        copies = access.vector > 1 and (access.staged or access.even) and self._spread.target.has_cp_async
        return self.by_tma(access) | ((self._spread.space.stages > 1) & copies)

    def cycles(self, access: Access) -> Numbers:
        """Of the path to L2, which moves one piece of a line at a time."""
        if access.tensor in self._private:
            return 0.0
        by_threads = np.minimum(self.vector(access) * access.bytes * self._spread.target.warp_size, LINE)
        panel = np.gcd(self.row_bytes(access), LINE) if access.staged else LINE
        piece = np.minimum(self.run_bytes(access), np.where(self.by_tma(access), panel, by_threads))
        each = np.maximum(np.maximum(piece, SECTOR) / RATES.copy, RATES.segment)
        if access.kind == "atomic":
            each = each + RATES.atomic * np.ceil(piece / SECTOR)
        return self.bytes(access) * min(access.skip, SECTOR / access.bytes) / piece * each
