"""The forward kernel: an online softmax along the keys."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _indices
from pantile.ops._online_softmax import OnlineSoftmax
from pantile.ops.attention import schedules
from pantile.ops.attention.operands import Inputs, kernels
from pantile.ops.attention.scores import Scores
from pantile.ops.attention.walk import Numbers, Options, Walk, key_head


@pt.bundle("b h?, b g?, b g?")
class Scales(NamedTuple):
    """Those of FP8 inputs."""

    q_scale: Any
    k_scale: Any
    v_scale: Any


@pt.bundle("z h m: float32?, z h m: float32?, z h m e: v?")
class Saved(NamedTuple):
    """For the backward pass. An LSE would lose the row sum beside a huge row max."""

    row_max: Any
    row_sum: Any
    unboosted: Any  # the output before dropout's boost


@kernels("Inputs(z=@), h?, Scales -> @ h m e: v, @ h m: float32?, Saved(z=@)", schedules.forward)
def attention(
    x: Inputs,
    sinks: pt.Tensor | None,
    scales: Scales,
    y: pt.Tensor,
    lse: pt.Tensor | None,
    saved: Saved,
    numbers: Numbers,
    *,
    options: Options,
    score_mod: Any,
    mask_mod: Any,
    precision: str = "exact",
    packed: int = 1,
    splits: bool = False,
) -> None:
    """The queries of `packed` heads share a tile, as in FlashAttention-3's PackGQA: all that read one KV head, or 1.

    With `splits`, the schedule may split the keys among blocks.
    """
    walk = Walk((x.starts_q, x.starts_k), numbers.left, numbers.right, options, packed=packed)
    batch, b, h, m = walk.batch, walk.b, walk.head, walk.own
    g = h if packed > 1 else key_head(h)
    for factors, head in ((scales.q_scale, h), (scales.k_scale, g)):
        if factors is not None:
            numbers = numbers._replace(scale=numbers.scale * factors[b, head])
    scores = Scores(walk, h, x, numbers, options, score_mod, mask_mod)
    unit, rows = scores.unit(), walk.queries()

    queries = walk.as_rows(x.q[*rows, :])
    softmax = OnlineSoftmax.start(walk.rows if packed > 1 else m, pt.span("e").size)
    for n in walk.steps(x.tiles, h):
        cut = walk.is_cut(n, x.kinds, h)
        s, _ = scores.adjust(pt.dot(queries, x.k[*batch, g, n, :].pad(0).T, precision=precision), n)
        if cut:
            s = pt.where(scores.allowed(n), s, -math.inf)
        softmax, p = softmax.update(s, unit, x.v.dtype, splits=splits)
        if options.dropout:
            p = pt.where(scores.kept(n), p, 0.0)
        softmax = softmax.accumulate(p.astype(x.v.dtype), x.v[*batch, g, n, :].pad(0), precision)

    if scales.v_scale is not None:
        softmax = softmax._replace(gain=scales.v_scale[b, g])
    if sinks is not None:
        softmax = softmax.with_sink(sinks[walk.places()[0]][:, None] if packed > 1 else sinks[h], unit)
    output = softmax.acc * (softmax.normalizer() * numbers.boost) if options.dropout else softmax.finish()
    y[*rows, :] = walk.as_indexed(output)
    if lse is not None:
        lse[rows] = walk.as_indexed(softmax.lse(unit))
    if saved.row_max is not None:
        saved.row_max[rows], saved.row_sum[rows] = [walk.as_indexed(each[:, 0]) for each in softmax[:2]]
    if saved.unboosted is not None:
        saved.unboosted[*rows, :] = softmax.finish()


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
def begin_varlen(starts_q: pt.Tensor, starts_k: pt.Tensor, y: pt.Tensor, keys: int) -> None:
    """Clears the rows that belong to no sequence, and checks the offsets."""
    m = pt.tile("m")
    _fill(starts_q, y, m, 0.0)
    for i in range(m.start // m.size, pt.size("b") + 1, pt.cdiv(pt.size("m"), m.size)):
        _indices.check_offset(starts_q, i, pt.size("m"), "attention: cu_seqlens_q")
        _indices.check_offset(starts_k, i, keys, "attention: cu_seqlens_k")
