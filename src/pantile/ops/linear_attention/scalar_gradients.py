"""The gradients of q, k, g and beta, where a head has one gate a token. `scalar_gates` has the formulas.

The sweeps have left each chunk's first state, the gradient of its last, and each token's e and gradient of r. So all
chunks are taken at once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.linear_attention import chunks, schedules
from pantile.ops.linear_attention.chunks import PARTIALS, Sequences, States, halves
from pantile.ops.linear_attention.sweeps import Prepared


@pt.bundle("t h v, t h v, t h v?, t h v?, t h v?")
class Tokens(NamedTuple):
    """What the sweeps left for each token, and for the precise variant what rounding took from it."""

    e: Any
    do: Any
    dr: Any = None
    e_rests: Any = None
    dr_rests: Any = None


class _Sums(NamedTuple):
    """The sums over the columns of v: a token's with another's, a token's with a state's, and the two states'."""

    dmix: pt.Tile
    dlower: pt.Tile
    asking: pt.Tile
    reading: pt.Tile
    writing: pt.Tile
    kept: pt.Tile


def sum_over_values(
    left: Tokens,
    saved: States,
    tokens: pt.Span,
    slot: Any,
    h: Any,
    columns: pt.Span,
    side: int | None,
    by_columns: bool = False,
) -> _Sums:
    dmix, dlower = (pt.zeros((tokens.size, tokens.size), pt.float32) for _ in pt.unroll(range(2)))
    asking, reading, writing = (pt.zeros((tokens.size, columns.size), pt.float32) for _ in pt.unroll(range(3)))
    kept = pt.zeros(columns.size if by_columns else (), pt.float32)
    for v in pt.steps("v", size=side):
        at = slot, h, v, columns
        (before, after), grad = saved.load(at), left.do[tokens, h, v].pad(0)
        written = [x[tokens, h, v].pad(0) for x in (left.e, left.e_rests) if x is not None]
        dmix, asking = chunks.dot([grad], [x.T for x in written], dmix), pt.dot(grad, before, asking)
        writing = chunks.dot(written, [after], writing)
        if left.dr is not None:
            back = [x[tokens, h, v].pad(0) for x in (left.dr, left.dr_rests) if x is not None]
            dlower, reading = chunks.dot(back, [x.T for x in written], dlower), chunks.dot(back, [before], reading)
        if by_columns and saved.state_rests is not None:  # a column's gradient has too few terms to hide a rounding
            rests = saved.state_rests[at].pad(0)
            asking, reading = pt.dot(grad, rests, asking), pt.dot(back[0], rests, reading)
        kept += pt.sum(saved.product(at, before, after), 0 if by_columns else None)
    return _Sums(dmix, dlower, asking, reading, writing, kept)


def _across(grad: pt.Tile, x: pt.Tile, norm: pt.Tile) -> pt.Tile:
    """Takes away the part of each row's gradient that lies along the row, whose length the norm undoes."""
    return grad - x * (pt.sum(grad * x, 1) * norm * norm)[:, None]


