"""`matmul` and `linear`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile.ops import _activations, _checks
from pantile.ops._rows import allocate, by_columns, cdiv, merge_leading
from pantile.ops.elements import activation_gradient
from pantile.ops.products import kernels, schedules
from pantile.ops.sums import sum_into, sum_to
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

Activation = str | pt.Function | None


def _packed(x: Array, reuse: int) -> Array:
    """x, or a copy of it in aligned rows if tensor cores would otherwise wait for narrow loads."""
    vector = 16 // x.dtype.bytes
    *outer, inner = x.mT.strides if by_columns(x.strides) else x.strides
    regular = x.aligned and inner == 1 and outer[-1] > 0 and all(stride % vector == 0 for stride in outer)
    if regular or not (x.dtype.is_narrow and host.target() and schedules.repays_packing(x.size, reuse)):
        return x
    source = x.mT if by_columns(x.strides) else x
    *rows, n = source.shape
    packed = host.empty((*rows, cdiv(n, vector) * vector), x.dtype)[..., :n]
    host.copy(source, packed)
    return packed if source is x else packed.mT


def _multiply(
    a: Array,
    b: Array,
    c: Array,
    bias: Array | None = None,
    activation: pt.Function | None = None,
    unactivated: Array | None = None,
) -> Array:
    """`c = activation(a @ b + bias)`, for operands of two or more dimensions. The outputs are contiguous."""
    (*batch, m, n), k = c.shape, a.shape[-1]
    outputs = [c] if unactivated is None else [c, unactivated]
    if math.prod(b.shape[:-2]) == 1 and (rows := a.view(math.prod(batch) * m, k)) is not None:
        outputs = [output.reshape(rows.shape[0], n) for output in outputs]
        a, b = _packed(rows, n), _packed(b.reshape(k, n), rows.shape[0])
    else:
        a, b = _packed(a, n).expand(*batch, m, k), _packed(b, m).expand(*batch, k, n)
        a, b, *outputs = merge_leading([a, b, *outputs], 2)
    *batch, m, n = outputs[0].shape
    parts = schedules.inner_parts(tuple(batch), m, n, k)
    if parts > 1 and bias is None and activation is None and a.dtype.is_float:
        shares = host.empty((*batch, parts, m, n), pt.float32)
        a, b = a.reshape(*batch, m, parts, k // parts).transpose(-3, -2), b.reshape(*batch, parts, k // parts, n)
        kernels.product(a, b, None, out=(shares, None))
        sum_into(shares, -3, outputs[0])
    else:
        kernels.product(a, b, bias, out=(*outputs, None)[:2], activation=activation)
    return c


def _gradient(a: Array, b: Array, spec: TensorSpec) -> Array:
    """`a @ b`, summed over the batch dimensions that an operand like `spec` was broadcast along."""
    m, n = a.shape[-2], b.shape[-1]
    shape = (*_checks.broadcast("matmul", a.shape[:-2], b.shape[:-2]), m, n)
    result = host.empty(spec.shape, spec.dtype)
    if math.prod(shape) == result.size:
        _multiply(a, b, result.reshape(shape))
    elif math.prod(spec.shape[:-2]) == 1:  # the whole batch joins the inner dimension
        _multiply(a.mT.flatten(0, -2).mT, b.flatten(0, -2), result.reshape(m, n))
    else:
        result = sum_to(_multiply(a, b, host.empty(shape, pt.float32)), spec)
    return result


def _matmul_result(a: Any, b: Any, out_dtype: pt.DType | None) -> TensorSpec:
    batch = _checks.broadcast("matmul", a.shape[:-2], b.shape[:-2], a=a, b=b)
    dtype = out_dtype or (a.dtype if a.dtype.is_float else pt.int32)
    return TensorSpec((*batch, *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1]), dtype)


def _matrices(a: Array, b: Array, c: Array) -> tuple[Array, Array, Array]:
    """A vector becomes a row on the left, and a column on the right."""
    if b.ndim == 1:
        b, c = b[:, None], c[..., None]
    return (a[None], b, c[..., None, :]) if a.ndim == 1 else (a, b, c)


def _matmul_shapes(a: TensorSpec, b: TensorSpec, *, out_dtype: pt.DType | None) -> Any:
    if a.dtype not in (*_checks.FLOATS, pt.int8):
        raise TypeError(f"matmul: a must be float16, bfloat16, float32 or int8, got {a.dtype}")
    _checks.same_dtype("matmul", a=a, b=b)
    _checks.not_scalar("matmul", a=a, b=b)
    if (inner := b.shape[-min(b.ndim, 2)]) != a.shape[-1]:
        raise ValueError(f"matmul: b has inner size {inner} but a has {a.shape[-1]} ({_checks.describe(a=a, b=b)})")
    allowed = _checks.FLOATS if a.dtype.is_float else (pt.int32,)
    if out_dtype not in (None, *allowed):
        choices = " or ".join(dtype.name for dtype in allowed)
        raise TypeError(f"matmul: out_dtype must be {choices} for {a.dtype} operands, got {out_dtype}")
    return [_matmul_result(a, b, out_dtype)], [a, b]


def _matmul_forward(a: Array, b: Array, *, save: bool, out_dtype: pt.DType | None) -> Any:
    result = _matmul_result(a, b, out_dtype)
    c = host.empty(result.shape, result.dtype)
    _multiply(*_matrices(a, b, c))
    return [c], [a, b]


def _matmul_backward(
    grads: Sequence[Any], residuals: Sequence[Any], wanted: Sequence[TensorSpec | None], *, out_dtype: pt.DType | None
) -> Any:
    (dc,), (a, b) = grads, residuals
    a, b, dc = _matrices(a, b, dc if dc.dtype is a.dtype else host.copy(dc, dtype=a.dtype))
    return [wanted[0] and _gradient(dc, b.mT, wanted[0]), wanted[1] and _gradient(a.mT, dc, wanted[1])]


def _linear_shapes(x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None, *, activation: Activation) -> Any:
    _checks.floating("linear", x=x, weight=weight, bias=bias)
    _checks.same_dtype("linear", x=x, weight=weight)
    _checks.not_scalar("linear", x=x)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        shapes = _checks.describe(x=x, weight=weight)
        raise ValueError(f"linear: weight must have shape [N, {x.shape[-1]}] to match x ({shapes})")
    _checks.shaped("linear", weight.shape[:1], "the rows of weight", bias=bias)
    if isinstance(activation, str) and activation not in _activations.NAMED:
        names = ", ".join(_activations.NAMED)
        raise ValueError(f"linear: activation must be one of {names}, or a pt.function, got {activation!r}")
    shape = (*x.shape[:-1], weight.shape[0])
    return [TensorSpec(shape, x.dtype)], [x, weight, None if activation is None else TensorSpec(shape, x.dtype)]


def _linear_forward(x: Array, weight: Array, bias: Array | None, *, save: bool, activation: Activation) -> Any:
    y = host.empty((*x.shape[:-1], weight.shape[0]), x.dtype)
    unactivated = host.empty(y.shape, y.dtype) if save and activation is not None else None
    rows = x.flatten(0, -2)  # a copy costs less than tiles that are mostly empty, as a strided batch can leave them
    outputs = y.flatten(0, -2), unactivated and unactivated.flatten(0, -2)
    _multiply(rows, weight.mT, outputs[0], bias, _activations.find(activation, x.dtype), outputs[1])
    return [y], [x, weight, unactivated]


def _linear_backward(
    grads: Sequence[Any], residuals: Sequence[Any], wanted: Sequence[TensorSpec | None], *, activation: Activation
) -> Any:
    (dy,), (x, weight, unactivated) = grads, residuals
    if activation is not None:
        dy = activation_gradient(unactivated, dy, _activations.find(activation, x.dtype))
    dy = _packed(dy.flatten(0, -2), x.shape[-1])
    dx, dweight, dbias = allocate(wanted)
    if dx is not None:
        _multiply(dy, weight, dx.flatten(0, -2))
    if dweight is not None:
        _multiply(dy.mT, x.flatten(0, -2), dweight)
    return [dx, dweight, dbias and sum_into(dy, 0, dbias)]


_MATMUL = host.Operator(
    "matmul", "a b", {"out_dtype": pt.DType | None}, _matmul_shapes, _matmul_forward, _matmul_backward, autocast=True
)
_LINEAR = host.Operator(
    "linear",
    "x weight bias?",
    {"activation": pt.Function | None},
    _linear_shapes,
    _linear_forward,
    _linear_backward,
    autocast=True,
)


def matmul(a: Any, b: Any, *, out_dtype: Any = None) -> Any:
    """`a @ b`, summed in float32, or exactly in int32 for int8 operands.

    Args:
        a: `[..., M, K]` or `[K]`.
        b: `[..., K, N]` or `[K]`, of the same dtype. Batch dimensions broadcast, and a vector's is dropped from
            the result, as in PyTorch.
        out_dtype: Of the result, `[..., M, N]`. By default the operands', or int32 for int8.
    """
    return _MATMUL(a, b, out_dtype)


def linear(x: Any, weight: Any, bias: Any = None, *, activation: Activation = None) -> Any:
    """`activation(x @ weight.T + bias)`, with shape `[..., N]` and the dtype of x.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, of the same dtype.
        bias: `[N]`, of any floating dtype.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", or a `pt.function` that maps a float32
            tile element by element. Its gradient is derived from its code.
    """
    return _LINEAR(x, weight, bias, activation)
