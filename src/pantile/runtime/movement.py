"""The runtime's own kernels: copying between any two layouts, and zeroing a strided array."""

from __future__ import annotations

from typing import Any

from pantile.ir.schedule import Schedule
from pantile.language import arrays, grid
from pantile.runtime.array import Array, collapse, empty
from pantile.runtime.recorder import current, target
from pantile.runtime.spec import Call
from pantile.runtime.steps import Recordable
from pantile.targets import Feature


def _tiles(call: Call) -> Schedule:
    """A transposition takes squares, so that both sides move whole sectors. Otherwise a tile is rows of the output."""
    if call.target.has(Feature.VECTOR_CORE):
        return Schedule(tile={"m": 1, "n": 16384} if call.sizes["m"] == 1 else {"m": 128, "n": 128})
    source = call.strides.get("source")
    if source is not None and source[-2] == 1 and source[-1] not in (0, 1):
        return Schedule(tile={"m": 64, "n": 64})
    columns = next((size for size in (16, 128, 512) if call.sizes["n"] <= size), 2048)
    return Schedule(tile={"m": 2048 // columns, "n": columns})


def copy_elements(source: Any, destination: Any) -> None:
    m, n = grid.tile("m n")
    destination[..., m, n] = source[..., m, n]


def zero_elements(destination: Any) -> None:
    m, n = grid.tile("m n")
    destination[..., m, n] = arrays.zeros((m, n), destination.dtype)


_COPY = Recordable(copy_elements, "... m n -> ... m n", _tiles, None)
_ZERO = Recordable(zero_elements, "-> ... m n", _tiles, None)


def _matrices(destination: Array, *others: Array) -> list[Array]:
    """Views with at least two axes, in the order of the destination's memory."""
    order = sorted(range(destination.ndim), key=lambda axis: -abs(destination.strides[axis]))
    views = collapse(*(array.permute(order) for array in (destination, *others)))
    chip = target()
    if chip is not None and chip.has(Feature.VECTOR_CORE) and views[0].ndim == 1 and destination.ndim > 1:
        # One long row would be laid out anew by XLA, which takes it minutes to compile.
        width = next((destination.shape[axis] for axis in order[::-1] if destination.shape[axis] > 1), 1)
        return [view.reshape(-1, width) for view in views]
    return [view[None] if view.ndim == 1 else view for view in views]


def copy(source: Array, out: Array | None = None, dtype: Any = None) -> Array:
    """Copies into `out`, to whose shape and dtype the source is converted, or else into a new contiguous array."""
    if out is None:
        out = empty(source.shape, source.dtype if dtype is None else dtype)
    if out.size:
        into, origin = _matrices(out, source.expand(out.shape))
        if 1 in origin.strides[:-2] and origin.strides[-1] != 1:
            axis = origin.strides.index(1)
            into, origin = into.movedim(axis, -2), origin.movedim(axis, -2)
        _COPY._record(current(), {"source": origin, "destination": into}, {}, {}, {})
    return out


def clear(array: Array) -> None:
    """Writes zeros."""
    if array.size:
        _ZERO._record(current(), {"destination": _matrices(array)[0]}, {}, {}, {})


Array._copy = copy
