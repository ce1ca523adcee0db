"""GEMMs in which each group of rows has a matrix of its own."""

from __future__ import annotations

import pantile as pt
from pantile.ops.gemm.kernels import accumulate
from pantile.ops.grouped_gemm import schedules
from pantile.ops.grouped_gemm.tiles import matrix, take


@pt.kernel("m k, e k n, t 4 -> m n", schedule=schedules.grouped_gemm)
def grouped_gemm(a: pt.Tensor, b: pt.Tensor, tiles: pt.Tensor, c: pt.Tensor, *, height: int) -> None:
    group, m, n = take(tiles, height)
    if m.extent > 0:
        acc = pt.zeros((m, n), pt.float32)
        for k in pt.steps("k", within=(0, pt.where(group < pt.size("e"), pt.size("k"), 0))):
            acc = accumulate(a[m, k], matrix(b, group, k, n, height), acc)
        c[m, n] = acc


@pt.kernel("m k, m n, e+1 -> e k n", schedule=schedules.grouped_gemm)
def grouped_outer(a: pt.Tensor, b: pt.Tensor, bounds: pt.Tensor, c: pt.Tensor) -> None:
    """`a.T @ b` over each group's rows."""
    group = pt.index("e")
    k, n = pt.tile("k n")
    acc = pt.zeros((k, n), pt.float32)
    for m in pt.steps(pt.span("m").narrow(bounds[group], bounds[group + 1])):
        acc = accumulate(a[m, k].T, b[m, n], acc)
    c[group, k, n] = acc
