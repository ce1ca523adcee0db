"""Bit casts between widths, arithmetic on pairs of 16-bit floats, and rings in lockstep."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import pantile as pt
from pantile import Schedule, TensorSpec

RANDOM = np.random.default_rng(0)


@pt.kernel("m a -> m b")
def viewed(x, y):
    m = pt.tile("m")
    y[m, :] = x[m, :].pad(0, 1).bitcast(y.dtype)


@pytest.mark.parametrize("target", [None, "sm_90a", "gfx942"])
@pytest.mark.parametrize("columns", [4, 64])
@pytest.mark.parametrize(("source", "result"), [("i4", "i2"), ("u1", "i4"), ("i8", "u1"), ("i2", "i8")])
def test_bitcast_between_widths_is_numpys_view(source, result, columns, target):
    x = RANDOM.integers(0, 256, (5, columns * np.dtype(source).itemsize), np.uint8).view(source)
    y = np.empty_like(x.view(result))
    with pt.simulate(target) if target else contextlib.nullcontext():
        viewed.using(Schedule(tile={"m": 8}, warps=2))(x, out=y)
    np.testing.assert_array_equal(y, x.view(result))


@pytest.mark.parametrize(
    ("message", "tile"),
    [("partly live", lambda x: x[pt.tile("n")]), ("whole number", lambda x: pt.zeros((3,), x.dtype))],
)
def test_bitcast_needs_whole_elements(message, tile):
    @pt.kernel("n -> n")
    def widened(x, y):
        y[0] = pt.sum(tile(x).bitcast(pt.int32))

    with pytest.raises(pt.CompileError, match=message):
        widened(np.zeros(7, np.int16))


FORMULAS = {
    "sum": (lambda a, b: a + b, True),
    "difference": (lambda a, b: a - b, True),
    "product": (lambda a, b: a * b, True),
    "exact constant": (lambda a, b: a - 1.5, True),
    "scaled sum": (lambda a, b: a * 0.25 + b, True),
    "inexact constant": (lambda a, b: a - 0.1, False),
    "sum with any multiple": (lambda a, b: a * 3 + b, False),
    "two sums": (lambda a, b: a + b + b, False),
}


@pt.kernel("n, n -> n", schedule=Schedule(tile={"n": 1024}, warps=2))
def combined(a, b, c, *, name):
    n = pt.tile("n")
    c[n] = FORMULAS[name][0](a[n], b[n])


@pytest.mark.parametrize("machine", ["sm_80", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_is_paired_only_where_it_rounds_the_same(name, dtype, machine):
    a, b = RANDOM.integers(0, 1 << 16, (2, 4096), np.uint16).view(dtype)
    b[:2048] = (a[:2048].view(np.uint16) ^ RANDOM.integers(0, 1 << 11, 2048, np.uint16)).view(dtype)
    if machine == "cuda":
        import torch

        tensors = (torch.from_numpy(x.view(np.int16)).cuda().view(getattr(torch, a.dtype.name)) for x in (a, b))
        found = combined(*tensors, name=name).float().cpu().numpy()
    else:
        with pt.simulate(machine):
            found = combined(a, b, name=name).astype(np.float32)
    if machine != "cuda" or FORMULAS[name][1]:  # in float32 a GPU may fuse, and so round less often
        np.testing.assert_array_equal(found, combined(a, b, name=name).astype(np.float32))
    spec = TensorSpec(a.shape, dtype)
    assert ("_pair(" in combined.compile(spec, spec, name=name, target="sm_80").source) == FORMULAS[name][1]


@pt.kernel("m k, k n, k -> m n: float32")
def weighted(a, b, weights, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k[:32]], b[k[:32], n], acc)
        acc = pt.dot(a[m, k[32:]], b[k[32:], n], acc) + pt.sum(weights[k])
    c[m, n] = acc


@pytest.mark.parametrize("options", [{}, {"stages": 1}, {"persistent": True}, {"cluster": {"m": 2}}], ids=str)
def test_rings_in_lockstep_share_their_barriers(options):
    a, b, weights = (RANDOM.integers(-3, 4, shape).astype(np.float16) for shape in ((200, 328), (328, 64), (328,)))
    schedule = {"tile": {"m": 64, "n": 64, "k": 64}, "warps": 4, "stages": 3, "persistent": False} | options
    kernel = weighted.using(Schedule(lockstep=True, **schedule))
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(kernel(a, b, weights), np.float32(a) @ b + weights.sum())
    lowered = kernel.compile(a, b, weights, target="sm_90a").lowered_program
    barriers = {op.attrs["buffer"] for op in lowered.body.walk() if op.name == "mbarrier_init"}
    assert len(barriers) == 1
