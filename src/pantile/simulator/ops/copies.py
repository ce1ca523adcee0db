"""cp.async and TMA.

A copy's bytes move when it is issued, but they count as in flight until something waits for them, and touching
them before then is a race. So every moment at which the copy could really have landed is checked at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from pantile.ir.core import Op
from pantile.ir.ops.elementwise import round_tf32
from pantile.simulator.arrays import Array, distinct
from pantile.simulator.boxes import EncodedMap
from pantile.simulator.clocks import Clock, Role, join
from pantile.simulator.errors import SimulationError
from pantile.simulator.ops.memory import Active, check_dependency, read_global
from pantile.simulator.ops.synchronisation import mbarrier, peer
from pantile.simulator.ops.table import Action, means
from pantile.simulator.races import Access
from pantile.simulator.state import Run, Strand


@means("copy_async")
def _copy_async(run: Run, op: Op) -> Action:
    tensor = run.tensors[op.attrs["tensor"]]
    size = op.attrs["width"] * tensor.itemsize
    if size not in (4, 8, 16):
        raise SimulationError("illegal", f"copy_async moves 4, 8 or 16 bytes, not {size}", op.location)

    def copy(strand: Strand, base: Array, offsets: Array, mask: Array, addresses: Array) -> None:
        source, target = Active(op, strand, base + offsets, mask), Active(op, strand, addresses)
        access = target.access
        access.agents = run.agents.of(Role.COPY, access.threads)
        strand.block.shared.store(access, target.addresses, source.padded(read_global(tensor, source)))
        strand.block.owed[run.agents.of(Role.COPY, strand.ids)] = run.agents.now
        target.count_conflicts(size)

    return copy


@means("copy_arrive")
def _copy_arrive(run: Run, op: Op) -> Action:
    """Whoever waits for the mbarrier sees the copies. The thread that made them has not waited, and does not."""

    def arrive(strand: Strand, addresses: Array) -> None:
        def release(ids: Array) -> Clock:
            return join(strand.clocks.release(ids), strand.clocks.only(run.agents.of(Role.COPY, ids), run.agents.now))

        for address, rows in distinct(addresses):
            mbarrier(op, strand.block, address, strand.ids[rows]).arrive(op, strand.ids[rows], release)

    return arrive


@means("copy_commit", "tma_commit")
def _commit(run: Run, op: Op) -> Action:
    role, wait = (Role.COPY, "copy_wait") if op.name == "copy_commit" else (Role.STORE, "tma_wait")
    depth = 1 + max((each.attrs["pending"] for each in run.ops if each.name == wait), default=0)

    def commit(strand: Strand) -> None:
        if role not in strand.block.commits:
            strand.block.commits[role] = np.zeros((run.launch.threads, depth), np.int32)
        commits = strand.block.commits[role]
        commits[strand.rows, 1:] = commits[strand.rows, :-1]
        commits[strand.rows, 0] = run.agents.now

    return commit


@means("copy_wait", "tma_wait")
def _wait(run: Run, op: Op) -> Action:
    role = Role.COPY if op.name == "copy_wait" else Role.STORE

    def wait(strand: Strand) -> None:
        if role in strand.block.commits:
            finished = strand.clocks.own[role]
            committed = strand.block.commits[role][strand.rows, op.attrs["pending"]]
            finished[strand.ids] = np.maximum(finished[strand.ids], committed)

    return wait


def _encode(run: Run, op: Op) -> EncodedMap:
    description = run.launch.tensor_maps[op.attrs["map"]]
    return EncodedMap(op, description, run.tensors[description.tensor])


def _each_thread(op: Op, strand: Strand, operands: tuple[Array, ...]) -> Iterator[tuple[Array, Array, list[int]]]:
    """Each thread's number in the block and in the cluster, and its operands."""
    check_dependency(op, strand, strand.ids)
    for row in range(strand.count):
        yield strand.threads[row : row + 1], strand.ids[row : row + 1], [x.item(row % len(x)) for x in operands]


