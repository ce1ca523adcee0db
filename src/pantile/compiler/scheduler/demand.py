"""All that one block of each candidate takes. None of it depends on a call's sizes."""

from __future__ import annotations

from functools import reduce

import numpy as np

from pantile.compiler.scheduler import resources
from pantile.compiler.scheduler.habits import habit
from pantile.compiler.scheduler.rates import RATES
from pantile.compiler.scheduler.sizes import Numbers
from pantile.compiler.scheduler.space import Space
from pantile.compiler.scheduler.spread import Spread
from pantile.compiler.scheduler.steps import Steps
from pantile.compiler.scheduler.transfers import Transfers
from pantile.compiler.scheduler.work import Work
from pantile.ir import limits
from pantile.ir.schedule import Schedule
from pantile.ir.scheduled import WARPGROUP
from pantile.targets import Target
from pantile.targets.occupancy import capacity

_MOST_UNROLLED = 10_400  # instructions of one step, past which a compile takes too long


class Demand:
    """Arrays with an entry for each candidate.

    Attributes:
        sides: The tile along each axis of the grid.
        moved: The cycles that each of the work's accesses takes of the path to L2.
        code: A thread's instructions, each counted once.
        pressure: The share that it needs of the registers that it may have. Past 1 it should spill.
        cramped: The bytes of its results, as far as they lack room to leave by TMA.
        allowed: The blocks that each resource of a multiprocessor has room for.
        resident: The least of those. It is 0 for a candidate that cannot be compiled.
    """

    def __init__(self, work: Work, space: Space, given: Schedule, may_overlap: bool, target: Target) -> None:
        self.work, self.space, self.target, self.private = work, space, target, given.privatize
        self.sides = [space.tiles[name] if name else axis.tile for name, axis in zip(work.grid_tiles, work.probe.grid)]
        spread = Spread(work, space, target)
        self.transfers = transfers = Transfers(work, spread, given)
        self.loader, self.moved = transfers.loader, [transfers.cycles(access) for access in work.accesses]
        self.habit = habit(work, spread, transfers)

        threads, warpgroups = resources.threads(work, spread, self.loader), spread.threads // WARPGROUP
        registers, ample = resources.registers(work, spread, transfers)
        carried = resources.overlapping_registers(work, spread)
        needed, staging, panel = resources.buffers(work, spread, transfers)

        def allowed(shared_bytes: Numbers, more: Numbers) -> dict[str, Numbers]:
            own = np.minimum(registers + ample + more, threads.most_registers)
            launched = np.where(threads.giving, target.registers // threads.total, own)
            taken = np.minimum(shared_bytes + staging, target.shared_bytes)
            return capacity(target).allowed(threads.total, launched, taken)

        possible = transfers.asynchronous & self.loader
        wanted: Numbers = given.overlap
        if wanted is None and (wanted := may_overlap and not space.emulate):  # another block overlaps more
            wanted = _least(allowed(needed, carried)) >= _least(allowed(needed, -ample))
        self.overlap = possible & wanted & (registers + carried <= RATES.doubtful * threads.most_registers)
        chained = any(dot.chained for region in work.regions if region.loops for dot in region.dots)
        helps = (chained and not space.emulate) & (self.overlap | (warpgroups == 2))  # more fill each other's gaps
        self.turns = possible & (warpgroups > 1) & (helps if given.turns is None else given.turns)

        steps = Steps(work, spread, transfers, self.overlap, self.turns)
        self.steps, self.code = steps.of, sum(steps.lengths)
        is_used = any(dot.used for region in work.regions if region.loops for dot in region.dots)
        most = threads.most_registers * (np.where(self.overlap | (is_used and not chained), RATES.doubtful, 1))
        unrolled = reduce(np.maximum, steps.lengths) / _MOST_UNROLLED
        self.pressure = np.maximum((registers + carried * self.overlap) / np.maximum(most, 1), unrolled)

        windows = sum(4 * cells * np.logical_not(transfers.held[name]) for name, cells in self.private.items())
        self.shared_bytes = needed + steps.scratch + windows
        room = target.shared_bytes - self.shared_bytes
        self.cramped = staging * np.where(room < panel, 1, 0.3 * np.clip(2 - room / np.maximum(panel, 1), 0, 1))
        self.allowed = allowed(self.shared_bytes, carried * self.overlap)
        self.resident = _least(self.allowed) * ((room >= 0) & (threads.total <= limits.THREADS))


def _least(allowed: dict[str, Numbers]) -> Numbers:
    return np.maximum(reduce(np.minimum, allowed.values()), 1)
