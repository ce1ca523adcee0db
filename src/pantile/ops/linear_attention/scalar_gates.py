"""The work within a chunk, and its gradients, where a head has one gate a token: simple GLA and the delta rule.

With S the state before the chunk, each token writes a value e, and

    r = v - READ_K * (k S)        e = solve r        (without the delta rule, e = v)
    o = READ_Q * (q S) + mix e
    S = through * S + k^T (WRITE * e)

`mix`, `solve` and the factors depend on no state, so all chunks make theirs at once. They hold beta and the norms.

Where a chunk's keys are alike, each e mostly undoes the ones before it, so the sums above cancel and the rounding of
their terms does not. Such a chunk is marked as ill-conditioned. The `precise` variants of the later kernels take it
over, with every 16-bit operand that is not an input in two halves.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.attention.walk import key_head
from pantile.ops.linear_attention import chunks, schedules
from pantile.ops.linear_attention.chunks import PARTIALS, READ_K, READ_Q, WRITE, Decays, Sequences, States, halves

_WELL_CONDITIONED = 5.0
"""The most that the magnitudes in a row of a chunk's triangle may add up to. From about 10, errors break the rule."""


@pt.bundle("t g k, t g k, t h?, t h?")
class Inputs(NamedTuple):
    q: Any
    k: Any
    g: Any
    beta: Any


def _inverse(lower: pt.Tile) -> pt.Tile:
    """Of the identity plus a strictly lower matrix. Each step joins the inverses of neighbouring diagonal blocks.

    For a well-conditioned chunk float16 has the range, and three more bits than bfloat16.
    """
    size, dtype = lower.shape[0], pt.float16
    i, j = chunks.grid(size)
    inverse = (pt.where(i == j, 1.0, 0.0) - pt.where(i ^ j == 1, lower, 0.0)).astype(dtype)
    negated = (-lower).astype(dtype)
    for level in pt.unroll(range(1, size.bit_length() - 1)):
        corners = pt.where((i ^ j) >> level == 1, negated, 0)
        inverse = pt.dot(pt.dot(inverse, corners).astype(dtype), inverse, inverse.astype(pt.float32)).astype(dtype)
    return inverse


def _precise_inverse(lower: pt.Tile, dtype: pt.DType) -> list[pt.Tile]:
    """`_inverse` in halves, and a step of Newton's iteration to mend what their rounding has grown to."""
    size = lower.shape[0]
    i, j = chunks.grid(size)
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


class _Chunk:
    """What a head's tokens in a chunk do to each other."""

    def __init__(self, given: Inputs, tokens: pt.Span, h: pt.Tile, l2norm: bool) -> None:
        q, k, g, beta = given
        self.queries, self.keys = (x[tokens, key_head(h), :].pad(0) for x in (q, k))
        self.decays, ones = Decays.of(g, tokens, h), pt.full(tokens.size, 1.0, pt.float32)
        self.norm_q, self.norm_k = (chunks.inverse_norm(x) if l2norm else ones for x in (self.queries, self.keys))
        self.weight = self.norm_k if beta is None else self.norm_k * beta[tokens, h].pad(0)
        self.reach = self.decays.between * self.weight[None, :]

    def mix(self, scale: float) -> pt.Tile:
        return pt.dot(self.queries, self.keys.T) * self.reach * (scale * self.norm_q)[:, None]

    def lower(self) -> pt.Tile:
        i, j = chunks.grid(self.keys.shape[0])
        return pt.where(i > j, pt.dot(self.keys, self.keys.T) * self.reach * self.norm_k[:, None], 0.0)


