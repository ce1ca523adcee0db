"""GEMM on 8-bit operands with scales. The rows of both run along k."""

from __future__ import annotations

import math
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


def _scales(scale: pt.Tensor, dim: str, span: pt.Span, shared: int, depth: pt.Tile | int) -> pt.Tile:
    """Those of a span of an operand's rows, in one block along k: one for each row, or one for all."""
    if shared == 1:
        return scale[span, depth].pad(0)
    if shared < 0 or shared % span.size == 0:
        return scale[pt.span(dim, 0 if shared < 0 else span.start // shared, size=1), depth].pad(0)
    run = math.gcd(span.size, shared)  # of rows that lie in one block, wherever the span starts
    runs = scale[(span.start + pt.arange(span.size // run) * run) // shared, depth]
    return pt.full((span.size // run, run), runs[:, None], scale.dtype).reshape(span.size)


@pt.kernel("Operands, n? -> m n", schedule=schedules.scaled)
def scaled_gemm(
    operands: Operands, bias: pt.Tensor | None, c: pt.Tensor, *, scaling: Scaling, once: bool = False
) -> None:
    """A promoted sum takes registers twice, so its columns are made in strips, whose MMAs use the same ones in turn.

    A step may hold several blocks of k, whose MMAs all start before the first is used. `once` says that b is read once.
    """
    (a, b, a_scale, b_scale), (shared, stepped, promoted) = operands, scaling
    width = pt.tile_size("strip" if promoted else "n")
    m, n = pt.tile("m"), pt.tile("n", multiple_of=width)
    strips = [n[start : start + width] for start in pt.unroll(range(0, n.size, width))]
    dtype = pt.float32 if promoted or a.dtype.is_float else pt.int32
    sums = [pt.zeros((m, width if strips[1:] else n), dtype) for _ in strips]

    def weights(strip: pt.Span, block: pt.Span) -> pt.Tile:
        tile = pt.load(b, (strip, block), cache="once" if once else None)
        return (tile.pad(0, axis=0) if strips[1:] else tile).T

    def factors(block: pt.Span) -> list[pt.Tile | float]:
        depth = block.start // BLOCK
        rows = _scales(a_scale, "i", m, shared[0], depth)[:, None] if stepped[0] else 1.0
        return [rows * (_scales(b_scale, "j", strip, shared[1], depth) if stepped[1] else 1.0) for strip in strips]

    for k in pt.steps("k", multiple_of=BLOCK if any(stepped) else 1):
        blocks = [k[start : start + BLOCK] for start in pt.unroll(range(0, k.size, BLOCK))] if promoted else [k]
        loaded = [(a[m, block], [weights(strip, block) for strip in strips], factors(block)) for block in blocks]
        for i in pt.unroll(range(len(strips))):
            if promoted:
                parts = [(pt.dot(left, rights[i]), scales[i]) for left, rights, scales in loaded]
                sums[i] = sum((part * scale for part, scale in parts), sums[i])
            else:
                sums[i] = pt.dot(loaded[0][0], loaded[0][1][i], sums[i])
    rows = 1.0 if stepped[0] else _scales(a_scale, "i", m, shared[0], 0)[:, None]
    columns = 1.0 if stepped[1] else _scales(b_scale, "j", n, shared[1], 0)
    total = pt.concatenate(sums, 1) * (rows * columns)
    c[m, n] = total if bias is None else total + bias[n]
