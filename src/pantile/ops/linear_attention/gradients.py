"""The host code of linear attention's backward pass. It keeps only the inputs, and makes the rest again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pantile as pt
from pantile.ops import reductions
from pantile.ops._rows import cdiv, with_aligned_rows
from pantile.ops.linear_attention import scalar_gates, sizes, stepping, vector_gates
from pantile.ops.linear_attention.arguments import Tensors
from pantile.ops.linear_attention.chunks import States
from pantile.ops.linear_attention.launches import Problem, by_tokens
from pantile.runtime import host
from pantile.runtime.host import Array, Specs


def _scalar_gradients(
    problem: Problem, wanted: Tensors, l2norm: bool, splits: int, copies: int, launch: Callable[..., None]
) -> dict[str, Any]:
    """Sums what `launch(dq, dk, dg, dbeta)` leaves for a head: `copies` of the first two, `splits` of the rest."""
    given, heads = problem.given, problem.heads * copies
    make = host.empty if given.cu_seqlens is None else host.zeros
    shape = splits, problem.q.shape[0], problem.heads
    dg, dbeta = (spec and make(shape, pt.float32) for spec in (wanted.g or wanted.g_gamma, wanted.beta))
    found = {"q": problem.for_tokens(problem.q, heads), "k": problem.for_tokens(problem.q, heads)}
    launch(*found.values(), dg, dbeta)
    for name in "qk" if l2norm or heads != given.q.shape[2] else ():
        x = by_tokens(getattr(given, name))
        grouped = found[name].reshape(*x.shape[:2], heads // x.shape[1], x.shape[2])
        found[name] = scalar_gates.key_head_gradient(x, grouped, l2norm=l2norm)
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

    return _scalar_gradients(problem, wanted, problem.l2norm, splits, splits, launch)


def _chunked_gradients(problem: Problem, wanted: Tensors, do: Array, dfinal: Any, dv: Array, dinitial: Any) -> Any:
    given, l2norm, prepared = problem.given, problem.l2norm, problem.prepare(backward=True)
    do = with_aligned_rows(do)
    states, dstates = (problem.for_chunks(*given.state_shape[:1:-1]) for _ in range(2))
    # A state that is given is exact. The gates' gradients would show its rounding, so what that takes is kept too.
    closely = (wanted.g or wanted.g_gamma) and states.dtype is not pt.float32
    rests = [host.empty(states.shape, states.dtype) if x and closely else None for x in (given.initial_state, dfinal)]
    written, written_rests, dv_rests = (problem.beta and host.empty(dv.shape, dv.dtype) for _ in range(3))
    problem.sweep(prepared, problem.v, given.initial_state, None, None, states, rests[0], written, written_rests)
    problem.sweep(prepared, do, dfinal, dinitial, dv, dstates, rests[1], dv_rests, back=True)
    last = States(states, dstates, *rests), problem.scale
    if problem.by_columns:
        found = {name: problem.for_tokens(getattr(problem, name)) for name in "qkg"}
        inputs = problem.sequences, problem.q, problem.k, problem.g, prepared.vectors, problem.v, do
        vector_gates.vector_gradients(*inputs, *last, out=tuple(found.values()), **problem.tiles)
        return found
    width = sizes.gradient_width(host.target(), given.q.dtype, given.q.shape[-1])

    def launch(*out: Any) -> None:
        first = *problem.scalar_inputs(), prepared.factors if problem.l2norm else None, prepared.ill
        for precise in prepared.variants:
            tokens = written or problem.v, do, written and dv, *((written_rests, dv_rests) if precise else (None, None))
            scalar_gates.scalar_gradients(
                *first, *tokens, *last, out=out, **problem.tiles, width=width, precise=precise
            )

    return _scalar_gradients(problem, wanted, l2norm, cdiv(given.q.shape[-1], width), 1, launch)


def backward(
    grads: Sequence[Any], residuals: Sequence[Any], specs: Specs, *, output_final_state: bool, **how: Any
) -> Any:
    given, wanted, (do, dfinal) = Tensors(*residuals), Tensors(*specs), grads
    if given.v.size == 0 or 0 in given.state_shape:
        return [dfinal if name == "initial_state" else None for name in Tensors._fields]
    problem = Problem(given, **how)
    do = by_tokens(do or host.zeros(given.v.shape, given.v.dtype))
    dv, dinitial = problem.for_tokens(problem.v), wanted.initial_state and host.empty(given.state_shape, pt.float32)
    gradients = _stepped_gradients if problem.is_stepped else _chunked_gradients
    found = gradients(problem, wanted, do, dfinal, dv, dinitial) | {"v": dv, "initial_state": dinitial}
    return [spec and found[name].reshape(spec.shape) for name, spec in wanted._asdict().items()]
