"""Derived gradients where a kernel skips, hides or overwrites part of what it computes."""

import math

import pytest
import torch
from tests.frameworks.torch.test_derived_gradients import launches_of

import pantile as pt
from pantile import testing


def gradient(function, values):
    x = torch.tensor(values, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0].tolist()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dim", ["n", "40"])
def test_a_tile_that_a_loop_skips_gets_no_gradient_from_it(dim, reverse):
    @pt.kernel(f"m {dim} -> m")
    def squares(x, y):
        m = pt.tile("m")
        total = pt.zeros((m,))
        for n in pt.steps(dim, within=(16, 30), size=8, reverse=reverse):
            total += pt.sum(x[m, n] * x[m, n], 1)
        y[m] = total

    x = torch.ones(2, 40, requires_grad=True)
    assert torch.autograd.grad(squares(x).sum(), x)[0].tolist() == [[0] * 16 + [2] * 16 + [0] * 8] * 2


def test_a_running_product_that_is_partly_used_reaches_all_its_factors():
    @pt.kernel("n -> n = 0")
    def products(x, y, stop):
        y[pt.span("n").narrow(stop=stop)] = pt.cumprod(x[:], reverse=True)

    assert gradient(lambda x: products(x, 2), [1.0, 2.0, 3.0, 4.0]) == [24, 24, 16, 12]


def test_an_infinity_in_a_running_product_may_be_hidden():
    @pt.kernel("n -> n")
    def products(x, y):
        y[:] = pt.where(pt.span("n").index < 2, pt.cumprod(x[:]), 0)

    assert gradient(products, [2.0, 3.0, math.inf, 4.0]) == [4, 2, 0, 0]


@pt.kernel("n, k: int64 -> n = 0")
def stored_in_turn(x, places, y, *, how):
    if how == "windows":
        for i in range(2):
            y[pt.span("n", places[0] + i, size=2)] = x[pt.span("n", 2 * i, size=2)]
    elif how == "points":
        for i in range(pt.size("n")):
            y[places[i]] = x[i]
    else:
        for n in pt.steps("n", size=2, only=(pt.size("k"), lambda i: places[i])):
            y[n] = x[n]


@pytest.mark.parametrize(
    ("how", "expected"), [("windows", [1, 0, 1, 1]), ("points", [0, 1, 0, 1]), ("tiles", [1, 1, 1, 1])]
)
def test_a_step_may_overwrite_another_at_a_loaded_index(how, expected):
    assert gradient(lambda x: stored_in_turn(x, torch.tensor([0, 0, 1, 1]), how=how), [1.0] * 4) == expected


def test_steps_from_a_loaded_start_need_no_tags():
    @pt.kernel("n, b+1 -> n")
    def varlen(x, offsets, y):
        b = pt.index("b")
        for n in pt.steps(pt.span("n").narrow(offsets[b].astype(pt.int32), offsets[b + 1].astype(pt.int32))):
            y[n] = pt.sin(x[n])

    programs, _ = launches_of(varlen, (4096,), (5,))
    assert len(programs) > 1 and not any(each.name.endswith("tags") for each in programs)


def test_a_maximum_keeps_its_gradient_where_a_guard_stops_it_from_cancelling():
    @pt.kernel("n -> n")
    def guarded(x, y):
        weights = pt.exp(x[:] - pt.max(x[:]))
        total = pt.sum(pt.where(x[:] > 5, weights, 0))
        y[:] = weights / pt.where(total == 0, 1, total)

    testing.check(guarded, lambda x: (x - x.max()).exp(), torch.arange(3.0, requires_grad=True))


def test_an_empty_span_makes_no_nan():
    @pt.kernel("m n, () -> m n = 0")
    def shares(x, scale, y):
        m = pt.index("m")
        n = pt.span("n").narrow(stop=m)
        y[m, n] = x[m, n] * (scale[()] / pt.sum(x[m, n]))

    assert gradient(lambda scale: shares(torch.ones(3, 3), scale), 1.0) == 2


def test_a_masked_score_makes_no_nan_in_its_scale():
    @pt.kernel("n, () -> n")
    def tempered(x, scale, y):
        y[:] = pt.exp(pt.where(pt.span("n").index < 2, x[:], -math.inf) * scale[()])

    assert gradient(lambda scale: tempered(torch.ones(4), scale), 1.0) == pytest.approx(2 * math.e)


@pytest.mark.parametrize("learning", range(3))
def test_any_one_input_of_attention_may_learn(learning):
    @pt.kernel("m d, n d, n d -> m d")
    def attention(q, k, v, y):
        m = pt.tile("m")
        top, total, acc = pt.full((m,), -math.inf), pt.zeros((m,)), pt.zeros((m, "d"))
        for n in pt.steps("n", size=16):
            scores = q[m, :] @ k[n, :].T
            new = pt.maximum(top, pt.max(scores, 1))
            weights, rescale = pt.exp(scores - new[:, None]), pt.exp(top - new)
            total, top = total * rescale + pt.sum(weights, 1), new
            acc = pt.dot(weights, v[n, :], acc * rescale[:, None])
        y[m, :] = acc / total[:, None]

    given = [torch.randn(40, 8, requires_grad=i == learning) for i in range(3)]
    assert len(testing.check(attention, lambda q, k, v: (q @ k.T).softmax(1) @ v, *given)) == 2
