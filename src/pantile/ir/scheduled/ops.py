"""Ops that passes add between the tile level and the thread level. The language never makes them.

The scheduled IR keeps the tile ops, and says where each tile lies: `Type.layout` for registers, `Type.storage` for
shared memory. Its types hold no extents. A memory op or a `mask` lists in `cut` the axes that have one, and takes those
extents as its last operands.

A producer's ring is a queue between two roles. For each load, both `advance` to its next slot. The producer then runs
`acquire` and `async_copy`, by TMA or by cp.async, and the copy itself commits the slot. The consumers `wait`, read its
`slot_tile`, and `release`.

Any other ring is filled by its consumers, and its slots go by the loop's step. They run `async_copy` and `commit`
some steps ahead. `wait` and then `acquire`, a barrier, publish this step's slot and free the one before.
"""

from __future__ import annotations

from typing import Any

from pantile.ir.core import Op, Type
from pantile.ir.dtypes import int32
from pantile.ir.layout import Layout
from pantile.ir.ops import along, tile
from pantile.ir.ops.elementwise import broadcasts
from pantile.ir.ops.registry import Effect, declare, declare_statement, require
from pantile.ir.program import Buffer
from pantile.ir.scheduled import Mma, Ring, Staging, Storage, Window


def _is_queue(op: Op) -> bool:
    return bool(op.attrs["ring"].has_producer)


def _slot_and_phase(op: Op) -> None:
    require(op, [x.type for x in op.operands] == [Type(int32)] * 2 * _is_queue(op), "a queue's slot and phase")


tile.load.attributes |= {"tap": int | None, "ring": Ring | None, "pieces": int | None}
tile.atomic.attributes |= {"vector": int | None, "window": Window | None, "held": bool | None}
tile.batched_dot.attributes |= {"mma": Mma | None, "seeded": bool | None}
tile.dot.attributes |= {"mma": Mma | None, "emulated": Mma | None, "inner": range | None, "copy_left": bool | None}
tile.dot.attributes |= {"seeded": bool | None}  # its FMAs start from the accumulator, which they otherwise end with
tile.mask.attributes |= {"branches": bool | None}
tile.scan.attributes |= {"scratch": tuple | None}
along.associative_scan.attributes |= {"scratch": tuple | None}
along.associative_reduce.attributes |= {"scratch": tuple | None}
along.take_along_axis.attributes |= {"scratch": Storage | None}
along.scatter_add.attributes |= {"scratch": Storage | None}
along.sort.attributes |= {"indexed": bool | None, "buffer": Buffer | None}


@declare("scheduled", Effect.NESTED | Effect.ORDERED, roles=tuple)
def roles(op: Op) -> None:
    """Runs its blocks side by side, each in the warps of one of `roles`."""
    ends = [0, *(role.first + role.threads for role in op.attrs["roles"])]
    require(op, [role.first for role in op.attrs["roles"]] == ends[:-1], "roles that follow each other from thread 0")


@declare("scheduled", Effect.NESTED | Effect.ORDERED, persistent=bool, group=int, balance=str | None)
def programs(op: Op) -> None:
    """Runs its block for each program of the grid that this block is given, in the order that `Schedule` describes."""
    require(op, not op.operands and not op.results, "no operands and no results")


@declare("scheduled", Effect.NONE, scratch=Storage | None)
def convert_layout(op: Op) -> None:
    """The operand in the result's layout. With `scratch`, the first thread that holds an element sends it that way."""
    require(op, op.result.type == op.operands[0].type, "a result of its operand's shape and dtype")


@declare("scheduled", Effect.NONE, axis=int | None)
def write_shared(op: Op) -> None:
    """The operands, joined along `axis`, in the result's storage."""
    require(op, op.result.type.storage, "a result in shared memory")
    require(op, sum(x.type.count for x in op.operands) == op.result.type.count, "operands that fill its result")


