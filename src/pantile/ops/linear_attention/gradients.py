"""The host code of linear attention's backward pass. It makes the states again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pantile as pt
from pantile.ops import reductions
from pantile.ops._rows import cdiv, with_aligned_rows
from pantile.ops.linear_attention import scalar_gradients, sizes, stepping, vector_gates
from pantile.ops.linear_attention.arguments import Tensors
from pantile.ops.linear_attention.chunks import States
from pantile.ops.linear_attention.launches import Problem, by_tokens
from pantile.ops.linear_attention.saved import Saved
from pantile.runtime import host
from pantile.runtime.host import Array, Specs


def _scalar_gradients(
    problem: Problem, wanted: Tensors, splits: int, heads: int, launch: Callable[..., None], **norm: bool
) -> dict[str, Any]:
    """Sums what `launch(dq, dk, dg, dbeta)` leaves: `heads` of the first two, and `splits` of the rest for a head."""
    given = problem.given
    make = host.empty if given.cu_seqlens is None else host.zeros
    shape = splits, problem.q.shape[0], problem.heads
    dg, dbeta = (spec and make(shape, pt.float32) for spec in (wanted.g or wanted.g_gamma, wanted.beta))
    found = {"q": problem.for_tokens(problem.q, heads), "k": problem.for_tokens(problem.q, heads)}
    launch(*found.values(), dg, dbeta)
    for name in "qk" if norm["across"] or heads != given.q.shape[2] else ():
        x = by_tokens(getattr(given, name))
        grouped = found[name].reshape(*x.shape[:2], heads // x.shape[1], x.shape[2])
        found[name] = scalar_gradients.key_head_gradient(x, grouped, **norm)
    for name, partials in {"g": dg, "g_gamma": dg, "beta": dbeta}.items():
        if partials is not None and (spec := getattr(wanted, name)):
            found[name] = reductions.sum_to(partials.reshape(splits, *given.v.shape[:3]), spec)
    return found


def _stepped_gradients(problem: Problem, wanted: Tensors, do: Array, dfinal: Any, *out: Any) -> dict[str, Any]:
    """`out` has the gradients of v and of the initial state."""
    keys, values = problem.given.state_shape[2:]
    states, width = problem.for_chunks(keys, values), sizes.stepped_width(host.target(), keys)
    problem.recur(None, None, states)
    inputs = problem.sequences, problem.q, problem.k, problem.v, problem.g, problem.beta, do, states, dfinal
    splits = cdiv(values, width)

    def launch(dq: Array, dk: Array, *gates: Any) -> None:
        made = *(x.reshape(*do.shape[:2], splits, keys) for x in (dq, dk)), *gates, *out
        stepping.recur_back(*inputs, problem.scale, out=made, width=width, l2norm=problem.l2norm)

    heads, l2norm = problem.heads * splits, problem.l2norm
    return _scalar_gradients(problem, wanted, splits, heads, launch, across=l2norm, gain=l2norm)


def _chunked_gradients(
    problem: Problem, wanted: Tensors, do: Array, dfinal: Any, dv: Array, dinitial: Any, *, saved: Saved
) -> Any:
    given, l2norm, prepared = problem.given, problem.l2norm, problem.prepare(saved, backward=True)
    do = with_aligned_rows(do)
    states, dstates = (problem.for_chunks(*given.state_shape[:1:-1]) for _ in range(2))
    # A state that is given is exact. The gates' gradients would show its rounding, so what that takes is kept too.
    closely = (wanted.g or wanted.g_gamma) and states.dtype is not pt.float32
    rests = [host.empty(states.shape, states.dtype) if x and closely else None for x in (given.initial_state, dfinal)]
    written, written_rests, dv_rests = (problem.beta and host.empty(dv.shape, dv.dtype) for _ in range(3))
    problem.sweep(prepared, problem.v, given.initial_state, None, None, states, rests[0], written, written_rests)
    problem.sweep(prepared, do, dfinal, None, dinitial, dstates, rests[1], dv, dv_rests, back=True)
    kept = States(states, dstates, *rests)
    if problem.by_columns:
        found = {name: problem.for_tokens(getattr(problem, name)) for name in "qkg"}
        inputs = problem.sequences, problem.q, problem.k, problem.g, prepared.vectors, problem.v, do
        vector_gates.vector_gradients(*inputs, kept, problem.scale, out=tuple(found.values()), **problem.tiles)
        return found
    width = sizes.gradient_width(host.target(), given.q.dtype, given.q.shape[-1])
    splits, together = cdiv(given.q.shape[-1], width), sizes.together(problem.group)
    how = {"width": width, "splits": splits, "group": problem.group, "together": together, **problem.tiles}
    is_fused = problem.l2norm and splits == 1

    def launch(*out: Any) -> None:
        for precise, read in prepared.variants:
            left = written or problem.v, do, written and dv, *((written_rests, dv_rests) if precise else ())
            inputs = problem.sequences, read, scalar_gradients.Tokens(*left)
            scalar_gradients.scalar_gradients(*inputs, kept, out=out, across=is_fused, precise=precise, **how)

    gain = l2norm and not problem.l2norm  # the kernels were given q and k already normalised
    across = l2norm and not is_fused
    return _scalar_gradients(problem, wanted, splits, problem.heads // together, launch, across=across, gain=gain)


def backward(
    grads: Sequence[Any], residuals: Sequence[Any], specs: Specs, *, output_final_state: bool, **how: Any
) -> Any:
    given, saved = Tensors(*residuals[: len(specs)]), Saved(*residuals[len(specs) :])
    wanted, (do, dfinal) = Tensors(*specs), grads
    if given.is_empty:
        return [dfinal if name == "initial_state" else None for name in Tensors._fields]
    problem = Problem(given, **how)
    do = by_tokens(do or host.zeros(given.v.shape, given.v.dtype))
    dv, dinitial = problem.for_tokens(problem.v), wanted.initial_state and host.empty(given.state_shape, pt.float32)
    gradients = _stepped_gradients if problem.is_stepped else partial(_chunked_gradients, saved=saved)
    found = gradients(problem, wanted, do, dfinal, dv, dinitial) | {"v": dv, "initial_state": dinitial}
    return [spec and found[name].reshape(spec.shape) for name, spec in wanted._asdict().items()]
