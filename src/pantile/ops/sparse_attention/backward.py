"""The backward kernels of `sparse_attention`: GEMMs around a softmax, for a chunk of tokens whose scores are stored.

A token's heads are the rows of each GEMM, and the places in its list the columns. Past a list's stop, only ds
is written.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.language.gradients import FIXED_ONE, unit_of
from pantile.ops._indices import nan_unless
from pantile.ops._online_softmax import OnlineSoftmax, inverse, weights
from pantile.ops.sparse_attention import schedules
from pantile.ops.sparse_attention.forward import Lists


@pt.kernel("t g h d, n g d, t g h e, n g e?, Lists -> t g h s: float32, t g h s: float32", schedule=schedules.scores)
def sparse_scores(
    q: pt.Tensor,
    k: pt.Tensor,
    dy: pt.Tensor,
    v: pt.Tensor | None,
    lists: Lists,
    scores: pt.Tensor,
    dp: pt.Tensor,
    scale: float,
) -> None:
    """The scores, and the gradients of their weights. Without `v`, the keys start with the values."""
    t, g = pt.index("t g")
    h, s = pt.tile("h s")
    if s.start < lists.stops[t, g]:
        rows = lists.indices[t, g, s]
        products, slopes = pt.zeros((h, s), pt.float32), pt.zeros((h, s), pt.float32)
        for d in pt.steps("d"):
            keys = k[rows, g, d]
            products = pt.dot(q[t, g, h, d], keys.T, products)
            if v is None:  # dy is 0 past its last column
                slopes = pt.dot(dy[t, g, h, d.pad()], keys.T, slopes)
        scores[t, g, h, s] = pt.where(rows[None, :] == -1, -math.inf, products * scale)
        if v is not None:
            for e in pt.steps("e"):
                slopes = pt.dot(dy[t, g, h, e], v[rows, g, e].T, slopes)
        dp[t, g, h, s] = slopes


@pt.kernel("t g h s, t g h s, Lists, t g h?, g h? -> t g h s, t g h s, t g h: float32?")
def sparse_softmax_backward(
    scores: pt.Tensor,
    dp: pt.Tensor,
    lists: Lists,
    dlse: pt.Tensor | None,
    sinks: pt.Tensor | None,
    p: pt.Tensor,
    ds: pt.Tensor,
    dsinks: pt.Tensor | None,
) -> None:
    """The weights, and the gradients of the scores. A row's delta is the mean of `dp` under those very weights."""
    t, g = pt.index("t g")
    h, listed = pt.tile("h"), pt.span("s").narrow(stop=lists.stops[t, g])
    softmax = OnlineSoftmax.start(h, 1)
    for s in pt.steps(listed):
        softmax, own = softmax.update(scores[t, g, h, s], 1.0, pt.float32)
        softmax = softmax._replace(
            acc=softmax.acc * softmax.gain + pt.sum(own * dp[t, g, h, s], 1, keepdims=True), gain=1.0
        )
    if sinks is not None:
        softmax = softmax.with_sink(sinks[g, h][:, None], 1.0)
    row_sum = nan_unless(lists.sound[t, g] != 0, softmax.row_sum)
    delta = pt.where(row_sum == 0, 0.0, softmax.acc * softmax.gain / row_sum)
    if dlse is not None:
        delta -= dlse[t, g, h][:, None]
    for s in pt.steps("s"):
        live = s.narrow(stop=listed.stop)
        weight = weights(scores[t, g, h, live], softmax.row_max) * inverse(row_sum)
        p[t, g, h, live], ds[t, g, h, s] = weight, (weight * (dp[t, g, h, live] - delta)).pad(0)
    if dsinks is not None and sinks is not None:
        dsinks[t, g, h] = (weights(sinks[g, h][:, None], softmax.row_max) * inverse(row_sum) * -delta)[:, 0]


@pt.kernel("t g h s, n g d, Lists -> t g h d", schedule=schedules.queries)
def sparse_query_gradients(ds: pt.Tensor, k: pt.Tensor, lists: Lists, dq: pt.Tensor, scale: float) -> None:
    t, g = pt.index("t g")
    h, d = pt.tile("h d")
    acc = pt.zeros((h, d), pt.float32)
    for s in lists.steps(t, g):
        acc = pt.dot(ds[t, g, h, s], k[lists.indices[t, g, s], g, d], acc)
    dq[t, g, h, d] = acc * scale


@pt.bundle("n g d!?, n g d!?")
class Sums(NamedTuple):
    """Where terms are added: in float32 with no `peaks`, or else in fixed point, in units of each element's peak.

    With no `totals`, a launch only finds the peaks: the bits of each element's largest term.
    """

    totals: Any
    peaks: Any

    def add(self, at: tuple[Any, ...], terms: pt.Tile) -> None:
        if self.totals is None:
            pt.atomic_max(self.peaks, at, pt.abs(terms).bitcast(pt.int32))
        elif self.peaks is None:
            pt.atomic_add(self.totals, at, terms)
        else:
            pt.atomic_add(self.totals, at, pt.round_even(terms / unit_of(self.peaks[at]) * FIXED_ONE).astype(pt.int64))


@pt.kernel("t g h s, t g h d, t g h s?, t g h e?, Lists, Sums ->", schedule=schedules.keys)
def sparse_key_gradients(
    ds: pt.Tensor, q: pt.Tensor, p: pt.Tensor | None, dy: pt.Tensor | None, lists: Lists, sums: Sums, scale: float
) -> None:
    """Adds `scale * ds^T q` to the listed rows, and `p^T dy` to their first columns."""
    t, g = pt.index("t g")
    s, d = pt.tile("s d")
    if s.start < lists.stops[t, g]:
        acc = pt.zeros((s, d), pt.float32)
        for h in pt.steps("h"):
            acc = pt.dot(ds[t, g, h, s].T, q[t, g, h, d], acc)
        acc *= scale
        if p is not None and dy is not None and d.start < pt.size("e"):
            for h in pt.steps("h"):
                acc = pt.dot(p[t, g, h, s].T, dy[t, g, h, d], acc)
        sums.add((lists.indices[t, g, s], g, d), acc)


@pt.kernel("n, n, n! ->")
def add_fixed_point(totals: pt.Tensor, peaks: pt.Tensor, gradient: pt.Tensor) -> None:
    n = pt.tile("n")
    unit = unit_of(peaks[n])
    gradient[n] += pt.where(unit == math.inf, math.nan, totals[n].astype(pt.float32) * (1 / FIXED_ONE) * unit)
