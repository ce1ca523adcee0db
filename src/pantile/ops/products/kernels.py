"""The matrix product. Transposed views of its operands make it serve for its own gradients too."""

from __future__ import annotations

import pantile as pt
from pantile.ops.products import schedules


@pt.kernel("... m k, ... k n, n? -> ... m n, ... m n?", schedule=schedules.product)
def product(
    a: pt.Tensor,
    b: pt.Tensor,
    bias: pt.Tensor | None,
    c: pt.Tensor,
    unactivated: pt.Tensor | None,
    *,
    activation: pt.Function | None = None,
) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32 if a.dtype.is_float else pt.int32)
    for k in pt.steps("k"):
        if a.dtype is pt.float32:  # one long chain of additions would lose bits that float32 results show
            acc += pt.dot(a[..., m, k], b[..., k, n])
        else:
            acc = pt.dot(a[..., m, k], b[..., k, n], acc)
    if bias is not None:
        acc += bias[n]
    if unactivated is not None:
        unactivated[..., m, n] = acc
    c[..., m, n] = acc if activation is None else activation(acc)
