"""What attention's schedules read from a call."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import cdiv


class Work:
    """What a call's options ask of the kernels.

    Attributes:
        exact: Whether it is in float32.
        heavy: Whether an option needs registers or shared memory for every score.
        plain: Whether none needs more than a few registers. The largest tiles leave none over.
        derived: Whether there is a `score_mod`, whose slope the backward pass needs.
        unmasked: Whether every query sees every key. With no branch in a step, clang overlaps more of it.
        triangle: Whether the window has a right bound alone.
        even: Whether the host knows how much each program has to do.
        counted: Whether it is even and on a chip with wgmma, for which the schedules count its programs.
        grows: Whether the tiles may be larger than those that suit every call.
    """

    def __init__(self, call: pt.Call) -> None:
        dtypes, options = call.dtypes, call.constants["options"]
        masked = call.constants["mask_mod"] is not None or "mask" in dtypes
        self.exact = dtypes["v"] is pt.float32
        self.heavy = dtypes.get("mask", pt.bool_) is not pt.bool_ or "seed" in dtypes
        self.plain = not (options.natural or options.softcap or options.dropout or masked)
        self.derived = call.constants["score_mod"] is not None
        self.unmasked = self.plain and not (options.left or options.right)
        self.triangle = options.right and not options.left
        self.even = "starts_q" not in dtypes and "tiles" not in dtypes
        self.counted = self.even and call.target.has_async_mma
        self.grows = self.counted and dtypes["q"].bytes == 2 and self.plain


def head_tile(size: int, step: int = 32) -> int:
    """Whole swizzles, and little waste. A small head takes a multiple of `step`."""
    step = step if size <= 96 else 64
    return cdiv(size, step) * step


def width(size: int, dtype: pt.DType, step: int = 64) -> int:
    return cdiv(size, 16) * 16 if dtype is pt.float32 else head_tile(size, step)  # float32 is not read by wgmma


def head_tiles(call: pt.Call, step: int = 64) -> dict[str, int]:
    return {dim: width(call.sizes[dim], call.dtypes["v"], step) for dim in "de"}
