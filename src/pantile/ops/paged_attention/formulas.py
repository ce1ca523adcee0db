"""The operators on paged caches as plain formulas. Each takes NumPy arrays or PyTorch tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pantile.ops._formulas import cast_like, library_of
from pantile.ops.attention import formulas

_LARGE = 1 << 26  # elements of the keys that are gathered at once, with one for each query head
_FP8_LIMITS = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


def _full(like: Any, shape: tuple[int, ...], value: float, *, wide: bool = False) -> Any:
    """With `wide`, it has at least 32 bits."""
    xp = library_of(like)
    dtype = xp.promote_types(like.dtype, xp.float32) if wide else like.dtype
    return xp.full(shape, value, dtype=dtype, device=like.device)


def _sequences(cache: Any, table: Any, length: int, scale: Any, like: Any) -> Any:
    """`[B, length, Hkv, D]`, with zeros for a page of -1."""
    present = (table >= 0) & (table < len(cache))
    x = _full(like, (*table.shape, *cache.shape[1:]), 0)
    x[present] = cast_like(cache[table[present]], like)
    x = x.reshape(len(table), table.shape[1] * cache.shape[1], *cache.shape[2:])[:, :length]
    return x if scale is None else cast_like(x * scale.reshape(-1, 1), like)


def paged(q: Any, k_cache: Any, v_cache: Any, block_table: Any, seq_lens: Any, **options: Any) -> Any:
    cu_seqlens_q, k_scale, v_scale = (options.pop(name, None) for name in ("cu_seqlens_q", "k_scale", "v_scale"))
    attend = formulas.reference if isinstance(q, np.ndarray) else formulas.baseline
    y, lse = _full(q, (*q.shape[:-1], v_cache.shape[-1]), 0), _full(q, tuple(q.shape[:-1]), -math.inf, wide=True)
    lengths, slopes = seq_lens.tolist(), options.get("alibi_slopes")
    alike: dict[tuple[int, int], list[int]] = {}
    for number, length in enumerate(lengths):  # in a batch, sequences of one length are taken together
        together = max(_LARGE // max(length * q.shape[-2] * q.shape[-1], 1), 1) if cu_seqlens_q is None else 1
        alike.setdefault((length, number // together), []).append(number)
    for numbers in alike.values():
        table, length = block_table[numbers], max(lengths[numbers[0]], 0)
        rows = numbers if cu_seqlens_q is None else (None, slice(*cu_seqlens_q[numbers[0] :][:2].tolist()))
        k, v = (_sequences(x, table, length, scale, q) for x, scale in ((k_cache, k_scale), (v_cache, v_scale)))
        if slopes is not None:
            options["alibi_slopes"] = library_of(q).broadcast_to(slopes, (len(lengths), q.shape[-2]))[numbers]
        y[rows], levels = attend(q[rows], k, v, **{"causal": True, **options, "return_lse": True})
        lse[rows] = levels.swapaxes(-1, -2)
    return (y, lse.swapaxes(-1, -2)) if options.get("return_lse") else y


def latent(q: Any, cache: Any, block_table: Any, seq_lens: Any, value_dim: int = 512, **options: Any) -> Any:
    options["k_scale"] = options["v_scale"] = options.pop("cache_scale", None)
    return paged(q, cache[:, :, None], cache[:, :, None, :value_dim], block_table, seq_lens, **options)


def write(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, k_scale: Any = None, v_scale: Any = None) -> Any:
    page = k_cache.shape[1]
    kept = slots != -1
    for x, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        limit = _FP8_LIMITS.get(str(cache.dtype).removeprefix("torch."), math.inf)
        scaled = x if scale is None else x / scale.reshape(-1, 1)
        cache[slots[kept] // page, slots[kept] % page] = cast_like(scaled.clip(-limit, limit)[kept], cache)
    return k_cache, v_cache


def rotated(
    x: Any, cos: Any, sin: Any, weight: Any, eps: float = 1e-6, weight_offset: float = 0.0, interleaved: bool = False
) -> Any:
    """The norm and the rotation of `[T, H, D]`, with tables `[T, 1, R/2]`."""
    pairs, xp = cos.shape[-1], library_of(x)
    y = cast_like(x, _full(x, (), 0, wide=True)) * 1
    if weight is not None:
        y = y / xp.sqrt((y * y).mean(-1)[..., None] + eps) * (weight + weight_offset)
    y = cast_like(y, x)
    places = [slice(odd, 2 * pairs, 2) if interleaved else slice(odd * pairs, (odd + 1) * pairs) for odd in (0, 1)]
    first, second = (y[..., at] for at in places)
    y[..., places[0]], y[..., places[1]] = first * cos - second * sin, second * cos + first * sin
    return y


def rope_write(q: Any, k: Any, cos: Any, sin: Any, positions: Any, **rest: Any) -> Any:
    options = {name: rest.pop(name) for name in ("eps", "weight_offset", "interleaved") if name in rest}
    cos, sin = ((table[positions] * (positions != -1)[:, None])[:, None] for table in (cos, sin))
    q, k = (rotated(x, cos, sin, rest.pop(name, None), **options) for x, name in ((q, "q_weight"), (k, "k_weight")))
    return q, *write(k, **rest)
