"""Attention as plain formulas, in NumPy and in PyTorch, and the user functions that the cases pass to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import torch

Maker = Callable[[Any], Callable[..., Any]]

MAKERS: dict[pt.Function, Maker] = {}
"""For each user function, what makes it from a module: `pantile`, `numpy` or `torch`."""

_LARGE = 1 << 26  # scores, above which the baseline takes one group of heads at a time and keeps none


def portable(maker: Maker) -> pt.Function:
    function = pt.function(maker(pt))
    MAKERS[function] = maker
    return function


@pt.kernel("() -> b h m n")
def _draws(seed: pt.Tensor, draws: pt.Tensor) -> None:
    b, h = pt.index("b h")
    m, n = pt.tile("m n", size=64)
    draws[b, h, m, n] = pt.uniform(seed[()], b, h, m.index[:, None], n.index[None, :])


def _sequences(q: Any, k: Any, starts_q: Any, starts_k: Any) -> Iterator[tuple[int, Any, Any]]:
    """Each sequence's number, and its index in q and in k."""
    if starts_q is None:
        yield from ((b, (b,), (b,)) for b in range(q.shape[0]))
        return
    for b, (rows, keys) in enumerate(zip(pairwise(starts_q.tolist()), pairwise(starts_k.tolist()), strict=True)):
        yield b, (slice(*rows),), (slice(*keys),)


def _in_window(i: Any, j: Any, shift: int, causal: bool, window: Any) -> Any:
    left, right = (math.inf if side is None or side < 0 else side for side in window or (None, None))
    return (j - i - shift >= -left) & (j - i - shift <= (0 if causal else right))


def reference(q: Any, k: Any, v: Any, **options: Any) -> Any:
    get = options.get
    (heads, size), group = q.shape[-2:], q.shape[-2] // max(k.shape[-2], 1)
    scale, drop = size**-0.5 if get("scale") is None else get("scale"), get("dropout_p", 0.0)
    y, lse = np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype), np.full(q.shape[:-1], -np.inf, q.dtype)
    sequences = list(_sequences(q, k, get("cu_seqlens_q"), get("cu_seqlens_k")))

    def at(name: str, b: int, h: int, count: int = heads) -> Any:
        return 1 if get(name) is None else np.broadcast_to(options[name], (len(sequences), count))[b, h]

    for b, rows, keys in sequences:
        m, n = len(q[rows]), len(k[keys])
        i, j = np.arange(m)[:, None], np.arange(n)[None, :]
        draws = drop and _draws(np.array(get("seed"), np.int64), out=np.empty((b + 1, heads, m, n), np.float32))
        for h in range(heads):
            g = h // group
            s = (q[rows][:, h] * at("q_scale", b, h)) @ (k[keys][:, g] * at("k_scale", b, g, k.shape[-2])).T * scale
            visible = _in_window(i, j, n - m, get("causal", False), get("window"))
            if get("softcap"):
                s = get("softcap") * np.tanh(s / get("softcap"))
            if get("score_mod"):
                s = MAKERS[options["score_mod"]](np)(s, b, h, i, j).astype(q.dtype)
            if get("alibi_slopes") is not None:
                s = s - at("alibi_slopes", b, h) * abs(i + n - m - j).astype(q.dtype)
            if get("mask") is not None:
                mask = np.broadcast_to(options["mask"], (len(q), heads, m, n))[b, h]
                s, visible = (s, visible & mask) if mask.dtype == bool else (s + mask, visible)
            if get("mask_mod"):
                visible = visible & MAKERS[options["mask_mod"]](np)(b, h, i, j)
            sink = np.full((m, 1), -np.inf if get("sinks") is None else options["sinks"][h], q.dtype)
            s = np.concatenate([np.where(visible, s, -np.inf), sink], 1)
            row_max = s.max(1, keepdims=True)
            p = np.exp(s - np.where(row_max == -np.inf, 0, row_max))
            row_sum = p.sum(1, keepdims=True)
            p = p[:, :n] / np.where(row_sum == 0, 1, row_sum)
            if drop:
                p = np.where(draws[b, h] >= np.float32(drop), p / (1 - drop), 0)
            y[rows][:, h] = p @ (v[keys][:, g] * at("v_scale", b, g, k.shape[-2]))
            lse[rows][:, h] = (row_max + np.log(row_sum))[:, 0]
    return (y, lse.swapaxes(-1, -2)) if get("return_lse") else y


def softmax(s: Any) -> tuple[Any, Any]:
    """The weights and the LSE, with finite gradients for a row that is all -inf."""
    empty = (s == -math.inf).all(-1, keepdim=True)
    s = s.masked_fill(empty, 0)
    # `logsumexp`'s own gradient is `exp(s - lse)`, which loses the row's sum beside a huge score, even in float64.
    near = (s - s.detach().amax(-1, keepdim=True)).logsumexp(-1) if s.shape[-1] else s.sum(-1)
    lse = s.detach().logsumexp(-1) + (near - near.detach())
    return s.softmax(-1).masked_fill(empty, 0), lse.masked_fill(empty[..., 0], -math.inf)


