"""Gathered rows are copied ahead by cp.async: by a producer warpgroup, or else by the consumers."""

import numpy as np
import pytest
from tests.compiler.kernels import integers, on_gpu, spec

import pantile as pt


@pt.kernel("t k, m: int32, n k -> m n: float32")
def gathered_gemm(x, ids, w, y):
    m, n = pt.tile("m n")
    rows, acc = ids[m], pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[rows, k], w[n, k].T, acc)
    y[m, n] = acc


@pt.kernel("t h 96, n 96, t s: int32 -> t h 64: float32")
def selected_keys(q, kv, ids, o):
    """Its indices change with each step, and the consumers read them too."""
    t, h = pt.index("t"), pt.tile("h")
    acc = pt.zeros((h, 64), pt.float32)
    first, second = q[t, h, :64], q[t, h, 64:]
    for s in pt.steps("s"):
        rows = ids[t, s]
        values = kv[rows, :64]
        scores = pt.dot(second, kv[rows, 64:].T, first @ values.T)
        acc = pt.dot(pt.where(rows[None, :] % 3 == 0, 1, scores).astype(kv.dtype), values, acc)
    o[t, h, :] = acc


@pt.kernel("p 4 d, b s/4: int64, b s -> b d: float32")
def paged_sum(pages, table, weights, y):
    b, d = pt.index("b"), pt.tile("d")
    acc = pt.zeros((d,), pt.float32)
    for s in pt.steps("s"):
        acc += pt.sum(pages[table[b, s.index // 4], s.index % 4, d] * weights[b, s][:, None], 0)
    y[b, d] = acc


@pt.kernel("v d, t: int64 -> t d")
def look_up(table, ids, y):
    t, d = pt.tile("t d")
    y[t, d] = table[ids[t], d]


def indices(limit, *shape, dtype=np.int32):
    """Some lie outside, on either side."""
    return np.random.default_rng(5).integers(-2, limit + 2, shape).astype(dtype)


CASES = {
    "gemm": (
        gathered_gemm,
        {"tile": {"m": 128, "n": 32, "k": 32}, "warps": 8, "stages": 2, "persistent": True},
        lambda length: (integers(50, length), indices(50, 300), integers(24, length, seed=1)),
    ),
    "attention": (
        selected_keys,
        {"tile": {"h": 64, "s": 32}, "warps": 4, "stages": 3, "persistent": False},
        lambda length: (integers(2, 60, 96), integers(40, 96, seed=1), indices(40, 2, length)),
    ),
    "no dot": (
        paged_sum,
        {"tile": {"d": 64, "s": 16}, "warps": 2, "stages": 3},
        lambda length: (integers(9, 4, 72), indices(9, 2, length // 4, dtype=np.int64), integers(2, length)),
    ),
}


@pytest.mark.parametrize("length", [0, 136])
@pytest.mark.parametrize(("target", "loader"), [("sm_90a", True), ("sm_80", False)])
@pytest.mark.parametrize("name", CASES)
def test_gathered_rows_match_the_interpreter(name, target, loader, length):
    kernel, fields, make = CASES[name]
    arguments, expected = make(length), kernel(*make(length))
    with pt.simulate(target):
        np.testing.assert_array_equal(kernel.using(pt.Schedule(loader=loader, **fields))(*arguments), expected)


@pytest.mark.parametrize("name", CASES)
def test_a_producer_warpgroup_copies_them(name):
    kernel, fields, make = CASES[name]
    compiled = kernel.using(pt.Schedule(loader=True, **fields)).compile(*make(136), target="sm_90a")
    assert "cp.async.mbarrier.arrive" in compiled.source
    assert ("wgmma" in compiled.source) == (name != "no dot")
    assert not [note for note in compiled.notes if "through registers" in note]


def test_gathers_in_lockstep_share_one_wait_and_one_fence():
    kernel, fields, make = CASES["attention"]
    joined = kernel.using(pt.Schedule(loader=True, lockstep=True, **fields))
    assert str(joined.compile(*make(136), target="sm_90a").scheduled).count("fence=True") == 1
    with pt.simulate("sm_90a"):
        found = joined(*make(136))
    np.testing.assert_array_equal(found, kernel(*make(136)))


def test_a_look_up_moves_whole_vectors():
    schedule = pt.Schedule(tile={"t": 8, "d": 512}, loader=False)
    source = look_up.using(schedule).compile(spec(999, 1024), spec(77, dtype=pt.int64), target="sm_90a").source
    assert "ld.global.v4.u32" in source
    assert "ld.global.u16" not in source


@pytest.mark.gpu
@pytest.mark.parametrize("loader", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, loader):
    kernel, fields, make = CASES[name]
    found = kernel.using(pt.Schedule(loader=loader, **fields))(*map(on_gpu, make(1000)))
    np.testing.assert_array_equal(found.cpu().numpy(), kernel(*make(1000)))
