"""Plain forward kernels, whose derived backward passes are timed."""

import pantile as pt


@pt.kernel("m n, n -> m n")
def rms_norm(x: pt.Tensor, weight: pt.Tensor, y: pt.Tensor, eps: float) -> None:
    m = pt.tile("m")
    rows = x[m, :]
    y[m, :] = rows * pt.rsqrt(pt.sum(rows * rows, 1, keepdims=True) / pt.size("n") + eps) * weight[:][None, :]


@pt.kernel("m n, m n -> m n")
def silu_mul(gate: pt.Tensor, up: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    z = gate[m, n]
    y[m, n] = z * pt.sigmoid(z) * up[m, n]


@pt.kernel("m k, n k, n -> m n")
def linear_silu(x: pt.Tensor, w: pt.Tensor, bias: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[n, k].T, acc)
    z = acc + bias[n][None, :]
    y[m, n] = z * pt.sigmoid(z)
