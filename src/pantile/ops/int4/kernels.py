"""GEMM with packed weights, and their unpacking."""

from __future__ import annotations

from collections.abc import Callable

import pantile as pt
from pantile.ops._indices import nan_unless
from pantile.ops.int4 import codes, schedules


def accumulate(
    rows: Callable[[pt.Span], pt.Tile], k: pt.Span, values: pt.Tile, scale: pt.Tile, acc: pt.Tile
) -> pt.Tile:
    """Adds the product of `rows(k)` and what `codes.load` gave. A group's scale multiplies its sum.

    The schedule's `abreast` is how many groups' MMAs start before the first is used.
    """
    groups, sums = scale.shape[1], []
    for g in pt.unroll(range(groups)):
        columns = slice(g * k.size // groups, (g + 1) * k.size // groups)
        sums.append((pt.dot(rows(k[columns]).pad(0, 1), values[:, columns].T), scale[:, g : g + 1].T))
        if len(sums) == pt.tile_size("abreast") or g == groups - 1:
            acc, sums = sum((total * factor for total, factor in sums), acc), []
    return acc


@pt.kernel("m k, Packed, n? -> m n", schedule=schedules.gemm)
def int4_gemm(
    x: pt.Tensor, weight: codes.Packed, bias: pt.Tensor | None, y: pt.Tensor, *, group: int | None, once: bool = False
) -> None:
    """No weight is rounded."""
    n, m = pt.tile("n m")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = accumulate(lambda k: x[m, k], k, *codes.load(weight, n, k, group, x.dtype, once), acc)
    y[m, n] = acc if bias is None else acc + bias[n]


@pt.kernel("m k, Packed, n? -> m n", schedule=schedules.gemm)
def int4_tall_gemm(
    x: pt.Tensor, weight: codes.Packed, bias: pt.Tensor | None, y: pt.Tensor, *, group: int | None, once: bool = False
) -> None:
    """With many rows it is cheaper to scale the weights than their sums, which then need registers only once."""
    n, m = pt.tile("n m")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k].pad(0, 1), codes.rounded(weight, n, k, group, x.dtype, once).T, acc)
    y[m, n] = acc if bias is None else acc + bias[n]


@pt.kernel("Packed, k? -> n k", schedule=schedules.UNPACK)
def int4_unpack(weight: codes.Packed, order: pt.Tensor | None, matrix: pt.Tensor, *, group: int | None) -> None:
    n, k = pt.tile("n k")
    matrix[n, k if order is None else order[k]] = codes.rounded(weight, n, k, group, matrix.dtype)


@pt.kernel("m c, k -> m k")
def int4_reorder(x: pt.Tensor, order: pt.Tensor, y: pt.Tensor) -> None:
    """Padding in `order` lies outside x, and so gives 0."""
    m, k = pt.tile("m k")
    columns = order[k]
    valid = (columns >= 0) & (columns < pt.size("k"))
    pt.check(valid, "int4_linear: order must hold columns of x", got=columns, interpreter_only=True)
    y[m, k] = nan_unless(valid[None, :], x[m, columns])
