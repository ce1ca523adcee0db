"""The GPUs that kernels compile for."""

from __future__ import annotations

from pantile.targets import amd, nvidia
from pantile.targets.target import Feature, Target

__all__ = ["TARGETS", "Feature", "Target", "find"]

TARGETS = {target.name: target for target in (*nvidia.TARGETS, *amd.TARGETS)}


def find(target: str | Target) -> Target:
    """The target of that name."""
    if isinstance(target, Target):
        return target
    if target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, got {target!r}")
    return TARGETS[target]
