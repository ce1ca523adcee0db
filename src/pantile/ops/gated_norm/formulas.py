"""`gated_rms_norm` as a plain formula."""

from __future__ import annotations

from typing import Any

from pantile.ops._formulas import activate, cast_like, library_of


def gated_rms_norm(
    x: Any,
    gate: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    activation: str = "silu",
) -> Any:
    """In at least 32 bits, on NumPy arrays or PyTorch tensors."""
    xp, size = library_of(x), group_size or max(x.shape[-1], 1)
    wide = xp.zeros((), dtype=xp.promote_types(x.dtype, xp.float32))
    rows, opening = cast_like(x, wide), activate(cast_like(gate, wide), activation)
    groups = (rows if norm_before_gate else rows * opening).reshape(*x.shape[:-1], x.shape[-1] // size, size)
    normed = (groups * ((groups * groups).sum(-1)[..., None] / size + eps) ** -0.5).reshape(x.shape)
    normed = normed * opening if norm_before_gate else normed
    return cast_like(normed if weight is None else normed * weight, x)
