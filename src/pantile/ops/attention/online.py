"""The arithmetic of an online softmax, for scores of any size. Paged attention shares it.

A row's maximum, `top`, is kept in the units of the scores that it came from, and is never rounded. `unit` is what turns
them into natural exponents, and is positive.
"""

from __future__ import annotations

import math
from typing import Any

import pantile as pt

LOG2_E = 1 / math.log(2)
LOWEST = -(2 - 2.0**-23) * 2.0**127
"""The maximum of a row with no score yet. It is finite, so that subtracting it from -inf gives no NaN."""

_NEAR = 256.0  # in powers of two: the rounding of such an exponent changes a weight by at most 2^-17


def power(difference: pt.Tile, unit: Any) -> pt.Tile:
    return pt.exp2(difference * (unit * LOG2_E))


def is_far(top: pt.Tile, unit: Any) -> pt.Tile:
    """Whether a maximum is so far from 0 that it must be subtracted before it is scaled."""
    far: pt.Tile = pt.abs(top) > _NEAR / LOG2_E / unit
    return far


def weights(s: pt.Tile, top: pt.Tile, unit: Any, dtype: pt.DType) -> pt.Tile:
    """`power(s - top, unit)`, for a product with values of `dtype`.

    In 16 bits an exponent is one FMA, since threads with no far row skip the first subtraction.
    """
    if dtype is pt.float32:
        return power(s - top, unit)
    far, factor = is_far(top, unit), unit * LOG2_E
    return pt.exp2((s - pt.where(far, top, 0.0)) * factor - pt.where(far, 0.0, top * factor))


def as_score(sink: pt.Tile, unit: Any) -> pt.Tile:
    return pt.minimum(sink.astype(pt.float32) / unit, -LOWEST)


def with_sink(top: pt.Tile, total: pt.Tile, sink: pt.Tile, unit: Any) -> tuple[pt.Tile, pt.Tile, pt.Tile]:
    """A row's maximum and sum with one more score, and the factor by which that rescales the weights so far."""
    score = as_score(sink, unit)
    new = pt.maximum(top, score)
    shrink = power(top - new, unit)
    return new, total * shrink + power(score - new, unit), shrink


def log_sum(top: pt.Tile, total: pt.Tile, unit: Any) -> pt.Tile:
    """The LSE."""
    lse: pt.Tile = top * unit + pt.log(total)
    return lse
