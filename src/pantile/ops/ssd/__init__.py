"""`ssd`, the state space duality of Mamba-2."""

from __future__ import annotations

from typing import Any

from pantile.ops.ssd import arguments, launches
from pantile.runtime import host

__all__ = ["ssd"]

_TENSORS = "x dt A B C D? dt_bias? seq_idx?"
_OPTIONS = {"dt_softplus": bool, "dt_min": float | None, "dt_max": float | None}

_SSD = host.Operator(
    "ssd",
    f"{_TENSORS} initial_state? cu_seqlens?",
    {**_OPTIONS, "output_final_state": bool},
    arguments.shapes,
    launches.forward,
    launches.backward,
    autocast="x B C",
    batched=lambda *specs, **_: "" if specs[-1] else "x dt B C seq_idx initial_state",  # not with cu_seqlens
)
_IN_PLACE = host.Operator(
    "ssd",
    f"{_TENSORS} state_cache! cu_seqlens? slots?",
    _OPTIONS,
    arguments.shapes_in_place,
    launches.forward_in_place,
    autocast="x B C",
    key="ssd_in_place",
)


def ssd(
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    *,
    D: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Any = None,
    seq_idx: Any = None,
    state_cache: Any = None,
    slots: Any = None,
) -> Any:
    """Mamba-2's scan: `S = exp(dt A) S + B (dt x)^T`, then `y = C^T S + D x`. Returns `(y, state or None)`.

    Args:
        x: `[B, T, H, P]`, the shape of y.
        dt: `[B, T, H]`: each token's time step, which gets `dt_bias`, the softplus and `dt_limit` in that order.
        A: `[H]`. A negative one decays.
        B, C: `[B, T, G, N]`, with N up to 256. H is a multiple of G, and head h reads group `h // (H / G)`.
        D, dt_bias: `[H]`.
        dt_softplus: Whether a step is `log(1 + exp(dt + dt_bias))`.
        dt_limit: The least and the greatest step, to which it is clamped. Either may be infinite.
        initial_state: `[S, H, N, P]`, for S sequences. By default zeros.
        output_final_state: Whether to return the last state, in float32.
        cu_seqlens: `[S + 1]`: where each sequence starts and the last ends, in a batch of 1. Other tokens give 0.
        seq_idx: `[B, T]` integers, in place of `cu_seqlens`: the state decays to 0 before a token whose number differs
            from that of the one before. A row still counts as one sequence.
        state_cache: `[slots, H, N, P]`, for serving: each sequence starts from its slot, and leaves its last state
            there. It is also the state that is returned. The call then has no gradient.
        slots: `[S]`, all different. One of -1 starts from zeros and writes nothing. By default sequence i has slot i.
    """
    tensors, options = (x, dt, A, B, C, D, dt_bias, seq_idx), (dt_softplus, *arguments.limits(dt_limit))
    if state_cache is None:
        if slots is not None:
            raise ValueError("ssd: slots needs state_cache")
        return _SSD(*tensors, initial_state, cu_seqlens, *options, output_final_state)
    if initial_state is not None or output_final_state:
        raise ValueError("ssd: state_cache takes the place of initial_state and output_final_state")
    result = _IN_PLACE(*tensors, state_cache, cu_seqlens, slots, *options)
    return result if isinstance(result, tuple) else (result, state_cache)  # JAX gives the new states
