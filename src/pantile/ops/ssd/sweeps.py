"""The kernels that carry a state along a sequence, and never let it leave the chip. `steps` has the formulas.

A program holds some columns of one head's state, transposed, so that it is a GEMM's left operand and stays in
registers. Going back, the gradients of the state and of x follow the same formulas, with B and C, and READ and WRITE,
swapped, and `mix` transposed.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.attention.walk import key_head
from pantile.ops.linear_attention import chunks
from pantile.ops.linear_attention.chunks import Sequences
from pantile.ops.linear_attention.segments import Part
from pantile.ops.ssd import schedules
from pantile.ops.ssd.steps import ASK, GIVE, HIGH, READ, WRITE, Steps


@pt.bundle("t h p, t g n, t g n, h?")
class Tokens(NamedTuple):
    """Going back, x is the gradient of y."""

    x: Any
    B: Any
    C: Any
    D: Any


@pt.bundle("b h n p?, z h n p!?, b?")
class Ends(NamedTuple):
    """The states with which sequences start: `initial`, or else a slot of `cache`, which also takes the last."""

    initial: Any = None
    cache: Any = None
    slots: Any = None

    def slot(self, b: pt.Tile) -> Any:
        return b if self.slots is None else self.slots[b]

    def first(self, b: pt.Tile, h: pt.Tile, p: pt.Span) -> Any:
        if self.cache is not None:
            return self.cache[self.slot(b), h, :, p].pad(0).T.astype(pt.float32)
        if self.initial is not None:
            return self.initial[b, h, :, p].pad(0).T.astype(pt.float32)
        return pt.zeros((p.size, pt.span("n").size), pt.float32)

    def finish(self, state: pt.Tile, final: pt.Tensor | None, b: pt.Tile, h: pt.Tile, p: pt.Span) -> None:
        if final is not None:  # in halves: one store would go by TMA, whose buffer leaves no room for a second block
            half = (state.shape[1] + 1) // 2
            for start in pt.unroll(range(0, state.shape[1], half)):
                rows = state.T[start : start + half]
                final[b, h, pt.span("n", start, size=rows.shape[0]), p] = rows
        if self.cache is not None:
            slot = self.slot(b)
            self.cache[slot, h, :, p] = state.T
            if self.slots is not None:
                valid = (slot >= -1) & (slot < pt.size("z"))
                pt.check(valid, "ssd: slots must be below the slots of state_cache, or -1 for padding", got=slot)


@pt.bundle("b s h p n, b s h")
class Summaries(NamedTuple):
    """What the segment before each adds to a state, and what it leaves of one. The first gets the initial state."""

    added: Any
    left: Any


def _carry(
    state: pt.Tile,
    given: Tokens,
    factors: pt.Tensor,
    part: Part,
    h: pt.Tile,
    p: pt.Span,
    back: bool,
    parts: int,
    y: pt.Tensor | None = None,
    states: pt.Tensor | None = None,
    rests: pt.Tensor | None = None,
) -> tuple[pt.Tile, pt.Tile]:
    """Takes a state through a part of a sequence, and also gives the part's decay. That of a chunk is loaded early.

    What a chunk adds to the state enters the MMA in so many `parts`, each of which is what rounding left of the last.
    """
    g, size, dtype = key_head(h), part.size, given.x.dtype
    own, skip = pt.span("m", size=size).pad(), None if given.D is None else given.D[h]
    left, coming = (
        pt.full((), 1.0, pt.float32),
        factors[part.slot + (part.length - 1 if back else 0), h, READ, size - 1],
    )
    for tokens in pt.steps(part.tokens, size=size, reverse=back):
        slot = part.slot + (tokens.start - part.tokens.start) // size
        through, coming = coming, factors[slot + (-1 if back else 1), h, READ, size - 1]
        read, write, high, ask, give = (factors[slot, h, row, own] for row in (READ, WRITE, HIGH, ASK, GIVE))
        B, C, x = given.B[tokens, g, :].pad(0), given.C[tokens, g, :].pad(0), given.x[tokens, h, p.pad()].pad(0).T
        (asks, outward), (adds, inward) = ((B, write), (C, read)) if back else ((C, read), (B, write))
        narrow = state.astype(dtype)
        if states is not None:
            states[slot, h, p, :] = narrow
        if rests is not None:
            rests[slot, h, p, :] = state - narrow
        asked, scores = pt.dot(narrow, asks.T), pt.dot(C, B.T)  # with no y, these are dropped as dead code
        mix = (scores * ask[:, None] * give[None, :] * chunks.between(high)).astype(dtype)
        asked, added = asked * outward[None, :], x * inward[None, :]
        rounded = [added.astype(dtype)]
        for _ in pt.unroll(range(parts - 1)):
            added = added - rounded[-1]
            rounded.append(added.astype(dtype))
        output = pt.dot(x, mix if back else mix.T, asked if skip is None else asked + x * skip)
        state, left = chunks.dot(rounded, [adds], state * through), left * through
        if y is not None:
            y[tokens, h, p] = output.T
    return state, left


@pt.kernel(
    "Sequences, Tokens, c h r m, Ends, Summaries? -> t h p: x?, b h n p: float32?, c h p n: x?, c h p n: x?",
    schedule=schedules.sweep,
)
def sweep(
    sequences: Sequences,
    given: Tokens,
    factors: pt.Tensor,
    ends: Ends,
    summaries: Summaries | None,
    y: pt.Tensor | None,
    final: pt.Tensor | None,
    states: pt.Tensor | None,
    rests: pt.Tensor | None,
    *,
    size: int,
    side: int | None,
    back: bool,
    parts: int,
) -> None:
    """Through a sequence, or with `summaries` one segment of it.

    `states` gets the one that meets each chunk, and `rests` what rounding took from it.
    """
    b = pt.index("b")
    s, count = (0, 1) if summaries is None else (pt.index("s"), pt.size("s"))
    h, p = pt.index("h"), pt.tile("p", size=side)
    if summaries is None:
        state = ends.first(b, h, p)
    else:
        state = pt.zeros((p.size, pt.span("n").size), pt.float32)
        for before in range(s + 1):
            state = state * summaries.left[b, before, h] + summaries.added[b, before, h, p, :].pad(0)
    part = Part.of(sequences, b, size).segment(s, count, back)
    state, _ = _carry(state, given, factors, part, h, p, back, parts, y, states, rests)
    if s == count - 1:
        ends.finish(state, final, b, h, p)


@pt.kernel("Sequences, Tokens, c h r m, Ends -> Summaries", schedule=schedules.sweep)
def summarise(
    sequences: Sequences,
    given: Tokens,
    factors: pt.Tensor,
    ends: Ends,
    summaries: Summaries,
    *,
    size: int,
    side: int | None,
    back: bool,
    parts: int,
) -> None:
    b, s = pt.index("b s")
    h, p = pt.index("h"), pt.tile("p", size=side)
    state = ends.first(b, h, p) if s == 0 else pt.zeros((p.size, pt.span("n").size), pt.float32)
    part = Part.of(sequences, b, size).segment(s - 1, pt.size("s"), back)
    state, left = _carry(state, given, factors, part.some(0, pt.where(s == 0, 0, part.length)), h, p, back, parts)
    summaries.added[b, s, h, p, :] = state
    if p.start == 0:
        summaries.left[b, s, h] = left


@pt.kernel("Sequences, Tokens, Steps, Ends -> t h p: x, b h n p: float32?", schedule=schedules.recur)
def recur(
    sequences: Sequences,
    given: Tokens,
    steps: Steps,
    ends: Ends,
    y: pt.Tensor,
    final: pt.Tensor | None,
    *,
    side: int | None,
    softplus: bool,
) -> None:
    """The recurrence itself, a token at a time and in float32, for decoding.

    A slow decay adds `state * expm1(gate)`. The rounding of a factor near 1 would pile up, step after step.
    """
    (b, h), p = pt.index("b h"), pt.tile("p", size=side)
    (whole, _), g, state = sequences.whole(b, 1), key_head(h), ends.first(b, h, p)
    for t in range(whole.start, whole.stop):
        dt, _ = steps.sized(steps.dt[t, h], 0.0 if steps.bias is None else steps.bias[h], softplus)
        x, gate = given.x[t, h, p].pad(0), steps.unless_restarting(dt * steps.A[h], t, whole.start, -math.inf)
        is_slow = gate > -0.25
        state = state * pt.where(is_slow, pt.expm1(gate), pt.exp(gate)) + pt.where(is_slow, state, 0.0)
        state = state + (x * dt)[:, None] * given.B[t, g, :].pad(0)[None, :]
        output = pt.sum(state * given.C[t, g, :].pad(0)[None, :], 1)
        y[t, h, p] = output if given.D is None else output + x * given.D[h]
    ends.finish(state, final, b, h, p)
