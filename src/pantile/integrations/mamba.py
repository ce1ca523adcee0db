"""The rule for the functions that run Mamba-2's scan, with the arguments of mamba-ssm's."""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
from typing import Any

import torch

from pantile import ops
from pantile.integrations import functions, probing
from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import as_written, called_functions, innermost
from pantile.integrations.replacements import fit, odd_tensor, stock_class, takes
from pantile.ops.ssd import formulas
from pantile.ops.ssd.arguments import LARGEST_STATE

_OPERATORS = frozenset(
    """add arange bitwise_not bmm clamp cumsum exp index_select masked_fill mul repeat_interleave silu softplus sub sum
    tril""".split()  # noqa: SIM905
)
_SCAN = frozenset(("chunk_size", "D", "dt_bias", "initial_states", "dt_softplus", "dt_limit", "return_final_states"))
_UPDATE = frozenset(("D", "dt_bias", "dt_softplus", "z"))
_FOREIGN = ("z", "cu_seqlens", "return_varlen_states", "state_batch_indices")  # only mamba-ssm's kernels read these


def _are_taken(given: Any, known: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, state: Any) -> bool:
    vectors = [each for each in (A, given["D"], given["dt_bias"]) if each is not None]
    tensors = [x, dt, B, C, *([] if state is None else [state])]
    if not all(isinstance(each, torch.Tensor) and takes(each) for each in (*tensors, *vectors)):
        return False
    if any(given.get(name) is not None for name in _FOREIGN if name not in known):
        return False
    is_alike = B.dtype is C.dtype is x.dtype and B.ndim == x.ndim > 2 and 0 < B.shape[-1] <= LARGEST_STATE
    return is_alike and all(fit(each, x) for each in vectors)


@dataclasses.dataclass(frozen=True)
class Scan:
    """Stands for `mamba_chunk_scan_combined`, whose states are `[B, H, P, N]`.

    Attributes:
        widens: Whether the output must be float32. It need not be if callers also expect a kernel's.
    """

    signature: functions.Signature
    widens: bool
    keeps_apart = ("recurrence",)

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        given: Any = self.signature.bind(args, kwargs)
        x, dt, A, B, C, state = (given and given[name] for name in (*self.signature.names[:5], "initial_states"))
        is_taken = given is not None and _are_taken(given, _SCAN, x, dt, A, B, C, state)
        if not (is_taken and all(each is None or each.ndim == 1 for each in (A, given["D"], given["dt_bias"]))):
            return functions.as_stock(function, args, kwargs, "scan")
        keeps, packed = bool(given["return_final_states"]), functions.packed_sequences(x, given)
        if packed is not None and packed.first.shape != x.shape[:2]:  # the last tokens go one at a time
            packed.refuse("the cache records past states")
            packed = None
        options = {name: given[name] for name in ("D", "dt_bias", "dt_limit")}
        options |= {"dt_softplus": bool(given["dt_softplus"]), "output_final_state": keeps}
        if packed is not None and packed.counted and state is None:
            rows, steps, writes, reads = (each.flatten(0, 1)[None] for each in (x, dt, B, C))
            y, state = ops.ssd(rows, steps, A, writes, reads, cu_seqlens=packed.starts, **options)
            y, state = y.view(x.shape), state[packed.first.sum(1).cumsum(0) - 1] if keeps else None  # each row's last
        else:  # varlen would take a state for each possible sequence
            ids = None if packed is None else packed.first.cumsum(1)
            y, state = ops.ssd(x, dt, A, B, C, initial_state=_own(state), seq_idx=ids, **options)
        y = y.float() if self.widens else y
        return (y, state.mT.contiguous()) if keeps else y


def _own(state: Any) -> Any:
    """In the operator's layout. A cache is written in place, so a backward pass needs a copy."""
    return None if state is None else (state.clone() if torch.is_grad_enabled() else state).mT


def _narrowed(x: Any, shape: tuple[int, ...], axes: int) -> Any:
    """x without its last axes, if it has this shape and is only expanded along them. Else None."""
    is_expanded = x.shape == shape and all(x.shape[at] == 1 or x.stride(at) == 0 for at in range(-axes, 0))
    return x[(..., *[0] * axes)] if is_expanded and x.numel() else None


@dataclasses.dataclass(frozen=True)
class Step:
    """Stands for `selective_state_update`, which takes one token and writes the state."""

    signature: functions.Signature

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        given: Any = self.signature.bind(args, kwargs)
        state, x, dt, A, B, C = (given and given[name] for name in self.signature.names[:6])
        if given is None or state is None or x.ndim != 3 or not _are_taken(given, _UPDATE, x, dt, A, B, C, state):
            return function(*args, **kwargs)
        dt, A, z = _narrowed(dt, x.shape, 1), _narrowed(A, state.shape[1:], 2), given["z"]
        options = {at: _narrowed(given[at], x.shape[1:], 1) for at in ("D", "dt_bias") if given[at] is not None}
        if any(each is None for each in (dt, A, *options.values())) or not (z is None or z.dtype is x.dtype):
            return function(*args, **kwargs)
        token, options["dt_softplus"] = (x[:, None], dt[:, None], A, B[:, None], C[:, None]), bool(given["dt_softplus"])
        if torch.is_grad_enabled():
            y, after = ops.ssd(*token, initial_state=_own(state), output_final_state=True, **options)
            state.copy_(after.mT)
        else:
            y, _ = ops.ssd(*token, state_cache=state.mT, **options)
        return y[:, 0] if z is None else ops.silu_mul(z.expand(x.shape), y[:, 0])


