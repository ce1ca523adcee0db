"""Where a program stands among the chunks of tokens, and what scalar gates do within one.

Kernels see all tokens along one dimension, t. Each chunk of each sequence has a slot, along the dimension c, in what
the kernels leave for each other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pantile as pt

SWEPT_ROWS, ROWS = 6, 12
READ_Q, WRITE, READ_K, HIGH, ASK, GIVE, FIND, LEND, KEEP, THROUGH, NORM_Q, NORM_K = range(ROWS)
"""The rows of a chunk's factors, which have a column for each token. Sweeps read the first six. See `scalar_gates`."""

FACTORS = "c h r m"

WELL, ILL, GROWING = range(3)
"""A chunk's condition. In the last, a token's `beta * |k|^2` is outside 0..2, so that it may enlarge the state."""

PARTIALS = "p t h: float32?"
"""Partial sums of the gradient of a scalar gate, or of beta."""

TOTAL_DECAY = -128.0  # its exponential is 0 in float32, and unlike -inf it can be multiplied by 0
NORM_EPS = 1e-6

LONGEST = 64
"""Tokens in a chunk, at most."""


def slot_count(length: Any, size: int) -> Any:
    """Of a sequence in a batch. Chunks of half size come in pairs, to fit in what is saved for the longest."""
    together = 2 if 2 * size == LONGEST else 1
    return (length + (size * together - 1)) // (size * together) * together


@pt.bundle("b+1?, b l?")
class Sequences(NamedTuple):
    """They are given by `starts`, or else by the shape of `batch`, which is never read."""

    starts: Any
    batch: Any

    def whole(self, b: pt.Tile, size: int) -> tuple[pt.Span, pt.Tile]:
        """A sequence's tokens, and the slot of its first chunk."""
        if self.starts is None:
            length = pt.size("l")
            return pt.span("t").narrow(b * length, (b + 1) * length), b * slot_count(length, size)
        tokens = pt.span("t").narrow(self.starts[b], self.starts[b + 1])
        return tokens, tokens.start // size + b

    def chunk(self, size: int, reverse: bool = False) -> tuple[pt.Tile, pt.Span, pt.Tile]:
        """Makes the chunks an axis of the grid, and gives this program's sequence, tokens and slot.

        It may have no tokens. A batch is taken in the order of its positions, or in `reverse`, so that a kernel can
        start with what a sweep left in L2, or end with what one starts with.
        """
        if self.starts is not None:
            b, tokens = pt.ragged(self.starts, "t", size=size)
            return b, tokens, tokens.start // size + b
        start, b = pt.tile("l", size=size).start, pt.index("b")
        start = (pt.cdiv(pt.size("l"), size) - 1) * size - start if reverse else start
        whole, first = self.whole(b, size)
        return b, pt.span("t", whole.start + start, size=size).narrow(stop=whole.stop), first + start // size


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


def diagonal(x: pt.Tile) -> pt.Tile:
    i, j = grid(x.shape[0])
    return pt.sum(pt.where(i == j, x, 0.0), 1)


def halves(x: pt.Tile, dtype: pt.DType, split: bool = True) -> list[pt.Tile]:
    """Operands of a dot that add up to float32 x: with `split`, to twice the bits of a narrow `dtype`."""
    rounded = x.astype(dtype)
    return [rounded, (x - rounded).astype(dtype)] if split and dtype is not pt.float32 else [rounded]


def dot(left: Sequence[pt.Tile], right: Sequence[pt.Tile], acc: Any = None) -> Any:
    """Of two matrices that may each come in halves. The product of the lower halves is too small to count."""
    for a, b in [(left[0], b) for b in right] + [(a, right[0]) for a in left[1:]]:
        acc = pt.dot(a, b, acc)
    return acc


def store(tiles: Sequence[pt.Tile], tensors: Sequence[pt.Tensor | None], at: tuple[Any, ...]) -> None:
    for tile, tensor in zip(tiles, tensors):
        if tensor is not None:
            tensor[at] = tile


def inverse_norm(x: pt.Tile) -> pt.Tile:
    return pt.rsqrt(pt.sum(x * x, -1) + NORM_EPS)


def gate_parts(g: pt.Tile) -> list[pt.Tile]:
    """Gates to base 2, each cut in two so that the sums of their large parts have exact differences."""
    gates = (pt.maximum(g.astype(pt.float32), TOTAL_DECAY) * math.log2(math.e)).pad(0)
    coarse = pt.round_even(gates * 256) * (1 / 256)
    return [coarse, gates - coarse]


def between(high: pt.Tile) -> pt.Tile:
    """What the gates' large parts leave at token i of a value from token j, or 0 where j is the later."""
    i, j = grid(high.shape[0])
    return pt.exp2(pt.where(i >= j, high[:, None] - high[None, :], -math.inf))


def decay(gates: pt.Tile) -> pt.Tile:
    return pt.exp2(gates * math.log2(math.e))
