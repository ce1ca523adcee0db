"""The checks on `moe`'s arguments, and the forms of its scales."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops import _activations, _checks
from pantile.ops.scaled_gemm.scaling import BLOCK
from pantile.runtime.host import Array, TensorSpec


def _is_fp8(dtype: pt.DType) -> bool:
    return dtype.is_float and dtype.bytes == 1


def has_blocks(scale: TensorSpec | Array, w: TensorSpec | Array) -> bool:
    experts, rows, columns = w.shape
    return scale.ndim == 3 and scale.shape == (experts, (rows + BLOCK - 1) // BLOCK, (columns + BLOCK - 1) // BLOCK)


def _check_scale(name: str, w: TensorSpec, scale: TensorSpec | None) -> None:
    if (scale is not None) != _is_fp8(w.dtype):
        raise ValueError(f"moe: {name}_scale must be given for FP8 weights and no others, and {name} is {w.dtype}")
    if scale is None:
        return
    _checks.floating("moe", **{f"{name}_scale": scale})
    e, n, k = w.shape
    forms = [(e,), (e, 1, 1), (e, n), (e, n, 1)]
    if not has_blocks(scale, w) and not any(scale.ndim == len(form) and scale.shape == form for form in forms):
        raise ValueError(
            f"moe: {name}_scale must have shape [{e}], [{e}, {n}] or [{e}, {-(-n // BLOCK)}, {-(-k // BLOCK)}] to "
            f"match {name}, got {list(scale.shape)} ({_checks.describe(**{name: w})})"
        )


def shapes(x: TensorSpec, w1: TensorSpec, w2: TensorSpec, *rest: Any, **options: Any) -> Any:
    weights, ids, w1_scale, w2_scale, w1_bias, w2_bias = rest
    _checks.floating("moe", x=x, weights=weights, w1_bias=w1_bias, w2_bias=w2_bias)
    _checks.not_scalar("moe", x=x, ids=ids)
    if w1.dtype is not x.dtype and not _is_fp8(w1.dtype):
        raise TypeError(f"moe: w1 must be FP8, or {x.dtype} as x is, got {w1.dtype}")
    _checks.same_dtype("moe", w1=w1, w2=w2)
    _checks.indices("moe", ids=ids)
    if w1.ndim != 3 or w1.shape[1] % 2 or w1.shape[2] != x.shape[-1]:
        given = _checks.describe(x=x, w1=w1)
        raise ValueError(f"moe: w1 must have shape [E, 2 * I, {x.shape[-1]}] to match x ({given})")
    _checks.shaped("moe", (w1.shape[0], w1.shape[2], w1.shape[1] // 2), "w1", w2=w2)
    _checks.shaped("moe", (*x.shape[:-1], ids.shape[-1]), "the tokens of x", ids=ids)
    _checks.shaped("moe", ids.shape, "ids", weights=weights)
    _checks.countable("moe", "elements", ids=math.prod(ids.shape))
    _check_scale("w1", w1, w1_scale)
    _check_scale("w2", w2, w2_scale)
    _checks.shaped("moe", w1.shape[:2], "w1", w1_bias=w1_bias)
    _checks.shaped("moe", w2.shape[:2], "w2", w2_bias=w2_bias)
    _check_gate(options["activation"], options["limit"])
    unactivated = TensorSpec((math.prod(ids.shape), w1.shape[1]), x.dtype) if w1_scale is None else None
    return [TensorSpec(x.shape, x.dtype)], [x, w1, w2, weights, ids, w1_bias, w2_bias, unactivated]


def _check_gate(activation: str | pt.Function, limit: float | None) -> None:
    if limit is not None and not limit > 0:
        raise ValueError(f"moe: limit must be positive, got {limit}")
    if limit is not None and activation != "silu":
        raise ValueError(f"moe: with a limit, activation must be 'silu', got {activation!r}")
    if isinstance(activation, str) and activation not in _activations.NAMED:
        names = ", ".join(_activations.NAMED)
        raise ValueError(f"moe: activation must be one of {names}, or a pt.function, got {activation!r}")
