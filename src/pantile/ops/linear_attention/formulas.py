"""Linear attention as plain formulas. Each takes NumPy arrays or PyTorch tensors, and returns `(o, state or None)`.

States, gates and beta have at least 32 bits. GEMMs take operands in the dtype of `q`, and give that dtype.
Inside this module heads come before tokens, and a gate or beta has a last axis, of length K or 1.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from pantile.ops._formulas import cast_like, library_of

Result = tuple[Any, Any]

LONGEST_STEPPED = 512  # autograd keeps several states for each step, so PyTorch takes longer inputs in chunks
_STRETCH = 1024  # the tokens whose intermediate values autograd holds at one time


def _wide_zeros(like: Any, *shape: int) -> Any:
    xp = library_of(like)
    return xp.zeros(shape, dtype=xp.promote_types(like.dtype, xp.float32), device=like.device)


def _along(axis: int, *tensors: Any) -> Any:
    """The tensors' slices along an axis, side by side. The gradient of `unbind`, unlike indexing's, is made once."""
    slices = [
        None if x is None else np.moveaxis(x, axis, 0) if isinstance(x, np.ndarray) else x.unbind(axis) for x in tensors
    ]
    return ([None if x is None else x[at] for x in slices] for at in range(tensors[0].shape[axis]))


def _stepped(state: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Result:
    """The recurrence itself, a token at a time."""
    xp, outputs = library_of(q), []
    for query, key, value, decay, rate in _along(2, q, k, v, xp.exp(g), beta):
        state = state * decay[..., None]
        if rate is not None:
            value = cast_like(rate * (value - (key[..., None, :] @ cast_like(state, q))[..., 0, :]), q)
        state = state + key[..., None] * value[..., None, :]
        outputs.append(query[..., None, :] @ cast_like(state, q))
    return xp.concatenate(outputs, 2), state


def _stretch(state: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Result:
    """The recurrence a chunk at a time. Each decay is a sum of its own gates, never a difference of two sums."""
    torch, tokens, scalar = library_of(q), q.shape[2], g.shape[-1] == 1
    size = 64 if scalar else 16

    def cut(x: Any) -> Any:
        return torch.nn.functional.pad(x, (0, 0, 0, -tokens % size)).unflatten(2, (-1, size))

    q, k, v, g = cut(q), cut(k), cut(v), cut(g)
    seen = torch.ones(size, size, dtype=torch.bool, device=q.device).tril()
    between = torch.where(seen.tril(-1)[..., None], g[..., None, :], 0).cumsum(-3).exp()  # [to, from, K or 1]
    since_start = g.cumsum(-2).exp()
    whole, k_at_end = since_start[..., -1, :, None], cast_like(k * between[..., -1, :, :], q).mT

    def scores(x: Any) -> Any:
        return (x @ k.mT) * between[..., 0] if scalar else (x[..., None, :] * k[..., None, :, :] * between).sum(-1)

    erased = None
    if beta is not None:  # a chunk writes `v - erased @ state`, once its tokens' effects on each other are solved
        beta = cut(beta)
        mixing = torch.linalg.solve_triangular(
            (beta * scores(k)).tril(-1), torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
        )
        v, erased = cast_like(mixing, q) @ v, cast_like(mixing, q) @ cast_like(k * since_start, q)
    starts, written = [], []
    for decay, keys, values, erasing in _along(2, whole, k_at_end, v, erased):
        starts.append(cast_like(state, q))
        written.append(values if erasing is None else values - erasing @ starts[-1])
        state = state * decay + keys @ written[-1]
    earlier = cast_like(q * since_start, q) @ torch.stack(starts, 2)
    o = earlier + cast_like(scores(q).tril(), q) @ torch.stack(written, 2)
    return o.flatten(2, 3)[:, :, :tokens], state


def _chunked(state: Any, *inputs: Any) -> Result:
    from torch.utils.checkpoint import checkpoint

    outputs = []
    for start in range(0, inputs[0].shape[2], _STRETCH):
        part = [None if x is None else x[:, :, start : start + _STRETCH] for x in inputs]
        o, state = checkpoint(_stretch, state, *part, use_reentrant=False, preserve_rng_state=False)
        outputs.append(o)
    return library_of(state).concatenate(outputs, 2), state


def _no_tokens(state: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Result:
    """An empty output and the same state, which autograd sees as depending on every input."""
    o = (q * k * g).sum(-1)[..., None] * (v if beta is None else v * beta)
    return cast_like(o, q), state + o.sum()


def _attend(q: Any, k: Any, v: Any, g: Any, beta: Any = None, *, chunked: bool | None = None, **options: Any) -> Result:
    """`chunked` chooses PyTorch's form, which by default follows the length."""
    xp, (batch, tokens, heads, size) = library_of(q), q.shape
    scale, state, cu_seqlens = options.get("scale"), options.get("initial_state"), options.get("cu_seqlens")
    if chunked is None:
        chunked = xp is not np and tokens > LONGEST_STEPPED
    if state is None:
        state = _wide_zeros(q, batch if cu_seqlens is None else len(cu_seqlens) - 1, heads, size, v.shape[-1])
    inputs = [x.swapaxes(1, 2) for x in (q, k, v)]
    inputs += [None if x is None else cast_like(x, state).swapaxes(1, 2) for x in (g, beta)]

    def run(state: Any, start: int, end: int) -> Result:
        form = _no_tokens if start == end else _chunked if chunked else _stepped
        return form(state, *(None if x is None else x[:, :, start:end] for x in inputs))

    if cu_seqlens is None:
        o, state = run(state, 0, tokens)
    else:
        bounds = cu_seqlens.tolist()
        runs = [run(state[number : number + 1], *ends) for number, ends in enumerate(pairwise(bounds))]
        zeros = xp.zeros_like(inputs[2])
        o = xp.concatenate([zeros[:, :, : bounds[0]], *(part for part, _ in runs), zeros[:, :, bounds[-1] :]], 2)
        state = xp.concatenate([state[:0], *(last for _, last in runs)])
    o = o.swapaxes(1, 2) * (size**-0.5 if scale is None else scale)
    return o, state if options.get("output_final_state") else None


