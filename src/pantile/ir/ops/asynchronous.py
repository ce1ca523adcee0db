"""Thread-level ops that only some targets have: cp.async, TMA, mbarriers, wgmma and PDL.

They follow the PTX instructions that their descriptions name. Addresses and masks are as in `ops.thread`.
"""

from __future__ import annotations

from functools import partial

from pantile.ir.core import Op
from pantile.ir.dtypes import uint64
from pantile.ir.ops.registry import Effect, declare, declare_statement, require, require_scalars
from pantile.ir.ops.thread import check_access
from pantile.ir.program import Buffer, TensorMap

_statement = partial(declare_statement, "thread")
_statement("copy_commit", "`cp.async.commit_group`")
_statement("copy_wait", "`cp.async.wait_group`: all but the last `pending` of this thread's groups end", pending=int)
_statement("copy_arrive", "`cp.async.mbarrier.arrive.noinc`: arrives once its copies have landed", [1], buffer=Buffer)
_statement("tma_commit", "`cp.async.bulk.commit_group`")
_statement("tma_wait", "`cp.async.bulk.wait_group.read`: likewise, they have read their shared memory", pending=int)
_statement("tma_prefetch", "`prefetch.tensormap` of `map`", map=int)
_statement("proxy_fence", "`fence.proxy.async.shared::cta`: TMA and wgmma see this thread's shared writes")
_statement("mbarrier_init", "`mbarrier.init` at the address, for `count` arrivals", [1], buffer=Buffer, count=int)
_statement("mbarrier_init_fence", "`fence.mbarrier_init.release.cluster`")
_statement("mbarrier_arrive", "`(address[, rank])`: each thread arrives, here or in that block", [1, 2], buffer=Buffer)
_statement("mbarrier_expect", "`mbarrier.arrive.expect_tx` at the address, for `bytes`", [1], buffer=Buffer, bytes=int)
# The bytes are the equal ends of `runs` runs of memory, each so `long`, from the address on. They may hold anything.
_SKIP = "`(address, mbarrier, bytes)`: `mbarrier.complete_tx` for bytes that no copy brings"
_statement("tma_skip", _SKIP, [3], buffer=Buffer, runs=int, long=int)
_statement("mbarrier_wait", "`(address, parity)`: spins on `mbarrier.try_wait.parity`", [2], buffer=Buffer)
# A cluster's barrier or arrival releases what `orders` says: by default "all" of a thread's accesses; those to its
# block's "shared" memory; its "reads", which lets a peer exit; or "nothing" but what `mbarrier_init_fence` covers.
_BARRIER = "`barrier.cluster.arrive` and `.wait`, not `.aligned`, by every thread of the cluster"
_statement("cluster_barrier", _BARRIER, orders=str | None, whole_role=bool | None)
_statement("cluster_arrive", "`mbarrier_arrive` in a peer, at cluster scope", [2], buffer=Buffer, orders=str)
_statement("cluster_wait", "`mbarrier_wait` that acquires at cluster scope", [2], buffer=Buffer)
# Earlier work on the stream is then complete and visible.
_statement("pdl_wait", "`griddepcontrol.wait`. If `pinned`, ptxas leaves earlier arithmetic first", pinned=bool | None)
_statement("pdl_launch_dependents", "`griddepcontrol.launch_dependents`")


@declare("thread", Effect.NONE)
def cluster_address(op: Op) -> None:
    """`cluster_address(address, rank)`: `mapa`, the same place in the shared memory of that block of the cluster."""
    require_scalars(op, [2])


@declare("thread", Effect.READ_SHARED, buffer=Buffer, width=int)
def load_cluster(op: Op) -> None:
    """`load_cluster(addresses, mask)`: `ld.shared::cluster`, at offsets from a `cluster_address`."""
    check_access(op, op.operands[0], op.operands[1], op.result)


@declare("thread", Effect.WRITE_SHARED | Effect.ASYNC, buffer=Buffer)
def store_async(op: Op) -> None:
    """`store_async(address, mbarrier, rank, x)`: `st.async` into that block, whose mbarrier counts the bytes."""
    require(op, len(op.operands) == 4 and not any(x.shape for x in op.operands), "four scalars")
    require(op, op.operands[3].dtype.bytes in (4, 8), "32 or 64 bits of data")


def _check_matrices(op: Op, elements: int, itemsize: int) -> None:
    require(op, op.attrs["matrices"] in (1, 2, 4), "1, 2 or 4 matrices")
    require(op, elements * itemsize == 4 * op.attrs["matrices"] * op.operands[0].type.count, "4 bytes for each matrix")


