"""`softmax`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import as_rows, fits_whole, row_parts
from pantile.ops.softmax import kernels, schedules
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec


def _along(dim: int, *arrays: Array) -> list[Array]:
    return as_rows(*(array.movedim(dim, -1) if array.ndim else array[None] for array in arrays))


def _partials_shape(rows: Array) -> tuple[int, ...]:
    """Of the partials that programs leave for each other. It ends in 1 if each has rows of its own."""
    count = min(row_parts(rows, schedules.LEAST_SPLIT), schedules.MOST_SPLITS)
    return (*rows.shape[:-1], 1 << count.bit_length() - 1)  # the partials are loaded whole, so each count is compiled


def _shapes(x: TensorSpec, *, dim: int) -> Any:
    _checks.floating("softmax", x=x)
    _checks.axis("softmax", x, dim)
    y = TensorSpec(x.shape, x.dtype)
    return [y], [y]


def _forward(x: Array, *, save: bool, dim: int) -> Any:
    y = host.empty(x.shape, x.dtype)
    rows, out = _along(dim, x, y)
    if fits_whole(rows, schedules.LONGEST):
        kernels.softmax(rows, out=out)
    elif (shape := _partials_shape(rows))[-1] == 1:
        kernels.softmax_stepped(rows, out=out)
    else:
        row_maxes, row_sums = host.empty(shape, pt.float32), host.empty(shape, pt.float32)
        kernels.softmax_partials(rows, out=(row_maxes, row_sums))
        kernels.softmax_from_partials(rows, row_maxes, row_sums, out=out)
    return [y], [y]


def _backward(grads: Sequence[Any], residuals: Sequence[Any], wanted: Sequence[Any], *, dim: int) -> Any:
    dx = host.empty(wanted[0].shape, wanted[0].dtype)
    y, dy, out = _along(dim, residuals[0], grads[0], dx)
    if fits_whole(y, schedules.LONGEST):
        kernels.softmax_backward(y, dy, out=out)
    elif (shape := _partials_shape(y))[-1] == 1:
        kernels.softmax_backward_stepped(y, dy, out=out)
    else:
        sums = [host.empty(shape, pt.float32) if i == 0 or y.dtype is pt.float32 else None for i in range(3)]
        kernels.softmax_backward_partials(y, dy, out=sums)
        kernels.softmax_backward_from_partials(y, dy, *sums, out=out)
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
