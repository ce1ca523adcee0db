"""The thread level, for kernels declared with `threads=`. It runs on GPUs and in the simulator.

Each value is one thread's scalar or vector. `pt.index` gives a block its position, and `x[i, j]` reads one element.
There are no implicit bounds checks or barriers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pantile.ir.core import Type
from pantile.ir.dtypes import DType, float32, int32, int64
from pantile.ir.ops.tile import SCOPES
from pantile.language import accesses, tensors, tiles
from pantile.language.accesses import Shared as Shared
from pantile.language.accesses import shared_array, thread_builder
from pantile.language.asynchronous import Mbarrier as Mbarrier
from pantile.language.asynchronous import mbarriers as mbarriers
from pantile.language.asynchronous import proxy_fence as proxy_fence
from pantile.language.asynchronous import tma_commit as tma_commit
from pantile.language.asynchronous import tma_load as tma_load
from pantile.language.asynchronous import tma_store as tma_store
from pantile.language.asynchronous import tma_wait as tma_wait
from pantile.language.asynchronous import wgmma as wgmma
from pantile.language.asynchronous import wgmma_wait as wgmma_wait
from pantile.language.context import current, error
from pantile.language.tensors import Tensor
from pantile.language.tiles import Operand, Tile, as_scalar, as_tile, static
from pantile.targets.nvidia import MMA_SYNC_FP8

_WARP = 32


def id() -> Tile:
    """This thread's index in its block."""
    return accesses.thread_id()


def lane() -> Tile:
    """This thread's index in its warp of 32."""
    return id() % _WARP


def warp() -> Tile:
    """This thread's warp in its block."""
    return id() // _WARP


def shared(shape: int | Sequence[int], dtype: DType, *, swizzle: int = 0) -> Shared:
    """A new array in shared memory, aligned to 16 bytes. It is row-major, unless it has a `swizzle`.

    One of 32, 64 or 128 bytes lays out the last two axes as TMA writes them and wgmma reads them, with no bank
    conflicts down a column. Indexing applies it.
    """
    thread_builder()
    sizes = tuple(static(size, "a size") for size in (shape if isinstance(shape, tuple | list) else [shape]))
    if min(sizes, default=0) < 1:
        raise error(f"a shared array needs positive sizes, got {list(sizes)}")
    context = current()
    context.buffers += 1
    return Shared(f"shared{context.buffers}", sizes, tiles.check_dtype(dtype), static(swizzle, "swizzle"))


def load(array: Tensor | Shared, index: Any, *, width: int = 1, mask: Operand = True, cache: str | None = None) -> Tile:
    """`width` neighbouring elements from `index`, in one access that is aligned to its size; zeros unless `mask`.

    A vector in the index makes one access for each of its elements.
    """
    thread_builder()
    tensors.check(array, cache=cache)
    return accesses.load(array, index, width, mask, cache)


def store(
    array: Tensor | Shared, index: Any, value: Operand, *, mask: Operand = True, cache: str | None = None
) -> None:
    """Writes a scalar or a vector at `index` where `mask` holds, in one access as for `load`."""
    thread_builder()
    tensors.check(array, write=True, cache=cache)
    accesses.store(array, index, value, mask, cache)


def _shuffle(x: Operand, other: Operand, mode: str) -> Tile:
    builder, value = thread_builder(), as_tile(x)._value
    return Tile(
        builder.value("shuffle", [value, as_scalar(other, "a lane").astype(int32)._value], value.type, mode=mode)
    )


def shuffle(x: Operand, lane: Operand) -> Tile:
    """x as that lane of the warp holds it. The whole warp must call it."""
    return _shuffle(x, lane, "index")


def shuffle_xor(x: Operand, mask: Operand) -> Tile:
    """x as lane `lane() ^ mask` holds it. The whole warp must call it."""
    return _shuffle(x, mask, "xor")


def _numbered(name: str, number: Operand, threads: int | None) -> None:
    builder = thread_builder()
    count = static(threads, "threads")
    if count < 1 or count % _WARP or count > (builder.program.threads or 0):
        raise error(f"a numbered barrier is for whole warps of the block, got {count} threads")
    if isinstance(number, int) and not 1 <= number <= 15:
        raise error(f"a barrier's number is from 1 to 15, got {number}")
    builder.op(name, [as_scalar(number, "a barrier's number").astype(int32)._value], threads=count)


def barrier(number: Operand | None = None, *, threads: int | None = None) -> None:
    """Waits for the whole block and orders its memory accesses; with a `number` from 1 to 15, for `threads` threads."""
    if number is not None:
        _numbered("barrier", number, threads)
    elif threads is not None:
        raise error("a barrier for some of the threads needs a number from 1 to 15")
    else:
        thread_builder().op("barrier")


