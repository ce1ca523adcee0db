"""The protocols of rings.

Each slot of a producer's ring has two mbarriers. `full` completes when the slot's bytes have landed, and `empty` when
every reader, in every block that receives the copy, has released it. A ring with a lead goes by the lead's.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pantile.compiler.lower import shared
from pantile.compiler.lower.memory import Access
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.shared import Home
from pantile.compiler.lower.threads import Threads
from pantile.ir.core import Block, Op, Value
from pantile.ir.dtypes import int32
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import RAGGED, TensorMap
from pantile.ir.scheduled import WARPGROUP, Boxes, Ring, Vectors


def filled(region: Block) -> list[Ring]:
    """The rings that a role fills for another."""
    rings = (op.attrs["ring"] for op in region.walk() if op.name == "async_copy")
    return [ring for ring in rings if ring.has_producer]


def drain(b: Threads, region: Block) -> None:
    """A producer's threads outlive their cp.async copies."""
    if any(isinstance(ring.copy, Vectors) for ring in filled(region)):
        b.op("copy_commit")
        b.op("copy_wait", pending=0)


def _readers(b: Threads, ring: Ring) -> int:
    """How many threads release a slot as one."""
    return b.target.warp_size if ring.read_by_threads or ring.may_go_unread or ring.last_rider else WARPGROUP


def _mbarrier(b: Threads, ring: Ring, slot: Value | int, empty: bool) -> Value:
    return b.add(b.address(ring.mbarriers), b.mul(slot, 8), 8 * ring.stages * empty)


def _slot_address(b: Threads, ring: Ring, slot: Value) -> Value:
    if not ring.has_producer:
        slot = b.cast(b.mod(slot, ring.stages), int32)
    return b.add(b.address(ring.storage.buffer), b.mul(slot, ring.tile.slot_bytes))


def initialise(b: Threads, ring: Ring) -> None:
    if isinstance(ring.copy, Boxes):
        for tensor_map in filter(None, (ring.copy.map, ring.copy.last)):
            b.op("tma_prefetch", map=b.map_number(tensor_map))
    if not ring.lead:
        copies = (each.copy for each in (ring, ring.last_rider) if each)
        fillers = sum(copy.producers if isinstance(copy, Vectors) else 1 for copy in copies)
        arrivals = fillers * (1 + ring.followed_gathers), ring.consumers // _readers(b, ring) * ring.sharers
        for slot, empty in itertools.product(range(ring.stages), (False, True)):
            b.op("mbarrier_init", [_mbarrier(b, ring, slot, empty)], count=arrivals[empty], buffer=ring.mbarriers)
        b.op("mbarrier_init", [_mbarrier(b, ring, ring.stages, True)], count=1, buffer=ring.mbarriers)


def pass_through(b: Threads, ring: Ring) -> None:
    """A wait that never blocks. A slot's own mbarrier cannot serve: it may be filled again before a warp looks."""
    b.op("mbarrier_wait", [_mbarrier(b, ring, ring.stages, True), b.constant(1)], buffer=ring.mbarriers)


@rule("advance")
def _advance(s: Scope, op: Op) -> list[Value]:
    b, cursor = s.b, s.cursors[op.attrs["ring"]]
    if op.attrs["ring"].kept:
        return [b.constant(0), b.constant(0)]
    slot, phase = map(b.read, cursor)
    wraps = b.apply("eq", slot, op.attrs["ring"].stages - 1)
    b.op("write", [cursor[0], b.apply("where", wraps, b.constant(0), b.add(slot, 1))])
    b.op("write", [cursor[1], b.apply("xor", phase, b.cast(wraps, int32))])
    return [slot, phase]


def _is_filling(s: Scope, ring: Ring) -> Value:
    """Whether this thread issues a ring's TMA copies. The phase of one that is kept says that it has been filled."""
    leader = s.leader or s.b.constant(True)
    return s.b.all(leader, s.b.apply("eq", s.b.read(s.cursors[ring][1]), 0)) if ring.kept else leader


