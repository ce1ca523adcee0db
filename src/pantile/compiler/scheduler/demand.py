"""What one block of each candidate takes: registers, shared memory, and the cycles of each of its steps.

None of it depends on a call's sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from pantile.compiler.scheduler.rates import RATES, blend
from pantile.compiler.scheduler.sizes import Numbers, count
from pantile.compiler.scheduler.space import Space
from pantile.compiler.scheduler.spread import Spread
from pantile.compiler.scheduler.work import Access, Exchange, Region, Work
from pantile.ir import limits
from pantile.ir.schedule import Schedule
from pantile.ir.scheduled import WARPGROUP
from pantile.targets import Feature, Target
from pantile.targets.occupancy import capacity

_LINE, _SECTOR = 128, 32
_MOST_UNROLLED = 2600  # instructions of one step, past which a compile takes seconds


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


class Demand:
    """`resident` counts the blocks that a multiprocessor holds. It is 0 for a candidate that cannot be compiled."""

    def __init__(self, work: Work, space: Space, given: Schedule, may_overlap: bool, target: Target) -> None:
        self.work, self.space, self.target, self.private = work, space, target, given.privatize
        self.sides = [space.tiles[name] if name else axis.tile for name, axis in zip(work.grid_tiles, work.probe.grid)]
        self.spread = spread = Spread(work, space, target)
        products = spread.products.values()
        self.asynchronous = reduce(np.logical_or, (each.asynchronous for each in products), np.zeros(len(space), bool))
        on_tensor_cores = reduce(np.logical_or, (each.on_tensor_cores for each in products), self.asynchronous)
        loads = [x for x in work.accesses if x.kind == "load" and len(x.shape) > 1]
        looped = [x for x in loads if x.origin.loops]
        suits = any(x.boxed for x in looped) if looped else any(x.boxed and x.staged for x in loads)
        wanted = on_tensor_cores & (suits and all(x.boxed for x in looped if x.gathered))
        wanted = wanted if given.loader is None else given.loader
        self.loader = np.broadcast_to(wanted & target.has_tma, len(space))
        self.groups = np.where(self.asynchronous, spread.threads // WARPGROUP, 1)
        may_overlap = may_overlap and not space.emulate
        self.overlap = self.asynchronous & self.loader & (may_overlap if given.overlap is None else given.overlap)
        self.moved = [self._moved(access) for access in work.accesses]
        self._scratch: Numbers = 0
        self._unrolled: Numbers = 0
        self.code: Numbers = 0  # instructions
        self._fit()
        alternates = any(dot.chained for region in work.regions if region.loops for dot in region.dots)
        alternates = alternates and not space.emulate
        helps = alternates & (self.overlap | (self.groups == 2))  # more warpgroups fill each other's gaps unaided
        self.turns = (self.groups > 1) & self.loader & (helps if given.turns is None else given.turns)
        self.steps = {region: Step() for region in work.regions}
        for region in work.regions:
            self._add_step(region)
        self._count_resident()

    def _bytes(self, access: Access) -> Numbers:
        return count(access.shape, self.space.tiles) * access.bytes

    def run_bytes(self, access: Access) -> Numbers:
        if access.run is None:
            return access.bytes
        return (
            self._bytes(access)
            if access.whole_rows and not access.gathered
            else self.spread.size(access.run) * access.bytes
        )

    def _by_tma(self, access: Access) -> Numbers:
        return access.boxed & (self.loader if access.kind == "load" else self.asynchronous)

    def _vector(self, access: Access) -> Numbers:
        return np.minimum(np.minimum(self.spread.vector, access.vector), self.spread.elements(access.shape))

    def _moved(self, access: Access) -> Numbers:
        """Cycles of the path to L2, which moves one piece of a line at a time."""
        by_threads = self._vector(access) * access.bytes * self.target.warp_size
        piece = np.minimum(self.run_bytes(access), np.where(self._by_tma(access), _LINE, np.minimum(by_threads, _LINE)))
        each = np.maximum(np.maximum(piece, _SECTOR) / RATES.copy, RATES.segment)
        if access.tensor in self.private:
            return 0.0
        if access.kind == "atomic":
            each = each + RATES.atomic * np.ceil(piece / _SECTOR)
        return self._bytes(access) * min(access.skip, _SECTOR / access.bytes) / piece * each

    def _in_ring(self, access: Access, region: Region) -> Numbers:
        if access.kind != "load" or not region.pipelined or not access.shape:
            return False
        return self._by_tma(access) | ((self.space.stages > 1) & (access.vector > 1 and self.target.has_cp_async))

    def _fit(self) -> None:
        """Sets the registers that a thread needs and may have. Overlap is given up where it would spill."""
        work, spread, target = self.work, self.spread, self.target
        held = reduce(np.maximum, (sum(words * spread.elements(x) for x, words in each) for each in work.held), 0.0)
        fragments = reduce(np.maximum, (each.registers for each in spread.products.values()), 0.0)
        ahead = temporaries = 0.0
        for region in work.regions:
            loads = [x for x in region.accesses if x.kind == "load" and region.pipelined]
            words = sum(
                spread.elements(x.shape) * x.bytes / 4 * np.logical_not(self._in_ring(x, region)) for x in loads
            )
            ahead = np.maximum(ahead, words * (self.space.stages > 1))
            for shape, cost in region.vector.items():
                temporaries = np.maximum(temporaries, np.minimum(spread.elements(shape), 64) * min(cost, 49) ** 0.5)
        temporaries = np.where(self.asynchronous, 0.1, 1) * temporaries  # ptxas is sparing where it has to be
        self.registers = (
            RATES.base
            + 6 * self.asynchronous
            + RATES.held * (held + ahead)
            + fragments
            + RATES.temporaries * temporaries
        )
        splits = self.loader & (spread.threads % WARPGROUP == 0) & (spread.threads > WARPGROUP) & bool(work.dots)
        self.splits = splits & target.has(Feature.SETMAXNREG)  # the producer gives its registers to the consumers
        self.threads = spread.threads + np.where(self.splits, WARPGROUP, self.loader * target.warp_size)
        total = target.registers // self.threads // 8 * 8 * self.threads
        quarters = target.registers // (-(-self.threads // (4 * target.warp_size)) * 4 * target.warp_size) // 8 * 8
        given = np.minimum((total - (24 if len(work.dots) > 1 else 40) * WARPGROUP) // spread.threads // 8 * 8, 240)
        self.most_registers = np.where(self.splits, given, np.minimum(quarters, capacity(target).thread_registers))
        last = [x.dots[-1] for x in work.regions if x.loops and x.dots and any(x.dots[-1].computed)]
        operands = [((dot.m if dot.computed[0] else dot.n, dot.k), dot.dtypes[0].bytes) for dot in last[:1]]
        kept = sum(spread.elements(shape) * size / 4 for shape, size in operands)
        self.overlap = self.overlap & (self.registers + kept <= self.most_registers)
        self.registers = self.registers + kept * self.overlap

    def _add_step(self, region: Region) -> None:
        spread, space, step = self.spread, self.space, self.steps[region]
        vector = RATES.turn if region.loops else RATES.program
        vector += sum(cost * spread.elements(shape) for shape, cost in region.vector.items())
        special = sum(cost * spread.elements(shape) for shape, cost in region.special.items())
        waits, shared, ringed, exposed, depth = 0.0, 0.0, 0.0, 0.0, 0
        for access in region.accesses:
            in_ring, size = self._in_ring(access, region), self._bytes(access)
            instructions = spread.elements(access.shape) / self._vector(access) * RATES.access * (1 + access.gathered)
            by_tma = self._by_tma(access) & (access.staged or access.kind != "load" or region.pipelined)
            vector = vector + 3 + instructions * np.where(by_tma, 0 if access.staged else 1, 1 + in_ring)
            shared = shared + size * np.where(access.staged, 1, 2 * (in_ring | by_tma))
            if spread.is_crosswise(access):
                vector, waits = vector + RATES.converted * spread.elements(access.shape), waits + 2 * RATES.barrier
                shared, self._scratch = shared + 2 * size, np.maximum(self._scratch, size)
            if access.kind == "load":
                ahead = region.pipelined & (space.stages > 1)
                ringed, exposed = ringed + size * ahead, exposed + size * np.logical_not(ahead)
                depth = max(depth, access.origin.depth + 1 if not region.loops else 1 + access.gathered)
        for exchange in region.exchanges:
            instructions, latency = self._exchange(exchange)
            if exchange.deferred:
                after = self.steps[next(x for x in self.work.regions if x.loops == region.loops[:-1])]
                after.issue = after.issue + instructions * space.warps / RATES.issue
                after.chain = after.chain + instructions * RATES.instruction + latency
            else:
                vector, waits = vector + instructions, waits + latency
        in_phase: Numbers = False
        for dot in region.dots:
            product = spread.products[dot]
            step.tensor, vector, shared = (
                step.tensor + product.tensor,
                vector + product.instructions,
                shared + product.shared,
            )
            for operand, computed, is_left in (
                ((dot.m, dot.k), dot.computed[0], True),
                ((dot.k, dot.n), dot.computed[1], False),
            ):
                in_registers = (
                    product.on_tensor_cores & (product.swapped != is_left) & ((product.across == 1) | (not dot.chained))
                )
                through = computed & np.logical_not(in_registers & (product.emulated == 0))
                size = count(operand, space.tiles) * dot.dtypes[0].bytes * through
                self._scratch = np.maximum(self._scratch, size)
                shared, waits = shared + size, waits + 2 * RATES.barrier * through
                vector = vector + size / spread.threads / 4
            waits = waits + RATES.mma * (dot.used or any(dot.computed))
            waits = waits + RATES.chunk * product.emulated * product.asynchronous
            in_phase = in_phase | (product.scratch > 0)
        self._unrolled, self.code = np.maximum(self._unrolled, vector), self.code + vector
        vector = vector * (1 + np.clip(vector / RATES.cached - 1, 0, 1.5))
        step.issue = step.issue + vector * space.warps / (RATES.beside_mma if self.work.dots else RATES.issue)
        step.special = special * spread.threads / RATES.special
        step.shared = shared / RATES.shared
        # Warps that meet at barriers are in one phase together. Warpgroups that ping-pong are in different ones.
        apart = np.where(self.turns | (not any(dot.used for dot in region.dots)), 1.0, RATES.unordered)
        for dot in (dot for dot in region.dots if dot.chained):  # those that share rows exchange them
            apart = np.where(spread.products[dot].across > 1, 0, apart)
        apart = np.where(self.groups > 2, np.maximum(apart, RATES.three * (apart > 0)), apart)
        share = np.where(in_phase, 1, apart / self.groups + 1 - apart) if region.loops else 1.0
        arithmetic = blend(RATES.units, vector * RATES.instruction, step.issue * share, step.special * share)
        matrix = blend(RATES.units, step.tensor, step.shared) * share
        in_turn = any(dot.used or any(dot.computed) for dot in region.dots) or not region.loops
        chain = np.where(in_turn | in_phase, matrix + arithmetic, blend(RATES.units, matrix, arithmetic)) + waits
        if region.pipelined:
            chain = np.where(self.overlap, RATES.overlap * chain, chain)
            chain = chain + np.where(self.loader, RATES.step, RATES.barrier * (space.stages > 1))
            copied = reduce(np.logical_or, (self._in_ring(x, region) for x in region.accesses), False)
            in_flight = np.where(copied, np.maximum(space.stages - 1 + self.loader * in_turn * 0.6, 1), 1)
            step.fill = (RATES.latency + ringed / RATES.copy) * (ringed > 0)
            chain = blend(RATES.waits, chain, step.fill / in_flight)
        step.chain = step.chain + chain
        step.wait = (depth * RATES.latency + exposed / RATES.copy) * (exposed > 0)

    def _exchange(self, exchange: Exchange) -> tuple[Numbers, Numbers]:
        """A thread's instructions, and its waits."""
        spread, length = self.spread, self.spread.size(exchange.axis)
        elements = spread.elements(exchange.shape)
        guess = np.clip(length / np.minimum(elements, 8), 1, spread.threads)
        along = np.minimum(spread.along.get(exchange.axis, guess), length)
        lanes = np.minimum(spread.lanes.get(exchange.axis, self.target.warp_size), along)
        warps, rounds = along / lanes, np.log2(lanes)
        rows = np.maximum(elements * along / length, 1)
        instructions = rows * (2 * rounds + (warps > 1) * (3 + RATES.across * warps))
        latency = RATES.shuffle * rounds + RATES.barrier * (warps > 1) * (1 + np.log2(warps) / 2)
        scratch = count(exchange.shape, self.space.tiles) * 4 * (warps / length * (warps > 1))
        if exchange.kind == "sort":
            passes = (np.log2(length) ** 2 + np.log2(along) ** 2) / 2  # one across threads costs twice as much
            instructions, latency = 2 * elements * passes, latency * (1 + rounds)
        elif exchange.kind.endswith("scan"):  # each vector of a thread is scanned across the others
            instructions = instructions * np.maximum(length / along / spread.vector, 1) + elements
        if exchange.kind in ("sort", "take_along_axis"):
            scratch = count(exchange.shape, self.space.tiles) * 4
        self._scratch = np.maximum(self._scratch, scratch)
        return instructions, latency

    def _count_resident(self) -> None:
        work, space, target = self.work, self.space, self.target
        rings = kept = staging = panel = 0.0
        for region in work.regions:
            own = 0.0
            for access in region.accesses:
                size = self._bytes(access)
                if region.pipelined:
                    own = own + size * np.where(self._in_ring(access, region), space.stages, access.staged)
                else:
                    kept = kept + size * access.staged
                if access.kind != "load":
                    staging = np.maximum(staging, size := size * self._by_tma(access))
                    run = (self.spread.size(access.run) if access.run else 1) * access.bytes
                    panel = np.maximum(panel, size / run * np.gcd(run, _LINE))  # the least that it can leave in
            rings = np.maximum(rings, own)
        kept = kept + reduce(np.maximum, (each.scratch for each in self.spread.products.values()), 0)
        self.shared_bytes = rings + kept + self._scratch + 4 * sum(self.private.values()) + 256 * self.loader
        room = target.shared_bytes - self.shared_bytes
        self.cramped = staging * np.where(room < panel, 1, 0.3 * np.clip(2 - room / np.maximum(panel, 1), 0, 1))
        registers = np.where(
            self.splits, target.registers // self.threads, np.minimum(self.registers, self.most_registers)
        )
        taken = np.minimum(self.shared_bytes + staging, target.shared_bytes)
        self.allowed = capacity(target).allowed(self.threads, registers, taken)
        resident = np.maximum(reduce(np.minimum, self.allowed.values()), 1)
        self.resident = resident * ((room >= 0) & (self.threads <= limits.THREADS))
        self.spills = np.maximum(
            self.registers / np.maximum(self.most_registers, 1), self._unrolled / _MOST_UNROLLED / 4
        )
        each = self.spread.elements(max(work.shapes, key=lambda shape: np.mean(count(shape, space.tiles))))
        elements = np.log2(np.maximum(each, 1) / (96 if work.dots else 16))
        warps = np.log2(space.warps * target.warp_size / (256 if work.dots else 128))
        habit = np.abs(elements) + np.abs(warps) + np.abs(np.log2(space.stages) - 1) * (not work.dots)
        self.habit = 1 + RATES.habit * habit + RATES.bulk * np.maximum(elements, 0) ** 3 * (not work.dots)
        odd = sum(space.tiles[name] & (space.tiles[name] - 1) > 0 for name in work.free)
        crowded = sum(each.asynchronous & (each.across > 1) for each in self.spread.products.values())
        self.habit = self.habit + RATES.odd * odd + RATES.crowded * (crowded > 0)
        looped = [x for region in work.regions if region.pipelined for x in region.accesses if x.staged]
        depths = [self.spread.size(dot.k) * dot.dtypes[0].bytes for dot in work.dots if dot.k.tiles]
        narrow = sum(each < _LINE for each in (*depths, *map(self.run_bytes, looped))) > 0
        self.habit = self.habit + RATES.narrow * narrow + RATES.unpipelined * (space.stages == 1) * bool(looped)
        loaded = [x for region in work.regions if region.pipelined for x in region.accesses if x.kind == "load"]
        is_wide = sum(self.spread.elements(x.shape) * x.bytes for x in loaded) >= 64 * (1 + work.rereads)
        self.habit = self.habit + RATES.needless * (is_wide & (not work.dots)) * (space.stages > 1)
