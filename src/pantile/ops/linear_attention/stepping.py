"""The recurrence itself, a token at a time and in float32: for decoding, and for the delta rule on float32 inputs.

In chunks, the delta rule amplifies the rounding of `k k^T` where keys are alike. float32 has no halves to stop that.
"""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops.attention.walk import key_head
from pantile.ops.linear_attention import chunks, schedules, sizes
from pantile.ops.linear_attention.chunks import PARTIALS, Sequences
from pantile.ops.linear_attention.gates import Gates
from pantile.ops.linear_attention.state_cache import StateCache

_SLOW_DECAY = 0.25


def _decayed(state: pt.Tile, gate: pt.Tile) -> pt.Tile:
    """A slow decay adds `state * expm1(gate)`. The rounding of a factor near 1 would pile up, step after step."""
    series: Any = 1.0
    for n in (7, 6, 5, 4, 3, 2):
        series = 1 + gate * (1 / n) * series
    slow = pt.abs(gate) < _SLOW_DECAY
    return state * pt.where(slow, gate * series, chunks.decay(gate)) + pt.where(slow, state, 0.0)


def _unit(column: pt.Tile, l2norm: bool) -> pt.Tile:
    return column * pt.rsqrt(pt.sum(column * column) + chunks.NORM_EPS) if l2norm else column


@pt.kernel(
    "Sequences, t g k, t g k, t h v, Gates, t h?, b h k v?, StateCache"
    " -> t h v: q?, b h k v: float32?, c h k v: float32?",
    schedule=schedules.recur,
)
def recur(
    sequences: Sequences,
    q: pt.Tensor,
    k: pt.Tensor,
    values: pt.Tensor,
    gates: Gates,
    beta: pt.Tensor | None,
    initial: pt.Tensor | None,
    cache: StateCache,
    o: pt.Tensor | None,
    final: pt.Tensor | None,
    states: pt.Tensor | None,
    scale: float,
    *,
    l2norm: bool,
) -> None:
    """For the backward pass it writes each chunk's first state, in place of the output."""
    (b, h), v, size = pt.index("b h"), pt.tile("v"), sizes.STEPPED_CHUNK
    (whole, first), g = sequences.whole(b, size), key_head(h)
    if cache.state_cache is not None:
        initial, final, b = cache.state_cache, cache.state_cache, cache.slot(b)
    state = pt.zeros((pt.span("k"), v), pt.float32) if initial is None else initial[b, h, :, v].astype(pt.float32)
    for t in range(whole.start, whole.stop):
        if states is not None and (t - whole.start) % size == 0:
            states[first + (t - whole.start) // size, h, :, v] = state
        query, key, value = q[t, g, :, None], k[t, g, :, None], values[t, h, None, v]
        query, key = _unit(query, l2norm), _unit(key, l2norm)
        if gates.gates is not None:
            gate = gates.of_token(t, h)
            state = _decayed(state, gate) if q.dtype is pt.float32 else state * chunks.decay(gate)
        if beta is not None:
            value = (value - pt.sum(state * key, 0, keepdims=True)) * beta[t, h]
        state = state + key * value
        if o is not None:
            o[t, h, v] = pt.sum(state * query, 0) * scale
    if final is not None:
        final[b, h, :, v] = state


@pt.kernel(
    f"Sequences, t g k, t g k, t h v, t h?, t h k?, t h, t h v, c h k v, b h k v?"
    f" -> t h p k: q, t h p k: q, {PARTIALS}, {PARTIALS}, t h v: q, b h k v: float32?, t h p k: float32?",
    schedule=schedules.recur_back,
)
def recur_back(
    sequences: Sequences,
    q: pt.Tensor,
    k: pt.Tensor,
    values: pt.Tensor,
    gates: pt.Tensor | None,
    vector_gates: Any,
    beta: pt.Tensor,
    do: pt.Tensor,
    states: pt.Tensor,
    dfinal: pt.Tensor | None,
    dq: pt.Tensor,
    dk: pt.Tensor,
    dg: pt.Tensor | None,
    dbeta: pt.Tensor | None,
    dv: pt.Tensor,
    dinitial: pt.Tensor | None,
    dvectors: pt.Tensor | None,
    scale: float,
    *,
    width: int,
    l2norm: bool,
) -> None:
    """The delta rule's gradients: v's, and each tile of v's partial sums for the normalised q and k, g and beta.

    It makes a chunk's states again from the first, keeps them in registers, and goes back through them.
    """
    (b, h), v, size = pt.index("b h"), pt.tile("v", size=width), sizes.STEPPED_CHUNK
    (whole, first), g, split = sequences.whole(b, size), key_head(h), v.start // width
    grad = pt.zeros((pt.span("k"), v), pt.float32) if dfinal is None else dfinal[b, h, :, v].astype(pt.float32)

    def decayed(x: pt.Tile, t: pt.Tile) -> pt.Tile:
        return _decayed(x, vector_gates[t, h, :, None] if gates is None else gates[t, h])

    for chunk in reversed(range(pt.cdiv(whole.extent, size))):
        state, steps = states[first + chunk, h, :, v], []
        for i in pt.unroll(range(size)):
            t = whole.start + chunk * size + i
            t = pt.where(t < whole.stop, t, -1)  # a token of zeros changes nothing
            key, state = _unit(k[t, g, :, None], l2norm), decayed(state, t)
            e = values[t, h, None, v] - pt.sum(state * key, 0, keepdims=True)
            steps.append((t, state, e))
            state = state + key * (e * beta[t, h])
        for t, before, e in steps[::-1]:
            key, strength, asked = _unit(k[t, g, :, None], l2norm), beta[t, h], do[t, h, None, v] * scale
            dq[t, h, split, :] = pt.sum((before + key * (e * strength)) * asked, 1)
            grad = grad + _unit(q[t, g, :, None], l2norm) * asked
            written = pt.sum(grad * key, 0, keepdims=True)
            dv[t, h, None, v] = back = written * strength
            dk[t, h, split, :] = pt.sum(grad * (e * strength) - before * back, 1)
            grad = grad - key * back
            if dbeta is not None:
                dbeta[split, t, h] = pt.sum(written * e)
            if dg is not None:
                dg[split, t, h] = pt.sum(grad * before)
            if dvectors is not None:
                dvectors[t, h, split, :] = pt.sum(grad * before, 1)
            grad = decayed(grad, t)
    if dinitial is not None:
        dinitial[b, h, :, v] = grad