@declare("scheduled", Effect.NONE, start=tuple | None)
def read_shared(op: Op) -> None:
    """In registers, the part of a tile in shared memory that has the result's shape and begins at `start`."""
    (x,), shape = op.operands, op.result.shape
    ends = [at + size for at, size in zip(op.attrs.get("start", [0] * len(shape)), shape, strict=True)]
    require(op, x.type.storage and all(end <= size for end, size in zip(ends, x.shape, strict=True)), "a stored part")


@declare("scheduled", Effect.NONE)
def matrix_view(op: Op) -> None:
    """The same bytes of shared memory as an operand of `dot`: with their rows merged, and perhaps transposed."""
    before, after = op.operands[0].type.storage, op.result.type.storage
    require(op, before and after and before.buffer is after.buffer, "an operand and a result in one buffer")


@declare("scheduled", Effect.NONE, kind=str, axis=int)
def partial_reduce(op: Op) -> None:
    """As `reduce`, within each warp. The result has one element along `axis` for each warp that lies along it."""
    require(op, op.operands[0].shape[op.attrs["axis"]] % op.result.shape[op.attrs["axis"]] == 0, "equal parts")


@declare("scheduled", Effect.NONE, kind=str, axes=tuple)
def thread_reduce(op: Op) -> None:
    """As `reduce` along `axes`, within each thread. One more axis, the last, is of the threads that lie along them."""
    kept = [1 if axis in op.attrs["axes"] else size for axis, size in enumerate(op.operands[0].shape)]
    require(op, list(op.result.shape[:-1]) == kept, "the operand's other axes, and one of threads")


@declare("scheduled", Effect.NONE, axes=tuple)
def thread_broadcast(op: Op) -> None:
    """The reverse of `thread_reduce`: each thread repeats its own elements along `axes`."""
    require(op, len(op.operands[0].shape) == len(op.result.shape) + 1, "the result's axes, and one of threads")


@declare("scheduled", Effect.NONE, factor=float, rounded=bool)
def exponent(op: Op) -> None:
    """`exponent(x, unit, row)`: `(x * unit - row) * factor`, to within 2^-16 or as it is written.

    With `rounded`, it is 0 wherever a large row equals the rounded product.
    """
    require(op, all(broadcasts(x, op.result) for x in op.operands), "shapes that broadcast")


@declare("scheduled", Effect.VARYING)
def hold(op: Op) -> None:
    """Its operand, in a way that hides that from the vendor's compiler, which then shares no work between the two."""
    require(op, op.result.type == op.operands[0].type, "a result like its operand")


@declare("scheduled", Effect.NONE, kind=str)
def predicated(op: Op) -> None:
    """`predicated(x, y, c)`: the elementwise `kind` of x and y, or just x in a thread where all of c is false."""
    require(op, all(broadcasts(x, op.result) for x in op.operands), "shapes that broadcast")


@declare("scheduled", Effect.ORDERED, counts=tuple)
def open_stash(op: Op) -> None:
    """For one chain of `mend_dot`s: whether a thread has written them, and arrays of `counts` in local memory."""
    require(op, not op.operands and len(op.results) == 1 + len(op.attrs["counts"]), "a flag and each array")


@declare("scheduled", Effect.NONE, inner=range, scale=float)
def mend_dot(op: Op) -> None:
    """`mend_dot(a, b, estimate[, acc[, *stash]])`: the `inner` part of a float32 `dot` of two tiles in shared memory.

    It is `estimate * scale`, and only where the estimate is huge or NaN is it computed, by FMAs. With `acc` there may
    be a second result: what the addition rounded away, in the estimate's units. Those would overflow in a sum by
    FMAs, which leaves it in the stash.
    """
    a, b, *sums = op.operands[:4]
    require(op, a.type.storage and b.type.storage and a.shape[1] == b.shape[0], "two matrices in shared memory")
    require(op, 0 < len(op.results) <= len(sums), "one result, or with an accumulator two")
    require(op, all(x.shape == (a.shape[0], b.shape[1]) for x in (*sums, *op.results)), "matching sums")


