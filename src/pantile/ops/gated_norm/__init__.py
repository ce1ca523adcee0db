"""`gated_rms_norm`."""

from __future__ import annotations

import math
from typing import Any

from pantile.ops import _activations, _checks
from pantile.ops._rows import LONGEST, allocate
from pantile.ops.gated_norm import kernels
from pantile.runtime import host
from pantile.runtime.host import Array, Specs, TensorSpec

_NAME = "gated_rms_norm"

LARGEST_GROUP = LONGEST


def _shapes(*specs: Any, eps: float, group_size: int | None, activation: str, **_: Any) -> Any:
    x, gate, weight = specs
    _checks.floating(_NAME, x=x, gate=gate, weight=weight)
    _checks.not_scalar(_NAME, x=x)
    _checks.shaped(_NAME, x.shape, "x", gate=gate)
    _checks.shaped(_NAME, x.shape[-1:], "the rows of x", weight=weight)
    if not eps >= 0:
        raise ValueError(f"{_NAME}: eps must be 0 or more, got {eps}")
    if group_size is not None and (group_size < 1 or x.shape[-1] % group_size != 0):
        raise ValueError(f"{_NAME}: group_size must divide the rows of x, {x.shape[-1]}, got {group_size}")
    if (size := group_size or x.shape[-1]) > LARGEST_GROUP:
        raise ValueError(f"{_NAME}: group_size, or else the rows of x, must be at most {LARGEST_GROUP}, got {size}")
    if activation not in _activations.NAMED:
        raise ValueError(f"{_NAME}: activation must be one of {', '.join(_activations.NAMED)}, got {activation!r}")
    return [TensorSpec(x.shape, x.dtype)], specs


def _launch(kernel: Any, arrays: Any, more: Any, out: Any, *, group_size: int | None, eps: float, **how: Any) -> None:
    """The third of `arrays`, and of `out`, is shaped like the weight."""
    x = arrays[0]
    size = group_size or x.shape[-1]
    shape = math.prod(x.shape[:-1]), x.shape[-1] // size, size

    def grouped(each: Any) -> Any:
        return tuple(array and array.reshape(wanted) for array, wanted in zip(each, (shape, shape, shape[1:])))

    constants = {"activation": _activations.find(how["activation"], x.dtype), "norm_first": how["norm_before_gate"]}
    kernel(kernels.Inputs._make((*grouped(arrays), eps)), *grouped(more), out=grouped(out), **constants)


def _forward(*arrays: Any, save: bool, **how: Any) -> Any:
    y = host.empty(arrays[0].shape, arrays[0].dtype)
    if y.size:
        _launch(kernels.gated_norm, arrays, (), [y], **how)
    return [y], arrays


def _backward(grads: list[Array], residuals: list[Any], wanted: Specs, **how: Any) -> Any:
    if not grads[0].size:
        return [None] * 3
    results = allocate(wanted)
    _launch(kernels.gated_norm_backward, residuals, grads, results, **how)
    return results


_GATED_RMS_NORM = host.Operator(
    _NAME,
    "x gate weight?",
    {"eps": float, "group_size": int | None, "norm_before_gate": bool, "activation": str},
    _shapes,
    _forward,
    _backward,
    batched="x gate",
)


def gated_rms_norm(
    x: Any,
    gate: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    activation: str = "silu",
) -> Any:
    """`rms_norm(x * activation(gate), weight, eps)` in one pass, as after Mamba-2's scan.

    Args:
        x, gate: `[..., N]`, of any floating dtypes. The result has that of x.
        weight: `[N]`, of any floating dtype. Without it nothing is scaled.
        group_size: How many neighbouring columns share a mean, up to 16,384. It divides N, and by default is N.
        norm_before_gate: Whether to give `rms_norm(x, weight, eps) * activation(gate)` instead, as delta nets do.
        activation: "silu", "sigmoid", "relu", "gelu", "gelu_tanh" or "tanh".
    """
    return _GATED_RMS_NORM(x, gate, weight, eps, group_size, norm_before_gate, activation)
