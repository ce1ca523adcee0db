"""`sparse_attention` as a plain formula, in NumPy and in PyTorch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pantile.ops._formulas import torch
from pantile.ops.attention import formulas

_LARGE = 1 << 26  # gathered elements, above which the baseline takes a few tokens at a time and keeps none


def reference(q: Any, k: Any, v: Any, indices: Any, value_dim: int | None = None, **options: Any) -> Any:
    """Dense attention of each token and KV head, over the rows that it lists."""
    v = k[..., :value_dim] if v is None else v
    y, lse = np.zeros((*q.shape[:2], v.shape[-1]), q.dtype), np.zeros(q.shape[1::-1], q.dtype)
    group, sinks = q.shape[1] // max(k.shape[1], 1), options.get("sinks")
    for t, g in np.ndindex(indices.shape[:2]):
        rows, heads = indices[t, g][indices[t, g] != -1], slice(g * group, (g + 1) * group)
        operands = q[None, None, t, heads], k[None, rows, g, None], v[None, rows, g, None]
        own = {"scale": options.get("scale"), "sinks": None if sinks is None else sinks[heads]}
        outputs, levels = formulas.reference(*operands, **own, return_lse=True)
        y[t, heads], lse[heads, t] = outputs[0, 0], levels[0, :, 0]
    return (y, lse) if options.get("return_lse") else y


def _attend(q: Any, indices: Any, k: Any, v: Any, sinks: Any, scale: float) -> tuple[Any, Any]:
    """The last row of k and v is zeros, for -1 to read."""
    groups = torch.arange(k.shape[1], device=q.device)[:, None]
    s = q.unflatten(1, (k.shape[1], -1)) @ k[indices, groups].mT * scale
    s = s.masked_fill(indices[:, :, None] == -1, -math.inf)
    if sinks is not None:
        s = torch.cat([s, sinks.to(q.dtype).view(*s.shape[1:3], 1).expand(*s.shape[:3], 1)], -1)
    p, lse = formulas.softmax(s)
    y = p[..., : indices.shape[2]] @ v[indices, groups]
    return y.flatten(1, 2), lse.flatten(1).to(torch.promote_types(q.dtype, torch.float32))


def baseline(q: Any, k: Any, v: Any, indices: Any, value_dim: int | None = None, **options: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    scale = q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    k, v = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in (k, k[..., :value_dim] if v is None else v))
    shared, tokens = (k, v, options.get("sinks"), scale), _LARGE // max(math.prod(indices.shape[1:]) * k.shape[-1], 1)
    if len(q) <= tokens:
        y, lse = _attend(q, indices, *shared)
    else:
        pieces = zip(q.split(max(tokens, 1)), indices.split(max(tokens, 1)), strict=True)
        parts = [checkpoint(_attend, *piece, *shared, use_reentrant=False) for piece in pieces]
        y, lse = (torch.cat(results) for results in zip(*parts, strict=True))
    return (y, lse.T) if options.get("return_lse") else y
