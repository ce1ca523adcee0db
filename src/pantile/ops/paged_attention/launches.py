"""The host code of `paged_attention` and `mla_decode`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import pantile as pt
from pantile.ops import _fitting
from pantile.ops._rows import allocate, cdiv, has_aligned_rows, multiprocessors
from pantile.ops.attention.walk import divide_options
from pantile.ops.paged_attention import schedules
from pantile.ops.paged_attention.arguments import Tensors, results, returned
from pantile.ops.paged_attention.kernels import Partials, Results, combine_partials, paged_attention
from pantile.ops.paged_attention.layout import Layout
from pantile.ops.paged_attention.plan import Splits, plan_splits
from pantile.runtime import host

_UNBOUNDED = 1 << 29
_INVARIANT_ROWS = 64
_LEAST_PIECE = 8  # rows of a swizzle


def _need(given: Tensors, outputs: int, invariant: bool) -> schedules.Need:
    q, k = given.q, given.k_cache
    longest = q.shape[1] if given.cu_seqlens_q is None else max(q.shape[0] - given.sequences + 1, 1)
    rows = _INVARIANT_ROWS if invariant else longest * (q.shape[-2] // k.shape[2])
    return schedules.Need(rows, q.shape[-1], outputs, q.dtype, k.dtype, k.shape[1])


def _layout(need: schedules.Need, tiling: schedules.Tiling, group: int, aligned: bool, invariant: bool) -> Layout:
    """`aligned` is whether the caches' rows are."""
    # Heads that overfill a tile are split among programs that run side by side, so L2 serves all but one.
    group = max(size for size in range(1, tiling.rows + 1) if group % size == 0)
    piece, target = math.gcd(need.page, tiling.keys), host.target()
    boxes = target and target.has_tma and need.dtype is not pt.float32 and aligned
    if not boxes or invariant or piece < _LEAST_PIECE:  # a box puts its keys where the sequence's length says
        piece = 1
    return Layout(
        *(tiling.rows, tiling.keys, group, need.page, piece, invariant, tiling.warps, tiling.stages),
        sums_late=tiling.rows < 16 * tiling.warps,
        once=need.rows <= 2 * tiling.rows,
        overhead=cdiv(192 if need.outputs > 256 else 128, tiling.keys),
        slack=cdiv(128, tiling.keys),
    )


def attend(
    *arrays: Any, return_lse: bool, batch_invariant: bool, window: Any, value_dim: int | None = None, **scoring: Any
) -> Any:
    """With `value_dim`, the keys start with the values."""
    given = Tensors(*arrays)
    q, k, starts = given.q, given.k_cache, given.cu_seqlens_q
    y, lse = allocate(results(given, value_dim or given.v_cache.shape[-1]))
    if y.size == 0:
        return returned(given, y, lse, return_lse)
    width = value_dim or q.shape[-1]
    rest = width < q.shape[-1]
    caches = [k[..., :width], given.v_cache, k[..., width:] if rest else None]
    window = window and tuple(side if side < _UNBOUNDED else -1 for side in window)
    slopes = given.alibi_slopes and given.alibi_slopes.expand(given.sequences, q.shape[-2])
    natural = q.dtype is pt.float32 or slopes is not None
    options, numbers = divide_options({**scoring, "window": window}, q.shape[-1], natural)
    sides, room = (numbers.left, numbers.right), given.block_table.shape[1] * k.shape[1]
    need, group = _need(given, y.shape[-1], batch_invariant), q.shape[-2] // k.shape[2]
    aligned = all(x is None or has_aligned_rows(x) for x in caches)
    scales = [x and x.expand(k.shape[2]) for x in (given.k_scale, given.v_scale)]

    def launch(tiling: schedules.Tiling, main_only: bool = False) -> None:
        layout = _layout(need, tiling, group, aligned, batch_invariant)

        def by_groups(x: Any) -> Any:
            """`[B, S, H, ...]` or `[T, H, ...]` as `[B or 1, S or T, H / group, group, ...]`."""
            x = x if starts is None else x[None]
            return x.reshape(*x.shape[:2], x.shape[2] // layout.group, layout.group, *x.shape[3:])

        queries = by_groups(q)
        batch, tokens, heads = queries.shape[:3]
        count = batch * cdiv(tokens * layout.group, layout.rows) + (0 if starts is None else given.sequences + 2)
        workers = max(min(tiling.resident * multiprocessors() // heads, count * cdiv(room, layout.keys)), 1)
        planned = count > 1 or batch_invariant
        items, stretches = (host.empty((length, 8), pt.int32) if planned else None for length in (count, workers))
        tables = items, stretches
        constants: dict[str, Any] = {"layout": layout, "options": options}
        if planned and not main_only:
            dtype = pt.int32 if count * (cdiv(room, layout.keys) + layout.overhead) < _UNBOUNDED else pt.int64
            plan_splits(given.seq_lens, starts, tokens, room, *sides, out=tables, dtype=dtype, **constants)

        splits, sinks = Splits(*tables, given.seq_lens), given.sinks and given.sinks.reshape(heads, layout.group)
        written = Results(by_groups(given.out or y), by_groups(lse.mT) if return_lse else None)
        slots = workers, 2, heads, min(layout.rows, tokens * layout.group)
        partials = Partials(*(host.empty(shape, pt.float32) for shape in ((*slots, y.shape[-1]), slots, slots)))
        operands = queries[..., :width], *caches[:2], queries[..., width:] if rest else None, caches[2]
        grouped_slopes = slopes and slopes.reshape(given.sequences, heads, layout.group)
        inputs = *operands, given.block_table, splits, sinks, *scales, grouped_slopes, written
        constants["varlen"] = starts is not None
        paged_attention(*inputs, *numbers[:2], *sides, out=partials, **constants)
        if workers > 1 and not batch_invariant and not main_only:
            combine_partials(splits, partials, written, room, *sides, **constants)

    tilings = schedules.tilings(need, host.target())
    like = *tilings, *need[1:], group, options, batch_invariant, return_lse, *given
    tiling, blocks = _fitting.first_fitting_launch(tilings, partial(launch, main_only=True), like)
    launch(tiling._replace(resident=max(min(tiling.resident, blocks), 1)))
    return returned(given, y, lse, return_lse)


def attend_latent(q: Any, cache: Any, table: Any, lengths: Any, cache_scale: Any = None, **options: Any) -> Any:
    given = Tensors(q, cache[:, :, None], None, table, lengths, k_scale=cache_scale, v_scale=cache_scale)
    return attend(*given, causal=True, window=None, batch_invariant=False, **options)
