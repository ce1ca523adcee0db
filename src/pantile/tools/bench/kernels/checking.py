"""Compares a kernel's results with a reference's."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
_OUTLIER = 4  # one element may be this many tolerances off, relative to the greatest


def widened(x: torch.Tensor) -> torch.Tensor:
    """A copy, with more precision if it is a float."""
    if not x.is_floating_point():
        return x.clone()
    return x.double() if x.dtype == torch.float32 else x.float()


def mismatch(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], ties: float) -> str | None:
    """What is wrong, if anything. Of integers and FP8 codes, a share of `ties` may differ."""
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        if got.shape != wanted.shape:
            return f"result {number} has shape {list(got.shape)}, not {list(wanted.shape)}"
        if got.dtype not in _TOLERANCES:
            share = float((got.double() != wanted.double()).double().mean())
            if share > ties:
                return f"{share:.2%} of result {number} differs"
            continue
        tolerance, difference = _TOLERANCES[got.dtype], got.to(wanted.dtype) - wanted
        error = float(difference.norm() / wanted.norm())
        if not error < tolerance:
            return f"result {number} has a relative error of {error:.1e}, where {tolerance:.0e} is allowed"
        worst = float(difference.abs().max() / wanted.abs().max())
        if not worst < _OUTLIER * tolerance:
            return f"an element of result {number} is off by {worst:.1e} of the greatest"
    return None
