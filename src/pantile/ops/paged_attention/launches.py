"""The host code of `paged_attention` and `mla_decode`."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops._rows import cdiv, has_aligned_rows, multiprocessors
from pantile.ops.attention.walk import Options, divide_options
from pantile.ops.paged_attention import kernels, schedules
from pantile.ops.paged_attention.arguments import Tensors, results
from pantile.ops.paged_attention.layout import Layout
from pantile.ops.paged_attention.plan import share_keys
from pantile.runtime import host
from pantile.runtime.host import Array

_UNBOUNDED = 1 << 29
_INVARIANT_ROWS = 64
_LEAST_PIECE = 8  # rows of a swizzle


def _layout(given: Tensors, caches: list[Any], invariant: bool) -> tuple[Layout, int]:
    """Also gives how many programs fill the machine."""
    q, k, target = given.q, given.k_cache, host.target()
    group, page = q.shape[-2] // k.shape[2], k.shape[1]
    longest = q.shape[1] if given.cu_seqlens_q is None else max(q.shape[0] - given.sequences + 1, 1)
    keys, values, _ = caches
    rows = _INVARIANT_ROWS if invariant else longest * group
    outputs = (values or keys).shape[-1]
    need = schedules.Need(rows, q.shape[-1], outputs if values else 0, outputs, q.dtype, k.dtype, page)
    tiling = schedules.tiling(need, target)
    # Heads that overfill a tile are split among programs that run side by side, so the cache serves all but one.
    group = max(size for size in range(1, tiling.rows + 1) if group % size == 0)
    piece = math.gcd(page, tiling.keys)
    aligned = all(x is None or has_aligned_rows(x) for x in caches)
    boxes = target and target.has_tma and q.dtype is not pt.float32 and aligned
    if not boxes or invariant or piece < _LEAST_PIECE:  # a box puts its keys where the sequence's length says
        piece = 1
    layout = Layout(
        *tiling[:2],
        group,
        page,
        piece,
        invariant,
        tiling.warps,
        tiling.stages,
        sums_late=tiling.rows < 16 * tiling.warps,
        once=rows <= 2 * tiling.rows,
        overhead=cdiv(192 if outputs > 256 else 128, tiling.keys),
        slack=cdiv(128, tiling.keys),
    )
    return layout, tiling.resident * multiprocessors()


def _share(
    given: Tensors, layout: Layout, options: Options, count: int, workers: int, scalars: tuple[int, ...]
) -> tuple[Array, Array]:
    """The tables of `count` items and of the workers. `scalars` are the tokens, the room and the window."""
    room = scalars[1]
    tables = host.empty((count, 8), pt.int32), host.empty((workers, 8), pt.int32)
    dtype = pt.int32 if count * (cdiv(room, layout.keys) + layout.overhead) < _UNBOUNDED else pt.int64
    share_keys(given.seq_lens, given.cu_seqlens_q, *scalars, out=tables, layout=layout, options=options, dtype=dtype)
    return tables


def attend(
    given: Tensors,
    *,
    causal: bool,
    scale: float | None,
    window: tuple[int, ...] | None,
    softcap: float | None,
    return_lse: bool,
    batch_invariant: bool,
    value_dim: int | None = None,
) -> list[Array | None]:
    """The output, which may be `given.out`, and the LSE. With `value_dim`, the keys start with the values."""
    q, k, starts = given.q, given.k_cache, given.cu_seqlens_q
    y, lse = (host.empty(x.shape, x.dtype) for x in results(given, value_dim or given.v_cache.shape[-1]))
    outputs = [given.out or y, lse if return_lse else None]
    if y.size == 0:
        return outputs
    width = value_dim or q.shape[-1]
    rest = width < q.shape[-1]
    caches = [k[..., :width], given.v_cache, k[..., width:] if rest else None]
    layout, programs = _layout(given, caches, batch_invariant)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    window = window and tuple(side if side < _UNBOUNDED else -1 for side in window)
    options, numbers = divide_options(scale, causal, window, softcap, 0.0, q.dtype is pt.float32)
    sides = numbers.left, numbers.right

    def by_groups(x: Any) -> Any:
        """`[B, S, H, ...]` or `[T, H, ...]` as `[B or 1, S or T, H / group, group, ...]`."""
        x = x if starts is None else x[None]
        return x.reshape(*x.shape[:2], x.shape[2] // layout.group, layout.group, *x.shape[3:])

    q = by_groups(q)
    batch, tokens, heads = q.shape[:3]
    count = batch * cdiv(tokens * layout.group, layout.rows) + (0 if starts is None else given.sequences + 2)
    room = given.block_table.shape[1] * layout.page
    workers = max(min(programs // heads, count * cdiv(room, layout.keys)), 1)
    alone = count == 1 and not batch_invariant
    shares = (None, None) if alone else _share(given, layout, options, count, workers, (tokens, room, *sides))

    sinks = given.sinks and given.sinks.reshape(heads, layout.group)
    scales = [x and x.expand(k.shape[2]) for x in (given.k_scale, given.v_scale)]
    written = by_groups(outputs[0]), by_groups(lse.mT) if return_lse else None
    parts = workers, 2, heads, min(layout.rows, tokens * layout.group)
    scratch = tuple(host.empty(shape, pt.float32) for shape in ((*parts, y.shape[-1]), parts, parts))
    operands = q[..., :width], *caches[:2], q[..., width:] if rest else None, caches[2], given.block_table
    constants = {"layout": layout, "options": options, "packed": starts is not None}
    kernels.paged_attention(
        *operands, *shares, given.seq_lens, sinks, *scales, *written, *numbers[:2], *sides, out=scratch, **constants
    )
    if workers > 1 and not batch_invariant:
        kernels.join_parts(*shares, given.seq_lens, *scratch, *written, room, *sides, **constants)
    return outputs
