"""Loads and stores."""

from __future__ import annotations

import numpy as np

from pantile.ir.core import Op
from pantile.simulator.arrays import EVERY, Array, Rows, packed, spread
from pantile.simulator.errors import SimulationError
from pantile.simulator.ops.table import WHOLE_WARPS, Action, Stages, full_warps, means
from pantile.simulator.races import Access
from pantile.simulator.state import Run, Strand
from pantile.simulator.tensors import Tensor


class Active:
    """The accesses of one op that its mask lets through, flattened by thread and then by position."""

    def __init__(self, op: Op, strand: Strand, addresses: Array, mask: Array | None = None) -> None:
        self.op, self.strand = op, strand
        self.each = addresses.shape[1]
        self.total = strand.count * self.each
        self.rows: Rows = EVERY
        if mask is not None and np.count_nonzero(mask) < mask.size:
            self.rows = np.flatnonzero(spread(mask, strand.count, self.each))
        self.addresses = spread(addresses, strand.count).reshape(-1)[self.rows]
        self.ids = strand.ids.repeat(self.each)[self.rows]

    def __bool__(self) -> bool:
        return len(self.ids) > 0

    @property
    def threads(self) -> Array:
        return self.strand.threads.repeat(self.each)[self.rows]

    @property
    def access(self) -> Access:
        return Access(self.op, self.strand.clocks, self.ids[:, None], self.ids[:, None])

    def data(self, value: Array, size: int) -> Array:
        return packed(value, self.strand.count, size)[self.rows]

    def padded(self, items: Array) -> Array:
        """An item for every access: zeros where it is masked."""
        if self.rows is EVERY:
            return items
        every = np.zeros(self.total, items.dtype)
        every[self.rows] = items
        return every

    def result(self, items: Array) -> Array:
        return self.padded(items).view(self.op.result.dtype.numpy).reshape(self.strand.count, -1)

    def count_conflicts(self, size: int) -> None:
        run, reading = self.strand.block.run, self.op.name.startswith("load")
        if run.conflicts is None and run.costs is None:
            return
        needed, extra = run.target.banks.passes(reading, self._positions, self.threads, self.addresses, size)
        if run.conflicts is not None and extra:
            run.conflicts[self.op.location] += extra
        if run.costs is not None:
            run.costs[self.op.location].needed_passes += needed
            run.costs[self.op.location].passes += needed + extra

    def count_sectors(self, tensor: Tensor, size: int) -> None:
        run = self.strand.block.run
        if run.costs is not None:
            instructions = self.threads // run.warp * self.each + self._positions
            addresses = tensor.address + self.addresses * tensor.itemsize
            run.costs[self.op.location].add_global(instructions, addresses, size)

    @property
    def _positions(self) -> Array:
        """Which of its thread's accesses each one is."""
        return np.asarray(np.arange(self.total)[self.rows] % self.each)


def check_dependency(op: Op, strand: Strand, threads: Array) -> None:
    run = strand.block.run
    if run.launch.dependent and not strand.clocks.all_saw(threads, run.agents.previous, 1):
        message = f"{op.name} touches global memory before pdl_wait, while the last kernel may be running"
        raise SimulationError("dependency", message, op.location)


def locate(tensor: Tensor, active: Active) -> tuple[Array, Array]:
    """Checks global accesses, and gives their places and ranks."""
    op, offsets, width = active.op, active.addresses, active.op.attrs["width"]
    check_dependency(op, active.strand, active.strand.ids if active.rows is EVERY else active.ids)
    located = tensor.locate(op, offsets, width, active.threads)
    size = width * tensor.itemsize
    if tensor.address % size or (width > 1 and np.bitwise_or.reduce(offsets) & width - 1):
        wrong = (tensor.address + offsets * tensor.itemsize) % size != 0
        if wrong.any():
            where = f"thread {active.threads[wrong][0]} touches {tensor.name} at element offset {offsets[wrong][0]}"
            raise SimulationError("alignment", f"{op.name} by {where}, not aligned to {size} bytes", op.location)
    active.count_sectors(tensor, size)
    return located


def read_global(tensor: Tensor, active: Active) -> Array:
    width = active.op.attrs["width"]
    if not active:
        return np.empty(0, f"V{width * tensor.itemsize}")
    places, ranks = locate(tensor, active)
    if tensor.shadow is not None:
        tensor.shadow.read(active.access, tensor.cells(ranks, width), tensor.name)
    items: Array = tensor.runs(width)[places]
    return items


def named_tensor(run: Run, op: Op, data_bytes: int) -> Tensor:
    tensor = run.tensors[op.attrs["tensor"]]
    if data_bytes != tensor.itemsize:
        message = f"{op.name} has elements of {data_bytes} bytes, but {tensor.name} is {tensor.dtype}"
        raise SimulationError("illegal", message, op.location)
    return tensor


