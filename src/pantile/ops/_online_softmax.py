"""The online softmax of every attention kernel and merge, and of long rows. It holds for scores of any size.

A row max is kept in the units of the scores that it came from, and is never rounded. `unit` is what turns them into
natural exponents, and is positive.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import pantile as pt

LOG2_E = 1 / math.log(2)

_LOWEST = -(2 - 2.0**-23) * 2.0**127  # the max of a row with no score yet: subtracting it from -inf gives no NaN
_NEAR = 256.0  # in powers of two: the rounding of such an exponent changes a weight by at most 2^-17


class Partial(Protocol):
    """An `OnlineSoftmax`, or one in memory whose fields are loaded where they are used."""

    @property
    def row_max(self) -> pt.Tile: ...
    @property
    def row_sum(self) -> Any: ...
    @property
    def acc(self) -> Any: ...


class OnlineSoftmax(NamedTuple):
    """Rows part of the way through their scores. Each weight so far is `exp((score - row_max) * unit)`.

    Attributes:
        row_max: A column.
        row_sum: The sum of the weights. Until `summed`, it may have several columns of partial sums.
        acc: The weighted sum of the values, if there are any, before `gain`.
        gain: What `acc` has yet to be multiplied by. Rescales wait here for the next operation that reads `acc`.
    """

    row_max: pt.Tile
    row_sum: Any
    acc: Any = None
    gain: Any = 1.0

    @staticmethod
    def start(rows: pt.Span | int, width: int, sums: int = 1) -> OnlineSoftmax:
        """With no scores yet, for values of `width` columns. `sums` is 1, or the scores of a row in one step."""
        row_max = pt.full((rows, 1), _LOWEST, pt.float32)
        return OnlineSoftmax(row_max, pt.zeros((rows, sums), pt.float32), pt.zeros((rows, width), pt.float32))

    def update(
        self, s: pt.Tile, unit: Any, dtype: pt.DType, *, headroom: float | None = None, splits: bool = False
    ) -> tuple[OnlineSoftmax, pt.Tile]:
        """Takes in a tile of scores, and gives their weights, which `accumulate` must get next.

        Args:
            dtype: That of the values.
            headroom: Leaves a row max as it is until a weight would pass `2 ** headroom`, so most steps rescale by 1.
            splits: Keeps to the plain formula, which `Schedule(split=)` recognises, at one more instruction a score.
        """
        peak = pt.max(s, 1, keepdims=True)
        if headroom is None:
            row_max = pt.maximum(self.row_max, peak)
            rescale = power(self.row_max - row_max, unit)
        else:
            fall = (self.row_max - peak) * (unit * LOG2_E)
            rises = fall < 0.0 - headroom
            row_max, rescale = pt.where(rises, peak, self.row_max), pt.where(rises, pt.exp2(fall), 1.0)
        row_sum = self.row_sum * rescale
        p = power(s - row_max, unit) if splits or dtype is pt.float32 else _weights(s, row_max, unit)
        row_sum += p if row_sum.shape == p.shape else pt.sum(p, 1, keepdims=True)
        return OnlineSoftmax(row_max, row_sum, self.acc, rescale), p

    def accumulate(self, p: pt.Tile, values: pt.Tile, precision: str = "exact") -> OnlineSoftmax:
        return OnlineSoftmax(self.row_max, self.row_sum, pt.dot(p, values, self.acc * self.gain, precision=precision))

    def summed(self) -> OnlineSoftmax:
        """Adds up the partial sums, after the last `update`."""
        return self._replace(row_sum=pt.sum(self.row_sum, 1, keepdims=True))

    def with_sink(self, sink: pt.Tile, unit: Any) -> OnlineSoftmax:
        """With one more score in each row, which has no value."""
        score = as_score(sink, unit)
        row_max = pt.maximum(self.row_max, score)
        rescale = power(self.row_max - row_max, unit)
        row_sum = self.row_sum * rescale + power(score - row_max, unit)
        return OnlineSoftmax(row_max, row_sum, self.acc, self.gain * rescale)

    def merge(self, partials: Partial, axis: int) -> OnlineSoftmax:
        """With the same rows over other scores, in partials that lie along `axis`. All have a unit and a gain of 1."""
        maxes = partials.row_max
        keep = maxes.ndim == self.row_max.ndim
        row_max = pt.maximum(self.row_max, pt.max(maxes, axis, keepdims=keep))
        rescale, theirs = weights(self.row_max, row_max), weights(maxes, row_max)
        row_sum = self.row_sum * rescale + pt.sum(theirs * partials.row_sum, axis, keepdims=keep)
        if self.acc is None:
            return OnlineSoftmax(row_max, row_sum)
        return OnlineSoftmax(row_max, row_sum, self.acc * rescale + pt.sum(theirs * partials.acc, axis, keepdims=keep))

    def normalizer(self) -> pt.Tile:
        """What turns `acc` into the output."""
        return inverse(self.row_sum, self.gain)

    def finish(self) -> pt.Tile:
        output: pt.Tile = self.acc * self.normalizer()
        return output

    def lse(self, unit: Any = 1.0) -> pt.Tile:
        """The log-sum-exp of each row, as a vector."""
        column: pt.Tile = self.row_max * unit + pt.log(self.row_sum)
        return column[:, 0]


def power(difference: pt.Tile, unit: Any) -> pt.Tile:
    return pt.exp2(difference * (unit * LOG2_E))


def weights(x: pt.Tile, row_max: pt.Tile) -> pt.Tile:
    """`exp(x - row_max)`, which is 0 where both are -inf."""
    return power(x - pt.where(row_max == -math.inf, 0.0, row_max), 1.0)


def inverse(row_sum: pt.Tile, gain: Any = 1.0) -> pt.Tile:
    """`gain / row_sum`, or 0 in a row with no weight."""
    return pt.where(row_sum == 0, 0.0, gain / row_sum)


def recentred(p: pt.Tile, grad: pt.Tile, axes: int | tuple[int, ...]) -> pt.Tile:
    """For a `grad` less its mean under `p`. That cancels at a weight near 1, so what rounding left is taken off too."""
    return grad - pt.where(pt.isnan(rest := pt.sum(p * grad, axes, keepdims=True)), 0.0, rest)


def is_far(row_max: pt.Tile, unit: Any) -> pt.Tile:
    """Whether a row max is so far from 0 that it must be subtracted before it is scaled."""
    far: pt.Tile = pt.abs(row_max) > _NEAR / LOG2_E / unit
    return far


def as_score(sink: pt.Tile, unit: Any) -> pt.Tile:
    return pt.minimum(sink.astype(pt.float32) / unit, -_LOWEST)


def _weights(s: pt.Tile, row_max: pt.Tile, unit: Any) -> pt.Tile:
    """`power(s - row_max, unit)` for 16 bits. An exponent is one FMA, as threads with no far row skip a subtraction."""
    far, factor = is_far(row_max, unit), unit * LOG2_E
    return pt.exp2((s - pt.where(far, row_max, 0.0)) * factor - pt.where(far, 0.0, row_max * factor))
