"""The checks of the arguments of attention over a paged cache, and the shapes of its results."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _checks
from pantile.ops.attention.arguments import check_head_sizes, check_scores
from pantile.runtime.host import TensorSpec

FP8 = (pt.float8_e4m3fn, pt.float8_e5m2, pt.float8_e4m3fnuz, pt.float8_e5m2fnuz)
_MOST_POSITIONS = 1 << 29


class Tensors(NamedTuple):
    """The tensors of `paged_attention`, as specs or Arrays. Without `v_cache`, they are those of `mla_decode`."""

    q: Any
    k_cache: Any
    v_cache: Any
    block_table: Any
    seq_lens: Any
    cu_seqlens_q: Any = None
    sinks: Any = None
    k_scale: Any = None
    v_scale: Any = None
    alibi_slopes: Any = None
    out: Any = None

    @property
    def sequences(self) -> Any:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1


def results(given: Tensors, width: int) -> tuple[TensorSpec, TensorSpec]:
    *batch, length, heads, _ = given.q.shape
    return TensorSpec((*batch, length, heads, width), given.q.dtype), TensorSpec((*batch, heads, length), pt.float32)


def returned(given: Tensors, y: Any, lse: Any, return_lse: bool) -> Any:
    """An operator's outputs, and its residuals, of which it has none. With `out`, the one output is the LSE."""
    return ([lse if return_lse else None] if given.out is not None else [y, lse] if return_lse else [y]), []


def check_caches(operator: str, dtype: pt.DType, caches: dict[str, Any], scales: dict[str, Any]) -> None:
    """Caches `[pages, page, Hkv, D]` of keys and values in `dtype`, and their scales."""
    for name, cache in caches.items():
        if cache.dtype is not dtype and cache.dtype not in FP8:
            raise TypeError(f"{operator}: {name} must be {dtype} or FP8, got {cache.dtype}")
        _checks.rank(operator, "[pages, page size, Hkv, D]", **{name: cache})
        if cache.shape[1] == 0:
            raise ValueError(f"{operator}: {name} must have pages of at least one token, got {list(cache.shape)}")
    (first, keys), *others = caches.items()
    _checks.same_dtype(operator, **caches)
    for name, cache in others:
        _checks.shaped(operator, (*keys.shape[:-1], cache.shape[-1]), first, **{name: cache})
    _checks.floating(operator, **scales)
    for name, x in scales.items():
        if x is not None and keys.dtype not in FP8:
            raise ValueError(f"{operator}: {name} is for FP8 caches, but {first} is {keys.dtype}")
        if x is not None and (x.ndim > 1 or (x.ndim == 1 and x.shape[0] != 1 and x.shape[0] != keys.shape[2])):
            raise ValueError(f"{operator}: {name} must be one value or [Hkv] = [{keys.shape[2]}], got {list(x.shape)}")


def _check_sequences(operator: str, given: Tensors) -> None:
    q, table, starts = given.q, given.block_table, given.cu_seqlens_q
    _checks.indices(operator, block_table=table, seq_lens=given.seq_lens)
    _checks.starts(operator, cu_seqlens_q=starts)
    _checks.rank(operator, "[B, Sq, H, D]" if starts is None else "[T, H, D]", q=q)
    _checks.rank(operator, "[B, pages of a sequence]", block_table=table)
    like = "q" if starts is None else "cu_seqlens_q"
    _checks.shaped(operator, (given.sequences, table.shape[1]), like, block_table=table)
    _checks.shaped(operator, (given.sequences,), like, seq_lens=given.seq_lens)
    if table.shape[1] * given.k_cache.shape[1] > _MOST_POSITIONS:
        raise ValueError(f"{operator}: block_table must have room for at most 2^29 tokens a sequence")
    if q.shape[-3] * q.shape[-2] > _MOST_POSITIONS:
        raise ValueError(f"{operator}: q must have at most 2^29 tokens times heads, got {list(q.shape)}")


def paged_shapes(*specs: Any, scale: Any, window: Any, softcap: Any, return_lse: bool, **_: Any) -> Any:
    given = Tensors(*specs)
    name, (q, k, v) = "paged_attention", given[:3]
    _checks.floating(name, q=q, sinks=given.sinks, alibi_slopes=given.alibi_slopes)
    check_caches(name, q.dtype, {"k_cache": k, "v_cache": v}, {"k_scale": given.k_scale, "v_scale": given.v_scale})
    _check_sequences(name, given)
    _checks.countable(name, "pages", k_cache=k.shape[0])
    if k.shape[-1] != q.shape[-1]:
        shapes = _checks.describe(q=q, k_cache=k)
        raise ValueError(f"{name}: k_cache has head size {k.shape[-1]} but q has {q.shape[-1]} ({shapes})")
    if q.shape[-2] % k.shape[2] != 0 if k.shape[2] != 0 else q.shape[-2] != 0:
        shapes = _checks.describe(q=q, k_cache=k)
        raise ValueError(f"{name}: the heads of q must be a multiple of those of k_cache ({shapes})")
    check_head_sizes(name, q=q, v_cache=v)
    _checks.shaped(name, (q.shape[-2],), "the heads of q", sinks=given.sinks)
    _checks.broadcasts(name, (given.sequences, q.shape[-2]), "[B, H]", alibi_slopes=given.alibi_slopes)
    check_scores(name, scale, window, softcap)
    y, lse = results(given, v.shape[-1])
    if given.out is not None:
        _checks.same_dtype(name, q=q, out=given.out)
        _checks.shaped(name, y.shape, "q and v_cache", out=given.out)
    return returned(given, y, lse, return_lse)


def latent_shapes(
    q: Any,
    cache: Any,
    table: Any,
    lengths: Any,
    cache_scale: Any = None,
    *,
    value_dim: int,
    scale: Any,
    return_lse: bool,
) -> Any:
    name, given = "mla_decode", Tensors(q, cache, None, table, lengths)
    _checks.floating(name, q=q, cache_scale=cache_scale)
    if cache.dtype is not q.dtype and cache.dtype not in FP8:
        raise TypeError(f"{name}: cache must be {q.dtype} or FP8, got {cache.dtype}")
    if cache_scale is not None and cache.dtype not in FP8:
        raise ValueError(f"{name}: cache_scale is for an FP8 cache, but cache is {cache.dtype}")
    _checks.broadcasts(name, (1,), "one value", cache_scale=cache_scale)
    _checks.rank(name, "[pages, page size, D]", cache=cache)
    if cache.shape[1] == 0:
        raise ValueError(f"{name}: cache must have pages of at least one token, got {list(cache.shape)}")
    _check_sequences(name, given)
    _checks.countable(name, "pages", cache=cache.shape[0])
    _checks.shaped(name, (*cache.shape[:2], q.shape[-1]), "q", cache=cache)
    if value_dim % 8 != 0 or not 8 <= value_dim <= 512:
        raise ValueError(f"{name}: value_dim must be in 8, 16, ..., 512, got {value_dim}")
    if q.shape[-1] % 8 != 0 or q.shape[-1] < value_dim or q.shape[-1] > value_dim + 128:
        more = f"value_dim = {value_dim} columns and up to 128 more, in eights"
        raise ValueError(f"{name}: q must have {more}, got {q.shape[-1]}")
    check_scores(name, scale, None, None)
    return returned(given, *results(given, value_dim), return_lse)
