"""`paged_attention` and `mla_decode`, and the operators that fill their caches."""

from __future__ import annotations

from typing import Any

from pantile.ops.paged_attention import arguments, launches
from pantile.ops.paged_attention.writing import rope_and_cache, write_kv_cache
from pantile.runtime import host

__all__ = ["mla_decode", "paged_attention", "rope_and_cache", "write_kv_cache"]

_TENSORS = "q k_cache v_cache block_table seq_lens cu_seqlens_q? sinks? k_scale? v_scale?"
_OPTIONS = {
    "causal": bool,
    "scale": float | None,
    "window": tuple | None,
    "softcap": float | None,
    "return_lse": bool,
    "batch_invariant": bool,
}


def _paged(name: str, more: str, key: str = "") -> host.Operator:
    """A schema never changes, since saved programs hold it. So each further tensor makes an operator of its own."""
    names = [each.rstrip("?!") for each in f"{_TENSORS} {more}".split()]

    def by_name(function: Any) -> Any:
        return lambda *given, **options: function(*arguments.Tensors(**dict(zip(names, given))), **options)

    shapes, forward = by_name(arguments.paged_shapes), by_name(launches.attend)
    return host.Operator(name, f"{_TENSORS} {more}", _OPTIONS, shapes, forward, varying="window softcap", key=key)


def _latent(more: str, key: str = "") -> host.Operator:
    tensors = f"q cache block_table seq_lens {more}"
    options = {"value_dim": int, "scale": float | None, "return_lse": bool}
    return host.Operator("mla_decode", tensors, options, arguments.latent_shapes, launches.attend_latent, key=key)


_PAGED, _PAGED_INTO = _paged("paged_attention", ""), _paged("paged_attention_into", "out!")
_ALIBI = _paged("paged_attention", "alibi_slopes", "paged_attention_alibi")
_ALIBI_INTO = _paged("paged_attention_into", "alibi_slopes out!", "paged_attention_alibi_into")
_LATENT, _SCALED_LATENT = _latent(""), _latent("cache_scale", "mla_decode_scaled")


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    cu_seqlens_q: Any = None,
    causal: bool = True,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Any = None,
) -> Any:
    """`attention` of each sequence's newest tokens over its keys and values in a paged cache. It has no gradient.

    Args:
        q: `[B, Sq, H, D]`, or `[T, H, D]` with `cu_seqlens_q`. D and Dv are up to 512.
        k_cache, v_cache: `[pages, page size, Hkv, D]` and `[pages, page size, Hkv, Dv]`, in q's dtype or FP8.
        block_table: `[B, pages of a sequence]`: each sequence's pages in order, or only -1 for a padding sequence.
        seq_lens: `[B]`: each sequence's keys, with those of q's tokens.
            A length past the table's room, or a page outside the cache, raises, or on a GPU gives NaN.
        cu_seqlens_q: `[B + 1]`: where each sequence starts in q and the last ends. Other tokens give 0.
        causal, scale, window, softcap, sinks, alibi_slopes, return_lse: As for `attention`.
        k_scale, v_scale: For FP8 caches: positive tensors of one value or `[Hkv]`, by which they are multiplied.
        batch_invariant: Gives a token the same bits in any call, at a cost in speed.
        out: A tensor to write the result to.
    """
    if isinstance(window, tuple | list):
        window = tuple([-1 if side is None else side for side in window])  # type: ignore[assignment]
    tensors: tuple[Any, ...] = q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, sinks, k_scale, v_scale
    returning, writing = _PAGED, _PAGED_INTO
    if alibi_slopes is not None:
        tensors, returning, writing = (*tensors, alibi_slopes), _ALIBI, _ALIBI_INTO
    if out is None:
        return returning(*tensors, causal, scale, window, softcap, return_lse, batch_invariant)
    lse = writing(*tensors, out, causal, scale, window, softcap, return_lse, batch_invariant)
    if isinstance(lse, tuple):  # under JAX, what was written follows the output
        lse, out = lse
    return (out, lse) if return_lse else out


def mla_decode(
    q: Any,
    cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    value_dim: int = 512,
    scale: float | None = None,
    cache_scale: Any = None,
    return_lse: bool = False,
) -> Any:
    """Causal latent attention, as `[B, Sq, H, value_dim]`. Every head reads the one cache. It has no gradient.

    Args:
        q: `[B, Sq, H, D]`. D is `value_dim` and up to 128 more, such as 576.
        cache: `[pages, page size, D]`, in q's dtype or FP8: the keys. Their first `value_dim` columns are the values.
        block_table, seq_lens: As for `paged_attention`.
        value_dim: A multiple of 8, up to 512.
        scale: By default `D ** -0.5`.
        cache_scale: For an FP8 cache: a positive tensor of one value, by which it is multiplied.
        return_lse: Also returns the natural log of each row's sum of exponentials: float32 `[B, H, Sq]`.
    """
    if cache_scale is not None:
        return _SCALED_LATENT(q, cache, block_table, seq_lens, cache_scale, value_dim, scale, return_lse)
    return _LATENT(q, cache, block_table, seq_lens, value_dim, scale, return_lse)
