"""The forward kernel: an online softmax along the keys."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops import _indices
from pantile.ops.attention import online, schedules
from pantile.ops.attention.scores import Scores, allowed
from pantile.ops.attention.walk import Numbers, Options, kernels, place

SHARED = "@ h m d, @ g n d, @ g n e, b+1?, b+1?, @ h r c?, @ h r c+4?, b h?, @ h m n?, ()?"
"""q, k, v, the starts of packed sequences, the kinds and the lists of tiles, ALiBi's slopes, the mask and the seed."""

_SAVED = "@ h m: float32?, @ h m: float32?, @ h m e: v?"


def _partial_sums(p: pt.Tile, m: pt.Span, options: Options) -> pt.Tile:
    """Of every `options.sums`th column. Adding the halves first suits ptxas in causal kernels, by 1% on Hopper."""
    if options.sums == 1:
        return pt.sum(p, 1, keepdims=True)
    if options.causal:
        p = pt.sum(p.reshape(m.size, 2, -1), 1)
    return pt.sum(p.reshape(m.size, -1, options.sums), 1)


@kernels(f"{SHARED}, h?, b h?, b g?, b g? -> @ h m e: v, @ h m: float32?, {_SAVED}", schedules.forward)
def attention(
    q: pt.Tensor,
    k: pt.Tensor,
    v: pt.Tensor,
    starts_q: pt.Tensor | None,
    starts_k: pt.Tensor | None,
    kinds: pt.Tensor | None,
    tiles: pt.Tensor | None,
    slopes: pt.Tensor | None,
    mask: pt.Tensor | None,
    seed: pt.Tensor | None,
    sinks: pt.Tensor | None,
    q_scale: pt.Tensor | None,
    k_scale: pt.Tensor | None,
    v_scale: pt.Tensor | None,
    y: pt.Tensor,
    lse: pt.Tensor | None,
    tops: pt.Tensor | None,
    totals: pt.Tensor | None,
    unboosted: pt.Tensor | None,
    scale: Any,
    softcap: float,
    dropout: float,
    boost: float,
    left: int,
    right: int,
    *,
    options: Options,
    score_mod: Any,
    mask_mod: Any,
) -> None:
    """The backward pass takes each row's maximum and sum, since their LSE would lose the sum beside a huge maximum."""
    walk = place(starts_q, starts_k, left, right, options)
    batch, b, h, m = walk.batch, walk.b, walk.head, walk.own
    g = h // (pt.size("h") // pt.size("g"))
    if q_scale is not None:
        scale = scale * q_scale[b, h]
    if k_scale is not None:
        scale = scale * k_scale[b, g]
    numbers = Numbers(scale, softcap, dropout, boost, left, right)
    scores = Scores(walk, h, numbers, slopes, mask, seed, options, score_mod, v.dtype)
    unit = scores.unit()

    queries = q[*batch, h, m, :]
    top = pt.full((m, 1), online.LOWEST, pt.float32)
    total = pt.zeros((m, options.sums), pt.float32)
    acc = pt.zeros((m, pt.span("e").size), pt.float32)
    for n in walk.steps(tiles, h):
        cut = walk.is_cut(n, kinds, h)
        s, _ = scores.adjust(pt.dot(queries, k[*batch, g, n, :].pad(0).T), n)
        if cut:
            s = pt.where(allowed(walk, n, h, mask, mask_mod), s, -math.inf)
        new = pt.maximum(top, pt.max(s, 1, keepdims=True))
        shrink = online.power(top - new, unit)
        total *= shrink
        p = online.weights(s, new, unit, v.dtype)
        top, total = new, total + _partial_sums(p, m, options)
        if options.dropout:
            p = pt.where(scores.kept(n), p, 0.0)
        acc = pt.dot(p.astype(v.dtype), v[*batch, g, n, :].pad(0), acc * shrink)

    total = pt.sum(total, 1, keepdims=True)
    gain: Any = 1.0 if v_scale is None else v_scale[b, g]
    if sinks is not None:  # one more score, with no value
        top, total, shrink = online.with_sink(top, total, sinks[h], unit)
        gain = gain * shrink
    gain = pt.where(total == 0, 0.0, gain / total)
    y[*batch, h, m, :] = acc * (gain * boost if options.dropout else gain)
    if lse is not None:
        lse[*batch, h, m] = online.log_sum(top, total, unit)[:, 0]
    if tops is not None and totals is not None:
        tops[*batch, h, m], totals[*batch, h, m] = top[:, 0], total[:, 0]
    if unboosted is not None:
        unboosted[*batch, h, m, :] = acc * gain


def _fill(starts: pt.Tensor | None, x: pt.Tensor, m: pt.Span, value: float) -> None:
    filling = pt.full((m, pt.span("d")), value, pt.float32)
    if starts is None:
        x[..., m, :] = filling
    else:
        first, last = starts[0], starts[pt.size("b")]
        if (m.start < first) | (m.stop > last):
            used = (m.index >= first) & (m.index < last)
            x[..., m, :] = pt.where(used[:, None], x[..., m, :], filling)


@pt.kernel("b+1?, ... m d!", schedule=schedules.rows)
def fill_unused(starts: pt.Tensor | None, x: pt.Tensor, value: float) -> None:
    """Sets the rows that belong to no sequence."""
    _fill(starts, x, pt.tile("m"), value)


@pt.kernel("b+1, b+1, ... m d!", schedule=schedules.rows)
def begin_packed(starts_q: pt.Tensor, starts_k: pt.Tensor, y: pt.Tensor, keys: int) -> None:
    """Clears the rows that belong to no sequence, and checks the offsets."""
    m = pt.tile("m")
    _fill(starts_q, y, m, 0.0)
    for i in range(m.start // m.size, pt.size("b") + 1, pt.cdiv(pt.size("m"), m.size)):
        _indices.check_offset(starts_q, i, pt.size("m"), "attention: cu_seqlens_q")
        _indices.check_offset(starts_k, i, keys, "attention: cu_seqlens_k")
