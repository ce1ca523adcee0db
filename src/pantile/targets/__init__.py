"""The GPUs that kernels compile for."""

from __future__ import annotations

from pantile.targets.matrix import MMA_SYNC, MMA_SYNC_FP8
from pantile.targets.target import Feature, Target

__all__ = ["TARGETS", "Feature", "Target", "find"]

TARGETS = {
    target.name: target
    for target in [
        Target(
            "sm_90a", "cuda", "sm_90a", 32, 232448, 65536, 132, ~Feature.NONE, MMA_SYNC + MMA_SYNC_FP8, 989e12, 3.35e12
        ),
    ]
}


def find(target: str | Target) -> Target:
    """The target of that name."""
    if isinstance(target, Target):
        return target
    if target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, got {target!r}")
    return TARGETS[target]