def _attend(q: Any, k: Any, v: Any, b: Any, h: Any, options: dict[str, Any], count: int, heads: int) -> tuple[Any, Any]:
    """Takes `[B, H, S, D]` tensors that hold sequences b of `count` and heads h of `heads`."""
    get, m, n = options.get, q.shape[-2], k.shape[-2]
    b, h = b[:, None, None, None], h[:, None, None]
    i, j = torch.arange(m, device=q.device)[:, None], torch.arange(n, device=q.device)[None, :]
    s = q @ k.mT * (q.shape[-1] ** -0.5 if get("scale") is None else get("scale"))
    visible = _in_window(i, j, n - m, get("causal", False), get("window"))
    if get("softcap"):
        s = get("softcap") * torch.tanh(s / get("softcap"))
    if get("score_mod"):
        s = MAKERS[options["score_mod"]](torch)(s, b, h, i, j).to(q.dtype)
    if get("alibi_slopes") is not None:
        s = s - (options["alibi_slopes"].expand(count, heads)[b, h] * (i + n - m - j).abs()).to(q.dtype)
    if get("mask") is not None:
        mask = options["mask"].expand(count, heads, m, n)[b[..., 0, 0], h[..., 0, 0]]
        s, visible = (s, visible & mask) if mask.dtype is torch.bool else (s + mask.to(q.dtype), visible)
    if get("mask_mod"):
        visible = visible & MAKERS[options["mask_mod"]](torch)(b, h, i, j)
    s = s.masked_fill(~visible, -math.inf)
    if get("sinks") is not None:
        s = torch.cat([s, options["sinks"][h].to(q.dtype).expand(*s.shape[:-1], 1)], -1)
    p, lse = softmax(s)
    p = p[..., :n]
    if drop := get("dropout_p"):
        draws = torch.empty(count, heads, m, n, device=q.device)
        _draws(torch.as_tensor(get("seed"), device=q.device), out=draws)
        p = p.masked_fill(draws[b[..., 0, 0], h[..., 0, 0]] < drop, 0) / (1 - drop)
    return p @ v, lse.to(torch.promote_types(q.dtype, torch.float32))


def baseline(q: Any, k: Any, v: Any, **options: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    starts = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    count, heads = len(q) if starts[0] is None else len(starts[0]) - 1, q.shape[-2]
    numbers = torch.arange(count, device=q.device)
    every_head: Any = torch.arange(heads, device=q.device)
    q, k, v = (_dequantised(x, options.get(f"{name}_scale")) for name, x in zip("qkv", (q, k, v), strict=True))
    k, v = (x.repeat_interleave(heads // max(x.shape[-2], 1), -2) for x in (k, v))

    def attend(b: Any, *tensors: Any) -> list[Any]:
        q, k, v = (x.transpose(1, 2) for x in tensors)
        if math.prod(q.shape[:-1]) * k.shape[-2] <= _LARGE:
            return list(_attend(q, k, v, b, every_head, options, count, heads))
        each = zip(*(x.split(1, 1) for x in (q, k, v)), every_head.split(1), strict=True)
        parts = [checkpoint(_attend, *x, b, h, options, count, heads, use_reentrant=False) for *x, h in each]
        return [torch.cat(results, 1) for results in zip(*parts, strict=True)]

    if starts[0] is None:
        y, lse = attend(numbers, q, k, v)
        y = y.transpose(1, 2)
    else:
        y = q.new_zeros(*q.shape[:-1], v.shape[-1])
        lse = q.new_full((heads, len(q)), -math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
        for b, (rows,), (keys,) in _sequences(q, k, *starts):
            own, level = attend(numbers[b : b + 1], q[None, rows], k[None, keys], v[None, keys])
            y[rows], lse[:, rows] = own[0].transpose(0, 1), level[0]
    return (y, lse) if options.get("return_lse") else y


def _dequantised(x: Any, scale: Any) -> Any:
    dtype = torch.bfloat16 if x.element_size() == 1 else x.dtype
    if scale is None:
        return x.to(dtype)
    return (x.to(scale.dtype) * scale.expand(len(x), x.shape[-2])[:, None, :, None]).to(dtype)


def merge_reference(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Any:
    lse = np.logaddexp(lse_a, lse_b)

    def part(out: Any, own: Any) -> Any:
        own, whole = (x.swapaxes(-1, -2)[..., None] for x in (own, lse))
        return np.where(own == -np.inf, 0, out * np.exp(own - whole))

    return part(out_a, lse_a) + part(out_b, lse_b), lse


def merge_baseline(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Any:
    shares, lse = softmax(torch.stack([lse_a, lse_b], -1))
    shares = shares.transpose(-2, -3).to(out_a.dtype)
    a, b = (out.masked_fill(own.mT[..., None] == -math.inf, 0) for out, own in ((out_a, lse_a), (out_b, lse_b)))
    return a * shares[..., :1] + b * shares[..., 1:], lse
