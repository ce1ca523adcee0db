"""`index_top_k`."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops._rows import power_of_two, with_aligned_rows
from pantile.ops.indexer import arguments, schedules
from pantile.ops.indexer.kernels import index_scores, select_keys
from pantile.ops.indexer.ranges import Ranges, check_pages, index_ranges
from pantile.runtime import host
from pantile.runtime.array import padded
from pantile.runtime.host import Array

_SCORES = 1 << 26  # that are held at a time, unless the fewest tokens have more
_FEWEST_TOKENS = 128
_LEAST_PIECE = 8  # rows of a swizzle


def _piece(k: Array) -> int:
    """How many keys of a page are loaded as one TMA box. With 1 they are gathered."""
    target = host.target()
    piece = math.gcd(k.shape[1], schedules.keys(k.dtype, target))
    return piece if target and target.has_tma and k.dtype is not pt.float32 and piece >= _LEAST_PIECE else 1


def _forward(*arrays: Any, save: bool, count: int, causal: bool) -> Any:
    given = arguments.Tensors(*arrays)
    result, table = host.empty((*given.q.shape[:-2], count), pt.int32), given.block_table
    if result.size == 0:
        return [result], []
    q, weights, bounds, chosen = (
        x if given.q.ndim == 4 else x and x[None]
        for x in (with_aligned_rows(given.q), given.weights, given.bounds, result)
    )
    k = given.k if table else with_aligned_rows(given.k if given.k.ndim == 3 else given.k[None])
    (batch, length, heads, _), (pages, page, _) = q.shape, k.shape
    room = page * (table.shape[1] if table else 1)
    ranges = Ranges(*(host.empty((batch, length), pt.int32) for _ in Ranges._fields))
    sequences = given.cu_seqlens_q, given.cu_seqlens_k, table, given.seq_lens
    index_ranges(*sequences, bounds, room, out=ranges, causal=causal)
    if table:
        check_pages(table, given.seq_lens, pages, page)

    # Neighbours in a varlen batch may have different pages, and so cannot share their keys.
    tokens = 1 if table and given.cu_seqlens_q else schedules.tokens(heads, q.dtype, host.target())
    tokens = power_of_two(min(length, tokens))
    constants = {"tokens": tokens, "page": page if table else 0, "piece": _piece(k) if table else 0}
    most = max(_SCORES // max(room, 1) // _FEWEST_TOKENS, 1) * _FEWEST_TOKENS
    tall, long = min(max(most // length, 1), batch), min(most, length)
    scratch = padded((tall, long, room), pt.float32)
    for first in range(0, batch, tall):
        for start in range(0, length, long):
            at = slice(first, first + tall), slice(start, start + long)
            own = Ranges(*(x[at] for x in ranges))
            scores = scratch[: own.starts.shape[0], : own.starts.shape[1]]
            if room > count:
                index_scores(q[at], k if table else k[at[0]], weights[at], own, table, count, out=scores, **constants)
            select_keys(scores, own, table, pages, page, first, out=chosen[at])
    return [result], []


_INDEX_TOP_K = host.Operator(
    "index_top_k",
    " ".join(name if name in ("q", "k", "weights") else f"{name}?" for name in arguments.Tensors._fields),
    {"count": int, "causal": bool},
    arguments.shapes,
    _forward,
    autocast="q k",
)


def index_top_k(
    q: Any,
    k: Any,
    weights: Any,
    count: int,
    *,
    causal: bool = True,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    block_table: Any = None,
    seq_lens: Any = None,
    bounds: Any = None,
) -> Any:
    """DeepSeek's indexer: each token's best keys by `sum_h weights[h] * relu(q[h] . k)`, as int32 `[..., count]`.

    They are rows of k with its leading dimensions flattened, as `sparse_attention` takes them, in the order of their
    positions. A token with fewer keys gets -1 after them. Ties go to the earlier key, and NaN counts as the greatest.

    Args:
        q: `[B, Sq, H, D]`, or `[T, H, D]` for one sequence or with `cu_seqlens_q`. H is up to 64, and D up to 128.
        k: `[B, Sk, D]` or `[N, D]`, as q is, or `[pages, page size, D]` with `block_table`. All heads read it.
        weights: `[B, Sq, H]` or `[T, H]`, of any floating dtype.
        count: How many keys a token gets.
        causal: Leaves out the keys after a token's diagonal, which is key `i + Sk - Sq`.
        cu_seqlens_q, cu_seqlens_k: As for `attention`. With `block_table` there is only the first.
        block_table, seq_lens: As for `paged_attention`, but that on a GPU one out of range makes a later call raise.
        bounds: Integers `[B, Sq, 2]` or `[T, 2]`: a token also leaves out the positions of its sequence before the
            first, and from the second on.
    """
    return _INDEX_TOP_K(q, k, weights, cu_seqlens_q, cu_seqlens_k, block_table, seq_lens, bounds, count, causal)
