"""Functions of `torch.nn.functional` on Pantile's operators, with PyTorch's layouts and arguments."""

from __future__ import annotations

import math
from typing import Any

import torch

from pantile import ops

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """PyTorch's function of this name, on `ops.attention`. It gives `[..., H, Sq, Dv]`.

    Args:
        query: `[..., H, Sq, D]`. The axes before the last two broadcast with those of key and value, and may be absent.
        key: `[..., Hkv, Sk, D]`.
        value: `[..., Hkv, Sk, Dv]`.
        attn_mask: Broadcasts to `[..., H, Sq, Sk]`. It is True where a key is seen, or else it is added to the scores.
            It may also be `causal_upper_left` or `causal_lower_right` of `torch.nn.attention.bias`.
        dropout_p: The chance that a weight is dropped. The same seed drops other weights than in PyTorch.
        is_causal: Query i sees the keys up to i, counted from the top left. `attn_mask` must then be None.
        scale: By default `D ** -0.5`.
        enable_gqa: Whether Hkv may be any divisor of H.
    """
    batch = _batch_shape(query, key, value, enable_gqa)
    queries, keys = query.shape[-2], key.shape[-2]
    if is_causal and attn_mask is not None:
        raise ValueError(f"{_NAME}: attn_mask must be None with is_causal=True")
    ahead = 0 if is_causal else None  # how many keys past its own index a query sees
    if type(attn_mask).__name__ == "CausalBias":  # its module is slow to import
        ahead, attn_mask = _ahead(attn_mask, queries, keys), None
    if attn_mask is not None:
        attn_mask = _mask(attn_mask, (*batch, queries, keys))
    options: Any = {"scale": scale, "mask": attn_mask, "dropout_p": dropout_p}
    if ahead is not None and queries + ahead < keys:
        key, value, options["causal"] = key[..., :queries, :], value[..., :queries, :], True
    elif ahead is not None:
        past = queries + ahead - keys  # `ops.attention` counts from the bottom right
        options.update({"window": (None, past)} if past else {"causal": True})
    heads = batch[-1] if batch else 1
    shared = math.lcm(*(x.shape[-3] if x.ndim > 2 else 1 for x in (key, value)))
    q, k, v = (_heads_last(x, batch[:-1], n) for x, n in ((query, heads), (key, shared), (value, shared)))
    y: torch.Tensor = ops.attention(q, k, v, **options)
    return y.transpose(1, 2).reshape(*batch, queries, value.shape[-1])


def _batch_shape(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's axes before its last two."""
    given = {"query": query, "key": key, "value": value}
    for name, x in given.items():
        if not isinstance(x, torch.Tensor) or x.is_nested:
            raise TypeError(f"{_NAME}: {name} must be a tensor that is not nested, got {type(x).__name__}")
        if x.ndim < 2 + enable_gqa:
            raise ValueError(f"{_NAME}: {name} must have {2 + enable_gqa} axes or more, got {list(x.shape)}")
        if enable_gqa and x.shape[-3] and query.shape[-3] % x.shape[-3]:
            raise ValueError(f"{_NAME}: the {x.shape[-3]} heads of {name} must divide the {query.shape[-3]} of query")
    shapes = [(*x.shape[:-3], query.shape[-3]) if enable_gqa else x.shape[:-2] for x in given.values()]
    if key.shape[-2] != value.shape[-2]:
        raise ValueError(f"{_NAME}: value must have the {key.shape[-2]} rows of key, got {value.shape[-2]}")
    try:
        return tuple(torch.broadcast_shapes(*shapes))  # type: ignore[no-untyped-call]
    except RuntimeError:
        found = ", ".join(f"{name} {list(x.shape)}" for name, x in given.items())
        raise ValueError(
            f"{_NAME}: the leading axes must broadcast, or the heads need enable_gqa; got {found}"
        ) from None


def _ahead(bias: Any, queries: int, keys: int) -> int:
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(f"{_NAME}: attn_mask must be {queries} by {keys}, got {bias.seq_len_q} by {bias.seq_len_kv}")
    return keys - queries if bias.variant.name == "LOWER_RIGHT" else 0


def _mask(mask: torch.Tensor, scores: tuple[int, ...]) -> torch.Tensor:
    """With at most one axis before the heads. It is copied only if it broadcasts over some of several."""
    if mask.ndim > len(scores) or any(a != 1 and a != b for a, b in zip(mask.shape[::-1], scores[::-1])):
        raise ValueError(f"{_NAME}: attn_mask must broadcast to {list(scores)}, got {list(mask.shape)}")
    if len(scores) <= 4 or mask.ndim < 4:
        return mask
    alike = all(size == 1 for size in mask.shape[:-3])
    return (mask if alike else mask.expand(*scores[:-3], *mask.shape[-3:])).flatten(0, -4)


def _heads_last(x: torch.Tensor, batch: tuple[int, ...], heads: int) -> torch.Tensor:
    """As `[B, S, heads, D]`."""
    if x.ndim > 2 and x.shape[-3] != 1 and x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    return x.expand(*batch, heads, *x.shape[-2:]).reshape(math.prod(batch), heads, *x.shape[-2:]).transpose(1, 2)
