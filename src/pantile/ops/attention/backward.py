"""The backward kernels. Weights are computed again from the scores, and from each row's maximum and sum.

A weight is `exp2((score - base) * unit * LOG2_E - level)`. A row's base is its maximum if that is far from 0, and is
otherwise 0, so most heads skip the subtraction. A refined call has `norms`, and no bases: its levels are the maxima,
and a weight is `power(score - level) * norm`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.attention import online, schedules
from pantile.ops.attention.forward import SHARED
from pantile.ops.attention.scores import Scores, allowed, distance
from pantile.ops.attention.walk import Numbers, Options, kernels, place, sequence
from pantile.runtime import host

_INPUTS = f"{SHARED}, @ h m e, @ h m, @ h m, @ h m?, @ h m?, @ h 1?"
"""Then dy, the levels, deltas, norms and bases of the rows, and whether each head has a base that is not 0."""

_SCANNED = 4096  # rows in a step of the search for a far one


def _row_products(y: pt.Tile, dy: pt.Tile, m: pt.Span) -> pt.Tile:
    """In 16 bits, the diagonal of a GEMM.

    Where one key has all of a row's weight, y is that key's value. The tensor cores then round this sum as they do
    `dy v^T`, from which it is subtracted, so the two cancel exactly.
    """
    if y.dtype is pt.float32:
        return pt.sum(y * dy, 1)
    diagonal = pt.arange(m.size)[:, None] == pt.arange(m.size)[None, :]
    return pt.sum(pt.where(diagonal, pt.dot(y, dy.pad(0).T), 0.0), 1)


@pt.kernel(
    "... m e, ... m e, ... m, ... m, ... m?, ... m? -> ... m: float32, ... m: float32, ... m: float32?, ... 1: int32?, "
    "... m: float32?, ... m d: float32?",
    schedule=schedules.prepare,
)
def attention_prepare(
    y: pt.Tensor,
    dy: pt.Tensor,
    tops: pt.Tensor,
    totals: pt.Tensor,
    dlse: pt.Tensor | None,
    sinks: pt.Tensor | None,
    levels: pt.Tensor,
    deltas: pt.Tensor,
    bases: pt.Tensor | None,
    far_heads: pt.Tensor | None,
    dsinks: pt.Tensor | None,
    dq_sum: pt.Tensor | None,
    unit: float,
    boost: float,
) -> None:
    """A row's delta is subtracted from the gradients of its weights. y is the output before dropout's boost."""
    m = pt.tile("m")
    outputs, grads, top, total = y[..., m, :], dy[..., m, :], tops[..., m], totals[..., m]
    if dq_sum is not None:
        dq_sum[..., m, :] = pt.zeros((m, pt.span("d")), pt.float32)
    delta = _row_products(outputs, grads, m) * boost
    if dlse is not None:
        delta -= dlse[..., m]
    deltas[..., m] = delta
    if dsinks is not None and sinks is not None:
        weight = online.power(online.as_score(sinks[..., m], unit) - top, unit) / total
        dsinks[..., m] = pt.where(total == 0, 0.0, -delta * weight)
    if bases is None or far_heads is None:
        levels[..., m] = top
        return
    base = pt.where(online.is_far(top, unit) & (total != 0), top, 0.0)
    bases[..., m] = base
    levels[..., m] = pt.where(total == 0, math.inf, (top - base) * (unit * online.LOG2_E) + pt.log2(total))
    if m.start == 0:
        found: Any = False
        for rows in pt.steps("m", size=_SCANNED):
            found |= pt.any(online.is_far(tops[..., rows], unit) & (totals[..., rows] != 0))
        far_heads[..., 0] = found


class _Rows(NamedTuple):
    """What a tile's queries bring. `far` says whether to read their `bases`."""

    level: pt.Tile
    delta: Any = None
    norm: Any = None
    bases: Any = None
    far: Any = False


def _weights(scores: Scores, step: pt.Span, cut: Any, mask_mod: Any, s: pt.Tile, rows: _Rows) -> pt.Tile:
    walk = scores.walk
    if rows.far:
        base = rows.bases[*walk.batch, scores.h, step if walk.by_keys else walk.own].pad(0)
        s = s - (base[None, :] if walk.by_keys else base[:, None])
    if rows.bases is None:  # the minimum keeps a product in s from becoming an FMA, which the maximum's was not
        p = online.power(pt.minimum(s, rows.level) - rows.level, scores.unit())
    else:
        p = pt.exp2(s * (scores.unit() * online.LOG2_E) - rows.level)
    if cut:
        p = pt.where(allowed(walk, step, scores.h, scores.mask, mask_mod), p, 0.0)
    return p if rows.norm is None else p * rows.norm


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
    """For float32 and for tiny calls, whose gradients would show the rounding of the saved output.

    A row's norm makes its weights add up to 1. Its delta comes from the products that it will be subtracted from, so
    their errors cancel.
    """
    walk = place(starts_q, starts_k, left, right, options)
    batch, h, m = walk.batch, walk.head, walk.own
    g = h // (pt.size("h") // pt.size("g"))
    numbers = Numbers(scale, softcap, dropout, boost, left, right)
    scores = Scores(walk, h, numbers, slopes, mask, seed, options, score_mod, v.dtype)
    queries, grads, level = q[*batch, h, m, :].pad(0), dy[*batch, h, m, :].pad(0), levels[*batch, h, m][:, None]
    total, weighted = pt.zeros((m, 1), pt.float32), pt.zeros((m, 1), pt.float32)
    for n in walk.steps(tiles, h):
        cut = walk.is_cut(n, kinds, h)
        s, _ = scores.adjust(pt.dot(queries, k[*batch, g, n, :].pad(0).T), n)
        dp = pt.dot(grads, v[*batch, g, n, :].pad(0).T)
        p = _weights(scores, n, cut, mask_mod, s, _Rows(level))
        if options.dropout:
            dp = pt.where(scores.kept(n), dp * boost, 0.0)
        total, weighted = total + pt.sum(p, 1, keepdims=True), weighted + pt.sum(p * dp, 1, keepdims=True)
    if sinks is not None:
        total += online.power(online.as_score(sinks[h], scores.unit()) - level, scores.unit())
    total = pt.where(total == 0, 1.0, total)
    delta = (weighted / total)[:, 0]
    deltas[*batch, h, m] = delta if dlse is None else delta - dlse[*batch, h, m]
    norms[*batch, h, m] = 1 / total[:, 0]


