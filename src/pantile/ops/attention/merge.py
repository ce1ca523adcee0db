"""`merge_attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _checks
from pantile.ops._online_softmax import OnlineSoftmax, weights
from pantile.ops.attention import schedules
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec


@pt.bundle("... m d, ... m, ... m d, ... m")
class Pair(NamedTuple):
    """The attention of the same queries over two sets of keys."""

    out_a: Any
    lse_a: Any
    out_b: Any
    lse_b: Any

    def merged(self, m: pt.Span) -> tuple[list[pt.Tile], list[pt.Tile], pt.Tile]:
        """Each side's output and its share of the weights, and the LSE of both. A side with no key counts as 0."""
        a, b = (OnlineSoftmax(lse[..., m][:, None], 1.0) for lse in (self.lse_a, self.lse_b))
        sides = (a, self.out_a), (b, self.out_b)
        outputs = [pt.where(x.row_max == -math.inf, 0.0, out[..., m, :].astype(pt.float32)) for x, out in sides]
        both = a.merge(b, 1)
        return outputs, [weights(x.row_max, both.row_max) * both.normalizer() for x in (a, b)], both.lse()


@pt.kernel("Pair -> ... m d, ... m: float32", schedule=schedules.rows)
def merge(pair: Pair, y: pt.Tensor, lse: pt.Tensor) -> None:
    m = pt.tile("m")
    (a, b), (first, second), level = pair.merged(m)
    y[..., m, :], lse[..., m] = a * first + b * second, level


@pt.kernel("Pair, ... m d?, ... m? -> ... m d, ... m, ... m d, ... m", schedule=schedules.rows)
def merge_backward(
    pair: Pair,
    dy: pt.Tensor | None,
    dlse: pt.Tensor | None,
    dout_a: pt.Tensor,
    dlse_a: pt.Tensor,
    dout_b: pt.Tensor,
    dlse_b: pt.Tensor,
) -> None:
    m = pt.tile("m")
    (a, b), (first, second), _ = pair.merged(m)
    grad = pt.zeros((m, pt.span("d")), pt.float32) if dy is None else dy[..., m, :]
    both = 0.0 if dlse is None else dlse[..., m][:, None]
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
    _checks.dtypes("merge_attention", [pt.float32], lse_a=lse_a, lse_b=lse_b)
    return [TensorSpec(x.shape, x.dtype) for x in (out_a, lse_a)], [out_a, lse_a, out_b, lse_b]


def _by_heads(arrays: Sequence[Array | None]) -> tuple[Array | None, ...]:
    """Views of outputs and LSEs, which alternate, with heads before tokens."""
    return tuple(x if x is None or place % 2 else x.transpose(-3, -2) for place, x in enumerate(arrays))


def _forward(*partials: Array, save: bool) -> Any:
    results = [host.empty(x.shape, x.dtype) for x in partials[:2]]
    merge(Pair(*_by_heads(partials)), out=_by_heads(results))
    return results, partials


def _backward(grads: Sequence[Array | None], partials: Sequence[Array], wanted: Sequence[TensorSpec | None]) -> Any:
    results = [host.empty(x.shape, x.dtype) for x in partials]
    merge_backward(Pair(*_by_heads(partials)), *_by_heads(grads), out=_by_heads(results))
    return results


_MERGE = host.Operator("merge_attention", "out_a lse_a out_b lse_b", {}, _shapes, _forward, _backward)


def merge_attention(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Any:
    """Joins the attention of the same queries over two sets of keys. Returns `(out, lse)` over both.

    Args:
        out_a, out_b: `[B, S, H, D]` or `[T, H, D]`, of one dtype. A row whose LSE is -inf is ignored.
        lse_a, lse_b: float32 `[B, H, S]` or `[H, T]`, as `attention(..., return_lse=True)` gives.
    """
    return _MERGE(out_a, lse_a, out_b, lse_b)
