"""What each thread-level op does. Importing this package fills `table.MEANINGS`."""

from pantile.simulator.ops import atomics, checking, copies, cycles, memory, mma, printing, registers, synchronisation

__all__ = ["atomics", "checking", "copies", "cycles", "memory", "mma", "printing", "registers", "synchronisation"]
