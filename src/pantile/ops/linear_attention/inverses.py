"""The inverse of a chunk's triangle, by which the delta rule's tokens act on each other, and its condition."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pantile as pt
from pantile.ops.linear_attention import chunks
from pantile.ops.linear_attention.chunks import Sequences, halves

_ALIKE = 20
"""A row that adds up to so many times the largest `beta * |k|^2` has keys that are alike, however small beta is."""

_BLOCK_LEVELS = 4  # blocks of 16, which one warp multiplies


def _joined(inverse: pt.Tile, negated: pt.Tile, levels: range) -> pt.Tile:
    """At each level, joins the inverses of neighbouring diagonal blocks."""
    i, j = chunks.grid(negated.shape[-1])
    for level in pt.unroll(levels):
        corners = pt.dot(pt.dot(inverse, negated).astype(negated.dtype), inverse).astype(negated.dtype)
        inverse = pt.where((i >> level) ^ 1 == j >> level, corners, inverse)
    return inverse


def inverse(negated: pt.Tile, dtype: pt.DType) -> pt.Tile:
    """Of the identity minus the strictly lower part of a lower triangle. Its diagonal blocks come first, as a batch."""
    size, side = negated.shape[0], 1 << _BLOCK_LEVELS
    (i, j), places = chunks.grid(side), pt.arange(size // side)
    diagonal = places[:, None, None, None] == places[:, None]
    blocks = pt.sum(pt.where(diagonal, negated.pad(0).reshape(-1, side, size // side, side), 0.0), 2)
    inverse = pt.where(i == j, 1.0, pt.where(i ^ 1 == j, blocks, 0.0)).astype(dtype)
    inverse = _joined(inverse, blocks.astype(dtype), range(1, _BLOCK_LEVELS))
    inverse = pt.where(diagonal, inverse[:, :, None, :], 0).reshape(size, size)
    return _joined(inverse, negated.astype(dtype), range(_BLOCK_LEVELS, size.bit_length() - 1))


def precise_inverse(triangle: pt.Tile, dtype: pt.DType) -> list[pt.Tile]:
    """`inverse` in halves, and a step of Newton's iteration to mend what their rounding has grown to."""
    size = triangle.shape[0]
    i, j = chunks.grid(size)
    lower = pt.where(i > j, -triangle, 0.0)
    negated = halves(-lower, dtype)
    inverse = halves(pt.where(i == j, 1.0, 0.0) - pt.where(i ^ j == 1, lower, 0.0), dtype)
    for level in range(1, size.bit_length() - 1):
        chosen = ((i >> level) ^ 1) == j >> level
        left = halves(chunks.dot(inverse, [pt.where(chosen, x, 0) for x in negated]), dtype)
        inverse = [pt.where(chosen, *pair) for pair in zip(halves(chunks.dot(left, inverse), dtype), inverse)]
    residual = pt.where(i == j, 1.0, 0.0) - inverse[0] - inverse[1]
    for x in inverse:
        residual = chunks.dot([x], negated, residual)
    return halves(pt.dot(residual.astype(dtype), inverse[0], inverse[0] + inverse[1]), dtype)


def condition(triangle: pt.Tile, most: float) -> pt.Tile:
    """Of a negated triangle that has each token's `beta * |k|^2` on its diagonal.

    It is well if the other magnitudes in each row add up to no more than `most`, and its keys are not alike.
    """
    own = -chunks.diagonal(triangle)
    is_well = pt.sum(pt.abs(triangle), 1) - own <= pt.minimum(most, _ALIKE * pt.max(own))
    return pt.max(pt.where((own >= 0) & (own <= 2), pt.where(is_well, chunks.WELL, chunks.ILL), chunks.GROWING))


def for_ill_chunks(
    solve: Callable[..., None], sequences: Sequences, ill: Any, any_ill: Any, program: Any, size: int, group: int
) -> None:
    """Calls `solve(tokens, slot, h)` for each ill-conditioned chunk, and says which heads of which sequences have any.

    Most often there are none, so the grid is small: a sequence's group of heads has the programs along p.
    """
    b, g, p = program
    whole, first = sequences.whole(b, size)
    count, found = pt.cdiv(whole.extent, size), pt.full((), False)
    for h in range(g * group, (g + 1) * group):
        for slots in pt.steps(pt.span("c").narrow(first, first + count)):
            found |= pt.any(ill[slots, h] != 0)
    if p == 0:
        any_ill[b, g] = found
    for task in range(p, count * group if found else 0, pt.size("p")):
        n, h = task // group, g * group + task % group
        if ill[first + n, h] != 0:
            solve(pt.span("t", whole.start + n * size, size=size).narrow(stop=whole.stop), first + n, h)
