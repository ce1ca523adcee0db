"""float32 GEMMs follow the framework's own setting for TF32, and round their operands to the nearest."""

import contextlib

import jax
import numpy as np
import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.runtime.inspection import observe

EXACT = 1 + 2**-11 + 2**-12  # nearer to ROUNDED than to 1, which is what the tensor cores would leave of it
ROUNDED = 1 + 2**-10


@contextlib.contextmanager
def torch_precision(name):
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, name
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def nearest(x):
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


@pt.kernel("m k, k n -> m n, m k")
def gemm(a, b, c, seen, *, copies):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        left = a[m, k]
        acc = pt.dot(left, b[k, n], acc, precision="tf32")
        if copies:
            seen[m, k] = left
    c[m, n] = acc


def check_rounding(place, orders, loader, copies):
    values = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    values[0, :4] = 1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11, 2 - 2**-12  # ties, and a carry into the exponent
    kernel = gemm.using(pt.Schedule(tile={"m": 64, "n": 64, "k": 32}, warps=4, stages=2, loader=loader))
    for pair in ((values, np.eye(64, dtype=np.float32)), (np.eye(64, dtype=np.float32), values)):
        a, b = (place(torch.from_numpy(np.asarray(x, order=order))) for x, order in zip(pair, orders, strict=True))
        c, seen = kernel(a, b, copies=copies)
        np.testing.assert_array_equal(c.cpu(), nearest(values))
        assert not copies or torch.equal(seen, a)


WAYS = [("CF", True, False), ("CC", True, False), ("FC", True, False), ("CF", False, False), ("CF", True, True)]


@pytest.mark.parametrize(("target", "way"), [*(("sm_90a", way) for way in WAYS), ("sm_80", WAYS[3])])
def test_operands_are_rounded_to_the_nearest_however_they_arrive(target, way):
    with pt.simulate(target):
        check_rounding(lambda x: x, *way)


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_a_gpu_rounds_them_alike(way):
    check_rounding(torch.Tensor.cuda, *way)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_passes_follow_pytorchs_setting_from_call_to_call(device):
    x, weight = torch.eye(64, device=device), torch.full((64, 64), EXACT, device=device)
    for name, expected in (("ieee", EXACT), ("tf32", ROUNDED), ("ieee", EXACT)):
        with torch_precision(name), pt.simulate("sm_90a") if device == "cpu" else contextlib.nullcontext():
            y = ops.linear(x.requires_grad_(), weight)
            (dx,) = torch.autograd.grad(y, x, x.detach())
            with torch.no_grad():
                assert (ops.matmul(x, weight) == expected).all()
        assert (y == expected).all()
        assert (dx == expected).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("m", "n"), [(512, 2048), (2048, 512)])
def test_a_weights_gradient_copies_its_smaller_operand(device, m, n):
    a, b = (torch.randint(-3, 4, (66, side), device=device).float() for side in (m, n))
    simulating = pt.simulate("sm_90a") if device == "cpu" else contextlib.nullcontext()
    with torch_precision("tf32"), simulating, observe() as launches:
        c = ops.matmul(a.T, b)
    assert len(launches) == 2 and not launches[1].slow_paths
    assert torch.equal(c, a.T @ b)


def test_batch_invariant_calls_stay_exact():
    with torch_precision("tf32"), pt.simulate("sm_90a"):
        assert (ops.linear(torch.eye(16), torch.full((16, 16), EXACT), batch_invariant=True) == EXACT).all()


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [(None, None, EXACT), ("highest", "tensorfloat32", ROUNDED), ("tensorfloat32", "highest", EXACT)],
)
def test_both_passes_follow_the_setting_under_which_jax_traced_the_call(outer, inner, expected):
    x, weight = jax.numpy.eye(64), jax.numpy.full((64, 64), EXACT)

    def layer(x):
        with jax.default_matmul_precision(inner):
            return ops.linear(x, weight)

    def both(x):
        y, backward = jax.vjp(layer, x)
        return y, *backward(x)

    with jax.default_matmul_precision(outer), pt.simulate("sm_90a"):
        assert all((each == expected).all() for each in jax.jit(both)(x))
