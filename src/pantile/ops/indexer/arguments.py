"""The checks of `index_top_k`'s arguments, and the shape of its result."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _checks
from pantile.runtime.host import TensorSpec

_NAME = "index_top_k"
MOST_HEADS, WIDEST = 64, 128


class Tensors(NamedTuple):
    """The operator's tensors, as specs or Arrays. Any but the first three may be None."""

    q: Any
    k: Any
    weights: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    block_table: Any
    seq_lens: Any
    bounds: Any


def _check_paged(given: Tensors) -> None:
    q, k, starts, table = given.q, given.k, given.cu_seqlens_q, given.block_table
    if given.cu_seqlens_k is not None:
        raise ValueError(f"{_NAME}: cu_seqlens_k cannot be used with block_table, since seq_lens has the lengths")
    _checks.rank(_NAME, "[B, Sq, H, D]" if starts is None else "[T, H, D]", q=q)
    _checks.rank(_NAME, "[pages, page size, D]", k=k)
    _checks.rank(_NAME, "[B, pages of a sequence]", block_table=table)
    if k.shape[1] == 0:
        raise ValueError(f"{_NAME}: k must have pages of at least one token, got {list(k.shape)}")
    sequences, like = (q.shape[0], "q") if starts is None else (starts.shape[0] - 1, "cu_seqlens_q")
    _checks.shaped(_NAME, (sequences, table.shape[1]), like, block_table=table)
    _checks.shaped(_NAME, (sequences,), like, seq_lens=given.seq_lens)
    _checks.countable(_NAME, "slots for a sequence", block_table=table.shape[1] * k.shape[1])


def _check_sequences(given: Tensors) -> None:
    q, k = given.q, given.k
    _checks.starts(_NAME, cu_seqlens_q=given.cu_seqlens_q, cu_seqlens_k=given.cu_seqlens_k)
    _checks.indices(_NAME, block_table=given.block_table, seq_lens=given.seq_lens, bounds=given.bounds)
    if (given.block_table is None) != (given.seq_lens is None):
        raise ValueError(f"{_NAME}: block_table and seq_lens must be given together, got only one")
    if given.block_table is not None:
        _check_paged(given)
    elif (given.cu_seqlens_q is None) != (given.cu_seqlens_k is None):
        raise ValueError(f"{_NAME}: cu_seqlens_q and cu_seqlens_k must be given together, got only one")
    elif q.ndim == 4 and given.cu_seqlens_q is None:
        _checks.rank(_NAME, "[B, Sk, D]", k=k)
        _checks.shaped(_NAME, (q.shape[0], *k.shape[1:]), "q", k=k)
    else:
        _checks.rank(_NAME, "[T, H, D]", q=q)
        _checks.rank(_NAME, "[N, D]", k=k)
        if given.cu_seqlens_q is not None:
            _checks.shaped(_NAME, given.cu_seqlens_q.shape, "cu_seqlens_q", cu_seqlens_k=given.cu_seqlens_k)


def shapes(*specs: Any, count: int, **_: Any) -> Any:
    given = Tensors(*specs)
    q, k = given.q, given.k
    _checks.floating(_NAME, q=q, weights=given.weights)
    _checks.same_dtype(_NAME, q=q, k=k)
    _check_sequences(given)
    _checks.shaped(_NAME, (*k.shape[:-1], q.shape[-1]), "q", k=k)
    _checks.shaped(_NAME, q.shape[:-1], "q", weights=given.weights)
    _checks.shaped(_NAME, (*q.shape[:-2], 2), "q", bounds=given.bounds)
    _checks.countable(_NAME, "keys in all", k=k.shape[0] * (k.shape[1] if k.ndim == 3 else 1))
    _checks.countable(_NAME, "tokens", q=q.shape[-3])
    if q.shape[-2] < 1 or q.shape[-2] > MOST_HEADS or q.shape[-1] < 1 or q.shape[-1] > WIDEST:
        raise ValueError(f"{_NAME}: q must have 1 to {MOST_HEADS} heads of size 1 to {WIDEST}, got {list(q.shape)}")
    if not 0 <= count <= 1 << 30:
        raise ValueError(f"{_NAME}: count must be from 0 to 2^30, got {count}")
    return [TensorSpec((*q.shape[:-2], count), pt.int32)], []
