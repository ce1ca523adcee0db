"""The gradients of q, k, g and beta by the delta rule, where each column of k has a gate. See `vector_delta`."""

from __future__ import annotations

import pantile as pt
from pantile.ops.linear_attention import chunks, levels, scalar_gradients, schedules, vector_gates
from pantile.ops.linear_attention.chunks import ASK, FACTORS, PARTIALS, READ_K, WRITE, Sequences, States
from pantile.ops.linear_attention.gates import Gates
from pantile.ops.linear_attention.scalar_gradients import Tokens


@pt.kernel(
    f"Sequences, t g k, t g k, Gates, c h, {FACTORS}, c h k, Tokens, States"
    f" -> t h k: q, t h k: q, t h k: dtype, {PARTIALS}",
    schedule=schedules.vector_delta_gradients,
)
def vector_delta_gradients(
    sequences: Sequences,
    q: pt.Tensor,
    k: pt.Tensor,
    g: Gates,
    ill: pt.Tensor,
    factors: pt.Tensor,
    throughs: pt.Tensor,
    left: Tokens,
    saved: States,
    dq: pt.Tensor,
    dk: pt.Tensor,
    dg: pt.Tensor,
    dbeta: pt.Tensor | None,
    *,
    size: int,
    side: int | None,
    width: int,
    group: int,
    dtype: pt.DType,
    precise: bool,
) -> None:
    """Those of q and k for each value head, with the norms as constants, and each tile of k's partial sums for beta.

    A term between two tokens passes the gates after the earlier, up to the later. So it is added to `passing` at the
    later and taken away at the earlier, and a gate's gradient is the sum from its token on. Both come from the same
    rounded operands, and terms that pass no gate are left out, so what cancels is exact and no larger than what stays.
    """
    (_, tokens, slot), h, columns = sequences.chunk(size), pt.index("h"), pt.tile("k", size=width)
    if tokens.extent <= 0 or (ill[slot, h] != chunks.WELL) != precise:
        return
    (i, j), own = chunks.grid(size), pt.span("m", size=size).pad()
    sums = scalar_gradients.sum_over_values(left, saved, tokens, slot, h, columns, side, by_columns=True)
    read_q, write, read_k = (factors[slot, h, row, own][:, None] for row in (ASK, WRITE, READ_K))
    queries, keys = (x[tokens, h // group, columns].pad(0) for x in (q, k))
    pieces = vector_gates.cut(g.of_chunk(tokens, h, columns), q.dtype)

    into = vector_gates.decay(j <= i, pieces)
    asking, reading = sums.asking * into * read_q, sums.reading * into * -read_k
    writing = sums.writing * vector_gates.decay(j > i, pieces)  # without WRITE, since beta may be 0
    outgoing = pt.where(i < tokens.extent - 1, writing * keys * write, 0.0)
    at_end = pt.sum(outgoing, 0) + sums.kept * throughs[slot, h, columns].pad(0)
    passing = queries * asking + keys * reading + pt.where(i == size - 1, at_end[None, :], -outgoing)

    dmix, dlower = sums.dmix * read_q, sums.dlower * -read_k
    itself = chunks.diagonal(dmix)[:, None]
    asking, writing = asking + itself * write * keys, writing + itself * queries
    written, reading = writing * keys, reading + writing * write
    written = pt.sum(written, 1)

    split = precise or g.gates.dtype is pt.float32  # whose gradient has no rounding of its own to hide the others
    room = levels.room(queries, keys, write, pt.maximum(pt.abs(dmix), pt.abs(dlower)))
    triangles = [levels.operands(x, q.dtype, split) for x in (dmix, dlower)]
    for depth in range(size.bit_length() - 1):
        level = levels.Level.of(pieces, depth, room)
        by_mix, by_lower = ([pt.where(level.pairs, x, 0) for x in each] for each in triangles)
        later_q, later_k = (levels.operands(x * level.later, q.dtype, split) for x in (queries, keys))
        earlier = levels.operands(keys * (level.earlier * write), q.dtype, split)
        back = chunks.dot([x.T for x in by_lower], later_k, chunks.dot([x.T for x in by_mix], later_q))
        passing, back = passing - back * sum(earlier), back * level.earlier
        written, reading = written + pt.sum(back * keys, 1), reading + back * write
        for_q, for_k = chunks.dot(by_mix, earlier), chunks.dot(by_lower, earlier)
        asking, reading = asking + for_q * level.later, reading + for_k * level.later
        passing += for_q * sum(later_q) + for_k * sum(later_k)
        if level.is_last:
            break

    dq[tokens, h, columns], dk[tokens, h, columns] = asking, reading
    is_reset = vector_gates.sums(i == j, pieces[:1]) <= chunks.TOTAL_DECAY  # from where the GEMMs read it
    dg[tokens, h, columns] = pt.where(is_reset, 0.0, pt.cumsum(passing, 0, reverse=True))
    if dbeta is not None:
        dbeta[columns.start // width, tokens, h] = written * factors[slot, h, READ_K, own]
