"""`gla`, `simple_gla` and `gated_delta_rule`."""

from __future__ import annotations

from functools import partial
from typing import Any

from pantile.ops.linear_attention import arguments, gradients, launches
from pantile.runtime import host

__all__ = ["gated_delta_rule", "gla", "simple_gla"]

_TENSORS = "q k v g? g_gamma? beta? initial_state? cu_seqlens?"


def _operator(name: str, tensors: str = _TENSORS, key: str = "") -> host.Operator:
    serves = "!" in tensors
    return host.Operator(
        name,
        tensors,
        {"scale": float | None, "output_final_state": bool, "l2norm": bool},
        partial(arguments.shapes, name),
        launches.serve if serves else partial(launches.forward, name),
        None if serves else gradients.backward,
        autocast="q k v",
        batched=lambda *specs, **_: "" if any(specs[7:]) else "q k v g beta initial_state",  # not with cu_seqlens
        key=key,
    )


_GLA, _SIMPLE, _DELTA = map(_operator, ("gla", "simple_gla", "gated_delta_rule"))
_ACTIVATING = _operator("gated_delta_rule", f"{_TENSORS} A_log? dt_bias?", "gated_delta_rule_activating")
_SERVING = _operator("gated_delta_rule", f"{_TENSORS} A_log? dt_bias? state_cache! slots?", "gated_delta_rule_serving")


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
    A_log: Any = None,
    dt_bias: Any = None,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Any = None,
    state_cache: Any = None,
    slots: Any = None,
) -> Any:
    """`S *= exp(g)`, `S += k (beta (v - S^T k))^T`, then `o = scale * q^T S`. Returns `(o, state or None)`.

    Args:
        q, k: `[B, T, H, K]`. The state stays bounded only if `beta * |k|^2` is at most 2.
        v: `[B, T, Hv, V]`. Hv is a multiple of H, and head h reads head `h // (Hv / H)` of q and k.
        g: `[B, T, Hv]`, or `[B, T, Hv, K]` with a gate for each row of S (Kimi Delta Attention).
        beta: `[B, T, Hv]`.
        l2norm: Whether each head of q and k is first multiplied by `rsqrt(sum(x * x) + 1e-6)`.
        A_log, dt_bias: `[Hv]`, and optionally `[Hv]` or `[Hv, K]` as a token of g is. The gates are then
            `-exp(A_log) * softplus(g + dt_bias)`.
        scale, initial_state, output_final_state, cu_seqlens: As for `gla`, with Hv heads.
        state_cache: `[S, Hv, K, V]`, of any floating dtype, in place of `initial_state` and `output_final_state`. Each
            sequence's state is read there and written back, and the call returns `(o, state_cache)`, a new one under
            JAX. It has no gradient.
        slots: `[N]`, no two alike: each sequence's place in `state_cache`, by default its own number. One whose slot is
            -1 starts from zeros and writes nothing. Any other outside the cache raises: on a GPU, at a later call.
    """
    tensors, options = (q, k, v, g, None, beta, initial_state, cu_seqlens), (scale, output_final_state, l2norm)
    if state_cache is not None:
        results = _SERVING(*tensors, A_log, dt_bias, state_cache, slots, *options)
        return results if isinstance(results, tuple) else (results, state_cache)
    if slots is not None:
        raise ValueError("gated_delta_rule: slots needs state_cache")
    if A_log is None and dt_bias is None:
        return _DELTA(*tensors, *options)
    return _ACTIVATING(*tensors, A_log, dt_bias, *options)
