"""The backward kernels. Weights are computed again from the scores and each row's LSE."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops.attention import schedules
from pantile.ops.attention.forward import SHARED
from pantile.ops.attention.scores import LOG2_E, Scores, allowed, distance, exponent, power
from pantile.ops.attention.walk import Options, kernels, place, sequence

_INPUTS = f"{SHARED}, @ h m e, @ h m, @ h m, @ h m?"


@pt.kernel(
    "... m e, ... m e, ... m, ... m?, ... m? -> ... m: float32, ... m: float32, ... m: float32?, ... m d: float32?",
    schedule=schedules.rows,
)
def attention_prepare(
    y: pt.Tensor,
    dy: pt.Tensor,
    lse: pt.Tensor,
    dlse: pt.Tensor | None,
    sinks: pt.Tensor | None,
    levels: pt.Tensor,
    deltas: pt.Tensor,
    dsinks: pt.Tensor | None,
    dq_sum: pt.Tensor | None,
    *,
    options: Options,
) -> None:
    """A row's level is subtracted from its exponents, and its delta from the gradients of its weights."""
    m = pt.tile("m")
    products, natural = y[..., m, :] * dy[..., m, :], lse[..., m]
    delta = pt.sum(products, 1) if dlse is None else pt.sum(products, 1) - dlse[..., m]
    level = pt.where(natural == -math.inf, math.inf, natural)
    if dsinks is not None and sinks is not None:
        dsinks[..., m] = -delta * pt.exp2((sinks[..., m] - level) * LOG2_E)
    levels[..., m] = exponent(level, options)
    deltas[..., m] = delta
    if dq_sum is not None:
        dq_sum[..., m, :] = pt.zeros((m, pt.span("d")), pt.float32)


def _weights(scores: Scores, step: pt.Span, cut: Any, mask_mod: Any, s: pt.Tile, level: pt.Tile) -> pt.Tile:
    p = power(s * scores.factor() - level, scores.options)
    if cut:
        p = pt.where(allowed(scores.walk, step, scores.h, scores.mask, mask_mod), p, 0.0)
    return p


@kernels(f"{SHARED}, @ h m e, @ h m, @ h m?, h? -> @ h m: float32, @ h m: float32", schedules.backward_queries)
def attention_refine(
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
    dy: pt.Tensor,
    levels: pt.Tensor,
    dlse: pt.Tensor | None,
    sinks: pt.Tensor | None,
    deltas: pt.Tensor,
    norms: pt.Tensor,
    scale: float,
    *,
    options: Options,
    score_mod: Any,
    mask_mod: Any,
) -> None:
    """For float32, whose gradients would show the rounding of the saved output and LSE.

    A row's norm makes its weights add up to 1. Its delta comes from the products that it will be subtracted from, so
    their errors cancel.
    """
    walk = place(starts_q, starts_k, options)
    batch, h, m = walk.batch, walk.head, walk.own
    g = h // (pt.size("h") // pt.size("g"))
    scores = Scores(walk, h, scale, slopes, mask, seed, options, score_mod, v.dtype)
    queries, grads, level = q[*batch, h, m, :].pad(0), dy[*batch, h, m, :].pad(0), levels[*batch, h, m][:, None]
    total, weighted = pt.zeros((m, 1), pt.float32), pt.zeros((m, 1), pt.float32)
    for n in walk.steps(tiles, h):
        cut = walk.is_cut(n, kinds, h)
        s, _ = scores.adjust(pt.dot(queries, k[*batch, g, n, :].pad(0).T), n)
        dp = pt.dot(grads, v[*batch, g, n, :].pad(0).T)
        p = _weights(scores, n, cut, mask_mod, s, level)
        if options.dropout:
            dp = pt.where(scores.kept(n), dp * scores.boost(), 0.0)
        total, weighted = total + pt.sum(p, 1, keepdims=True), weighted + pt.sum(p * dp, 1, keepdims=True)
    if sinks is not None:
        total += power(exponent(sinks[h].astype(pt.float32), options) - level, options)
    total = pt.where(total == 0, 1.0, total)
    delta = (weighted / total)[:, 0]
    deltas[*batch, h, m] = delta if dlse is None else delta - dlse[*batch, h, m]
    norms[*batch, h, m] = 1 / total[:, 0]


def _gradients(
    scores: Scores, step: pt.Span, cut: Any, mask_mod: Any, s: pt.Tile, dp: pt.Tile, row: tuple[pt.Tile, pt.Tile, Any]
) -> tuple[pt.Tile, pt.Tile, pt.Tile]:
    """From the two products: the weights, the scores' gradients, and those of the scaled products."""
    level, delta, norm = row
    s, slope = scores.adjust(s, step, derive=True)
    p = _weights(scores, step, cut, mask_mod, s, level)
    if norm is not None:
        p = p * norm
    if scores.options.dropout:
        kept = scores.kept(step)
        dscore = p * (pt.where(kept, dp * scores.boost(), 0.0) - delta)
        weights = pt.where(kept, p, 0.0)
    else:
        dscore, weights = p * (dp - delta), p
    ds = dscore if slope is None else dscore * slope
    if scores.score_mod is not None:  # it need not have a derivative where it is masked
        ds = pt.where(p == 0, 0.0, ds)
    return weights, dscore, ds


