"""float32 dots on the tensor cores keep float32's accuracy, range, infinities and NaN."""

from dataclasses import replace

import numpy as np
import pytest

import pantile as pt
from pantile.testing import assert_close

LARGEST = np.finfo(np.float32).max


@pt.kernel("m k, n k -> m n")
def gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[n, k].T, acc)
    c[m, n] = acc


@pt.kernel("m d, n d, n e -> m e")
def chained(q, keys, values, out):
    m = pt.tile("m")
    acc, rows = pt.zeros((m, "e"), pt.float32), q[m, :] * 0.5
    for n in pt.steps("n"):
        acc += pt.dot(pt.maximum(pt.dot(rows, keys[n, :].T), 0.0), values[n, :])
    out[m, :] = acc


def emulated(m, n, k, warps, **more):
    return pt.Schedule(tile={"m": m, "n": n, "k": k}, warps=warps, stages=2, emulate=True, **more)


SCHEDULES = {
    "wgmma": emulated(64, 32, 64, 4, loader=True),
    "swapped": emulated(8, 64, 16, 4, loader=False),
    "mma.sync": emulated(32, 32, 32, 2),
    "fma": replace(emulated(32, 32, 16, 2), emulate=False),
}


def uniform(random, *shape, scale=1.0):
    return (random.random(shape) * scale).astype(np.float32)


def operands(k):
    random, (m, n) = np.random.default_rng(k), (20, 28)
    yield random.standard_normal((m, k), np.float32), random.standard_normal((n, k), np.float32)
    for left, right in ((1, 1), (1e12, 1e12), (1e17, 1e17), (1e-20, 1e-20), (1e-36, 1), (1e-40, 1e30), (1e30, 5e-45)):
        yield uniform(random, m, k, scale=left), uniform(random, n, k, scale=right)
    yield LARGEST - uniform(random, m, k, scale=LARGEST / 1000), uniform(random, n, k, scale=1 / k)
    a, b = uniform(random, m, k), uniform(random, n, k) - 0.5
    a[1, 0], a[2, 3], a[3], b[4:7, 0], b[9, -1], b[11, 2] = np.inf, -np.inf, 0, (0, 1, 1e-44), np.nan, np.inf
    yield a, b


def check_gemm(multiply, k):
    for a, b in operands(k):
        with np.errstate(all="ignore"):
            assert_close(multiply(a, b), a.astype(np.float64) @ b.T.astype(np.float64), baseline=a @ b.T)
    random = np.random.default_rng(0)
    a, b = (random.integers(-most, most, (20, k)).astype(np.float32) for most in (300, 5))
    np.testing.assert_array_equal(multiply(a, b), a @ b.T)
    a = random.standard_normal((20, k), np.float32)
    np.testing.assert_array_equal(multiply(a, np.eye(12, k, dtype=np.float32)), a[:, :12])


@pytest.mark.parametrize(("target", "name"), [("sm_90a", "wgmma"), ("sm_90a", "swapped"), ("sm_80", "mma.sync")])
def test_the_whole_range_of_float32_meets_the_accuracy_rule(target, name):
    kernel, spec = gemm.using(SCHEDULES[name]), pt.TensorSpec((20, 72), pt.float32)
    assert ("mma.sync" if target == "sm_80" else "wgmma") in kernel.compile(spec, spec, target=target).source
    with pt.simulate(target):
        check_gemm(kernel, 72)


def test_a_compensated_sum_on_fmas_keeps_infinities():
    with pt.simulate("sm_90a"):
        check_gemm(gemm.using(SCHEDULES["fma"]), 72)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [16, 72, 8192])
@pytest.mark.parametrize("name", SCHEDULES)
def test_truncating_tensor_cores_meet_it_too(name, k):
    torch, kernel = pytest.importorskip("torch"), gemm.using(SCHEDULES[name])
    check_gemm(lambda *arrays: kernel(*(torch.tensor(x, device="cuda") for x in arrays)).cpu().numpy(), k)