@pt.kernel(
    "Sequences, Inputs -> c h m m: q, c h m m: q?, c h: int32?, c h 5 m: float32, c h: float32",
    schedule=schedules.mix_scalar,
)
def mix_scalar(
    sequences: Sequences,
    given: Inputs,
    mixes: pt.Tensor,
    solves: pt.Tensor | None,
    ill: pt.Tensor | None,
    factors: pt.Tensor,
    throughs: pt.Tensor,
    scale: float,
    *,
    size: int,
    l2norm: bool,
) -> None:
    """`ill` says which chunks are ill-conditioned, and so are left to `mix_precisely`."""
    (tokens, slot), h = sequences.chunk(size), pt.index("h")
    if tokens.extent > 0:
        chunk, own = _Chunk(given, tokens, h, l2norm), pt.span("m", size=size)
        rows = {READ_Q: scale * chunk.norm_q * chunk.decays.into, WRITE: chunk.weight * chunk.decays.out_of}
        rows |= {} if solves is None else {READ_K: chunk.norm_k * chunk.decays.into}
        rows |= {chunks.NORM_Q: chunk.norm_q, chunks.NORM_K: chunk.norm_k} if l2norm else {}
        for row, value in rows.items():
            factors[slot, h, row, own] = value
        throughs[slot, h] = chunk.decays.through
        mixes[slot, h, own, own] = chunk.mix(scale)
        if solves is not None and ill is not None:
            lower = chunk.lower()
            sums = pt.sum(pt.abs(lower), 1)
            solves[slot, h, own, own] = _inverse(lower)
            ill[slot, h] = pt.max(sums) > _WELL_CONDITIONED


@pt.kernel(
    f"Sequences, Inputs, c h, p -> {', '.join(['c h m m: q'] * 4)}, b h: int32", schedule=schedules.mix_precisely
)
def mix_precisely(
    sequences: Sequences,
    given: Inputs,
    ill: pt.Tensor,
    splits: pt.Tensor,
    mixes: pt.Tensor,
    solves: pt.Tensor,
    mix_rests: pt.Tensor,
    solve_rests: pt.Tensor,
    any_ill: pt.Tensor,
    scale: float,
    *,
    size: int,
    l2norm: bool,
) -> None:
    """Makes the matrices of ill-conditioned chunks again, in halves, and says which heads of which sequences have any.

    Most often there are none, so the grid is small: a sequence's head has as many programs as `splits` is long.
    """
    b, h, p = pt.index("b h p")
    whole, first = sequences.whole(b, size)
    count, found = pt.cdiv(whole.extent, size), pt.full((), False)
    for slots in pt.steps(pt.span("c").narrow(first, first + count)):
        found |= pt.any(ill[slots, h] != 0)
    if p == 0:
        any_ill[b, h] = found
    for n in range(p, count if found else 0, pt.size("p")):
        if ill[first + n, h] != 0:
            tokens = pt.span("t", whole.start + n * size, size=size).narrow(stop=whole.stop)
            chunk, own = _Chunk(given, tokens, h, l2norm), pt.span("m", size=size)
            at = first + n, h, own, own
            mixes[at], mix_rests[at] = halves(chunk.mix(scale), given.q.dtype)
            solves[at], solve_rests[at] = _precise_inverse(chunk.lower(), given.q.dtype)


