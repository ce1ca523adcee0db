"""The work within a chunk by the delta rule, where each column of k has a gate: Kimi Delta Attention (KDA).

The formulas are those of `scalar_gates`, but the decays cannot be applied after a GEMM. So the sweeps get q and k with
the decays from the chunk's start, `asking` and `reading`, and k with those to its end, `writing`. `levels` makes both
triangles of scores. The factors hold only the scale, beta and the norms.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.linear_attention import chunks, inverses, levels, schedules, vector_gates
from pantile.ops.linear_attention.chunks import ASK, FACTORS, READ_K, READ_Q, WRITE, Sequences, halves
from pantile.ops.linear_attention.gates import Gates

_WELL_CONDITIONED = 3.5
"""Less than in `scalar_gates`, since the keys are rounded with their decays."""

_GIVEN = "Sequences, Inputs, Gates"


@pt.bundle("t g k, t g k, t h")
class Inputs(NamedTuple):
    q: Any
    k: Any
    beta: Any
    scale: float

    @property
    def scales(self) -> tuple[Any, Any]:
        """Its parts in `asking` and in READ_Q. The first saves a rounding, but could make a float16 q subnormal."""
        return (1.0, self.scale) if self.q.dtype is pt.float16 else (self.scale, 1.0)


class _Scores(NamedTuple):
    """Sums over columns: the strictly lower triangles of `q k^T` and `k k^T` with their decays, and the diagonals."""

    mix: pt.Tile
    triangle: pt.Tile
    qq: pt.Tile
    qk: pt.Tile
    kk: pt.Tile

    @staticmethod
    def zeros(size: int) -> _Scores:
        return _Scores(*(pt.zeros(shape, pt.float32) for shape in [(size, size)] * 2 + [size] * 3))

    def add(self, queries: pt.Tile, keys: pt.Tile, pieces: list[pt.Tile], precise: bool) -> _Scores:
        mix, triangle, room = self.mix, self.triangle, levels.room(queries, keys)
        for depth in range(keys.shape[0].bit_length() - 1):
            level = levels.Level.of(pieces, depth, room)
            earlier = [x.T for x in levels.operands(keys * level.earlier, keys.dtype, precise)]
            asking, reading = (levels.operands(x * level.later, keys.dtype, precise) for x in (queries, keys))
            mix += pt.where(level.pairs, chunks.dot(asking, earlier), 0.0)
            triangle += pt.where(level.pairs, chunks.dot(reading, earlier), 0.0)
            if level.is_last:
                break
        qq, qk, kk = (pt.sum(a * b, 1) for a, b in ((queries, queries), (queries, keys), (keys, keys)))
        return _Scores(mix, triangle, self.qq + qq, self.qk + qk, self.kk + kk)

    def scaled(self, given: Inputs, beta: pt.Tile, l2norm: bool) -> tuple[pt.Tile, pt.Tile, dict[int, pt.Tile]]:
        """`mix`, the negated triangle with each token's `beta * |k|^2` on its diagonal, and the factors."""
        (i, j), ones = chunks.grid(beta.shape[0]), pt.full(beta.shape[0], 1.0, pt.float32)
        norm_q, norm_k = (pt.rsqrt(x + chunks.NORM_EPS) if l2norm else ones for x in (self.qq, self.kk))
        rows = {READ_Q: given.scales[1] * norm_q, ASK: given.scale * norm_q, WRITE: beta * norm_k, READ_K: norm_k}
        mix = pt.where(i == j, self.qk[:, None], self.mix) * rows[ASK][:, None] * rows[WRITE][None, :]
        triangle = pt.where(i == j, self.kk[:, None], self.triangle) * -norm_k[:, None] * rows[WRITE][None, :]
        return mix, triangle, rows


