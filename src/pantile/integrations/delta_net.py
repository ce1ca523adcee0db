"""The rule for the functions that run the gated delta rule, in chunks or a token at a time, with fla's arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from typing import Any

import torch

from pantile import ops
from pantile.integrations import functions, probing
from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import global_names, innermost
from pantile.integrations.replacements import takes
from pantile.ops.linear_attention import formulas

_OPERATORS = frozenset(
    """add bmm cumsum div exp eye index_select linalg_solve_triangular masked_fill mul neg repeat_interleave rsqrt sqrt
    sub sum tril triu""".split()  # noqa: SIM905
)
_STATES, _NORM = {"initial_state", "output_final_state"}, "use_qk_l2norm_in_kernel"
_OPTIONS = {*_STATES, _NORM, "chunk_size"}
_FOREIGN = ("scale", "A_log", "dt_bias", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "state_v_first", _NORM)
"""Keywords that fla's kernels read, where the function itself may not."""

_SIZES = range(8, 257, 8)

Form = tuple[bool, ...]
"""Whether there is a gate for each channel, and whether v has more heads than k."""


@dataclasses.dataclass(frozen=True)
class DeltaRule:
    """Stands for `f(q, k, v, g, beta, ...)` on `[B, T, H, D]`, which gives the output and the last state or None.

    Attributes:
        forms: Those in which it agreed with the formula.
    """

    signature: functions.Signature
    forms: tuple[Form, ...]
    keeps_apart = ("recurrence",)

    def _takes(self, given: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> bool:
        state = given["initial_state"]
        if not all(isinstance(x, torch.Tensor) and takes(x) for x in (q, k, v, g, beta, q if state is None else state)):
            return False
        if any(given.get(name) is not None for name in _FOREIGN if name not in self.signature.names):
            return False
        if not (q.ndim == v.ndim == 4 and q.shape == k.shape and q.dtype is k.dtype is v.dtype):
            return False
        is_whole = beta.shape == v.shape[:3] and g.shape in (beta.shape, (*beta.shape, q.shape[3]))  # not broadcast
        is_sized = all(x.shape[3] % _SIZES.step == 0 and 0 < x.shape[3] < _SIZES.stop for x in (q, v))
        return is_whole and is_sized and (g.ndim == 4, v.shape[2] > q.shape[2]) in self.forms

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        given: Any = self.signature.bind(args, kwargs)
        q, k, v, g, beta = inputs = [given and given[name] for name in self.signature.names[:5]]
        if given is None or not self._takes(given, *inputs):
            return functions.as_stock(function, args, kwargs, "delta rule")
        state, keeps = given["initial_state"], bool(given["output_final_state"])
        packed = functions.packed_sequences(q, {"cu_seq_lens_q": given.get("cu_seqlens"), **given})
        if packed is not None and (state is not None or packed.first.shape != q.shape[:2]):
            packed.refuse("the cache holds earlier tokens, or records past states")
            packed = None
        options: Any = {"l2norm": bool(given.get(_NORM)), "output_final_state": keeps}
        if packed is not None and packed.counted:
            o, state = ops.gated_delta_rule(
                *(x.flatten(0, 1)[None] for x in inputs), cu_seqlens=packed.starts, **options
            )
            o, state = o.view(v.shape), state[packed.first.sum(1).cumsum(0) - 1] if keeps else None  # each row's last
        else:
            if packed is not None:  # varlen would take a state for each possible sequence, so total decay starts one
                g = g.masked_fill(packed.first[(..., *[None] * (g.ndim - 2))], -torch.inf)
            if state is not None and torch.is_grad_enabled():
                state = state.clone()  # a cache is written in place
            o, state = ops.gated_delta_rule(q, k, v, g, beta, initial_state=state, **options)
        return o.to(q.dtype), state


def _drawn(form: Form, tokens: int, scale: float, l2norm: bool) -> list[torch.Tensor]:
    """q, k, v, g, beta and a state. The keys keep the state bounded, and the gates are faint or steep."""
    by_channel, grouped = form
    values = 2, tokens, 4 if grouped else 2
    shapes = *[(2, tokens, 2, 5)] * 2, (*values, 3), (*values, 5)[: 3 + by_channel], values, (2, values[2], 5, 3)
    q, k, v, g, beta, state = (probing.values(*shape, seed=seed) for seed, shape in enumerate(shapes))
    return [q * scale, k * (scale if l2norm else 0.3), v * scale, -(g**4) / 4, 2 * beta.sigmoid(), state * scale]


def _options(signature: functions.Signature, state: Any, l2norm: bool) -> dict[str, Any]:
    options = {"chunk_size": 4, "initial_state": state, "output_final_state": state is not None, _NORM: l2norm}
    return {name: each for name, each in options.items() if name in signature.names}


def _agrees(function: Any, signature: Any, form: Form, tokens: int, scale: float, carries: bool, l2norm: bool) -> bool:
    """In its results, within a share of each sequence's largest."""
    *inputs, first = tensors = _drawn(form, tokens, scale, l2norm)
    state = first if carries else None
    o, last = formulas.gated_delta_rule(*inputs, l2norm=l2norm, initial_state=state, output_final_state=carries)
    found = functions.result(_OPERATORS, function, *inputs, **_options(signature, state, l2norm))
    if not (isinstance(found, tuple) and len(found) == 2) or any(x._version for x in tensors):
        return False
    if [getattr(x, "shape", x) for x in found] != [o.shape, last.shape if carries else None]:
        return False
    return all(probing.agree(a.flatten(1), b.flatten(1), 1e-4) for a, b in zip(found, (o, last)) if b is not None)


def _has_its_gradients_and_dtypes(function: Any, signature: Any, form: Form, l2norm: bool) -> bool:
    *inputs, state = tensors = [x.requires_grad_() for x in _drawn(form, 6, 1.0, l2norm)]
    options, ours = _options(signature, state, l2norm), {"initial_state": state, "output_final_state": True}

    def gradients(o: torch.Tensor, last: torch.Tensor) -> list[torch.Tensor]:
        loss = o.square().sum() + last.square().sum()
        return [x.flatten() for x in torch.autograd.grad(loss, tensors, materialize_grads=True)]

    narrow = functions.result(_OPERATORS, function, *(x.detach().bfloat16() for x in inputs), **options)
    if narrow is None or not narrow[0].requires_grad or [x.dtype for x in narrow] != [torch.bfloat16, torch.float32]:
        return False
    expected = gradients(*formulas.gated_delta_rule(*inputs, l2norm=l2norm, **ours))
    return probing.agree(gradients(*function(*inputs, **options)), expected, 1e-4)


@functools.cache
def _recognise(function: Any, *callees: Any) -> DeltaRule | None:
    """It is asked again if a function that it calls has been replaced."""
    signature = functions.Signature.of(function) if functions.codes(function) else None
    if signature is None or not _STATES <= set(signature.names[5:]) <= _OPTIONS:
        return None
    norms = (False, True) if _NORM in signature.names else (False,)
    trials = [(11, scale, at % 2 == 0, norm) for at, scale in enumerate(probing.SCALES) for norm in norms]
    trials.append((1, 1.0, True, norms[-1]))
    forms = [
        form
        for form in itertools.product((False, True), repeat=2)
        if all(_agrees(function, signature, form, *trial) for trial in trials)
        and _has_its_gradients_and_dtypes(function, signature, form, norms[-1])
    ]
    return DeltaRule(signature, tuple(forms)) if forms else None


def rule(function: Any, module: torch.nn.Module) -> Decision:
    function = innermost(function)
    names = set(function.__code__.co_varnames) if inspect.isfunction(function) else set()
    if not names >= _STATES:
        return None
    callees = filter(inspect.isfunction, map(function.__globals__.get, global_names(function.__code__)))
    if (found := _recognise(function, *callees)) is None:
        return "it is not the gated delta rule that the operator computes" if "beta" in names else None
    sizes = filter(None, map(vars(module).get, ("head_k_dim", "head_v_dim", "head_dim")))
    return next((f"a head size of {size}" for size in sizes if size not in _SIZES), Match("gated_delta_rule", found))
