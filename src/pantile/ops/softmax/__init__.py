"""`softmax`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pantile.ops import _checks
from pantile.ops._rows import LONGEST, as_rows, fits_cluster, fits_whole
from pantile.ops.softmax import kernels
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec


def _along(dim: int, *arrays: Array) -> list[Array]:
    return as_rows(*(array.movedim(dim, -1) if array.ndim else array[None] for array in arrays))


def _shapes(x: TensorSpec, *, dim: int) -> Any:
    _checks.floating("softmax", x=x)
    _checks.axis("softmax", x, dim)
    y = TensorSpec(x.shape, x.dtype)
    return [y], [y]


def _forward(x: Array, *, save: bool, dim: int) -> Any:
    y = host.empty(x.shape, x.dtype)
    rows, out = _along(dim, x, y)
    if fits_whole(rows, LONGEST) or (fits_cluster(rows) and fits_cluster(out)):
        kernels.softmax(rows, out=out)
    else:
        kernels.softmax_stepped(rows, out=out)
    return [y], [y]


def _backward(grads: Sequence[Any], residuals: Sequence[Any], wanted: Sequence[Any], *, dim: int) -> Any:
    dx = host.empty(wanted[0].shape, wanted[0].dtype)
    y, dy, out = _along(dim, residuals[0], grads[0], dx)
    if fits_whole(y, LONGEST) or (fits_cluster(y, dy) and fits_cluster(out)):
        kernels.softmax_backward(y, dy, out=out)
    else:
        kernels.softmax_backward_stepped(y, dy, out=out)
    return [dx]


_SOFTMAX = host.Operator(
    "softmax",
    "x",
    {"dim": int},
    _shapes,
    _forward,
    _backward,
    batched=lambda x, dim: "" if dim in (0, -x.ndim) else "x",
)


def softmax(x: Any, dim: int = -1) -> Any:
    """`exp(x) / sum(exp(x))` along `dim`, with the shape and dtype of x. A row of all -inf gives zeros."""
    return _SOFTMAX(x, dim)