@means("tma_load")
def _tma_load(run: Run, op: Op) -> Action:
    encoded = _encode(run, op)
    tensor, itemsize, multicast = encoded.tensor, encoded.tensor.itemsize, op.attrs.get("multicast", 0)
    ranks = [rank for rank in range(16) if multicast >> rank & 1]

    def load(strand: Strand, *operands: Array) -> None:
        for thread, me, (address, signal, *start) in _each_thread(op, strand, operands):
            chunks, box = encoded.chunks(address), encoded.cut(start, thread)
            data = np.zeros((encoded.row_count, encoded.box[0] * itemsize), np.uint8)
            if box is not None:
                found = tensor.runs(box.width)[box.places].view(np.uint8).reshape(len(box.rows), -1)
                found = round_tf32(found.view(np.float32)).view(np.uint8) if encoded.tf32 else found
                data[box.rows, box.first * itemsize : (box.first + box.width) * itemsize] = found
            for rank in ranks or [strand.block.rank]:
                block = peer(op, strand.block, rank)
                barrier = mbarrier(op, block, signal, me)
                access = Access(op, strand.clocks, me[:, None], np.array([[barrier.agent]]))
                if box is not None and tensor.shadow is not None:
                    tensor.shadow.read(access, tensor.cells(box.ranks, box.width), tensor.name)
                block.shared.store(access, chunks, data.reshape(-1).view("V16"))
                block.owed[barrier.agent] = run.agents.now
                barrier.loads.append(op)
                run.late.append(partial(barrier.land, op, encoded.bytes))

    return load


@means("tma_skip")
def _tma_skip(run: Run, op: Op) -> Action:
    """Bytes of all ones are NaN in most floating types, so a result that depends on them shows it."""

    def skip(strand: Strand, *operands: Array) -> None:
        for _, me, (address, signal, size) in _each_thread(op, strand, operands):
            barrier = mbarrier(op, strand.block, signal, me)
            access = Access(op, strand.clocks, me[:, None], np.array([[barrier.agent]]))
            junk = np.full(size, 0xFF, np.uint8).view("V16")
            ends = address + op.attrs["long"] * np.arange(1, op.attrs["runs"] + 1)
            chunks = ends[:, None] + np.arange(-size // len(ends), 0, 16)
            strand.block.shared.store(access, chunks.reshape(-1), junk)
            barrier.loads.append(op)
            barrier.land(op, size)

    return skip


@means("tma_store")
def _tma_store(run: Run, op: Op) -> Action:
    encoded = _encode(run, op)
    tensor, itemsize, dtype = encoded.tensor, encoded.tensor.itemsize, encoded.tensor.dtype
    if op.attrs.get("add") and dtype.name not in ("float16", "bfloat16", "float32", "int32", "uint32", "uint64"):
        raise SimulationError("illegal", f"TMA cannot add {dtype}", op.location)

    def store(strand: Strand, *operands: Array) -> None:
        tensor.check_writable(op)
        for thread, me, (address, *start) in _each_thread(op, strand, operands):
            if min(start) < 0:
                raise SimulationError(
                    "bounds", f"tma_store cannot start at a negative coordinate: {start}", op.location
                )
            chunks, box = encoded.chunks(address), encoded.cut(start, thread)
            shared, agent = strand.block.shared, run.agents.of(Role.STORE, me)
            reader = Access(op, strand.clocks, me[:, None], agent[:, None])
            shared.cells(reader, chunks, 16, [op.attrs["buffer"]])
            strand.block.owed[agent] = run.agents.tick(op)
            if box is None:
                continue
            size = box.width * itemsize
            kept = chunks.reshape(encoded.row_count, -1)[box.rows, : -(-size // 16)]
            rows = shared.load(reader, kept.reshape(-1), 16, asynchronous=True).view(np.uint8).reshape(len(kept), -1)
            data = np.ascontiguousarray(rows[:, :size]).reshape(-1).view(f"V{size}")
            writer = Access(op, strand.clocks, me[:, None], np.array([[run.agents.unseen]]))
            memory, cells = tensor.runs(box.width), tensor.cells(box.ranks, box.width)
            assert tensor.shadow is not None
            if op.attrs.get("add"):
                tensor.shadow.update(writer, cells, tensor.name)
                memory[box.places] = (memory[box.places].view(dtype.numpy) + data.view(dtype.numpy)).view(data.dtype)
            else:
                tensor.shadow.write(writer, cells, tensor.name, memory, box.places, data)

    return store
