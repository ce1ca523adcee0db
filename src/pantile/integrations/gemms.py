"""Whose GEMM a patched model's plain linears call: ours only on chips where it has been timed against the vendor's.

They ask at each call, so the choice follows a model that is moved.
"""

from __future__ import annotations

import torch

from pantile.integrations.matches import Decision, Match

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


def _gpu(x: torch.Tensor) -> int | None:
    return x.device.index if x.is_cuda else None


def is_ours(x: torch.Tensor) -> bool:
    """Whether a plain linear of this activation is for Pantile."""
    return (index := _gpu(x)) is None or _unmeasured_chip(index) is None


def reported(module: torch.nn.Module, decision: Decision) -> Decision:
    """The decision, or for a plain linear that stays with PyTorch where its weights now are, the reason."""
    is_plain = isinstance(decision, Match) and str(decision.operator).partition(" ")[0] == "linear"
    for weight in module.parameters() if is_plain else ():
        if (index := _gpu(weight)) is not None and (chip := _unmeasured_chip(index)):
            return f"Pantile's GEMM has not been measured against the vendor's on {chip}"
    return decision
