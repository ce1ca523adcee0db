"""What references and baselines share, on NumPy arrays and PyTorch tensors alike. Operators do not use it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


class _Torch:
    def __getattr__(self, name: str) -> Any:
        import torch

        return getattr(torch, name)


torch = _Torch()
"""PyTorch, imported when it is first used. `torch.compile` sees through it."""


def library_of(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else torch


def cast_like(x: Any, other: Any) -> Any:
    return x.astype(other.dtype) if isinstance(x, np.ndarray) else x.to(other.dtype)


def activate(x: Any, name: str | None) -> Any:
    if name is None:
        return x
    if name == "relu2":
        return activate(x, "relu") ** 2
    if hasattr(x, "detach"):
        functional = torch.nn.functional
        return functional.gelu(x, approximate="tanh") if name == "gelu_tanh" else getattr(functional, name)(x)
    if name == "gelu":
        return 0.5 * x * (1 + np.vectorize(math.erf, otypes=[x.dtype])(x * math.sqrt(0.5)))
    if name == "gelu_tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    if name in ("silu", "sigmoid"):
        return (x if name == "silu" else 1) / (1 + np.exp(-x))
    return np.maximum(x, 0) if name == "relu" else np.tanh(x)
