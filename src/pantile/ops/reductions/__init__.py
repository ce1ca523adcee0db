"""`sum`, and the sums that other operators' gradients need."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import as_rows
from pantile.ops.reductions import kernels
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec


def sum_into(x: Array, axis: int, total: Array) -> Array:
    """Sums along an axis into `total`, which has the shape of x without it."""
    rows, out = as_rows(x.movedim(axis, -1), total[..., None])
    kernels.sum_rows(rows, out=out[..., 0])
    return total


def sum_to(x: Array, spec: TensorSpec) -> Array:
    """Undoes a broadcast from `spec`: sums, in float32, over the axes that it added."""
    shape = (1,) * (x.ndim - spec.ndim) + spec.shape
    summed = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    if not summed:
        return x.reshape(spec.shape)
    result = host.empty(spec.shape, spec.dtype)
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    x, sizes = x.permute(*kept, *summed), [x.shape[axis] for axis in kept]
    while (merged := x.view(*sizes, math.prod(x.shape[len(kept) :]))) is None:
        x = sum_into(x, -1, host.empty(x.shape[:-1], pt.float32))
    sum_into(merged, -1, result.reshape(sizes))
    return result


def _shapes(x: TensorSpec, *, dim: int) -> Any:
    _checks.floating("sum", x=x)
    axis = _checks.axis("sum", x, dim)
    return [TensorSpec(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)], []


def _forward(x: Array, *, save: bool, dim: int) -> Any:
    x = x if x.ndim else x[None]
    return [sum_into(x, dim, host.empty(x.movedim(dim, -1).shape[:-1], x.dtype))], []


def _backward(grads: list[Any], residuals: list[Any], wanted: list[Any], *, dim: int) -> Any:
    shape = wanted[0].shape
    return [grads[0][..., None].movedim(-1, dim).expand(shape) if shape else grads[0]]


_SUM = host.Operator(
    "sum", "x", {"dim": int}, _shapes, _forward, _backward, batched=lambda x, dim: "" if dim in (0, -x.ndim) else "x"
)


def sum(x: Any, dim: int = -1) -> Any:
    """The sum along `dim`, which is removed from the shape. It is kept in float32 and rounded to the dtype of x."""
    return _SUM(x, dim)
