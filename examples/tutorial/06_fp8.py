"""An FP8 GEMM, `(a * a_scale) @ (b * b_scale).T`, with a scale for each row of each operand.

Both operands are contiguous along k, because MMA instructions cannot transpose bytes.
"""

from dataclasses import replace

import torch
from lesson import Lesson, Step

import pantile as pt

M = N = K = 4096
SIGNATURE = "m k, n k, m, n -> m n: bfloat16"
SQUARE = pt.Schedule(tile={"m": 128, "n": 128, "k": 128}, warps=8, stages=4, lockstep=True, persistent=True, group=8)


# Widen each tile and use the 16-bit tensor cores. The scales do not change along k, so they wait until the end.
@pt.kernel(SIGNATURE, schedule=SQUARE)
def widened(a: pt.Tensor, b: pt.Tensor, a_scale: pt.Tensor, b_scale: pt.Tensor, c: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k].astype(pt.float16), b[n, k].astype(pt.float16).T, acc)
    c[m, n] = acc * (a_scale[m][:, None] * b_scale[n])


# The FP8 tensor cores have twice the rate, and need no conversion. But they keep only about 14 bits of a sum, so
# `pt.dot(left, right, acc)` would lose accuracy as k grows. Each step starts from zero, and is added in float32.
@pt.kernel(SIGNATURE, schedule=SQUARE)
def native(a: pt.Tensor, b: pt.Tensor, a_scale: pt.Tensor, b_scale: pt.Tensor, c: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc += pt.dot(a[m, k], b[n, k].T)
    c[m, n] = acc * (a_scale[m][:, None] * b_scale[n])


# A wider tile fetches less, but its accumulator and a step's result do not fit in registers together. So make it in
# two strips, whose MMAs reuse the same registers. `pad` makes a strip's last rows live, as `concatenate` needs.
@pt.kernel(SIGNATURE, schedule=replace(SQUARE, tile={"m": 128, "n": 256, "k": 128}))
def in_strips(a: pt.Tensor, b: pt.Tensor, a_scale: pt.Tensor, b_scale: pt.Tensor, c: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    strips = n[: n.size // 2], n[n.size // 2 :]
    sums = [pt.zeros((m, strip.size), pt.float32) for strip in strips]
    for k in pt.steps("k"):
        left, rights = a[m, k], [b[strip, k].pad(0, axis=0).T for strip in strips]
        for i, right in enumerate(rights):
            sums[i] += pt.dot(left, right)
    c[m, n] = pt.concatenate(sums, 1) * (a_scale[m].pad(0)[:, None] * b_scale[n].pad(0))


def inputs(m, n, k):
    operands = [torch.randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n)]
    return [*operands, torch.rand(m) + 0.5, torch.rand(n) + 0.5]


def reference(a, b, a_scale, b_scale):
    return (a.to(a_scale.dtype) * a_scale[:, None]) @ (b.to(b_scale.dtype) * b_scale[:, None]).T


def peer(a, b, a_scale, b_scale):
    return torch._scaled_mm(a, b.T, a_scale[:, None], b_scale[None, :], out_dtype=torch.bfloat16)


def traffic(columns):
    return M * N * K * (1 / 128 + 1 / columns) + 2 * M * N


LESSON = Lesson(
    "fp8",
    inputs,
    real=(M, N, K),
    small=(48, 144, 272),
    reference=reference,
    peer=("torch._scaled_mm", peer),
    work=(2 * M * N * K, "TFLOP/s"),
    steps=[
        Step("Widened to 16 bits", widened, traffic(128)),
        Step("FP8 tensor cores", native, traffic(128)),
        Step("A wider tile, in strips", in_strips, traffic(256)),
    ],
)

if __name__ == "__main__":
    LESSON.main()
