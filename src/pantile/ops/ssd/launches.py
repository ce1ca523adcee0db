"""The host code of `ssd`. The backward pass saves only the inputs, and makes the states again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile.ops._rows import cdiv, with_padded_rows
from pantile.ops.linear_attention import chunks, sizes
from pantile.ops.linear_attention.chunks import Sequences, States
from pantile.ops.linear_attention.segments import zero_unused
from pantile.ops.reductions import sum_into
from pantile.ops.ssd import gradients, schedules, steps, sweeps
from pantile.ops.ssd.arguments import Tensors
from pantile.ops.ssd.steps import Steps
from pantile.ops.ssd.sweeps import Ends, Summaries, Tokens
from pantile.runtime import host
from pantile.runtime.array import padded
from pantile.runtime.host import Array, Specs


class _Problem:
    """One call, in the form that the kernels take."""

    def __init__(self, given: Tensors, dt_softplus: bool, dt_min: float | None, dt_max: float | None) -> None:
        batch, length, self.heads, _ = given.x.shape
        self.given, self.softplus = given, dt_softplus
        limits = -math.inf if dt_min is None else dt_min, math.inf if dt_max is None else dt_max
        ids = given.seq_idx and given.seq_idx.flatten()
        self.steps = Steps(given.dt.flatten(0, 1), given.A, given.dt_bias, ids, *limits)
        self.tokens = Tokens(given.x.flatten(0, 1), given.B.flatten(0, 1), given.C.flatten(0, 1), given.D)
        self.size = sizes.chunk_size(host.target(), given.x.dtype, given.B.shape[3])
        # The kernels pad their tiles, so the interpreter's must not dwarf the tensors.
        self.side = None if host.target() else sizes.INTERPRETED_SIDE
        if given.cu_seqlens is None:
            self.sequences = Sequences(None, host.empty((), pt.int32).expand(batch, length))
            self.slots = batch * chunks.slot_count(length, self.size)
        else:
            self.sequences = Sequences(given.cu_seqlens, None)
            self.slots = length // self.size + given.state_shape[0]

    def cleared(self, x: Array, operator: str | None = None) -> Array:
        """Gives 0 to the tokens of a result that no sequence has. With the operator's name, it checks `cu_seqlens`."""
        if self.given.cu_seqlens is not None:
            zero_unused(self.given.cu_seqlens, x.flatten(1), operator=operator)
        return x

    def prepare(self) -> Array:
        """For the kernels that work on chunks."""
        x, B, C = map(with_padded_rows, self.tokens[:3])
        self.tokens = Tokens(x, B, C, self.tokens.D)
        factors = host.empty((self.slots, self.heads, steps.FACTORS, self.size), pt.float32)
        steps.make_factors(self.sequences, self.steps, out=factors, size=self.size, softplus=self.softplus)
        return factors

    def sweep(
        self, tokens: Tokens, factors: Array, ends: Ends, *out: Array | None, back: bool = False, parts: int = 1
    ) -> None:
        count, heads, keys, columns = shape = self.given.state_shape
        inputs = self.sequences, tokens, factors, ends
        how = {"size": self.size, "side": self.side, "back": back, "parts": parts}
        segments, summaries = schedules.segments(host.target(), shape, tokens.x.shape[0] // self.size), None
        if segments > 1:
            each = count, segments, heads
            summaries = Summaries(host.empty((*each, columns, keys), pt.float32), host.empty(each, pt.float32))
            sweeps.summarise(*inputs, out=summaries, **how)
        sweeps.sweep(*inputs, summaries, out=out, **how)

    def run(self, ends: Ends, final: Array | None) -> Array:
        x, count = self.tokens.x, self.given.state_shape[0]
        y = self.cleared(host.empty(x.shape, x.dtype), "ssd")
        if self.given.is_empty or x.shape[0] <= sizes.RECURRENT * count:
            inputs = self.sequences, self.tokens, self.steps, ends
            sweeps.recur(*inputs, out=(y, final), side=self.side, softplus=self.softplus)
        else:
            factors = self.prepare()
            self.sweep(self.tokens, factors, ends, y, final, None, None)
        return y.reshape(self.given.x.shape)

    def room_for_states(self, wanted: Tensors, dfinal: Array | None) -> States:
        """A state that is given is exact. The gates' gradients would show its rounding, so that is kept too."""
        (_, heads, keys, columns), dtype = self.given.state_shape, self.tokens.x.dtype
        gates = wanted.dt or wanted.A or wanted.dt_bias
        any_at_all, closely = gates or wanted.B or wanted.C or wanted.D, gates and dtype is not pt.float32
        needed = any_at_all, any_at_all, closely and self.given.state, closely and dfinal
        return States(*(padded((self.slots, heads, columns, keys), dtype) if x else None for x in needed))

    def gradients_of_chunks(self, factors: Array, dy: Array, saved: States) -> tuple[Array, ...]:
        """Those of B and C, and what `step_gradients` reads."""
        x, B, _, _ = self.tokens
        width = sizes.gradient_width(host.target(), x.dtype, B.shape[2])
        tiles = cdiv(B.shape[2], width)
        programs = cdiv(x.shape[0], self.size) * B.shape[1] * tiles
        shares = schedules.shares(host.target(), programs, self.heads // B.shape[1])
        both = host.empty((shares, 2, *B.shape), pt.float32 if shares > 1 else B.dtype)
        each = tiles, self.slots, self.heads
        left = host.empty((*each, steps.TERMS, self.size), pt.float32), host.empty(each, pt.float32)
        how = {"size": self.size, "side": self.side, "width": width}
        gradients.chunk_gradients(
            self.sequences, self.tokens, factors, dy, saved, out=(both[:, 0], both[:, 1], *left), **how
        )
        both = sum_into(both, 0, host.empty(both.shape[1:], B.dtype)) if shares > 1 else both[0]
        return self.cleared(both[0]), self.cleared(both[1]), *left

    def gradients_of_steps(self, *inputs: Array) -> tuple[Array, Array]:
        """dt's, and the chunks' partial sums for A, D and the bias."""
        dt = self.steps.dt
        is_dense = self.given.cu_seqlens is None and self.size == chunks.LONGEST  # then every slot has a chunk
        partials = (host.empty if is_dense else host.zeros)((self.slots, 3, self.heads), pt.float32)
        out = self.cleared(host.empty(dt.shape, dt.dtype)), partials
        steps.step_gradients(self.sequences, self.steps, *inputs, out=out, size=self.size, softplus=self.softplus)
        return out


def forward(*arrays: Array | None, save: bool, output_final_state: bool, **how: Any) -> Any:
    given = Tensors(*arrays)
    final = host.empty(given.state_shape, pt.float32) if output_final_state else None
    return [_Problem(given, **how).run(Ends(given.state), final), final], arrays


def forward_in_place(*arrays: Array | None, save: bool, **how: Any) -> Any:
    given = Tensors(*arrays[:-1])
    return [_Problem(given, **how).run(Ends(None, given.state, arrays[-1]), None)], []


def backward(
    grads: Sequence[Any], residuals: Sequence[Any], specs: Specs, *, output_final_state: bool, **how: Any
) -> Any:
    given, wanted, (dy, dfinal) = Tensors(*residuals), Tensors(*specs), grads
    if given.is_empty:
        return [dfinal if name == "state" else None for name in Tensors._fields]
    problem = _Problem(given, **how)
    factors, x = problem.prepare(), problem.tokens.x
    dy = with_padded_rows(dy.flatten(0, 1) if dy else host.zeros(x.shape, x.dtype))
    dx = wanted.x and problem.cleared(host.empty(x.shape, x.dtype))
    found = {"x": dx, "state": wanted.state and host.empty(given.state_shape, pt.float32)}
    saved = problem.room_for_states(wanted, dfinal)
    gradient = problem.tokens._replace(x=dy), factors, Ends(dfinal)
    # Where dy times C is exact, as under a sum, plain PyTorch gives a float32 state's gradient all its 24 bits.
    parts = 3 if wanted.state and wanted.state.dtype is pt.float32 and x.dtype is not pt.float32 else 1
    problem.sweep(*gradient, *found.values(), saved.dstates, saved.dstate_rests, back=True, parts=parts)
    if saved.states is not None:
        problem.sweep(problem.tokens, factors, Ends(given.state), None, None, saved.states, saved.state_rests)
        found["B"], found["C"], *left = problem.gradients_of_chunks(factors, dy, saved)
        found["dt"], partials = problem.gradients_of_steps(*left)
        if wanted.A or wanted.D or wanted.dt_bias:
            sums = sum_into(partials, 0, host.empty((3, problem.heads), pt.float32))
            found |= {name: sums[row] for row, name in enumerate(("A", "D", "dt_bias"))}
    return [spec and found[name].reshape(spec.shape) for name, spec in wanted._asdict().items()]