def _gradients(
    scores: Scores, step: pt.Span, cut: Any, mask_mod: Any, s: pt.Tile, dp: pt.Tile, rows: _Rows
) -> tuple[pt.Tile, pt.Tile, pt.Tile]:
    """From the two products: the weights, the scores' gradients, and those of the scaled products."""
    s, slope = scores.adjust(s, step, derive=True)
    p = _weights(scores, step, cut, mask_mod, s, rows)
    if scores.options.dropout:
        kept = scores.kept(step)
        dscore = p * (pt.where(kept, dp * scores.numbers.boost, 0.0) - rows.delta)
        weights = pt.where(kept, p, 0.0)
    else:
        dscore, weights = p * (dp - rows.delta), p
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
    bases: pt.Tensor | None,
    far_heads: pt.Tensor | None,
    dq_sum: pt.Tensor | None,
    dk: pt.Tensor,
    dv: pt.Tensor,
    dslopes: pt.Tensor | None,
    dmask: pt.Tensor | None,
    group: int,
    scale: float,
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
    """Scores are transposed, so that weights and their gradients go to the next products from registers."""
    walk = place(starts_q, starts_k, left, right, options, heads="g", by_keys=True)
    batch, g, n = walk.batch, walk.head, walk.own
    keys, values = k[*batch, g, n, :].pad(0), v[*batch, g, n, :].pad(0)
    dkeys, dvalues = pt.zeros(keys.shape, pt.float32), pt.zeros(values.shape, pt.float32)
    numbers = Numbers(scale, softcap, dropout, boost, left, right)
    for member in range(group):
        h = g * group + member
        scores = Scores(walk, h, numbers, slopes, mask, seed, options, score_mod, v.dtype)
        far = far_heads is not None and far_heads[*batch, h, 0] != 0
        dslope = pt.zeros((n.size, 1), pt.float32)
        for m in walk.steps(tiles, h):
            cut = walk.is_cut(m, kinds, h)
            queries = q[*batch, h, m, :].pad(0)
            grads = dy[*batch, h, m, :].pad(0)
            level = levels[*batch, h, m].pad(0)[None, :]
            delta = deltas[*batch, h, m].pad(0)[None, :]
            norm = None if norms is None else norms[*batch, h, m].pad(0)[None, :]
            s = pt.dot(keys, queries.T)
            dp = pt.dot(values, grads.T)
            p, dscore, ds = _gradients(scores, m, cut, mask_mod, s, dp, _Rows(level, delta, norm, bases, far))
            if host.is_learning(score_mod):
                pt.accumulate_gradients(score_mod, dscore, scores.scaled(s)[0], walk.b, h, *walk.coordinates(m))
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
    dv[*batch, g, n, :] = dvalues * boost if options.dropout else dvalues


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
    bases: pt.Tensor | None,
    far_heads: pt.Tensor | None,
    dq: pt.Tensor,
    scale: float,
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
    """The gradient of q alone, summed in a fixed order."""
    walk = place(starts_q, starts_k, left, right, options)
    batch, h, m = walk.batch, walk.head, walk.own
    g = h // (pt.size("h") // pt.size("g"))
    numbers = Numbers(scale, softcap, dropout, boost, left, right)
    scores = Scores(walk, h, numbers, slopes, mask, seed, options, score_mod, v.dtype)
    queries, grads = q[*batch, h, m, :], dy[*batch, h, m, :]
    level, delta = levels[*batch, h, m][:, None], deltas[*batch, h, m][:, None]
    norm = None if norms is None else norms[*batch, h, m][:, None]
    far = far_heads is not None and far_heads[*batch, h, 0] != 0
    acc = pt.zeros((m, pt.span("d").size), pt.float32)
    for n in walk.steps(tiles, h):
        cut = walk.is_cut(n, kinds, h)
        keys = k[*batch, g, n, :].pad(0)
        s = pt.dot(queries, keys.T)
        dp = pt.dot(grads, v[*batch, g, n, :].pad(0).T)
        _, _, ds = _gradients(scores, n, cut, mask_mod, s, dp, _Rows(level, delta, norm, bases, far))
        acc = pt.dot(ds.astype(v.dtype), keys, acc)
    dq[*batch, h, m, :] = acc * scale


@pt.kernel("b+1, h m -> b h: float32", schedule=schedules.totals)
def sequence_totals(starts: pt.Tensor, x: pt.Tensor, totals: pt.Tensor) -> None:
    b, h = pt.index("b h")
    acc = pt.zeros((pt.tile_size("m"),), pt.float32)
    for m in pt.steps(sequence(starts, b, "m")):
        acc += x[h, m].pad(0)
    totals[b, h] = pt.sum(acc, 0)
