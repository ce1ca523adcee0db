"""The kernels that carry a state along a sequence, and never let it leave the chip. `scalar_gates` has the formulas.

A program holds some columns of a state, transposed. Everything that depends on it is then a GEMM's left operand,
which stays in registers, and each right operand is read where it was loaded. `segments` says how a sequence is shared.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.attention.walk import key_head
from pantile.ops.linear_attention import chunks, schedules, segments
from pantile.ops.linear_attention.chunks import ASK, FACTORS, GIVE, HIGH, READ_K, READ_Q, WRITE, Sequences, halves

_GIVEN = "Sequences, Prepared, t h v, b h k v?"
_MADE = "t h v: q?, b h k v: float32?, c h v k: q?, c h v k: q?, t h v: q?"


@pt.bundle(
    f"t g k, t g k, c h m m?, c h m m?, c h m m?, c h m m?, c h?, {FACTORS}?, c h?, c h k?, b g?,"
    " t g k?, t g k?, t g k?, t g k?, c h?"
)
class Prepared(NamedTuple):
    """All that depends on no state. `scalars` or `vectors` has the decay through each chunk.

    With a gate for each column there are `mixes`, and q and k hold their decays. The delta rule then has k a second
    time as `reading`, and in `bounds` the most that a chunk leaves of a state.
    """

    q: Any
    k: Any
    mixes: Any = None
    solves: Any = None
    mix_rests: Any = None
    solve_rests: Any = None
    ill: Any = None
    factors: Any = None
    scalars: Any = None
    vectors: Any = None
    any_ill: Any = None
    reading: Any = None
    q_rests: Any = None
    k_rests: Any = None
    reading_rests: Any = None
    bounds: Any = None

    @property
    def variants(self) -> list[tuple[bool, Prepared]]:
        """The values of `precise` to launch with, and what each reads. Each variant passes over the other's work."""
        if self.ill is None:
            return [(False, self)]
        return [
            (False, self._replace(**{name: None for name in self._fields if name.endswith("_rests")})),
            (True, self),
        ]

    def is_left(self, b: pt.Tile, h: pt.Tile, precise: bool) -> Any:
        """Whether a head of a sequence is left to the other variant."""
        return self.any_ill is not None and (self.any_ill[b, key_head(h)] != 0) != precise


