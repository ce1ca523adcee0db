"""The product of 8-bit operands with scales."""

from __future__ import annotations

import pantile as pt
from pantile.ops.scaled import schedules
from pantile.ops.scaled.schedules import BLOCK


def scales_along(scale: pt.Tensor, span: pt.Span, shared: int, depth: pt.Tile | int) -> pt.Tile:
    """The scales of a span of rows or columns, of which `shared` have the same one, or all if it is -1."""
    if shared == 1:
        return scale[span, depth]
    if shared < 0:
        return scale[0, depth]
    return scale[span.start // shared if shared % span.size == 0 else span.index // shared, depth]


def column(x: pt.Tile) -> pt.Tile:
    return x[:, None] if x.ndim else x


@pt.kernel("m k, n k, i p, j q, n? -> m n", schedule=schedules.scaled)
def scaled_product(
    a: pt.Tensor,
    b: pt.Tensor,
    a_scale: pt.Tensor,
    b_scale: pt.Tensor,
    bias: pt.Tensor | None,
    c: pt.Tensor,
    *,
    shared: tuple[int, int],
    stepped: tuple[bool, bool],
    promote: bool,
    trick: str = "",
) -> None:
    """`a @ b.T`. Each operand's scales are `shared` among so many of its rows, and if `stepped` change along k.

    With `promote`, each step's product starts from zero and is then added in float32. That takes registers twice, so
    the columns are made in strips, which use the same ones for their products.
    """
    width = pt.tile_size("strip") if promote else pt.tile_size("n")
    m, n = pt.tile("m"), pt.tile("n", multiple_of=width)
    strips = [n[start : start + width] for start in pt.unroll(range(0, n.size, width))]
    sums = [pt.zeros((m, strip), pt.float32 if promote or a.dtype.is_float else pt.int32) for strip in strips]
    for k in pt.steps("k", size=BLOCK if any(stepped) else None):
        rows = column(scales_along(a_scale, m, shared[0], k.start // BLOCK)) if stepped[0] else 1.0
        factors = [scales_along(b_scale, s, shared[1], k.start // BLOCK) if stepped[1] else 1.0 for s in strips]
        left, rights = a[m, k], [b[strip, k].T for strip in strips]
        if "regs" in trick:
            left = left.bitcast(pt.uint8).bitcast(a.dtype)
        for i, right in enumerate(rights):
            if promote:
                sums[i] += pt.dot(left, right) * (rows * factors[i])
            else:
                sums[i] = pt.dot(left, right, sums[i])
    total = pt.concatenate([x.pad(0) for x in sums], 1) if len(sums) > 1 else sums[0]
    if not stepped[0]:
        total = total * column(scales_along(a_scale, m, shared[0], 0))
    if not stepped[1]:
        total = total * scales_along(b_scale, n, shared[1], 0)
    c[m, n] = total if bias is None else total + bias[n]
