"""RMSNorm. Once loads are wide, the way to be faster is to move fewer bytes: fuse the kernels, and read a row once."""

import torch
from lesson import Lesson, Step

import pantile as pt

M, N = 16384, 4096
EPS = 1e-6
STEPPED = pt.Schedule(tile={"m": 1, "n": 2048}, warps=4, stages=1)


def inverse_rms(x: pt.Tensor, m: pt.Span) -> pt.Tile:  # a helper is a plain function
    squares = pt.zeros((m, pt.tile_size("n")), pt.float32)
    for n in pt.steps("n"):
        part = x[m, n]
        squares += part * part
    return pt.rsqrt(pt.sum(squares, 1, keepdims=True) / pt.size("n") + EPS)


# A kernel for each line of the formula, as an eager framework would run it. The rows cross the bus five times.
@pt.kernel("m n -> m 1: float32", schedule=STEPPED)
def row_scales(x: pt.Tensor, scales: pt.Tensor) -> None:
    m = pt.tile("m")
    scales[m, :] = inverse_rms(x, m)


@pt.kernel("m n, m 1 -> m n", schedule=STEPPED)
def scale_rows(x: pt.Tensor, scales: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] * scales[m, 0][:, None]


@pt.kernel("m n, n -> m n", schedule=STEPPED)
def scale_columns(x: pt.Tensor, weight: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] * weight[n]


def unfused(x, weight):
    return scale_columns(scale_rows(x, row_scales(x)), weight)


# One kernel goes along each row twice. Nothing in between is stored, and L2 serves the second read.
@pt.kernel("m n, n -> m n", schedule=STEPPED)
def two_passes(x: pt.Tensor, weight: pt.Tensor, y: pt.Tensor) -> None:
    m = pt.tile("m")
    scale = inverse_rms(x, m)
    for n in pt.steps("n"):
        y[m, n] = x[m, n] * scale * weight[n]


# The row stays in registers, 32 elements in each thread. All the loads come before the sum, so they are in flight
# together. `:` takes a whole dimension, and the kernel is compiled for that size's bucket.
@pt.kernel("m n, n -> m n", schedule=pt.Schedule(tile={"m": 1}, warps=4))
def one_pass(x: pt.Tensor, weight: pt.Tensor, y: pt.Tensor) -> None:
    m = pt.tile("m")
    row, gain = x[m, :], weight[:]
    mean = pt.sum(row * row, 1, keepdims=True) * (1 / pt.size("n"))
    y[m, :] = row * pt.rsqrt(mean + EPS) * gain


def reference(x, weight):
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + EPS) * weight


LESSON = Lesson(
    "rms_norm",
    inputs=lambda m, n: [torch.randn(shape, dtype=torch.bfloat16) for shape in ((m, n), (n,))],
    real=(M, N),
    small=(3, 2200),
    reference=reference,
    peer=("F.rms_norm", lambda x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)),
    work=(4 * M * N, "GB/s"),
    steps=[  # the traffic leaves out the weight, which stays in L2
        Step("Three kernels", unfused, 10 * M * N),
        Step("One kernel, two passes", two_passes, 6 * M * N),
        Step("The row in registers", one_pass, 4 * M * N),
    ],
)

if __name__ == "__main__":
    LESSON.main()