class _Chunk(NamedTuple):
    """Reads what was prepared for a chunk."""

    given: Prepared
    tokens: pt.Span
    slot: pt.Tile
    h: pt.Tile
    g: pt.Tile
    through: Any
    precise: bool
    closely: bool

    def matrix(self, rounded: pt.Tensor, rests: pt.Tensor | None) -> list[pt.Tile]:
        """In halves, if there are rests. A well-conditioned chunk wrote none, and reads zeros from outside."""
        own, ill = pt.span("m", size=self.tokens.size).pad(), self.given.ill
        if rests is None:
            return [rounded[self.slot, self.h, own, own]]
        slot = self.slot if ill is None else pt.where(ill[self.slot, self.h] != 0, self.slot, -1)
        return [rounded[self.slot, self.h, own, own], rests[slot, self.h, own, own]]

    def mix(self, scores: pt.Tile) -> list[pt.Tile]:
        if self.given.mixes is not None:
            return self.matrix(self.given.mixes, self.given.mix_rests)
        mix = self.scaled(scores * self.factor(ASK)[:, None], GIVE) * chunks.between(self.factor(HIGH))
        return halves(mix, self.given.q.dtype, self.precise)

    def solve(self) -> list[pt.Tile]:
        return self.matrix(self.given.solves, self.given.solve_rests)

    def factor(self, row: int) -> Any:
        return self.given.factors[self.slot, self.h, row, pt.span("m", size=self.tokens.size).pad()]

    def scaled(self, x: pt.Tile, row: int) -> pt.Tile:
        return x if self.given.factors is None else x * self.factor(row)[None, :]

    def rows(self, x: pt.Tensor) -> pt.Tile:
        return x[self.tokens, self.g, :].pad(0)

    def with_rests(self, rows: pt.Tile, rests: pt.Tensor | None) -> list[pt.Tile]:
        """As `matrix`, for q or k with their decays."""
        if rests is None:
            return [rows]
        return [rows, rests[self.tokens, pt.where(self.given.ill[self.slot, self.h] != 0, self.g, -1), :].pad(0)]

    def forward(self, state: pt.Tile, e: pt.Tile) -> tuple[pt.Tile, pt.Tile, pt.Tile]:
        """From a state and the values to the next state, the output and e. Unused GEMMs are dropped as dead code.

        Where the last state is returned, the precise variant reads each state `closely`, in halves.
        """
        given, dtype, precise = self.given, self.given.q.dtype, self.precise
        decays_early = (
            given.factors is None
        )  # no dot will have been waited for, and scaling beside one makes ptxas wait
        queries, keys, narrow = self.rows(given.q), self.rows(given.k), state.astype(dtype)
        state = state * self.through if decays_early else state
        reading = keys if given.reading is None else self.rows(given.reading)
        read = halves(state, dtype) if self.closely else [narrow]  # keys that are alike all write back one error
        scores, known, asked = pt.dot(queries, keys.T), chunks.dot(read, [reading.T]), pt.dot(read[0], queries.T)
        mix = self.mix(scores)
        if given.solves is not None:
            r = (e - self.scaled(known, READ_K)).astype(dtype)  # which only rounds v, so it needs no halves
            e = chunks.dot([r], [x.T for x in self.solve()])
        asked, added = self.scaled(asked, READ_Q), halves(self.scaled(e, WRITE), dtype, precise)
        output = chunks.dot(halves(e, dtype, precise), [x.T for x in mix], asked)
        state = state if decays_early else state * self.through
        return chunks.dot(added, self.with_rests(keys, given.k_rests), state), output, e

    def backward(self, state: pt.Tile, grad: pt.Tile) -> tuple[pt.Tile, pt.Tile, pt.Tile]:
        """From the gradients of the next state and the output to those of the state and v, which is also that of r."""
        given, dtype, precise = self.given, self.given.q.dtype, self.precise
        queries, keys = self.rows(given.q), self.rows(given.k)
        read, state = halves(state, dtype, given.q_rests is not None), state * self.through
        scores, back = pt.dot(queries, keys.T), chunks.dot(read, [keys.T])
        mix = self.mix(scores)
        back = chunks.dot([grad], mix, self.scaled(back, WRITE))
        state = chunks.dot(
            halves(self.scaled(grad, READ_Q), dtype, precise), self.with_rests(queries, given.q_rests), state
        )
        if given.solves is not None:
            back = chunks.dot(halves(back, dtype, precise), self.solve())
            reading = self.with_rests(keys if given.reading is None else self.rows(given.reading), given.reading_rests)
            state = chunks.dot(halves(-self.scaled(back, READ_K), dtype, precise), reading, state)
        return state, back, back


def _save(x: pt.Tile, rounded: pt.Tensor | None, rests: pt.Tensor | None, at: tuple[Any, ...]) -> None:
    if rounded is not None:
        rounded[at] = x
        if rests is not None:
            rests[at] = x - x.astype(rounded.dtype)


def _start(given: pt.Tensor | None, b: pt.Tile, h: pt.Tile, v: pt.Span) -> pt.Tile:
    if given is None:
        return pt.zeros((v.size, pt.span("k").size), pt.float32)
    return given[b, h, :, v].pad(0).T.astype(pt.float32)


def _carry(
    state: pt.Tile,
    given: Prepared,
    x: pt.Tensor,
    part: segments.Part,
    h: pt.Tile,
    v: pt.Span,
    back: bool,
    precise: bool,
    closely: bool,
    made: tuple[pt.Tensor | None, ...] = (None,) * 5,
    memory: Any = None,
) -> tuple[pt.Tile, Any]:
    """Takes a state through a part of a sequence. A scalar decay is loaded a step before it is needed.

    Given the part's `memory`, it also finds each row's largest magnitude in the state that enters those chunks, or all.
    """
    out, states, rests, written, written_rests = made
    scalars, size, step, g = given.scalars, part.size, -1 if back else 1, key_head(h)
    coming = 0.0 if scalars is None else scalars[part.slot + (part.length - 1 if back else 0), h]
    peaks = watched = None
    if memory is not None:
        peaks, memory = pt.zeros(v.size, pt.float32), pt.where(memory > 0, memory, part.length)
        watched = part.slot + (memory - 1 if back else part.length - memory)
    for tokens in pt.steps(part.tokens, size=size, reverse=back):
        slot = part.slot + (tokens.start - part.tokens.start) // size
        if watched is not None and slot == watched:
            peaks = pt.max(pt.abs(state), 1)
        if scalars is None:
            through = given.vectors[slot, h, :].pad(0)[None, :]
        else:
            through, coming = coming, scalars[slot + step, h]
        _save(state, states, rests, (slot, h, v, slice(None)))
        chunk = _Chunk(given, tokens, slot, h, g, through, precise, closely)
        state, output, e = (chunk.backward if back else chunk.forward)(state, x[tokens, h, v.pad()].pad(0).T)
        _save(output.T, out, None, (tokens, h, v))
        _save(e.T, written, written_rests, (tokens, h, v))
    return state, peaks


