"""How a tile lies in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pantile.ir.dtypes import DType
from pantile.ir.program import ALIGNMENT

SWIZZLES = (128, 64, 32)


@dataclass(frozen=True)
class SharedTile:
    """The last axis in `order` runs along rows; the others, slowest first, number the rows.

    Rows are cut into panels of `panel` elements, and each panel holds its part of every row. With a `swizzle`, a
    panel is that many bytes wide and its 16-byte pieces are permuted by the address bits from 7 up, so that a
    column of eight pieces meets every bank. TMA writes this form and the tensor cores read it.
    A tile that neither touches may have `own_flips` in place of that permutation.
    """

    dtype: DType
    shape: tuple[int, ...]
    order: tuple[int, ...]
    panel: int
    swizzle: int = 0
    own_flips: tuple[tuple[int, int], ...] | None = None

    @staticmethod
    def swizzled(dtype: DType, shape: Sequence[int], inner: int, granule: int = 0) -> SharedTile:
        """The widest swizzle whose panels divide the rows and `granule`; none if the shape allows none."""
        plain = SharedTile.plain(dtype, shape, inner)
        width = math.gcd(plain.columns, granule) * dtype.bytes
        swizzle = next((size for size in SWIZZLES if width % size == 0), 0) if plain.rows % 8 == 0 else 0
        return replace(plain, panel=swizzle // dtype.bytes, swizzle=swizzle) if swizzle else plain

    @staticmethod
    def plain(dtype: DType, shape: Sequence[int], inner: int) -> SharedTile:
        order = (*(axis for axis in range(len(shape)) if axis != inner), inner)
        return SharedTile(dtype, tuple(shape), order, shape[inner])

    @property
    def inner(self) -> int:
        return self.order[-1]

    @property
    def columns(self) -> int:
        return self.shape[self.inner]

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.columns

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.panel * self.dtype.bytes

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * self.dtype.bytes

    @property
    def align(self) -> int:
        return max(8 * self.swizzle, 128)

    @property
    def slot_bytes(self) -> int:
        """Bytes from one such tile to the next."""
        return -(-self.bytes // self.align) * self.align

    @property
    def swizzle_mask(self) -> int:
        """The address bits that are flipped by the bits three places above them."""
        return max(self.swizzle - 16, 0)

    @property
    def flips(self) -> tuple[tuple[int, int], ...]:
        """Pairs of a shift and a mask: the address bits in the mask are flipped by those so many places above."""
        return ((3, self.swizzle_mask),) if self.own_flips is None else self.own_flips

    @property
    def piece(self) -> int:
        """The most elements that one access can move."""
        return math.gcd(math.gcd(ALIGNMENT, *(mask for _, mask in self.flips)) // self.dtype.bytes, self.panel)

    def row_strides(self) -> dict[int, int]:
        """Bytes between neighbours along each axis but the inner one."""
        strides, stride = {}, self.panel * self.dtype.bytes
        for axis in reversed(self.order[:-1]):
            strides[axis] = stride
            stride *= self.shape[axis]
        return strides

    def linear(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Byte offsets of `[..., axis]` positions, before the swizzle."""
        column = positions[..., self.inner]
        offset = column // self.panel * self.panel_bytes + column % self.panel * self.dtype.bytes
        for axis, stride in self.row_strides().items():
            offset = offset + positions[..., axis] * stride
        return np.asarray(offset, np.int64)

    def offsets(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        offsets = linear = self.linear(positions)
        for shift, mask in self.flips:
            offsets = offsets ^ (linear >> shift & mask)
        return offsets

    def matrix(self) -> SharedTile | None:
        """The same bytes, seen with all axes but the last merged. None unless they lie in that order."""
        if len(self.shape) == 2:
            return self
        in_order = self.order == tuple(range(len(self.shape)))
        return replace(self, shape=(self.rows, self.columns), order=(0, 1)) if in_order else None

    def transpose(self, order: Sequence[int]) -> SharedTile:
        """The same bytes, seen as the transposed tile."""
        shape = tuple(self.shape[axis] for axis in order)
        return replace(self, shape=shape, order=tuple(order.index(axis) for axis in self.order))