@declare("scheduled", Effect.ORDERED, ring=Ring)
def advance(op: Op) -> None:
    """The number and the phase of this role's next slot in a producer's ring. It counts on across programs."""
    require(op, _is_queue(op) and not op.attrs["ring"].lead and len(op.results) == 2, "a producer's ring with no lead")


@declare("scheduled", Effect.ORDERED, ring=Ring, fence=bool | None, riding=bool | None)
def acquire(op: Op) -> None:
    """`acquire([slot, phase])`: waits until a slot may be filled. With `fence`, wgmma sees what has landed.

    A role that is `riding` only adds to a slot that another fills by TMA.
    """
    _slot_and_phase(op)


@declare("scheduled", Effect.ORDERED | Effect.READ_GLOBAL, ring=Ring, pieces=int | None, **tile.ACCESS)
def async_copy(op: Op) -> None:
    """`async_copy(*operands of a load, slot[, wanted])`: starts that load, or `pieces` of them, into a slot.

    The consumers' own cp.async takes the step for the slot, and writes zeros unless the copy is `wanted`.
    """
    each = len(op.attrs["index"]) + len(op.attrs["cut"])
    require(op, len(op.operands) == each * op.attrs.get("pieces", 1) + 2 - _is_queue(op), "a load's operands, a slot")


@declare("scheduled", Effect.ORDERED, layout=Layout, **tile.ACCESS)
def prefetch(op: Op) -> None:
    """`prefetch(*operands of a load)`: asks L2 for the start of each run that `layout` gives a thread."""
    require(op, len(op.operands) == len(op.attrs["index"]) + len(op.attrs["cut"]), "a load's operands")


@declare("scheduled", Effect.ORDERED, ring=Ring)
def commit(op: Op) -> None:
    """Ends one step's group of cp.async copies."""
    require(op, not _is_queue(op), "a cp.async ring")


@declare("scheduled", Effect.ORDERED, ring=Ring, pending=int | None, fence=bool | None, ahead=bool | None)
def wait(op: Op) -> None:
    """`wait([slot, phase])`: until a producer's slot is full, or all but `pending` groups of cp.async land.

    With `fence`, wgmma sees what a producer's cp.async has written. With `ahead`, a `wait_ahead` has waited already.
    """
    _slot_and_phase(op)
    require(op, _is_queue(op) != ("pending" in op.attrs), "`pending` for a cp.async ring, and only for one")


@declare("scheduled", Effect.NONE, ring=Ring)
def slot_tile(op: Op) -> None:
    """The tile in a slot."""
    require(op, op.result.type.storage == op.attrs["ring"].storage, "a result in the ring's storage")


@declare("scheduled", Effect.ORDERED, rings=tuple, arrived=bool | None)
def release(op: Op) -> None:
    """Gives back to the producer one slot of each of `rings`. With `arrived`, no read of them is still queued."""
    require(op, len(op.operands) == len(op.attrs["rings"]) > 0, "a slot for each ring")


@declare(
    "scheduled",
    Effect.ORDERED,
    mma=Mma,
    inner=range | None,
    precision=str | None,
    copy_left=bool | None,
    ahead=bool | None,
)
def async_dot(op: Op) -> None:
    """Starts a `dot`. Until `dot_wait` has returned its result, that may only be yielded or accumulated into.

    With `copy_left` it reads a copy of its left operand's registers, so that their next values can be made meanwhile.
    With `ahead` no wait comes before it, to hide the making of its descriptors.
    """
    tile.dot.rule(op)
    require(op, op.attrs["mma"].async_instruction, "an asynchronous instruction")


@declare("scheduled", Effect.ORDERED, pending=int, buffers=tuple, pinned_by=Ring | None)
def dot_wait(op: Op) -> None:
    """Waits for all but the last `pending` dots, which were reading `buffers`, and gives back its operands.

    ptxas lifts a wait to the top of its basic block, above the work that it should follow. With `pinned_by`, a wait
    that never blocks, on that ring's spare mbarrier, starts a new basic block first.
    """
    require(op, [x.type for x in op.operands] == [x.type for x in op.results], "results like its operands")


