"""Warp-wide matrix instructions, as data."""

from __future__ import annotations

from dataclasses import dataclass

from pantile.ir.dtypes import DType
from pantile.ir.layout import Layout


@dataclass(frozen=True)
class MatrixInstruction:
    """`c[m, n] += a[m, k] @ b[k, n]`, with each operand spread over one warp. float32 operands mean TF32."""

    name: str
    dtypes: tuple[DType, DType]
    a: Layout
    b: Layout
    c: Layout

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.c.shape, self.a.shape[1])  # type: ignore[return-value]
