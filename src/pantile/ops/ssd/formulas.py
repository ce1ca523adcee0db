"""`ssd` as a plain formula, on NumPy arrays or PyTorch tensors: linear attention with C for q and B for k.

Time steps and states have at least 32 bits. GEMMs take operands in the dtype of x, and give that dtype.
"""

from __future__ import annotations

from typing import Any

from pantile.ops._formulas import cast_like, library_of
from pantile.ops.linear_attention.formulas import simple_gla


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
    seq_idx: Any = None,
    **options: Any,
) -> tuple[Any, Any]:
    xp, starts = library_of(x), options.get("cu_seqlens")
    zero = xp.zeros((), dtype=xp.promote_types(x.dtype, xp.float32), device=x.device)
    if starts is not None:
        token = xp.arange(x.shape[1], device=x.device)[:, None]
        is_used = (token >= starts[0]) & (token < starts[-1])
        x, dt = xp.where(is_used[..., None], x, xp.zeros_like(x)), xp.where(is_used, dt, xp.zeros_like(dt))
    dt = cast_like(dt, zero) + (zero if dt_bias is None else cast_like(dt_bias, zero))
    if dt_softplus:
        dt = xp.logaddexp(dt, zero)
    if dt_limit is not None:
        dt = dt.clip(*dt_limit)
    group = xp.arange(x.shape[2], device=x.device) // max(x.shape[2] // B.shape[2], 1)
    values, gates = cast_like(x * dt[..., None], x), dt * cast_like(A, zero)
    if seq_idx is not None:
        before = xp.concatenate([seq_idx[:, :1], seq_idx[:, :-1]], 1)
        gates = xp.where((seq_idx != before)[..., None], zero - xp.inf, gates)
    state = None if initial_state is None else cast_like(initial_state, zero)
    y, state = simple_gla(C[:, :, group], B[:, :, group], values, gates, scale=1.0, initial_state=state, **options)
    return cast_like(y if D is None else y + x * cast_like(D, zero)[:, None], x), state
