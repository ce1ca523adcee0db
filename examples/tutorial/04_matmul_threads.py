"""A half-precision GEMM, thread by thread. Each step gets more use out of a byte once it has been fetched.

To stay short these kernels have no edge masks, so their signatures ask for sizes that are multiples of their tiles.
"""

import torch
from lesson import Lesson, Step

import pantile as pt
from pantile import thread

M = N = K = 4096
WHOLE_TILES = "128*m 32*k, 32*k 128*n -> 128*m 128*n"


def place(side: int) -> tuple[pt.Tile, pt.Tile]:
    """The first row and column of this block's square of the result."""
    return pt.tile("128*m", size=side).start, pt.tile("128*n", size=side).start


# A thread for each element of the result. Every multiplication needs two loads from global memory.
@pt.kernel(WHOLE_TILES, threads=1024)
def naive(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor) -> None:
    top, left = place(32)
    row, column = top + thread.warp(), left + thread.lane()
    acc = pt.zeros((), pt.float32)
    for k in range(a.shape[1]):
        acc += a[row, k] * b[k, column]
    c[row, column] = acc


# The block copies a square of each operand to shared memory, where 32 threads use each element. One barrier keeps
# readers behind writers, and the other keeps the next writers behind them. Take one out, and the simulator names it.
@pt.kernel(WHOLE_TILES, threads=1024)
def shared_tiles(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor) -> None:
    (top, left), i, j = place(32), thread.warp(), thread.lane()
    a_tile, b_tile = thread.shared((32, 32), a.dtype), thread.shared((32, 32), b.dtype)
    acc = pt.zeros((), pt.float32)
    for start in range(0, a.shape[1], 32):
        a_tile[i, j], b_tile[i, j] = a[top + i, start + j], b[start + i, left + j]
        thread.barrier()
        for k in pt.unroll(range(32)):
            acc += a_tile[i, k] * b_tile[k, j]
        thread.barrier()
    c[top + i, left + j] = acc


# One `mma` has a warp multiply 16 x 16 by 16 x 8 on the tensor cores, from fragments that `load_matrix` deals out to
# its lanes. Eight warps each keep 64 x 32 of a 128 x 128 tile in registers. Shared rows are 8 elements longer than they
# need be, so that the eight rows of a fragment lie in different banks.
#
# With one stage, the block waits for each copy. With more, `cp.async` copies later tiles while it multiplies this one.
@pt.kernel(WHOLE_TILES, threads=256)
def tensor_cores(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor, *, stages: int = 1) -> None:
    (top, left), lane, steps = place(128), thread.lane(), pt.size("k")
    rows, columns = thread.warp() // 4 * 64, thread.warp() % 4 * 32
    a_tiles, b_tiles = thread.shared((stages, 128, 40), a.dtype), thread.shared((stages, 32, 136), b.dtype)

    def fetch(step):
        if step < steps:
            for piece in (thread.id(), thread.id() + 256):
                i, k = piece // 4, piece % 4 * 8
                thread.copy_async(a_tiles, (step % stages, i, k), a, (top + i, 32 * step + k), width=8)
                k, j = piece // 16, piece % 16 * 8
                thread.copy_async(b_tiles, (step % stages, k, j), b, (32 * step + k, left + j), width=8)
        thread.copy_commit()

    acc = {(i, j): pt.zeros(4, pt.float32) for i in (0, 16, 32, 48) for j in (0, 8, 16, 24)}
    for step in pt.unroll(range(stages - 1)):
        fetch(step)
    for step in range(steps):
        fetch(step + stages - 1)
        thread.copy_wait(pending=stages - 1)
        thread.barrier()
        slot, down, across = step % stages, lane % 16, lane // 16 * 8
        for k in (0, 16):
            lefts = {i: thread.load_matrix(a_tiles, (slot, rows + i + down, k + across)) for i in (0, 16, 32, 48)}
            for j in (0, 16):
                rights = thread.load_matrix(b_tiles, (slot, k + down, columns + j + across), transposed=True)
                for i, fragment in lefts.items():
                    acc[i, j] = thread.mma(fragment, rights[:4], acc[i, j])
                    acc[i, j + 8] = thread.mma(fragment, rights[4:], acc[i, j + 8])
        thread.barrier()
    for (i, j), sums in acc.items():  # a lane holds two neighbours in each of two rows
        row, column = top + rows + i + lane // 4, left + columns + j + lane % 4 * 2
        thread.store(c, (row, column), sums[:2])
        thread.store(c, (row + 8, column), sums[2:])


def traffic(side):
    return 4 * M * N * K / side + 2 * M * N


LESSON = Lesson(
    "matmul_threads",
    inputs=lambda m, n, k: [torch.randn(shape, dtype=torch.float16) for shape in ((m, k), (k, n))],
    real=(M, N, K),
    small=(128, 128, 128),
    reference=torch.matmul,
    peer=("cuBLAS", torch.matmul),
    work=(2 * M * N * K, "TFLOP/s"),
    steps=[
        Step("A thread for each element", naive, traffic(1)),
        Step("Tiles in shared memory", shared_tiles, traffic(32)),
        Step("Matrix instructions", tensor_cores, traffic(128)),
        Step("Copies ahead of time", lambda a, b: tensor_cores(a, b, stages=3), traffic(128)),
    ],
)

if __name__ == "__main__":
    LESSON.main()
