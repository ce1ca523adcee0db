"""Whose GEMM a patched model's plain linears call: ours only on chips where it has been timed against the vendor's.

They ask at each call, so the choice follows a model that is moved.
"""

from __future__ import annotations

import torch

_MEASURED = {("cuda", 9, 0)}

_unmeasured: dict[int, str | None] = {}


def _unmeasured_chip(index: int) -> str | None:
    """That GPU's name, unless its kind has been measured."""
    if index not in _unmeasured:
        chip = torch.cuda.get_device_properties(index)
        is_measured = ("hip" if torch.version.hip else "cuda", chip.major, chip.minor) in _MEASURED
        _unmeasured[index] = None if is_measured else chip.name
    return _unmeasured[index]


# This is `torch.compiler.assume_constant_result`, which would import Dynamo. A graph is guarded on its devices.
_unmeasured_chip._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_ours(x: torch.Tensor) -> bool:
    """Whether a plain linear of this activation is for Pantile."""
    return not x.is_cuda or _unmeasured_chip(x.get_device()) is None


def objection(module: torch.nn.Module) -> str | None:
    """Why a module's plain linears stay with PyTorch, where its weights now are."""
    for weight in module.parameters():
        if not is_ours(weight):
            return f"Pantile's GEMM has not been measured against the vendor's on {_unmeasured[weight.get_device()]}"
    return None
