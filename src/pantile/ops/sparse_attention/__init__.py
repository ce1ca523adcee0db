"""`sparse_attention`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from pantile.ops.sparse_attention import arguments, launches
from pantile.runtime import host

_SPARSE_ATTENTION = host.Operator(
    "sparse_attention",
    "q k v? indices sinks?",
    {"scale": float | None, "value_dim": int | None, "aliased": bool, "return_lse": bool, "deterministic": bool},
    arguments.shapes,
    launches.forward,
    launches.backward,
    autocast="q k v",
)


def _place(x: Any) -> Any:
    """Where a tensor's elements lie, or None if that cannot be known, or could differ when a trace of the call runs."""
    if isinstance(x, host.Array):
        return x.memory, x.offset, x.strides
    if isinstance(x, np.ndarray):
        return x.ctypes.data, x.strides
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling() or type(x) is not torch.Tensor or torch.jit.is_tracing():
        return None
    is_plain = torch._C._has_storage(x) and not torch._C._len_torch_dispatch_stack() and not x.is_neg()
    return (x.device, x.data_ptr(), x.stride()) if is_plain and x.layout is torch.strided else None


def _starts_with(k: Any, v: Any) -> bool:
    """Whether v is known to be a view of the first columns of k."""
    place = _place(v)
    return place is not None and place == _place(k) and v.shape[-1:] <= k.shape[-1:]


def sparse_attention(
    q: Any,
    k: Any,
    v: Any,
    indices: Any,
    *,
    value_dim: int | None = None,
    scale: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """`attention` of each token over the keys that it lists, as `[T, H, Dv]`. A token that lists none gives 0.

    Args:
        q: `[T, H, D]`. D is up to 640.
        k: `[N, Hkv, D]`: the keys of all sequences, or a paged cache's slots. Head h reads head `h // (H / Hkv)`.
        v: `[N, Hkv, Dv]`, perhaps a view of k. Dv is up to 512. None with `value_dim`.
        indices: `[T, Hkv, S]`: rows of k, in any order. -1 is skipped, and a row that is listed twice counts twice.
            Any other outside k raises, or on a GPU gives NaN.
        value_dim: Takes so many first columns of k as the values, as DeepSeek's absorbed form does.
        scale: By default `D ** -0.5`.
        sinks: `[H]`: one more score in each row, which has no value. It counts in the LSE.
        return_lse: Also returns the natural log of each row's sum of exponentials: float32 `[H, T]`.
        deterministic: Makes the gradients of k and v the same on every call, at some cost. All else always is. A
            framework's switch for determinism sets it too.
    """
    return _SPARSE_ATTENTION(q, k, v, indices, sinks, scale, value_dim, _starts_with(k, v), return_lse, deterministic)