@pt.kernel(f"{_GIVEN}, b p h v k?, b p h?, b h!?, b h? -> {_MADE}, t h v: q?", schedule=schedules.sweep)
def sweep(
    sequences: Sequences,
    given: Prepared,
    x: pt.Tensor,
    initial: pt.Tensor | None,
    firsts: pt.Tensor | None,
    memories: Any,
    doubts: Any,
    doubted: pt.Tensor | None,
    o: pt.Tensor | None,
    final: pt.Tensor | None,
    states: pt.Tensor | None,
    rests: pt.Tensor | None,
    written: pt.Tensor | None,
    written_rests: pt.Tensor | None,
    *,
    size: int,
    side: int | None,
    back: bool,
    precise: bool,
    closely: bool,
) -> None:
    """Through the values x. For the backward pass it writes each chunk's first state and e, in place of the output.

    Going `back`, x is the output's gradient, a state is that of a chunk's last, and `written` is that of v.
    With `firsts` it takes segments, and marks in `doubts` where one started wrong. With `doubted` it takes only those.
    """
    b = pt.index("b")
    p, count = (0, 1) if firsts is None else (pt.index("p"), pt.size("p"))
    h, v = pt.index("h"), pt.tile("v", size=side)
    if given.is_left(b, h, precise) if doubted is None else doubted[b, h] == 0:
        return
    if firsts is None or p == 0:
        state = _start(initial, b, h, v)
    else:
        state = firsts[b, p, h, v, :].pad(0)
    part = segments.Part.of(sequences, b, size).segment(p, count, back)
    memory: Any = None if firsts is None else memories[b, p, h]
    made = o, states, rests, written, written_rests
    state, peaks = _carry(state, given, x, part, h, v, back, precise, closely, made, memory)
    if firsts is not None and p < count - 1:
        guess = firsts[b, p + 1, h, v, :].pad(0)
        if segments.is_wrong(peaks, state, guess, memory > 0, given.q.dtype):
            pt.atomic_max(doubts, (b, h), 1)
    if p == count - 1:
        _save(state.T, final, None, (b, h, slice(None), v))


@pt.kernel(f"{_GIVEN}, b p h, w -> b p h v k: float32, b p h k k: float32?", schedule=schedules.sweep)
def summarise(
    sequences: Sequences,
    given: Prepared,
    x: pt.Tensor,
    initial: pt.Tensor | None,
    memories: pt.Tensor,
    columns: pt.Tensor,
    firsts: pt.Tensor,
    transitions: pt.Tensor | None,
    *,
    size: int,
    side: int | None,
    back: bool,
    precise: bool,
    closely: bool,
) -> None:
    """Gives each segment what the one before adds to its first state, and that one's transition if it is needed.

    `columns` is never read. Those past the values' own start from the identity and meet only zeros.
    """
    (b, p, h), w, values = pt.index("b p h"), pt.tile("w", size=side), pt.size("v")
    if p == 0 or given.is_left(b, h, precise):
        return
    memory = memories[b, p - 1, h]
    if w.start >= values and (memory > 0 or p == 1):
        return
    state = _start(initial, pt.where((p == 1) & (memory == 0), b, -1), h, w)
    state = pt.where(w.pad().index[:, None] - values == pt.arange(state.shape[1])[None, :], 1.0, state)
    part = segments.Part.of(sequences, b, size).segment(p - 1, pt.size("p"), back)
    state, _ = _carry(
        state, given, x, part.last(pt.where(memory > 0, memory, part.length), back), h, w, back, precise, closely
    )
    firsts[b, p, h, w, :] = state
    if transitions is not None:
        transitions[b, p, h, w - values, :] = state
