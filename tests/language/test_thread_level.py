import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pantile as pt
from pantile.language import thread

RNG = np.random.default_rng(0)


def simulated(kernel, *args):
    with pt.simulate("sm_90a"):
        return kernel(*args)


@pt.kernel("m n -> m = 0", threads=64)
def row_sums(x, y):
    row, total = pt.index("m"), pt.zeros(4, pt.int32)
    for i in range(4 * thread.id(), pt.size("n"), 256):
        total += thread.load(x, (row, i), width=4)
    total = pt.sum(total)
    for distance in (16, 8, 4, 2, 1):
        total += thread.shuffle_xor(total, distance)
    if thread.lane() == 0:
        pt.atomic_add(y, row, total)


def test_vectors_shuffles_and_atomics():
    x = RNG.integers(-99, 99, (3, 300)).astype(np.int32)
    assert_array_equal(simulated(row_sums, x), x.sum(1))


def test_the_interpreter_and_strided_vectors_are_refused():
    x = np.zeros((3, 8), np.int32)
    with pytest.raises(pt.CompileError, match="simulate"):
        row_sums(x)
    with pytest.raises(pt.CompileError, match="contiguous in its last dimension"):
        simulated(row_sums, x[:, ::2])


def test_shared_memory_masks_and_numbered_barriers():
    @pt.kernel("n -> 4, n", threads=64)
    def histogram(x, counts, rotated):
        i, bins = thread.id(), thread.shared(4, pt.int32)
        thread.store(bins, i, 0, mask=i < 4)
        thread.barrier()
        value = thread.load(x, i, mask=i < pt.size("n"))
        thread.store(rotated, i, thread.shuffle(value, thread.lane() + 1), mask=i < pt.size("n"))
        if i < pt.size("n"):
            pt.atomic_add(bins, value, 1)
        if thread.warp() == 1:
            thread.barrier_arrive(1, threads=64)
        else:
            thread.barrier(1, threads=64)
            thread.store(counts, 0, thread.load(bins, 0, width=4), mask=i == 0)

    x = RNG.integers(0, 4, 48).astype(np.int32)
    counts, rotated = simulated(histogram, x)
    assert_array_equal(counts, np.bincount(x))
    assert_array_equal(rotated[:32], np.roll(x[:32], -1))


def test_a_matrix_instruction_fed_by_asynchronous_copies():
    @pt.kernel("16 16, 8 16 -> 16 8: float32", threads=32)
    def gemm(a, b, c):
        lane, staged = thread.lane(), thread.shared((16, 16), a.dtype)
        place = lane % 16, lane // 16 * 8
        thread.copy_async(staged, place, a, place, width=8)
        thread.copy_commit()
        thread.copy_wait()
        thread.warp_barrier()
        row, column = lane // 4, lane % 4 * 2
        right = thread.load(b, (row, column + 8 * pt.arange(2)), width=2)
        acc = thread.mma(thread.load_matrix(staged, place), right, pt.zeros(4))
        thread.store(c, (row, column), acc[:2])
        thread.store(c, (row + 8, column), pt.concatenate([acc[2], acc[-1]]))

    a, b = (RNG.integers(-4, 5, (rows, 16)).astype(np.float16) for rows in (16, 8))
    assert_array_equal(simulated(gemm, a, b), a @ b.T)


def test_assembly_and_repacking():
    @pt.kernel("32 4 -> 32: int32", threads=32)
    def bits(x, y):
        word = thread.load(x, (thread.id(), 0), width=4).bitcast(pt.uint32)
        y[thread.id()] = thread.assembly("popc.b32 %0, %1;", word, results=pt.int32, meaning=np.bitwise_count)
        thread.fence("block")

    x = RNG.integers(0, 256, (32, 4)).astype(np.uint8)
    assert_array_equal(simulated(bits, x), np.bitwise_count(x).sum(1))
    assert "popc.b32" in bits.compile(x, target="sm_90a").source
