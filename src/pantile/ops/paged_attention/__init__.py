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
_PAGED, _PAGED_INTO = (
    host.Operator(name, tensors, _OPTIONS, arguments.paged_shapes, launches.attend, varying="window softcap")
    for name, tensors in (("paged_attention", _TENSORS), ("paged_attention_into", f"{_TENSORS} out!"))
)
_LATENT = host.Operator(
    "mla_decode",
    "q cache block_table seq_lens",
    {"value_dim": int, "scale": float | None, "return_lse": bool},
    arguments.latent_shapes,
    launches.attend_latent,
)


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
        causal, scale, window, softcap, sinks, return_lse: As for `attention`.
        k_scale, v_scale: For FP8 caches: positive tensors of one value or `[Hkv]`, by which they are multiplied.
        batch_invariant: Gives a token the same bits in any call, at a cost in speed.
        out: A tensor to write the result to.
    """
    if isinstance(window, tuple | list):
        window = tuple([-1 if side is None else side for side in window])  # type: ignore[assignment]
    tensors = q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, sinks, k_scale, v_scale
    if out is None:
        return _PAGED(*tensors, causal, scale, window, softcap, return_lse, batch_invariant)
    lse = _PAGED_INTO(*tensors, out, causal, scale, window, softcap, return_lse, batch_invariant)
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
    return_lse: bool = False,
) -> Any:
    """Causal latent attention, as `[B, Sq, H, value_dim]`. Every head reads the one cache. It has no gradient.

    Args:
        q: `[B, Sq, H, D]`. D is `value_dim` and up to 128 more, such as 576.
        cache: `[pages, page size, D]`: the keys, whose first `value_dim` columns are also the values.
        block_table, seq_lens: As for `paged_attention`.
        value_dim: A multiple of 8, up to 512.
        scale: By default `D ** -0.5`.
        return_lse: Also returns the natural log of each row's sum of exponentials: float32 `[B, H, Sq]`.
    """
    return _LATENT(q, cache, block_table, seq_lens, value_dim, scale, return_lse)
