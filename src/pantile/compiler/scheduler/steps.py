"""The cycles that one block of each candidate takes over each pass through a loop, and over the rest of its program."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from pantile.compiler.scheduler.rates import RATES, blend
from pantile.compiler.scheduler.sizes import Numbers, count, squeezed
from pantile.compiler.scheduler.spread import Spread
from pantile.compiler.scheduler.transfers import Transfers
from pantile.compiler.scheduler.work import Access, Dot, Exchange, Region, Work
from pantile.ir.scheduled import WARPGROUP


@dataclass
class Step:
    """One pass through a region: cycles of each unit, and the `chain` that one warp goes through.

    `wait` is for loads that nothing hides, and `fill` for a pipeline's first.
    """

    tensor: Numbers = 0.0
    issue: Numbers = 0.0
    special: Numbers = 0.0
    shared: Numbers = 0.0
    chain: Numbers = 0.0
    wait: Numbers = 0.0
    fill: Numbers = 0.0


@dataclass
class _Tally:
    """Of a region so far: a thread's instructions and cycles of waiting, and a block's bytes."""

    instructions: Numbers
    waits: Numbers = 0.0
    shared: Numbers = 0.0
    ahead: Numbers = 0.0  # loaded during an earlier step
    exposed: Numbers = 0.0
    prefetched: Numbers = False  # whether some are loaded into registers, just one step ahead
    depth: int = 0  # of loads that wait for each other


class Steps:
    """`scratch` counts the bytes that exchanges between threads need, and `lengths` each region's instructions."""

    def __init__(self, work: Work, spread: Spread, transfers: Transfers, overlap: Numbers, turns: Numbers) -> None:
        self._work, self._spread, self._transfers, self._overlap, self._turns = work, spread, transfers, overlap, turns
        self.of = {region: Step() for region in work.regions}
        self.scratch: Numbers = 0
        self.lengths: list[Numbers] = []
        for region in work.regions:
            arithmetic = sum(cost * spread.elements(shape) for shape, cost in region.vector.items())
            tally = _Tally((RATES.turn if region.loops else RATES.program + _placing(work)) + arithmetic)
            for access in region.accesses:
                self._add_access(tally, access, region)
            for exchange in region.exchanges:
                self._add_exchange(tally, exchange, region)
            for dot in region.dots:
                self._add_dot(tally, dot)
            self.lengths.append(tally.instructions)
            self._finish(tally, region)

    def _add_access(self, tally: _Tally, access: Access, region: Region) -> None:
        spread, transfers = self._spread, self._transfers
        in_ring, size = transfers.in_ring(access, region), transfers.bytes(access)
        each = RATES.access + RATES.single * (access.vector == 1 and access.skip == 1 and not self._work.dots)
        own = spread.elements(access.shape) / transfers.vector(access) * each * (1 + access.gathered)
        by_tma = transfers.by_tma(access) & (access.staged or access.kind != "load" or region.pipelined)
        tally.instructions = tally.instructions + 3 + own * np.where(by_tma, 0 if access.staged else 1, 1 + in_ring)
        tally.shared = tally.shared + size * np.where(access.staged, 1, 2 * (in_ring | by_tma))
        if access.tensor in transfers.held:
            tally.waits = tally.waits + RATES.window * spread.elements(access.shape) * np.logical_not(
                transfers.held[access.tensor]
            )
        if spread.is_crosswise(access):
            tally.instructions = tally.instructions + RATES.converted * spread.elements(access.shape)
            tally.waits, tally.shared = tally.waits + 2 * RATES.barrier, tally.shared + 2 * size
            self.scratch = np.maximum(self.scratch, size)
        if access.kind == "load":
            early = region.pipelined & (spread.space.stages > 1)
            tally.ahead, tally.exposed = tally.ahead + size * early, tally.exposed + size * ~early
            tally.prefetched = tally.prefetched | (early & np.logical_not(in_ring))
            tally.depth = max(tally.depth, 1 + (access.gathered if region.loops else access.origin.depth))

    def _add_exchange(self, tally: _Tally, exchange: Exchange, region: Region) -> None:
        spread = self._spread
        length, elements = spread.size(exchange.axis), spread.elements(exchange.shape)
        guess = np.clip(length / np.minimum(elements, 8), 1, spread.threads)
        lanes, along = spread.sharing(exchange, guess)
        along = np.minimum(along, length)
        lanes = np.minimum(lanes, along)
        warps, rounds, rows = along / lanes, np.log2(lanes), np.maximum(elements * along / length, 1)
        instructions = rows * (2 * rounds + (warps > 1) * (3 + RATES.across * warps))
        waits = RATES.shuffle * rounds + RATES.barrier * (warps > 1) * (1 + np.log2(warps) / 2)
        if exchange.kind == "sort":
            passes = (np.log2(length) ** 2 + np.log2(along) ** 2) / 2  # one across threads costs twice as much
            passes = passes + RATES.sorting * np.log2(warps) * (np.log2(warps) + 1)
            instructions, waits = 2 * elements * passes, waits * (1 + rounds)
        elif exchange.kind.endswith("scan"):  # each vector of a thread is scanned across the others
            instructions = instructions * np.maximum(length / along / spread.vector, 1) + elements
        share = 1 if exchange.kind in ("sort", "take_along_axis") else warps / length * (warps > 1)
        self.scratch = np.maximum(self.scratch, count(exchange.shape, spread.space.tiles) * 4 * share)
        if exchange.deferred:
            after = next(step for outer, step in self.of.items() if outer.loops == region.loops[:-1])
            after.issue = after.issue + instructions * spread.space.warps / RATES.issue
            after.chain = after.chain + instructions * RATES.instruction + waits
        else:
            tally.instructions, tally.waits = tally.instructions + instructions, tally.waits + waits

    def _add_dot(self, tally: _Tally, dot: Dot) -> None:
        """A computed operand goes through shared memory, unless the MMA takes it from the threads that made it."""
        spread, product = self._spread, self._spread.products[dot]
        tally.instructions, tally.shared = tally.instructions + product.instructions, tally.shared + product.shared
        direct = product.on_tensor_cores & ((product.across == 1) | (not dot.chained)) & (product.emulated == 0)
        for side, shape in enumerate(((dot.m, dot.k), (dot.k, dot.n))):
            through = dot.computed[side] & np.logical_not(direct & (product.swapped == side))
            through = through | (product.transposed & (product.swapped != side))
            size = count(shape, spread.space.tiles) * dot.dtypes[0].bytes * through
            self.scratch = np.maximum(self.scratch, size)
            tally.shared, tally.waits = tally.shared + size, tally.waits + 2 * RATES.barrier * through
            tally.instructions = tally.instructions + size / spread.threads / 4
        chunks = RATES.chunk * product.emulated * product.asynchronous
        tally.waits = tally.waits + RATES.mma * (dot.used or any(dot.computed)) + chunks

    def _finish(self, tally: _Tally, region: Region) -> None:
        spread, space, loader, step = self._spread, self._spread.space, self._transfers.loader, self.of[region]
        products = [spread.products[dot] for dot in region.dots]
        missed = np.clip(tally.instructions / RATES.cached - 1, 0, 1.5) * (1 if region.loops else RATES.straight)
        instructions = tally.instructions * (1 + missed)
        special = sum(cost * spread.elements(shape) for shape, cost in region.special.items())
        step.issue = step.issue + instructions * space.warps / (RATES.beside_mma if self._work.dots else RATES.issue)
        step.special, step.shared = special * spread.threads / RATES.special, tally.shared / RATES.shared
        step.tensor = sum(product.tensor for product in products)

        in_phase = sum(product.scratch for product in products) > 0
        share = np.where(in_phase, 1, self._share(region)) if region.loops else 1.0
        arithmetic = blend(RATES.units, instructions * RATES.instruction, step.issue * share, step.special * share)
        matrix = blend(RATES.units, step.tensor, step.shared) * share
        in_turn = any(dot.used or any(dot.computed) for dot in region.dots) or not region.loops
        chain = np.where(in_turn | in_phase, matrix + arithmetic, blend(RATES.units, matrix, arithmetic)) + tally.waits
        if region.pipelined:
            is_lone = (spread.threads == WARPGROUP) & any(dot.chained for dot in region.dots)  # with none to wait for
            chain = chain * np.where(is_lone, RATES.lone, np.where(self._overlap, RATES.overlap, 1))
            chain = chain + np.where(loader, RATES.step, RATES.barrier * (space.stages > 1))
            copied = reduce(np.logical_or, (self._transfers.in_ring(x, region) for x in region.accesses), False)
            in_flight = np.where(copied, np.maximum(space.stages - 1 + loader * in_turn * 0.6, 1), 1)
            step.fill = (RATES.latency + tally.ahead / RATES.copy) * (tally.ahead > 0)
            chain = blend(RATES.waits, chain, step.fill / in_flight, RATES.nearby * tally.prefetched * loader)
        step.chain = step.chain + chain
        step.wait = (tally.depth * RATES.latency + tally.exposed / RATES.copy) * (tally.exposed > 0)

    def _share(self, region: Region) -> Numbers:
        """Of the block's work, what one warp waits for.

        Warps that meet at barriers are in one phase together. Warpgroups that ping-pong are in different ones.
        """
        groups = np.where(self._transfers.asynchronous, self._spread.threads // WARPGROUP, 1)
        apart = np.where(self._turns | (not any(dot.used for dot in region.dots)), 1.0, RATES.unordered)
        apart = np.where(groups > 2, np.maximum(apart, RATES.three), apart)
        for dot in (dot for dot in region.dots if dot.chained):  # those that share rows exchange them
            apart = np.where(self._spread.products[dot].across > 1, 0, apart)
        apart = apart * self._transfers.loader
        results = {squeezed((dot.m, dot.n)) for dot in region.dots}
        if any(x.shape not in results and not x.deferred for x in region.exchanges):  # and all make this one together
            apart = apart * RATES.together
        return apart / groups + 1 - apart


def _placing(work: Work) -> float:
    """The instructions with which a thread finds its program's place in each tensor."""
    dimensions = sum(len(work.probe.tensors[name].dims) for name in {access.tensor for access in work.accesses})
    return 0.0 if work.dots else RATES.dimension * dimensions
