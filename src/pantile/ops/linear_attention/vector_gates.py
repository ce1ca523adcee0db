"""The work within a chunk, and its gradients, where each column of k has a gate: GLA.

The score of token i on an earlier token j is the sum over columns of q_i k_j exp(the gates after j, up to i). Halving
the chunk again and again, there is one level at which i and j lie in the two halves of one block. The exponent is cut
at that block's middle into two sums, neither above 0, which go to q_i and k_j. A level is then one GEMM. Each sum
is made from its own gates alone, by a GEMM with a matrix of 0 and 1.
"""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops.linear_attention import chunks, schedules
from pantile.ops.linear_attention.chunks import Sequences, States, halves


def to_middle(i: pt.Tile, j: pt.Tile, half: Any) -> pt.Tile:
    """Whether gate j lies between token i and the middle of its block."""
    middle = (i | half) & -half
    return between(pt.minimum(i + 1, middle), pt.maximum(i + 1, middle), j)


def _reaching(i: pt.Tile, j: pt.Tile, half: Any) -> pt.Tile:
    """`to_middle(j, i, half)`: whether gate i lies between token j and the middle of its block."""
    start, asks = i & -half, i & half != 0
    return between(pt.where(asks, i, start), pt.where(asks, start + half, i), j)


def _opposite(i: pt.Tile, j: pt.Tile, half: Any) -> pt.Tile:
    """Whether two tokens lie in the two halves of one block."""
    start = (i ^ half) & -half
    return between(start, start + half, j)


def between(first: pt.Tile, stop: pt.Tile, x: pt.Tile) -> pt.Tile:
    """In one comparison for each element."""
    return (x - first).bitcast(pt.uint32) < (stop - first).bitcast(pt.uint32)


def cut(gates: pt.Tile, dtype: pt.DType) -> list[pt.Tile]:
    """Operands that add up to the gates, closely enough for results in `dtype`."""
    kept = pt.maximum(gates, chunks.TOTAL_DECAY)
    if dtype is pt.float32 or gates.dtype is pt.float32:
        return halves(kept, pt.float32 if dtype is pt.float32 else pt.bfloat16)
    return [kept.astype(gates.dtype)]


def sums(chosen: pt.Tile, pieces: list[pt.Tile], total: Any = None) -> Any:
    """Adds to each row of `total` the rows of the pieces that it has chosen."""
    ones = pt.where(chosen, 1.0, 0.0).astype(pieces[0].dtype)
    for piece in pieces:
        total = pt.dot(ones, piece, total)
    return total


def decay(chosen: pt.Tile, pieces: list[pt.Tile]) -> pt.Tile:
    return chunks.decay(sums(chosen, pieces))


@pt.kernel(
    "Sequences, t h k, t h k, t h k"
    f" -> c h m m: q, c h m m: q?, t h k: q, t h k: q, {chunks.FACTORS}: float32?, c h k: float32",
    schedule=schedules.mix_vector,
)
def mix_vector(
    sequences: Sequences,
    q: pt.Tensor,
    k: pt.Tensor,
    g: pt.Tensor,
    mixes: pt.Tensor,
    mix_rests: pt.Tensor | None,
    asking: pt.Tensor,
    writing: pt.Tensor,
    factors: pt.Tensor | None,
    throughs: pt.Tensor,
    scale: float,
    *,
    size: int,
    side: int | None,
) -> None:
    """`asking` and `writing` are q and k with the decays from the chunk's start and to its end.

    The scale goes into `factors` if they are given, and else into `asking`.
    """
    (_, tokens, slot), h = sequences.chunk(size), pt.index("h")
    if tokens.extent > 0:
        (i, j), mix = chunks.grid(size), pt.zeros((size, size), pt.float32)
        for columns in pt.steps("k", size=side):
            queries, keys, gates = (x[tokens, h, columns].pad(0) for x in (q, k, g))
            pieces = cut(gates, q.dtype)
            throughs[slot, h, columns] = chunks.decay(pt.sum(gates, 0))
            asking[tokens, h, columns] = queries * decay(j <= i, pieces) * (scale if factors is None else 1.0)
            writing[tokens, h, columns] = keys * decay(j > i, pieces)
            mix += pt.where(i == j, pt.dot(queries, keys.T), 0.0)
            for level in range(size.bit_length() - 1):
                half = 1 << level
                x = (pt.where(i & half != 0, queries, keys) * decay(to_middle(i, j, half), pieces)).astype(q.dtype)
                mix += pt.where(_opposite(i, j, half), pt.dot(x, x.T), 0.0)
        own = pt.span("m", size=size)
        mixes[slot, h, own, own] = mix = pt.where(i >= j, mix * scale, 0.0)
        if factors is not None:
            factors[slot, h, chunks.READ_Q, own], factors[slot, h, chunks.WRITE, own] = scale, 1.0
        if mix_rests is not None:
            mix_rests[slot, h, own, own] = mix - mix.astype(q.dtype)


