"""The host code of linear attention: what both passes share, and the forward pass."""

from __future__ import annotations

from functools import partial
from typing import Any

import pantile as pt
from pantile.ops import _fitting
from pantile.ops._rows import with_aligned_rows
from pantile.ops.linear_attention import (
    chunks,
    scalar_gates,
    segments,
    sizes,
    stepping,
    sweeps,
    vector_delta,
    vector_gates,
)
from pantile.ops.linear_attention.arguments import Tensors
from pantile.ops.linear_attention.chunks import Sequences
from pantile.ops.linear_attention.gates import Gates
from pantile.ops.linear_attention.saved import Saved, check_size
from pantile.ops.linear_attention.state_cache import StateCache, copy_states
from pantile.ops.linear_attention.sweeps import Prepared
from pantile.runtime import host
from pantile.runtime.host import Array


def by_tokens(x: Any) -> Any:
    return x and x.flatten(0, 1)


class Problem:
    """One call, in the form that the kernels take."""

    def __init__(self, given: Tensors, scale: float | None, l2norm: bool) -> None:
        (batch, length, self.heads, _), keys = given.v.shape, given.q.shape[-1]
        self.given, self.l2norm, self.scale = given, l2norm, keys**-0.5 if scale is None else scale
        self.q, self.k, self.v, self.g, self.beta = map(by_tokens, (*given[:4], given.beta))
        self.g = self.g or (given.g_gamma and given.g_gamma.expand(batch * length, self.heads))
        self.activation = given.A_log, given.dt_bias
        self.by_columns = self.g is not None and self.g.ndim == 3
        self.is_stepped = self.beta is not None and given.q.dtype is pt.float32
        chunk = sizes.chunk_size(host.target(), self.q.dtype, keys)
        if self.by_columns and self.beta is not None:
            chunk = sizes.vector_delta_chunk_size(host.target(), self.q.dtype, keys)
        self.size = sizes.STEPPED_CHUNK if self.is_stepped else chunk
        # The kernels pad their tiles, so the interpreter's must not dwarf the tensors.
        self.tiles = {"size": self.size, "side": None if host.target() else sizes.INTERPRETED_SIDE}
        if given.cu_seqlens is None:
            self.sequences = Sequences(None, host.empty((), pt.int32).expand(batch, length))
            self.slots = batch * chunks.slot_count(length, self.size)
        else:
            self.sequences = Sequences(given.cu_seqlens, None)
            self.slots = length // self.size + given.state_shape[0]

    @property
    def is_short(self) -> bool:
        return self.q.shape[0] <= sizes.RECURRENT * self.given.state_shape[0] or 0 in self.given.state_shape

    @property
    def group(self) -> Any:
        """The value heads that read each head of q and k."""
        return self.heads // self.q.shape[1]

    @property
    def gates(self) -> Gates:
        """With one for each column of k, perhaps as views."""
        (A_log, dt_bias), g = self.activation, self.g
        if not self.by_columns:
            g, dt_bias = (x and x[..., None].expand(*x.shape, self.q.shape[2]) for x in (g, dt_bias))
        return Gates(g, A_log, dt_bias)

    def for_tokens(
        self, like: Array, heads: int | None = None, operator: str | None = None, dtype: pt.DType | None = None
    ) -> Array:
        """A result like a `[B * T, H, D]` input. Tokens that no sequence has get 0.

        With an operator's name, it also checks `cu_seqlens`.
        """
        x = host.empty((like.shape[0], heads or like.shape[1], like.shape[2]), dtype or like.dtype)
        if self.given.cu_seqlens is not None:
            segments.zero_unused(self.given.cu_seqlens, x.flatten(1), operator=operator)
        return x

    def for_chunks(self, *shape: int, dtype: pt.DType | None = None) -> Array:
        return host.empty((self.slots, self.heads, *shape), dtype or self.q.dtype)

    def prepare(self, saved: Saved, backward: bool = False, all_ill: bool = False) -> Prepared:
        """Does the work that needs no state. The forward pass leaves in `saved` what that has room for.

        With `all_ill`, KDA takes every chunk precisely. Its roundings would show in the gradient of the first state.
        """
        if self.l2norm and self.q.dtype is pt.float16:  # an operand that held a norm could leave its range
            self.q, self.k, self.l2norm = scalar_gates.normalised(self.q), scalar_gates.normalised(self.k), False
        self.q, self.k, self.v = map(with_aligned_rows, (self.q, self.k, self.v))
        matrices = partial(self.for_chunks, self.size, self.size)
        rows = partial(self.for_chunks, chunks.ROWS if backward else chunks.SWEPT_ROWS, self.size, dtype=pt.float32)
        if self.by_columns and self.beta is not None:
            return self._solve_vector(all_ill)
        if self.by_columns:
            mixes, q, k = matrices(), host.empty(self.q.shape, self.q.dtype), host.empty(self.q.shape, self.q.dtype)
            throughs, self.g = self.for_chunks(self.q.shape[-1], dtype=pt.float32), with_aligned_rows(self.g)
            # Its levels have been rounded once already.
            rests = matrices() if backward and q.dtype is not pt.float32 else None
            scales = rows() if q.dtype is pt.float16 else None  # a small q times the scale would be subnormal
            gated = self.sequences, self.q, self.k, self.g, self.scale
            vector_gates.mix_vector(*gated, out=(mixes, rests, q, k, scales, throughs), **self.tiles)
            return Prepared(q, k, mixes, mix_rests=rests, factors=scales, vectors=throughs)
        is_made = backward and saved.solves is not None
        if saved.solves is None:
            delta = self.beta and matrices(), self.beta and self.for_chunks(1, dtype=pt.int32)
            made = Saved(*delta, rows(), self.for_chunks(2, dtype=pt.float32))
        else:
            made = saved.in_slots(self.size, self.slots)
        inputs = self.sequences, scalar_gates.Inputs(self.q, self.k, self.g, self.beta, *self.activation)
        how = {"size": self.size, "group": self.group, "l2norm": self.l2norm}
        if is_made:
            check_size(made.throughs[:, 0, 1], size=self.size)
        else:
            scalar_gates.solve_chunks(*inputs, self.scale, out=tuple(made), **how)
        ill, throughs = made.ill and made.ill[..., 0], made.throughs[..., 0]
        prepared = Prepared(self.q, self.k, solves=made.solves, ill=ill, factors=made.factors, scalars=throughs)
        if ill is None:
            return prepared
        rests, any_ill = matrices(), host.empty((self.given.state_shape[0], self.q.shape[1]), pt.int32)
        scalar_gates.solve_precisely(
            *inputs, ill, self._splits(any_ill), out=(None if is_made else made.solves, rests, any_ill), **how
        )
        return prepared._replace(solve_rests=rests, any_ill=any_ill)

    def _solve_vector(self, all_ill: bool) -> Prepared:
        self.g, any_ill = with_aligned_rows(self.g), host.empty(self.given.state_shape[:2], pt.int32)
        q, reading, k, reading_rests, k_rests = (host.empty(self.g.shape, self.q.dtype) for _ in range(5))
        mixes, mix_rests, solves, solve_rests = (self.for_chunks(self.size, self.size) for _ in range(4))
        factors, throughs, bounds = (
            self.for_chunks(*shape, dtype=pt.float32) for shape in ((chunks.SWEPT_ROWS, self.size), q.shape[2:], ())
        )
        ill, splits = self.for_chunks(dtype=pt.int32), self._splits(any_ill)
        inputs = self.sequences, vector_delta.Inputs(self.q, self.k, self.beta, self.scale), self.gates
        how = {"group": self.group, "l2norm": self.l2norm, **self.tiles}
        rounded = q, reading, k, mixes, solves, ill, factors, throughs, bounds
        vector_delta.solve_vector(*inputs, out=rounded, all_ill=all_ill, **how)
        q_rests = host.empty(q.shape, q.dtype) if all_ill else None
        precise = q_rests, reading_rests, k_rests, mixes, mix_rests, solves, solve_rests, any_ill
        vector_delta.solve_vector_precisely(*inputs, ill, splits, out=precise, **how)
        made = q, k, mixes, solves, mix_rests, solve_rests, ill, factors, None, throughs, any_ill
        return Prepared(*made, reading, q_rests, k_rests, reading_rests, bounds)

    @staticmethod
    def _splits(any_ill: Array) -> Array:
        return host.empty((), pt.int32).expand(sizes.splits(host.target(), any_ill.size))

    def _can_chain(self) -> bool:
        """Whether a transition fits in shared memory."""
        _, heads, keys, values = self.given.state_shape

        def launch(_: None) -> None:
            transitions, firsts = (host.empty((1, 3, heads, width, keys), pt.float32) for width in (keys, values))
            segments.chain(host.empty((1, 3, heads), pt.int32), transitions, firsts)

        return _fitting.first_fitting_launch([None], launch, (segments.chain, keys, values))[1] > 0

    def _firsts(self, prepared: Prepared, x: Array, first: Any, back: bool, closely: bool) -> tuple[Any, ...]:
        """If sequences are cut: the state with which each segment but the first starts, their memories, and doubts."""
        count, heads, keys, values = self.given.state_shape
        wanted = sizes.segments(host.target(), self.q.dtype, self.given.state_shape, self.q.shape[0] // self.size)
        if wanted == 1:
            return None, None, None
        chains = wanted > 2 and self._can_chain()
        each = count, wanted if chains else 2, heads
        memories, firsts = host.empty(each, pt.int32), host.empty((*each, values, keys), pt.float32)
        scalars, doubts = prepared.bounds or prepared.scalars, host.empty((count, heads), pt.int32)
        decays = scalars, None if scalars else prepared.vectors, prepared.ill
        segments.remember(self.sequences, self.k, *decays, out=(memories, doubts), size=self.size, back=back)
        transitions = host.empty((*each, keys, keys), pt.float32) if chains else None
        columns = host.empty((), pt.int32).expand(values + keys * chains)
        for precise, given in prepared.variants:
            inputs = self.sequences, given, x, first, memories, columns
            how = {"back": back, "precise": precise, "closely": closely and precise, **self.tiles}
            sweeps.summarise(*inputs, out=(firsts, transitions), **how)
        if chains:
            segments.chain(memories, transitions, firsts)
        return firsts, memories, doubts

    def sweep(self, prepared: Prepared, x: Array, first: Any, *out: Any, back: bool = False) -> None:
        """From the state `first`, through values or the output's gradient. `out` starts `sweeps.sweep`'s results."""
        closely = not back and out[1] is not None
        firsts, memories, doubts = self._firsts(prepared, x, first, back, closely)
        for precise, given in prepared.variants:
            how = {"back": back, "precise": precise, "closely": closely and precise, **self.tiles}
            inputs, made = (self.sequences, given, x, first), (*out[: 6 if precise else 5], *[None] * 6)[:6]
            sweeps.sweep(*inputs, firsts, memories, doubts, None, out=made, **how)
        if doubts is not None:  # the last variant can take any head
            sweeps.sweep(*inputs, None, None, None, doubts, out=made, **how)

    def recur(self, *out: Array | None) -> None:
        cache = StateCache(self.given.state_cache, self.given.slots)
        inputs = self.sequences, self.q, self.k, self.v, self.gates, self.beta, self.given.initial_state, cache
        stepping.recur(*inputs, self.scale, out=out, l2norm=self.l2norm)


def forward(name: str, *arrays: Array | None, save: bool, output_final_state: bool, **how: Any) -> Any:
    given = Tensors(*arrays)
    problem = Problem(given, **how)
    o = problem.for_tokens(problem.v, operator=name)
    final = host.empty(given.state_shape, pt.float32) if output_final_state else None
    saved = given.saved.allocate(problem.size, given.cu_seqlens) if save else Saved()
    if problem.is_short or problem.is_stepped:
        problem.recur(o, final, None)
        if saved.solves is not None and not given.is_empty:
            problem.prepare(saved)
    else:
        problem.sweep(problem.prepare(saved), problem.v, given.initial_state, o, final)
    return [o.reshape(given.v.shape), final], [*arrays, *saved]


def serve(*arrays: Array | None, save: bool, output_final_state: bool, **how: Any) -> Any:
    """The delta rule on a cache of states. Sweeps use copies, since they may read a first state twice."""
    given = Tensors(*arrays)
    problem = Problem(given, **how)
    o = problem.for_tokens(problem.v, operator="gated_delta_rule")
    if problem.is_short or problem.is_stepped:
        problem.recur(o, None, None)
    else:
        cache = StateCache(given.state_cache, given.slots)
        first, last = (host.empty(given.state_shape, pt.float32) for _ in range(2))
        copy_states(cache, first, into_cache=False)
        problem.sweep(problem.prepare(Saved()), problem.v, first, o, last)
        copy_states(cache, last, into_cache=True)
    return [o.reshape(given.v.shape)], []
