"""Cuts sequences into segments that are swept side by side, when they are too few to fill the machine.

A segment's last state is `first @ transition + own`. A sweep from zeros gives `own`, and one from the identity with no
values gives `transition`. `chain` then finds each segment's first state. Gradients go back the same way, and segments
are numbered in the order in which a state meets them.

No token enlarges a state by more than its decay, unless its chunk is marked as growing. So where the decays of a
segment's last chunks multiply to less than `_FORGOTTEN`, those chunks alone give its last state.

Both ways fail for a state that is not finite, or that dwarfs what follows it. A segment's own sweep meets that state,
so it judges whether the next one started right. Where one did not, the whole sequence is swept again in order.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _indices
from pantile.ops.linear_attention import chunks, schedules
from pantile.ops.linear_attention.chunks import Sequences

_FORGOTTEN = -40.0
"""To base 2. It is 2^-16 of the error with which float32 would round the state that is forgotten."""

_LONGEST_MEMORY = 128  # chunks

_NEGLIGIBLE = {pt.bfloat16: -13, pt.float16: -16, pt.float32: -29}
"""To base 2, the share of a state that may be lost: a 64th of the dtype's epsilon."""


class Part(NamedTuple):
    """Neighbouring chunks of a sequence: their tokens, the first one's slot, and the tokens in each."""

    tokens: pt.Span
    slot: pt.Tile
    size: int

    @staticmethod
    def of(sequences: Sequences, b: pt.Tile, size: int) -> Part:
        return Part(*sequences.whole(b, size), size)

    @property
    def length(self) -> pt.Tile:
        """In chunks."""
        return pt.cdiv(self.tokens.extent, self.size)

    def some(self, first: Any, count: Any) -> Part:
        start = self.tokens.start + first * self.size
        return Part(self.tokens.narrow(start, start + count * self.size), self.slot + first, self.size)

    def segment(self, p: Any, count: Any, back: bool) -> Part:
        if isinstance(count, int):
            return self
        each = pt.cdiv(self.length, count)
        return self.some((count - 1 - p if back else p) * each, each)

    def last(self, count: pt.Tile, back: bool) -> Part:
        """The chunks that a state meets last."""
        return self.some(0 if back else self.length - count, count)


def is_wrong(peaks: pt.Tile, last: pt.Tile, guess: pt.Tile, forgets: pt.Tile, dtype: pt.DType) -> pt.Tile:
    """Whether the next segment's first state, `guess`, may differ from `last` by more than rounding.

    `peaks` has each row's largest magnitude in the state that was forgotten, or else multiplied by a transition. A
    transition loses what is subnormal. The loss must be small beside an element's row, and beside its column too.
    """
    ratio = pt.where(forgets, 2.0 ** (_NEGLIGIBLE[dtype] - _FORGOTTEN), 2.0 ** (12 if dtype is pt.float16 else 100))
    size = pt.abs(last)
    typical = pt.minimum(pt.sum(size, 1, keepdims=True) / size.shape[1], pt.sum(size, 0, keepdims=True) / size.shape[0])
    is_right = (last == guess) | (peaks[:, None] <= ratio * typical)
    return pt.any(~(is_right & (size + pt.abs(guess) < math.inf)))


@pt.kernel("Sequences, t g k, c h?, c h k?, c h? -> b p h: int32, b h: int32", schedule=schedules.remember)
def remember(
    sequences: Sequences,
    keys: pt.Tensor,
    scalars: Any,
    vectors: pt.Tensor | None,
    ill: pt.Tensor | None,
    memories: pt.Tensor,
    doubts: pt.Tensor,
    *,
    size: int,
    back: bool,
) -> None:
    """How many of each segment's last chunks make a state forget what came before, or 0 if they do not.

    It also clears `doubts`. `keys` is never read.
    """
    b, p, h = pt.index("b p h")
    if p == 0:
        doubts[b, h] = 0
    part = Part.of(sequences, b, size).segment(p, pt.size("p"), back)
    part = part.last(pt.minimum(part.length, _LONGEST_MEMORY), back)
    slots = pt.span("c", part.slot, size=_LONGEST_MEMORY).narrow(stop=part.slot + part.length)
    left = pt.log2(scalars[slots, h] if vectors is None else pt.max(vectors[slots, h, :], 1))
    if ill is not None:
        left = pt.where(ill[slots, h] == chunks.GROWING, math.inf, left)
    met = slots.index - part.slot + 1 if back else part.slot + part.length - slots.index
    enough = pt.where(pt.cumsum(left, reverse=not back) < _FORGOTTEN, met, _LONGEST_MEMORY + 1)
    least = pt.min(enough.pad(_LONGEST_MEMORY + 1))
    memories[b, p, h] = pt.where(least <= _LONGEST_MEMORY, least, 0)


@pt.kernel("b p h, b p h k k, b p h v k!", schedule=schedules.chain)
def chain(memories: pt.Tensor, transitions: pt.Tensor, firsts: pt.Tensor) -> None:
    """Adds to each first state what is left of the one before. A program takes a run of segments that do not forget."""
    (b, p, h), v = pt.index("b p h"), pt.tile("v", size=16)
    if p == 0 or (p > 1 and memories[b, p - 1, h] == 0) or memories[b, p, h] > 0:
        return
    stop, state = p + 2, firsts[b, p, h, v, :]
    while stop < pt.size("p") and memories[b, stop - 1, h] == 0:
        stop += 1
    for segment in pt.steps(pt.span("p").narrow(p + 1, stop), size=1):
        n = segment.start
        firsts[b, n, h, v, :] = state = pt.dot(state, transitions[b, n, h, :, :], firsts[b, n, h, v, :])


@pt.kernel("b+1, t n!")
def zero_unused(starts: pt.Tensor, x: pt.Tensor, *, operator: str | None) -> None:
    """Clears the tokens that belong to no sequence. Most programs find none. For an `operator`, it checks `starts`."""
    tokens, n = pt.tile("t n")
    if operator is not None and tokens.start == 0 and n.start == 0:
        _indices.check_offsets(starts, pt.size("t"), f"{operator}: cu_seqlens")
    for outside in (tokens.narrow(stop=starts[0]), tokens.narrow(start=starts[pt.size("b")])):
        for t in pt.steps(outside, size=8):
            x[t, n] = 0
