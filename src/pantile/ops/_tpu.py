"""What schedules and host code share on a TPU. Tiles are chosen to be aligned and to fit, not by timing."""

from __future__ import annotations

import pantile as pt
from pantile.runtime import host
from pantile.targets import Feature, Target

LANES = 128
ROWS = 16  # of bfloat16, in one vector

_ELEMENTS = 1 << 17  # in a tile of rows: 512 KiB of float32
_WIDEST_STEP = 2048


def is_tpu(target: Target | None) -> bool:
    return target is not None and target.has(Feature.VECTOR_CORE)


def on_tpu() -> bool:
    """Whether the host code is running for a TPU."""
    return is_tpu(host.target())


def side(size: int, most: int, step: int = LANES) -> int:
    """The least multiple of `step` that covers `size` in as few tiles as `most` does."""
    size = max(size, 1)
    count = -(-size // max(most // step * step, step))
    return -(-size // (count * step)) * step


def rows(call: pt.Call, *, whole: bool = False, m: str = "m") -> pt.Schedule:
    """A tile of `... m n` tensors, with `whole` rows or else a step along them. On a GPU the scheduler chooses."""
    if not is_tpu(call.target):
        return pt.Schedule()
    width = side(call.sizes["n"], call.sizes["n"] + LANES if whole else _WIDEST_STEP)
    height = 1 if call.sizes[m] == 1 else side(call.sizes[m], _ELEMENTS // width, ROWS)
    return pt.Schedule(tile={m: height, "n": width})
