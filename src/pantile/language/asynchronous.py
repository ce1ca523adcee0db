"""The thread level's mbarriers, TMA and wgmma. `pt.thread` has them under these names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pantile.ir import integers
from pantile.ir.core import Type, Value
from pantile.ir.dtypes import DType, bool_, float32, int32, uint32, uint64
from pantile.ir.program import ALIGNMENT, Buffer, Stride, TensorMap
from pantile.language import tensors
from pantile.language.accesses import Shared, shared_array, thread_builder, thread_id
from pantile.language.context import current, error
from pantile.language.shared_arrays import base_of
from pantile.language.tensors import Tensor
from pantile.language.tiles import Operand, Tile, as_scalar, as_tile, static, vector_type
from pantile.targets.instructions import AsyncMatrixInstruction
from pantile.targets.nvidia import SWIZZLE_CODES, TMA, WGMMA

_MBARRIER_BYTES = 8
_MOST_COUNTED = (1 << 20) - 1  # arrivals or bytes in one phase of an mbarrier
_BOX_ALIGNMENT = 128
_ADDED = ("float16", "bfloat16", "float32", "int32", "uint32", "int64", "uint64")
_ROWS, _DEPTH_BYTES, _FRAGMENT_BYTES = 64, 32, 16  # of one wgmma, and of a thread's part of its left operand


class Mbarrier:
    """mbarriers in shared memory. Index it to choose one. A phase ends once its arrivals and bytes have all come."""

    __slots__ = ("_buffer", "_position")

    def __init__(self, buffer: Buffer, position: Tile | None = None) -> None:
        self._buffer, self._position = buffer, position

    def __getitem__(self, position: Operand) -> Mbarrier:
        count = self._buffer.size // _MBARRIER_BYTES
        if self._position is not None or (isinstance(position, int) and not 0 <= position < count):
            raise error(f"{self!r} has no mbarrier {position}")
        return Mbarrier(self._buffer, as_scalar(position, "an mbarrier's position").astype(int32))

    def __iter__(self) -> Any:
        raise error(f"cannot iterate over {self!r}")

    def __repr__(self) -> str:
        return (
            f"an array of {self._buffer.size // _MBARRIER_BYTES} mbarriers" if self._position is None else "an mbarrier"
        )

    def _address(self) -> Value:
        if self._position is None and self._buffer.size > _MBARRIER_BYTES:
            raise error(f"this is {self!r}; index it to choose one")
        return (base_of(self._buffer) + (0 if self._position is None else self._position * _MBARRIER_BYTES))._value

    def arrive(self) -> None:
        """One arrival from each thread that calls it. Those who wait for the phase see what this thread has done."""
        thread_builder().op("mbarrier_arrive", [self._address()], buffer=self._buffer)

    def expect(self, bytes: int) -> None:
        """Arrives, and makes the phase also wait for so many bytes from `tma_load`."""
        thread_builder().op("mbarrier_expect", [self._address()], buffer=self._buffer, bytes=_counted(bytes, "bytes"))

    def wait(self, phase: Operand) -> None:
        """Waits for the end of a phase, numbered from 0. Only its parity counts, so -1 has ended at the start."""
        parity = as_scalar(phase, "a phase").astype(int32) & 1
        thread_builder().op("mbarrier_wait", [self._address(), parity._value], buffer=self._buffer)


def _counted(number: Any, what: str) -> int:
    if not 1 <= static(number, what) <= _MOST_COUNTED:
        raise error(f"{what} must be from 1 to {_MOST_COUNTED}, got {number}")
    return int(number)


def mbarriers(count: int = 1, *, arrivals: int = 1) -> Mbarrier:
    """New mbarriers, whose phases each take so many `arrivals`. The whole block must call it, once."""
    builder, context = thread_builder(), current()
    context.buffers += 1
    made = Mbarrier(Buffer(f"mbarriers{context.buffers}", _counted(count, "count") * _MBARRIER_BYTES, _MBARRIER_BYTES))
    attrs: dict[str, Any] = {"buffer": made._buffer, "count": _counted(arrivals, "arrivals")}
    with builder.when((thread_id() == 0)._value):
        for position in range(count):
            builder.op("mbarrier_init", [made[position]._address()], **attrs)
        builder.op("mbarrier_init_fence")
    builder.op("barrier")
    return made


def proxy_fence() -> None:
    """Orders this thread's accesses to shared memory before TMA's and wgmma's. Other threads then need a barrier."""
    thread_builder().op("proxy_fence")


def tma_load(
    array: Shared,
    tensor: Tensor,
    index: Any,
    mbarrier: Mbarrier,
    *,
    axes: Sequence[int] | None = None,
    cache: str | None = None,
) -> None:
    """Starts copying the box of `tensor` that begins at `index` to all of `array`, with zeros outside the tensor.

    One thread calls it, and `mbarrier` gets `array.bytes`. The array's axes run along the tensor's last, or along
    its `axes`, of which the last is contiguous and starts at a multiple of 16 bytes.
    """
    tensors.check(tensor, cache=cache)
    if not isinstance(mbarrier, Mbarrier):
        raise error(f"tma_load needs an mbarrier to signal, got {mbarrier!r}")
    tensor_map, boxes = _boxes(array, tensor, index, axes)
    for address, *coordinates in boxes:
        operands = [address, mbarrier._address(), *coordinates]
        thread_builder().op("tma_load", operands, buffer=array._buffer, map=tensor_map, multicast=0, cache=cache)