@pt.kernel(
    f"{_GIVEN} -> t h k: q, t h k: q, t h k: q, c h m m: q, c h m m: q, c h: int32, {FACTORS}: float32,"
    " c h k: float32, c h: float32",
    schedule=schedules.solve_vector,
)
def solve_vector(
    sequences: Sequences,
    given: Inputs,
    g: Gates,
    asking: pt.Tensor,
    reading: pt.Tensor,
    writing: pt.Tensor,
    mixes: pt.Tensor,
    solves: pt.Tensor,
    ill: pt.Tensor,
    factors: pt.Tensor,
    throughs: pt.Tensor,
    bounds: pt.Tensor,
    *,
    size: int,
    side: int | None,
    group: int,
    l2norm: bool,
    all_ill: bool,
) -> None:
    """Keys move a state from column to column, so `bounds` has the product of each token's slowest decay."""
    (_, tokens, slot), h = sequences.chunk(size, reverse=True), pt.index("h")
    if tokens.extent > 0:
        (i, j), scores, dtype = chunks.grid(size), _Scores.zeros(size), given.q.dtype
        slowest = pt.full(size, chunks.TOTAL_DECAY, pt.float32)
        for columns in pt.steps("k", size=side):
            queries, keys = (x[tokens, h // group, columns].pad(0) for x in (given.q, given.k))
            gates = g.of_chunk(tokens, h, columns)
            pieces = vector_gates.cut(gates, dtype)
            throughs[slot, h, columns] = chunks.decay(pt.sum(gates, 0))
            slowest = pt.maximum(
                slowest, pt.max(pt.where(columns.pad().index < pt.size("k"), gates, slowest[:, None]), 1)
            )
            into = vector_gates.decay(j <= i, pieces)
            asking[tokens, h, columns], reading[tokens, h, columns] = queries * into * given.scales[0], keys * into
            writing[tokens, h, columns] = keys * vector_gates.decay(j > i, pieces)
            scores = scores.add(queries, keys, pieces, False)
        (mix, triangle, rows), own = (
            scores.scaled(given, given.beta[tokens, h].pad(0), l2norm),
            pt.span("m", size=size),
        )
        for row, value in rows.items():
            factors[slot, h, row, own] = value
        bounds[slot, h], ill[slot, h] = (
            chunks.decay(pt.sum(slowest)),
            inverses.condition(triangle, -1.0 if all_ill else _WELL_CONDITIONED),
        )
        mixes[slot, h, own, own], solves[slot, h, own, own] = mix, inverses.inverse(triangle, dtype)


@pt.kernel(
    f"{_GIVEN}, c h, p -> t h k: q?, t h k: q, t h k: q, c h m m: q, c h m m: q, c h m m: q, c h m m: q, b h: int32",
    schedule=schedules.solve_vector_precisely,
)
def solve_vector_precisely(
    sequences: Sequences,
    given: Inputs,
    g: Gates,
    ill: pt.Tensor,
    splits: pt.Tensor,
    asking_rests: pt.Tensor | None,
    reading_rests: pt.Tensor,
    writing_rests: pt.Tensor,
    mixes: pt.Tensor,
    mix_rests: pt.Tensor,
    solves: pt.Tensor,
    solve_rests: pt.Tensor,
    any_ill: pt.Tensor,
    *,
    size: int,
    side: int | None,
    group: int,
    l2norm: bool,
) -> None:
    """Takes the ill-conditioned chunks again, in halves."""

    def solve(tokens: pt.Span, slot: pt.Tile, h: pt.Tile) -> None:
        (i, j), scores, dtype = chunks.grid(size), _Scores.zeros(size), given.q.dtype
        for columns in pt.steps("k", size=side):
            queries, keys = (x[tokens, h // group, columns].pad(0) for x in (given.q, given.k))
            pieces = vector_gates.cut(g.of_chunk(tokens, h, columns), dtype)
            into, at = vector_gates.decay(j <= i, pieces), (tokens, h, columns)
            decayed = queries * into * given.scales[0], keys * into, keys * vector_gates.decay(j > i, pieces)
            chunks.store([halves(x, dtype)[1] for x in decayed], (asking_rests, reading_rests, writing_rests), at)
            scores = scores.add(queries, keys, pieces, True)
        mix, triangle, _ = scores.scaled(given, given.beta[tokens, h].pad(0), l2norm)
        own = slot, h, pt.span("m", size=size), pt.span("m", size=size)
        chunks.store(halves(mix, dtype), (mixes, mix_rests), own)
        chunks.store(inverses.precise_inverse(triangle, dtype), (solves, solve_rests), own)

    inverses.for_ill_chunks(solve, sequences, ill, any_ill, pt.index("b h p"), size, 1)
