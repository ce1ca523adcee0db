"""Ops of one thread that every GPU has.

A memory op makes n accesses, one for each element of its address operand (n is 1 for a scalar), each of `width`
consecutive elements, at most 16 bytes and aligned to its own size. Its data is a vector of n * width elements, or
a scalar if that is 1. Its `mask` is a bool for each access, or one for all; a masked load gives zeros. Bools take
a byte in memory. Shared addresses are int32 bytes, made from `shared_address`, and each shared op names the
`buffer` that it stays within.
"""

from __future__ import annotations

from functools import partial

from pantile.ir.core import Op, Value
from pantile.ir.dtypes import bool_, float32, int32, int64, uint32
from pantile.ir.ops.registry import Effect, declare, declare_scalar, declare_statement, require
from pantile.ir.ops.tile import ATOMICS, ORDERS, SCOPES
from pantile.ir.program import Buffer

_scalar, _TIMED = partial(declare_scalar, "thread"), Effect.ORDERED | Effect.VARYING
_scalar("thread_id", "This thread's index in its block", [int32])
# In a form that the vendor's compiler knows to be uniform.
_scalar("warp_id", "`thread_id // warp size`. Whole warps run it", [int32], Effect.VARYING)
# ptxas then knows that one thread runs what it guards, and issues TMA from uniform registers with no loop over lanes.
_scalar("elect", "`elect.sync`: true in the first lane. Whole warps run it", [bool_], Effect.VARYING)
_scalar("block_id", "This block's index in the launch. A cluster is a run of consecutive blocks", [int32])
_scalar("block_count", "How many blocks were launched", [int32])
_scalar("shared_address", "The address of `buffer`'s first byte", [int32], buffer=Buffer)
_scalar("stride", "In elements. It may be anything for an axis of one element", [int64], tensor=str, axis=int)
_scalar("clock", "Nanoseconds from some fixed moment", [int64], _TIMED)
_scalar("cycles", "A fine counter that a block's threads share, at the chip's own rate. It wraps", [uint32], _TIMED)
declare_statement("thread", "warp_barrier", "Waits for the whole warp, and orders its memory accesses")


def check_access(op: Op, addresses: Value, mask: Value, data: Value) -> None:
    count, width = addresses.type.count, op.attrs["width"]
    require(op, mask.dtype is bool_ and mask.type.count in (1, count), "a mask for each access, or one for all")
    require(op, data.type.count == count * width, f"{count * width} elements of data")
    require(op, width * data.dtype.bytes in (1, 2, 4, 8, 16), "accesses of 1, 2, 4, 8 or 16 bytes")


def _check_global(op: Op, data: Value) -> None:
    base, offsets, mask = op.operands[:3]
    require(op, base.dtype is offsets.dtype is int64 and not base.shape, "int64 offsets")
    check_access(op, offsets, mask, data)


def _check_shared(op: Op, data: Value) -> None:
    require(op, op.operands[0].dtype is int32 and "buffer" in op.attrs, "int32 addresses and a buffer")
    check_access(op, op.operands[0], op.operands[1], data)


@declare("thread", Effect.NONE, indices=tuple)
def take(op: Op) -> None:
    """Picks the constant `indices` from the operands' elements laid end to end. One index gives a scalar."""
    total = sum(value.type.count for value in op.operands)
    require(op, all(value.dtype is op.result.dtype for value in op.operands), "operands of one dtype")
    require(op, all(0 <= index < total for index in op.attrs["indices"]), "indices within its operands")
    require(op, len(op.attrs["indices"]) == op.result.type.count, "an index for each element")


@declare("thread", Effect.NONE)
def repack(op: Op) -> None:
    """The same bytes as elements of another width, the lowest first."""
    x = op.operands[0]
    require(op, x.type.count * x.dtype.bytes == op.result.type.count * op.result.dtype.bytes, "as many bytes")


@declare("thread", Effect.NONE, kind=str)
def paired(op: Op) -> None:
    """The `kind` ("add", "sub", "mul", "fma", "maximum", "minimum") of 16-bit floats, rounded once. Scalars repeat."""
    dtype = op.result.dtype
    require(op, dtype.is_float and dtype.bytes == 2 and all(x.dtype is dtype for x in op.operands), "16-bit floats")


@declare("thread", Effect.NONE)
def fma(op: Op) -> None:
    """`a * b + c` in float32, rounded once. Scalars are repeated."""
    require(op, len(op.operands) == 3 and all(x.dtype is float32 for x in op.operands), "three float32 operands")


@declare("thread", Effect.NONE)
def outer_add(op: Op) -> None:
    """`outer_add(a, b, acc)`: element `i * len(b) + j` is `acc + a[i] * b[j]`, fused for float32."""
    a, b, acc = op.operands
    require(op, a.dtype is b.dtype is acc.dtype and a.type.count * b.type.count == acc.type.count, "matching sizes")


@declare("thread", Effect.VARYING)
def variable(op: Op) -> None:
    """A mutable value that starts as the operand. The result is only used by `read` and `write`."""
    require(op, op.result.type == op.operands[0].type, "its operand's type")


