"""The checks of `sparse_attention`'s arguments, and the shapes of its results."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops.attention.arguments import WIDEST, check_head_sizes, check_scores
from pantile.runtime.host import TensorSpec

_NAME = "sparse_attention"
WIDEST_KEYS = WIDEST + 128


def results(q: Any, v: Any, value_dim: Any) -> tuple[TensorSpec, TensorSpec]:
    tokens, heads, _ = q.shape
    y = TensorSpec((tokens, heads, value_dim if v is None else v.shape[-1]), q.dtype)
    return y, TensorSpec((heads, tokens), pt.float32)


def _check_values(k: TensorSpec, v: TensorSpec | None, value_dim: Any) -> None:
    if (v is None) == (value_dim is None):
        raise ValueError(f"{_NAME}: give either v or value_dim, got {'neither' if v is None else 'both'}")
    if v is not None:
        _checks.same_dtype(_NAME, k=k, v=v)
        _checks.rank(_NAME, "[N, Hkv, Dv]", v=v)
        _checks.shaped(_NAME, (*k.shape[:2], v.shape[-1]), "k", v=v)
        check_head_sizes(_NAME, v=v)
    elif value_dim < 1 or value_dim > WIDEST or value_dim > k.shape[-1]:
        most = f"{WIDEST} and to the {k.shape[-1]} columns of k"
        raise ValueError(f"{_NAME}: value_dim must be from 1 to {most}, got {value_dim}")


def shapes(*specs: Any, scale: Any, value_dim: Any, return_lse: bool, **_: Any) -> Any:
    q, k, v, indices, sinks = specs
    _checks.floating(_NAME, q=q, sinks=sinks)
    _checks.same_dtype(_NAME, q=q, k=k)
    _checks.indices(_NAME, indices=indices)
    _checks.rank(_NAME, "[T, H, D]", q=q)
    _checks.rank(_NAME, "[N, Hkv, D]", k=k)
    _checks.rank(_NAME, "[T, Hkv, S]", indices=indices)
    _checks.shaped(_NAME, (*k.shape[:2], q.shape[-1]), "q", k=k)
    if q.shape[-1] < 1 or q.shape[-1] > WIDEST_KEYS:
        raise ValueError(f"{_NAME}: q must have a head size from 1 to {WIDEST_KEYS}, got {q.shape[-1]}")
    if q.shape[1] % k.shape[1] != 0 if k.shape[1] != 0 else q.shape[1] != 0:
        raise ValueError(f"{_NAME}: the heads of q must be a multiple of those of k ({_checks.describe(q=q, k=k)})")
    _check_values(k, v, value_dim)
    _checks.shaped(_NAME, (q.shape[0], k.shape[1], indices.shape[2]), "q and k", indices=indices)
    _checks.countable(_NAME, "entries for a token", indices=indices.shape[2])
    _checks.shaped(_NAME, (q.shape[1],), "the heads of q", sinks=sinks)
    check_scores(_NAME, scale, None, None)
    y, lse = results(q, v, value_dim)
    return [y, lse] if return_lse else [y], specs
