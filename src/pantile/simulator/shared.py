"""The shared memory of a block."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pantile.ir.core import Op
from pantile.ir.program import Buffer
from pantile.simulator.arrays import Array
from pantile.simulator.errors import SimulationError
from pantile.simulator.races import Access, Shadow

BASE = 1024
"""The address of a block's first byte."""


def cell_bytes(ops: Sequence[Op]) -> int:
    """The program's narrowest write. Every write then covers whole cells, so tracking by cells is exact."""
    stores = [op for op in ops if op.name in ("store_shared", "atomic_shared")]
    sent = [op.operands[3].dtype.bytes for op in ops if op.name == "store_async"]
    return min([*sent, *(op.attrs["width"] * op.operands[2].dtype.bytes for op in stores)], default=16)


class SharedMemory:
    """Accesses are flat arrays of addresses, each of `size` bytes; their data are opaque items of that size."""

    def __init__(self, size: int, cell: int, block_threads: int) -> None:
        self.bytes = np.zeros(-(-(BASE + size) // 16) * 16, np.uint8)
        self.shadow = Shadow(len(self.bytes) // cell, private=True)
        self._cell = cell
        self._block_threads = block_threads
        self._holder = np.zeros(len(self.bytes) // cell, np.int16)  # the buffer that each cell was written as
        self._tags: dict[Buffer, int] = {}
        self._mbarriers: dict[int, Op] = {}

    def items(self, size: int) -> Array:
        return self.bytes.view(f"V{size}")

    def reserve(self, op: Op, address: int) -> None:
        """Sets eight bytes aside for an mbarrier."""
        if address % 8:
            raise SimulationError("alignment", f"an mbarrier needs 8-byte alignment, got {address}", op.location)
        if not BASE <= address <= len(self.bytes) - 8:
            raise SimulationError("bounds", f"the mbarrier at {address} is outside shared memory", op.location)
        self._mbarriers[address] = op
        self._holder[address // self._cell : (address + 7) // self._cell + 1] = -1

    def cells(self, access: Access, addresses: Array, size: int, buffers: Sequence[Buffer]) -> Array:
        """Checks that the accesses are aligned and within the buffers, and gives a row of cells for each."""
        if np.bitwise_or.reduce(addresses) & size - 1:
            where = self._first(access, addresses, addresses % size != 0)
            raise SimulationError("alignment", f"{where}, which is not a multiple of {size}", access.op.location)
        low, high = int(addresses.min()) - BASE, int(addresses.max()) - BASE + size
        if not any(buffer.offset <= low and high <= buffer.offset + buffer.size for buffer in buffers):
            outside = np.ones(len(addresses), bool)
            for buffer in buffers:
                start = BASE + buffer.offset
                outside &= (addresses < start) | (addresses > start + buffer.size - size)
            if outside.any():
                ranges = " and ".join(f"{b.name} ({b.size} bytes from {BASE + b.offset})" for b in buffers)
                where = self._first(access, addresses, outside)
                raise SimulationError("bounds", f"{where}, outside {ranges}", access.op.location)
        first = (addresses // self._cell).astype(np.intp, copy=False)[:, None]
        return first if size <= self._cell else first + np.arange(size // self._cell)

    def check_read(self, access: Access, cells: Array, buffers: Sequence[Buffer], asynchronous: bool = False) -> None:
        name = " or ".join(buffer.name for buffer in buffers)
        self.shadow.read(access, cells, name, asynchronous)
        self._check_written(access, cells, buffers, name)

    def load(self, access: Access, addresses: Array, size: int, asynchronous: bool = False) -> Array:
        buffers = [access.op.attrs["buffer"]]
        self.check_read(access, self.cells(access, addresses, size, buffers), buffers, asynchronous)
        return self.items(size).take(addresses // size)

    def store(self, access: Access, addresses: Array, data: Array) -> None:
        buffer, size = access.op.attrs["buffer"], data.itemsize
        cells = self.cells(access, addresses, size, [buffer])
        if self._mbarriers and self._holder[cells].min() < 0:
            hit = int(cells[self._holder[cells] < 0][0]) * self._cell
            init = self._mbarriers[min(self._mbarriers, key=lambda address: abs(address - hit))]
            raise SimulationError(
                "illegal", f"{access.op.name} overwrites an mbarrier", access.op.location, init.location
            )
        self.shadow.write(access, cells, buffer.name, self.items(size), addresses // size, data)
        self._holder[cells] = self._tag(buffer)

    def check_update(self, access: Access, addresses: Array, size: int) -> None:
        buffer = access.op.attrs["buffer"]
        cells = self.cells(access, addresses, size, [buffer])
        self.shadow.update(access, cells, buffer.name)
        self._check_written(access, cells, [buffer], buffer.name)

    def _tag(self, buffer: Buffer) -> int:
        return self._tags.setdefault(buffer, len(self._tags) + 1)

    def _check_written(self, access: Access, cells: Array, buffers: Sequence[Buffer], name: str) -> None:
        holders = self._holder[cells]
        stale = holders != self._tag(buffers[0])
        for buffer in buffers[1:]:
            stale &= holders != self._tag(buffer)
        if stale.any():
            cell = cells[stale][0]
            where = self._first(access, cells * self._cell, stale)
            writer = access.clocks.agents.history[self.shadow.time[cell]]
            why = f"was last written as {writer.attrs['buffer'].name}" if writer.attrs else "has not been written"
            raise SimulationError("unwritten", f"{where} in {name}, which {why}", access.op.location, writer.location)

    def _first(self, access: Access, addresses: Array, wrong: Array) -> str:
        row = int(wrong.reshape(len(wrong), -1).any(1).argmax())
        thread = access.threads.item(row % len(access.threads))
        who = f" by thread {thread % self._block_threads}" if thread < access.clocks.agents.threads else ""
        return f"{access.op.name}{who} touches shared address {addresses[wrong][0]}"
