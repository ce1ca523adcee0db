"""`index_top_k` as a plain formula. It takes NumPy arrays or PyTorch tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from pantile.ops._formulas import library_of

_LARGE = 1 << 26  # products that are held at a time


def _sequences(q: Any, k: Any, options: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Each sequence's index in q, and its rows of the flattened k."""
    xp, starts, table = library_of(q), options.get("cu_seqlens_q"), options.get("block_table")
    whole = range(len(q)) if q.ndim == 4 else [slice(None)]
    for b, at in enumerate(whole if starts is None else [slice(*each) for each in pairwise(starts.tolist())]):
        if table is not None:
            positions = xp.arange(max(int(options["seq_lens"][b]), 0), device=q.device)
            rows = table[b][positions // k.shape[1]] * k.shape[1] + positions % k.shape[1]
            yield at, rows[rows >= 0]
        elif starts is not None:
            yield at, xp.arange(*options["cu_seqlens_k"][b : b + 2].tolist(), device=q.device)
        else:
            yield at, xp.arange(k.shape[-2], device=q.device) + b * k.shape[-2]


def _best(scores: Any, allowed: Any, count: int) -> Any:
    """The positions that are chosen, in order, and after them the number of keys."""
    xp, length = library_of(scores), scores.shape[1]
    order = xp.argsort(xp.where(allowed, -xp.nan_to_num(scores, nan=math.inf), math.inf), stable=True)[:, :count]
    kept = xp.where(allowed[xp.arange(len(order), device=order.device)[:, None], order], order, length)
    return np.sort(kept, 1) if xp is np else kept.sort(1).values


def choose(q: Any, k: Any, weights: Any, count: int, causal: bool = True, **options: Any) -> Any:
    xp = library_of(q)
    q, k, weights = (xp.asarray(x, dtype=xp.promote_types(q.dtype, xp.float32)) for x in (q, k, weights))
    chosen = xp.full((*q.shape[:-2], count), -1, dtype=xp.int32, device=q.device)
    for at, rows in _sequences(q, k, options):
        keys, tokens = k.reshape(-1, k.shape[-1])[rows], len(q[at])
        j, step = xp.arange(len(rows), device=q.device), max(_LARGE // max(len(rows) * q.shape[-2], 1), 1)
        for i in (slice(start, start + step) for start in range(0, tokens if len(rows) else 0, step)):
            scores = ((q[at][i] @ keys.T).clip(0) * weights[at][i][..., None]).sum(1)
            allowed = (j <= xp.arange(tokens, device=q.device)[i, None] + len(rows) - tokens) | (not causal)
            if (bounds := options.get("bounds")) is not None:
                allowed = allowed & (j >= bounds[at][i, :1]) & (j < bounds[at][i, 1:])
            best = _best(scores, allowed, count)
            found = xp.where(best < len(rows), rows[best.clip(0, len(rows) - 1)], -1)
            chosen[at][i, : best.shape[1]] = found
    return chosen
