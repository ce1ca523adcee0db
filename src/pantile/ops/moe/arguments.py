"""The checks on `moe`'s arguments, and the forms of its scales."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops import _activations, _checks
from pantile.ops.int4 import Int4Weight, parts
from pantile.ops.moe.gates import is_joint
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
    weights, ids, w1_scale, w2_scale, *biases = rest
    _check_tokens(x, weights, ids)
    if w1.dtype is not x.dtype and not _is_fp8(w1.dtype):
        raise TypeError(f"moe: w1 must be FP8, or {x.dtype} as x is, got {w1.dtype}")
    _checks.same_dtype("moe", w1=w1, w2=w2)
    if w1.ndim != 3 or w1.shape[2] != x.shape[-1]:
        given = _checks.describe(x=x, w1=w1)
        raise ValueError(f"moe: w1 must have shape [E, 2 * I or I, {x.shape[-1]}] to match x ({given})")
    experts, rows, hidden = w1.shape
    inner = w2.shape[2] if w2.ndim == 3 else 0
    if list(w2.shape) != [experts, hidden, inner] or (rows != 2 * inner and rows != inner):
        given = _checks.describe(w1=w1, w2=w2)
        raise ValueError(f"moe: w2 must have shape [{experts}, {hidden}, I], where w1 has 2 * I or I rows ({given})")
    _check_scale("w1", w1, w1_scale)
    _check_scale("w2", w2, w2_scale)
    scales = [] if w1_scale is None else [w1_scale, w2_scale]
    return _results(x, w1, w2, weights, ids, (experts, rows, inner), biases, scales, **options)


def check_packed(x: Any, **layers: tuple[Any, Any]) -> None:
    """What the operator cannot see of each `Int4Weight`, and of the scale that came with it."""
    for name, (w, scale) in layers.items():
        if not isinstance(w, Int4Weight):
            raise TypeError(f"moe: w1 and w2 must both be Int4Weights or neither, and {name} is {type(w).__name__}")
        if scale is not None:
            raise ValueError(f"moe: {name}_scale must be given for FP8 weights and no others, and {name} has 4 bits")
        if w._order is not None:
            raise ValueError(f"moe: the columns of {name} are reordered (act-order), which experts' may not be")
    shape, columns = list(getattr(x, "shape", ())), layers["w1"][0]._columns
    if shape and shape[-1] != columns:
        raise ValueError(f"moe: w1 must have {shape[-1]} columns to match x, got {columns}")


def stacked_sizes(w1: TensorSpec | Array, w2: TensorSpec | Array, hidden: int, inner: int) -> tuple[int, int]:
    """The number of experts in the words of two `Int4Weight`s, and each one's rows in the first."""
    experts = w2.shape[0] // hidden if hidden else 0
    return experts, w1.shape[0] // experts if experts else 2 * inner


def packed_shapes(
    x: TensorSpec, w1: TensorSpec, w2: TensorSpec, *rest: Any, inner: int, w1_group: Any, w2_group: Any, **options: Any
) -> Any:
    weights, ids, w1_scale, w2_scale, w1_bias, w2_bias, w1_zeros, w2_zeros = rest
    _check_tokens(x, weights, ids)
    hidden = x.shape[-1]
    parts.check("moe", hidden, w1_group, w1, w1_scale, w1_zeros, None, prefix="w1's ")
    parts.check("moe", inner, w2_group, w2, w2_scale, w2_zeros, None, prefix="w2's ")
    experts, rows = stacked_sizes(w1, w2, hidden, inner)
    if w2.shape[0] != experts * hidden:
        raise ValueError(f"moe: w2 must have {hidden} rows for each expert to match x, got {w2.shape[0]} in all")
    if hidden and w1.shape[0] != experts * 2 * inner and w1.shape[0] != experts * inner:
        wanted = f"{2 * inner} or {inner} rows for each of {experts} experts"
        raise ValueError(f"moe: w1 must have {wanted} to match w2, got {w1.shape[0]} in all")
    quantized = [w1_scale, w2_scale, w1_zeros, w2_zeros]
    return _results(x, w1, w2, weights, ids, (experts, rows, inner), [w1_bias, w2_bias], quantized, **options)


def _check_tokens(x: TensorSpec, weights: TensorSpec, ids: TensorSpec) -> None:
    _checks.floating("moe", x=x, weights=weights)
    _checks.not_scalar("moe", x=x, ids=ids)
    _checks.indices("moe", ids=ids)
    _checks.shaped("moe", (*x.shape[:-1], ids.shape[-1]), "the tokens of x", ids=ids)
    _checks.shaped("moe", ids.shape, "ids", weights=weights)
    _checks.countable("moe", "elements", ids=math.prod(ids.shape))


def _results(x: TensorSpec, *rest: Any, **options: Any) -> Any:
    """Makes the last checks, and gives the outputs and the residuals."""
    w1, w2, weights, ids, (experts, rows, inner), (w1_bias, w2_bias), quantized = rest
    _checks.floating("moe", w1_bias=w1_bias, w2_bias=w2_bias)
    _checks.shaped("moe", (experts, rows), "w1", w1_bias=w1_bias)
    _checks.shaped("moe", (experts, x.shape[-1]), "w2", w2_bias=w2_bias)
    _check_gate(rows == 2 * inner, **options)
    unactivated = TensorSpec((math.prod(ids.shape), rows), x.dtype)
    return [TensorSpec(x.shape, x.dtype)], [x, w1, w2, weights, ids, w1_bias, w2_bias, unactivated, *quantized]


def _check_gate(has_up: bool, *, activation: Any, interleaved: bool, limit: float | None, alpha: float) -> None:
    if limit is not None and not limit > 0:
        raise ValueError(f"moe: limit must be positive, got {limit}")
    if limit is not None and activation != "silu":
        raise ValueError(f"moe: with a limit, activation must be 'silu', got {activation!r}")
    if isinstance(activation, str) and activation not in _activations.NAMED:
        known = ", ".join(_activations.NAMED)
        raise ValueError(f"moe: activation must be one of {known}, or a pt.function, got {activation!r}")
    if isinstance(activation, pt.Function) and len(names := _activations.operands(activation)) > 2:
        given = f"{activation.__name__}({', '.join(names)})"
        raise TypeError(f"moe: activation must take (gate) or (gate, up), and its tensors through bind, got {given}")
    needs = {"interleaved": interleaved, "limit": limit is not None, "an activation of two tiles": is_joint(activation)}
    for name, is_given in needs.items():
        if is_given and not has_up:
            raise ValueError(f"moe: {name} is for gated experts, and w1 has only as many rows as w2 has columns")
