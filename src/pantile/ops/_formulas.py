"""Lets one plain formula take NumPy arrays or PyTorch tensors. Operators do not use it, only their references."""

from __future__ import annotations

from typing import Any

import numpy as np


def library_of(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return np
    import torch

    return torch


def cast_like(x: Any, other: Any) -> Any:
    return x.astype(other.dtype) if isinstance(x, np.ndarray) else x.to(other.dtype)
