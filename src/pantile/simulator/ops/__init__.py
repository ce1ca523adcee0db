"""What each thread-level op does. Importing this package fills `table.MEANINGS`."""

from pantile.simulator.ops import atomics, cluster, copies, instruments, memory, mma, registers, synchronisation

__all__ = ["atomics", "cluster", "copies", "instruments", "memory", "mma", "registers", "synchronisation"]
