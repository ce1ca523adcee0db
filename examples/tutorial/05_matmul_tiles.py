"""The same GEMM at the tile level. The kernel never changes: each step changes one thing in its schedule."""

from dataclasses import replace

import torch
from lesson import Lesson, Step

import pantile as pt

M = N = K = 4096


# Any sizes and strides work. On Hopper `dot` becomes wgmma, in which four warps multiply straight from shared memory.
@pt.kernel("m k, k n -> m n")
def matmul(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


# Small tiles, each loaded when it is needed. Most of these fields switch off what the compiler would do by default.
SMALL = pt.Schedule(tile={"m": 64, "n": 64, "k": 64}, warps=4, stages=1, loader=False, persistent=False, group=1)

# Traffic goes as 1/m + 1/n of the tile, so take the largest that fits: 128 accumulators in each of 256 threads.
LARGE = replace(SMALL, tile={"m": 128, "n": 256, "k": 64}, warps=8)

# That leaves room for one block on a multiprocessor, and nothing to run while it waits. So load several steps ahead.
PIPELINED = replace(LARGE, stages=4)

# Warp specialisation: a producer warp loads whole tiles by TMA. The consumers do nothing but multiply.
LOADER = replace(PIPELINED, loader=True)

# A block stays and takes tile after tile, loading the next while it stores the last. They are taken in bands of eight
# rows, so that the tiles in progress share their operands in L2.
PERSISTENT = replace(LOADER, persistent=True, group=8)

# Two blocks, one above the other, need the same tile of b. In a cluster each fetches half, and TMA multicasts it.
# In lockstep, a step's two tiles share one wait.
CLUSTERED = replace(PERSISTENT, cluster={"m": 2}, lockstep=True)


def step(title, schedule):
    rows, columns = schedule.tile["m"] * schedule.cluster.get("m", 1), schedule.tile["n"]
    return Step(title, matmul.using(schedule), 2 * M * N * K * (1 / rows + 1 / columns) + 2 * M * N)


LESSON = Lesson(
    "matmul_tiles",
    inputs=lambda m, n, k: [torch.randn(shape, dtype=torch.float16) for shape in ((m, k), (k, n))],
    real=(M, N, K),
    small=(136, 72, 328),
    reference=torch.matmul,
    peer=("cuBLAS", torch.matmul),
    work=(2 * M * N * K, "TFLOP/s"),
    steps=[
        step("Small tiles", SMALL),
        step("Large tiles", LARGE),
        step("A pipeline", PIPELINED),
        step("A producer warp", LOADER),
        step("Persistent blocks, in bands", PERSISTENT),
        step("Clusters", CLUSTERED),
    ],
)

if __name__ == "__main__":
    LESSON.main()
