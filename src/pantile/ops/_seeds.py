"""Seeds of random operators. Kernels take one as a tensor, so that a new one needs no new plan."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import pantile as pt
from pantile.runtime import host

INTEGERS = (int, np.integer)


def beside(operator: str, x: Any, seed: Any) -> Any:
    """An integer as a tensor that can go with x. For None, which dropout allows, the framework's generator draws it."""
    seed = seed if seed is None or isinstance(seed, int) else int(seed)
    if seed is not None and not -(1 << 63) <= seed < 1 << 63:
        raise ValueError(f"{operator}: seed must fit in int64, got {seed}")
    if isinstance(x, host.Array):  # a call with no data, which is only compiled or tuned: any seed serves
        return host.zeros((), pt.int64)
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if seed is None and jax is not None and isinstance(x, jax.Array):
        raise ValueError(f"{operator}: dropout_p needs a seed, such as a jax.random key, since JAX has no generator")
    if torch is None or not isinstance(x, torch.Tensor):
        return np.array(np.random.randint(1 << 62, dtype=np.int64) if seed is None else seed, np.int64)
    if seed is None:
        return torch.randint(1 << 62, (), device=x.device)
    return torch.full((), seed, dtype=torch.int64, device=x.device)
