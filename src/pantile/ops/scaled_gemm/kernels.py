"""GEMM on 8-bit operands with scales. The rows of both run along k."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.scaled_gemm import schedules
from pantile.ops.scaled_gemm.scaling import BLOCK, Scaling


@pt.bundle("m k, n k, i p, j q")
class Operands(NamedTuple):
    a: Any
    b: Any
    a_scale: Any
    b_scale: Any


def _scales(scale: pt.Tensor, span: pt.Span, shared: int, depth: pt.Tile | int) -> pt.Tile:
    """Those of a span of an operand's rows, in one block along k."""
    if shared == 1:
        return scale[span, depth].pad(0)
    if shared < 0:
        return scale[0, depth]
    return scale[span.start // shared if shared % span.size == 0 else span.index.pad(0) // shared, depth]


def _column(x: pt.Tile) -> pt.Tile:
    return x[:, None] if x.ndim else x


def _multiply(operands: Operands, inner: pt.Span, scaling: Scaling) -> tuple[pt.Span, pt.Span, pt.Tile]:
    """This program's spans and its tile of `a @ b.T`.

    A promoted sum takes registers twice, so its columns are made in strips, whose MMAs use the same ones in turn.
    """
    (a, b, a_scale, b_scale), (shared, stepped, promoted) = operands, scaling
    width = pt.tile_size("strip" if promoted else "n")
    m, n = pt.tile("m"), pt.tile("n", multiple_of=width)
    strips = [n[start : start + width] for start in pt.unroll(range(0, n.size, width))]
    sums = [pt.zeros((m, width), pt.float32 if promoted or a.dtype.is_float else pt.int32) for _ in strips]

    def step_scales(depth: pt.Tile) -> list[pt.Tile | float]:
        rows = _column(_scales(a_scale, m, shared[0], depth)) if stepped[0] else 1.0
        return [rows, *[_scales(b_scale, strip, shared[1], depth) if stepped[1] else 1.0 for strip in strips]]

    ahead = step_scales(inner.start // BLOCK)
    for k in pt.steps(inner, size=BLOCK if any(stepped) else None):
        left, rights = a[m, k], [b[strip, k].pad(0, axis=0).T for strip in strips]
        for i, right in enumerate(rights):
            if not promoted:
                sums[i] = pt.dot(left, right, sums[i])
                continue
            part = pt.dot(left, right)
            if i == 0 and any(stepped):  # while that runs, ask for the next step's scales
                factors = [ahead[0] * columns for columns in ahead[1:]]
                ahead = step_scales(k.start // BLOCK + 1)
            sums[i] += part * factors[i] if any(stepped) else part
    rows = 1.0 if stepped[0] else _column(_scales(a_scale, m, shared[0], 0))
    columns = 1.0 if stepped[1] else _scales(b_scale, n, shared[1], 0)
    return m, n, pt.concatenate(sums, 1) * (rows * columns)


@pt.kernel("Operands, n? -> m n", schedule=schedules.scaled)
def scaled_gemm(operands: Operands, bias: pt.Tensor | None, c: pt.Tensor, *, scaling: Scaling) -> None:
    m, n, total = _multiply(operands, pt.span("k"), scaling)
    c[m, n] = total if bias is None else total + bias[n]


@pt.kernel("Operands -> s m n", schedule=schedules.scaled)
def scaled_gemm_split_k(operands: Operands, partials: pt.Tensor, *, scaling: Scaling) -> None:
    split, inner = pt.split("k", over="s", size=BLOCK if any(scaling.stepped) else None)
    m, n, total = _multiply(operands, inner, scaling)
    partials[split, m, n] = total