def tma_store(
    tensor: Tensor, index: Any, array: Shared, *, axes: Sequence[int] | None = None, add: bool = False
) -> None:
    """Starts copying or atomically adding `array` to a box as for `tma_load`, less what lies past the tensor's ends."""
    tensors.check(tensor, write=True)
    tensor_map, boxes = _boxes(array, tensor, index, axes)
    if add and tensor.dtype.name not in _ADDED:
        raise error(f"TMA cannot add {tensor.dtype}")
    dim = tensor._param.dims[tensor_map.axes[0]]
    if current().program.dims[dim] * tensor.dtype.bytes % ALIGNMENT and not _is_empty(tensor):
        raise error(
            f"tma_store needs a matrix whose rows are a multiple of {ALIGNMENT} bytes long, unlike {tensor._name}"
        )
    for operands in boxes:
        thread_builder().op("tma_store", operands, buffer=array._buffer, map=tensor_map, add=bool(add))


def tma_commit() -> None:
    """Makes a group of the TMA stores that this thread has started since the last one."""
    thread_builder().op("tma_commit")


def tma_wait(pending: int = 0) -> None:
    """Waits until all but this thread's last `pending` groups of TMA stores have read their shared memory."""
    thread_builder().op("tma_wait", pending=_pending(pending))


def _pending(pending: Any) -> int:
    if static(pending, "pending") < 0:
        raise error(f"pending cannot be negative, got {pending}")
    return int(pending)


def _is_empty(tensor: Tensor) -> bool:
    """An empty tensor has no alignment, and a grid over it has no programs."""
    return any(current().is_empty(dim) for dim in tensor._param.dims)


