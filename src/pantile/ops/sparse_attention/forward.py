"""The forward kernels of `sparse_attention`. They see q as `[T, Hkv, H / Hkv, D]`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._indices import names_row, nan_unless
from pantile.ops._online_softmax import OnlineSoftmax
from pantile.ops.sparse_attention import schedules

_HEADROOM = 8.0  # in powers of two: how far a weight may rise above 1 before the sums so far are rescaled


@pt.bundle("t g s, t g, t g, t g")
class Lists(NamedTuple):
    """Each token's keys, and what `survey_lists` found.

    Attributes:
        stops: The place after the last key.
        holes: The place of the first -1, or else the list's length.
        sound: 1 unless an index is out of range.
    """

    indices: Any
    stops: Any
    holes: Any
    sound: Any

    def steps(self, t: Any, g: Any) -> Any:
        """The tiles of a list, but for those at its end that have no key."""
        return pt.steps("s", within=(0, self.stops[t, g]))


@pt.kernel("t g s -> t g: int32, t g: int32, t g: int32", schedule=schedules.survey)
def survey_lists(indices: pt.Tensor, stops: pt.Tensor, holes: pt.Tensor, sound: pt.Tensor, keys: int) -> None:
    t, g = pt.index("t g")
    stop, hole, valid = pt.zeros((), pt.int32), pt.size("s").astype(pt.int32), pt.full((), True)
    for s in pt.steps("s"):
        rows, places = indices[t, g, s], s.index.astype(pt.int32)
        valid &= pt.all(names_row(rows, keys, "sparse_attention: indices"))
        stop = pt.maximum(stop, pt.max(pt.where(rows == -1, 0, places + 1)))
        hole = pt.minimum(hole, pt.min(pt.where(rows == -1, places, hole)))
    stops[t, g], holes[t, g], sound[t, g] = stop, hole, valid


@pt.kernel(
    "t g h d, n g d, n g e?, t g h r?, n g r?, Lists, g h? -> t g h e, t g h: float32?", schedule=schedules.forward
)
def sparse_attention(
    q: pt.Tensor,
    k: pt.Tensor,
    v: pt.Tensor | None,
    q_rest: pt.Tensor | None,
    k_rest: pt.Tensor | None,
    lists: Lists,
    sinks: pt.Tensor | None,
    y: pt.Tensor,
    lse: pt.Tensor | None,
    scale: float,
    *,
    natural: bool,
    splits: bool,
) -> None:
    """Without `v`, the keys are the values too, and `q_rest` and `k_rest` hold the columns that only scores use.

    With `natural`, scores are scaled at once and not in their exponent. With `splits`, blocks may share a list.
    """
    t, g = pt.index("t g")
    h = pt.tile("h")
    unit, headroom = 1.0 if natural else scale, None if natural or splits else _HEADROOM
    queries, others, hole = q[t, g, h, :], None if q_rest is None else q_rest[t, g, h, :], lists.holes[t, g]
    softmax = OnlineSoftmax.start(h, pt.span("e").size, 1 if splits else pt.tile_size("s"))
    for s in lists.steps(t, g):
        rows = lists.indices[t, g, s].pad(-1)
        keys = k[rows, g, :]
        scores = pt.dot(queries, keys.T)
        if others is not None and k_rest is not None:
            scores = pt.dot(others, k_rest[rows, g, :].T, scores)
        if natural:
            scores *= scale
        if s.start + s.size > hole:
            scores = pt.where(lists.indices[t, g, s].pad(-1)[None, :] == -1, -math.inf, scores)
        softmax, p = softmax.update(scores, unit, q.dtype, headroom=headroom, splits=splits)
        values = keys if v is None else v[rows, g, :]
        softmax = softmax.accumulate(p.astype(q.dtype), values.pad(0))

    softmax = softmax._replace(row_sum=nan_unless(lists.sound[t, g] != 0, softmax.summed().row_sum))
    if sinks is not None:
        softmax = softmax.with_sink(sinks[g, h][:, None], unit)
    y[t, g, h, :] = softmax.finish()
    if lse is not None:
        lse[t, g, h] = softmax.lse(unit)
