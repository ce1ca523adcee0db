"""What constrains the schedules of the scaled GEMM."""

from __future__ import annotations

import pantile as pt
from pantile.ops._fitting import fastest
from pantile.ops._rows import cdiv, multiprocessors
from pantile.ops.scaled_gemm.scaling import BLOCK

_FEW = 32  # tokens
_LEAST_SPLIT = 1024  # columns


def k_splits(m: int, n: int, k: int, stepped: bool) -> int:
    """The split-K factor. Each step waits for its MMA and its scales, so small tiles need company."""
    resident = (4 if stepped else 2) if m <= _FEW else 1
    return max(min(resident * multiprocessors() // (cdiv(m, 64) * cdiv(n, 64)), k // _LEAST_SPLIT), 1)


def scaled(call: pt.Call) -> pt.Schedule:
    """The width decides the strips, and which scales they share. With stepped ones a strip lies within a block."""
    m, n, target = call.sizes["m"], call.sizes["n"], call.target
    stepped = any(call.constants["scaling"].stepped)
    if min(m, n) <= _FEW:
        widths = [16 if n <= 16 else 32 if n <= _FEW else 64]
    elif cdiv(m, 128) * cdiv(n, 128) < target.multiprocessors or not target.has_async_mma:
        widths = [128, 64] if stepped else [128, 96, 64, 48]
    else:
        widths = [128] if stepped else [256, 192, 128]
    tiles = ({"n": width, "strip": 128 if width == 256 else width, "k": BLOCK} for width in widths)
    split = {"k": 1} if "s" in call.sizes else {}
    return fastest(call, (pt.Schedule(tile=tile, lockstep=target.has_async_mma, split=split) for tile in tiles))
