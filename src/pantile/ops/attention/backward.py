"""The backward kernels. Weights are computed again from the scores, and from each row max and row sum.

A weight is `exp2((score - base) * unit * LOG2_E - level)`. A row's base is its row max if that is far from 0, and is
otherwise 0, so most heads skip the subtraction. A refined call has `norms`, and no bases: its levels are the row maxes,
and a weight is `power(score - level) * norm`.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._online_softmax import LOG2_E, as_score, is_far, power
from pantile.ops.attention import schedules
from pantile.ops.attention.operands import Inputs, kernels
from pantile.ops.attention.scores import Scores, distance
from pantile.ops.attention.walk import Numbers, Options, Walk, key_head, sequence
from pantile.runtime import host

_SCANNED = 4096  # rows in a step of the search for a far one


@pt.bundle("z h m: float32, z h m: float32, z h m: float32?, z h m: float32?, z h 1: int32?")
class Statistics(NamedTuple):
    """Of each row. `far_heads` says whether each head has a base that is not 0."""

    levels: Any
    deltas: Any
    norms: Any
    bases: Any
    far_heads: Any


def _row_dots(y: pt.Tile, dy: pt.Tile, m: pt.Span) -> pt.Tile:
    """In 16 bits, the diagonal of a GEMM.

    Where one key has all of a row's weight, y is that key's value. The tensor cores then round this sum as they do
    `dy v^T`, from which it is subtracted, so the two cancel exactly.
    """
    if y.dtype is pt.float32:
        return pt.sum(y * dy, 1)
    diagonal = pt.arange(m.size)[:, None] == pt.arange(m.size)[None, :]
    return pt.sum(pt.where(diagonal, pt.dot(y, dy.pad(0).T), 0.0), 1)


@pt.kernel(
    "... m e, ... m e, ... m, ... m, ... m?, ... m? -> Statistics(z=... h=), ... m: float32?, ... m d: float32?",
    schedule=schedules.prepare,
)
def attention_prepare(
    y: pt.Tensor,
    dy: pt.Tensor,
    row_maxes: pt.Tensor,
    row_sums: pt.Tensor,
    dlse: pt.Tensor | None,
    sinks: pt.Tensor | None,
    stats: Statistics,
    dsinks: pt.Tensor | None,
    dq_sum: pt.Tensor | None,
    unit: float,
    boost: float,
) -> None:
    """A row's delta is subtracted from the gradients of its weights. y is the output before dropout's boost."""
    m = pt.tile("m")
    outputs, grads, row_max, row_sum = y[..., m, :], dy[..., m, :], row_maxes[..., m], row_sums[..., m]
    if dq_sum is not None:
        dq_sum[..., m, :] = pt.zeros((m, pt.span("d")), pt.float32)
    delta = _row_dots(outputs, grads, m) * boost
    if dlse is not None:
        delta -= dlse[..., m]
    stats.deltas[..., m] = delta
    if dsinks is not None and sinks is not None:
        weight = power(as_score(sinks[..., m], unit) - row_max, unit) / row_sum
        dsinks[..., m] = pt.where(row_sum == 0, 0.0, -delta * weight)
    if stats.bases is None:
        stats.levels[..., m] = row_max
        return
    base = pt.where(is_far(row_max, unit) & (row_sum != 0), row_max, 0.0)
    stats.bases[..., m] = base
    stats.levels[..., m] = pt.where(row_sum == 0, math.inf, (row_max - base) * (unit * LOG2_E) + pt.log2(row_sum))
    if m.start == 0:
        found: Any = False
        for rows in pt.steps("m", size=_SCANNED):
            found |= pt.any(is_far(row_maxes[..., rows], unit) & (row_sums[..., rows] != 0))
        stats.far_heads[..., 0] = found


class _Rows(NamedTuple):
    """What a tile's queries bring. `far` says whether to read their `bases`."""

    level: pt.Tile
    norm: Any = None
    bases: Any = None
    far: Any = False


def _weights(scores: Scores, step: pt.Span, cut: Any, s: pt.Tile, rows: _Rows) -> pt.Tile:
    walk = scores.walk
    if rows.far:
        base = rows.bases[*walk.batch, scores.h, step if walk.by_keys else walk.own].pad(0)
        s = s - (base[None, :] if walk.by_keys else base[:, None])
    if rows.bases is None:  # the minimum keeps a product in s from becoming an FMA, which the maximum's was not
        p = power(pt.minimum(s, rows.level) - rows.level, scores.unit())
    else:
        p = pt.exp2(s * (scores.unit() * LOG2_E) - rows.level)
    if cut:
        p = pt.where(scores.allowed(step), p, 0.0)
    return p if rows.norm is None else p * rows.norm