@rule("acquire")
def _acquire(s: Scope, op: Op, slot: Value | None = None, phase: Value | None = None) -> None:
    b, ring = s.b, op.attrs["ring"]
    if slot and phase and s.leader:
        by_tma, full = isinstance(ring.copy, Boxes) and not op.attrs.get("riding"), _mbarrier(b, ring, slot, False)
        with b.when(_is_filling(s, ring) if by_tma else b.constant(True)):
            b.op("mbarrier_wait", [_mbarrier(b, ring, slot, True), b.apply("xor", phase, 1)], buffer=ring.mbarriers)
            if by_tma:
                b.op("mbarrier_expect", [full], bytes=ring.tile.bytes + ring.followed_bytes, buffer=ring.mbarriers)
        return
    if op.attrs.get("fence"):
        b.op("proxy_fence")
    b.barrier()


@rule("async_copy")
def _async_copy(s: Scope, op: Op, *operands: Value) -> None:
    b, ring, cut = s.b, op.attrs["ring"], op.attrs["cut"]
    each = len(op.attrs["index"]) + len(cut)
    pieces = [operands[i * each : (i + 1) * each] for i in range(op.attrs.get("pieces", 1))]
    extents = [dict(zip(cut, piece[each - len(cut) :], strict=True)) for piece in pieces]
    if isinstance(ring.copy, Boxes):
        with b.when(_is_filling(s, ring)):
            _tma_load(b, op, operands[-1], list(zip(pieces, extents, strict=True)))
        if ring.kept:
            b.op("write", [s.cursors[ring][1], b.constant(1)])
        return
    slot, wanted = (operands[-1], None) if ring.has_producer else operands[-2:]
    layout, width = ring.copy.layout, ring.copy.width
    access = Access(b, op, layout, s.onto(op.operands[: each - len(cut)], layout), extents[0])
    order, place = access.place(width, wanted)
    home = Home(ring.tile, ring.storage.buffer, _slot_address(b, ring, slot))
    targets = shared.addresses(b, home, layout, order[::width])
    with b.when(b.owns(layout)):
        b.op("copy_async", [*place, targets], tensor=op.attrs["tensor"], buffer=home.buffer, width=width)
    lead = ring.lead or ring
    if ring.has_producer and ring is (lead.last_rider or ring):
        b.op("copy_arrive", [_mbarrier(b, lead, slot, False)], buffer=lead.mbarriers)


