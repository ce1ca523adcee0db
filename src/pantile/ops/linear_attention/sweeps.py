"""The kernels that carry a state along a sequence, and never let it leave the chip. `scalar_gates` has the formulas.

A program holds some columns of a state, transposed. Everything that depends on it is then a product's left operand,
which stays in registers, and each right operand is read where it was loaded.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.linear_attention import chunks, schedules
from pantile.ops.linear_attention.chunks import READ_K, READ_Q, SEQUENCES, WRITE, halves

_MATRICES = "c h m m, c h m m?, c h m m?, c h m m?"
_GIVEN = f"{SEQUENCES}, t g k, t g k, {_MATRICES}, c h?, c h 5 m?, c h?, c h k?, b h?, t h v?, b h k v?"
_MADE = "t h v: q?, b h k v: float32?, c h v k: q?, c h v k: q?, t h v: q?"


class _Chunk(NamedTuple):
    """Reads what was made for a chunk beforehand."""

    slot: pt.Tile
    h: pt.Tile
    size: int
    factors: pt.Tensor | None
    ill: pt.Tensor | None

    def matrix(self, rounded: pt.Tensor, rests: pt.Tensor | None) -> list[pt.Tile]:
        """In halves, if there are rests. A well-conditioned chunk wrote none, and reads zeros from outside."""
        own = pt.span("m", size=self.size).pad()
        if rests is None:
            return [rounded[self.slot, self.h, own, own]]
        slot = self.slot if self.ill is None else pt.where(self.ill[self.slot, self.h] != 0, self.slot, -1)
        return [rounded[self.slot, self.h, own, own], rests[slot, self.h, own, own]]

    def scaled(self, x: pt.Tile, row: int) -> pt.Tile:
        own = pt.span("m", size=self.size).pad()
        return x if self.factors is None else x * self.factors[self.slot, self.h, row, own][None, :]

    def through(self, scalars: Any, vectors: Any) -> Any:
        return scalars[self.slot, self.h] if vectors is None else vectors[self.slot, self.h, :].pad(0)[None, :]


def _save(x: pt.Tile, rounded: pt.Tensor | None, rests: pt.Tensor | None, at: tuple[Any, ...]) -> None:
    if rounded is not None:
        rounded[at] = x
        if rests is not None:
            rests[at] = x - x.astype(rounded.dtype)


def _start(given: pt.Tensor | None, b: pt.Tile, h: pt.Tile, v: pt.Span) -> pt.Tile:
    if given is None:
        return pt.zeros((v.size, pt.span("k").size), pt.float32)
    return given[b, h, :, v].pad(0).T.astype(pt.float32)


@pt.kernel(f"{_GIVEN} -> {_MADE}, t h v: q?", schedule=schedules.sweep)
def sweep(
    starts: pt.Tensor | None,
    batch: pt.Tensor | None,
    q: pt.Tensor,
    k: pt.Tensor,
    mixes: pt.Tensor,
    solves: pt.Tensor | None,
    mix_rests: pt.Tensor | None,
    solve_rests: pt.Tensor | None,
    ill: pt.Tensor | None,
    factors: pt.Tensor | None,
    scalars: pt.Tensor | None,
    vectors: pt.Tensor | None,
    any_ill: pt.Tensor | None,
    values: pt.Tensor | None,
    initial: pt.Tensor | None,
    o: pt.Tensor | None,
    final: pt.Tensor | None,
    states: pt.Tensor | None,
    rests: pt.Tensor | None,
    written: pt.Tensor | None,
    written_rests: pt.Tensor | None,
    *,
    size: int,
    side: int | None,
    precise: bool,
) -> None:
    """For the backward pass it writes each chunk's first state and each token's e, in place of the output.

    With no values it starts from the identity, and so ends with what the sequence does to any state.
    """
    (b, h), v = pt.index("b h"), pt.tile("v", size=side)
    (whole, first), g = chunks.sequence(starts, b, size), chunks.key_head(h)
    if any_ill is not None and (any_ill[b, h] != 0) != precise:
        return
    state = _start(initial, b, h, v)
    if values is None:
        state = pt.where(v.pad().index[:, None] == pt.arange(state.shape[1])[None, :], 1.0, state)
    for tokens in pt.steps(whole, size=size):
        chunk = _Chunk(first + (tokens.start - whole.start) // size, h, size, factors, ill)
        keys = k[tokens, g, :].pad(0)
        e = pt.zeros((v.size, size), q.dtype) if values is None else values[tokens, h, v].pad(0).T
        through, narrow = chunk.through(scalars, vectors), state.astype(q.dtype)
        _save(state, states, rests, (chunk.slot, h, v, slice(None)))
        if factors is None:  # no dot will have been waited for, and scaling beside one makes ptxas wait
            state = state * through
        if solves is not None:
            known = pt.dot(narrow, keys.T)
        if o is not None:
            asked = pt.dot(narrow, q[tokens, g, :].pad(0).T)
        if solves is not None:
            r = (e - chunk.scaled(known, READ_K)).astype(q.dtype)  # which only rounds v, so it needs no halves
            e = chunks.dot([r], [x.T for x in chunk.matrix(solves, solve_rests)])
        if o is not None:
            asked = chunk.scaled(asked, READ_Q)
        added = halves(chunk.scaled(e, WRITE), q.dtype, precise)
        if o is not None:
            asked = chunks.dot(halves(e, q.dtype, precise), [x.T for x in chunk.matrix(mixes, mix_rests)], asked)
        state = state if factors is None else state * through
        if values is not None or solves is not None:
            state = chunks.dot(added, [keys], state)
        if o is not None:
            o[tokens, h, v] = asked.T
        _save(e.T, written, written_rests, (tokens, h, v))
    if final is not None:
        final[b, h, :, v] = state.T


@pt.kernel(f"{_GIVEN} -> {_MADE}", schedule=schedules.sweep)
def sweep_back(
    starts: pt.Tensor | None,
    batch: pt.Tensor | None,
    q: pt.Tensor,
    k: pt.Tensor,
    mixes: pt.Tensor,
    solves: pt.Tensor | None,
    mix_rests: pt.Tensor | None,
    solve_rests: pt.Tensor | None,
    ill: pt.Tensor | None,
    factors: pt.Tensor | None,
    scalars: pt.Tensor | None,
    vectors: pt.Tensor | None,
    any_ill: pt.Tensor | None,
    do: pt.Tensor,
    dfinal: pt.Tensor | None,
    dv: pt.Tensor | None,
    dinitial: pt.Tensor | None,
    dstates: pt.Tensor | None,
    rests: pt.Tensor | None,
    dv_rests: pt.Tensor | None,
    *,
    size: int,
    side: int | None,
    precise: bool,
) -> None:
    """Gives the gradient of v, which is also that of r, and that of each chunk's last state."""
    (b, h), v = pt.index("b h"), pt.tile("v", size=side)
    (whole, first), g = chunks.sequence(starts, b, size), chunks.key_head(h)
    if any_ill is not None and (any_ill[b, h] != 0) != precise:
        return
    state = _start(dfinal, b, h, v)
    for tokens in pt.steps(whole, size=size, reverse=True):
        chunk = _Chunk(first + (tokens.start - whole.start) // size, h, size, factors, ill)
        keys, grad = k[tokens, g, :].pad(0), do[tokens, h, v].pad(0).T
        through, narrow = chunk.through(scalars, vectors), state.astype(q.dtype)
        _save(state, dstates, rests, (chunk.slot, h, v, slice(None)))
        state = state * through
        back = pt.dot(narrow, keys.T)
        back = chunks.dot([grad], chunk.matrix(mixes, mix_rests), chunk.scaled(back, WRITE))
        state = chunks.dot(halves(chunk.scaled(grad, READ_Q), q.dtype, precise), [q[tokens, g, :].pad(0)], state)
        if solves is not None:
            back = chunks.dot(halves(back, q.dtype, precise), chunk.matrix(solves, solve_rests))
            state = chunks.dot(halves(-chunk.scaled(back, READ_K), q.dtype, precise), [keys], state)
        _save(back.T, dv, dv_rests, (tokens, h, v))
    if dinitial is not None:
        dinitial[b, h, :, v] = state.T
