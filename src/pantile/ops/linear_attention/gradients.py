"""The host code of linear attention's backward pass. It makes the states again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pantile as pt
from pantile.ops import reductions
from pantile.ops._rows import cdiv, with_aligned_rows
from pantile.ops.linear_attention import gates, scalar_gradients, sizes, stepping, vector_gates
from pantile.ops.linear_attention.arguments import Tensors
from pantile.ops.linear_attention.chunks import States
from pantile.ops.linear_attention.launches import Problem, by_tokens
from pantile.ops.linear_attention.saved import Saved
from pantile.ops.linear_attention.scalar_gradients import Tokens
from pantile.ops.linear_attention.sweeps import Prepared
from pantile.ops.linear_attention.vector_delta_gradients import vector_delta_gradients
from pantile.runtime import host
from pantile.runtime.host import Array, Specs


def _scalar_gradients(
    problem: Problem, wanted: Tensors, splits: int, heads: int, launch: Callable[..., None], **norm: bool
) -> dict[str, Any]:
    """Sums what `launch(dq, dk, dg, dbeta)` leaves: `heads` of the first two, and `splits` of the rest for a head."""
    given = problem.given
    make = host.empty if given.cu_seqlens is None else host.zeros
    shape = splits, problem.q.shape[0], problem.heads
    scalars = None if problem.by_columns else wanted.g or wanted.g_gamma
    dg, dbeta = (spec and make(shape, pt.float32) for spec in (scalars, wanted.beta))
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
    if problem.given.A_log is not None:
        problem.g, problem.activation = gates.activate(problem.g, *problem.activation), (None, None)
    problem.recur(None, None, states)
    g, splits = (None, problem.g) if problem.by_columns else (problem.g, None), cdiv(values, width)
    inputs = problem.sequences, problem.q, problem.k, problem.v, *g, problem.beta, do, states, dfinal
    heads, l2norm, partials = problem.heads * splits, problem.l2norm, (*do.shape[:2], splits, keys)
    dvectors = g[1] and wanted.g and problem.for_tokens(g[1], heads, dtype=pt.float32).reshape(partials)

    def launch(dq: Array, dk: Array, *scalars: Any) -> None:
        made = dq.reshape(partials), dk.reshape(partials), *scalars, *out, dvectors
        stepping.recur_back(*inputs, problem.scale, out=made, width=width, l2norm=l2norm)

    found = _scalar_gradients(problem, wanted, splits, heads, launch, across=l2norm, gain=l2norm)
    if dvectors:
        found["g"] = reductions.sum_to(dvectors, host.TensorSpec((*do.shape[:2], 1, keys), wanted.g.dtype))
    return found


def _vector_delta_gradients(
    problem: Problem, wanted: Tensors, prepared: Prepared, left: Tokens, kept: States, l2norm: bool
) -> dict[str, Any]:
    width = sizes.vector_gradient_width(host.target(), problem.q.dtype)
    dg = problem.for_tokens(problem.g, dtype=wanted.g and wanted.g.dtype)
    inputs = problem.sequences, problem.q, problem.k, problem.gates, prepared.ill, prepared.factors, prepared.vectors
    how = {"width": width, "group": problem.group, "dtype": dg.dtype, **problem.tiles}

    def launch(dq: Array, dk: Array, _: None, dbeta: Any) -> None:
        for precise, tokens in (False, Tokens(*left[:3])), (True, left):
            vector_delta_gradients(*inputs, tokens, kept, out=(dq, dk, dg, dbeta), precise=precise, **how)

    splits, gain = cdiv(problem.q.shape[2], width), l2norm and not problem.l2norm
    return _scalar_gradients(problem, wanted, splits, problem.heads, launch, across=l2norm, gain=gain) | {"g": dg}


def _chunked_gradients(
    problem: Problem, wanted: Tensors, do: Array, dfinal: Any, dv: Array, dinitial: Any, *, saved: Saved
) -> Any:
    given, l2norm, do = problem.given, problem.l2norm, with_aligned_rows(do)
    prepared = problem.prepare(saved, backward=True, all_ill=dinitial is not None)
    states, dstates = (problem.for_chunks(*given.state_shape[:1:-1]) for _ in range(2))
    # A state that is given is exact. The gates' gradients would show its rounding, so what that takes is kept too.
    closely = (wanted.g or wanted.g_gamma) and states.dtype is not pt.float32
    rests = [host.empty(states.shape, states.dtype) if x and closely else None for x in (given.initial_state, dfinal)]
    written, written_rests, dv_rests = (problem.beta and host.empty(dv.shape, dv.dtype) for _ in range(3))
    problem.sweep(prepared, problem.v, given.initial_state, None, None, states, rests[0], written, written_rests)
    problem.sweep(prepared, do, dfinal, None, dinitial, dstates, rests[1], dv, dv_rests, back=True)
    kept = States(states, dstates, *rests)
    if problem.by_columns and problem.beta is not None:
        left = Tokens(written, do, dv, written_rests, dv_rests)
        return _vector_delta_gradients(problem, wanted, prepared, left, kept, l2norm)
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
            inputs = problem.sequences, read, Tokens(*left)
            scalar_gradients.scalar_gradients(*inputs, kept, out=out, across=is_fused, precise=precise, **how)

    gain = l2norm and not problem.l2norm  # the kernels were given q and k already normalised
    across = l2norm and not is_fused
    return _scalar_gradients(problem, wanted, splits, problem.heads // together, launch, across=across, gain=gain)


def _sweep_back_in_float32(given: Tensors, do: Array, dfinal: Any, dinitial: Array, **how: Any) -> None:
    """Where do times q is exact, as under a sum, plain PyTorch gives a float32 state's gradient all its 24 bits."""
    q, k, do = (host.copy(x, dtype=pt.float32) for x in (given.q, given.k, do))
    problem = Problem(given._replace(q=q, k=k), **how)
    problem.sweep(problem.prepare(Saved()), with_aligned_rows(do), dfinal, None, dinitial, back=True)


def backward(
    grads: Sequence[Any], residuals: Sequence[Any], specs: Specs, *, output_final_state: bool, **how: Any
) -> Any:
    given, saved = Tensors(*residuals[: len(specs)]), Saved(*residuals[len(specs) :])
    wanted, (do, dfinal) = Tensors(*specs), grads
    if given.is_empty:
        return [dfinal if name == "initial_state" else None for name in Tensors._fields[: len(specs)]]
    problem = Problem(given, **how)
    do = by_tokens(do or host.zeros(given.v.shape, given.v.dtype))
    dv, dinitial = problem.for_tokens(problem.v), wanted.initial_state and host.empty(given.state_shape, pt.float32)
    gradients = _stepped_gradients if problem.is_stepped else partial(_chunked_gradients, saved=saved)
    activates = given.A_log is not None and (wanted.g or wanted.A_log or wanted.dt_bias)
    inner = wanted._replace(g=host.TensorSpec(given.g.shape, pt.float32)) if activates else wanted
    is_wider = dinitial and wanted.initial_state.dtype is pt.float32 and given.q.dtype is not pt.float32
    if is_apart := is_wider and given.beta is None:
        _sweep_back_in_float32(given, do, dfinal, dinitial, **how)
    found = gradients(problem, inner, do, dfinal, dv, None if is_apart else dinitial)
    found |= {"v": dv, "initial_state": dinitial}
    if activates:
        found |= gates.gradients(by_tokens(given.g), given.A_log, given.dt_bias, found["g"])
    return [spec and found[name].reshape(spec.shape) for name, spec in zip(Tensors._fields, specs)]
