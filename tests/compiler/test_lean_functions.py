"""Divisions by a row, and the functions that take fewer instructions where the result could not tell."""

import itertools

import numpy as np
import pytest
from tests.compiler.kernels import named, spec, specialised

import pantile as pt


@pt.kernel("m n, m -> m n")
def divide(x, by, y):
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] / by[m][:, None]


def quotient_cases():
    random = np.random.default_rng(0)
    special = [0.0, np.inf, np.nan, 1e-45, 1e-39, 1e-30, 3.0, 6.0, 1 - 2.0**-24, 2e38, 3.4e38]
    by = np.float32([*special, *np.negative(special), *random.standard_normal(10)])
    x = (random.standard_normal((len(by), 512)) * 10.0 ** random.integers(-20, 36, (len(by), 512))).astype(np.float32)
    x[:, :8] = 0.0, -0.0, np.inf, -np.inf, np.nan, 771.0, 3e38, 1.5
    return x, by


@pytest.mark.parametrize("columns", [128, 512])
def test_a_quotient_by_a_row_is_correctly_rounded(columns):
    schedule, (x, by) = pt.Schedule(tile={"m": 1, "n": columns}, warps=1), quotient_cases()
    lowered = divide.using(schedule).compile(x, by, target="sm_90a").lowered_program
    assert [op.result.type.count for op in named(lowered, "div")] == [1]
    with pt.simulate("sm_90a"):
        assert_quotients(divide.using(schedule)(x, by))


def assert_quotients(found):
    x, by = quotient_cases()
    with np.errstate(all="ignore"):
        expected = x / by[:, None]
    normal = ~(np.abs(expected) < 2.0**-126) | (x == 0)
    np.testing.assert_array_equal(found[normal], expected[normal])
    np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))
    np.testing.assert_allclose(found[~normal], expected[~normal], rtol=0, atol=2.0**-149)


FUNCTIONS = {
    "exp": pt.exp,
    "log": pt.log,
    "tanh": pt.tanh,
    "erf": pt.erf,
    "gelu": lambda x: x * (1 + pt.erf(x / 2**0.5)),
    "silu": lambda x: x / (1 + pt.exp(-x)),
    "root": lambda x: pt.sqrt(pt.exp2(x)),
    "log of exp": lambda x: pt.log(pt.exp(x)),
}


@pt.kernel("n -> n: dtype", schedule=pt.Schedule(tile={"n": 512}, warps=1))
def apply(x, y, *, name, dtype):
    n = pt.tile("n")
    y[n] = FUNCTIONS[name](x[n])


def marked(name, dtype):
    constants = {"name": name, "dtype": dtype}
    kernel = specialised(apply, [spec(512, dtype=pt.float32)], constants=constants, tile={"n": 512}, warps=1)
    return [op.name for op in kernel.scheduled_program.body.walk() if op.attrs.get("approximate")]


def arguments():
    edges = [0.0, np.inf, np.nan, 1e-40, 1e-6, 0.0059, 0.0061, 1.0, 87.0, 88.7, 91.0, 3e38]
    return np.float32([*(sign * x for sign, x in itertools.product((1, -1), edges)), *np.linspace(-12, 12, 400)])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_results_in_16_bits_are_approximated(name):
    assert marked(name, pt.bfloat16) and not marked(name, pt.float32)
    with pt.simulate("sm_90a"):
        assert_rounded(apply(arguments(), name=name, dtype=pt.bfloat16).astype(np.float32), name)


def assert_rounded(found, name):
    with np.errstate(all="ignore"):
        expected = apply(arguments(), name=name, dtype=pt.float32)
    np.testing.assert_allclose(
        found, expected, rtol=2.0**-8 * 1.01, atol=2.0**-133 if name not in ("log", "log of exp", "gelu") else 1e-6
    )


@pt.kernel("m n -> m n, m: float32?")
def tempered(x, y, peaks, scale: float, *, divide):
    m = pt.index("m")
    top, total = -np.inf, 0.0
    for n in pt.steps("n"):
        z = x[m, n] / scale if divide else x[m, n] * (1 / scale)
        new = pt.maximum(top, pt.max(z))
        top, total = new, total * pt.exp(top - new) + pt.sum(pt.exp(z - new))
    for n in pt.steps("n"):
        z = x[m, n] / scale if divide else x[m, n] * (1 / scale)
        y[m, n] = pt.exp(z - top) / total
    if peaks is not None:
        peaks[m] = top


@pytest.mark.parametrize(("divide", "with_peaks"), [*itertools.product((False, True), repeat=2)])
def test_huge_scores_that_two_loops_make_have_the_same_bits(divide, with_peaks):
    x = np.random.default_rng(0).standard_normal((8, 300)).astype(np.float16)
    out = np.zeros_like(x), np.zeros(8, np.float32) if with_peaks else None
    with pt.simulate("sm_90a"):
        tempered.using(pt.Schedule(tile={"n": 256}, warps=1, stages=1))(x, 3e-9, divide=divide, out=out)
    np.testing.assert_array_equal(out[0], x == x.max(1, keepdims=True))


@pt.kernel("m n -> m n, m: float32")
def mark_peaks(x, y, peaks):
    m = pt.index("m")
    peaks[m] = top = pt.max(pt.tanh(x[m, :]))
    y[m, :] = pt.where(pt.tanh(x[m, :]) == top, 1.0, 0.0)


def test_what_is_compared_is_not_approximated():
    x = np.random.default_rng(0).standard_normal((8, 256)).astype(np.float16) / 4
    with pt.simulate("sm_90a"):
        marks, _ = mark_peaks.using(pt.Schedule(warps=1, stages=1))(x)
    np.testing.assert_array_equal(marks, x == x.max(1, keepdims=True))


@pt.kernel("n -> n: uint32", schedule=pt.Schedule(tile={"n": 512}, warps=1, stages=1))
def noise(x, y, seed: int):
    n = pt.tile("n")
    y[n] = pt.random_bits(seed, n.index) + (x[n] > 0) + (x[n] > 1)


def test_philox_takes_wide_products_and_few_elements_at_a_time():
    x = np.float32(np.arange(700) % 3)
    with pt.simulate("sm_90a"):
        found = noise(x, 5)
    np.testing.assert_array_equal(found, noise(x, 5))
    products = named(noise.compile(x, 5, target="sm_90a").lowered_program, "mul", "mul_high")
    assert {op.result.type.count for op in products} == {1, 4}
    assert sum(op.name == "mul_high" for op in products) < sum(op.result.dtype is pt.uint64 for op in products) / 4


@pytest.mark.gpu
def test_on_a_gpu():
    torch = pytest.importorskip("torch")

    def there(x):
        return torch.from_numpy(x).cuda()

    for name in FUNCTIONS:
        assert_rounded(apply(there(arguments()), name=name, dtype=pt.bfloat16).float().cpu().numpy(), name)
    x, by = quotient_cases()
    assert_quotients(divide.using(pt.Schedule(tile={"m": 1, "n": 512}, warps=1))(there(x), there(by)).cpu().numpy())
    np.testing.assert_array_equal(noise(there(x[-1]), 5).cpu().numpy(), noise(x[-1], 5))
