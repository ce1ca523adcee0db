"""Along which axes each operator's work may be split between ranks.

A rule reads like an einsum: it names the axes of the tensors, and after `->` those of the outputs. Axes with one name
are split together. Splitting one that an output lacks makes that output a partial sum. A tensor that a rule leaves
out is needed whole, and so are all those of an operator that has no rule.

    _       an axis that is needed whole
    ...     all the leading axes. Without it, a tensor with fewer axes than names takes the last names
    h       heads. Tensors may have different numbers of them, which must then all divide evenly
    name?   an axis that broadcasts if its size is 1
    +bias   a tensor that is added to the sum, and so by one rank only
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pantile.ops  # noqa: F401 - it makes the library's operators
from pantile.runtime.operator import REGISTRY, Operator

Rule = str | Callable[..., str]
"""A function gets the call's tensors and options by keyword."""


def _linear(activation: Any, batch_invariant: bool, **_: Any) -> str:
    if activation is None and not batch_invariant:
        return "x: ... k, weight: n k, +bias: n -> ... n"
    # An activation needs the whole sum, and a `pt.function` may also know which rows and columns it has.
    return "x: ... _, weight: n _, bias: n -> ... n" if activation is None or isinstance(activation, str) else ""


def _matmul(a: Any, b: Any, batch_invariant: bool, **_: Any) -> str:
    m, n, k = "m" if a.ndim > 1 else "", "n" if b.ndim > 1 else "", "_" if batch_invariant else "k"
    return f"a: ...? {m} {k}, b: ...? {k} {n} -> ... {m} {n}"


def _around(x: Any, dim: int, given: str, result: str) -> str:
    after = " ".join([f"a{i}" for i in range((-1 - dim) % max(x.ndim, 1))])
    return f"x: ... {given} {after} -> ... {result} {after}"


def _rope(positions: Any, **_: Any) -> str:
    places = "cos: b? s _, sin: b? s _" if positions is None else "positions: b? s"
    return f"q: b s h _, k: b s h _, {places} -> b s h _, b s h _"


def _batch(*starts: Any) -> str:
    """Packed sequences have no axis of their own."""
    return "b" if all(each is None for each in starts) else "_"


def _attention(cu_seqlens_q: Any, cu_seqlens_k: Any, dropout_p: float, score_mod: Any, mask_mod: Any, **_: Any) -> str:
    if dropout_p or score_mod is not None or mask_mod is not None:  # these depend on which sequence and head it is
        return ""
    b = _batch(cu_seqlens_q, cu_seqlens_k)
    scales = ", ".join([f"{name}: {b}? h?" for name in ("alibi_slopes", "q_scale", "k_scale", "v_scale")])
    return f"q: {b} _ h _, k: {b} _ h? _, v: {b} _ h? _, sinks: h, mask: {b}? h? _ _, {scales} -> {b} _ h _, {b} h _"


def _recurrence(qk: str) -> Rule:
    def rule(g: Any, cu_seqlens: Any, state_cache: Any = None, **_: Any) -> str:
        b, gates = _batch(cu_seqlens, state_cache), "h _" if g is not None and g.ndim == 4 else "h"
        tokens = f"q: {b} _ {qk} _, k: {b} _ {qk} _, v: {b} _ h _, g: {b} _ {gates}, beta: {b} _ h"
        tokens += f", A_log: h, dt_bias: {gates}"
        if state_cache is not None:
            return f"{tokens}, state_cache: h _ _ -> _ _ h _"
        return f"{tokens}, g_gamma: h, initial_state: {b} h _ _ -> {b} _ h _, {b} h _ _"

    return rule


def _state_space(cu_seqlens: Any, **given: Any) -> str:
    b = _batch(cu_seqlens, given.get("slots"))
    tokens = f"x: {b} _ h _, dt: {b} _ h, seq_idx: {b} _, B: {b} _ h? _, C: {b} _ h? _, A: h, D: h, dt_bias: h"
    if "state_cache" in given:
        return f"{tokens}, state_cache: {b} h _ _ -> {b} _ h _"
    return f"{tokens}, initial_state: {b} h _ _ -> {b} _ h _, {b} h _ _"


def _short_convolution(cu_seqlens: Any, **_: Any) -> str:
    b = _batch(cu_seqlens)
    return f"x: {b} _ c, weight: c _, bias: c, initial_state: {b} c _ -> {b} _ c, {b} c _"


def _loss(rows: str) -> Rule:
    return lambda reduction, **_: f"{rows}: ... _, target: ... -> {'...' if reduction == 'none' else ''}"


_CACHES = "k_cache: h _, v_cache: h _, k_scale: h?, v_scale: h?"
_TABLE: dict[str, Rule] = {
    "add": "a: ...?, b: ...? -> ...",
    "silu_mul": "gate: ..., up: ... -> ...",
    "gelu_mul": "gate: ..., up: ... -> ...",
    "sum": lambda x, dim: _around(x, dim, "k", ""),
    "softmax": lambda x, dim: _around(x, dim, "_", "_"),
    "top_k": "x: ... _ -> ... _, ... _",
    "rms_norm": "x: ... _ -> ... _",
    "layer_norm": "x: ... _ -> ... _",
    "gated_rms_norm": "x: ... _, gate: ... _ -> ... _",
    "add_rms_norm": "x: ... _, residual: ... _ -> ... _, ... _",
    "linear": _linear,
    "matmul": _matmul,
    "rope": _rope,
    "attention": _attention,
    "sparse_attention": "q: _ h _, k: _ h? _, v: _ h? _, indices: _ h? _, sinks: h -> _ h _, h _",
    "merge_attention": "out_a: b s h _, lse_a: b h s, out_b: b s h _, lse_b: b h s -> b s h _, b h s",
    "gla": _recurrence("h"),
    "simple_gla": _recurrence("h"),
    "gated_delta_rule": _recurrence("h?"),
    "ssd": _state_space,
    "causal_conv1d": _short_convolution,
    "cross_entropy": _loss("logits"),
    "linear_cross_entropy": _loss("x"),
    "write_kv_cache": f"k: h _, v: h _, {_CACHES} -> ",
    "rope_and_cache": f"q: h _, k: h _, v: h _, {_CACHES} -> h _",
    "paged_attention": f"q: h _, sinks: h, alibi_slopes: h?, out: h _, {_CACHES} -> h _, h _",
}


def _is_covered(operator: Operator) -> bool:
    """An operator of the user's may share a name, and so do the forms that quantise, whose scales span rows."""
    home = getattr(operator.shapes, "func", operator.shapes).__module__
    return home.startswith("pantile.ops.") and "quantize" not in operator.options


RULES = {
    key: rule
    for key, operator in [*REGISTRY.items()]
    if (rule := _TABLE.get(operator.name.removesuffix("_into"))) and _is_covered(operator)
}
"""By an operator's key."""

MAY_BE_PLAIN = frozenset(
    "cos sin positions mask alibi_slopes seed target offsets slots block_table seq_lens "  # noqa: SIM905
    "cu_seqlens cu_seqlens_q cu_seqlens_k seq_idx indices".split()
)
"""Arguments that describe the batch. Beside DTensors they may be plain tensors, which every rank holds whole."""
