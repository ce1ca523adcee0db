"""The time steps, and the factors that they give each token of a chunk. With S the state before the chunk,

    y = READ * (C S) + mix x + D x
    S = through * S + B^T (WRITE * x)
    mix = ASK * between * (C B^T) * GIVE

`between` has the decay by the large parts of the gates `dt A`, whose running sum is HIGH. ASK and GIVE have the rest.
WRITE and GIVE also hold dt. `through` is the last of READ.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.linear_attention import chunks
from pantile.ops.linear_attention.chunks import Sequences
from pantile.ops.ssd import schedules

READ, WRITE, HIGH, ASK, GIVE = range(FACTORS := 5)
"""The rows of a chunk's factors, which have a column for each token."""

ARRIVING, OUTGOING, CROSSING, LEAVING, DIRECT = range(TERMS := 5)
"""The rows of the sums that `gradients.chunk_gradients` leaves for each token of a chunk."""


@pt.bundle("t h, h, h?, t?")
class Steps(NamedTuple):
    dt: Any
    A: Any
    bias: Any
    ids: Any
    least: float = -math.inf
    greatest: float = math.inf

    def sized(self, dt: pt.Tile, bias: Any, softplus: bool) -> tuple[pt.Tile, pt.Tile]:
        """The steps, and their derivatives."""
        slope: Any = 1.0
        dt = dt.astype(pt.float32) + bias
        if softplus:
            small = pt.exp(-pt.abs(dt))
            dt, slope = pt.maximum(dt, 0.0) + pt.log1p(small), pt.where(dt < 0, small, 1.0) / (1 + small)
        is_low, is_high = dt < self.least, dt > self.greatest
        return pt.where(is_low, self.least, pt.where(is_high, self.greatest, dt)), pt.where(
            is_low | is_high, 0.0, slope
        )

    def unless_restarting(self, x: pt.Tile, t: Any, start: Any, otherwise: float) -> pt.Tile:
        """x, but for tokens whose id differs from the one before, in a sequence that begins at `start`."""
        if self.ids is None:
            return x
        position = t.index if isinstance(t, pt.Span) else t
        return pt.where((self.ids[t] != self.ids[position - 1]) & (position > start), otherwise, x)


class _Chunk(NamedTuple):
    """A row for each head. `keep` and `lend` are WRITE and GIVE without dt."""

    dt: pt.Tile
    slope: pt.Tile
    high: pt.Tile
    low: pt.Tile
    keep: pt.Tile
    lend: pt.Tile
    through: pt.Tile

    @staticmethod
    def of(given: Steps, tokens: pt.Span, start: Any, h: pt.Span, softplus: bool) -> _Chunk:
        dt, slope = given.sized(given.dt[tokens, h].T, 0.0 if given.bias is None else given.bias[h][:, None], softplus)
        parts = chunks.gate_parts(given.unless_restarting(dt * given.A[h][:, None], tokens, start, -math.inf))
        (high, low), (all_high, all_low) = [pt.cumsum(x, 1) for x in parts], [pt.sum(x, 1) for x in parts]
        keep = pt.exp2((all_high[:, None] - high) + (all_low[:, None] - low))
        return _Chunk(dt.pad(0), slope.pad(0), high, low, keep, pt.exp2(-low), pt.exp2(all_high + all_low))


@pt.kernel("Sequences, Steps -> c h r m: float32", schedule=schedules.by_heads)
def make_factors(sequences: Sequences, given: Steps, factors: pt.Tensor, *, size: int, softplus: bool) -> None:
    (b, tokens, slot), h = sequences.chunk(size, reverse=True), pt.tile("h", size=schedules.HEADS)
    start = sequences.whole(b, size)[0].start
    if tokens.extent > 0:
        dt, _, high, low, keep, lend, _ = _Chunk.of(given, tokens, start, h, softplus)
        rows = {READ: pt.exp2(high + low), WRITE: dt * keep, HIGH: high, ASK: pt.exp2(low), GIVE: dt * lend}
        for row, value in rows.items():
            factors[slot, h, row, pt.span("m", size=size)] = value


@pt.kernel("Sequences, Steps, q c h r m, q c h -> t h: dt, c 3 h: float32", schedule=schedules.by_heads)
def step_gradients(
    sequences: Sequences,
    given: Steps,
    terms: pt.Tensor,
    kept: pt.Tensor,
    ddt: pt.Tensor,
    partials: pt.Tensor,
    *,
    size: int,
    softplus: bool,
) -> None:
    """dt's, and each chunk's partial sums of those of A, D and the bias. Each tile of the state has left its `terms`.

    A gate's gradient sums the terms that pass it: those within the chunk, those from or to a state, and those `kept`
    from one state to the next.
    """
    (b, tokens, slot), h = sequences.chunk(size), pt.tile("h", size=schedules.HEADS)
    start = sequences.whole(b, size)[0].start
    if tokens.extent == 0:
        return
    dt, slope, _, _, keep, lend, through = _Chunk.of(given, tokens, start, h, softplus)
    sums = [pt.zeros((h.size, size), pt.float32) for _ in pt.unroll(range(TERMS))]
    passed, own = pt.zeros(h.size, pt.float32), pt.span("m", size=size)
    for q in range(pt.size("q")):
        sums = [
            total + terms[q, slot, h, row, own - 1 if row == CROSSING else own].pad(0) for row, total in enumerate(sums)
        ]
        passed += kept[q, slot, h].pad(0)
    outgoing, arriving = sums[OUTGOING] * keep, pt.cumsum(sums[ARRIVING], 1, reverse=True)
    earlier = pt.where(pt.arange(size)[None, :] < tokens.extent - 1, outgoing * dt, 0.0)
    dgate = sums[CROSSING] + arriving + (pt.cumsum(earlier, 1) - earlier) + (through * passed)[:, None]
    dgate = given.unless_restarting(dgate, tokens, start, 0.0).pad(0)
    grad = (dgate * given.A[h].pad(0)[:, None] + outgoing + sums[LEAVING] * lend) * slope
    ddt[tokens, h] = grad.T
    for row, each in enumerate((dgate * dt, sums[DIRECT], grad)):
        partials[slot, row, h] = pt.sum(each, 1)
