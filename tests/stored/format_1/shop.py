"""A user's kernels, as they were when `tuned.json` and `timeline.json` were written. Those name their lines."""

import pantile as pt


@pt.kernel("n -> n", schedule=pt.Schedule(tile={"n": 256}, warps=4))
def scale(x: pt.Tensor, y: pt.Tensor, factor: float, *, power: int = 1) -> None:
    n = pt.tile("n")
    y[n] = x[n] * factor * 2**power


@pt.kernel("m k, k n -> m n", schedule=pt.Schedule(tile={"m": 64, "n": 64, "k": 32}, warps=4, stages=2))
def matmul(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


@pt.kernel("m n -> m n")
def centre(x: pt.Tensor, y: pt.Tensor) -> None:
    m = pt.tile("m")
    row = x[m, :].astype(pt.float32)
    y[m, :] = pt.where(row > 0, pt.exp(row - pt.max(row, 1, keepdims=True)), 0)
