"""Global memory: the caller's arrays, addressed by element offsets as a GPU would address them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pantile.ir.core import Op
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import Arguments, Program, TensorParam
from pantile.simulator.arrays import Array
from pantile.simulator.errors import SimulationError
from pantile.simulator.races import Shadow


class Tensor:
    """A strided view. Only its own elements are ever touched, so its strides may span unmapped memory.

    A `place` is an offset from the element with the lowest address. A `rank` counts distinct elements by address.
    """

    def __init__(self, param: TensorParam, array: Array) -> None:
        if array.dtype != param.dtype.numpy or array.ndim != len(param.dims):
            got = f"{array.dtype}{list(array.shape)}"
            raise ValueError(f"{param.name} must be {param.dtype} of rank {len(param.dims)}, got {got}")
        self.name, self.dtype, self.itemsize = param.name, param.dtype, param.dtype.bytes
        if array.size and any(step % self.itemsize for step in array.strides):
            raise ValueError(f"{param.name} must have strides of whole elements, got {array.strides} bytes")
        self.writable = param.writable and array.flags.writeable
        self.shape = array.shape
        self.strides = [step // self.itemsize for step in array.strides]
        self.address = array.ctypes.data
        moving = [(step, size) for step, size in zip(self.strides, self.shape) if step and size > 1]
        self._origin = sum(-step * (size - 1) for step, size in moving if step < 0)
        self.low = self.address - self._origin * self.itemsize
        self._axes: list[tuple[int, int]] = []  # (stride, size), fastest first
        self._table: Array | None = None  # every place, where axes interleave
        span, nested = 1, True
        for step, size in sorted((abs(step), size) for step, size in moving):
            nested &= step >= span
            span += step * (size - 1)
            if self._axes and step == self._axes[-1][0] * self._axes[-1][1]:
                self._axes[-1] = self._axes[-1][0], self._axes[-1][1] * size
            else:
                self._axes.append((step, size))
        self._span = span if array.size else 0
        self.high = self.low + self._span * self.itemsize
        self.count = int(np.prod([size for _, size in self._axes])) if array.size else 0
        if array.size and not nested:
            self._table = np.unique(self.places())
            self.count = len(self._table)
        ascending = np.flip(array[None], tuple(axis + 1 for axis, step in enumerate(self.strides) if step < 0))
        self._flat = as_strided(ascending.view(f"u{self.itemsize}"), (self._span,), (self.itemsize,))
        self._runs: dict[int, Array] = {}
        self.written = False
        self.shadow: Shadow | None = None  # only if the kernel writes it, or something that it overlaps
        self.aliased: Array | None = None  # the shadow's cells for each rank, when it serves several tensors

    def places(self) -> Array:
        """The place of each rank."""
        if self._table is not None:
            return self._table
        places = np.zeros(1, np.int64)
        for step, size in self._axes:
            places = (np.arange(size)[:, None] * step + places).reshape(-1)
        return places

    def runs(self, width: int) -> Array:
        """For each place, the `width` elements from there as one opaque item."""
        if width not in self._runs:
            shape, kind = (self._span - width + 1,), f"V{width * self.itemsize}"
            self._runs[width] = np.ndarray(shape, kind, self._flat, 0, (self.itemsize,))
        return self._runs[width]

    def locate(self, op: Op, offsets: Array, width: int, threads: Array) -> tuple[Array, Array]:
        """The places and ranks of runs of `width` elements. `threads` has one entry for each, or one for all."""
        places = offsets + self._origin if self._origin else offsets
        if self.count == self._span and places.min() >= 0 and places.max() <= self.count - width:
            return places, places
        ranks, outside = self._rank(places)
        if width > 1:
            last, beyond = self._rank(places + (width - 1))
            outside |= beyond | (last - ranks != width - 1)
        if outside.any():
            at = int(outside.argmax())
            what = f"element offset {offsets[at]}" if width == 1 else f"{width} elements at offset {offsets[at]}"
            raise SimulationError(
                "bounds",
                f"{op.name} by thread {threads[at % len(threads)]} touches {what}, outside {self.name} "
                f"(shape {list(self.shape)}, strides {self.strides})",
                op.location,
            )
        return places, ranks

    def cells(self, ranks: Array, width: int) -> Array:
        elements = ranks[:, None] + np.arange(width)
        return elements if self.aliased is None else self.aliased[elements].reshape(len(ranks), -1)

    def check_writable(self, op: Op) -> None:
        if not self.writable:
            raise SimulationError("read-only", f"{op.name} writes {self.name}, which is read-only", op.location)

    def _rank(self, places: Array) -> tuple[Array, Array]:
        outside = (places < 0) | (places >= self._span)
        if self._table is not None:
            found = np.minimum(np.searchsorted(self._table, places), self.count - 1)
            return found, outside | (self._table[found] != places)
        ranks = np.zeros_like(places)
        for step, size in reversed(self._axes):
            index = places // step
            places = places - index * step
            outside |= index >= size
            ranks = ranks * size + index
        return ranks, outside | (places != 0)


def bind(program: Program, arguments: Arguments, ops: list[Op]) -> dict[str, Tensor]:
    tensors = {name: Tensor(param, arguments.tensors[name]) for name, param in program.tensors.items()}
    for op in ops:
        if Effect.WRITE_GLOBAL in OPS[op.name].effects:
            tensors[program.tensor_of(op)].written = True
    return tensors


def watch(tensors: Iterable[Tensor]) -> None:
    """Gives a shadow to those that are written. Those that overlap share one, so races between aliases are found."""
    regions: list[list[Tensor]] = []
    for tensor in sorted((tensor for tensor in tensors if tensor.count), key=lambda tensor: tensor.low):
        if regions and tensor.low < max(other.high for other in regions[-1]):
            regions[-1].append(tensor)
        else:
            regions.append([tensor])
    for region in regions:
        if any(tensor.written for tensor in region):
            alike = len({(each.low, each.itemsize, *each._axes) for each in region}) == 1
            shadow = Shadow(region[0].count if alike else _share_cells(region), private=False)
            for tensor in region:
                tensor.shadow = shadow


def _share_cells(region: list[Tensor]) -> int:
    unit = min(tensor.itemsize for tensor in region)
    starts = [(t.low + t.places() * t.itemsize)[:, None] + np.arange(0, t.itemsize, unit) for t in region]
    ordered = np.sort(np.concatenate([each.reshape(-1) for each in starts]), kind="stable")
    table = ordered[np.diff(ordered, prepend=-1) > 0]
    for tensor, each in zip(region, starts):
        tensor.aliased = np.searchsorted(table, each)
    return len(table)
