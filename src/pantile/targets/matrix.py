"""Warp-wide matrix instructions, as data."""

from __future__ import annotations

from dataclasses import dataclass

from pantile.ir.dtypes import DType, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int8
from pantile.ir.layout import Layout, registers, threads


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


def _mma_sync(a: DType, b: DType, suffix: str) -> MatrixInstruction:
    word = 4 // a.bytes  # elements in a register
    row, inner = threads(8, 4), (registers(word, 1), threads(4, 1))
    return MatrixInstruction(
        f"mma.sync.aligned.m16n8k{8 * word}.row.col.{suffix}",
        (a, b),
        a=Layout.of((row, registers(2, word)), (*inner, registers(2, 2 * word))),
        b=Layout.of((*inner, registers(2, word)), (row,)),
        c=Layout.of((row, registers(2, 2)), (registers(2, 1), threads(4, 1))),
    )


MMA_SYNC = (
    _mma_sync(float16, float16, "f32.f16.f16.f32"),
    _mma_sync(bfloat16, bfloat16, "f32.bf16.bf16.f32"),
    _mma_sync(float32, float32, "f32.tf32.tf32.f32"),
    _mma_sync(int8, int8, "s32.s8.s8.s32"),
)
_FP8 = {float8_e4m3fn: "e4m3", float8_e5m2: "e5m2"}
MMA_SYNC_FP8 = tuple(_mma_sync(a, b, f"f32.{_FP8[a]}.{_FP8[b]}.f32") for a in _FP8 for b in _FP8)