@pt.kernel(
    f"Sequences, Prepared, Tokens, States -> t j k: q, t j k: q, {PARTIALS}, {PARTIALS}",
    schedule=schedules.scalar_gradients,
)
def scalar_gradients(
    sequences: Sequences,
    given: Prepared,
    left: Tokens,
    saved: States,
    dq: pt.Tensor,
    dk: pt.Tensor,
    dg: pt.Tensor | None,
    dbeta: pt.Tensor | None,
    *,
    size: int,
    side: int | None,
    width: int,
    splits: int,
    group: int,
    together: int,
    across: bool,
    precise: bool,
) -> None:
    """Those of q and k, summed over `together` value heads, and each tile of k's partial sums of those of g and beta.

    The norms count as constants, unless the gradients are taken `across` whole rows. A gate's gradient sums the terms
    that pass it. Terms that do not are left out, not added and taken away again.
    """
    (b, tokens, slot), first = sequences.chunk(size), pt.index("j") * together
    columns = pt.tile("k", size=width) if splits > 1 else pt.span("k", size=width)
    is_own, dtype, delta_rule = tokens.extent > 0, given.q.dtype, left.dr is not None
    if given.ill is not None:
        is_ill = pt.full((), False)
        if given.any_ill[b, first // group] != 0:
            for step in pt.unroll(range(together)):
                is_ill |= given.ill[slot, first + step] != 0
        is_own &= is_ill == precise
    if not is_own:
        return
    all_dq, all_dk = (pt.zeros((size, width), dtype) for _ in pt.unroll(range(2)))
    for head in pt.steps(pt.span("h").narrow(first, first + together), size=1):
        h, own, (i, j) = head.start, pt.span("m", size=size).pad(), chunks.grid(size)
        sums = sum_over_values(left, saved, tokens, slot, h, columns, side)
        queries, keys = (x[tokens, h // group, columns].pad(0) for x in (given.q, given.k))
        read_q, write, read_k, high, ask, give, find, lend, keep, through, norm_q, norm_k = (
            given.factors[slot, h, row, own] for row in pt.unroll(range(chunks.ROWS))
        )

        outgoing, writing = pt.sum(sums.writing * keys, 1), sums.writing * write[:, None]
        arriving = pt.zeros(size, pt.float32)
        if delta_rule:
            arriving, writing = pt.sum(sums.reading * keys, 1) * -read_k, writing - sums.reading * read_k[:, None]
        arriving, asking = arriving + pt.sum(sums.asking * queries, 1) * read_q, sums.asking * read_q[:, None]

        between = chunks.between(high)
        dmix = sums.dmix * between * ask[:, None]
        by_mix = halves(dmix * give[None, :], dtype, precise)
        if delta_rule:
            dlower = pt.where(i > j, sums.dlower * between * -find[:, None], 0.0)
            by_lower = halves(dlower * give[None, :], dtype, precise)
        asking, passing = chunks.dot(by_mix, [keys], asking), pt.dot(queries, keys.T)
        passing = passing * dmix + pt.dot(keys, keys.T) * dlower if delta_rule else passing * dmix
        asking = _across(asking, queries, norm_q) if across else asking
        if together == 1:  # at once, so that it has left shared memory before dk follows
            dq[tokens, h, columns] = asking
        else:
            all_dq = (all_dq + asking).astype(dtype)

        writing = chunks.dot([x.T for x in by_mix], [queries], writing)
        if delta_rule:
            writing = chunks.dot([x.T for x in by_lower], [keys], chunks.dot(by_lower, [keys], writing))
        own_term = chunks.diagonal(passing)
        passing = pt.where(i > j, passing, 0.0)
        leaving, arriving = pt.sum(passing, 0), arriving + pt.sum(passing * give[None, :], 1)
        split = columns.start // width
        if dbeta is not None:
            dbeta[split, tokens, h] = outgoing * keep + (leaving + own_term) * lend
        if dg is not None:
            later = pt.cumsum(arriving - leaving * give, reverse=True)
            outgoing = pt.where(pt.arange(size) < tokens.extent - 1, outgoing * write, 0.0)
            dg[split, tokens, h] = later + (pt.cumsum(outgoing) - outgoing) + through * sums.kept
        writing = _across(writing, keys, norm_k) if across else writing
        if together == 1:
            dk[tokens, h, columns] = writing
        else:
            all_dk = (all_dk + writing).astype(dtype)
    if together > 1:
        dq[tokens, first // together, columns], dk[tokens, first // together, columns] = all_dq, all_dk


@pt.kernel("t g k, t g j k -> t g k")
def key_head_gradient(x: pt.Tensor, grads: pt.Tensor, dx: pt.Tensor, *, across: bool, gain: bool) -> None:
    """Sums over the value heads that read a head of q or k, and takes what is left of the way back through its norm."""
    t, g = pt.tile("t"), pt.index("g")
    total = pt.zeros((t, pt.span("k")), pt.float32)
    for j in range(pt.size("j")):
        total += grads[t, g, j, :]
    if across:
        norm = chunks.inverse_norm(x[t, g, :])
        total = _across(total, x[t, g, :], norm) * (norm[:, None] if gain else 1.0)
    dx[t, g, :] = total
