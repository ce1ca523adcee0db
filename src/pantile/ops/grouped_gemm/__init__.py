"""`grouped_matmul`."""

from __future__ import annotations

from typing import Any

from pantile.ops import _checks
from pantile.ops._rows import allocate
from pantile.ops.grouped_gemm import kernels
from pantile.ops.grouped_gemm.tiles import Groups
from pantile.runtime import host
from pantile.runtime.host import Array, Specs, TensorSpec


def _shapes(a: TensorSpec, b: TensorSpec, offsets: TensorSpec) -> Any:
    _checks.floating("grouped_matmul", a=a)
    _checks.same_dtype("grouped_matmul", a=a, b=b)
    _checks.indices("grouped_matmul", offsets=offsets)
    _checks.rank("grouped_matmul", "[M, K]", a=a)
    if b.ndim != 3 or b.shape[1] != a.shape[1]:
        shapes = _checks.describe(a=a, b=b)
        raise ValueError(f"grouped_matmul: b must have shape [E, {a.shape[1]}, N] to match a ({shapes})")
    _checks.countable("grouped_matmul", "rows", a=a.shape[0])
    _checks.shaped("grouped_matmul", b.shape[:1], "the groups of b", offsets=offsets)
    return [TensorSpec((a.shape[0], b.shape[2]), a.dtype)], [a, b, offsets]


def _forward(a: Array, b: Array, offsets: Array, *, save: bool) -> Any:
    c = host.empty((a.shape[0], b.shape[2]), a.dtype)
    groups = Groups(offsets, a.shape[0], a.dtype, rest=True, result=c)
    kernels.grouped_gemm(a, b, groups.tiles, out=c, height=groups.height)
    return [c], [a, b, offsets]


def _backward(grads: list[Any], residuals: list[Any], wanted: Specs) -> Any:
    (dc,), (a, b, offsets) = grads, residuals
    (da, db, _), dc = allocate(wanted), dc.contiguous()
    groups = Groups(offsets, a.shape[0], a.dtype, rest=True, result=da)
    if da is not None:
        kernels.grouped_gemm(dc, b.mT, groups.tiles, out=da, height=groups.height)
    if db is not None:
        kernels.grouped_outer(a, dc, groups.bounds, out=db)
    return [da, db, None]


_GROUPED_MATMUL = host.Operator("grouped_matmul", "a b offsets", {}, _shapes, _forward, _backward, autocast="a b")


def grouped_matmul(a: Any, b: Any, offsets: Any) -> Any:
    """Multiplies each group of rows by its own matrix: `a[offsets[e - 1]:offsets[e]] @ b[e]`, as `[M, N]`.

    Args:
        a: `[M, K]`.
        b: `[E, K, N]`, of the same dtype.
        offsets: `[E]`, int32 or int64: where each group ends. Rows after the last group give zeros. Offsets that fall
            or leave `0..M` raise: on a GPU, where they are read only on the device, at a later call.
    """
    return _GROUPED_MATMUL(a, b, offsets)
