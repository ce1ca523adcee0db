"""The host code of linear attention: what both passes share, and the forward pass."""

from __future__ import annotations

from functools import partial
from typing import Any

import pantile as pt
from pantile.ops import _fitting
from pantile.ops._rows import cdiv, with_aligned_rows
from pantile.ops.linear_attention import scalar_gates, segments, sizes, stepping, sweeps, vector_gates
from pantile.ops.linear_attention.arguments import Tensors
from pantile.ops.linear_attention.chunks import Sequences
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
        self.by_columns = self.g is not None and self.g.ndim == 3
        self.is_stepped = self.beta is not None and given.q.dtype is pt.float32
        chunk = sizes.chunk_size(host.target(), self.q.dtype, keys)
        self.size = sizes.STEPPED_CHUNK if self.is_stepped else chunk
        self.segments = 1
        self.transitions: Array | None = None
        # The kernels pad their tiles, so the interpreter's must not dwarf the tensors.
        self.tiles = {"size": self.size, "side": None if host.target() else sizes.INTERPRETED_SIDE}
        if given.cu_seqlens is None:
            self.sequences = Sequences(None, host.empty((), pt.int32).expand(batch, length))
            self.slots = batch * cdiv(length, self.size)
        else:
            self.sequences = Sequences(given.cu_seqlens, None)
            self.slots = length // self.size + given.state_shape[0]

    @property
    def is_short(self) -> bool:
        return self.q.shape[0] <= sizes.RECURRENT * self.given.state_shape[0] or 0 in self.given.state_shape

    def for_tokens(self, like: Array, heads: int | None = None, operator: str | None = None) -> Array:
        """A result like a `[B * T, H, D]` input. Tokens that no sequence has get 0.

        With an operator's name, it also checks `cu_seqlens`.
        """
        x = host.empty((like.shape[0], heads or like.shape[1], like.shape[2]), like.dtype)
        if self.given.cu_seqlens is not None:
            segments.zero_unused(self.given.cu_seqlens, x.flatten(1), operator=operator)
        return x

    def for_chunks(self, *shape: int, dtype: pt.DType | None = None) -> Array:
        return host.empty((self.slots, self.heads, *shape), dtype or self.q.dtype)

    def prepare(self, backward: bool = False) -> Prepared:
        """Does the work that needs no state."""
        if self.l2norm and self.q.dtype is pt.float16:  # an operand that held a norm could leave its range
            self.q, self.k, self.l2norm = scalar_gates.normalised(self.q), scalar_gates.normalised(self.k), False
        self.q, self.k, self.v = map(with_aligned_rows, (self.q, self.k, self.v))
        tokens, count = self.q.shape[0], self.given.state_shape[0]
        wanted = sizes.segments(host.target(), self.given.state_shape, tokens // self.size)
        if wanted > 1 and self._can_chain():
            self.segments = wanted
            cuts = host.empty((count * self.segments + 1,), pt.int32)
            self.sequences = Sequences(segments.cut(self.sequences, tokens, self.segments, self.size, out=cuts), None)
            self.slots = tokens // self.size + count * self.segments
        matrices = partial(self.for_chunks, self.size, self.size)
        if self.by_columns:
            mixes, q, k = matrices(), host.empty(self.q.shape, self.q.dtype), host.empty(self.q.shape, self.q.dtype)
            throughs, self.g = self.for_chunks(self.q.shape[-1], dtype=pt.float32), with_aligned_rows(self.g)
            # Its levels have been rounded once already.
            rests = matrices() if backward and q.dtype is not pt.float32 else None
            # In float16, a small q times the scale would be subnormal.
            scales = self.for_chunks(5, self.size, dtype=pt.float32) if q.dtype is pt.float16 else None
            gated = self.sequences, self.q, self.k, self.g, self.scale
            vector_gates.mix_vector(*gated, out=(mixes, rests, q, k, scales, throughs), **self.tiles)
            return Prepared(q, k, mixes, mix_rests=rests, factors=scales, vectors=throughs)
        factors, throughs = self.for_chunks(5, self.size, dtype=pt.float32), self.for_chunks(dtype=pt.float32)
        mixes, solves, ill = matrices(), self.beta and matrices(), self.beta and self.for_chunks(dtype=pt.int32)
        inputs, how = self.scalar_inputs(), {"size": self.size, "l2norm": self.l2norm}
        scalar_gates.mix_scalar(*inputs, self.scale, out=(mixes, solves, ill, factors, throughs), **how)
        if ill is None:
            return Prepared(self.q, self.k, mixes, factors=factors, scalars=throughs)
        made = mixes, solves, matrices(), matrices()
        any_ill = host.empty((count * self.segments, self.heads), pt.int32)
        splits = host.empty((), pt.int32).expand(sizes.splits(host.target(), any_ill.size))
        scalar_gates.mix_precisely(*inputs, ill, splits, self.scale, out=(*made, any_ill), **how)
        return Prepared(self.q, self.k, *made, ill, factors, throughs, None, any_ill)

    def _can_chain(self) -> bool:
        """Whether a transition fits in shared memory."""
        _, heads, keys, values = self.given.state_shape

        def launch(_: None) -> None:
            transitions, own = (host.empty((1, 2, heads, keys, width), pt.float32) for width in (keys, values))
            segments.chain(transitions, own, None, back=False)

        return _fitting.first_fitting_launch([None], launch, (segments.chain, keys, values))[1] > 0

    def sweep(self, prepared: Prepared, x: Array, first: Any, last: Any, *out: Any, back: bool = False) -> None:
        """From the state `first` to `last`, through values or the output's gradient. `out` has the other results."""
        if self.segments > 1:
            count, heads, keys, values = self.given.state_shape
            own, firsts = (host.empty((count * self.segments, heads, keys, values), pt.float32) for _ in range(2))
            self._sweep_each(prepared, x, None, back, None, own)
            if self.transitions is None:
                self.transitions = host.empty((count * self.segments, heads, keys, keys), pt.float32)
                self._sweep_each(prepared, None, None, False, None, self.transitions)
            steps = self.transitions.mT if back else self.transitions, own, firsts
            ordered = [each.reshape(count, self.segments, *each.shape[1:]) for each in steps]
            segments.chain(*ordered[:2], first, out=(ordered[2], last), back=back)
            first, last = firsts, None
        self._sweep_each(prepared, x, first, back, out[0], last, *out[1:])

    def _sweep_each(self, prepared: Prepared, x: Array | None, first: Any, back: bool, *out: Any) -> None:
        """Results that `out` does not reach are not made. A kernel's last is what rounding took from e or dv."""
        kernel, count = (sweeps.sweep_back, 5) if back else (sweeps.sweep, 6)
        for precise in prepared.variants:
            fast = prepared.ill is not None and not precise
            given = prepared._replace(mix_rests=None, solve_rests=None) if fast else prepared
            made = (*out[: count - fast], *[None] * count)[:count]
            kernel(self.sequences, given, x, first, out=made, precise=precise, **self.tiles)

    def recur(self, *out: Array | None) -> None:
        g = self.g if self.by_columns else self.g and self.g[..., None].expand(*self.v.shape[:2], self.q.shape[2])
        inputs = self.sequences, self.q, self.k, self.v, g, self.beta, self.given.initial_state
        stepping.recur(*inputs, self.scale, out=out, l2norm=self.l2norm)

    def scalar_inputs(self) -> tuple[Sequences, scalar_gates.Inputs]:
        return self.sequences, scalar_gates.Inputs(self.q, self.k, self.g, self.beta)


def forward(name: str, *arrays: Array | None, save: bool, output_final_state: bool, **how: Any) -> Any:
    given = Tensors(*arrays)
    problem = Problem(given, **how)
    o = problem.for_tokens(problem.v, operator=name)
    final = host.empty(given.state_shape, pt.float32) if output_final_state else None
    if problem.is_short or problem.is_stepped:
        problem.recur(o, final, None)
    else:
        problem.sweep(problem.prepare(), problem.v, given.initial_state, final, o)
    return [o.reshape(given.v.shape), final], arrays