@pt.kernel(
    "Sequences, Inputs, c h 5 m?, c h?, t h v, t h v, t h v?, t h v?, t h v?, States"
    f" -> t h k: q, t h k: q, {PARTIALS}, {PARTIALS}",
    schedule=schedules.scalar_gradients,
)
def scalar_gradients(
    sequences: Sequences,
    given: Inputs,
    norms: pt.Tensor | None,
    ill: pt.Tensor | None,
    e: pt.Tensor,
    do: pt.Tensor,
    dr: pt.Tensor | None,
    e_rests: pt.Tensor | None,
    dr_rests: pt.Tensor | None,
    saved: States,
    dq: pt.Tensor,
    dk: pt.Tensor,
    dg: pt.Tensor | None,
    dbeta: pt.Tensor | None,
    scale: float,
    *,
    size: int,
    side: int | None,
    width: int,
    precise: bool,
) -> None:
    """Those of the normalised q and k for each value head, and each tile of k's partial sums of those of g and beta.

    A gate's gradient sums the terms that pass it. Terms that do not are left out, not added and taken away again.
    """
    (tokens, slot), h, columns = sequences.chunk(size), pt.index("h"), pt.tile("k", size=width)
    q, k, g, beta = given
    if tokens.extent > 0 and (ill is None or (ill[slot, h] != 0) == precise):
        dmix, dlower = pt.zeros((size, size), pt.float32), pt.zeros((size, size), pt.float32)
        asking, reading, writing = (pt.zeros((size, width), pt.float32) for _ in pt.unroll(range(3)))
        kept = pt.zeros((), pt.float32)
        for v in pt.steps("v", size=side):
            at = slot, h, v, columns
            before, after = saved.load(at)
            written, grad = [x[tokens, h, v].pad(0) for x in (e, e_rests) if x is not None], do[tokens, h, v].pad(0)
            dmix, asking = chunks.dot([grad], [x.T for x in written], dmix), pt.dot(grad, before, asking)
            writing = chunks.dot(written, [after], writing)
            if dr is not None:
                back = [x[tokens, h, v].pad(0) for x in (dr, dr_rests) if x is not None]
                dlower, reading = chunks.dot(back, [x.T for x in written], dlower), chunks.dot(back, [before], reading)
            kept += pt.sum(saved.product(at, before, after))

        queries, keys = (x[tokens, key_head(h), columns].pad(0) for x in (q, k))
        decays, ones, (i, j) = Decays.of(g, tokens, h), pt.full(size, 1.0, pt.float32), chunks.grid(size)
        rows = chunks.NORM_Q, chunks.NORM_K
        norm_q, norm_k = (ones if norms is None else norms[slot, h, row, :size].pad(0) for row in rows)
        strength = ones if beta is None else beta[tokens, h].pad(0)
        weight = (strength * norm_k)[None, :]
        asking, writing = asking * (scale * decays.into)[:, None], writing * decays.out_of[:, None]
        incoming: Any = pt.sum(asking * queries, 1) * norm_q
        outgoing = pt.sum(writing * keys, 1) * norm_k
        dmix = dmix * decays.between * scale
        dq[tokens, h, columns] = chunks.dot(halves(dmix * weight, q.dtype, precise), [keys], asking)
        dmix = dmix * norm_q[:, None]
        passing, writing = dmix * pt.dot(queries, keys.T), writing * strength[:, None]
        if dr is not None:
            reading, dlower = reading * -decays.into[:, None], pt.where(i > j, -dlower * decays.between, 0.0)
            incoming += pt.sum(reading * keys, 1) * norm_k
            writing = chunks.dot(halves(dlower * weight, q.dtype, precise), [keys], reading + writing)
            dlower = dlower * norm_k[:, None]
            passing += dlower * pt.dot(keys, keys.T)
            writing = chunks.dot([x.T for x in halves(dlower * strength[None, :], q.dtype, precise)], [keys], writing)
        writing = chunks.dot([x.T for x in halves(dmix * strength[None, :], q.dtype, precise)], [queries], writing)
        dk[tokens, h, columns] = writing
        split = columns.start // width
        if dbeta is not None:
            dbeta[split, tokens, h] = outgoing + pt.sum(passing, 0) * norm_k
        if dg is not None:
            passing = pt.where(i > j, passing * weight, 0.0)
            later = pt.cumsum(incoming + pt.sum(passing, 1) - pt.sum(passing, 0), reverse=True)
            outgoing = pt.where(pt.arange(size) < tokens.extent - 1, outgoing * strength, 0.0)
            dg[split, tokens, h] = later + (pt.cumsum(outgoing) - outgoing) + decays.through * kept


@pt.kernel("t g k -> t g k")
def normalised(x: pt.Tensor, y: pt.Tensor) -> None:
    t, g = pt.tile("t"), pt.index("g")
    y[t, g, :] = x[t, g, :] * chunks.inverse_norm(x[t, g, :])[:, None]


@pt.kernel("t g k, t g j k -> t g k")
def key_head_gradient(x: pt.Tensor, grads: pt.Tensor, dx: pt.Tensor, *, l2norm: bool) -> None:
    """Sums over the value heads that read a head of q or k, and goes back through its norm."""
    t, g = pt.tile("t"), pt.index("g")
    total = pt.zeros((t, pt.span("k")), pt.float32)
    for j in range(pt.size("j")):
        total += grads[t, g, j, :]
    if l2norm:
        gain = chunks.inverse_norm(x[t, g, :])[:, None]
        unit = x[t, g, :] * gain
        total = (total - unit * pt.sum(unit * total, 1, keepdims=True)) * gain
    dx[t, g, :] = total
