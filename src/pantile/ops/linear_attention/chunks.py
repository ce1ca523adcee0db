"""Where a program stands among the chunks of tokens, and what scalar gates do within one.

Kernels see all tokens along one dimension, t. Each chunk of each sequence has a slot, along the dimension c, in what
the kernels leave for each other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pantile as pt

READ_Q, READ_K, WRITE, NORM_Q, NORM_K = range(5)
"""The rows of a chunk's factors, which have a column for each token. See `scalar_gates.mix_scalar`."""

PARTIALS = "p t h: float32?"
"""Partial sums of the gradient of a scalar gate, or of beta."""

TOTAL_DECAY = -128.0  # its exponential is 0 in float32, and unlike -inf it can be multiplied by 0
NORM_EPS = 1e-6


@pt.bundle("b+1?, b l?")
class Sequences(NamedTuple):
    """They are given by `starts`, or else by the shape of `batch`, which is never read."""

    starts: Any
    batch: Any

    def whole(self, b: pt.Tile, size: int) -> tuple[pt.Span, pt.Tile]:
        """A sequence's tokens, and the slot of its first chunk."""
        if self.starts is None:
            length = pt.size("l")
            return pt.span("t").narrow(b * length, (b + 1) * length), b * pt.cdiv(length, size)
        tokens = pt.span("t").narrow(self.starts[b], self.starts[b + 1])
        return tokens, tokens.start // size + b

    def chunk(self, size: int) -> tuple[pt.Span, pt.Tile]:
        """Makes the chunks an axis of the grid, and gives this program's tokens and slot. It may have no tokens."""
        if self.starts is not None:
            b, tokens = pt.ragged(self.starts, "t", size=size)
            return tokens, tokens.start // size + b
        whole, first = self.whole(pt.index("b"), size)
        own = pt.tile("l", size=size)
        return pt.span("t", whole.start + own.start, size=size).narrow(stop=whole.stop), first + own.start // size


@pt.bundle("c h v k, c h v k, c h v k?, c h v k?")
class States(NamedTuple):
    """Each chunk's first state and the gradient of its last, in q's dtype, and what rounding took from each."""

    states: Any
    dstates: Any
    state_rests: Any
    dstate_rests: Any

    def load(self, at: tuple[Any, ...]) -> tuple[pt.Tile, pt.Tile]:
        return self.states[at].pad(0), self.dstates[at].pad(0)

    def product(self, at: tuple[Any, ...], before: pt.Tile, after: pt.Tile) -> pt.Tile:
        """Of what `load` gave, element by element and with the rests."""
        pairs = (before, self.state_rests), (after, self.dstate_rests)
        before, after = (rounded if rests is None else rounded + rests[at].pad(0) for rounded, rests in pairs)
        return before * after


def grid(size: int) -> tuple[pt.Tile, pt.Tile]:
    """The rows and columns of a matrix over a chunk's tokens."""
    return pt.arange(size)[:, None], pt.arange(size)[None, :]


def halves(x: pt.Tile, dtype: pt.DType, split: bool = True) -> list[pt.Tile]:
    """Operands of a dot that add up to float32 x: with `split`, to twice the bits of a narrow `dtype`."""
    rounded = x.astype(dtype)
    return [rounded, (x - rounded).astype(dtype)] if split and dtype is not pt.float32 else [rounded]


def dot(left: Sequence[pt.Tile], right: Sequence[pt.Tile], acc: Any = None) -> Any:
    """Of two matrices that may each come in halves. The product of the lower halves is too small to count."""
    for a, b in [(left[0], b) for b in right] + [(a, right[0]) for a in left[1:]]:
        acc = pt.dot(a, b, acc)
    return acc


def inverse_norm(x: pt.Tile) -> pt.Tile:
    return pt.rsqrt(pt.sum(x * x, -1) + NORM_EPS)


class Decays(NamedTuple):
    """What is left of a value: from the chunk's start to each token, from each to its end, and through all of it.

    `between[i, j]` is that from token j to token i, and 0 where j is the later.
    """

    into: Any
    out_of: Any
    through: Any
    between: pt.Tile

    @staticmethod
    def of(g: pt.Tensor | None, tokens: pt.Span, h: pt.Tile) -> Decays:
        """Each gate is cut in two, so that the sums of its large part, and their differences, are exact."""
        i, j = grid(tokens.size)
        if g is None:
            ones = pt.full(tokens.size, 1.0, pt.float32)
            return Decays(ones, ones, 1.0, pt.where(i >= j, 1.0, 0.0))
        gates = pt.maximum(g[tokens, h].astype(pt.float32), TOTAL_DECAY).pad(0)
        coarse = pt.round_even(gates * 256) * (1 / 256)
        high, low = pt.cumsum(coarse), pt.cumsum(gates - coarse)
        all_high, all_low = pt.sum(coarse), pt.sum(gates - coarse)
        sums = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
        into, out_of = high + low, (all_high - high) + (all_low - low)
        return Decays(*map(decay, (into, out_of, all_high + all_low, pt.where(i >= j, sums, -math.inf))))


def decay(gates: pt.Tile) -> pt.Tile:
    return pt.exp2(gates * math.log2(math.e))