@pt.kernel("r m k, r n k -> m n")
def twice_over(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for r in range(pt.size("r")):
        for k in pt.steps("k"):
            acc += pt.dot(a[r, m, k], b[r, n, k].T)
            acc += pt.dot(b[r, m, k], a[r, n, k].T)
    c[m, n] = acc


@pytest.mark.parametrize(
    ("target", "name", "scale"),
    [
        ("sm_90a", "wgmma", 1),
        ("sm_80", "mma.sync", 1),
        ("sm_90a", "wgmma", 1e17),  # mended
        ("sm_80", "mma.sync", 7e11),  # some chunks overflow, and some do not
        ("gfx942", "fma", 1),
    ],
)
def test_a_long_sum_is_as_good_as_one_rounding(target, name, scale):
    a, b = uniform(np.random.default_rng(0), 2, 24, 16, 64, scale=scale)
    with pt.simulate(target):
        c = twice_over.using(SCHEDULES[name])(a, b)
    half = np.einsum("rmk,rnk->mn", a, b, dtype=np.float64)
    assert (abs(c - (half + half.T)) <= 0.75 * np.spacing(c)).all()


@pt.kernel("r m k, r n k, r: int32 -> m n")
def some_of(a, b, wanted, c):
    m, n = pt.tile("m n")
    acc, r = pt.zeros((m, n), pt.float32), 0
    while r < pt.size("r"):
        if wanted[r] > 0:
            for k in pt.steps("k"):
                acc += a[r, m, k] @ b[r, n, k].T
        elif wanted[r] < 0:
            acc += b[r, m, :] @ a[r, n, :].T
        r += 1
    c[m, n] = acc


@pytest.mark.parametrize(("target", "name"), [("sm_80", "mma.sync"), ("sm_90a", "fma")])
def test_so_is_one_in_a_while_loop_and_its_branches(target, name):
    a, b = uniform(np.random.default_rng(0), 2, 360, 16, 32)
    wanted = np.arange(360, dtype=np.int32) % 3 - 1
    with pt.simulate(target):
        c = some_of.using(SCHEDULES[name])(a, b, wanted)
    each = np.einsum("rmk,rnk->rmn", a, b, dtype=np.float64)
    assert (abs(c - (each[wanted > 0].sum(0) + each[wanted < 0].sum(0).T)) <= 0.75 * np.spacing(c)).all()


def test_a_long_sum_of_batched_dots_is_compensated_too():
    @pt.kernel("r m k, r k n -> r m n")
    def batched(a, b, c):
        r = pt.tile("r")
        acc = pt.zeros((r, "m", "n"), pt.float32)
        for k in pt.steps("k"):
            acc = pt.dot(a[r, :, k], b[r, k, :], acc)
        c[r, :, :] = acc

    a, b = uniform(np.random.default_rng(0), 4, 8, 3000), uniform(np.random.default_rng(1), 4, 3000, 8)
    with pt.simulate("sm_90a"):
        c = batched.using(pt.Schedule(tile={"r": 4, "k": 16}, warps=2, stages=2))(a, b)
    assert_close(c, a.astype(np.float64) @ b)


def test_a_row_that_is_mended_leaves_the_bits_of_the_others():
    (a, b), kernel = next(operands(72)), gemm.using(SCHEDULES["wgmma"])
    with pt.simulate("sm_90a"):
        before = kernel(a, b)
        a[0], b[1] = np.nan, 1e35
        np.testing.assert_array_equal(kernel(a, b)[1:, 2:], before[1:, 2:])


@pytest.mark.parametrize(
    "schedule",
    [emulated(64, 32, 32, 8, loader=True, turns=True, overlap=True), emulated(128, 16, 32, 4, split={"k": 2})],
)
def test_operands_may_lie_either_way(schedule):
    a, b = (np.asfortranarray(x) for x in list(operands(72))[-1])
    with pt.simulate("sm_90a"), np.errstate(all="ignore"):
        assert_close(gemm.using(schedule)(a, b), a.astype(np.float64) @ b.T.astype(np.float64), baseline=a @ b.T)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_operands_may_be_computed(target):
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, np.float32) for shape in ((70, 24), (75, 24), (75, 16))]
    inputs[2][40, 3] = 1e33
    schedule = pt.Schedule(tile={"m": 64, "n": 32}, warps=4, stages=2, loader=True, overlap=True, emulate=True)
    assert "mend_dot" in str(chained.using(schedule).compile(*inputs, target=target).scheduled)
    with pt.simulate(target):
        out = chained.using(schedule)(*inputs)
    plain, exact = (np.maximum(q / 2 @ k.T, 0) @ v for q, k, v in (inputs, [x.astype(np.float64) for x in inputs]))
    for columns in (slice(3, 4), slice(4, None)):
        assert_close(out[:, columns], exact[:, columns], baseline=plain[:, columns])


@pytest.mark.parametrize(("target", "emulate"), [("sm_90a", None), ("sm_120", True), ("gfx942", True)])
def test_fmas_stay_unless_it_is_asked_for_and_pays(target, emulate):
    spec, schedule = pt.TensorSpec((64, 64), pt.float32), replace(SCHEDULES["mma.sync"], emulate=emulate)
    assert "bfloat16" not in str(gemm.using(schedule).compile(spec, spec, target=target).scheduled)


@pytest.mark.parametrize(
    ("given", "target", "emulate"),
    [
        ({}, "sm_90a", True),
        ({}, "sm_89", None),
        ({"emulate": False}, "sm_90a", False),
        ({"tile": {"m": 64, "n": 64, "k": 32}, "warps": 4, "stages": 14}, "sm_90a", None),  # no room for the pieces
    ],
)
def test_the_scheduler_emulates_where_it_may(given, target, emulate):
    spec = pt.TensorSpec((2048, 2048), pt.float32)
    assert gemm.using(pt.Schedule(**given)).compile(spec, spec, target=target).schedule.emulate is emulate
