"""The work within a chunk, where a head has one gate a token: simple GLA and the delta rule.

With S the state before the chunk, each token writes a value e, and

    r = v - READ_K * (k S)        e = solve r        (without the delta rule, e = v)
    o = READ_Q * (q S) + mix e
    S = through * S + k^T (WRITE * e)
    mix = ASK * between * (q k^T) * GIVE
    solve = the inverse of the identity plus the strictly lower part of FIND * between * (k k^T) * GIVE

`solve` and the factors depend on no state, so all chunks make theirs at once. The sweeps make `mix`, which saves its
bytes and a reading of q. The factors hold beta and the norms. `between` has the decay by the gates' large parts, whose
running sum is HIGH, and the factors on either side have the rest.

Where a chunk's keys are alike, each e mostly undoes the ones before it, so the sums above cancel and the rounding of
their terms does not. Such a chunk is marked as ill-conditioned. The `precise` variants of the later kernels take it
over, with every 16-bit operand that is not an input in two halves.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.linear_attention import chunks, gates, inverses, schedules
from pantile.ops.linear_attention.chunks import ASK, FACTORS, FIND, GIVE, HIGH, READ_K, READ_Q, WRITE, Sequences

_WELL_CONDITIONED = 5.0
"""The most that the magnitudes in a row of a chunk's triangle may add up to. From about 10, errors break the rule."""


@pt.bundle("t g k, t g k, t h?, t h?, h?, h?")
class Inputs(NamedTuple):
    q: Any
    k: Any
    g: Any
    beta: Any
    A_log: Any
    dt_bias: Any


def _factors(given: Inputs, tokens: pt.Span, h: pt.Tile, group: int, scale: float, l2norm: bool) -> Any:
    """A chunk's keys, its factors, and the decay through it. KEEP and LEND are WRITE and GIVE without beta."""
    ones = pt.full(tokens.size, 1.0, pt.float32)
    g, beta = (None if x is None else x[tokens, h] for x in (given.g, given.beta))
    norm_q, norm_k, keys = ones, ones, given.k[tokens, h // group, :].pad(0)
    if l2norm:
        norm_q, norm_k = chunks.inverse_norm(given.q[tokens, h // group, :].pad(0)), chunks.inverse_norm(keys)
    high = low = pt.zeros(tokens.size, pt.float32)
    all_high = all_low = pt.zeros((), pt.float32)
    if g is not None:
        parts = chunks.gate_parts(gates.activated(g, given.A_log, given.dt_bias, h))
        (high, low), (all_high, all_low) = map(pt.cumsum, parts), map(pt.sum, parts)
    into, rest, strength = pt.exp2(high + low), pt.exp2(low), 1.0 if beta is None else beta.pad(0)
    keep, lend = norm_k * pt.exp2((all_high - high) + (all_low - low)), norm_k * pt.exp2(-low)
    through = pt.exp2(all_high + all_low)
    rows = {
        READ_Q: scale * norm_q * into,
        WRITE: strength * keep,
        READ_K: norm_k * into,
        HIGH: high,
        ASK: scale * norm_q * rest,
        GIVE: strength * lend,
        FIND: norm_k * rest,
        chunks.LEND: lend,
        chunks.KEEP: keep,
        chunks.THROUGH: ones * through,
        chunks.NORM_Q: norm_q,
        chunks.NORM_K: norm_k,
    }
    return keys, rows, through


def _triangle(keys: pt.Tile, rows: dict[int, pt.Tile]) -> pt.Tile:
    """Negated, without `between`, and with each token's `beta * |k|^2` on its diagonal."""
    i, j = chunks.grid(keys.shape[0])
    return pt.where(i >= j, pt.dot(keys, keys.T) * -rows[FIND][:, None] * rows[GIVE][None, :], 0.0)


@pt.kernel(
    f"Sequences, Inputs -> c h m m: q?, c h i: int32?, {FACTORS}: float32, c h j: float32",
    schedule=schedules.solve_chunks,
)
def solve_chunks(
    sequences: Sequences,
    given: Inputs,
    solves: pt.Tensor | None,
    ill: pt.Tensor | None,
    factors: pt.Tensor,
    throughs: pt.Tensor,
    scale: float,
    *,
    size: int,
    group: int,
    l2norm: bool,
) -> None:
    """`ill` has each chunk's condition. Those that are not well are left to `solve_precisely`. `throughs` has its
    decay, and then its size.
    """
    (_, tokens, slot), h = sequences.chunk(size, reverse=True), pt.index("h")
    if tokens.extent > 0:
        (keys, rows, through), own = _factors(given, tokens, h, group, scale, l2norm), pt.span("m", size=size)
        for row, value in rows.items():
            factors[slot, h, row, own] = value
        throughs[slot, h, :] = pt.where(pt.span("j").index == 1, size, through)
        if solves is not None and ill is not None:
            # The decays factor out of the inverse. Inside it they would leave the range of float16.
            triangle, between = _triangle(keys, rows), chunks.between(rows[HIGH])
            ill[slot, h, :] = condition = inverses.condition(triangle * between, _WELL_CONDITIONED)
            if condition == chunks.WELL:  # float16 has more bits than bfloat16, but the decays would underflow in it
                solves[slot, h, own, own] = solve = inverses.inverse(triangle, pt.float16) * between
                if pt.sum(solve) * 0 != 0:  # without them it has overflowed
                    ill[slot, h, :] = chunks.ILL


@pt.kernel(
    "Sequences, Inputs, c h, p -> c h m m: q?, c h m m: q, b g: int32",
    schedule=schedules.solve_precisely,
)
def solve_precisely(
    sequences: Sequences,
    given: Inputs,
    ill: pt.Tensor,
    splits: pt.Tensor,
    solves: pt.Tensor | None,
    solve_rests: pt.Tensor,
    any_ill: pt.Tensor,
    *,
    size: int,
    group: int,
    l2norm: bool,
) -> None:
    """Makes the inverses of ill-conditioned chunks again, in halves."""

    def solve(tokens: pt.Span, slot: pt.Tile, h: pt.Tile) -> None:
        (keys, rows, _), own = _factors(given, tokens, h, group, 1.0, l2norm), pt.span("m", size=size)
        inverse = inverses.precise_inverse(_triangle(keys, rows) * chunks.between(rows[HIGH]), keys.dtype)
        chunks.store(inverse, (solves, solve_rests), (slot, h, own, own))

    inverses.for_ill_chunks(solve, sequences, ill, any_ill, pt.index("b g p"), size, group)


@pt.kernel("t g k -> t g k")
def normalised(x: pt.Tensor, y: pt.Tensor) -> None:
    t, g = pt.tile("t"), pt.index("g")
    y[t, g, :] = x[t, g, :] * chunks.inverse_norm(x[t, g, :])[:, None]
