"""One thread's accesses to global and shared memory. Nothing here checks bounds; the simulator does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pantile.ir import integers
from pantile.ir.builder import Builder
from pantile.ir.core import Axis, Type, Value
from pantile.ir.dtypes import DType, int32, int64
from pantile.ir.program import Stride
from pantile.language import tiles
from pantile.language.context import current, error
from pantile.language.shared_arrays import SharedView
from pantile.language.tiles import Operand, Tile, as_index, as_tile

if TYPE_CHECKING:
    from pantile.language.tensors import Tensor


def thread_builder() -> Builder:
    context = current()
    if not context.threaded:
        raise error("pt.thread is for kernels that are declared with threads=")
    return context.builder


def thread_id() -> Tile:
    builder = thread_builder()
    return Tile(integers.assume(builder.value("thread_id", (), Type(int32)), 0, (builder.program.threads or 1) - 1))


class Shared(SharedView):
    """An array in a block's shared memory, or a part of one, which is indexed like a tensor. It starts undefined."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Tile:
        return load(self, index, 1, True, None)

    def __setitem__(self, index: Any, value: Operand) -> None:
        store(self, index, value, True, None)

    def __iter__(self) -> Any:
        raise error(f"cannot iterate over {self!r}")


def shared_array(array: Any) -> Shared:
    if not isinstance(array, Shared):
        raise error(f"expected a shared array, got {array!r}")
    return array


def _indices(entries: Sequence[Any]) -> list[Tile]:
    if any(entry is None or isinstance(entry, slice) for entry in entries):
        raise error("a thread indexes memory with integers; for a run of elements, use pt.thread.load(..., width=)")
    return [as_index(entry, "an index") for entry in entries]


def addresses(array: Shared, index: Any) -> Value:
    entries = _indices(index if isinstance(index, tuple) else [index])
    if len(entries) != len(array.shape):
        raise error(f"{array!r} needs {len(array.shape)} indices, got {len(entries)}")
    return array._address(entries)._value


def offsets(tensor: Tensor, index: Any) -> list[Value]:
    """The base and the offsets of a global access."""
    param, builder = tensor._param, current().builder
    total = zero = as_tile(0, int64)
    for axis, entry in enumerate(_indices(tensor._entries(index))):
        stride: Tile | int = {Stride.ZERO: 0, Stride.UNIT: 1}.get(param.strides[axis], -1)
        if stride == -1:
            stride = Tile(builder.value("stride", (), Type(int64), tensor=param.name, axis=axis))
        total += entry.astype(int64) * stride
    return [zero._value, total._value]


def check_width(array: Tensor | Shared, width: int) -> int:
    if tiles.static(width, "width") * array.dtype.bytes not in (1, 2, 4, 8, 16):
        raise error(f"an access has 1, 2, 4, 8 or 16 bytes, got {width} elements of {array.dtype}")
    if width > 1 and not isinstance(array, Shared) and array._param.strides[-1:] != (Stride.UNIT,):
        raise error(f"a vector access needs {array._param.name} to be contiguous in its last dimension")
    return width


def _place(array: Tensor | Shared, index: Any, mask: Operand) -> tuple[str, list[Value], dict[str, Any]]:
    """The ending of the op's name, its operands up to the mask, and the attribute that names the memory."""
    if isinstance(array, Shared):
        return "shared", [addresses(array, index), tiles.truth(mask)._value], {"buffer": array._buffer}
    return "global", [*offsets(array, index), tiles.truth(mask)._value], {"tensor": array._param.name}


def _data(value: Operand, dtype: DType, count: int) -> Value:
    tile = as_tile(value, dtype)
    return (tiles.spread(tile, [Axis(count)]) if count > 1 and not tile.ndim else tile)._value


def load(array: Tensor | Shared, index: Any, width: int, mask: Operand, cache: str | None) -> Tile:
    space, operands, attrs = _place(array, index, mask)
    attrs |= {"width": check_width(array, width)} | ({"cache": cache} if space == "global" else {})
    type_ = tiles.vector_type(array.dtype, operands[-2].type.count * width)
    return Tile(current().builder.value(f"load_{space}", operands, type_, **attrs))


def store(array: Tensor | Shared, index: Any, value: Operand, mask: Operand, cache: str | None) -> None:
    space, operands, attrs = _place(array, index, mask)
    count = operands[-2].type.count
    data = _data(value, array.dtype, count)
    attrs |= {"width": check_width(array, max(data.type.count // count, 1))}
    attrs |= {"cache": cache} if space == "global" else {}
    current().builder.op(f"store_{space}", [*operands, data], **attrs)


def atomic(kind: str, array: Tensor | Shared, index: Any, values: Sequence[Operand], order: str, scope: str) -> Tile:
    space, operands, attrs = _place(array, index, True)
    if space == "shared" and (array.dtype.bytes != 4 or order != "relaxed"):
        raise error("an atomic on shared memory is relaxed and has 32 bits")
    attrs |= {"order": order, "scope": scope} if space == "global" else {}
    data = [_data(value, array.dtype, operands[-2].type.count) for value in values]
    return Tile(current().builder.value(f"atomic_{space}", operands + data, data[0].type, **attrs, kind=kind, width=1))
