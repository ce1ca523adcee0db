"""TMA, mbarriers and wgmma at the thread level."""

import ml_dtypes
import numpy as np
import pytest

import pantile as pt
from pantile import thread

TILE, DEPTH, STAGES, GROUP = 128, 64, 3, 128


def places(count):
    """The row and the column of each of this thread's results, within its warpgroup's."""
    e = pt.arange(count)
    return thread.warp() % 4 * 16 + thread.lane() // 4 + e // 2 % 2 * 8, e // 4 * 8 + thread.lane() % 4 * 2 + e % 2


@pt.kernel("m k, k n -> m n", threads=2 * GROUP + 32)
def gemm(a, b, c, *, without=None):
    """A producer and two consumer warpgroups, with a wgmma always in flight. `without` leaves out one step."""
    m, n = pt.tile("m n", size=TILE)
    group, steps = thread.id() // GROUP, pt.cdiv(pt.size("k"), DEPTH)
    a_ring = thread.shared((STAGES, TILE, DEPTH), a.dtype, swizzle=128)
    b_ring = thread.shared((STAGES, DEPTH, TILE), b.dtype, swizzle=128)
    staged = thread.shared((2, 64, TILE), c.dtype, swizzle=128)
    full, empty = thread.mbarriers(STAGES), thread.mbarriers(STAGES, arrivals=2)
    leads = thread.id() % GROUP == 0
    if group == 2:
        if leads:
            for k in range(steps):
                lap, slot = divmod(k, STAGES)
                if without != "the wait for a slot":
                    empty[slot].wait(lap - 1)
                full[slot].expect(a_ring.at(slot).bytes + b_ring.at(slot).bytes * (without != "some bytes"))
                thread.tma_load(a_ring.at(slot), a, (m.start, k * DEPTH), full[slot])
                thread.tma_load(b_ring.at(slot), b, (k * DEPTH, n.start), full[slot])
    elif steps > 0:
        acc = pt.zeros(TILE // 2)
        for k in range(steps):
            lap, slot = divmod(k, STAGES)
            if without != "the wait for data":
                full[slot].wait(lap)
            acc = thread.wgmma(a_ring.at(slot).rows(group * 64, 64), b_ring.at(slot), acc)
            thread.wgmma_wait(pending=2 if without == "the wait for the last step" else 1)
            if leads and k > 0 and without != "the release":
                empty[(k - 1) % STAGES].arrive()
        if without != "the wait for the result":
            acc = thread.wgmma_wait(acc)
        rows, columns = places(TILE // 2)
        thread.store(staged.at(group), (rows[::2], columns[::2]), acc)
        if without != "the fence":
            thread.proxy_fence()
        thread.barrier(1 + group, threads=GROUP)
        if leads:
            thread.tma_store(c, (m.start + group * 64, n.start), staged.at(group))
            thread.tma_commit()
            if without != "the wait for the store":
                thread.tma_wait()


def numbers(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def test_a_warp_specialised_gemm():
    a, b = numbers(150, 328), numbers(328, 136)
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(gemm(a, b), product(a, b))
        assert gemm(a[:0], b).shape == (0, 136)
    resources = gemm.compile(a, b, target="sm_90a").resources
    assert (resources.spill_bytes, resources.notices) == (0, ())


@pytest.mark.parametrize(
    ("without", "kinds"),
    [
        ("the wait for a slot", "race illegal"),
        ("some bytes", "race"),
        ("the wait for data", "race unwritten"),
        ("the wait for the last step", "race"),
        ("the release", "deadlock"),
        ("the wait for the result", "in-flight"),
        ("the fence", "fence"),
        ("the wait for the store", "exit"),
    ],
)
def test_the_simulator_finds_what_is_missing(without, kinds):
    with pt.simulate("sm_90a"), pytest.raises(pt.SimulationError) as caught:
        gemm(numbers(8, 328), numbers(328, 8), without=without)
    assert caught.value.kind in kinds.split()
    assert caught.value.location.file == __file__


@pt.kernel("r c, s d -> 64 n: wide", threads=GROUP)
def one_product(a, b, c, *, wide, shapes, flips, swizzle, registers=False):
    arrays = [thread.shared(shape, x.dtype, swizzle=swizzle) for shape, x in zip(shapes, (a, b))]
    landed = thread.mbarriers()
    if thread.id() == 0:
        landed.expect(arrays[0].bytes + arrays[1].bytes)
        for array, tensor in zip(arrays, (a, b)):
            thread.tma_load(array, tensor, (0, 0), landed)
    landed.wait(0)
    left, right = [array.T if flip else array for array, flip in zip(arrays, flips)]
    if registers:
        each, row = 16 // a.dtype.bytes, thread.warp() * 16 + thread.lane() % 16
        starts = pt.unroll(range(0, shapes[0][1], 2 * each))
        left = pt.concatenate([thread.load_matrix(left, (row, k + thread.lane() // 16 * each)) for k in starts])
    result = thread.wgmma_wait(thread.wgmma(left, right))
    c[places(result.shape[0])] = result


PRODUCTS = [
    (np.float16, 128, 24, 128, (False, True), False),
    (ml_dtypes.bfloat16, 32, 64, 64, (True, False), False),
    (np.float16, 32, 32, 32, (False, False), True),
    (ml_dtypes.float8_e4m3fn, 128, 16, 64, (False, True), True),
    (np.int8, 64, 48, 32, (False, True), False),
    (np.float32, 64, 8, 128, (False, True), False),
]


def check_product(place, fetch, dtype, k, n, swizzle, flips, registers):
    a, b = numbers(64, k, dtype=dtype), numbers(k, n, dtype=dtype)
    stored = [x.T.copy() if flip else x for x, flip in zip((a, b), flips)]
    wide = pt.int32 if dtype is np.int8 else pt.float32
    options = {"shapes": tuple(x.shape for x in stored), "flips": flips, "swizzle": swizzle, "registers": registers}
    found = one_product(*map(place, stored), out=place(np.zeros((64, n), wide.numpy)), wide=wide, **options)
    np.testing.assert_array_equal(fetch(found), product(a, b))


@pytest.mark.parametrize("case", PRODUCTS)
def test_every_layout_of_the_operands(case):
    with pt.simulate("sm_90a"):
        check_product(np.asarray, np.asarray, *case)


@pt.kernel("t h d, t d! ->", threads=32)
def add_heads(x, total):
    t, h = pt.tile("t", size=8), pt.index("h")
    box, landed = thread.shared((8, 12), x.dtype), thread.mbarriers()
    if thread.id() == 0:
        landed.expect(box.bytes)
        thread.tma_load(box, x, (t.start, h, 0), landed, axes=(0, 2))
        landed.wait(0)
        thread.tma_store(total, (t.start, 0), box, add=True)
        thread.tma_commit()
        thread.tma_wait()


@pytest.mark.parametrize("target", ["sm_90a", "sm_120"])
def test_boxes_along_other_axes_and_stores_that_add(target):
    x, total = numbers(11, 3, 8, dtype=np.float32), np.ones((11, 8), np.float32)
    with pt.simulate(target):
        add_heads(x, total)
    np.testing.assert_array_equal(total, 1 + x.sum(1))


@pytest.mark.parametrize(("target", "what"), [("sm_80", "mbarriers"), ("gfx942", "mbarriers"), ("sm_100", "wgmma")])
def test_a_chip_that_lacks_an_instruction_refuses_its_line(target, what):
    with pytest.raises(pt.CompileError, match=f"{target} has no {what}.*needs sm_90a") as caught:
        gemm.compile(numbers(8, 64), numbers(64, 8), target=target)
    assert f"thread.{what}(" in str(caught.value)


def matrix(rows=64, columns=64, dtype=pt.float16, swizzle=128):
    return thread.shared((rows, columns), dtype, swizzle=swizzle)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (lambda x, odd: matrix(columns=24), "a swizzle of 128 bytes needs"),
        (lambda x, odd: matrix().rows(thread.id(), 8), "known multiples of 8"),
        (lambda x, odd: matrix().at(0), "would leave no matrix"),
        (lambda x, odd: matrix().T[0, 0], "only for wgmma"),
        (lambda x, odd: thread.mbarriers(2).wait(0), "index it to choose one"),
        (lambda x, odd: thread.mbarriers(2)[2], "has no mbarrier 2"),
        (lambda x, odd: thread.tma_load(matrix(), odd, (0, 0), thread.mbarriers()), "multiples of 16 bytes"),
        (lambda x, odd: thread.tma_load(matrix(512), x, (0, 0), thread.mbarriers()), "sides of up to 256"),
        (lambda x, odd: thread.tma_load(matrix(dtype=pt.int16), x, (0, 0), thread.mbarriers()), "with the dtype of"),
        (lambda x, odd: thread.tma_store(x, (0, 0), matrix()), "mark it with !"),
        (lambda x, odd: thread.wgmma(matrix(swizzle=0), matrix()), "a shared matrix with a swizzle"),
        (lambda x, odd: thread.wgmma(matrix(32), matrix()), r"a to be \[64, 64\]"),
        (lambda x, odd: thread.wgmma(matrix(), matrix(), pt.zeros(16)), "an accumulator of 32 float32"),
        (lambda x, odd: thread.wgmma(*[matrix(dtype=pt.float32)] * 2), "k along the rows of both"),
    ],
)
def test_mistakes_are_named(line, message):
    @pt.kernel("m n, m k ->", threads=GROUP)
    def wrong(x, odd):
        line(x, odd)

    with pt.simulate("sm_90a"), pytest.raises(pt.CompileError, match=message):
        wrong(numbers(8, 64), numbers(8, 63))


@pytest.mark.gpu
def test_on_hopper():
    import torch

    if torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
        pytest.skip("needs wgmma")

    def place(x):
        return torch.from_numpy(x.view(f"i{x.itemsize}")).cuda().view(getattr(torch, x.dtype.name))

    a, b = numbers(1000, 840), numbers(840, 1160)
    np.testing.assert_array_equal(gemm(place(a), place(b)).cpu(), product(a, b))
    x, total = numbers(11, 3, 8, dtype=np.float32), torch.ones(11, 8, device="cuda")
    add_heads(place(x), total)
    np.testing.assert_array_equal(total.cpu(), 1 + x.sum(1))
    for case in PRODUCTS:
        check_product(place, torch.Tensor.cpu, *case)
