"""`scaled_matmul`."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import allocate, with_padded_rows
from pantile.ops.quantization.kernels import LARGEST
from pantile.ops.reductions import sum_into
from pantile.ops.scaled_gemm import kernels
from pantile.ops.scaled_gemm.scaling import BLOCK, Scaling
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

_EXACT_DEPTH = 2**31 // 128**2  # fewer products of int8 than this cannot overflow int32


def _blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def _check_scale(name: str, scale: TensorSpec, x: TensorSpec, inner: int) -> None:
    """`inner` is the axis of x that the GEMM sums over."""
    if scale.ndim < 2 and all(size == 1 for size in scale.shape):
        return
    allowed = [[1, _blocks(size)] + [size] * (axis != inner) for axis, size in enumerate(x.shape)]
    if scale.ndim == 2 and all(any(size == each for each in sizes) for size, sizes in zip(scale.shape, allowed)):
        return
    rows, columns = (" or ".join(dict.fromkeys(map(str, sizes))) for sizes in allowed)
    raise ValueError(
        f"scaled_matmul: {name} must be a scalar or have shape [{rows}, {columns}] "
        f"for an operand of shape {list(x.shape)}, got {list(scale.shape)}"
    )


def _shapes(a: TensorSpec, b: TensorSpec, *rest: Any, out_dtype: pt.DType | None) -> Any:
    a_scale, b_scale, bias = rest
    for name, x in (("a", a), ("b", b)):
        if x.dtype not in LARGEST:
            raise TypeError(f"scaled_matmul: {name} must be an 8-bit float or int8, got {x.dtype}")
        if x.ndim != 2:
            raise ValueError(f"scaled_matmul: {name} must have two dimensions, got {list(x.shape)}")
    if a.dtype.is_float != b.dtype.is_float:
        raise TypeError(f"scaled_matmul: a and b must both be floats or both int8, got {a.dtype} and {b.dtype}")
    if b.shape[0] != a.shape[1]:
        shapes = _checks.describe(a=a, b=b)
        raise ValueError(f"scaled_matmul: b has inner size {b.shape[0]} but a has {a.shape[1]} ({shapes})")
    _checks.floating("scaled_matmul", a_scale=a_scale, b_scale=b_scale, bias=bias, out_dtype=out_dtype)
    _check_scale("a_scale", a_scale, a, 1)
    _check_scale("b_scale", b_scale, b, 0)
    _checks.shaped("scaled_matmul", b.shape[1:], "the columns of b", bias=bias)
    return [TensorSpec((a.shape[0], b.shape[1]), out_dtype or pt.bfloat16)], []


def _scaling(a: Array, b: Array, *scales: Array) -> Scaling:
    counts = [(scale.shape[0], x.shape[0]) for scale, x in zip(scales, (a, b), strict=True)]
    shared = tuple(-1 if count == 1 else 1 if count == rows else BLOCK for count, rows in counts)
    stepped = tuple(scale.shape[1] != 1 for scale in scales)
    return Scaling(shared, stepped, a.dtype.is_float or any(stepped) or a.shape[1] >= _EXACT_DEPTH)


def _forward(
    a: Array, b: Array, a_scale: Array, b_scale: Array, bias: Array | None, *, save: bool, out_dtype: pt.DType | None
) -> Any:
    c = host.empty((a.shape[0], b.shape[1]), out_dtype or pt.bfloat16)
    if not c.size:
        return [c], []
    a_scale, b_scale = (x.reshape(1, 1) if x.ndim < 2 else x for x in (a_scale, b_scale))
    # Both lie along k, since matrix instructions cannot transpose bytes.
    operands = kernels.Operands(with_padded_rows(a), with_padded_rows(b.mT), a_scale, b_scale.mT)
    kernels.scaled_gemm(operands, bias, out=c, scaling=_scaling(*operands), once=a.shape[0] <= 128)
    return [c], []


def _backward(grads: list[Any], residuals: list[Any], wanted: list[Any], **options: Any) -> Any:
    (dbias,) = allocate(wanted[4:])
    return [None, None, None, None, dbias and sum_into(grads[0], 0, dbias)]


_SCALED_MATMUL = host.Operator(
    "scaled_matmul",
    "a b a_scale b_scale bias?",
    {"out_dtype": pt.DType | None},
    _shapes,
    _forward,
    _backward,
    constant="a b a_scale b_scale",
)


def scaled_matmul(a: Any, b: Any, a_scale: Any, b_scale: Any, *, bias: Any = None, out_dtype: Any = None) -> Any:
    """`(a * a_scale) @ (b * b_scale) + bias`, for operands as `quantize` gives them. Only the bias has a gradient.

    Args:
        a: `[M, K]`, of an 8-bit float or int8.
        b: `[K, N]`, of any 8-bit float if a is one, else int8. The transpose of an `[N, K]` weight is fastest.
        a_scale: A scalar tensor, or `[M, 1]`, `[M, K/128]` or `[M/128, K/128]`. Division rounds up.
        b_scale: A scalar tensor, or `[1, N]`, `[K/128, N]` or `[K/128, N/128]`.
        bias: `[N]`, of any floating dtype.
        out_dtype: Of the result, `[M, N]`. By default bfloat16.
    """
    return _SCALED_MATMUL(a, b, a_scale, b_scale, bias, out_dtype)