@kernels("Inputs(z=@), @ h m e, @ h m, @ h m?, h? -> @ h m: float32, @ h m: float32", schedules.backward_queries)
def attention_refine(
    x: Inputs,
    dy: pt.Tensor,
    levels: pt.Tensor,
    dlse: pt.Tensor | None,
    sinks: pt.Tensor | None,
    deltas: pt.Tensor,
    norms: pt.Tensor,
    numbers: Numbers,
    *,
    options: Options,
    score_mod: Any,
    mask_mod: Any,
    precision: str = "exact",
) -> None:
    """For float32 and for tiny calls, whose gradients would show the rounding of the saved output.

    A row's norm makes its weights add up to 1. Its delta comes from the GEMM that it will be subtracted from, so
    their errors cancel.
    """
    walk = Walk((x.starts_q, x.starts_k), numbers.left, numbers.right, options)
    dot = partial(pt.dot, precision=precision)
    batch, h, m = walk.batch, walk.head, walk.own
    g, scores = key_head(h), Scores(walk, h, x, numbers, options, score_mod, mask_mod)
    queries, grads, level = x.q[*batch, h, m, :].pad(0), dy[*batch, h, m, :].pad(0), levels[*batch, h, m][:, None]
    row_sum, weighted = pt.zeros((m, 1), pt.float32), pt.zeros((m, 1), pt.float32)
    for n in walk.steps(x.tiles, h):
        cut = walk.is_cut(n, x.kinds, h)
        s, _ = scores.adjust(dot(queries, x.k[*batch, g, n, :].pad(0).T), n)
        dp = dot(grads, x.v[*batch, g, n, :].pad(0).T)
        p = _weights(scores, n, cut, s, _Rows(level))
        if options.dropout:
            dp = pt.where(scores.kept(n), dp * numbers.boost, 0.0)
        row_sum, weighted = row_sum + pt.sum(p, 1, keepdims=True), weighted + pt.sum(p * dp, 1, keepdims=True)
    if sinks is not None:
        row_sum += power(as_score(sinks[h], scores.unit()) - level, scores.unit())
    row_sum = pt.where(row_sum == 0, 1.0, row_sum)
    delta = (weighted / row_sum)[:, 0]
    deltas[*batch, h, m] = delta if dlse is None else delta - dlse[*batch, h, m]
    norms[*batch, h, m] = 1 / row_sum[:, 0]


def _gradients(
    scores: Scores, p: pt.Tile, kept: Any, slope: Any, dp: pt.Tile, delta: pt.Tile
) -> tuple[pt.Tile, pt.Tile]:
    """Those of the scores, and of the scaled `q @ k.T`. `kept` is dropout's."""
    dscore = p * ((dp if kept is None else pt.where(kept, dp * scores.numbers.boost, 0.0)) - delta)
    ds = dscore if slope is None else dscore * slope
    if scores.score_mod is not None:  # it need not have a derivative where it is masked
        ds = pt.where(p == 0, 0.0, ds)
    return dscore, ds