@declare("thread", Effect.ORDERED)
def local_array(op: Op) -> None:
    """`local_array(bit)`: a variable of floats in local memory. Until it is written its value is undefined.

    It is shifted by a run-time 0 or 1, or ptxas 13.0 would move it to registers and spill those.
    """
    require(op, len(op.operands) == 1 and op.result.dtype.is_float, "an offset and a float result")


@declare("thread", Effect.VARYING)
def read(op: Op) -> None:
    """The present value of a variable."""
    require(op, op.result.type == op.operands[0].type, "the variable's type")


@declare("thread", Effect.ORDERED)
def write(op: Op) -> None:
    """`write(variable, value)`."""
    require(op, op.operands[0].type == op.operands[1].type, "the variable's type")


@declare("thread", Effect.READ_GLOBAL, tensor=str, width=int, cache=str | None, fenced=bool | None)
def load_global(op: Op) -> None:
    """`load_global(base, offsets, mask)` from `tensor`, at `base + offsets` elements. `cache` is as for `load`.

    If it is `fenced`, the vendor's compiler is kept from moving later code above it.
    """
    _check_global(op, op.result)


@declare("thread", Effect.WRITE_GLOBAL, tensor=str, width=int, cache=str | None)
def store_global(op: Op) -> None:
    """`store_global(base, offsets, mask, data)`, with the attributes of `load_global`."""
    _check_global(op, op.operands[3])


@declare("thread", Effect.READ_GLOBAL | Effect.WRITE_GLOBAL, kind=str, order=str, scope=str, tensor=str, width=int)
def atomic_global(op: Op) -> None:
    """`atomic_global(base, offsets, mask, data[, expected])` with `kind`, `order` and `scope`.

    Gives the old values. Integers have 32 or 64 bits. float32 has add, max, min and both exchanges; 16-bit floats add.
    With a `width` above 1 it adds floats, each atomically by itself, and gives nothing.
    """
    require(op, op.attrs["width"] == 1 or (op.attrs["kind"] == "add" and not op.results), "a width of 1")
    _check_global(op, op.operands[3])
    require(op, op.attrs["kind"] in ATOMICS and op.attrs["order"] in ORDERS, "a known kind and order")


@declare("thread", Effect.READ_SHARED, buffer=Buffer, width=int)
def load_shared(op: Op) -> None:
    """`load_shared(addresses, mask)`."""
    _check_shared(op, op.result)


@declare("thread", Effect.WRITE_SHARED, buffer=Buffer, width=int)
def store_shared(op: Op) -> None:
    """`store_shared(addresses, mask, data)`."""
    _check_shared(op, op.operands[2])


@declare("thread", Effect.READ_SHARED | Effect.WRITE_SHARED, kind=str, buffer=Buffer, width=int)
def atomic_shared(op: Op) -> None:
    """`atomic_shared(addresses, mask, data[, expected])` with `kind` and a `width` of 1, relaxed, on 32 or 64 bits."""
    _check_shared(op, op.operands[2])


@declare("thread", Effect.VARYING, mode=str)
def shuffle(op: Op) -> None:
    """`shuffle(x, lane)`: x as another lane holds it. Whole warps run it. Any dtype, scalar or vector.

    By `mode` that lane is `lane` modulo the warp size ("index"), or this lane `^ lane` ("xor").
    """
    require(op, op.result.type == op.operands[0].type and op.operands[1].dtype is int32, "an int32 lane")
    require(op, op.attrs["mode"] in ("index", "xor"), "a known mode")


@declare("thread", Effect.ORDERED, threads=int | None, whole_role=bool | None)
def barrier(op: Op) -> None:
    """Waits for the whole block, and orders its memory accesses.

    With an operand (a barrier number in 1..15, uniform in a warp) it waits for `threads` threads, in whole warps.
    """
    require(op, not op.operands or op.attrs["threads"] > 0, "a thread count")


@declare("thread", Effect.ORDERED, threads=int)
def barrier_arrive(op: Op) -> None:
    """Counts towards a numbered `barrier` of `threads` threads, without waiting."""
    require(op, len(op.operands) == 1 and op.attrs["threads"] > 0, "a barrier number and a thread count")


@declare("thread", Effect.ORDERED, scope=str)
def fence(op: Op) -> None:
    """An acquire and release fence at `scope`."""
    require(op, op.attrs["scope"] in SCOPES, "a known scope")


@declare("thread", Effect.VARYING, instruction=str, steps=tuple)
def mma(op: Op) -> None:
    """`mma(a, b, acc)`: runs the warp-wide matrix `instruction` (a name) once for each of `steps`, in order.

    A step `(c, i, j)` adds to the fragment of acc that starts at element c the product of the fragments that start
    at a[i] and b[j]. A fragment's elements are in the order of the vendor's manual; on AMD's chips a is the
    manual's B and b its A (see `targets.amd`). Gives the new acc.
    """
    require(op, op.result.type == op.operands[2].type and op.attrs["steps"], "an accumulator and steps")


@declare("thread", Effect.ORDERED, text=str, meaning=object)
def assembly(op: Op) -> None:
    """Inline assembly `text`, where %0 and so on are the results and then the operands, all 32 or 64-bit scalars.

    `meaning` is a NumPy function from operands to results for the simulator, or None.
    """
    values = [*op.operands, *op.results]
    require(op, all(not value.shape and value.dtype.bytes >= 4 for value in values), "32-bit or 64-bit scalars")