def _tma_load(b: Threads, op: Op, slot: Value, pieces: Sequence[tuple[Sequence[Value], dict[int, Value]]]) -> None:
    """Each piece has its starts and its extents, and lies below the one before."""
    ring = op.attrs["ring"]
    tile, boxes, full = ring.tile, ring.copy, _mbarrier(b, ring.lead or ring, slot, False)
    rank, step = b.mod(b.special("block_id"), boxes.ranks), boxes.rank_step or (0,) * len(tile.shape)
    first, buffer = _slot_address(b, ring, slot), ring.storage.buffer
    address, multicast = b.add(first, b.mul(rank, int(tile.linear(np.array(step))))), (1 << boxes.ranks) - 1
    attrs = {"buffer": buffer, "multicast": multicast if boxes.ranks > 1 else 0, "cache": op.attrs.get("cache")}

    def each_box() -> Iterator[tuple[list[Value], list[Value]]]:
        """Its place in the tile, and the operands of its copy."""
        for (number, (starts, extents)), origin in itertools.product(enumerate(pieces), boxes.origins):
            corner = (origin[0] + number * tile.shape[0] // len(pieces), *origin[1:])
            within = [b.add(b.mul(rank, move), start) for move, start in zip(step, origin, strict=True)]
            place = coordinates(b, op, boxes.map, starts, extents, within)
            yield within, [b.add(address, int(tile.linear(np.array(corner)))), full, *place]

    def whole() -> None:
        for _, operands in each_box():
            b.op("tma_load", operands, map=b.map_number(boxes.map), **attrs)

    if (axis := boxes.edge) is None:
        whole()
        return
    live, side = b.cast(pieces[0][1][axis], int32), boxes.map.box[axis != tile.inner]
    covered = live if boxes.last else b.mul(b.div(b.add(live, side - 1), side), side)

    def at_edge() -> None:
        """Each block of a cluster counts off for itself the bytes that none of them brings."""
        for within, operands in each_box():
            rest = b.sub(covered, within[axis])
            if side < tile.shape[axis]:
                with b.when(b.apply("ge", rest, side)):
                    b.op("tma_load", operands, map=b.map_number(boxes.map), **attrs)
            if boxes.last:
                with b.when(b.all(b.apply("gt", rest, 0), b.apply("lt", rest, side))):
                    b.op("tma_load", operands, map=b.map_number(boxes.last), **attrs)
        skipped = b.mul(b.sub(tile.shape[axis], covered), tile.bytes // tile.shape[axis])
        runs = 1 if axis == tile.inner else tile.columns // tile.panel
        b.op("tma_skip", [first, full, skipped], buffer=buffer, runs=runs, long=tile.bytes // runs)

    b.branch(b.apply("ge", covered, tile.shape[axis]), whole, at_edge)


def coordinates(
    b: Threads,
    op: Op,
    tensor_map: TensorMap,
    starts: Sequence[Value],
    extents: dict[int, Value],
    within: Sequence[Value],
) -> list[Value]:
    """TMA's coordinates of the box that lies `within` a memory op's tile."""
    found, extra = [], []
    for position, dim in enumerate(tensor_map.axes):
        axis, start = op.attrs["index"][dim].axis, b.cast(starts[dim], int32)
        if position == tensor_map.ragged:
            extra = [b.add(start, extents[axis]), b.constant(RAGGED)]
            start = b.sub(RAGGED, extents[axis])
        found.append(start if axis is None else b.add(start, b.mul(within[axis], op.attrs["index"][dim].step)))
    return found + extra


@rule("commit")
def _commit(s: Scope, op: Op) -> None:
    s.b.op("copy_commit")


@rule("wait")
def _wait(s: Scope, op: Op, slot: Value | None = None, phase: Value | None = None) -> None:
    ring = op.attrs["ring"]
    if op.attrs.get("ahead"):
        return
    if slot and phase:
        s.b.op("mbarrier_wait", [_mbarrier(s.b, ring, slot, False), phase], buffer=ring.mbarriers)
        if op.attrs.get("fence"):
            s.b.op("proxy_fence")
    else:
        s.b.op("copy_wait", pending=op.attrs["pending"])


@rule("wait_ahead")
def _wait_ahead(s: Scope, op: Op) -> None:
    b, ring = s.b, op.attrs["ring"]
    slot, phase = map(b.read, s.cursors[ring])
    b.op("mbarrier_wait", [_mbarrier(b, ring, slot, False), phase], buffer=ring.mbarriers)


@rule("slot_tile")
def _slot_tile(s: Scope, op: Op, slot: Value) -> Value:
    return _slot_address(s.b, op.attrs["ring"], slot)


def _is_fenced(b: Threads) -> bool:
    """Whether a proxy fence has come since this thread last read shared memory itself."""
    for op in reversed(b.block.ops):
        effects = (OPS[each.name].effects for each in Block(ops=[op]).walk())
        if op.name == "proxy_fence" or any(Effect.READ_SHARED in x and Effect.ASYNC not in x for x in effects):
            return op.name == "proxy_fence"
    return False


@rule("release")
def _release(s: Scope, op: Op, *slots: Value) -> None:
    b = s.b
    if any(ring.read_by_threads for ring in op.attrs["rings"]) and not (op.attrs.get("arrived") or _is_fenced(b)):
        b.op("proxy_fence")  # or TMA can overwrite a slot while this thread's reads are still queued
    if any(_readers(b, ring) < WARPGROUP for ring in op.attrs["rings"]):
        b.op("warp_barrier")
    for ring, slot in zip(op.attrs["rings"], slots, strict=True):
        member, empty, ranks = b.mod(b.thread, _readers(b, ring)), _mbarrier(b, ring, slot, True), ring.sharers
        with b.when(b.constant(False) if ring.kept else b.apply("lt", member, ranks)):
            b.op("mbarrier_arrive", [empty, member] if ranks > 1 else [empty], buffer=ring.mbarriers)
