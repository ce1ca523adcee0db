"""The host code of `sparse_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import reductions
from pantile.ops._rows import allocate, cdiv, with_aligned_rows
from pantile.ops.attention.walk import divide_options
from pantile.ops.sparse_attention import backward as gradient_kernels
from pantile.ops.sparse_attention import schedules
from pantile.ops.sparse_attention.arguments import results
from pantile.ops.sparse_attention.backward import Sums
from pantile.ops.sparse_attention.forward import Lists, sparse_attention, survey_lists
from pantile.runtime import host
from pantile.runtime.array import padded
from pantile.runtime.host import Array
from pantile.runtime.movement import clear

_SCORES = 1 << 26  # that the backward pass holds at a time


def _lists(indices: Array, k: Array) -> Lists:
    return Lists(indices, *survey_lists(indices, k.shape[0]))


def _by_groups(x: Any, groups: int) -> Any:
    """`[T, H, ...]` as `[T, Hkv, H / Hkv, ...]`."""
    return x and x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


def forward(*arrays: Any, save: bool, scale: Any, value_dim: Any, aliased: bool, return_lse: bool, **_: Any) -> Any:
    q, k, v, indices, sinks = arrays
    y, lse = allocate(results(q, v, value_dim))
    if y.size:
        groups, width = k.shape[1], y.shape[-1]
        options, numbers = divide_options({"scale": scale, "causal": False}, q.shape[-1], q.dtype is pt.float32)
        q, k = _by_groups(with_aligned_rows(q), groups), with_aligned_rows(k)
        if (v is None or aliased) and width == q.shape[-1]:
            operands: tuple[Any, ...] = q, k, None, None, None
        elif (v is None or aliased) and width % 8 == 0:
            operands = q[..., :width], k[..., :width], None, q[..., width:], k[..., width:]
        else:
            operands = q, k, k[..., :width] if v is None else with_aligned_rows(v), None, None
        sparse_attention(
            *(*operands, _lists(indices, k), sinks and sinks.reshape(q.shape[1:3]), numbers.scale),
            out=(_by_groups(y, groups), _by_groups(lse.mT, groups) if return_lse else None),
            natural=options.natural,
            splits=schedules.should_split(q.shape[:3], indices.shape[2], host.target()),
        )
    return [y, lse] if return_lse else [y], arrays


class _Scatter(NamedTuple):
    """The float32 gradient of k or v, and what a deterministic pass first adds a chunk's terms to."""

    gradient: Array
    fixed: Sums | None

    @staticmethod
    def start(shape: Sequence[int], deterministic: bool) -> _Scatter:
        in_fixed_point = deterministic and host.target() is not None  # the interpreter runs programs in order
        fixed = Sums(host.empty(shape, pt.int64), host.empty(shape, pt.int32)) if in_fixed_point else None
        return _Scatter(host.zeros(shape, pt.float32), fixed)

    def add(self, operands: tuple[Any, ...], scale: float) -> None:
        if self.fixed is None:
            gradient_kernels.sparse_key_gradients(*operands, Sums(self.gradient, None), scale)
            return
        for each in self.fixed:
            clear(each)
        for sums in (Sums(None, self.fixed.peaks), self.fixed):
            gradient_kernels.sparse_key_gradients(*operands, sums, scale)
        gradient_kernels.add_fixed_point(*(x.reshape(-1) for x in (*self.fixed, self.gradient)))


def backward(
    grads: Sequence[Any],
    residuals: Sequence[Any],
    wanted: Sequence[Any],
    *,
    scale: Any,
    deterministic: bool,
    **options: Any,
) -> Any:
    q, k, v, indices, sinks = residuals
    (tokens, heads, size), groups, length = q.shape, k.shape[1], indices.shape[2]
    if tokens == 0 or heads == 0:
        return [None] * len(wanted)
    scale, y = size**-0.5 if scale is None else scale, results(q, v, options["value_dim"])[0]
    dy, q = (_by_groups(with_aligned_rows(x), groups) for x in (grads[0] or host.zeros(y.shape, y.dtype), q))
    dlse = _by_groups(grads[1].mT, groups) if options["return_lse"] and grads[1] else None
    keys, lists = with_aligned_rows(k), _lists(indices, k)
    values = v and with_aligned_rows(v)
    dq, dsinks = wanted[0] and host.empty(q.shape, q.dtype), wanted[4] and host.empty(q.shape[:3], pt.float32)
    dk, dv = (spec and _Scatter.start(spec.shape, deterministic) for spec in wanted[1:3])

    most = cdiv(tokens, cdiv(tokens, max(_SCORES // max(heads * length, 1), 1)))
    scratch = [padded((most, *q.shape[1:3], length), dtype) for dtype in (pt.float32, pt.float32, q.dtype, q.dtype)]
    for start in range(0, tokens, most):
        t = slice(start, min(start + most, tokens))
        own, (scores, dp, p, ds) = Lists(*(x[t] for x in lists)), (x[: t.stop - start] for x in scratch)
        gradient_kernels.sparse_scores(q[t], keys, dy[t], values, own, scale, out=(scores, dp))
        extras = dlse and dlse[t], sinks and sinks.reshape(q.shape[1:3])
        gradient_kernels.sparse_softmax_backward(scores, dp, own, *extras, out=(p, ds, dsinks and dsinks[t]))
        if dq:
            gradient_kernels.sparse_query_gradients(ds, keys, own, scale, out=dq[t])
        if dk:
            dk.add((ds, q[t], *((p, dy[t]) if v is None else (None, None)), own), scale)
        if dv:
            dv.add((p, dy[t], None, None, own), 1.0)
    dsinks = dsinks and reductions.sum_to(dsinks.reshape(tokens, heads), wanted[4])
    return [dq and dq.reshape(tokens, heads, size), dk and dk.gradient, dv and dv.gradient, None, dsinks]
