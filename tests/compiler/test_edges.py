"""A tile at a tensor's edge is copied only as far as it is live. The simulator fills the rest with NaN."""

import contextlib

import numpy as np
import pytest
import torch
from tests.compiler.kernels import gemm

import pantile as pt
from pantile.runtime.inspection import observe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def on(device):
    return pt.simulate("sm_90a") if device == "cpu" else contextlib.nullcontext()


def integers(rows, columns, order, device):
    values = np.random.default_rng(rows).integers(-2, 3, (rows, columns)).astype(np.float16)
    return torch.from_numpy(np.asarray(values, order=order)).to(device)


def skips(launches):
    return sum(op.name == "tma_skip" for kernel in launches for op in kernel.lowered_program.body.walk())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("orders", ["CF", "FC"])
@pytest.mark.parametrize(
    "fields", [{}, {"cluster": {"m": 2}}, {"cluster": {"n": 4}}, {"lockstep": True, "cluster": {"m": 2}}], ids=str
)
def test_dead_rows_and_panels_are_skipped(device, orders, fields):
    a, b = integers(296, 200, orders[0], device), integers(200, 152, orders[1], device)
    schedule = pt.Schedule(tile={"m": 128, "n": 128, "k": 64}, warps=8, stages=2, **fields)
    with on(device), observe() as launches:
        c = gemm.using(schedule)(a, b)
    assert skips(launches) == 2
    assert torch.equal(c.float(), a.float() @ b.float())


@pt.kernel("m k, k n -> n: float32", schedule=pt.Schedule(tile={"n": 64, "k": 64}, warps=4, stages=2))
def column_sums(a, b, sums, *, padded):
    m, n = pt.span("m", 0, size=32), pt.tile("n")
    acc = pt.zeros((32 if padded else m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k].pad(0) if padded else a[m, k], b[k, n], acc)
    sums[n] = pt.sum(acc, 0)


@pytest.mark.parametrize("padded", [False, True])
def test_padding_that_a_kernel_asks_for_stays_zero(padded):
    a, b = integers(10, 128, "C", "cpu"), integers(128, 64, "C", "cpu")
    with on("cpu"), observe() as launches:
        sums = column_sums(a, b, padded=padded)
    assert skips(launches) == (not padded)
    assert torch.equal(sums, (a.float() @ b.float()).sum(0))
