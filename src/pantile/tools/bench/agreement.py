"""Whether a peer did the same job as Pantile. The bounds are loose: they catch a wrong call, not a rounding error."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_NARROW, _WIDE = 0.05, 0.005  # of the norm, where some result has fewer than 32 bits, and where none has


def _distance(theirs: torch.Tensor, ours: torch.Tensor) -> float:
    """As a share of our norm. Infinities and NaN must be in the same places."""
    theirs, ours = theirs.detach().to(ours.dtype), ours.detach()
    same = (theirs == ours) | (theirs.isnan() & ours.isnan())
    parts = (theirs - ours).masked_fill_(same, 0), ours.nan_to_num(0.0, 0.0, 0.0)
    gap, size = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in parts)
    return float(gap / size) if gap else 0.0


def disagreement(theirs: Sequence[torch.Tensor], ours: Sequence[torch.Tensor]) -> str | None:
    """Ids and 8-bit codes are passed over, since a tie or a draw may go either way."""
    if len(theirs) != len(ours):
        return f"it has {len(theirs)} results, and Pantile {len(ours)}"
    bound = _NARROW if any(y.element_size() < 4 for y in ours) else _WIDE
    for number, pair in enumerate(zip(theirs, ours, strict=True)):
        if pair[0].shape != pair[1].shape:
            return f"its result {number} has the shape {list(pair[0].shape)}, and Pantile's {list(pair[1].shape)}"
        if all(y.is_floating_point() and y.element_size() > 1 for y in pair) and not (gap := _distance(*pair)) <= bound:
            return f"its result {number} differs from Pantile's by {gap:.1%} of the norm"
    return None