def barrier_arrive(number: Operand, *, threads: int) -> None:
    """Counts towards a numbered barrier without waiting."""
    _numbered("barrier_arrive", number, threads)


def warp_barrier() -> None:
    """Waits for the whole warp and orders its memory accesses."""
    thread_builder().op("warp_barrier")


def fence(scope: str = "device") -> None:
    """An acquire and release fence for the "block", the "device" or the "system"."""
    if scope not in SCOPES:
        raise error(f"scope must be one of {SCOPES}, got {scope!r}")
    thread_builder().op("fence", scope=scope)


def clock() -> Tile:
    """Nanoseconds from some fixed moment, as int64, to bound a wait. In the simulator they pass only when all wait."""
    return Tile(thread_builder().value("clock", (), Type(int64)))


def mma(a: Tile, b: Tile, acc: Tile) -> Tile:
    """`acc + a @ b` by one warp: `mma.sync` m16n8 with 32 bytes of k, on fragments in the order of the PTX manual.

    a has 16 bytes, b has 8, and acc has four elements. float32 operands mean TF32.
    """
    builder, (a, b, acc) = thread_builder(), (as_tile(each) for each in (a, b, acc))
    found = next((each for each in MMA_SYNC_FP8 if each.dtypes == (a.dtype, b.dtype)), None)
    if found is None:
        raise error(f"there is no matrix instruction for {a.dtype} and {b.dtype}")
    dtype, shapes = float32 if a.dtype.is_float else int32, [(each.count,) for each in (found.a, found.b, found.c)]
    if [a.shape, b.shape, acc.shape] != shapes or acc.dtype is not dtype:
        needs = f"fragments of {found.a.count} and {found.b.count} elements and {found.c.count} of {dtype}"
        raise error(f"mma needs {needs}, got {a!r}, {b!r} and {acc!r}")
    values = [a._value, b._value, acc._value]
    return Tile(builder.value("mma", values, acc._value.type, instruction=found.name, steps=((0, 0, 0),)))


def load_matrix(array: Shared, index: Any, *, matrices: int = 4, transposed: bool = False) -> Tile:
    """`ldmatrix`: lane `8 * i + r` names row r of matrix i, and each lane gets 4 bytes of 1, 2 or 4 matrices."""
    builder, addresses = thread_builder(), accesses.addresses(shared_array(array), index)
    count = addresses.type.count * static(matrices, "matrices") * 4 // array.dtype.bytes
    attrs = {"buffer": array._buffer, "matrices": matrices, "transposed": bool(transposed)}
    return Tile(builder.value("load_matrix", [addresses], tiles.vector_type(array.dtype, count), **attrs))


def copy_async(array: Shared, to: Any, tensor: Tensor, index: Any, *, width: int, mask: Operand = True) -> None:
    """Starts copying `width` elements (4, 8 or 16 bytes) from `tensor[index]` to `array[to]`; zeros unless `mask`."""
    builder = thread_builder()
    if not isinstance(tensor, Tensor) or tensor.dtype is not shared_array(array).dtype:
        raise error(f"copy_async needs a tensor with the dtype of {array!r}, got {tensor!r}")
    if accesses.check_width(tensor, width) * tensor.dtype.bytes < 4:
        raise error(f"copy_async moves 4, 8 or 16 bytes, got {width} elements of {tensor.dtype}")
    operands = [*accesses.offsets(tensor, index), tiles.truth(mask)._value, accesses.addresses(array, to)]
    builder.op("copy_async", operands, tensor=tensor._param.name, buffer=array._buffer, width=width)


def copy_commit() -> None:
    """Makes a group of the copies that this thread has started since the last one."""
    thread_builder().op("copy_commit")


def copy_wait(pending: int = 0) -> None:
    """Waits for all but this thread's last `pending` groups of copies. Other threads need a barrier to see them."""
    if static(pending, "pending") < 0:
        raise error(f"pending cannot be negative, got {pending}")
    thread_builder().op("copy_wait", pending=pending)


def assembly(
    text: str, *operands: Operand, results: DType | Sequence[DType] = (), meaning: Callable[..., Any] | None = None
) -> Any:
    """Inline assembly, in which %0, %1 and so on are the results and then the operands: scalars of 32 or 64 bits.

    `results` is a dtype or several. The simulator runs `meaning`, a NumPy function of the operands, in its place.
    """
    if not isinstance(text, str):
        raise error(f"assembly needs its text as a string, got {text!r}")
    types = [Type(tiles.check_dtype(each)) for each in (results if isinstance(results, tuple | list) else [results])]
    op = thread_builder().op("assembly", [as_tile(each)._value for each in operands], types, text=text, meaning=meaning)
    return Tile(op.result) if isinstance(results, DType) else tuple(Tile(result) for result in op.results)