@kernels(
    "Inputs(z=@), @ h m e, Statistics(z=@), @ h m d!? -> @ g n d, @ g n e, @ h n: float32?, @ h m n: float32?",
    schedules.backward,
    by_keys=True,
)
def attention_backward(
    x: Inputs,
    dy: pt.Tensor,
    stats: Statistics,
    dq_sum: pt.Tensor | None,
    dk: pt.Tensor,
    dv: pt.Tensor,
    dslopes: pt.Tensor | None,
    dmask: pt.Tensor | None,
    numbers: Numbers,
    *,
    options: Options,
    score_mod: Any,
    mask_mod: Any,
    precision: str = "exact",
) -> None:
    """Scores are transposed, so that weights and their gradients go to the next GEMMs from registers."""
    walk = Walk((x.starts_q, x.starts_k), numbers.left, numbers.right, options, heads="g", by_keys=True)
    dot = partial(pt.dot, precision=precision)
    batch, g, n = walk.batch, walk.head, walk.own
    keys, values = x.k[*batch, g, n, :].pad(0), x.v[*batch, g, n, :].pad(0)
    dkeys, dvalues = pt.zeros(keys.shape, pt.float32), pt.zeros(values.shape, pt.float32)
    group = pt.size("h") // pt.size("g")
    for member in range(group):
        h = g * group + member
        scores = Scores(walk, h, x, numbers, options, score_mod, mask_mod)
        far = stats.far_heads is not None and stats.far_heads[*batch, h, 0] != 0
        dslope = pt.zeros((n.size, 1), pt.float32)
        for m in walk.steps(x.tiles, h):
            cut = walk.is_cut(m, x.kinds, h)
            queries = x.q[*batch, h, m, :].pad(0)
            grads = dy[*batch, h, m, :].pad(0)
            level = stats.levels[*batch, h, m].pad(0)[None, :]
            delta = stats.deltas[*batch, h, m].pad(0)[None, :]
            norm = None if stats.norms is None else stats.norms[*batch, h, m].pad(0)[None, :]
            s = dot(keys, queries.T)
            dp = dot(values, grads.T)
            rows = _Rows(level, norm, stats.bases, far)
            adjusted, slope = scores.adjust(s, m, derive=True)
            p = _weights(scores, m, cut, adjusted, rows)
            kept = scores.kept(m) if options.dropout else None
            weights = (p if kept is None else pt.where(kept, p, 0.0)).astype(x.v.dtype)
            dscore, ds = _gradients(scores, p, kept, slope, dp, delta)
            if host.is_learning(score_mod):
                pt.accumulate_gradients(score_mod, dscore, scores.scaled(s)[0], walk.b, h, *walk.coordinates(m))
            if dslopes is not None:
                dslope -= pt.sum(dscore * distance(walk, m), 1, keepdims=True)
            if dmask is not None:
                dmask[*batch, h, m, n] = dscore.T
            ds = ds.astype(x.v.dtype)
            dvalues = dot(weights, grads, dvalues)
            if dq_sum is not None:
                dqueries = dot(ds.T, keys)
            dkeys = dot(ds, queries, dkeys)
            if dq_sum is not None:
                pt.atomic_add(dq_sum, (*batch, h, m, pt.span("d")), dqueries)
        if dslopes is not None:
            dslopes[*batch, h, n] = dslope[:, 0]
    dk[*batch, g, n, :] = dkeys * numbers.scale
    dv[*batch, g, n, :] = dvalues * numbers.boost if options.dropout else dvalues


@pt.kernel("... m d -> ... m d", schedule=schedules.rows)
def attention_finish(dq_sum: pt.Tensor, dq: pt.Tensor, scale: float) -> None:
    m = pt.tile("m")
    dq[..., m, :] = dq_sum[..., m, :] * scale


@kernels("Inputs(z=@), @ h m e, Statistics(z=@) -> @ h m d", schedules.backward_queries)
def attention_backward_queries(
    x: Inputs,
    dy: pt.Tensor,
    stats: Statistics,
    dq: pt.Tensor,
    numbers: Numbers,
    *,
    options: Options,
    score_mod: Any,
    mask_mod: Any,
    precision: str = "exact",
) -> None:
    """The gradient of q alone, summed in a fixed order."""
    walk = Walk((x.starts_q, x.starts_k), numbers.left, numbers.right, options)
    dot = partial(pt.dot, precision=precision)
    batch, h, m = walk.batch, walk.head, walk.own
    g, scores = key_head(h), Scores(walk, h, x, numbers, options, score_mod, mask_mod)
    queries, grads = x.q[*batch, h, m, :], dy[*batch, h, m, :]
    level, delta = stats.levels[*batch, h, m][:, None], stats.deltas[*batch, h, m][:, None]
    norm = None if stats.norms is None else stats.norms[*batch, h, m][:, None]
    far = stats.far_heads is not None and stats.far_heads[*batch, h, 0] != 0
    acc = pt.zeros((m, pt.span("d").size), pt.float32)
    for n in walk.steps(x.tiles, h):
        cut = walk.is_cut(n, x.kinds, h)
        keys = x.k[*batch, g, n, :].pad(0)
        s = dot(queries, keys.T)
        dp = dot(grads, x.v[*batch, g, n, :].pad(0).T)
        s, slope = scores.adjust(s, n, derive=True)
        p = _weights(scores, n, cut, s, _Rows(level, norm, stats.bases, far))
        _, ds = _gradients(scores, p, scores.kept(n) if options.dropout else None, slope, dp, delta)
        acc = dot(ds.astype(x.v.dtype), keys, acc)
    dq[*batch, h, m, :] = acc * numbers.scale


@pt.kernel("b+1, h m -> b h: float32")
def sequence_sums(starts: pt.Tensor, x: pt.Tensor, sums: pt.Tensor) -> None:
    b, h = pt.index("b h")
    acc = pt.zeros((pt.tile_size("m"),), pt.float32)
    for m in pt.steps(sequence(starts, b, "m")):
        acc += x[h, m].pad(0)
    sums[b, h] = pt.sum(acc, 0)
