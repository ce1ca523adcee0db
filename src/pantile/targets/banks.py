"""The banks of shared memory, and what it costs when lanes meet in one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

BANK_BYTES = 4


@dataclass(frozen=True)
class Banks:
    """Shared memory has `count` banks, and a pass serves as many neighbouring lanes as could fill them.

    Where 16-byte reads take their lanes in another order, `wide_reads` gives the pass of each four lanes in 32.
    """

    count: int = 32
    wide_reads: tuple[int, ...] = ()

    def passes(
        self, reading: bool, instructions: NDArray[Any], threads: NDArray[Any], addresses: NDArray[Any], size: int
    ) -> tuple[int, int]:
        """Those that are needed, and those that conflicts add. No chip is known to write more than 32 banks at once."""
        size = max(size, BANK_BYTES)
        lanes = BANK_BYTES * (self.count if reading else min(self.count, 32)) // size
        turn = threads // lanes
        if reading and size == 16 and self.wide_reads:
            turn = threads // 32 * 8 + np.array(self.wide_reads)[threads % 32 // 4]
        passes = np.unique(instructions.astype(np.int64) << 16 | turn, return_inverse=True)[1]
        words = np.unique(passes << 32 | addresses // size)
        loads = np.bincount((words >> 32) * lanes + words % lanes, minlength=(int(passes.max()) + 1) * lanes)
        return len(loads) // lanes, int((loads.reshape(-1, lanes).max(1) - 1).sum())