@means("load_global")
def _load_global(run: Run, op: Op) -> Action:
    tensor = named_tensor(run, op, op.result.dtype.bytes)

    def load(strand: Strand, base: Array, offsets: Array, mask: Array) -> Array:
        active = Active(op, strand, base + offsets, mask)
        return active.result(read_global(tensor, active))

    return load


@means("prefetch_global")
def _prefetch_global(run: Run, op: Op) -> Action:
    """It moves no data that a thread can see, so only its addresses are checked."""
    tensor = run.tensors[op.attrs["tensor"]]

    def prefetch(strand: Strand, base: Array, offsets: Array, mask: Array) -> None:
        if active := Active(op, strand, base + offsets, mask):
            tensor.locate(op, active.addresses, 1, active.threads)

    return prefetch


@means("store_global")
def _store_global(run: Run, op: Op) -> Action:
    tensor, width = named_tensor(run, op, op.operands[3].dtype.bytes), op.attrs["width"]

    def store(strand: Strand, base: Array, offsets: Array, mask: Array, value: Array) -> None:
        if active := Active(op, strand, base + offsets, mask):
            places, ranks = locate(tensor, active)
            tensor.check_writable(op)
            assert tensor.shadow is not None
            data = active.data(value, width * tensor.itemsize)
            tensor.shadow.write(
                active.access, tensor.cells(ranks, width), tensor.name, tensor.runs(width), places, data
            )
            run.world.changes += 1

    return store


@means("load_shared")
def _load_shared(run: Run, op: Op) -> Action:
    size = op.attrs["width"] * op.result.dtype.bytes

    def load(strand: Strand, addresses: Array, mask: Array) -> Array:
        if not (active := Active(op, strand, addresses, mask)):
            return np.zeros((1, op.result.type.count), op.result.dtype.numpy)
        items = strand.block.shared.load(active.access, active.addresses, size)
        active.count_conflicts(size)
        return active.result(items)

    return load


@means("store_shared")
def _store_shared(run: Run, op: Op) -> Action:
    size = op.attrs["width"] * op.operands[2].dtype.bytes

    def store(strand: Strand, addresses: Array, mask: Array, value: Array) -> None:
        if active := Active(op, strand, addresses, mask):
            strand.block.shared.store(active.access, active.addresses, active.data(value, size))
            active.count_conflicts(size)

    return store


def _matrix_rows(op: Op, strand: Strand, addresses: Array) -> Active:
    """Lanes 8i to 8i + 7 address the rows of matrix i. A row counts as accessed by the lane that addresses it."""
    return Active(op, strand, addresses, (strand.threads % 32 < 8 * op.attrs["matrices"])[:, None])


def _matrix_axes(op: Op) -> tuple[int, ...]:
    """From halfwords by (warp, matrix, row, address, column pair, half) to (warp, lane, address, matrix, half).

    Lane 4g + t holds columns 2t and 2t + 1 of row g. Transposed, it holds rows 2t and 2t + 1 of column g, and the
    axes in memory are (warp, matrix, row pair, half, address, column).
    """
    return (0, 5, 2, 4, 1, 3) if op.attrs.get("transposed") else (0, 2, 4, 3, 1, 5)


def _matrix_shape(op: Op, warps: int) -> tuple[int, ...]:
    matrices, each = op.attrs["matrices"], op.operands[0].type.count
    return (warps, matrices, 4, 2, each, 8) if op.attrs.get("transposed") else (warps, matrices, 8, each, 4, 2)


@means("load_matrix", waits=True)
def _load_matrix(run: Run, op: Op) -> Stages:
    def load(strand: Strand, addresses: Array) -> Array:
        shape, active = _matrix_shape(op, full_warps(op, strand)), _matrix_rows(op, strand, addresses)
        halves = strand.block.shared.load(active.access, active.addresses, 16).view(np.uint16).reshape(shape)
        active.count_conflicts(16)
        held = np.ascontiguousarray(halves.transpose(_matrix_axes(op)))
        return held.reshape(strand.count, -1).view(op.result.dtype.numpy)

    return [WHOLE_WARPS, load]


@means("store_matrix", waits=True)
def _store_matrix(run: Run, op: Op) -> Stages:
    axes = _matrix_axes(op)

    def store(strand: Strand, addresses: Array, value: Array) -> None:
        shape, active = _matrix_shape(op, full_warps(op, strand)), _matrix_rows(op, strand, addresses)
        held = packed(value, strand.count, 2).view(np.uint16).reshape([shape[axis] for axis in axes])
        rows = np.ascontiguousarray(held.transpose(np.argsort(axes))).reshape(-1).view("V16")
        strand.block.shared.store(active.access, active.addresses, rows)
        active.count_conflicts(16)

    return [WHOLE_WARPS, store]
