"""What each thread-level op does. Importing this package fills `MEANINGS`."""

from pantile.simulator.ops import (
    atomics,
    checking,
    copies,
    cycles,
    memory,
    mma,
    printing,
    registers,
    synchronisation,
)
from pantile.simulator.ops.table import MEANINGS, WAITING, Gate

__all__ = [
    "MEANINGS",
    "WAITING",
    "Gate",
    "atomics",
    "checking",
    "copies",
    "cycles",
    "memory",
    "mma",
    "printing",
    "registers",
    "synchronisation",
]
