"""The checks of linear attention's arguments, and the shapes of its results."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _checks
from pantile.ops.linear_attention.saved import Saved
from pantile.runtime.host import TensorSpec


class Tensors(NamedTuple):
    """The tensors of all three operators, as specs, Arrays or gradients. Any but the first three may be None."""

    q: Any
    k: Any
    v: Any
    g: Any
    g_gamma: Any
    beta: Any
    initial_state: Any
    cu_seqlens: Any
    A_log: Any = None
    dt_bias: Any = None
    state_cache: Any = None
    slots: Any = None

    @property
    def state_shape(self) -> tuple[Any, ...]:
        sequences = self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return sequences, self.v.shape[2], self.q.shape[3], self.v.shape[3]

    @property
    def saved(self) -> Saved:
        """The specs of what the backward pass keeps besides these."""
        if self.beta is None or self.q.dtype is pt.float32 or self.g.ndim == 4:
            return Saved()
        return Saved.specs(self.v, self.cu_seqlens)

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.v.shape, *self.state_shape)


def _check_heads(name: str, given: Tensors) -> None:
    q, k, v = given[:3]
    _checks.same_dtype(name, q=q, k=k, v=v)
    _checks.rank(name, "[B, T, H, K]", q=q)
    _checks.rank(name, "[B, T, H, V]", v=v)
    _checks.shaped(name, q.shape, "q", k=k)
    grouped = name == "gated_delta_rule"
    _checks.shaped(name, (*q.shape[:2], v.shape[2] if grouped else q.shape[2], v.shape[3]), "q", v=v)
    if v.shape[2] % q.shape[2] != 0 or v.shape[2] == 0 if q.shape[2] != 0 else v.shape[2] != 0:
        raise ValueError(f"{name}: the heads of v must be a multiple of those of q ({_checks.describe(q=q, v=v)})")
    _checks.countable(name, "tokens in all", q=q.shape[0] * q.shape[1])
    _checks.head_sizes(name, q=q, v=v)


def _check_cache(name: str, given: Tensors, output_final_state: bool) -> None:
    cache, (count, *state) = given.state_cache, given.state_shape
    if given.initial_state is not None or output_final_state:
        raise ValueError(f"{name}: state_cache takes the place of initial_state and output_final_state")
    _checks.rank(name, "[S, Hv, K, V]", state_cache=cache)
    size = count if given.slots is None else cache.shape[0]
    _checks.shaped(name, (size, *state), "[S, Hv, K, V]", state_cache=cache)
    _checks.indices(name, slots=given.slots)
    _checks.shaped(name, (count,), "the sequences", slots=given.slots)


def shapes(name: str, *specs: TensorSpec | None, scale: float | None, output_final_state: bool, l2norm: bool) -> Any:
    given = Tensors(*specs)
    q, v, starts = given.q, given.v, given.cu_seqlens
    for argument in {"gla": ("g",), "gated_delta_rule": ("g", "beta")}.get(name, ()):
        if getattr(given, argument) is None:
            raise TypeError(f"{name}: {argument} must be a tensor, got None")
    _checks.floating(name, **{key: x for key, x in given._asdict().items() if key not in ("cu_seqlens", "slots")})
    _check_heads(name, given)
    if given.g is not None and given.g_gamma is not None:
        raise ValueError(f"{name}: only one of g and g_gamma may be given")
    by_columns = name == "gla" or (name == "gated_delta_rule" and given.g.ndim == 4)
    _checks.shaped(name, (*v.shape[:3], *q.shape[3:] * by_columns), "q and v", g=given.g)
    _checks.shaped(name, v.shape[:3], "v", beta=given.beta)
    if given.A_log is None and given.dt_bias is not None:
        raise ValueError(f"{name}: dt_bias needs A_log")
    if given.A_log is not None:
        _checks.shaped(name, v.shape[2:3], "the heads of v", A_log=given.A_log)
        _checks.shaped(name, given.g.shape[2:], "a token of g", dt_bias=given.dt_bias)
    _checks.shaped(name, v.shape[2:3], "the heads of v", g_gamma=given.g_gamma)
    _checks.starts(name, cu_seqlens=starts)
    if starts is not None and q.shape[0] != 1:
        raise ValueError(f"{name}: with cu_seqlens, q must be [1, T, H, K], got {list(q.shape)}")
    _checks.shaped(name, given.state_shape, "[N, H, K, V]", initial_state=given.initial_state)
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"{name}: scale must be finite, got {scale}")
    if given.state_cache is not None:
        _check_cache(name, given, output_final_state)
        return [TensorSpec(v.shape, v.dtype)], []
    final = TensorSpec(given.state_shape, pt.float32) if output_final_state else None
    return [TensorSpec(v.shape, v.dtype), final], [*specs, *given.saved]
