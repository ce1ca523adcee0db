"""`int4_linear`."""

from __future__ import annotations

from typing import Any

from pantile.ops import _checks
from pantile.ops._rows import allocate
from pantile.ops.gemm import linear, matmul
from pantile.ops.int4 import codes, kernels, parts, schedules
from pantile.ops.int4.weight import UNPACK, Int4Weight
from pantile.ops.reductions import sum_into
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

__all__ = ["Int4Weight", "int4_linear"]


def _shapes(x: TensorSpec, bias: TensorSpec | None, *weight: Any, columns: int, group: int | None) -> Any:
    _checks.floating("int4_linear", x=x, bias=bias)
    _checks.not_scalar("int4_linear", x=x)
    parts.check("int4_linear", columns, group, *weight, prefix="weight's ")
    rows = weight[0].shape[0]
    if x.shape[-1] != columns:
        shapes = f"{_checks.describe(x=x)}, weight: {[rows, columns]}"
        raise ValueError(f"int4_linear: x must have shape [..., {columns}] to match weight ({shapes})")
    _checks.shaped("int4_linear", [rows], "the rows of weight", bias=bias)
    return [TensorSpec((*x.shape[:-1], rows), x.dtype)], list(weight)


def _forward(x: Array, bias: Array | None, *weight: Any, save: bool, columns: int, group: int | None) -> Any:
    packed, order, tokens = codes.Packed(*weight[:3]), weight[3], x.flatten(0, -2)
    m, n = tokens.shape[0], packed.words.shape[0]
    columns = parts.stored_columns(columns, order)
    if order is not None:
        tokens = kernels.int4_reorder(tokens, order)
    choice = schedules.measured(host.target(), x.dtype, group, m, n, columns)
    if choice is None and m > 768:  # so many rows repay unpacking the weight
        y = linear(tokens, UNPACK(*packed, None, columns, group, x.dtype), bias)
    else:
        kernel = kernels.int4_tall_gemm if schedules.rounds_weights(choice) else kernels.int4_gemm
        y = kernel(tokens, packed, bias, out=host.empty((m, n), x.dtype), group=group, once=m <= 64)
    return [y.reshape(*x.shape[:-1], n)], list(weight)


def _backward(grads: list[Any], residuals: list[Any], wanted: list[Any], *, columns: int, group: int | None) -> Any:
    dy, (dbias,) = grads[0].flatten(0, -2), allocate(wanted[1:2])
    if wanted[3]:
        raise RuntimeError("int4_linear: the scales of weight require a gradient, and have none")
    dx = wanted[0] and matmul(dy, UNPACK(*residuals, columns, group, dy.dtype)).reshape(wanted[0].shape)
    return [dx, dbias and sum_into(dy, 0, dbias), None, None, None, None]


_LINEAR = host.Operator(
    "int4_linear",
    "x bias? weight scales zeros? order?",
    {"columns": int, "group": int | None},
    _shapes,
    _forward,
    _backward,
    autocast="x bias",
)


def int4_linear(x: Any, weight: Int4Weight, bias: Any = None) -> Any:
    """`x @ weight.dequantize().T + bias`, with shape `[..., N]` and the dtype of x. x and bias have gradients.

    Args:
        x: `[..., K]`, of any floating dtype.
        weight: An `Int4Weight` of shape `[N, K]`, on the same device.
        bias: `[N]`, of any floating dtype.
    """
    if not isinstance(weight, Int4Weight):
        raise TypeError(f"int4_linear: weight must be an Int4Weight, got {type(weight).__name__}")
    return _LINEAR(x, bias, weight._words, weight._scales, weight._zeros, weight._order, weight._columns, weight.group)
