"""GEMM. Transposed views of its operands make it serve for its own gradients too."""

from __future__ import annotations

import pantile as pt
from pantile.ops import _tpu
from pantile.ops.gemm import schedules

_PARTIALS_AT_ONCE = 4


def accumulate(a: pt.Tile, b: pt.Tile, acc: pt.Tile, precision: str = "exact") -> pt.Tile:
    """`acc + a @ b`. In float32, one long chain of additions would lose bits that the result shows."""
    is_exact = a.dtype is pt.float32 and precision == "exact"
    return acc + pt.dot(a, b) if is_exact else pt.dot(a, b, acc, precision=precision)


def multiply(a: pt.Tensor, b: pt.Tensor, m: pt.Span, n: pt.Span, once: bool, precision: str = "exact") -> pt.Tile:
    acc = pt.zeros((m, n), pt.float32 if a.dtype.is_float else pt.int32)
    for k in pt.steps("k"):
        acc = accumulate(a[..., m, k], pt.load(b, (..., k, n), cache="once" if once else None), acc, precision)
    return acc


def _epilogue(
    acc: pt.Tile,
    m: pt.Span,
    n: pt.Span,
    bias: pt.Tensor | None,
    c: pt.Tensor,
    unactivated: pt.Tensor | None,
    activation: pt.Function | None,
    placed: bool,
) -> None:
    if bias is not None:
        acc += bias[n]
    if unactivated is not None:
        unactivated[..., m, n] = acc
    c[..., m, n] = acc if activation is None else activation(acc, m, n) if placed else activation(acc)


@pt.kernel("... m k, ... k n, n? -> ... m n, ... m n?", schedule=schedules.gemm)
def product(
    a: pt.Tensor,
    b: pt.Tensor,
    bias: pt.Tensor | None,
    c: pt.Tensor,
    unactivated: pt.Tensor | None,
    *,
    activation: pt.Function | None = None,
    placed: bool = False,
    once: bool = False,
    rows: int | None = None,
    precision: str = "exact",
) -> None:
    """The GEMM, under the name that timelines and exported files give it.

    With `placed`, the activation also gets the spans of its rows and columns. `rows` fixes a tile's height.
    """
    m, n = pt.tile("m n", size=(rows, None))
    _epilogue(multiply(a, b, m, n, once, precision), m, n, bias, c, unactivated, activation, placed)


invariant_gemm = product.using(schedules.invariant)
"""Never tuned. Each of its schedules adds along k in the same order."""


@pt.kernel("... p m n, n? -> ... m n, ... m n?")
def split_k_reduce(
    partials: pt.Tensor,
    bias: pt.Tensor | None,
    c: pt.Tensor,
    unactivated: pt.Tensor | None,
    *,
    activation: pt.Function | None = None,
    placed: bool = False,
) -> None:
    """Adds the partials in order. Several are loaded at once, since the time goes on latency."""
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), partials.dtype)
    for first in range(0, pt.size("p"), _PARTIALS_AT_ONCE):
        for partial in [partials[..., first + i, m, n] for i in range(_PARTIALS_AT_ONCE)]:
            acc += partial
    _epilogue(acc, m, n, bias, c, unactivated, activation, placed)


@pt.kernel("m n, m n -> m n", schedule=_tpu.rows)
def placed_gradient(
    unactivated: pt.Tensor, dy: pt.Tensor, dx: pt.Tensor, *, activation: pt.Function, placed: bool = True
) -> None:
    m, n = pt.tile("m n")
    y, grad, spans = unactivated[m, n].astype(pt.float32), dy[m, n], (m, n) if placed else ()
    dx[m, n] = grad * pt.with_derivative(activation, y, *spans)[1]
    pt.accumulate_gradients(activation, grad, y, *spans)
