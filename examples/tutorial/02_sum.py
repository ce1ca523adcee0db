"""The sum of each row of a batch. What matters is which thread reads which element, and how seldom threads meet."""

import torch
from lesson import Lesson, Step

import pantile as pt

M, N = 16384, 8192
THREADS = 128


# A thread for each row. The 32 threads of a warp read 32 places that are a row apart, so each load takes 32 memory
# transactions where one would do. There are also too few threads to fill the GPU.
@pt.kernel("m n -> m", threads=THREADS)
def sum_by_threads(x: pt.Tensor, total: pt.Tensor) -> None:
    row = pt.tile("m", size=THREADS).start + pt.thread.id()
    if row < pt.size("m"):
        acc = pt.zeros((), pt.float32)
        for column in range(pt.size("n")):
            acc += x[row, column]
        total[row] = acc


# A warp for each row. Its lanes read neighbours, which the hardware coalesces into one access. At the end they trade
# their sums through registers, halving the distance five times. With `width=8` each lane reads 16 bytes at once, and
# rows must then start on multiples of 16 bytes and hold whole vectors.
@pt.kernel("m n -> m", threads=THREADS)
def sum_by_warps(x: pt.Tensor, total: pt.Tensor, *, width: int = 1) -> None:
    row, lane = pt.tile("m", size=THREADS // 32).start + pt.thread.warp(), pt.thread.lane()
    if row < pt.size("m"):
        acc = pt.zeros((), pt.float32)
        for column in range(lane * width, pt.size("n"), 32 * width):
            acc += pt.sum(pt.thread.load(x, (row, column), width=width))
        for distance in (16, 8, 4, 2, 1):  # a loop over a tuple is unrolled
            acc += pt.thread.shuffle_xor(acc, distance)
        if lane == 0:
            total[row] = acc


# A block for each row, with four loads in flight in each thread. The sum is kept as a whole tile, so that threads meet
# once, after the loop. `total += pt.sum(x[m, n], 1)` would make them meet at every step.
@pt.kernel("m n -> m", schedule=pt.Schedule(tile={"m": 1, "n": 4096}, warps=4, stages=1))
def sum_by_tiles(x: pt.Tensor, total: pt.Tensor) -> None:
    m = pt.tile("m")
    acc = pt.zeros((m, pt.tile_size("n")), pt.float32)
    for n in pt.steps("n"):
        acc += x[m, n]
    total[m] = pt.sum(acc, 1)


def reference(x):
    return x.sum(1)


LESSON = Lesson(
    "sum",
    inputs=lambda m, n: [torch.randn(m, n, dtype=torch.bfloat16)],
    real=(M, N),
    small=(5, 296),
    reference=reference,
    peer=("torch.sum", reference),
    work=(2 * M * N, "GB/s"),
    steps=[
        Step("A thread for each row", sum_by_threads, 2 * M * N),
        Step("A warp for each row", sum_by_warps, 2 * M * N),
        Step("16-byte loads", lambda x: sum_by_warps(x, width=8), 2 * M * N),
        Step("Tiles", sum_by_tiles, 2 * M * N),
    ],
)

if __name__ == "__main__":
    LESSON.main()
