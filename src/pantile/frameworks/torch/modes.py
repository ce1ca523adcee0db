"""PyTorch's thread-local modes, as far as they change a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

_C: Any = torch._C

is_deterministic = _C._get_deterministic_algorithms


def is_watched() -> bool:
    """Whether something must see the call as an operator: a tracer, a dispatch mode or a transform."""
    return bool(_C._len_torch_dispatch_stack() or _C._is_tracing() or _C._are_functorch_transforms_active())


def is_transformed() -> bool:
    """Whether the call is inside one of `torch.func`'s transforms that an `autograd.Function` can have a rule for."""
    if not _C._are_functorch_transforms_active():
        return False
    return all(
        each.key() != _C._functorch.TransformType.Functionalize for each in _C._functorch.get_interpreter_stack()
    )


def autocast(tensors: Sequence[Any], positions: Sequence[int]) -> Sequence[Any]:
    """The operands of a GEMM, as `torch.autocast` would hand them to PyTorch's own."""
    kind = tensors[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype, eligible = torch.get_autocast_dtype(kind), (torch.float32, torch.float16, torch.bfloat16)
    return [
        x.to(dtype) if i in positions and x is not None and x.dtype in eligible else x for i, x in enumerate(tensors)
    ]
