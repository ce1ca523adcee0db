"""Warp-wide matrix instructions, as data."""

from __future__ import annotations

from dataclasses import dataclass

from pantile.ir.dtypes import DType
from pantile.ir.layout import Layout


@dataclass(frozen=True)
class MatrixInstruction:
    """`c[m, n] += a[m, k] @ b[k, n]`, with each operand spread over one warp. float32 operands mean TF32.

    With `widened`, the operands are cast to float32, and `name` is issued once for each element that a lane holds.
    """

    name: str
    dtypes: tuple[DType, DType]
    a: Layout
    b: Layout
    c: Layout
    widened: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.c.shape, self.a.shape[1])  # type: ignore[return-value]