@pt.kernel(
    "Sequences, t h k, t h k, t h k, c h k, t h v, t h v, States -> t h k: q, t h k: q, t h k: g",
    schedule=schedules.vector_gradients,
)
def vector_gradients(
    sequences: Sequences,
    q: pt.Tensor,
    k: pt.Tensor,
    g: pt.Tensor,
    throughs: pt.Tensor,
    values: pt.Tensor,
    do: pt.Tensor,
    saved: States,
    dq: pt.Tensor,
    dk: pt.Tensor,
    dg: pt.Tensor,
    scale: float,
    *,
    size: int,
    side: int | None,
) -> None:
    """A gate's gradient comes back through the same matrices of 0 and 1, so nothing in it cancels.

    It passes through two more GEMMs than the others do, so their operands are taken in halves.
    """
    (_, tokens, slot), h, columns = sequences.chunk(size), pt.index("h"), pt.tile("k", size=side)
    if tokens.extent > 0:
        dmix, transposed = pt.zeros((size, size), pt.float32), pt.zeros((size, size), pt.float32)
        asking, writing = pt.zeros((size, columns.size), pt.float32), pt.zeros((size, columns.size), pt.float32)
        kept = pt.zeros(columns.size, pt.float32)
        for v in pt.steps("v", size=side):
            at = slot, h, v, columns
            before, after = saved.load(at)
            written, grad = values[tokens, h, v].pad(0), do[tokens, h, v].pad(0)
            dmix, transposed = pt.dot(grad, written.T, dmix), pt.dot(written, grad.T, transposed)
            asking, writing = pt.dot(grad, before, asking), pt.dot(written, after, writing)
            kept += pt.sum(saved.product(at, before, after), 0)

        i, j = chunks.grid(size)
        queries, keys, gates = (x[tokens, h, columns].pad(0) for x in (q, k, g))
        pieces, both = cut(gates, q.dtype), pt.where(i >= j, dmix, transposed) * scale
        itself = pt.sum(pt.where(i == j, dmix, 0.0), 1, keepdims=True) * scale

        asking, writing = asking * decay(j <= i, pieces) * scale, writing * decay(j > i, pieces)
        dgates = sums(i > j, halves(keys * writing, q.dtype), sums(i <= j, halves(queries * asking, q.dtype)))
        asking, writing = asking + itself * keys, writing + itself * queries
        for level in range(size.bit_length() - 1):
            half = 1 << level
            asks, left = i & half != 0, decay(to_middle(i, j, half), pieces)
            x = (pt.where(asks, queries, keys) * left).astype(q.dtype)
            dx = pt.zeros(x.shape, pt.float32)
            for each in halves(pt.where(_opposite(i, j, half), both, 0.0), q.dtype):
                dx = pt.dot(each, x, dx)
            dx = dx * left
            dgates = sums(_reaching(i, j, half), halves(pt.where(asks, queries, keys) * dx, q.dtype), dgates)
            asking, writing = pt.where(asks, asking + dx, asking), pt.where(asks, writing, writing + dx)
        dq[tokens, h, columns], dk[tokens, h, columns] = asking, writing
        dg[tokens, h, columns] = dgates + (kept * throughs[slot, h, columns].pad(0))[None, :]