def _without_fused_layer(function: Any, *args: Any, **kwargs: Any) -> None:
    """Stands for mamba-ssm's kernel for a whole mixer, as its PyTorch form does. The caller then runs the parts."""


def _drawn(tokens: int, scale: float, full: bool) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """x, dt, A, B, C and a state, for two groups of two heads, and the options that are tensors."""
    x, dt, A, B, C, state, D, bias = (
        probing.values(*shape, seed=seed)
        for seed, shape in enumerate(
            [(2, tokens, 4, 3), (2, tokens, 4), (4,), *[(2, tokens, 2, 5)] * 2, (2, 4, 3, 5), (4,), (4,)]
        )
    )
    options = {"D": D if full else None, "dt_bias": bias if full else None, "dt_softplus": full}
    dt, A = (dt * 3, A / 4) if full else (dt.abs() * scale, A / scale)
    return [x * scale, dt, -A.abs(), B * scale, C * scale, state * scale**2], options


def _agree(found: Any, expected: Any, inputs: Any) -> bool:
    """Within a share of each sequence's largest value."""
    if not (isinstance(found, tuple) and all(map(torch.is_tensor, found))) or any(x._version for x in inputs):
        return False
    alike = [x.shape for x in found] == [x.shape for x in expected]
    return alike and probing.agree([x.flatten(1) for x in found], [x.flatten(1) for x in expected], 1e-4)


def _scans(function: Any, scale: float, full: bool, tokens: int) -> bool:
    (*inputs, state), options = _drawn(tokens, scale, full)
    options["dt_limit"] = (0.2, 3.0) if full else (-float("inf"), float("inf"))
    y, last = formulas.ssd(*inputs, initial_state=state.mT if full else None, output_final_state=True, **options)
    options |= {"chunk_size": 4, "initial_states": state if full else None, "return_final_states": full}
    found = functions.result(_OPERATORS, function, *inputs, **options)
    return _agree(found if full else (found,), (y, last.mT) if full else (y,), [*inputs, state])


def _steps(function: Any, scale: float, full: bool) -> bool:
    (x, dt, A, B, C, state), options = _drawn(1, scale, full)
    y, last = formulas.ssd(x, dt, A, B, C, initial_state=state.mT, output_final_state=True, **options)
    z = probing.values(2, 4, 3, scale=scale) if full else None
    options |= {name: options[name][:, None].expand(4, 3) for name in ("D", "dt_bias") if full}
    inputs = x[:, 0], dt[:, 0, :, None].expand(2, 4, 3), A[:, None, None].expand(4, 3, 5), B[:, 0], C[:, 0]
    found = functions.result(_OPERATORS, function, state, *inputs, z=z, **options)
    return _agree((found, state), (y[:, 0] if z is None else y[:, 0] * torch.nn.functional.silu(z), last.mT), inputs)


@functools.cache
def _recognise(function: Any) -> Scan | Step | None:
    written = innermost(function)
    is_candidate = "dt_softplus" in getattr(getattr(written, "__code__", None), "co_varnames", ())
    signature = functions.Signature.of(written) if is_candidate and functions.codes(written) else None
    trials = list(itertools.product(probing.SCALES, (True, False)))
    if signature is not None and set(signature.names[6:]) == _UPDATE:
        return Step(signature) if all(_steps(written, *trial) for trial in trials) else None
    if signature is None or set(signature.names[5:]) != _SCAN:
        return None
    if not (all(_scans(written, *trial, 11) for trial in trials) and _scans(written, 1.0, True, 1)):
        return None
    (x, dt, A, B, C, _), options = _drawn(2, 1.0, False)
    options |= {"chunk_size": 4, "initial_states": None, "return_final_states": False, "dt_limit": (0.0, 1.0)}
    narrow = functions.result(_OPERATORS, written, x.bfloat16(), dt, A, B.bfloat16(), C.bfloat16(), **options)
    return Scan(signature, written is function and (narrow is None or narrow.dtype is torch.float32))


def _is_placeholder(function: Any) -> bool:
    """Whether it only returns None, under a decorator that puts a kernel in its place where there is one."""
    written = innermost(function)
    if written is function or "dt_bias" not in written.__code__.co_varnames:
        return False
    steps = [each for each in dis.get_instructions(written) if each.opname not in ("RESUME", "RETURN_VALUE")]
    return [(each.opname in ("LOAD_CONST", "RETURN_CONST"), each.argval) for each in steps] == [(True, None)]


def _of(function: Any) -> Scan | Step | None:
    return _recognise(function) if hasattr(function, "__code__") else None


def rule(function: Any, module: torch.nn.Module) -> Decision:
    found: Any = _of(function)
    if found is None and _is_placeholder(function):
        others = called_functions(stock_class(module)).values()
        found = _without_fused_layer if any(isinstance(_of(as_written(each)), Scan) for each in others) else None
    reasons = filter(None, map(odd_tensor, module.parameters(recurse=False)))
    return found and next(reasons, Match("ssd", found))
