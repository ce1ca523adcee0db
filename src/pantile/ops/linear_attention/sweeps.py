"""The kernels that carry a state along a sequence, and never let it leave the chip. `scalar_gates` has the formulas.

A program holds some columns of a state, transposed. Everything that depends on it is then a GEMM's left operand,
which stays in registers, and each right operand is read where it was loaded.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.attention.walk import key_head
from pantile.ops.linear_attention import chunks, schedules
from pantile.ops.linear_attention.chunks import READ_K, READ_Q, WRITE, Sequences, halves

_GIVEN = "Sequences, Prepared, t h v?, b h k v?"
_MADE = "t h v: q?, b h k v: float32?, c h v k: q?, c h v k: q?, t h v: q?"


@pt.bundle("t g k, t g k, c h m m, c h m m?, c h m m?, c h m m?, c h?, c h 5 m?, c h?, c h k?, b h?")
class Prepared(NamedTuple):
    """All that depends on no state. `scalars` or `vectors` has the decay through each chunk."""

    q: Any
    k: Any
    mixes: Any
    solves: Any = None
    mix_rests: Any = None
    solve_rests: Any = None
    ill: Any = None
    factors: Any = None
    scalars: Any = None
    vectors: Any = None
    any_ill: Any = None

    @property
    def variants(self) -> tuple[bool, ...]:
        """The values of `precise` to launch with. Each variant passes over the other's work."""
        return (False,) if self.ill is None else (False, True)


class _Chunk(NamedTuple):
    """Reads what was prepared for a chunk."""

    given: Prepared
    slot: pt.Tile
    h: pt.Tile
    size: int

    def matrix(self, rounded: pt.Tensor, rests: pt.Tensor | None) -> list[pt.Tile]:
        """In halves, if there are rests. A well-conditioned chunk wrote none, and reads zeros from outside."""
        own, ill = pt.span("m", size=self.size).pad(), self.given.ill
        if rests is None:
            return [rounded[self.slot, self.h, own, own]]
        slot = self.slot if ill is None else pt.where(ill[self.slot, self.h] != 0, self.slot, -1)
        return [rounded[self.slot, self.h, own, own], rests[slot, self.h, own, own]]

    def mix(self) -> list[pt.Tile]:
        return self.matrix(self.given.mixes, self.given.mix_rests)

    def solve(self) -> list[pt.Tile]:
        return self.matrix(self.given.solves, self.given.solve_rests)

    def scaled(self, x: pt.Tile, row: int) -> pt.Tile:
        own, factors = pt.span("m", size=self.size).pad(), self.given.factors
        return x if factors is None else x * factors[self.slot, self.h, row, own][None, :]

    def through(self) -> Any:
        scalars, vectors = self.given.scalars, self.given.vectors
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
    sequences: Sequences,
    given: Prepared,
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

    With no values it starts from the identity, and so ends with what the sequence does to any state. The GEMMs whose
    results a call does not store are dropped as dead code.
    """
    (b, h), v, dtype = pt.index("b h"), pt.tile("v", size=side), given.q.dtype
    (whole, first), g = sequences.whole(b, size), key_head(h)
    if given.any_ill is not None and (given.any_ill[b, h] != 0) != precise:
        return
    delta_rule = given.solves is not None
    decays_early = given.factors is None  # no dot will have been waited for, and scaling beside one makes ptxas wait
    state = _start(initial, b, h, v)
    if values is None:
        state = pt.where(v.pad().index[:, None] == pt.arange(state.shape[1])[None, :], 1.0, state)
    for tokens in pt.steps(whole, size=size):
        chunk = _Chunk(given, first + (tokens.start - whole.start) // size, h, size)
        keys = given.k[tokens, g, :].pad(0)
        e = pt.zeros((v.size, size), dtype) if values is None else values[tokens, h, v].pad(0).T
        through, narrow = chunk.through(), state.astype(dtype)
        _save(state, states, rests, (chunk.slot, h, v, slice(None)))
        state = state * through if decays_early else state
        known, asked = pt.dot(narrow, keys.T), pt.dot(narrow, given.q[tokens, g, :].pad(0).T)
        if delta_rule:
            r = (e - chunk.scaled(known, READ_K)).astype(dtype)  # which only rounds v, so it needs no halves
            e = chunks.dot([r], [x.T for x in chunk.solve()])
        asked, added = chunk.scaled(asked, READ_Q), halves(chunk.scaled(e, WRITE), dtype, precise)
        output = chunks.dot(halves(e, dtype, precise), [x.T for x in chunk.mix()], asked)
        state = state if decays_early else state * through
        if delta_rule or values is not None:
            state = chunks.dot(added, [keys], state)
        _save(output.T, o, None, (tokens, h, v))
        _save(e.T, written, written_rests, (tokens, h, v))
    _save(state.T, final, None, (b, h, slice(None), v))


@pt.kernel(f"{_GIVEN} -> {_MADE}", schedule=schedules.sweep)
def sweep_back(
    sequences: Sequences,
    given: Prepared,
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
    (b, h), v, dtype = pt.index("b h"), pt.tile("v", size=side), given.q.dtype
    (whole, first), g = sequences.whole(b, size), key_head(h)
    if given.any_ill is not None and (given.any_ill[b, h] != 0) != precise:
        return
    state = _start(dfinal, b, h, v)
    for tokens in pt.steps(whole, size=size, reverse=True):
        chunk = _Chunk(given, first + (tokens.start - whole.start) // size, h, size)
        keys, grad = given.k[tokens, g, :].pad(0), do[tokens, h, v].pad(0).T
        through, narrow = chunk.through(), state.astype(dtype)
        _save(state, dstates, rests, (chunk.slot, h, v, slice(None)))
        state = state * through
        back = pt.dot(narrow, keys.T)
        back = chunks.dot([grad], chunk.mix(), chunk.scaled(back, WRITE))
        state = chunks.dot(halves(chunk.scaled(grad, READ_Q), dtype, precise), [given.q[tokens, g, :].pad(0)], state)
        if given.solves is not None:
            back = chunks.dot(halves(back, dtype, precise), chunk.solve())
            state = chunks.dot(halves(-chunk.scaled(back, READ_K), dtype, precise), [keys], state)
        _save(back.T, dv, dv_rests, (tokens, h, v))
    _save(state.T, dinitial, None, (b, h, slice(None), v))
