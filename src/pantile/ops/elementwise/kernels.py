"""Kernels that work element by element. Contiguous tensors arrive as one long row."""

from __future__ import annotations

import pantile as pt
from pantile.ops import _tpu
from pantile.ops.quantization.kernels import Block, one_pass, store_quantized, tile_of_blocks


@pt.kernel("... m n, ... m n -> ... m n", schedule=_tpu.rows)
def add(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    c[..., m, n] = a[..., m, n] + b[..., m, n]


@pt.kernel("... m n, ... m n -> ... m n", schedule=_tpu.rows)
def gated(gate: pt.Tensor, up: pt.Tensor, y: pt.Tensor, *, activation: pt.Function) -> None:
    m, n = pt.tile("m n")
    y[..., m, n] = activation(gate[..., m, n].astype(pt.float32)) * up[..., m, n]


@pt.kernel("... m n, ... m n -> ... m n, ... i j", schedule=one_pass)
def gated_quantized(
    gate: pt.Tensor, up: pt.Tensor, q: pt.Tensor, scale: pt.Tensor, *, activation: pt.Function, block: Block
) -> None:
    m, n = pt.tile("m"), tile_of_blocks("n", block[1], whole=block[1] < 0)
    y = activation(gate[..., m, n].astype(pt.float32)) * up[..., m, n]
    store_quantized(y.astype(gate.dtype), q, scale, m, n, block)


@pt.kernel("... m n, ... m n?, ... m n -> ... m n?, ... m n?", schedule=_tpu.rows)
def gated_backward(
    gate: pt.Tensor,
    up: pt.Tensor | None,
    dy: pt.Tensor,
    dgate: pt.Tensor | None,
    dup: pt.Tensor | None,
    *,
    activation: pt.Function,
) -> None:
    """Without `up`, the gradient of the activation alone."""
    m, n = pt.tile("m n")
    value, slope = pt.with_derivative(activation, gate[..., m, n].astype(pt.float32))
    grad = dy[..., m, n]
    if dgate is not None:
        dgate[..., m, n] = grad * slope if up is None else grad * up[..., m, n] * slope
    if dup is not None:
        dup[..., m, n] = grad * value
