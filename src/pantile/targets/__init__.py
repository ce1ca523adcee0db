"""The chips that kernels compile for."""

from __future__ import annotations

from pantile.targets import amd, nvidia, tpu
from pantile.targets.target import Feature, Target

__all__ = ["RELATIVES", "TARGETS", "TPUS", "Feature", "Target", "find"]

TARGETS = {target.name: target for target in (*nvidia.TARGETS, *amd.TARGETS)}
"""The GPUs."""

RELATIVES = nvidia.RELATIVES | amd.RELATIVES
"""Other GPUs, by their own names. Each has the name and the lowering of a target, and an architecture of its own."""

TPUS = {target.name: target for target in tpu.TPUS}


def find(target: str | Target) -> Target:
    """The target of that name."""
    if isinstance(target, Target):
        return target
    known = TARGETS | RELATIVES | TPUS
    if target not in known:
        raise ValueError(f"target must be one of {', '.join(known)}, got {target!r}")
    return known[target]