def gla(q: Any, k: Any, v: Any, g: Any, **options: Any) -> Result:
    return _attend(q, k, v, g, **options)


def simple_gla(q: Any, k: Any, v: Any, g: Any = None, *, g_gamma: Any = None, **options: Any) -> Result:
    if g is None:
        g = _wide_zeros(q, *q.shape[:3])
        g = g if g_gamma is None else g + g_gamma
    return _attend(q, k, v, g[..., None], **options)


def _normalised(x: Any) -> Any:
    wide = cast_like(x, _wide_zeros(x))
    return cast_like(wide * ((wide * wide).sum(-1)[..., None] + 1e-6) ** -0.5, x)


def _activated(g: Any, A_log: Any, dt_bias: Any) -> Any:
    xp, zero = library_of(g), _wide_zeros(g)
    x = cast_like(g, zero) + (zero if dt_bias is None else dt_bias)
    return -xp.exp(cast_like(A_log, x)).reshape(-1, *[1] * (g.ndim - 3)) * xp.logaddexp(x, zero)


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    l2norm: bool = False,
    A_log: Any = None,
    dt_bias: Any = None,
    **options: Any,
) -> Result:
    if l2norm:
        q, k = _normalised(q), _normalised(k)
    if v.shape[2] != q.shape[2]:
        read = library_of(q).arange(v.shape[2], device=q.device) // (v.shape[2] // q.shape[2])
        q, k = q[:, :, read], k[:, :, read]
    g = g if A_log is None else _activated(g, A_log, dt_bias)
    return _attend(q, k, v, g if g.ndim == 4 else g[..., None], beta[..., None], **options)
