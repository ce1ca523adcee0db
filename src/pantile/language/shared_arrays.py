"""A thread-level kernel's arrays in shared memory: how they lie there, and views of their parts."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

from pantile.ir import integers
from pantile.ir.core import Type
from pantile.ir.dtypes import DType, int32
from pantile.ir.program import Buffer
from pantile.ir.shared_tile import SWIZZLES
from pantile.language.context import current, error
from pantile.language.tiles import Operand, Tile, as_scalar, as_tile, static

_SWIZZLED_ROWS = 8  # after which a swizzle repeats


class SharedView:
    """Row-major, unless it has a swizzle: each matrix of its last two axes is then laid out as a `SharedTile` is."""

    __slots__ = ("_buffer", "_offset", "_panel_bytes", "_swizzle", "_transposed", "dtype", "shape")

    def __init__(self, name: str, shape: tuple[int, ...], dtype: DType, swizzle: int) -> None:
        if swizzle not in (0, *SWIZZLES):
            raise error(f"swizzle must be 0, 32, 64 or 128 bytes, got {swizzle}")
        if swizzle and (len(shape) < 2 or shape[-2] % _SWIZZLED_ROWS or shape[-1] * dtype.bytes % swizzle):
            raise error(
                f"a swizzle of {swizzle} bytes needs a multiple of {_SWIZZLED_ROWS} rows, each a multiple of "
                f"{swizzle} bytes long, got {dtype}{list(shape)}"
            )
        self.shape, self.dtype, self._swizzle, self._transposed = shape, dtype, swizzle, False
        self._buffer = Buffer(name, math.prod(shape) * dtype.bytes, max(_SWIZZLED_ROWS * swizzle, 16))
        self._offset: Tile | int = 0
        self._panel_bytes = shape[-2] * swizzle if swizzle else 0

    def _but(self, **changes: Any) -> Self:
        if self._transposed:
            raise error("a transposed array is only for wgmma, so take .T last")
        other = copy.copy(self)
        for name, value in changes.items():
            setattr(other, name, value)
        return other

    @property
    def bytes(self) -> int:
        """Its size, which is what a TMA load of it brings."""
        return math.prod(self.shape) * self.dtype.bytes

    @property
    def T(self) -> Self:
        """A matrix with its axes swapped, as an operand of `wgmma`."""
        if len(self.shape) != 2:
            raise error(f".T needs a matrix, got {self!r}; choose one with .at(...)")
        return self._but(_transposed=True)

    def at(self, *index: Operand) -> Self:
        """The part at these positions of its first axes, such as one stage of a pipeline."""
        if not 0 < len(index) <= len(self.shape) - (2 if self._swizzle else 1):
            raise error(f"at({len(index)} positions) would leave no {'matrix' if self._swizzle else 'row'} of {self!r}")
        positions = [as_scalar(each, "a position") for each in index]
        return self._but(shape=self.shape[len(index) :], _offset=self._linear(positions))

    def rows(self, start: Operand, count: int) -> Self:
        """`count` rows of a matrix from `start`. With a swizzle, both are multiples of 8."""
        first, grain = as_scalar(start, "start"), _SWIZZLED_ROWS if self._swizzle else 1
        if len(self.shape) != 2 or not 0 < static(count, "count") <= self.shape[0]:
            raise error(f"rows needs a matrix with at least {count} rows, got {self!r}")
        if count % grain or not integers.is_multiple(first._value, grain):
            raise error(f"the start and the count of a swizzled array's rows must be known multiples of {grain}")
        return self._but(shape=(int(count), self.shape[1]), _offset=self._linear([first]))

    def _linear(self, positions: Sequence[Tile]) -> Tile:
        """Bytes from the buffer's start to a position on its first axes, before the swizzle."""
        total, rank = as_tile(self._offset, int32), len(self.shape)
        for axis, position in enumerate(each.astype(int32) for each in positions):
            if not self._swizzle or axis < rank - 2:
                total += position * (math.prod(self.shape[axis + 1 :]) * self.dtype.bytes)
            elif axis == rank - 2:
                total += position * self._swizzle
            else:
                panel, within = divmod(position * self.dtype.bytes, self._swizzle)
                total += panel * self._panel_bytes + within
        return total

    def _start(self) -> Tile:
        """The address of its first element, which no swizzle moves."""
        return base_of(self._buffer) + self._offset

    def _address(self, positions: Sequence[Tile]) -> Tile:
        if self._transposed:
            raise error("a transposed array is only for wgmma; index the array itself")
        offset = self._linear(positions)
        return base_of(self._buffer) + (offset ^ (offset >> 3 & self._swizzle - 16) if self._swizzle else offset)

    def __repr__(self) -> str:
        return f"a shared array {self.dtype}{list(self.shape)}" + ".T" * self._transposed


def base_of(buffer: Buffer) -> Tile:
    base = current().builder.value("shared_address", (), Type(int32), buffer=buffer)
    return Tile(integers.assume(base, divisor=buffer.align))