@kernels(f"{_INPUTS}, @ h m d!? -> @ g n d, @ g n e, @ h n: float32?, @ h m n: float32?", schedules.backward)
def attention_backward(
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
    dy: pt.Tensor,
    levels: pt.Tensor,
    deltas: pt.Tensor,
    norms: pt.Tensor | None,
    dq_sum: pt.Tensor | None,
    dk: pt.Tensor,
    dv: pt.Tensor,
    dslopes: pt.Tensor | None,
    dmask: pt.Tensor | None,
    scale: float,
    *,
    options: Options,
    score_mod: Any,
    mask_mod: Any,
) -> None:
    """Scores are transposed, so that weights and their gradients go to the next products from registers."""
    walk = place(starts_q, starts_k, options, heads="g", by_keys=True)
    batch, g, n = walk.batch, walk.head, walk.own
    group = pt.size("h") // pt.size("g")
    keys, values = k[*batch, g, n, :].pad(0), v[*batch, g, n, :].pad(0)
    dkeys, dvalues = pt.zeros(keys.shape, pt.float32), pt.zeros(values.shape, pt.float32)
    for h in range(g * group, (g + 1) * group):
        scores = Scores(walk, h, scale, slopes, mask, seed, options, score_mod, v.dtype)
        dslope = pt.zeros((n.size, 1), pt.float32)
        for m in walk.steps(tiles, h):
            cut = walk.is_cut(m, kinds, h)
            queries = q[*batch, h, m, :].pad(0)
            level = levels[*batch, h, m].pad(0)[None, :]
            grads = dy[*batch, h, m, :].pad(0)
            delta = deltas[*batch, h, m].pad(0)[None, :]
            norm = None if norms is None else norms[*batch, h, m].pad(0)[None, :]
            s = pt.dot(keys, queries.T)
            dp = pt.dot(values, grads.T)
            p, dscore, ds = _gradients(scores, m, cut, mask_mod, s, dp, (level, delta, norm))
            if dslopes is not None:
                dslope -= pt.sum(dscore * distance(walk, m), 1, keepdims=True)
            if dmask is not None:
                dmask[*batch, h, m, n] = dscore.T
            p, ds = p.astype(v.dtype), ds.astype(v.dtype)
            dvalues = pt.dot(p, grads, dvalues)
            if dq_sum is not None:
                dqueries = pt.dot(ds.T, keys)
            dkeys = pt.dot(ds, queries, dkeys)
            if dq_sum is not None:
                pt.atomic_add(dq_sum, (*batch, h, m, pt.span("d")), dqueries)
        if dslopes is not None:
            dslopes[*batch, h, n] = dslope[:, 0]
    dk[*batch, g, n, :] = dkeys * scale
    dv[*batch, g, n, :] = dvalues * (1 / (1 - options.dropout)) if 0 < options.dropout < 1 else dvalues


@pt.kernel("... m d -> ... m d", schedule=schedules.rows)
def attention_finish(dq_sum: pt.Tensor, dq: pt.Tensor, scale: float) -> None:
    m = pt.tile("m")
    dq[..., m, :] = dq_sum[..., m, :] * scale


@kernels(f"{_INPUTS} -> @ h m d", schedules.backward_queries)
def attention_backward_queries(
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
    dy: pt.Tensor,
    levels: pt.Tensor,
    deltas: pt.Tensor,
    norms: pt.Tensor | None,
    dq: pt.Tensor,
    scale: float,
    *,
    options: Options,
    score_mod: Any,
    mask_mod: Any,
) -> None:
    """The gradient of q alone, summed in a fixed order."""
    walk = place(starts_q, starts_k, options)
    batch, h, m = walk.batch, walk.head, walk.own
    g = h // (pt.size("h") // pt.size("g"))
    scores = Scores(walk, h, scale, slopes, mask, seed, options, score_mod, v.dtype)
    queries, grads = q[*batch, h, m, :], dy[*batch, h, m, :]
    level, delta = levels[*batch, h, m][:, None], deltas[*batch, h, m][:, None]
    norm = None if norms is None else norms[*batch, h, m][:, None]
    acc = pt.zeros((m, pt.span("d").size), pt.float32)
    for n in walk.steps(tiles, h):
        cut = walk.is_cut(n, kinds, h)
        keys = k[*batch, g, n, :].pad(0)
        s = pt.dot(queries, keys.T)
        dp = pt.dot(grads, v[*batch, g, n, :].pad(0).T)
        _, _, ds = _gradients(scores, n, cut, mask_mod, s, dp, (level, delta, norm))
        acc = pt.dot(ds.astype(v.dtype), keys, acc)
    dq[*batch, h, m, :] = acc * scale


@pt.kernel("b+1, h m -> b h: float32", schedule=schedules.totals)
def sequence_totals(starts: pt.Tensor, x: pt.Tensor, totals: pt.Tensor) -> None:
    b, h = pt.index("b h")
    acc = pt.zeros((pt.tile_size("m"),), pt.float32)
    for m in pt.steps(sequence(starts, b, "m")):
        acc += x[h, m].pad(0)
    totals[b, h] = pt.sum(acc, 0)
