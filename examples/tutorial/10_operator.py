"""A new operator with its gradient: dynamic tanh, `weight * tanh(alpha * x)`, which can stand in for a norm.

A bare kernel has no gradient, and breaks a `torch.compile` graph. An operator works under autograd, `torch.compile` and
JAX. Each step is its forward and backward passes together.
"""

import torch
from lesson import Lesson, Step

import pantile as pt
from pantile import host

M, N = 16384, 4096
ALPHA = 0.5
ELEMENTS = pt.Schedule(tile={"m": 2, "n": 1024}, warps=4)
COLUMNS = pt.Schedule(tile={"m": 16, "n": 256}, warps=8, stages=1)


def squash(x: pt.Tile, alpha: pt.Tile) -> pt.Tile:
    return pt.tanh(alpha * x, fast=x.dtype is pt.bfloat16)  # the one instruction has more bits than bfloat16


@pt.kernel("m n, n -> m n", schedule=ELEMENTS)
def dyt_forward(x: pt.Tensor, weight: pt.Tensor, y: pt.Tensor, alpha: float) -> None:
    m, n = pt.tile("m n")
    y[m, n] = squash(x[m, n], alpha) * weight[n]


# Every row adds to the weight's gradient. `pt.split` deals the rows to as many programs as `partials` has rows, and
# each leaves its sum there: unlike atomics, that gives the same bits every time. `dx` is made only if it is passed.
@pt.kernel("m n, n, m n -> p n: float32, m n?", schedule=COLUMNS)
def dyt_backward(
    x: pt.Tensor, weight: pt.Tensor, dy: pt.Tensor, partials: pt.Tensor, dx: pt.Tensor | None, alpha: float
) -> None:
    (part, rows), n = pt.split("m", over="p"), pt.tile("n")
    gain, acc = weight[n] * alpha, pt.zeros((pt.tile_size("m"), n), pt.float32)
    for m in pt.steps(rows):
        t, grad = squash(x[m, n], alpha), dy[m, n]
        acc += grad * t
        if dx is not None:
            dx[m, n] = grad * gain * (1 - t * t)
    partials[part, n] = pt.sum(acc, 0)


@pt.kernel("m n, n, m n -> m n", schedule=ELEMENTS)
def dyt_input_gradient(x: pt.Tensor, weight: pt.Tensor, dy: pt.Tensor, dx: pt.Tensor, alpha: float) -> None:
    m, n = pt.tile("m n")
    t = squash(x[m, n], alpha)
    dx[m, n] = dy[m, n] * (weight[n] * alpha) * (1 - t * t)


# An operator is three functions. The first checks the call, and says what it returns and what its backward pass keeps.
def shapes(x, weight, **options):
    if x.ndim == 0 or weight.shape != x.shape[-1:]:
        raise ValueError(f"dyt: weight must have one element for each column of x, got {weight.shape} and {x.shape}")
    return [pt.TensorSpec(x.shape, x.dtype)], [x, weight]


# The others launch kernels on arrays that have no data. They run once for each kind of call, which is then replayed.
def forward(x, weight, *, save, alpha, **options):
    return [dyt_forward(x.flatten(0, -2), weight, alpha).reshape(x.shape)], [x, weight]


def backward(grads, residuals, wanted, *, alpha, parts, fused):
    x, weight, dy = residuals[0].flatten(0, -2), residuals[1], grads[0].flatten(0, -2)
    if wanted[1] is None:
        return [dyt_input_gradient(x, weight, dy, alpha).reshape(wanted[0].shape), None]
    partials = host.empty((min(parts, pt.cdiv(x.shape[0], 16)), x.shape[1]), pt.float32)
    dx = wanted[0] and (host.empty(x.shape, x.dtype) if fused else dyt_input_gradient(x, weight, dy, alpha))
    dyt_backward(x, weight, dy, alpha, out=(partials, dx if fused else None))
    return [dx and dx.reshape(wanted[0].shape), pt.ops.sum(partials, 0)]  # host code may call operators too


DYT = host.Operator("dyt", "x weight", {"alpha": float, "parts": int, "fused": bool}, shapes, forward, backward)


# With one part, 16 programs walk down all the rows, and most of the GPU is idle. With 32, there are enough to fill it.
# `fused` makes both gradients from one read of x and dy.
def dyt(x, weight, alpha=ALPHA, *, parts=32, fused=True):
    return DYT(x, weight, alpha, parts, fused)


def reference(x, weight):
    return weight * torch.tanh(ALPHA * x)


LESSON = Lesson(
    "operator",
    inputs=lambda m, n: [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((m, n), (n,))],
    real=(M, N),
    small=(37, 264),
    reference=reference,
    peer=("PyTorch's autograd", reference),
    work=(10 * M * N, "GB/s"),
    steps=[
        Step("A kernel for each gradient", lambda x, weight: dyt(x, weight, parts=1, fused=False), 14 * M * N),
        Step("A split reduction", lambda x, weight: dyt(x, weight, fused=False), 14 * M * N),
        Step("One kernel for both", dyt, 10 * M * N),
    ],
)

if __name__ == "__main__":
    LESSON.main()