@declare("thread", Effect.READ_SHARED, buffer=Buffer, matrices=int, transposed=bool)
def load_matrix(op: Op) -> None:
    """`ldmatrix.m8n8.b16` of 1, 2 or 4 `matrices`, `transposed` or not, for each address. Any dtype is packed."""
    _check_matrices(op, op.result.type.count, op.result.dtype.bytes)


@declare("thread", Effect.WRITE_SHARED, buffer=Buffer, matrices=int, transposed=bool)
def store_matrix(op: Op) -> None:
    """`store_matrix(addresses, data)`: `stmatrix`, with the attributes of `load_matrix`."""
    _check_matrices(op, op.operands[1].type.count, op.operands[1].dtype.bytes)


@declare("thread", Effect.ORDERED, tensor=str)
def prefetch_global(op: Op) -> None:
    """`prefetch_global(base, offsets, mask)`: `prefetch.global.L2` of these elements of `tensor`."""
    require(op, op.operands[2].type.count in (1, op.operands[1].type.count), "a mask for each access, or one for all")


@declare("thread", Effect.READ_GLOBAL | Effect.WRITE_SHARED | Effect.ASYNC, tensor=str, buffer=Buffer, width=int)
def copy_async(op: Op) -> None:
    """`copy_async(base, offsets, mask, addresses)`: `cp.async` of `width` elements (4, 8 or 16 bytes) an access.

    It reads `tensor` and writes `buffer`. A masked access reads nothing and writes zeros.
    """
    require(op, op.operands[1].type.count == op.operands[3].type.count, "an address for each offset")


@declare(
    "thread",
    Effect.READ_GLOBAL | Effect.WRITE_SHARED | Effect.ASYNC,
    buffer=Buffer,
    map=int | TensorMap,
    multicast=int,
    cache=str | None,
)
def tma_load(op: Op) -> None:
    """`tma_load(address, mbarrier, *coordinates)`: `cp.async.bulk.tensor` of one box into `buffer`.

    `map` is a position in the launch's tensor maps, or the map itself until there is a launch. Coordinates run
    innermost first. `multicast` is a mask of ranks, or 0. `cache` is as for `load`.
    """
    require_scalars(op, range(3, 8))


@declare(
    "thread", Effect.READ_SHARED | Effect.WRITE_GLOBAL | Effect.ASYNC, buffer=Buffer, map=int | TensorMap, add=bool
)
def tma_store(op: Op) -> None:
    """`tma_store(address, *coordinates)`: one box from `buffer` through `map`. With `add`, `cp.reduce.async`."""
    require_scalars(op, range(2, 7))


@declare(
    "thread",
    Effect.READ_SHARED | Effect.ASYNC | Effect.ORDERED,
    n=int,
    dtypes=tuple,
    transposed=tuple,
    steps=tuple,
    buffers=tuple,
    copy_left=bool | None,
)
def wgmma(op: Op) -> None:
    """`wgmma(a, b[, acc])`: `wgmma.fence`, one `wgmma.mma_async` for each of `steps`, and `wgmma.commit_group`.

    The shape is m64, `n`, and 32 bytes of k. `dtypes` are those of a and b, where float32 means TF32. b is a uint64
    descriptor; a is one too, or a vector of register fragments. `transposed` says for each whether it is MN-major.
    A step `(c, i, j)` accumulates into the n/2 elements from c, adds j to b, and adds i to a or takes a's fragment
    from element i. With no acc, the first step at each c overwrites. `buffers` are those that it reads.
    With `copy_left`, a's registers are copied first, in a way that ptxas cannot undo.

    The result is in flight: until `wgmma_wait` has returned it, it may only be carried by a loop or be the
    accumulator of another `wgmma`.
    """
    require(op, op.operands[1].dtype is uint64 and op.attrs["n"] % 8 == 0 and op.attrs["n"] <= 256, "a legal shape")
    require(op, all(acc.type == op.result.type for acc in op.operands[2:]), "an accumulator of the result's type")


@declare("thread", Effect.ORDERED, pending=int, buffers=tuple)
def wgmma_wait(op: Op) -> None:
    """`wgmma.wait_group` for all but `pending` groups. Gives back its operands, no longer in flight.

    `buffers` are those that the finished groups were reading.
    """
    require(op, [value.type for value in op.operands] == [value.type for value in op.results], "results like operands")


@declare("thread", Effect.ORDERED, count=int, more=bool)
def setmaxnreg(op: Op) -> None:
    """`setmaxnreg` to `count`, by a whole warpgroup. `more` says whether that is an increase."""
    require(op, op.attrs["count"] % 8 == 0 and 24 <= op.attrs["count"] <= 256, "a multiple of 8 from 24 to 256")