def _boxes(array: Any, tensor: Any, index: Any, axes: Sequence[int] | None) -> tuple[TensorMap, list[list[Value]]]:
    """A copy's tensor map, and the shared address and the coordinates of each box: one for each panel of a swizzle."""
    thread_builder()
    if not isinstance(tensor, Tensor) or tensor.dtype is not shared_array(array).dtype or tensor.dtype is bool_:
        raise error(f"TMA needs a tensor of numbers with the dtype of {array!r}, got {tensor!r}")
    starts = [as_scalar(each, "a box's start").astype(int32) for each in tensor._entries(index)]
    order, swizzle = _map_axes(array, tensor, axes), array._swizzle
    width = swizzle // array.dtype.bytes or array.shape[-1]
    box = (width, *array.shape[-2::-1], *[1] * (tensor.ndim - len(array.shape)))
    if array._transposed or (swizzle and len(array.shape) > 2):
        raise error(f"TMA copies one swizzled matrix as it lies, got {array!r}; choose one with .at(...)")
    if max(box) > TMA.side or width * array.dtype.bytes % ALIGNMENT:
        raise error(f"a box has sides of up to {TMA.side}, and rows of a multiple of {ALIGNMENT} bytes, got {array!r}")
    if not integers.is_multiple(as_tile(array._offset)._value, _BOX_ALIGNMENT):
        raise error(f"TMA needs {array!r} to start a multiple of {_BOX_ALIGNMENT} bytes into its array")
    array._buffer.align = max(array._buffer.align, _BOX_ALIGNMENT)
    boxes = []
    for panel in range(array.shape[-1] // width):
        place = [array._start() + panel * array._panel_bytes, starts[order[0]] + panel * width]
        boxes.append([each._value for each in (*place, *(starts[axis] for axis in order[1:]))])
    return TensorMap(tensor._param.name, order, box, swizzle), boxes


def _map_axes(array: Shared, tensor: Tensor, axes: Sequence[int] | None) -> tuple[int, ...]:
    """The tensor's axes, innermost first."""
    param, rank = tensor._param, tensor.ndim
    given = [static(axis, "an axis") for axis in (range(-len(array.shape), 0) if axes is None else axes)]
    spans = [axis % rank for axis in reversed(given) if -rank <= axis < rank]
    if not len(set(spans)) == len(given) == len(array.shape) or rank > TMA.rank:
        raise error(f"TMA needs an axis of {tensor._name} for each of {array!r}, and at most {TMA.rank} in all")
    order = (*spans, *(axis for axis in reversed(range(rank)) if axis not in spans))
    strides = [param.strides[axis] for axis in order]
    if not ((param.aligned and strides == [Stride.UNIT] + [Stride.ALIGNED] * (rank - 1)) or _is_empty(tensor)):
        raise error(
            f"TMA needs {tensor._name} to be contiguous along {param.dims[order[0]]}, with its address and its other "
            f"strides multiples of {ALIGNMENT} bytes"
        )
    return order


def wgmma(a: Shared | Tile, b: Shared, acc: Tile | None = None) -> Tile:
    """Starts `acc + a @ b` in a whole warpgroup, as one group. Until `wgmma_wait`, only another `wgmma` may use it.

    a is `[64, k]` and b is `[k, n]`: swizzled shared matrices or their `.T`. Unless they have 16 bits, k runs along
    the rows of both. a may instead be a vector of `mma`'s fragments, one for each 32 bytes of k. The result has n / 2
    elements: number `4 * j + 2 * r + e` of a thread is at row `16 * (warp % 4) + 8 * r + lane // 4` and column
    `8 * j + 2 * (lane % 4) + e`.
    """
    builder = thread_builder()
    depth, n = _matrix(b, "b")
    instruction = _instruction((a.dtype if isinstance(a, Shared) else as_tile(a).dtype, b.dtype), n)
    each = _DEPTH_BYTES // b.dtype.bytes
    if depth % each:
        raise error(f"wgmma needs k to be a multiple of {each}, got {b!r}")
    inners = range(0, depth, each)
    if isinstance(a, Shared):
        if _matrix(a, "a") != (_ROWS, depth):
            raise error(f"wgmma needs a to be {[_ROWS, depth]} to go with {b!r}, got {a!r}")
        left, lefts, major = _descriptor(a, a._transposed), _advances(a, inners, a._transposed), a._transposed
    else:
        left, lefts, major = as_tile(a)._value, [inner * _FRAGMENT_BYTES // _DEPTH_BYTES for inner in inners], False
        if left.shape != (depth * _FRAGMENT_BYTES // _DEPTH_BYTES,):
            raise error(f"wgmma needs a to have {depth // 2} elements in each thread to go with {b!r}, got {a!r}")
    transposed = (major, not b._transposed)
    if any(transposed) and not instruction.mn_major:
        raise error(f"wgmma of {b.dtype} needs k along the rows of both operands: store b as [n, k], and pass its .T")
    type_ = vector_type(float32 if b.dtype.is_float else int32, n // 2)
    total = [] if acc is None else [as_tile(acc)._value]
    if total and total[0].type != type_:
        raise error(f"wgmma needs an accumulator of {n // 2} {type_.dtype} in each thread, got {acc!r}")
    steps = tuple((0, i, j) for i, j in zip(lefts, _advances(b, inners, transposed[1]), strict=True))
    buffers = tuple(dict.fromkeys(x._buffer for x in (a, b) if isinstance(x, Shared)))
    operands, dtypes = [left, _descriptor(b, transposed[1]), *total], instruction.dtypes
    op = builder.op("wgmma", operands, [type_], n=n, dtypes=dtypes, transposed=transposed, steps=steps, buffers=buffers)
    return Tile(op.result)


def wgmma_wait(*results: Tile, pending: int = 0) -> Any:
    """Waits for all but the warpgroup's last `pending` groups, and gives back `results` of theirs, ready to use."""
    values = [as_tile(each)._value for each in results]
    types = [value.type for value in values]
    op = thread_builder().op("wgmma_wait", values, types, pending=_pending(pending), buffers=())
    ready = tuple(map(Tile, op.results))
    return ready[0] if len(ready) == 1 else ready or None


def _matrix(array: Any, name: str) -> tuple[int, ...]:
    if not isinstance(array, Shared) or len(array.shape) != 2 or not array._swizzle:
        raise error(f"wgmma needs {name} to be a shared matrix with a swizzle, got {array!r}")
    return array.shape[::-1] if array._transposed else array.shape


def _instruction(dtypes: tuple[DType, DType], n: int) -> AsyncMatrixInstruction:
    found = next((each for each in WGMMA if each.dtypes == dtypes), None)
    if found is None:
        raise error(f"there is no wgmma for {dtypes[0]} and {dtypes[1]}")
    if n not in found.widths:
        raise error(f"wgmma needs n to be a multiple of {found.widths.step} up to {found.widths[-1]}, got {n}")
    if (current().program.threads or 0) < found.threads:
        raise error(f"wgmma needs a whole warpgroup of {found.threads} threads")
    return found


def _descriptor(array: Shared, mn_major: bool) -> Value:
    """Fields, in 16-byte units: the address, the distance between panels, and that between groups of eight rows."""
    builder = current().builder
    low = ((array._start() & 0x3FFFF) >> 4) + ((array._panel_bytes if mn_major else 16) << 12)
    high = as_tile(8 * array._swizzle >> 4 | SWIZZLE_CODES[array._swizzle] << 30, uint32)
    return builder.value("repack", [builder.take([low.astype(uint32)._value, high._value], (0, 1))], Type(uint64))


def _advances(array: Shared, inners: range, mn_major: bool) -> list[int]:
    """What a descriptor gains at each of these positions along k."""
    if mn_major:
        return [inner * array._swizzle >> 4 for inner in inners]
    places = (divmod(inner * array.dtype.bytes, array._swizzle) for inner in inners)
    return [panel * array._panel_bytes + within >> 4 for panel, within in places]
