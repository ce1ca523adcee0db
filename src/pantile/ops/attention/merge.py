"""`merge_attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops.attention import schedules
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

_PARTS = "... m d, ... m, ... m d, ... m"


def _shares(a: pt.Tile, b: pt.Tile) -> tuple[pt.Tile, pt.Tile, pt.Tile]:
    """Each part's share of the weights, and the LSE of both."""
    top = pt.maximum(a, b)
    shift = pt.where(top == -math.inf, 0.0, top)
    first, second = pt.exp(a - shift), pt.exp(b - shift)
    total = pt.where(top == -math.inf, 1.0, first + second)
    return first / total, second / total, top + pt.log(total)


def _part(out: pt.Tensor, lse: pt.Tensor, m: pt.Span) -> tuple[pt.Tile, pt.Tile]:
    """A part that saw no key is not read, whatever it holds."""
    level = lse[..., m][:, None]
    return pt.where(level == -math.inf, 0.0, out[..., m, :].astype(pt.float32)), level


@pt.kernel(f"{_PARTS} -> ... m d, ... m: float32", schedule=schedules.rows)
def merge(out_a: pt.Tensor, lse_a: pt.Tensor, out_b: pt.Tensor, lse_b: pt.Tensor, y: pt.Tensor, lse: pt.Tensor) -> None:
    m = pt.tile("m")
    (a, level_a), (b, level_b) = _part(out_a, lse_a, m), _part(out_b, lse_b, m)
    first, second, level = _shares(level_a, level_b)
    y[..., m, :] = a * first + b * second
    lse[..., m] = level[:, 0]


@pt.kernel(f"{_PARTS}, ... m d?, ... m? -> {_PARTS}", schedule=schedules.rows)
def merge_backward(
    out_a: pt.Tensor,
    lse_a: pt.Tensor,
    out_b: pt.Tensor,
    lse_b: pt.Tensor,
    dy: pt.Tensor | None,
    dlse: pt.Tensor | None,
    dout_a: pt.Tensor,
    dlse_a: pt.Tensor,
    dout_b: pt.Tensor,
    dlse_b: pt.Tensor,
) -> None:
    m = pt.tile("m")
    (a, level_a), (b, level_b) = _part(out_a, lse_a, m), _part(out_b, lse_b, m)
    grad = pt.zeros((m, pt.span("d")), pt.float32) if dy is None else dy[..., m, :]
    both = 0.0 if dlse is None else dlse[..., m][:, None]
    first, second, _ = _shares(level_a, level_b)
    tilt = pt.sum(grad * (a - b), 1, keepdims=True) * first * second
    dout_a[..., m, :], dout_b[..., m, :] = grad * first, grad * second
    dlse_a[..., m], dlse_b[..., m] = (both * first + tilt)[:, 0], (both * second - tilt)[:, 0]


def _shapes(out_a: TensorSpec, lse_a: TensorSpec, out_b: TensorSpec, lse_b: TensorSpec) -> Any:
    _checks.floating("merge_attention", out_a=out_a)
    _checks.same_dtype("merge_attention", out_a=out_a, out_b=out_b)
    if out_a.ndim not in (3, 4):
        raise ValueError(f"merge_attention: out_a must be [B, S, H, D] or [T, H, D], got {list(out_a.shape)}")
    *batch, length, heads, _ = out_a.shape
    _checks.shaped("merge_attention", out_a.shape, "out_a", out_b=out_b)
    _checks.shaped("merge_attention", (*batch, heads, length), "out_a", lse_a=lse_a, lse_b=lse_b)
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        if lse.dtype is not pt.float32:
            raise TypeError(f"merge_attention: {name} must be float32, got {lse.dtype}")
    return [TensorSpec(x.shape, x.dtype) for x in (out_a, lse_a)], [out_a, lse_a, out_b, lse_b]


def _by_heads(arrays: Sequence[Array | None]) -> tuple[Array | None, ...]:
    """Views of outputs and LSEs, which alternate, with heads before tokens."""
    return tuple(x if x is None or place % 2 else x.transpose(-3, -2) for place, x in enumerate(arrays))


def _forward(*parts: Array, save: bool) -> Any:
    results = [host.empty(x.shape, x.dtype) for x in parts[:2]]
    merge(*_by_heads(parts), out=_by_heads(results))
    return results, parts


def _backward(grads: Sequence[Array | None], parts: Sequence[Array], wanted: Sequence[TensorSpec | None]) -> Any:
    results = [host.empty(x.shape, x.dtype) for x in parts]
    merge_backward(*_by_heads([*parts, *grads]), out=_by_heads(results))
    return results


_MERGE = host.Operator("merge_attention", "out_a lse_a out_b lse_b", {}, _shapes, _forward, _backward)


def merge_attention(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Any:
    """Joins the attention of the same queries over two sets of keys. Returns `(out, lse)` over both.

    Args:
        out_a, out_b: `[B, S, H, D]` or `[T, H, D]`, of one dtype. A row whose LSE is -inf is ignored.
        lse_a, lse_b: float32 `[B, H, S]` or `[H, T]`, as `attention(..., return_lse=True)` gives.
    """
    return _MERGE(out_a, lse_a, out_b, lse_b)
