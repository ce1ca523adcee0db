"""`matmul` and `linear`."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops import _activations, _checks, _tpu
from pantile.ops._rows import allocate, allocate_outputs, by_columns, merge_leading
from pantile.ops.elementwise import gated_gradients
from pantile.ops.gemm import kernels
from pantile.ops.reductions import sum_into, sum_to
from pantile.runtime import host
from pantile.runtime.array import padded
from pantile.runtime.host import Array, Specs, TensorSpec

Activation = str | pt.Function | None


def packed(x: Array, reuse: int, inner: int = -1) -> Array:
    """x, or a copy of it in aligned rows if tensor cores would otherwise wait for it.

    Each element is used `reuse` times. `inner` is the axis that the GEMM sums over.
    Tensor cores take bytes only in rows that run along it.
    """
    if _tpu.on_tpu():
        return x
    vector, transposed = 16 // x.dtype.bytes, inner == -2 if x.dtype.bytes == 1 else by_columns(x.strides)
    source = x.mT if transposed else x
    *outer, step = source.strides
    regular = x.aligned and step == 1 and outer[-1] > 0 and all(stride % vector == 0 for stride in outer)
    if regular or not (host.target() and reuse >= 128 and x.size * reuse >= 1 << 24):
        return x
    copy = host.copy(source, padded(source.shape, x.dtype))
    return copy.mT if transposed else copy


def _for_tf32(a: Array, b: Array) -> tuple[Array, Array]:
    """wgmma takes one operand from registers, and reads TF32 in shared memory only in rows that run along k."""
    target, (m, k), n = host.target(), a.shape[-2:], b.shape[-1]
    if not (target and target.has_async_mma and by_columns(a.strides)) or by_columns(b.strides):
        return a, b
    if min(m, n, 2 * k) < 64 or a.size * n < 1 << 26:
        return a, b
    if a.size < b.size:
        return host.copy(a, padded(a.shape, a.dtype)), b
    return a, host.copy(b.mT, padded(b.mT.shape, b.dtype)).mT


def _is_placed(activation: Activation) -> bool:
    """Whether an activation takes the spans of its rows and columns."""
    if not isinstance(activation, pt.Function):
        return False
    names = _activations.operands(activation)
    if len(names) not in (0, 1, 3):
        raise TypeError(
            f"linear: activation must take (y) or (y, rows, columns), and its tensors through bind, "
            f"got {activation.__name__}({', '.join(names)})"
        )
    return len(names) == 3


def multiply(
    a: Array,
    b: Array,
    c: Array,
    bias: Array | None = None,
    activation: pt.Function | None = None,
    unactivated: Array | None = None,
    *,
    invariant: bool = False,
) -> Array:
    """`c = activation(a @ b + bias)`, for operands of two or more dimensions. The outputs are contiguous."""
    (*batch, m, n), k = c.shape, a.shape[-1]
    outputs = [c] if unactivated is None else [c, unactivated]
    if math.prod(b.shape[:-2]) == 1 and (rows := a.view(math.prod(batch) * m, k)) is not None:
        outputs = [output.reshape(rows.shape[0], n) for output in outputs]
        a, b = packed(rows, n), packed(b.reshape(k, n), rows.shape[0], -2)
    else:
        a, b = packed(a, n).expand(*batch, m, k), packed(b, m, -2).expand(*batch, k, n)
        a, b, *outputs = merge_leading([a, b, *outputs], 2)
    *batch, m, n = outputs[0].shape
    epilogue = {"out": (*outputs, None)[:2], "activation": activation, "placed": _is_placed(activation)}
    if invariant:  # the interpreter's BLAS orders a sum by the number of rows, so it gets one at a time
        kernels.invariant_gemm(a, b, bias, **epilogue, rows=None if host.target() else 1)
    else:  # with so few rows one program alone reads each tile of b, which then need not stay in L2
        precision = host.precision(a.dtype)
        a, b = _for_tf32(a, b) if precision == "tf32" else (a, b)
        kernels.product(a, b, bias, **epilogue, once=m <= 128, precision=precision)
    return c


def _gradient(a: Array, b: Array, spec: TensorSpec, invariant: bool = False) -> Array:
    """`a @ b`, summed over the batch dimensions that an operand like `spec` was broadcast along."""
    m, n = a.shape[-2], b.shape[-1]
    shape = (*_checks.broadcast("matmul", a.shape[:-2], b.shape[:-2]), m, n)
    result = host.empty(spec.shape, spec.dtype)
    if math.prod(shape) == result.size:
        multiply(a, b, result.reshape(shape), invariant=invariant)
    elif math.prod(spec.shape[:-2]) == 1:  # the whole batch joins the inner dimension
        multiply(a.mT.flatten(0, -2).mT, b.flatten(0, -2), result.reshape(m, n))
    else:
        result = sum_to(multiply(a, b, host.empty(shape, pt.float32)), spec)
    return result


def _matrices(a: Array, b: Array, c: Array) -> tuple[Array, Array, Array]:
    """A vector becomes a row on the left, and a column on the right."""
    if b.ndim == 1:
        b, c = b[:, None], c[..., None]
    return (a[None], b, c[..., None, :]) if a.ndim == 1 else (a, b, c)


def _matmul_shapes(a: TensorSpec, b: TensorSpec, *, out_dtype: pt.DType | None, batch_invariant: bool) -> Any:
    _checks.dtypes("matmul", (*_checks.FLOATS, pt.int8), a=a)
    _checks.same_dtype("matmul", a=a, b=b)
    _checks.not_scalar("matmul", a=a, b=b)
    if (inner := b.shape[-min(b.ndim, 2)]) != a.shape[-1]:
        raise ValueError(f"matmul: b has inner size {inner} but a has {a.shape[-1]} ({_checks.describe(a=a, b=b)})")
    allowed = _checks.FLOATS if a.dtype.is_float else (pt.int32,)
    if out_dtype not in (None, *allowed):
        choices = " or ".join(dtype.name for dtype in allowed)
        raise TypeError(f"matmul: out_dtype must be {choices} for {a.dtype} operands, got {out_dtype}")
    batch = _checks.broadcast("matmul", a.shape[:-2], b.shape[:-2], a=a, b=b)
    dtype = out_dtype or (a.dtype if a.dtype.is_float else pt.int32)
    return [TensorSpec((*batch, *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1]), dtype)], [a, b]


def _matmul_forward(a: Array, b: Array, *, save: bool, **options: Any) -> Any:
    (c,) = allocate_outputs(_matmul_shapes, a, b, **options)
    multiply(*_matrices(a, b, c), invariant=options["batch_invariant"])
    return [c], [a, b]


def _matmul_backward(grads: list[Any], residuals: list[Any], wanted: Specs, *, batch_invariant: bool, **_: Any) -> Any:
    (dc,), (a, b) = grads, residuals
    a, b, dc = _matrices(a, b, dc if dc.dtype is a.dtype else host.copy(dc, dtype=a.dtype))
    da = wanted[0] and _gradient(dc, b.mT, wanted[0], batch_invariant)
    return [da, wanted[1] and _gradient(a.mT, dc, wanted[1])]


def _linear_shapes(
    x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None, *, activation: Activation, batch_invariant: bool
) -> Any:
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
    _is_placed(activation)
    shape = (*x.shape[:-1], weight.shape[0])
    return [TensorSpec(shape, x.dtype)], [x, weight, None if activation is None else TensorSpec(shape, x.dtype)]


def _linear_forward(
    x: Array, weight: Array, bias: Array | None, *, save: bool, activation: Activation, batch_invariant: bool
) -> Any:
    y = host.empty((*x.shape[:-1], weight.shape[0]), x.dtype)
    unactivated = host.empty(y.shape, y.dtype) if save and activation is not None else None
    rows = x.flatten(0, -2)  # a copy costs less than tiles that are mostly empty, as a strided batch can leave them
    outputs = y.flatten(0, -2), unactivated and unactivated.flatten(0, -2)
    function = _activations.find(activation, x.dtype)
    multiply(rows, weight.mT, outputs[0], bias, function, outputs[1], invariant=batch_invariant)
    return [y], [x, weight, unactivated]


def _linear_backward(
    grads: list[Any], residuals: list[Any], wanted: Specs, *, activation: Activation, batch_invariant: bool
) -> Any:
    (dy,), (x, weight, unactivated) = grads, residuals
    if (placed := _is_placed(activation)) or host.is_learning(activation):
        rows = unactivated.flatten(0, -2), dy.flatten(0, -2)
        dy = kernels.placed_gradient(*rows, activation=activation, placed=placed)
    elif activation is not None:
        function = _activations.find(activation, x.dtype)
        dy, _ = gated_gradients(unactivated, None, dy, [unactivated.spec(), None], function)
    dy = packed(dy.flatten(0, -2), x.shape[-1])
    dx, dweight, dbias = allocate(wanted)
    if dx is not None:
        multiply(dy, weight, dx.flatten(0, -2), invariant=batch_invariant)
    if dweight is not None:
        multiply(dy.mT, x.flatten(0, -2), dweight)
    return [dx, dweight, dbias and sum_into(dy, 0, dbias)]


_MATMUL = host.Operator(
    "matmul",
    "a b",
    {"out_dtype": pt.DType | None, "batch_invariant": bool},
    _matmul_shapes,
    _matmul_forward,
    _matmul_backward,
    autocast=True,
    batched=lambda a, b, **_: "a" if b.ndim <= 2 else "a b" if a.ndim == b.ndim else "",
)
_LINEAR = host.Operator(
    "linear",
    "x weight bias?",
    {"activation": pt.Function | None, "batch_invariant": bool},
    _linear_shapes,
    _linear_forward,
    _linear_backward,
    autocast=True,
    learns="activation",
    batched=lambda *specs, activation, **_: "" if isinstance(activation, pt.Function) else "x",  # it may see its rows
)


def matmul(a: Any, b: Any, *, out_dtype: Any = None, batch_invariant: bool = False) -> Any:
    """`a @ b`, summed in float32, or exactly in int32 for int8 operands.

    Args:
        a: `[..., M, K]` or `[K]`.
        b: `[..., K, N]` or `[K]`, of the same dtype. Batch dimensions broadcast, and a vector's is dropped from
            the result, as in PyTorch.
        out_dtype: Of the result, `[..., M, N]`. By default the operands', or int32 for int8.
        batch_invariant: Whether a row's result keeps its bits whatever the other rows are, and however many.
    """
    return _MATMUL(a, b, out_dtype, batch_invariant)


def linear(
    x: Any, weight: Any, bias: Any = None, *, activation: Activation = None, batch_invariant: bool = False
) -> Any:
    """`activation(x @ weight.T + bias)`, with shape `[..., N]` and the dtype of x.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, of the same dtype.
        bias: `[N]`, of any floating dtype.
        activation: "relu", "relu2", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", or a `pt.function` that maps
            a float32 tile element by element. Its gradient is derived from its code. If it takes `(y, rows, columns)`
            it also gets the tile's spans, with which to index the tensors that are bound to it, and these get gradients
            too. Rows are counted through all the leading dimensions of x.
        batch_invariant: Whether a row's result keeps its bits whatever the other rows are, and however many.
    """
    return _LINEAR(x, weight, bias, activation, batch_invariant)
