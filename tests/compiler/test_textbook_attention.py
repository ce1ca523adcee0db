"""Skipped masks, folded scales and accumulation in the MMA, on attention as a textbook writes it."""

import math

import numpy as np
import pytest
from tests.compiler.kernels import named, spec, specialised

import pantile as pt
from pantile.compiler.pipeline.overlap import can_overlap

OVERLAPPED = {"tile": {"m": 64, "n": 64}, "warps": 4, "stages": 2, "overlap": True}
INF = math.inf

SCORES = {
    "plain": lambda s, scale, i, j, w: s * scale,
    "causal": lambda s, scale, i, j, w: pt.where(i >= j, s * scale, -INF),
    "divided": lambda s, scale, i, j, w: pt.where(j > i + w, -1e9, s / (1 / scale)),
    "window": lambda s, scale, i, j, w: pt.where((j <= i) & (j > i - w) | (j < 4), scale * s, -INF),
    "added": lambda s, scale, i, j, w: s * scale + pt.where((pt.abs(i - j) < w) | (j == 0), 0.0, -INF),
    "chunks": lambda s, scale, i, j, w: pt.where(~(i // w != j // w) | (j == 0), s * scale, -INF),
    "capped": lambda s, scale, i, j, w: pt.where(i >= j, pt.tanh(s * scale), -INF),
    "irregular": lambda s, scale, i, j, w: pt.where((i + j) % 3 != 1, s * scale, -INF),
}


@pt.kernel("m d, n d, n d -> m d: float32")
def attention(q, k, v, o, scale: float, width: int, *, form):
    m = pt.tile("m")
    queries, top = q[m, :], pt.full((m,), -INF, pt.float32)
    total, acc = pt.zeros((m,), pt.float32), pt.zeros((m, "d"), pt.float32)
    for n in pt.steps("n"):
        s = SCORES[form](queries @ k[n, :].T, scale, m.index[:, None], n.index[None, :], width)
        new = pt.maximum(top, pt.max(s, 1))
        alpha = pt.exp(top - new)
        acc = acc * alpha[:, None]
        p = pt.exp(s - new[:, None])
        acc += p.astype(v.dtype) @ v[n, :]
        total, top = total * alpha + pt.sum(p, 1), new
    o[m, :] = acc / total[:, None]


def compiled(form):
    return specialised(attention, [*[spec(256, 32)] * 3, 0.5, 100], constants={"form": form}, **OVERLAPPED)


def agree(form, scale, width=140, target="sm_90a", poison=None):
    q, k, v = np.random.default_rng(0).integers(-3, 4, (3, 150, 32)).astype(pt.bfloat16.numpy)
    if poison is not None:
        k[70, 3] = q[5, 0] = poison
    with np.errstate(all="ignore"):
        expected = attention(q, k, v, scale, width, form=form)
        with pt.simulate(target):
            found = attention.using(pt.Schedule(**OVERLAPPED))(q, k, v, scale, width, form=form)
    np.testing.assert_allclose(found, expected, atol=0.012)  # the weights are rounded to 8 bits, from other maxes


@pytest.mark.parametrize("form", [form for form in SCORES if form != "capped"])
def test_a_step_with_no_mask_has_one_fma_and_one_exp2_for_each_score(form):
    kernel = compiled(form)
    assert can_overlap(kernel.program)
    step = named(kernel.lowered_program, "for")[0].blocks[0]
    work = [op.name for op in step.ops if op.results and op.results[0].shape == (32,) and op.results[0].dtype.is_float]
    work = [name for name in work if name not in ("take", "if", "wgmma", "wgmma_wait", "cast")]
    assert work == ["where"] * (form == "irregular") + ["fma", "exp2"]
    assert len(named(step, "shuffle")) == 2  # those of the max


@pytest.mark.parametrize("form", SCORES)
def test_results(form):
    agree(form, 0.125)


@pytest.mark.parametrize("scale", [-0.125, 0.0, 3e-39, 64.0, 1e15, 1e30, 3e38, INF, math.nan])
def test_any_scale(scale):
    agree("causal", scale)


@pytest.mark.parametrize("poison", [INF, -INF, math.nan])
def test_nan_comes_out_where_the_source_gives_it(poison):
    agree("causal", 0.125, poison=poison)


@pytest.mark.parametrize("width", [2**31 - 1, 2**31 - 100, -(2**31), -(2**31) + 100])
def test_bounds_that_wrap(width):
    agree("divided" if width > 0 else "window", 0.125, width)


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx1100"])
def test_other_targets(target):
    agree("window", 0.125, target=target)


@pt.kernel("m k, k n -> m n: float32")
def summed(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc += a[m, k] @ b[k, n]
    c[m, n] = acc


@pytest.mark.parametrize(("dtype", "operands"), [(pt.bfloat16, 3), (pt.float8_e4m3fn, 2)])
def test_sums_of_products_stay_in_the_mma_but_for_float8(dtype, operands):
    kernel = specialised(summed, [spec(256, 256, dtype=dtype)] * 2, tile={"m": 64, "n": 64, "k": 64})
    (dot,) = named(kernel.scheduled_program, "async_dot")
    assert len(dot.operands) == operands
    assert not can_overlap(kernel.program)
