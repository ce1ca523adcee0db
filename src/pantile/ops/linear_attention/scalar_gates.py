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
from pantile.ops.linear_attention import chunks, schedules
from pantile.ops.linear_attention.chunks import ASK, FACTORS, FIND, GIVE, HIGH, READ_K, READ_Q, WRITE, Sequences, halves

_WELL_CONDITIONED = 5.0
"""The most that the magnitudes in a row of a chunk's triangle may add up to. From about 10, errors break the rule."""

_BLOCK_LEVELS = 4  # blocks of 16, which one warp multiplies


@pt.bundle("t g k, t g k, t h?, t h?")
class Inputs(NamedTuple):
    q: Any
    k: Any
    g: Any
    beta: Any


def _joined(inverse: pt.Tile, negated: pt.Tile, levels: range) -> pt.Tile:
    """At each level, joins the inverses of neighbouring diagonal blocks."""
    i, j = chunks.grid(negated.shape[-1])
    for level in pt.unroll(levels):
        corners = pt.dot(pt.dot(inverse, negated).astype(negated.dtype), inverse).astype(negated.dtype)
        inverse = pt.where((i >> level) ^ 1 == j >> level, corners, inverse)
    return inverse


def _inverse(negated: pt.Tile) -> pt.Tile:
    """Of the identity minus the strictly lower part of a lower triangle. Its diagonal blocks come first, as a batch.

    For a well-conditioned chunk float16 has the range, and three more bits than bfloat16.
    """
    size, dtype, side = negated.shape[0], pt.float16, 1 << _BLOCK_LEVELS
    (i, j), places = chunks.grid(side), pt.arange(size // side)
    diagonal = places[:, None, None, None] == places[:, None]
    blocks = pt.sum(pt.where(diagonal, negated.pad(0).reshape(-1, side, size // side, side), 0.0), 2)
    inverse = pt.where(i == j, 1.0, pt.where(i ^ 1 == j, blocks, 0.0)).astype(dtype)
    inverse = _joined(inverse, blocks.astype(dtype), range(1, _BLOCK_LEVELS))
    inverse = pt.where(diagonal, inverse[:, :, None, :], 0).reshape(size, size)
    return _joined(inverse, negated.astype(dtype), range(_BLOCK_LEVELS, size.bit_length() - 1))


def _precise_inverse(triangle: pt.Tile, dtype: pt.DType) -> list[pt.Tile]:
    """`_inverse` in halves, and a step of Newton's iteration to mend what their rounding has grown to."""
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
        parts = chunks.gate_parts(g)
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


def _condition(triangle: pt.Tile) -> pt.Tile:
    own = -chunks.diagonal(triangle)
    is_well = pt.sum(pt.abs(triangle), 1) - own <= _WELL_CONDITIONED
    return pt.max(pt.where((own >= 0) & (own <= 2), pt.where(is_well, chunks.WELL, chunks.ILL), chunks.GROWING))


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
            ill[slot, h, :] = condition = _condition(triangle * between)
            if condition == chunks.WELL:  # the decays factor out of the inverse, where they would underflow
                solves[slot, h, own, own] = solve = _inverse(triangle) * between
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
    """Makes the inverses of ill-conditioned chunks again, in halves, and says which heads of which sequences have any.

    Most often there are none, so the grid is small: a sequence's head of k has as many programs as `splits` is long.
    """
    b, g, p = pt.index("b g p")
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
            tokens = pt.span("t", whole.start + n * size, size=size).narrow(stop=whole.stop)
            (keys, rows, _), own = _factors(given, tokens, h, group, 1.0, l2norm), pt.span("m", size=size)
            inverse = _precise_inverse(_triangle(keys, rows) * chunks.between(rows[HIGH]), keys.dtype)
            chunks.store(inverse, (solves, solve_rests), (first + n, h, own, own))


@pt.kernel("t g k -> t g k")
def normalised(x: pt.Tensor, y: pt.Tensor) -> None:
    t, g = pt.tile("t"), pt.index("g")
    y[t, g, :] = x[t, g, :] * chunks.inverse_norm(x[t, g, :])[:, None]