_STAGED: dict[str, Any] = {"staging": Staging, "buffer": Buffer, "add": bool, "buffers": tuple | None}


@declare("scheduled", Effect.WRITE_GLOBAL, **_STAGED, **tile.ACCESS)
def async_store(op: Op) -> None:
    """A `store`, or with `add` an atomic sum, that TMA makes from `buffer` while the threads go on.

    With mbarriers in `buffers`, it only fills `buffer`, for another role's `issue_store`.
    """
    tile.store.rule(op)


@declare("scheduled", Effect.ORDERED, **_STAGED, index=tuple, cut=tuple)
def issue_store(op: Op) -> None:
    """Waits until an `async_store` has filled `buffer`, has TMA write it, and hands it back. It takes no tile."""
    require(op, len(op.operands) == len(op.attrs["index"]) + len(op.attrs["cut"]), "a start or an extent each")


@declare("scheduled", Effect.WRITE_SHARED, buffer=Buffer, strides=tuple)
def write_partial(op: Op) -> None:
    """Leaves a tile in this block's `buffer`, with these element `strides`, for its cluster to read."""
    require(op, len(op.operands[0].shape) == len(op.attrs["strides"]), "a stride for each axis")


@declare("scheduled", Effect.READ_SHARED, buffer=Buffer, strides=tuple)
def read_partial(op: Op) -> None:
    """`read_partial(rank, *starts)`: part of the tile that that block of the cluster wrote before a `cluster_sync`."""
    require(op, len(op.operands) - 1 == len(op.result.shape) == len(op.attrs["strides"]), "a start for each axis")


@declare("scheduled", Effect.ORDERED, kind=str, buffers=tuple, slots=int)
def cluster_reduce(op: Op) -> None:
    """The `kind` of each element over a cluster's blocks, as a tree. `buffers` are an inbox's slots and mbarriers."""
    require(op, op.result.type == op.operands[0].type and not op.result.dtype.is_narrow, "a 32-bit or 64-bit operand")


@declare("scheduled", Effect.ORDERED, kind=str, layout=Layout)
def open_total(op: Op) -> None:
    """A tile in registers that outlasts the block's programs. It starts as the identity of an atomic's `kind`."""
    require(op, not op.operands and not op.result.shape, "no operands, and a scalar that stands for the tile")


@declare("scheduled", Effect.ORDERED, kind=str, layout=Layout)
def add_to_total(op: Op) -> None:
    """`add_to_total(total, x)`: as an atomic of this `kind` would."""
    require(op, len(op.operands) == 2 and not op.results, "two operands and no result")


@declare("scheduled", Effect.ORDERED)
def read_total(op: Op) -> None:
    """Its present value, in the result's dtype."""
    require(op, len(op.operands) == 1, "a total")


_SYNC = "The cluster's consumers meet: where there are other roles, once only, at the mbarriers in `buffer`"
declare_statement("scheduled", "cluster_sync", _SYNC, buffer=Buffer | None, orders=str)
declare_statement("scheduled", "store_wait", "Waits until every `async_store` has read its buffer")
_WINDOW = {"window": Window, "buffer": Buffer}
declare_statement("scheduled", "window_start", "Fills a window with its operation's identity", (0,), **_WINDOW)
declare_statement(
    "scheduled", "window_flush", "Applies a window to its tensor, with one atomic a cell", (0,), **_WINDOW
)
# Ping-pong, by each warpgroup or only by `group`.
declare_statement("scheduled", "wait_ahead", "Waits until the slot that `advance` gives next is full", ring=Ring)
declare_statement("scheduled", "take_turn", "Waits until the warpgroup before has passed the turn", group=int | None)
declare_statement("scheduled", "pass_turn", "Lets the next warpgroup start its MMAs", group=int | None)
