"""The gradients of B and C, and the terms of dt's. `steps` has the formulas.

The sweeps have left each chunk's first state and the gradient of its last, so all chunks are taken at once. A program
goes through the heads of a group and sums in registers, so nothing as large as B is written for a head.
"""

from __future__ import annotations

import pantile as pt
from pantile.ops.linear_attention import chunks
from pantile.ops.linear_attention.chunks import Sequences, States
from pantile.ops.ssd import schedules
from pantile.ops.ssd.steps import ARRIVING, ASK, CROSSING, DIRECT, GIVE, HIGH, LEAVING, OUTGOING, READ, WRITE
from pantile.ops.ssd.sweeps import Tokens


@pt.kernel(
    "Sequences, Tokens, c h r m, t h p, States(v=p k=n) -> u t g n, u t g n, q c h w m: float32, q c h: float32",
    schedule=schedules.chunk_gradients,
)
def chunk_gradients(
    sequences: Sequences,
    given: Tokens,
    factors: pt.Tensor,
    dy: pt.Tensor,
    saved: States,
    dB: pt.Tensor,
    dC: pt.Tensor,
    terms: pt.Tensor,
    kept: pt.Tensor,
    *,
    size: int,
    side: int | None,
    width: int,
) -> None:
    """For `width` columns of B and C, and one of the u shares of a group's heads.

    A token's terms are those ARRIVING from the state, OUTGOING to the next state, LEAVING it for tokens of the
    chunk, CROSSING the next token's gate within the chunk, and the DIRECT one through D.
    """
    (_, tokens, slot), g = sequences.chunk(size), pt.index("g")
    group = pt.size("h") // pt.size("g")
    share, heads = pt.split(pt.span("h").narrow(g * group, (g + 1) * group), over="u", size=1)
    n = pt.tile("n", size=width)
    if tokens.extent == 0:
        return
    q, own, (to, source) = n.start // width, pt.span("m", size=size).pad(), chunks.grid(size)
    B, C = given.B[tokens, g, n].pad(0), given.C[tokens, g, n].pad(0)
    scores, dscores = pt.dot(C, B.T), pt.zeros((size, size), pt.float32)
    all_dB, all_dC = (pt.zeros((size, width), pt.float32) for _ in pt.unroll(range(2)))
    for head in pt.steps(heads, size=1):
        h, dmix, passed = head.start, pt.zeros((size, size), pt.float32), pt.zeros((), pt.float32)
        asking, writing = (pt.zeros((size, width), pt.float32) for _ in pt.unroll(range(2)))
        for p in pt.steps("p", size=side):
            x, grad = given.x[tokens, h, p].pad(0), dy[tokens, h, p].pad(0)
            before = [each[slot, h, p, n].pad(0) for each in (saved.states, saved.state_rests) if each is not None]
            after = [each[slot, h, p, n].pad(0) for each in (saved.dstates, saved.dstate_rests) if each is not None]
            dmix = pt.dot(grad, x.T, dmix)
            asking, writing = chunks.dot([grad], before, asking), chunks.dot([x], after, writing)
            passed += pt.sum(sum(before[1:], before[0]) * sum(after[1:], after[0]))
        read, write, high, ask, give = (factors[slot, h, row, own] for row in (READ, WRITE, HIGH, ASK, GIVE))
        all_dB, all_dC = all_dB + writing * write[:, None], all_dC + asking * read[:, None]
        arriving, outgoing = pt.sum(asking * C, 1) * read, pt.sum(writing * B, 1)
        direct = pt.where(q == 0, pt.sum(pt.where(to == source, dmix, 0.0), 1), 0.0)
        dmix = dmix * chunks.between(high) * ask[:, None]
        dscores, leaving = dscores + dmix * give[None, :], dmix * scores
        crossing = pt.where(to > source, pt.cumsum(leaving * give[None, :], 1), 0.0)
        rows = {ARRIVING: arriving, OUTGOING: outgoing, DIRECT: direct}
        for row, value in (rows | {LEAVING: pt.sum(leaving, 0), CROSSING: pt.sum(crossing, 0)}).items():
            terms[q, slot, h, row, own] = value
        kept[q, slot, h] = passed
    narrow = dscores.astype(B.dtype)
    dC[share, tokens, g, n], dB[share, tokens, g, n] = pt.dot(narrow, B, all_dC), pt.dot(narrow.T, C, all_dB)
