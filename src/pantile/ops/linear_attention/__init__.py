"""`gla`, `simple_gla` and `gated_delta_rule`."""

from __future__ import annotations

from functools import partial
from typing import Any

from pantile.ops.linear_attention import arguments, gradients, launches
from pantile.runtime import host

__all__ = ["gated_delta_rule", "gla", "simple_gla"]

_GLA, _SIMPLE, _DELTA = (
    host.Operator(
        name,
        "q k v g? g_gamma? beta? initial_state? cu_seqlens?",
        {"scale": float | None, "output_final_state": bool, "l2norm": bool},
        partial(arguments.shapes, name),
        partial(launches.forward, name),
        gradients.backward,
        autocast="q k v",
        batched=lambda *specs, **_: "" if specs[-1] else "q k v g beta initial_state",  # not with cu_seqlens
    )
    for name in ("gla", "simple_gla", "gated_delta_rule")
)


def gla(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    *,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Any = None,
) -> Any:
    """Gated linear attention: `S = diag(exp(g)) S + k v^T`, then `o = scale * q^T S`. Returns `(o, state or None)`.

    Args:
        q, k: `[B, T, H, K]`. K and V are multiples of 8, up to 256.
        v: `[B, T, H, V]`, the shape of o.
        g: `[B, T, H, K]`: the natural log of each step's decay, from 0 to -inf.
        scale: By default `K ** -0.5`.
        initial_state: `[N, H, K, V]`, for N sequences. By default zeros.
        output_final_state: Whether to return the last state, in float32.
        cu_seqlens: `[N + 1]`: where each sequence starts and the last ends, when B is 1. Other tokens give 0.
    """
    return _GLA(q, k, v, g, None, None, initial_state, cu_seqlens, scale, output_final_state, False)


def simple_gla(
    q: Any,
    k: Any,
    v: Any,
    g: Any = None,
    *,
    g_gamma: Any = None,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Any = None,
) -> Any:
    """`gla` with one gate for a head: `g` is `[B, T, H]`, or `g_gamma` is `[H]`. With neither, nothing decays."""
    return _SIMPLE(q, k, v, g, g_gamma, None, initial_state, cu_seqlens, scale, output_final_state, False)


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    l2norm: bool = False,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Any = None,
) -> Any:
    """`S *= exp(g)`, `S += k (beta (v - S^T k))^T`, then `o = scale * q^T S`. Returns `(o, state or None)`.

    Args:
        q, k: `[B, T, H, K]`. The state stays bounded only if `beta * |k|^2` is at most 2.
        v: `[B, T, Hv, V]`. Hv is a multiple of H, and head h reads head `h // (Hv / H)` of q and k.
        g, beta: `[B, T, Hv]`.
        l2norm: Whether each head of q and k is first multiplied by `rsqrt(sum(x * x) + 1e-6)`.
        scale, initial_state, output_final_state, cu_seqlens: As for `gla`, with Hv heads.
    """
    return _DELTA(q, k, v, g, None, beta, initial_state, cu_seqlens, scale, output_final_state, l2norm)
