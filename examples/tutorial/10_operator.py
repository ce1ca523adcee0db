"""A new operator with its gradient: dynamic tanh, `weight * tanh(alpha * x)`, which can stand in for a norm.

A kernel is already an operator under autograd, `torch.compile` and JAX, and the compiler derives its backward pass.
Each step is its forward and backward passes together.
"""

import torch
from lesson import Lesson, Step

import pantile as pt

M, N = 16384, 4096
ALPHA = 0.5


@pt.kernel("m n -> m n")
def squash(x: pt.Tensor, t: pt.Tensor, alpha: float) -> None:
    m, n = pt.tile("m n")
    t[m, n] = pt.tanh(alpha * x[m, n])


@pt.kernel("m n, n -> m n")
def scale(t: pt.Tensor, weight: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    y[m, n] = t[m, n] * weight[n]


# Autograd chains kernels as it does PyTorch's own operators. It keeps each one's inputs, so `t` is written and read
# twice, and its gradient goes through memory too.
def chained(x, weight):
    return scale(squash(x, ALPHA), weight)


# Fused, only x and the weight are kept, and the backward kernel computes the tanh again. Every row adds to the weight's
# gradient: each program of that kernel sums its share of the rows in registers while it stores their gradients, and a
# second kernel adds the partials in order. Unlike atomics, that gives the same bits every time.
@pt.kernel("m n, n -> m n")
def dynamic_tanh(x: pt.Tensor, weight: pt.Tensor, y: pt.Tensor, alpha: float, *, fast: bool) -> None:
    m, n = pt.tile("m n")
    y[m, n] = pt.tanh(alpha * x[m, n], fast=fast) * weight[n]


# The backward pass inherits what the forward one chose. The one-instruction tanh has more bits than bfloat16.
def dyt(x, weight, alpha=ALPHA):
    rows = x.reshape(-1, x.shape[-1])
    return dynamic_tanh(rows, weight, alpha, fast=x.dtype == torch.bfloat16).reshape(x.shape)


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
        Step("Two kernels", chained, 20 * M * N),
        Step("One kernel", lambda x, weight: dynamic_tanh(x, weight, ALPHA, fast=False), 10 * M * N),
        Step("A faster tanh", dyt, 10 * M * N),
    ],
)

if __name__ == "__main__":
    LESSON.main()
